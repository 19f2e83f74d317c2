"""Rows that a mask leaves out cost no multiplication, and change no result."""

import numpy as np
import pytest

import lstmc
from lstmc import TensorType, ops
from tests.backend.llvm.test_bounds import TARGETS, run_guarded
from tests.layers import assert_close, assert_identical, random_floats

R = random_floats(48, 48, seed=1) / 7


def products(model):
    lines = [line.strip() for line in model.dump("plan").splitlines()]
    return [line for line in lines if line.startswith(("product", "int8 product", "int16 product"))]


def ragged(steps, batch, features, seed=0):
    """The padding holds NaN, so any use of it shows."""
    lengths = np.random.default_rng(seed).integers(0, steps + 1, batch)
    x = random_floats(steps, batch, features, seed=seed)
    return {"x": np.where((np.arange(steps)[:, None] < lengths)[..., None], x, np.float32("nan")), "lengths": lengths}


@pytest.mark.parametrize(("cell", "precision"), [("LSTM", None), ("GRU", None), ("GRU", "int16"), ("GRU", "int8")])
def test_a_layer_skips_its_padding(cell, precision):
    layer = getattr(lstmc.nn, cell)(35, 43, bidirectional=cell == "LSTM")
    weights = layer.init(0)
    types = TensorType(("T", "B", 35)), TensorType(("B",), "int64")
    module = lstmc.trace(lambda x, lengths: layer(weights, x, lengths=lengths)[0], *types)
    assert all("skips masked rows" in line for line in products(lstmc.compile(module, precision=precision)))
    calls = [ragged(steps, batch, 35, seed=batch) for steps, batch in [(0, 3), (4, 0), (3, 1), (9, 5), (30, 23)]]
    for inputs, outputs in zip(calls, run_guarded(module, calls, TARGETS[2], precision), strict=True):
        assert_close(outputs, {"output": module(**inputs)}, atol={None: 1e-5, "int16": 1e-3, "int8": 0.05}[precision])


def keeping(mask_of):
    def f(h, xs, masks):
        def step(h, pair):
            new = ops.tanh(h @ R + pair[0])
            return mask_of(pair[1], new, h)

        return ops.scan(step, h, (xs, masks))

    return f


@pytest.mark.parametrize(
    ("step", "skips"),
    [
        (lambda mask, new, old: (ops.where(mask[:, None], new, old), None), True),
        (lambda mask, new, old: (ops.where(mask[:, None], new - new.mean(1, keepdims=True), old), None), True),
        (lambda mask, new, old: (ops.where(mask[:, None], new, old), new), False),
        (lambda mask, new, old: (ops.where(mask[:, None], new - new.mean(0), old), None), False),
        (lambda mask, new, old: (ops.where(mask[:, None], new[::-1], old), None), False),
        (lambda mask, new, old: (ops.where(mask[:, None], new.T, old), None), False),
        (lambda mask, new, old: (ops.where(mask, new, old), None), False),
        (lambda mask, new, old: (ops.where(mask[:, None], old, new), None), False),
    ],
    ids=["masked", "within rows", "returned", "across rows", "reversed", "transposed", "columns", "other branch"],
)
def test_only_rows_that_nothing_reads_are_skipped(step, skips):
    arguments = random_floats(48, 48), random_floats(5, 48, 48, seed=2), random_floats(5, 48, seed=3) > 0
    module = lstmc.trace(keeping(step), *arguments)
    model, inputs = lstmc.compile(module), dict(zip(module.inputs, arguments, strict=True))
    assert any("skips masked rows" in line for line in products(model)) == skips
    assert_close(model.run(inputs), lstmc.compile(module, backend="interpreter").run(inputs))


def test_the_rows_of_a_mapped_loop_stop_costing_when_they_stop():
    def f(h, count):
        return ops.while_loop(lambda s: s[1] < count, lambda s: (ops.tanh(s[0] @ R), s[1] + 1), (h, 0))[0]

    arguments = random_floats(9, 48), np.arange(9)
    call = lstmc.jit(lstmc.vmap(f)).inspect(*arguments)
    assert ["skips masked rows" in line for line in products(call.model)] == [True]
    np.testing.assert_allclose(call.model.run(call.inputs)["output"], list(map(f, *arguments)), atol=1e-5)


def test_the_backward_pass_skips_the_padding_too():
    layer = lstmc.nn.LSTM(32, 32)
    weights = layer.init(0)
    gradient = lstmc.grad(lambda weights, x, lengths: (layer(weights, x, lengths=lengths)[0] ** 2).sum(), (0, 1))
    fast = lstmc.jit(gradient, dynamic={"x": {0: "T"}})
    model = fast.inspect(weights, *ragged(3, 13, 32).values()).model
    assert sum("skips masked rows" in line for line in products(model)) == 4
    assert sum(node.op == "while" for node in model.optimized.walk()) == 2  # the weights' gradients
    for steps in (0, 3, 70):
        x, lengths = ragged(steps, 13, 32).values()
        (found, by_x), (expected, exact_by_x) = fast(weights, x, lengths), gradient(weights, x, lengths)
        assert_close(found | {"x": by_x}, expected | {"x": exact_by_x}, atol=1e-4)


@pytest.mark.parametrize(("rows", "columns"), [(700, 64), (9, 4000)])
def test_threads_share_a_masked_product(rows, columns, monkeypatch):
    monkeypatch.setattr("lstmc.runtime.native.usable_cores", lambda: 2)
    w = random_floats(300, columns)
    inputs = {"x": random_floats(rows, 300), "mask": random_floats(rows, 1) > 0}
    module = lstmc.trace(lambda x, mask: ops.where(mask, x @ w, 1.0), *inputs.values())
    alone, shared = (lstmc.compile(module, threads=threads) for threads in (1, 2))
    assert all("threads share" in line and "skips" in line for line in products(shared))
    assert_close(alone.run(inputs), {"output": module(**inputs)}, atol=1e-3)
    assert_identical(shared.run(inputs), alone.run(inputs))
