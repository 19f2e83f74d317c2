"""Denormals are flushed where that is quick and harmless, and kept where they could matter."""

from dataclasses import replace

import numpy as np
import pytest

import lstmc
from lstmc import ops
from lstmc.backend.llvm import machine
from lstmc.backend.llvm.host.jit import jit_module
from lstmc.backend.llvm.targets import host_target, resolve_target
from lstmc.backend.plan.kernels import Product, kernels_in
from lstmc.backend.plan.planner import make_plan
from lstmc.passes.pipeline import optimize
from tests.backend.llvm.test_bounds import run_guarded

EYE = np.eye(4, dtype="float32")
FLUSHING = replace(host_target(), has_quick_denormal_fma=False)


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
    "growing tanh": (repeated(lambda h: ops.tanh(h @ (2 * EYE)), 140), DENORMAL),
    "huge weights before a tanh": (lambda x, w: ops.tanh(x @ w), DENORMAL, EYE * 1e38),
    "huge weights in a loop": (lambda x, w: repeated(lambda h: ops.tanh(h @ w), 2)(x), DENORMAL, EYE * 1e20),
    "a zero in the bias": (lambda x: ops.log(x @ (EYE + 1) + floats(1, 2, 0, 3)), DENORMAL),
    "a tiny bias": (lambda x: ops.log(x @ (EYE + 1) + floats(1, 2, 3, 4) * 1e-38), DENORMAL * 20),
    "a bias that is an input": (lambda x, bias: ops.log(x @ (EYE + 1) + bias), DENORMAL, floats(0, 0, 0, 0)),
    "huge weights beside a bias": (lambda x: x @ (EYE * 1e37 + 1) + floats(1, 2, 3, 4) * 1e-3, DENORMAL),
    "denormal weights": (lambda x: x @ ((EYE + 1) * 1e-40) + floats(1, 2, 3, 4) * 1e-3, floats(1, 2, 3, 4) * 1e37),
    "sums with and without a bias": (lambda x: ops.stack([y := x @ (EYE + 1), y + floats(1, 2, 3, 4)]), DENORMAL),
    "a mask around a bias": (
        lambda x, mask: ops.where(mask, (y := x @ (EYE + 1)) + floats(1, 2, 3, 4), y),
        DENORMAL,
        np.array([True, False] * 2),
    ),
    "a term after a bias": (lambda x, y: ops.relu(x @ (EYE + 1) - floats(1, 2, 3, 4)) + y, DENORMAL, DENORMAL),
    "a small factor after a bias": (lambda x: (x @ (EYE + 1) + floats(1, 2, 3, 4)) * np.float32(1e-40), DENORMAL),
    "running product": (
        lambda x: ops.scan(lambda h, a: (h * a, None), ops.ones(()), x)[0],
        floats(1e-20, 1e-20, 1e20, 1e20),
    ),
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_a_denormal_that_matters_is_kept(name):
    f, *arguments = SENSITIVE[name]
    module = lstmc.trace(f, *arguments)
    (found,) = run_guarded(module, [dict(zip(module.inputs, arguments, strict=True))], FLUSHING)
    for result in (found["output"], lstmc.jit(f)(*arguments)):
        np.testing.assert_allclose(result, f(*arguments), rtol=1e-3)


def test_a_state_keeps_what_the_next_call_divides_by():
    module = lstmc.trace(lambda state: {"next": state @ (EYE * 1e-20), "y": ops.log(state)}, TINY)
    state = lstmc.compile(module).run({"state": TINY})["next"]
    np.testing.assert_allclose(state, DENORMAL, rtol=1e-3)


def flushing_products(f, *arguments, **options):
    plan = make_plan(optimize(lstmc.trace(f, *arguments)), FLUSHING, **options)
    return [kernel.flushes for kernel in kernels_in(plan.steps) if isinstance(kernel, Product)]


@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
def test_a_recurrent_layer_flushes_its_input_and_keeps_its_state(cell):
    layer, x = getattr(lstmc.nn, cell)(8, 8), lstmc.TensorType(("T", 2, 8))
    weights = layer.init(seed=0)
    assert flushing_products(lambda x: layer(weights, x)[0], x) == [True, False]
    assert flushing_products(lambda x: layer(weights, x)[0], x, keep_denormals=True) == [False, False]


def test_a_layer_with_lengths_or_a_second_term_flushes_too():
    layer, x = lstmc.nn.LSTM(8, 8), np.ones((20, 4, 8), "float32")
    weights = layer.init(seed=0)
    assert flushing_products(lambda x, n: layer(weights, x, lengths=n)[0], x, np.int32([1, 2, 3, 4]))[0]
    assert flushing_products(lambda x, y: x @ (EYE + 1) + y + floats(1, 2, 3, 4), TINY, TINY) == [True]


def test_flushing_changes_no_bit_and_ends_with_the_call():
    def layer(x):
        return ops.maximum(x @ (EYE + 1) + floats(1e-9, -2, 3, 4), 0)

    assert flushing_products(layer, DENORMAL) == [True]
    (found,) = run_guarded(lstmc.trace(layer, DENORMAL), [{"x": DENORMAL}], FLUSHING)
    np.testing.assert_array_equal(found["output"], layer(DENORMAL))
    assert (TINY * TINY).all()


def test_a_relus_gradient_sees_a_denormal():
    gradient = lstmc.grad(lambda x: ops.where((y := x @ EYE[:, :3]) <= 0, 0.1 * y, y).sum())
    np.testing.assert_array_equal(lstmc.jit(gradient)(DENORMAL), [1, 1, 1, 0])


def test_zen_5_multiplies_by_fma_and_keeps_the_sign_of_zero():
    x, y = floats(0, -0.0, 0, 1e-40), floats(-1, -1, 1, -2)
    plan = make_plan(optimize(lstmc.trace(lambda x, y: x * y, x, y)), resolve_target("x86_64-linux", "znver5"))
    assert "vmulps" not in machine.assembly(jit_module(plan), plan.target)
    assert lstmc.jit(lambda x, y: x * y)(x, y).tobytes() == (x * y).tobytes()


def test_bfloat16_keeps_its_instruction_before_a_division():
    module = lstmc.trace(lambda x: 1 / ops.sqrt(x @ (EYE + 1)), TINY)
    assert (
        "avx512bf16"
        in make_plan(optimize(module, "bfloat16"), resolve_target("x86_64-linux", "znver4")).target.features
    )


def test_an_exported_library_keeps_them_too(tmp_path):
    lstmc.compile(lstmc.trace(lambda x: x @ EYE[:, :3], DENORMAL)).export(tmp_path / "kept.so")
    np.testing.assert_array_equal(lstmc.load_library(tmp_path / "kept.so").run({"x": DENORMAL})["output"], DENORMAL[:3])


@pytest.mark.parametrize(("dtype", "least"), [("float32", -92), ("float64", -715)])
def test_a_sigmoid_reaches_into_the_denormals(dtype, least):
    x = np.linspace(least, 5, 50, dtype=dtype)
    np.testing.assert_allclose(lstmc.jit(ops.sigmoid)(x), np.exp(-np.logaddexp(0, -np.float64(x))), rtol=2e-5)
