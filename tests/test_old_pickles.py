"""Pickles and files that releases wrote, with `pickles/make.py`, still load."""

import importlib
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lstmc

STORED = pickle.loads((Path(__file__).with_name("pickles") / "0.1.0.pickle").read_bytes())
X = np.linspace(-1, 1, 10, dtype="float32").reshape(5, 2)
INPUTS = {"x": X, "h": np.zeros(2, "float32")}


def loaded(label):
    return pickle.loads(STORED[label])


def last_state(h=0):
    for row in X[::2]:
        h = np.tanh(h + row)
    return h


@pytest.mark.parametrize("label", ["module", "optimized", "model", "narrow model"])
def test_modules_and_models_give_their_values_and_keep_their_constraints(label):
    thing = loaded(label)
    run = thing.run if isinstance(thing, lstmc.Model) else thing
    outputs = run(INPUTS)
    np.testing.assert_allclose(outputs["last"], last_state(), atol=1e-3 if "narrow" in label else 1e-6)
    np.testing.assert_array_equal(outputs["head"], X[:4])
    with pytest.raises(lstmc.Error, match="T >= 3"):
        run({**INPUTS, "x": X[:2]})


def test_a_stream_goes_on_from_its_state():
    stream = loaded("stream")
    stream.run({"x": X})
    np.testing.assert_allclose(stream.state["h"], last_state(last_state()), atol=1e-6)


def test_small_things():
    assert loaded("type") == lstmc.TensorType(("(T+1)//2", "B"))
    assert loaded("kind") is lstmc.ir.Kind.VIEW
    assert loaded("op class").value == "follow"
    assert loaded("layers")[:2] == [lstmc.nn.LSTM(2, 3, proj_size=1), lstmc.nn.GRU(2, 3, 2)]
    assert [isinstance(error, lstmc.Error) for error in loaded("errors")] == [True] * 3
    assert loaded("report").ok and "every stage agrees" in str(loaded("report"))
    assert not loaded("failed report").ok and "diverges" in str(loaded("failed report"))
    assert loaded("op") == "scan"
    assert "tanh" in str(loaded("profile"))


def test_a_builder_goes_on():
    b, x = loaded("builder")
    np.testing.assert_array_equal(b.module({"y": b.neg(x)})(X), -X)


def test_a_saved_module_and_a_test_vector(tmp_path):
    files, inputs, expected = loaded("files")
    assert sorted(files) == ["a.lir", "a.lir.safetensors", "step.bin"]
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    np.testing.assert_allclose(lstmc.compile(tmp_path / "a.lir").run(inputs)["output"], expected, atol=1e-6)
    subprocess.run([sys.executable, "-m", "lstmc", "vectors", "--check", tmp_path / "step.bin"], check=True)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_torch_layers(kind):
    torch = pytest.importorskip("torch")
    layer, x, y = loaded(f"torch {kind}")
    torch.testing.assert_close(layer(x)[0], y)


def test_public_functions_and_classes():
    for label in (label for label in STORED if label.startswith("lstmc.") and ".torch." not in label):
        facade, _, name = label.rpartition(".")
        present, old = getattr(importlib.import_module(facade), name), loaded(label)
        assert inspect.unwrap(old) == inspect.unwrap(present), label


def test_an_old_name_loads_in_a_fresh_process_and_hides_no_function():
    code = f"""
import pickle
for stored in {[STORED[label] for label in ("lstmc.nn.save", "type", "lstmc.passes.gradient")]}:
    pickle.loads(stored)
import lstmc
assert callable(lstmc.passes.gradient)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
