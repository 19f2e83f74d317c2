"""A Keras file gives a result or an lstmc.Error, within the limits, and never reaches outside itself."""

import functools
import json
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

import lstmc
from lstmc.frontend.keras import calls, files
from lstmc.support import limits
from tests.frontend.keras import models
from tests.frontend.keras.support import L, keras, rewrite
from tests.frontend.mutation import EFFORT, loads, mutated_bytes, mutated_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

KERNEL = "model_weights/head/model/head/kernel"


def saved(path, *layers):
    keras.Sequential([keras.Input((None, 2)), *(layers or [L.GRU(3), L.Dense(1, name="head")])], name="model").save(
        path
    )
    return path


def refused(path, words):
    with pytest.raises(lstmc.Error, match=words):
        lstmc.load(path)


class Dense(L.Dense):
    """A user's own class, named like one of Keras's."""


def doubled(x):
    return 2 * x


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (lambda: L.Lambda(lambda x: x, name="own"), r"'own' \(Lambda\) holds Python code"),
        (lambda: Dense(2, name="own"), r"'own' \(Dense\) is a custom class"),
        (lambda: L.Dense(2, activation=doubled), "activation 'doubled' is not supported"),
        (lambda: L.Conv1DTranspose(2, 1, name="own"), r"'own' \(Conv1DTranspose\) is not supported; write it"),
    ],
)
def test_code_and_unknown_layers_are_refused_by_name(layer, words, tmp_path):
    refused(saved(tmp_path / "m.keras", layer()), words)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"peepholes": True}, "peepholes=True"),
        ({"time_major": True}, "time_major"),
        ({"units": 4}, r"must be \[2, 12\]"),
    ],
)
def test_a_setting_is_honoured_or_refused(settings, words, tmp_path):
    path = saved(tmp_path / "m.keras")
    rewrite(path, "config.json", lambda content: content["config"]["layers"][1]["config"].update(settings))
    refused(path, f"GRU.*{words}")


@pytest.mark.parametrize(
    ("name", "settings", "weight", "words"),
    [
        ("LayerNormalization", {"epsilon": 1e-6}, "gamma", "lacks the setting 'axis'"),
        ("GlobalMaxPooling1D", {}, None, "lacks the setting 'data_format'"),
        ("Attention", {"use_scale": True}, "context", "has the weight .*context"),
    ],
)
def test_a_namesake_in_hdf5(name, settings, weight, words, tmp_path):
    members = {
        "build": lambda self, shape: weight and self.add_weight(name=weight, shape=(2,)),
        "call": lambda self, x: 2 * x,
        "get_config": lambda self: {"name": self.name, "trainable": True, **settings},
    }
    refused(saved(tmp_path / "m.h5", type(name, (L.Layer,), members)()), f"{words}.*is a custom class")


def test_weights_alone(tmp_path):
    keras.Sequential([keras.Input((2,)), L.Dense(1)]).save_weights(tmp_path / "m.weights.h5")
    refused(tmp_path / "m.weights.h5", "model.save in place of model.save_weights")


@pytest.mark.parametrize("way", ["link", "storage", "virtual", "cycle", "empty"])
def test_hdf5_stays_within_the_file_and_the_limits(way, tmp_path):
    with h5py.File(other := tmp_path / "other.h5", "w") as file:
        file["data"] = np.ones((3, 1), "float32")
    with h5py.File(path := saved(tmp_path / "m.h5"), "r+") as file:
        del file[KERNEL]
        if way == "link":
            file[KERNEL] = h5py.ExternalLink(other, "data")
        elif way == "storage":
            file.create_dataset(KERNEL, (3, 1), "float32", external=[(other, 0, 12)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((3, 1), "float32")
            layout[:] = h5py.VirtualSource(other, "data", (3, 1))
            file.create_virtual_dataset(KERNEL, layout)
        elif way == "cycle":
            file[KERNEL] = file["model_weights"]
        else:
            file.create_dataset(KERNEL, (2**15, 2**15), "float32")
    refused(path, "limit" if way in ("cycle", "empty") else "is a link")


def test_directions_that_the_description_does_not_order(tmp_path):
    keras.Sequential([keras.Input((4, 2)), L.Bidirectional(L.GRU(3), name="both")]).save(path := tmp_path / "m.h5")
    lstmc.load(path)
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace("ward_gru", "ward_renamed")
        attributes = file["model_weights/both"].attrs
        attributes["weight_names"] = np.roll(attributes["weight_names"], 3).tolist()
    refused(path, "only one direction is frozen")


def test_an_archive_that_unpacks_to_too_much(tmp_path):
    rewrite(path := saved(tmp_path / "m.keras"), "model.weights.h5", lambda _: bytes(limits.FREE_EXPANSION_BYTES))
    refused(path, "unpack to more than the limit")


def test_limits_of_time_and_of_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "MAX_LAYER_CALLS", 1)
    refused(path := saved(tmp_path / "m.keras"), "more often than the limit")
    monkeypatch.setattr(limits, "HDF5_SECONDS", 0)
    refused(path, "not read within the limit")


def test_no_framework_is_imported(tmp_path):
    script = "import sys, lstmc; lstmc.load(sys.argv[1]); assert not {'keras', 'torch', 'h5py'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script, saved(tmp_path / "m.keras")], check=True)


@pytest.mark.parametrize("build", models.MODELS if EFFORT > 1 else [models.nested, models.frames])
def test_mutated_descriptions(build, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_hdf5", functools.cache(files._hdf5))  # the weights stay the same
    build().save(path := tmp_path / "m.keras")
    with zipfile.ZipFile(path) as archive:
        config = json.loads(archive.read("config.json"))
    outcomes = set()
    for seed in range(40 * EFFORT):
        rewrite(path, "config.json", lambda saved, seed=seed: (saved.clear(), saved.update(mutated_json(config, seed))))
        outcomes.add(loads(path))
    assert outcomes == {False, True}


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_mutated_bytes(name, tmp_path):
    content, outcomes = saved(path := tmp_path / name).read_bytes(), set()
    for seed in range(6 * EFFORT):
        path.write_bytes(mutated_bytes(content, seed))
        outcomes.add(loads(path))
    assert False in outcomes
