import re

import numpy as np
import pytest

import lstmc
from lstmc import ops
from lstmc.ir import Builder, TensorType
from lstmc.passes.precision import quantize
from tests.layers import assert_close, assert_identical, onnx_runtime, random_floats, recurrent_layer

W, BIAS = random_floats(100, 70, seed=1), random_floats(70, seed=2)


def dense(rows="M", weights=W):
    b = Builder()
    x = b.input("x", TensorType((rows, len(weights)), weights.dtype))
    return b.module({"y": b.add(b.matmul(x, b.constant(weights)), b.constant(BIAS.astype(weights.dtype)))})


def by_definition(x, weights):
    """In float64, so a rare value near a half may round the other way."""
    x, weights = x.astype("float64"), weights.astype("float64")
    rows, columns = np.abs(x).max(-1, keepdims=True) / 127, np.abs(weights).max(-2, keepdims=True) / 127
    return np.rint(x / rows) @ np.rint(weights / columns) * rows * columns


def product_types(module):
    return [str(node.operands[1].type) for node in module.walk() if node.op == "matmul"]


def constant_bytes(module):
    return sum(node.result.constant.nbytes for node in module.walk() if node.op == "constant")


def test_a_dense_layer_follows_the_definition(backend):
    x = random_floats(5, 100) * np.float32([[1], [1e-20], [1e20], [3], [1e-3]])
    y = lstmc.compile(dense(), precision="int8", backend=backend).run({"x": x})["y"]
    np.testing.assert_allclose(y, by_definition(x, W) + BIAS, rtol=1e-5, atol=1e-6)


def test_weights_round_to_nearest_even_and_a_column_of_zeros_stays_zero():
    steps, scales = quantize.quantize_columns(np.float32([[127, 0], [0.5, 0], [1.5, 0], [-2.5, 0]]))
    assert (steps.T.tolist(), scales.tolist()) == ([[127, 0, 2, -2], [0] * 4], [[1, 0]])


def test_odd_rows(backend):
    x = np.tile(random_floats(1, 100), (6, 1))
    x[1], x[2], x[3, 7], x[4, 7], x[5] = 0, 0, np.nan, -np.inf, 1e-42
    x[2, 3] = 3e38
    weights = W / np.abs(W).max()
    model = lstmc.compile(dense(weights=weights), precision="int8", backend=backend)
    y = model.run({"x": x})["y"]
    np.testing.assert_array_equal(y[0], model.run({"x": x[:1]})["y"][0])
    np.testing.assert_array_equal(y[[1, 5]], [BIAS, BIAS])
    np.testing.assert_allclose(y[2], 3e38 * weights[3], atol=3e38 / 250)
    assert np.isnan(y[3]).all()
    np.testing.assert_allclose(y[4] / 3.4e38, -128 / 127 * weights[7], atol=1 / 200)


def test_the_ir_holds_one_byte_for_each_weight_and_survives_every_later_step(tmp_path):
    module = lstmc.passes.run(dense(), "quantize")
    assert product_types(module) == ["int8[100, 70]"]
    assert lstmc.passes.run(module, "quantize") == lstmc.passes.run(module, "fold,simplify,fold")
    optimized = lstmc.compile(module, precision="float32").optimized
    assert constant_bytes(module) == constant_bytes(optimized) < W.size + 8 * 70 + 50
    module.save(tmp_path / "small.lir")
    assert lstmc.load(tmp_path / "small.lir") == module


@pytest.mark.parametrize(
    "weights",
    [random_floats(16, 1000), random_floats(1000, 2), random_floats(32, 32), np.where(W > 3, np.inf, W)],
    ids=["short", "narrow", "small", "infinite"],
)
def test_products_that_would_not_gain_are_left(weights):
    module = lstmc.trace(lambda x: x @ weights, TensorType(("M", len(weights))))
    assert product_types(lstmc.passes.run(module, "quantize")) == product_types(module)


def test_weights_that_arrive_at_run_time_are_left():
    module = lstmc.trace(lambda x, w: x @ w, random_floats(3, 100), W)
    assert product_types(lstmc.passes.run(module, "quantize")) == ["float32[100, 70]"]


STACK = random_floats(3, 100, 70, seed=3)


