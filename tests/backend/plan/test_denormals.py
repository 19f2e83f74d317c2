"""Denormals are flushed where that is quick and harmless, and kept where they could matter."""

import numpy as np
import pytest

import lstmc
from lstmc import ops

EYE = np.eye(4, dtype="float32")


def floats(*values):
    return np.float32(values)


def normalised(gates):
    def step(n, gate):
        n = 0.5 * n + ops.exp(gate @ EYE)
        return n, ops.exp(gate) / n

    return ops.scan(step, ops.zeros_like(gates[0]), gates)[1]


def repeated(step, steps):
    return lambda x: ops.scan(lambda h, _: (step(h), None), x, ops.arange(steps))[0]


TINY, DENORMAL = floats(1, 2, 3, 4) * 1e-20, floats(1, 2, 3, 4) * 1e-40
SENSITIVE = {
    "norm": (lambda x: x / ops.sqrt((x * x).sum()), TINY),
    "norm by a product": (lambda x: x / ops.sqrt(x @ x), TINY),
    "float64": (lambda x: x / ops.sqrt(x @ x), np.float64([1e-155, 2e-155])),
    "log of a sigmoid": (lambda x: ops.log(0.9 * ops.sigmoid(x @ EYE)), floats(-90, -92, 0, 3)),
    "power": (lambda x: (x @ EYE) ** -0.25, DENORMAL),
    "numerator": (lambda x: (x @ EYE) / np.float32(1e-37), DENORMAL),
    "comparison": (lambda x: ops.where(x @ EYE > 0, 1.0, 2.0), DENORMAL),
    "argmax": (lambda x: ops.argmax(x @ EYE), DENORMAL),
    "floor": (lambda x: ops.floor(-(x @ EYE)), DENORMAL),
    "large constants": (lambda x: x @ (EYE * 1e20) @ (EYE * 1e20), DENORMAL),
    "large inputs": (lambda x, y: (x @ EYE) * y, DENORMAL, floats(1e38, np.inf, 1e37, 1)),
    "large matrix": (lambda x, y: x @ y @ y, DENORMAL, EYE * 1e20),
    "infinite matrix": (lambda x, y: x @ y, DENORMAL, EYE + np.inf),
    "exponential factor": (lambda x, y: x @ ops.exp(y), DENORMAL, EYE + 87),
    "normaliser state": (normalised, np.full((3, 4), -90, "float32")),
    "growing state": (repeated(lambda h: 2 * h, 130), DENORMAL),
    "growing product": (repeated(lambda h: h @ (2 * EYE), 130), DENORMAL),
    "running product": (
        lambda x: ops.scan(lambda h, a: (h * a, None), ops.ones(()), x)[0],
        floats(1e-20, 1e-20, 1e20, 1e20),
    ),
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_a_denormal_that_matters_is_kept(name):
    f, *arguments = SENSITIVE[name]
    np.testing.assert_allclose(lstmc.jit(f)(*arguments), f(*arguments), rtol=1e-3)


def test_a_state_keeps_what_the_next_call_divides_by():
    module = lstmc.trace(lambda state: {"next": state @ (EYE * 1e-20), "y": ops.log(state)}, TINY)
    state = lstmc.compile(module).run({"state": TINY})["next"]
    np.testing.assert_allclose(state, DENORMAL, rtol=1e-3)


def products_of(plan):
    return [line for line in plan.splitlines() if line.lstrip().startswith("product")]


@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
def test_recurrent_layers_flush_forward_and_backward(cell):
    layer = getattr(lstmc.nn, cell)(8, 8, num_layers=2)
    weights, x = layer.init(seed=0), np.zeros((9, 2, 8), "float32")
    inference = lstmc.jit(lambda x: ops.softmax(layer(weights, x)[0]))
    training = lstmc.jit(lstmc.grad(lambda weights, x: (layer(weights, x)[0][-1] ** 2).sum()))
    entropy = lstmc.jit(lstmc.grad(lambda weights, x: -ops.log_softmax(layer(weights, x)[0][-1])[:, 0].mean()))
    for call in (inference.inspect(x), training.inspect(weights, x), entropy.inspect(weights, x)):
        products = products_of(call.dump("plan"))
        assert products and all("flushes denormals" in line for line in products)


def test_a_relu_needs_no_denormals_but_its_gradient_does():
    def network(x):
        return ops.where((y := x @ EYE[:, :3]) <= 0, 0.1 * y, y).sum()

    assert "flushes denormals" in products_of(lstmc.jit(network).inspect(DENORMAL).dump("plan"))[0]
    np.testing.assert_array_equal(lstmc.jit(lstmc.grad(network))(DENORMAL), [1, 1, 1, 0])


def test_the_gradient_of_a_mean_over_dynamic_sizes_flushes():
    layer, x = lstmc.nn.LSTM(8, 8), np.zeros((9, 2, 8), "float32")
    gradient = lstmc.grad(lambda weights, x: (layer(weights, x)[0] ** 2).mean())
    plan = lstmc.jit(gradient, dynamic={"x": {0: "T", 1: "B"}}).inspect(layer.init(seed=0), x).dump("plan")
    assert products_of(plan) and all("flushes denormals" in line for line in products_of(plan))


HEADS = {
    "log_softmax": ops.log_softmax,
    "logsumexp": lambda y: ops.logsumexp(y, -1),
    "argmax": lambda y: ops.argmax(y + floats(1, -1, 2, -2), -1),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_classifiers_head_leaves_its_recurrent_layer_flushing(head):
    layer, x = lstmc.nn.LSTM(4, 4), np.zeros((9, 2, 4), "float32")
    weights = layer.init(seed=0)
    plan = lstmc.jit(lambda x: HEADS[head](layer(weights, x)[0] @ (EYE + 1))).inspect(x).dump("plan")
    *recurrent, _ = products_of(plan)
    assert recurrent and all("flushes denormals" in line for line in recurrent)


def test_the_callers_mode_is_restored():
    assert not lstmc.jit(lambda x: x @ EYE[:, :3])(DENORMAL).any()
    assert (TINY * TINY).all()


def test_an_exported_library_keeps_them_all_when_asked(tmp_path):
    lstmc.compile(lstmc.trace(lambda x: x @ EYE[:, :3], DENORMAL), keep_denormals=True).export(tmp_path / "kept.so")
    np.testing.assert_array_equal(lstmc.load_library(tmp_path / "kept.so").run({"x": DENORMAL})["output"], DENORMAL[:3])


@pytest.mark.parametrize(("dtype", "least"), [("float32", -92), ("float64", -715)])
def test_a_sigmoid_reaches_into_the_denormals(dtype, least):
    x = np.linspace(least, 5, 50, dtype=dtype)
    np.testing.assert_allclose(lstmc.jit(ops.sigmoid)(x), np.exp(-np.logaddexp(0, -np.float64(x))), rtol=2e-5)
