"""Loops whose kernels are inlined into them."""

import re

import pytest

import lstmc
from lstmc import TensorType
from lstmc.backend.llvm import program
from tests.backend.llvm.test_bounds import TARGETS, run_guarded
from tests.layers import assert_close, assert_identical, random_floats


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
    assert bool(re.search(r"(?m)^_?model\.product\d+_product\d+_map\d+\.loop:", assembly)) == is_inlined
    assert bool(re.search(r"(?m)^_?model\.product\d+:", assembly)) != is_inlined


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"{target.cpu}-{target.vector_bytes}")
@pytest.mark.parametrize(("cell", "hidden"), [(lstmc.nn.LSTM, 21), (lstmc.nn.GRU, 32)])
def test_inlining_changes_no_bit_and_stays_in_bounds(cell, hidden, target, monkeypatch):
    module, calls = layer_on("T", 1, hidden, cell), [{"x": random_floats(steps, 1, 3)} for steps in (0, 1, 20)]
    inlined = run_guarded(module, calls, target)
    monkeypatch.setattr(program, "is_one_function", lambda loop: False)
    for inputs, found, called in zip(calls, inlined, run_guarded(module, calls, target), strict=True):
        assert_identical(found, called)
        assert_close(found, {"output": module(**inputs)})
