"""The size of the code that LLVM is given, and programs that are cut into many functions."""

import numpy as np
import pytest

import lstmc
from lstmc.backend.llvm.host.jit import jit_module
from lstmc.backend.llvm.targets import resolve_target
from lstmc.backend.plan.planner import make_plan
from lstmc.ir import Builder, TensorType
from lstmc.passes import run
from lstmc.passes.pipeline import optimize
from tests.layers import random_floats

BASELINE = resolve_target("x86_64-linux", None)


def function_lengths(module):
    functions = jit_module(make_plan(module, BASELINE)).functions
    return [str(function).count("\n  ") for function in functions]


def long_loop(products, width=4, *, checked=False, reverse=False):
    """Its last kernels read the step's input, and so need the loop's index. The ops are too irregular to reroll."""
    b, random = Builder(), np.random.default_rng(0)
    xs, first = b.input("x", TensorType(("T", "B", width))), b.input("h", TensorType(("B", width)))
    weights = b.constant(random_floats(width, width) / width)

    def step(b, carries, x):
        (h,) = carries
        for choice in random.integers(3, size=products):
            h = b.matmul(h, weights)
            h = [b.add, b.sub, b.maximum][choice](h, x[0])
        h = b.check(b.lt(x[0], 100), h, message="too large") if checked else h
        return [h], [h]

    return b.module({"y": b.scan(step, [first], [xs], reverse=reverse)[1][0]})


def test_no_function_grows_with_the_length_of_a_loop_body():
    short, long = (max(function_lengths(run(long_loop(products), "fuse"))) for products in (100, 400))
    assert long <= 1.1 * short


@pytest.mark.parametrize(("threads", "checked", "reverse"), [(1, True, True), (2, True, False), (2, False, False)])
def test_a_loop_body_in_functions_within_functions(threads, checked, reverse, monkeypatch):
    monkeypatch.setattr("lstmc.backend.llvm.program._STEPS_PER_FUNCTION", 2)
    module = long_loop(7, 64, checked=checked, reverse=reverse)
    inputs = {"x": random_floats(9, 48, 64), "h": random_floats(48, 64)}
    model = lstmc.compile(module, threads=threads)
    expected = lstmc.compile(module, backend="interpreter").run(inputs)["y"]
    np.testing.assert_allclose(model.run(inputs)["y"], expected, rtol=1e-4, atol=1e-5)
    if checked:
        inputs["x"][4, 1, 2] = 200
        with pytest.raises(lstmc.Error, match="too large"):
            model.run(inputs)


@pytest.mark.parametrize("accumulate", [None, "float16"])
def test_float16_without_conversion_instructions_takes_little_more_code(accumulate):
    source, params = lstmc.workloads.unrolled_lstm(10, 100, batch="B", shared_weights=True)
    module = lstmc.load(source, constants=params)
    wide, narrow = (sum(function_lengths(x)) for x in (optimize(module), optimize(module, "float16", accumulate)))
    assert narrow < 2.5 * wide


def test_code_grows_linearly_with_buffers_of_many_sizes():
    def layers(count):
        b = lstmc.ir.Builder()
        ys = [b.input("x", lstmc.TensorType(("T",)))]
        for _ in range(count):
            ys.append(b.pad(b.neg(ys[-1]), 0, 1, 0))
        return b.module({"y": b.stack([b.reduce_sum(y) for y in ys[::-1]])})

    assert sum(function_lengths(layers(120))) < 4.5 * sum(function_lengths(layers(30)))
    y = lstmc.compile(layers(30), pipeline="fuse").run({"x": np.ones(3, "float32")})["y"]
    np.testing.assert_array_equal(y, 3 * (-1) ** np.arange(31))
