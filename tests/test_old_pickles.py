"""Pickles and files that releases wrote, with `pickles/make.py`, still load."""

import io
import pickle
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lstmc
from lstmc.runtime.library import LibraryModel

RELEASES = {path.stem: pickle.loads(path.read_bytes()) for path in Path(__file__).with_name("pickles").glob("*.pickle")}
X = np.linspace(-1, 1, 10, dtype="float32").reshape(5, 2)
INPUTS = {"x": X, "h": np.zeros(2, "float32")}


@pytest.fixture(params=sorted(RELEASES))
def loaded(request):
    return lambda label: pickle.loads(RELEASES[request.param][label])


def last_state(h=0):
    for row in X[::2]:
        h = np.tanh(h + row)
    return h


@pytest.mark.parametrize("label", ["module", "optimized", "model", "narrow model"])
def test_modules_and_models_give_their_values_and_keep_their_constraints(loaded, label):
    thing = loaded(label)
    run = thing.run if isinstance(thing, lstmc.Model) else thing
    outputs = run(INPUTS)
    np.testing.assert_allclose(outputs["last"], last_state(), atol=1e-3 if "narrow" in label else 1e-6)
    np.testing.assert_array_equal(outputs["head"], X[:4])
    with pytest.raises(lstmc.Error, match="T >= 3"):
        run({**INPUTS, "x": X[:2]})


def test_a_stream_goes_on_from_its_state(loaded):
    stream = loaded("stream")
    stream.run({"x": X})
    np.testing.assert_allclose(stream.state["h"], last_state(last_state()), atol=1e-6)


def test_a_type(loaded):
    assert loaded("type") == lstmc.TensorType(("(T+1)//2", "B"))


def test_a_saved_module_and_a_test_vector(loaded, tmp_path):
    files, inputs, expected = loaded("files")
    assert sorted(files) == ["a.lir", "a.lir.safetensors", "step.bin"]
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    np.testing.assert_allclose(lstmc.compile(tmp_path / "a.lir").run(inputs)["output"], expected, atol=1e-6)
    subprocess.run([sys.executable, "-m", "lstmc", "vectors", "--check", tmp_path / "step.bin"], check=True)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_torch_layers(loaded, kind):
    torch = pytest.importorskip("torch")
    layer, x, y = loaded(f"torch {kind}")
    torch.testing.assert_close(layer(x)[0], y)


@pytest.mark.parametrize("label", ["type", "stream"])
def test_an_old_name_loads_in_a_fresh_process(label):
    subprocess.run([sys.executable, "-c", f"import pickle; pickle.loads({RELEASES['0.1.0'][label]})"], check=True)


def latest(label):
    return pickle.loads(RELEASES["b035ccf"][label])


def test_a_pool_and_a_derived_stream_go_on():
    twice, pool = np.tanh(1 + np.tanh(1)), latest("pool")
    np.testing.assert_allclose(pool.run({"x": np.ones((2, 1, 1, 1))})["y"].ravel(), [np.tanh(1), twice], atol=1e-6)
    np.testing.assert_allclose(latest("blocks").run({"x": [[[1.0]]], "h": [[[0.0]]]})["y"], twice, atol=1e-6)


@pytest.mark.parametrize("origin", ["pickled model", "released library", "library", "library with a carry"])
def test_an_empty_sequence_gives_zero_but_leaves_a_carried_state(origin, tmp_path):
    model, path, carry = latest("rnn"), tmp_path / "rnn.so", {"h": "last"}
    if origin == "released library":
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            pytest.skip("the stored library is for x86-64 Linux")
        path.write_bytes(latest("library"))
        model = LibraryModel(path, lstmc.load_library(path)._program._note.digest)  # as its pickle does
    elif origin != "pickled model":
        model = lstmc.load_library(model.export(path, carry=carry if "carry" in origin else None).path)
    empty, h = np.zeros((0, 1, 1), "float32"), np.ones((1, 1, 1), "float32")
    for x in (empty, empty.astype("float64")):  # the second takes the general path
        assert model.run({"x": x, "h": h})["last"] == 0
        stream = model.stream(carry=carry, initial={"h": h})
        stream.run({"x": x})
        stream.run_many({"x": x[None]})
        assert stream.state["h"] == 1
        np.testing.assert_allclose(stream.run({"x": h})["y"], np.tanh(2), atol=1e-6)


def test_new_pickles_name_nothing_that_can_move():
    names = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    source = latest("narrow model").__reduce__()[1][-1]
    things = [*map(latest, ["optimized", "blocks", "pool"]), *lstmc.testing.modules(20)]
    for content in (source, *map(pickle.dumps, things)):
        Recording(io.BytesIO(content)).load()
    assert {name for name in names if name.startswith("lstmc")} == {"lstmc.pickles.restore"}
