"""Loops of small steps, which take in the product before them and whose kernels are inlined."""

import re
from dataclasses import replace

import pytest

import lstmc
from lstmc import TensorType
from lstmc.backend.llvm import program
from lstmc.backend.plan.chunks import stepwise_kernels
from lstmc.backend.plan.kernels import LoopStep, Product
from lstmc.backend.plan.planner import make_plan
from lstmc.passes.pipeline import optimize
from tests.backend.llvm.test_bounds import TARGETS, run_guarded
from tests.layers import assert_close, assert_identical, random_floats, recurrent_layer


def layer_on(steps, batch, hidden, cell=lstmc.nn.LSTM):
    layer = cell(3, hidden)
    weights = layer.init(seed=0)
    return lstmc.trace(lambda x: layer(weights, x)[0], TensorType((steps, batch, 3)))


@pytest.mark.parametrize(
    ("steps", "batch", "hidden", "is_inlined"),
    [("T", 1, 32, True), (40, 1, 8, True), (5, 1, 8, False), ("T", 2, 8, False), ("T", 1, 128, False)],
)
def test_only_a_long_loop_of_small_steps_is_one_function(steps, batch, hidden, is_inlined):
    assembly = lstmc.compile(layer_on(steps, batch, hidden), threads=1).dump("asm")
    assert bool(re.search(r"(?m)^_?model\.(product\d+_)+map\d+\.loop:", assembly)) == is_inlined
    assert bool(re.search(r"(?m)^_?model\.map\d+:", assembly)) != is_inlined


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"{target.cpu}-{target.vector_bytes}")
@pytest.mark.parametrize(("cell", "hidden"), [(lstmc.nn.LSTM, 21), (lstmc.nn.GRU, 32)])
def test_inlining_changes_no_bit_and_stays_in_bounds(cell, hidden, target, monkeypatch):
    module, calls = layer_on("T", 1, hidden, cell), [{"x": random_floats(steps, 1, 3)} for steps in (0, 1, 20)]
    inlined = run_guarded(module, calls, target)
    monkeypatch.setattr(program, "is_one_function", lambda loop: False)
    for inputs, found, called in zip(calls, inlined, run_guarded(module, calls, target), strict=True):
        assert_identical(found, called)
        assert_close(found, {"output": module(**inputs)})


def with_denormals(*, quick):
    return replace(TARGETS[0], has_quick_denormal_fma=quick, l1_bytes=48 * 1024)


@pytest.mark.parametrize(
    ("features", "hidden", "quick", "products"),
    [(4, 32, True, 2), (4, 32, False, 1), (40, 8, True, 1), (4, 48, True, 1)],
)
def test_only_a_small_product_joins_a_small_loop(features, hidden, quick, products):
    module = optimize(lstmc.load(recurrent_layer(features=features, hidden=hidden)))
    (loop,) = (step for step in make_plan(module, with_denormals(quick=quick)).steps if isinstance(step, LoopStep))
    assert sum(isinstance(kernel, Product) for kernel in stepwise_kernels(loop)) == products


@pytest.mark.skipif(not TARGETS[0].has_fma, reason="such a CPU multiplies by FMA")
def test_a_product_in_the_loop_changes_no_bit_and_stays_in_bounds():
    module = lstmc.load(recurrent_layer(features=3, hidden=21, direction="bidirectional"))
    calls = [{"x": random_floats(steps, batch, 3)} for steps, batch in [(0, 2), (2, 0), (1, 1), (40, 7)]]
    for inside, before in zip(
        *(run_guarded(module, calls, with_denormals(quick=x)) for x in (True, False)), strict=True
    ):
        assert_identical(inside, before)
