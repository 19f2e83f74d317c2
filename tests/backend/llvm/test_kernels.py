"""Kernels against NumPy and ONNX Runtime, at sizes that reach each remainder path."""

import re
from dataclasses import replace

import numpy as np
import pytest

import lstmc
from lstmc.backend.llvm.targets import host_target
from lstmc.compiler import pipeline
from lstmc.runtime import native
from tests.layers import assert_close, assert_identical, onnx_runtime, random_floats, recurrent_layer


def product_model(rows, depth, columns, weights=None, dtype="float32"):
    b = lstmc.ir.Builder()
    x = b.input("x", lstmc.TensorType((rows, depth), dtype))
    w = b.input("w", lstmc.TensorType((depth, columns), dtype)) if weights is None else b.constant(weights, dtype)
    bias = b.input("bias", lstmc.TensorType((columns,), dtype))
    return lstmc.compile(b.module({"y": b.add(b.matmul(x, w), bias)}))


def product_inputs(rows, depth, columns):
    return {"x": random_floats(rows, depth), "w": random_floats(depth, columns, seed=1), "bias": random_floats(columns)}


def assert_product(model, inputs):
    y = model.run({name: inputs[name] for name in model.inputs})["y"]
    np.testing.assert_allclose(y, inputs["x"].astype("float64") @ inputs["w"] + inputs["bias"], rtol=1e-4, atol=1e-4)


def test_one_product_serves_every_size():
    model = product_model("M", "K", "N")
    for rows in [*range(15), 31, 500]:
        for depth, columns in [(0, 3), (1, 1), (5, 0), (7, 8), (3, 17), (300, 16), (9, 131)]:
            assert_product(model, product_inputs(rows, depth, columns))


@pytest.mark.parametrize("columns", [1, 7, 24, 33, 257])
def test_packed_weights_with_any_number_of_rows(columns):
    model = product_model("M", 19, columns, product_inputs(1, 19, columns)["w"])
    for rows in [*range(14), 2000]:
        assert_product(model, product_inputs(rows, 19, columns))


@pytest.mark.parametrize("columns", [64, 96])
@pytest.mark.parametrize("factor", [1, 2, 3, 7, 20])
def test_rows_that_are_a_multiple_need_fewer_tiles(factor, columns):
    b, w = lstmc.ir.Builder(), random_floats(3, columns)
    model = lstmc.compile(
        b.module({"y": b.matmul(b.input("x", lstmc.TensorType(("A", "B", factor, 3))), b.constant(w))})
    )
    for count in [*range(14), 701]:
        x = random_floats(count, 1, factor, 3)
        np.testing.assert_allclose(model.run({"x": x})["y"], x @ w, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 200), (2, 104), (3, 45), (4, 72), (5, 9), (7, 33), (32, 40)])
def test_fixed_sizes_with_run_time_weights(rows, columns, dtype):
    assert_product(product_model(rows, 11, columns, dtype=dtype), product_inputs(rows, 11, columns))


@pytest.mark.parametrize("batch", ["B", 1, 17])
def test_weights_streamed_as_on_zen_5(monkeypatch, batch):
    small_caches = replace(host_target(), l1_bytes=256, l2_bytes=1024, reads_one_stream_fastest=True)
    monkeypatch.setattr(pipeline, "host_target", lambda: small_caches)
    layer = recurrent_layer(hidden=75, batch=batch)
    model = lstmc.compile(layer)
    for rows in (1, 2, 7, 50) if batch == "B" else (batch,):
        inputs = {"x": random_floats(5, rows, 5)}
        assert_close(model.run(inputs), onnx_runtime(layer, inputs))


@pytest.mark.parametrize("rows", [1, 2, 5, 12, 13, 24, 25, 49])
def test_fixed_rows_in_blocks_and_shares(monkeypatch, rows):
    monkeypatch.setattr(native, "usable_cores", lambda: 8)
    for declared, depths in (("K", (1, 250, 3000)), (600, (600,))):
        model = product_model(rows, declared, 40)
        for depth in depths:
            assert_product(model, product_inputs(rows, depth, 40))