@pytest.mark.parametrize(
    ("function", "shape", "expected"),
    [
        (lambda x: W.T @ x, (100, 4), lambda x: by_definition(x.T, W).T),
        (lambda x: W.T @ x, (100,), lambda x: by_definition(x, W)[0]),
        (lambda x: W.T @ x, (2, 100, 4), lambda x: by_definition(x.mT, W).mT),
        (lambda x: x @ STACK, (3, 2, 100), lambda x: by_definition(x, STACK)),
        (lambda x: STACK.mT @ x, (3, 100, 2), lambda x: by_definition(x.mT, STACK).mT),
        (lambda x: x @ ops.transpose(W.T * 2), (2, 2, 100), lambda x: by_definition(x, 2 * W)),
        (
            lambda x: ops.concatenate([x[:, :30] * 50, x[:, 30:]], 1) @ W,
            (2, 100),
            lambda x: x[:, :30] * 50 @ W[:30].astype("float64") + by_definition(x[:, 30:], W[30:]),
        ),
    ],
    ids=["left", "vector", "left of many", "stack", "left stack", "derived", "joined"],
)
def test_each_way_of_writing_a_product(function, shape, expected, backend):
    x = random_floats(*shape)
    module = lstmc.trace(function, x)
    (y,) = lstmc.compile(module, precision="int8", backend=backend).run({"x": x}).values()
    np.testing.assert_allclose(y, expected(x), rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_float_types_keep_theirs(dtype, backend):
    x, weights = random_floats(3, 100).astype(dtype), W.astype(dtype)
    y = lstmc.compile(dense(weights=weights), precision="int8", backend=backend).run({"x": x})["y"]
    assert y.dtype == dtype
    np.testing.assert_allclose(y, by_definition(x, weights) + BIAS, atol=0.04 if dtype == "float16" else 1e-9)


def test_a_sum_that_could_overflow_is_split():
    depth = 140_000
    weights = np.ones((depth, 64), "float32")
    weights[0, 0] = 0
    module = lstmc.trace(lambda x: x @ weights, TensorType((1, depth)))
    (y,) = lstmc.compile(module, precision="int8").run({"x": np.ones((1, depth), "float32")}).values()
    np.testing.assert_allclose(y, depth, rtol=1e-5)


@pytest.mark.parametrize("op", ["LSTM", "GRU"])
def test_a_layer_is_close_to_onnx_runtime_and_no_row_depends_on_another_or_on_threads(op, monkeypatch):
    monkeypatch.setattr("lstmc.runtime.native.usable_cores", lambda: 2)
    layer, x = recurrent_layer(op, features=65, hidden=131, direction="bidirectional"), random_floats(9, 26, 65)
    model = lstmc.compile(layer, precision="int8", threads=1)
    assert {tensor[:4] for tensor in product_types(model.optimized)} == {"int8"}
    whole = model.run({"x": x})
    assert_close(whole, onnx_runtime(layer, {"x": x}), rtol=0, atol=0.03)
    assert_identical(lstmc.compile(layer, precision="int8", threads=2).run({"x": x}), whole)
    fixed = lstmc.compile(layer, precision="int8", shapes={"x": (9, 1, 65)})
    for one in (model, fixed):
        np.testing.assert_array_equal(one.run({"x": x[:, 4:5]})["y"], whole["y"][:, :, 4:5])
    for empty in (x[:0], x[:, :0]):
        assert model.run({"x": empty})["y"].size == 0


def test_the_input_product_leaves_the_loop_and_each_rescaling_joins_its_product():
    plan = lstmc.compile(recurrent_layer(steps=8, batch=1, features=64, hidden=64), precision="int8").dump("plan")
    assert re.search(r"\nproduct\d+: int8 product 8 x 64 x 256 \(cast, 2 mul, add\)", plan)
    assert re.search(r"\n  product\d+: int8 product 1 x 64 x 256 \(cast, 2 mul, add\)", plan)


@pytest.mark.parametrize("shared", [True, False])
def test_the_unrolled_workload_becomes_one_loop_over_int8_weights(shared, backend):
    module, params = lstmc.workloads.unrolled_lstm(20, 33, shared_weights=shared)
    module = lstmc.load(module, constants=params)
    inputs = {name: random_floats(1, 33, seed=seed) for seed, name in enumerate(module.inputs)}
    model = lstmc.compile(module, precision="int8", backend=backend)
    assert product_types(model.optimized) == ["int8[33, 132]"] * 2
    assert_close(model.run(inputs), lstmc.compile(module, backend="interpreter").run(inputs), rtol=0, atol=5e-3)


def test_accumulate_is_refused():
    with pytest.raises(lstmc.Error, match="always accumulate in int32"):
        lstmc.compile(dense(), precision="int8", accumulate="float16")
