"""A user's function stands in for a Lambda, a custom layer or a custom activation."""

import subprocess
import sys

import numpy as np
import pytest

import lstmc
from lstmc import ops
from tests.frontend.keras.support import L, assert_close, keras, predicted, randomised, results, rewrite, sample

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class Scale(L.Layer):
    def __init__(self, power=1, **settings):
        super().__init__(**settings)
        self.power, self.supports_masking = power, True

    def build(self, shape):
        self.gain, self.bias = (self.add_weight(name=name, shape=shape[-1:]) for name in ("gain", "bias"))

    def call(self, x):
        return x**self.power * self.gain + self.bias

    def compute_output_shape(self, shape):
        return shape

    def get_config(self):
        return super().get_config() | {"power": self.power}


def scale(x, gain, bias, power, mask):
    return x**power * gain + bias, mask


def halved(x):
    return x / 2


def parts(pair, by):
    return [pair[0] + by, pair[0] * pair[1]]


@pytest.fixture(scope="module")
def own_code(tmp_path_factory):
    x, folder = keras.Input((None, 3)), tmp_path_factory.mktemp("keras")
    inner = keras.Sequential([L.Dense(3, halved), Scale(2), L.Dense(3), Scale(3)])(L.Masking()(x))
    both = L.Lambda(parts, lambda shapes: shapes, arguments={"by": 2}, name="parts")([x, inner])
    model = randomised(keras.Model(x, [*both, L.GRU(2)(Scale()(inner)), L.TimeDistributed(Scale(2))(x)]))
    for name in ("m.keras", "m.h5"):
        model.save(folder / name)
    return model, folder


LAYERS = {"Scale": scale, "parts": parts, "halved": halved}


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_functions_get_inputs_weights_settings_and_masks(own_code, name):
    model, folder = own_code
    arrays = sample(model)
    assert_close(results(lstmc.load(folder / name, layers=LAYERS), arrays), predicted(model, arrays))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"Scale": lambda x, gain, bias: x}, "give its function a parameter `mask`"),
        ({"Scale": lambda x, mask: x}, r"must take an input, the weight 'vars/0' \[3\], the weight 'vars/1'"),
        ({"Scale": lambda x, gain, bias, mask: x}, "must return a pair"),
        ({"parts": lambda pair, by: None}, "must return an array"),
        ({"parts": lambda pair, by: pair[2]}, "'parts'.*failed with IndexError"),
        ({"scael": scale}, "names 'scael', but no layer"),
        ({"Scale": 1}, "dict from names to functions"),
    ],
)
def test_a_function_that_does_not_fit(own_code, change, words):
    with pytest.raises(lstmc.Error, match=words):
        lstmc.load(own_code[1] / "m.keras", layers=LAYERS | change)


@pytest.fixture
def with_lambda(tmp_path):
    keras.Sequential([keras.Input((2,), name="x"), L.Lambda(lambda x: x / 2, name="y")]).save(tmp_path / "m.keras")
    return tmp_path / "m.keras"


def test_the_cache_never_answers_for_another_function(with_lambda, tmp_path, monkeypatch):
    monkeypatch.setenv("LSTMC_CACHE", str(tmp_path / "cache"))
    x = np.float32([[1, 2]])
    for ours, theirs in ((ops.tanh, np.tanh), (ops.exp, np.exp)):
        module = lstmc.load(with_lambda, layers={"y": ours})
        assert_close([lstmc.compile(module).run({"x": x})["y"]], [theirs(x)])


def test_a_plugin_supplies_functions(with_lambda, tmp_path):
    (plugin := tmp_path / "mine.py").write_text("from lstmc import ops\nLAYERS = {'y': lambda x: ops.tanh(x)}\n")
    command = [sys.executable, "-m", "lstmc", "dump", with_lambda, "--plugin", plugin]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "tanh" in done.stdout and not done.stderr


@pytest.mark.parametrize(
    ("version", "route"), [("2.15.0", "tf2onnx"), ("3.5.0", "in Keras 3.8 or later"), ("3.8.0", "Or export the model")]
)
def test_a_refusal_names_routes_for_the_version(with_lambda, version, route):
    rewrite(with_lambda, "metadata.json", lambda saved: saved.update(keras_version=version))
    with pytest.raises(lstmc.Error, match=f"pass layers={{'y': function}}.*{route}"):
        lstmc.load(with_lambda)
