import os
import time

import numpy as np
import pytest

import lstmc
from lstmc.ir import rewrite
from lstmc.ir.building.verifier import verify_module
from lstmc.testing import modules, reduce
from tests.cases import Case

pytestmark = pytest.mark.filterwarnings("ignore:the modules are equal", "ignore:nothing")


def op_names(module):
    return [node.op.name for node in module.walk()]


def is_broken_by(rule):
    def fails(module):
        try:
            lstmc.testing.assert_equivalent(module, rewrite(module, rule))
        except AssertionError as error:
            return "differs" in str(error)
        return False

    return fails


def subtracts_products(b, node, operands):
    if node.op == "add" and all(x.producer and x.producer.op == "mul" for x in operands):
        return b.sub(*operands)
    return None


def test_a_bug_met_in_silero_reduces_to_its_pattern_within_a_minute():
    module = lstmc.load(Case("models/silero").model, constants={"sr": 16000})
    start = time.process_time()
    small = reduce(module, is_broken_by(subtracts_products))
    assert time.process_time() - start < 60
    assert op_names(small) == ["mul", "mul", "add"]
    assert {x.size for x in small.inputs.values()} == {1}


def test_a_loop_stays_with_the_fewest_steps_if_the_fault_needs_it():
    def reverses(b, node, operands):
        return b.copy(node, operands, reverse=True) if node.op == "scan" else None

    module, params = lstmc.workloads.unrolled_lstm(6, 8, shared_weights=True)
    small = reduce(lstmc.passes.run(lstmc.load(module, constants=params), "reroll"), is_broken_by(reverses))
    assert [node.attrs["length"] for node in small.walk() if node.op == "scan"] == [2]
    assert len(op_names(small)) <= 5


def test_a_fault_within_a_call_comes_out_of_it():
    small = reduce(lstmc.workloads.unrolled_lstm(40, 8)[0], is_broken_by(subtracts_products))
    assert op_names(small) == ["mul", "mul", "add"]


def test_sizes_and_constants_shrink_as_far_as_the_fault_allows():
    b = lstmc.ir.Builder()
    weights = b.constant(np.random.default_rng(0).normal(size=(40, 30)), "float32")
    module = b.module({"y": b.tanh(b.matmul(b.exp(b.input("x", lstmc.TensorType(("B", 40)))), weights))})

    def fails(module):
        products = [node.operands[1].constant for node in module.walk() if node.op == "matmul"]
        return any(w is not None and len(w) > 12 and w.any() for w in products)

    small = reduce(module, fails)
    assert op_names(small) == ["constant", "matmul"]
    np.testing.assert_array_equal(small.main.nodes[0].result.constant, np.ones((13, 1)))


def test_a_named_size_stays_if_the_fault_needs_it():
    module = lstmc.parse("func @main(%x: float32[T, 4]) {\n%a = concat %x, %x {axis=0}\n%y = tanh %a\nreturn %y\n}")
    small = reduce(module, lambda m: any(x.op == "tanh" and not x.result.type.is_static for x in m.walk()))
    assert op_names(small) == ["tanh"]


@pytest.mark.parametrize("seed", range(16))
def test_any_module_reduces_through_valid_ones_to_an_op_that_is_wanted(seed):
    (module,) = modules(1, seed)
    wanted = [name for name in op_names(module) if name not in ("constant", "call", "fused")][-1]

    def fails(candidate):
        verify_module(candidate)
        return wanted in op_names(candidate)

    small = reduce(module, fails)
    assert wanted in op_names(small)
    assert len(op_names(small)) <= 4


def test_an_input_that_nothing_reads_goes():
    module = lstmc.parse("func @main(%x: float32[1], %spare: float32[1]) {\nreturn y = %x\n}")
    assert list(reduce(module, lambda _: True).inputs) == ["x"]


def test_a_module_that_does_not_fail_is_refused():
    with pytest.raises(lstmc.Error, match="nothing to reduce"):
        reduce(next(modules()), lambda module: False)


def test_modules_are_seeded_one_by_one():
    assert list(modules(4, seed=7))[2:] == list(modules(2, seed=9))
    assert len(set(modules(8))) == 8
    for arguments in ({"count": -1}, {"seed": 0.5}):
        with pytest.raises(lstmc.Error, match="must be an integer"):
            modules(**arguments)


@pytest.mark.parametrize("fault", [lambda: time.sleep(60), lambda: os._exit(3)], ids=["hang", "crash"])
def test_with_a_timeout_a_hang_or_a_crash_reduces(fault):
    def fails(module):
        return "sin" in op_names(module) and fault()

    module = lstmc.trace(lambda x: np.sin(np.tanh(x)), np.float32(0))
    assert op_names(reduce(module, fails, timeout=0.5)) == ["sin"]