def test_a_row_has_the_same_bits_in_any_batch():
    inputs = product_inputs(13, 50, 70)
    model = product_model("M", 50, 70, inputs.pop("w"))
    whole = model.run(inputs)["y"]
    for rows in range(1, 13):
        assert_identical(model.run({**inputs, "x": inputs["x"][:rows]}), {"y": whole[:rows]})


def test_a_long_sum_keeps_its_digits():
    b = lstmc.ir.Builder()
    model = lstmc.compile(b.module({"sum": b.reduce_sum(b.input("x", lstmc.TensorType(("N", 2))), 0)}))
    total = model.run({"x": np.full((3_000_000, 2), 0.1, "float32")})["sum"]
    np.testing.assert_allclose(total, 300_000, rtol=1e-6)


@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("hidden", [1, 33])
def test_one_compiled_layer_serves_every_length_and_batch(op, hidden):
    layer = recurrent_layer(op, hidden=hidden, direction="bidirectional", lengths=True)
    model = lstmc.compile(layer)
    for steps, batch in [(1, 1), (2, 3), (7, 4), (300, 1), (41, 13), (3, 200)]:
        lengths = np.random.default_rng(0).integers(1, steps + 1, batch, dtype="int32")
        inputs = {"x": random_floats(steps, batch, 5), "lengths": lengths}
        assert_close(model.run(inputs), onnx_runtime(layer, inputs))


@pytest.mark.parametrize(("steps", "batch"), [(97, 1), (101, 3), (7, 9), (5, 40)])
def test_fixed_lengths_that_chunks_do_not_divide(monkeypatch, steps, batch):
    monkeypatch.setattr(pipeline, "host_target", lambda: replace(host_target(), l1_bytes=32 * 1024))
    layer = recurrent_layer(steps=steps, batch=batch, hidden=48, direction="bidirectional", lengths=True)
    inputs = {"x": random_floats(steps, batch, 5), "lengths": steps - np.arange(batch, dtype="int32") % steps}
    model = lstmc.compile(layer)
    assert "$chunk" in model.dump("plan")
    assert_close(model.run(inputs), onnx_runtime(layer, inputs))


def test_the_assembly_has_full_width_fma_and_no_outside_call():
    assembly = lstmc.compile(recurrent_layer(hidden=64), threads=1).dump("asm")
    target = host_target()
    if target.has_fma:
        register = {16: "xmm", 32: "ymm", 64: "zmm"}[target.vector_bytes]
        assert re.search(rf"vfmadd\d+ps.*%{register}" if target.is_x86 else r"fmla.*\.4s", assembly)
    # The poll for Ctrl-C alone calls into Python.
    assembly = re.sub(r"^\S*model\.poll:.*?^\S*func_end\d+:", "", assembly, count=1, flags=re.MULTILINE | re.DOTALL)
    callees = re.findall(r"^\s+(?:callq?|bl)\s+(\S+)", assembly, re.MULTILINE)
    assert callees
    assert all("model." in callee for callee in callees)


def test_a_long_straight_program_runs_in_order():
    b = lstmc.ir.Builder()
    value = x = b.input("x", lstmc.TensorType((5,)))
    expected = array = random_floats(5)
    for size in range(150):
        value = b.add(b.flip(value, 0), b.mul(x, size % 7))
        expected = expected[::-1] + array * np.float32(size % 7)
    assert_close(lstmc.compile(b.module({"y": value})).run({"x": array}), {"y": expected})


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "bool"])
@pytest.mark.parametrize("declared", [("A", "B", "C"), (2, 23, 37)])
def test_transposing_copies(dtype, declared):
    b = lstmc.ir.Builder()
    x = b.input("x", lstmc.TensorType(declared, dtype))
    model = lstmc.compile(b.module({"last": b.transpose(x, (0, 2, 1)), "all": b.transpose(x)}))
    assert "transpose" in model.dump("plan")
    for shape in [(2, 23, 37), *([(1, 4, 16), (5, 0, 3), (3, 1, 1), (2, 700, 900)] if "A" in declared else [])]:
        array = (random_floats(*shape) * 3).astype("int8").astype(dtype)
        assert_identical(model.run({"x": array}), {"last": array.transpose(0, 2, 1), "all": array.T})
