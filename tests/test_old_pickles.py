"""Pickles and files that releases wrote, with `pickles/make.py`, still load."""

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


def test_a_type():
    assert loaded("type") == lstmc.TensorType(("(T+1)//2", "B"))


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


@pytest.mark.parametrize("label", ["type", "module", "stream"])
def test_an_old_name_loads_in_a_fresh_process(label):
    subprocess.run([sys.executable, "-c", f"import pickle; pickle.loads({STORED[label]})"], check=True)
