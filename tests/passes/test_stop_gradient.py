import re

import numpy as np
import pytest

import lstmc
from lstmc import ops
from lstmc.passes import gradient
from lstmc.passes.registry import PASSES

RNG = np.random.default_rng(0)
W, X = RNG.normal(0, 0.5, (3, 3)), RNG.normal(size=(6, 2, 3))
EAGER_AND_COMPILED = pytest.mark.parametrize("run", [lambda f: f, lstmc.jit], ids=["eager", "jit"])


def network(w, x, stop=ops.stop_gradient):
    def step(h, row):
        h = ops.tanh(stop(h) @ w + row @ stop(w).T * row)
        return h, h

    return ops.sum(ops.scan(step, ops.zeros((2, 3)), x)[1])


def expected_gradients():
    h, d_w, d_x = np.zeros((2, 3)), np.zeros_like(W), []
    for row in X:
        before, h = h, np.tanh(h @ W + row @ W.T * row)
        slope = 1 - h * h
        d_w += before.T @ slope
        d_x.append(slope * (row @ W.T) + (slope * row) @ W)
    return d_w, np.array(d_x)


@EAGER_AND_COMPILED
def test_no_gradient_passes_within_a_loop(run):
    value, gradients = run(lstmc.value_and_grad(network, (0, 1)))(W, X)
    np.testing.assert_allclose(value, network(W, X, lambda x: x))
    for found, expected in zip(gradients, expected_gradients(), strict=True):
        np.testing.assert_allclose(found, expected)


@EAGER_AND_COMPILED
def test_it_holds_in_a_second_derivative(run):
    first = lstmc.grad(lambda x: ops.stop_gradient(x) * x**2)
    assert run(lstmc.value_and_grad(first))(3.0) == (18, 6)


@EAGER_AND_COMPILED
def test_a_nesting_keeps_its_structure_and_types(run):
    found = run(ops.stop_gradient)({"state": (X.astype("float16"), None), "count": np.arange(2), "rate": 0.5})
    assert found["state"][1] is None and type(found["rate"]) is float and found["count"].tolist() == [0, 1]
    np.testing.assert_array_equal(found["state"][0], X.astype("float16"), strict=True)


BUILT_IN = [name for name, function in PASSES.items() if function.__module__.startswith("lstmc.")]


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"gradient", "release-stops"}))
def test_it_survives_a_pass_and_the_text_form(name):
    module = lstmc.parse(str(lstmc.trace(network, W, X)))
    module = lstmc.passes.run(module, f"{name}=float64" if name == "mixed-precision" else name)
    outputs = gradient(module)(W, X, 1.0)
    for found, expected in zip((outputs["grad_w"], outputs["grad_x"]), expected_gradients(), strict=True):
        np.testing.assert_allclose(found, expected)


def test_it_costs_nothing_in_native_code():
    def plan(stop):
        module = lstmc.trace(lambda w, x: network(w, x, stop), W, X)
        return re.sub("#.*", "", lstmc.compile(module).dump("plan"))

    assert plan(ops.stop_gradient) == plan(lambda x: x)
