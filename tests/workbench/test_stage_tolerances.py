"""A lossy stage must neither hide a wrong pass after it nor get a right one blamed."""

import math

import numpy as np
import pytest

import lstmc
from lstmc.compiler.options import Options
from lstmc.passes import registry
from lstmc.workbench.fuzz.faults import campaign, smallest_fault
from lstmc.workbench.verify.random_inputs import random_inputs
from lstmc.workbench.verify.verification import Checker

MODES = [
    {"precision": "float16"},
    {"precision": "float16", "accumulate": "float16"},
    {"precision": "bfloat16"},
    {"precision": "bfloat16", "accumulate": "bfloat16"},
    {"precision": "int8"},
    {"precision": "int16"},
]
X = {"x": np.random.default_rng(0).uniform(-1, 1, (4, 2, 64)).astype("float32")}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "PASSES", dict(registry.PASSES))


def layer():
    lstm = lstmc.nn.LSTM(64, 64)
    params = lstm.init(seed=0)
    return lstmc.trace(lambda x: lstm(params, x), lstmc.TensorType(("T", "B", 64)))


def replacing(op, replacement):
    def mine(module):
        return lstmc.ir.rewrite(module, lambda b, node, xs: replacement(b, *xs) if node.op == op else None)

    return mine


def scaled(factor):
    return replacing("sigmoid", lambda b, x: b.mul(b.sigmoid(x), factor))


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_an_error_of_a_percent_is_found_after_a_conversion(mode):
    report = lstmc.verify(layer(), X, passes=["after=inline", scaled(1.01)], **mode)
    assert report.stage == "mine" and " = mul " in report.value


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_pass_that_only_rounds_differently_is_accepted_after_a_conversion(mode):
    through_tanh = replacing("sigmoid", lambda b, x: b.add(b.mul(b.tanh(b.mul(x, 0.5)), 0.5), 0.5))
    with_rounded_constants = replacing("tanh", lambda b, x: b.tanh(b.mul(b.mul(x, math.pi), 1 / math.pi)))
    assert lstmc.verify(layer(), X, passes=["after=inline", through_tanh, with_rounded_constants], **mode)


@pytest.mark.parametrize("place", ["", "before=fuse"])
def test_a_registered_tolerance_serves_its_own_pass_alone(place):
    rough = lstmc.passes.register("rough", atol=0.05)(scaled(1.01))
    assert lstmc.verify(layer(), X, passes=[place, "rough"]) and lstmc.verify(layer(), X, passes=[place, rough])
    assert lstmc.verify(layer(), X, passes=[place, "rough", scaled(1.002)]).stage == "mine"
    assert lstmc.verify(layer(), X, passes=[place, "rough"], atol=1e-5).stage == "rough"


@pytest.mark.parametrize("tolerance", [{"atol": -1}, {"rtol": "0.1"}, {"atol": math.nan}])
def test_a_wrong_tolerance_is_refused(tolerance):
    with pytest.raises(lstmc.Error, match="must be a number of at least 0"):
        lstmc.passes.register("rough", **tolerance)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_conversion_whose_result_is_constant_keeps_its_tolerance(dtype):
    b = lstmc.ir.Builder()
    module = b.module({"y": b.matmul(b.constant([[1.0]], "float32"), b.constant([[-0.8]], "float32"))})
    assert lstmc.verify(module, precision=dtype, accumulate=dtype)


def test_a_conversion_that_loses_too_much_hides_no_wrong_pass():
    module = lstmc.trace(lambda x, y: lstmc.ops.sigmoid(x @ y), np.ones((2, 2), "f4"), np.ones((2, 1), "f4"))
    inputs = {"x": np.array([[2049, -2048], [0.5, 0.5]], "f4"), "y": np.ones((2, 1), "f4")}
    assert lstmc.verify(module, inputs, precision="float16").stage == "mixed-precision=float16"
    assert lstmc.verify(module, inputs, precision="float16", passes=["before=fuse", scaled(1.01)]).stage == "mine"


@pytest.mark.parametrize("seed", [888090, 362])  # the second has a bfloat16 product that overflows float16
def test_fuzzing_blames_no_conversion_for_an_ill_conditioned_module(seed):
    assert not campaign(Checker("", Options("float16", "float16"), seed=seed), 1).fault


def test_int16_is_held_to_the_error_of_its_own_scales():
    module, params = lstmc.workloads.unrolled_lstm(3, 64)
    assert lstmc.verify(lstmc.load(module, constants=params), precision="int16")


def test_the_drift_is_measured_where_int16_rearranges_the_loops():
    module = lstmc.passes.gradient(layer())
    report = lstmc.verify(module, random_inputs(module), precision="int16")
    assert report.ok and report.drift and all(0 < max(errors) < 0.01 for errors in report.drift.values())


@pytest.mark.parametrize("first", ["sin", "cos"])
def test_the_reducer_keeps_to_the_fault_that_it_started_from(first):
    def two_faults(module):
        rules = {"sin": "tanh", "cos": "erf"}
        return lstmc.ir.rewrite(module, lambda b, n, xs: b.apply(rules[n.op], *xs) if n.op in rules else None)

    second = {"sin": "cos", "cos": "sin"}[first]
    b = lstmc.ir.Builder()
    x = b.input("x", lstmc.TensorType((3,)))
    module = b.module({"y": b.apply(second, b.neg(b.apply(first, x)))})
    fault = smallest_fault(Checker([two_faults], Options()), module, None)
    assert [node.op for node in fault.example.module.walk()] == [first]
