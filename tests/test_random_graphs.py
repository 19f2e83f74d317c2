"""Every stage against the interpreter, on random graphs. LSTMC_TEST_EFFORT=20 tries twenty times as many."""

import os
import pickle

import pytest
from hypothesis import HealthCheck, Phase, example, given, note, settings
from hypothesis import strategies as st

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.ir.building.verifier import verify_module
from lstmc.ir.ops import OPS
from lstmc.passes.pipeline import optimize
from lstmc.passes.registry import PASSES
from lstmc.workbench.fuzz.graphs import DECODING, TRAINING
from tests.random_graphs import random_graph
from tests.rounding import Expected, overflows

# These change a module's meaning, unless they are given arguments that keep it.
WIDENING = "mixed-precision=float64"
SPECIAL = {"gradient": [], "mixed-precision": [WIDENING], "quantize": []}
BUILT_IN = [name for name, function in sorted(PASSES.items()) if function.__module__.startswith("lstmc.")]
PASS_LISTS = [*(text for name in BUILT_IN for text in SPECIAL.get(name, [name])), "unroll,reroll", "inline,reroll"]


def on_random_graphs(count):
    """A test takes a seed and not its graph, which Hypothesis would print as a tree of exponential size."""

    def decorate(test):
        return settings(
            max_examples=count * int(os.environ.get("LSTMC_TEST_EFFORT", "1")),
            phases=[Phase.generate],  # a nearby seed is no simpler a graph
            suppress_health_check=list(HealthCheck),
        )(given(seed=st.integers(0, 2**32))(test))

    return decorate


def noted_graph(seed):
    """One in three has loops that stop and sizes from data, and one in four has marks for a backward pass."""
    extra = DECODING * (seed % 3 == 1) + TRAINING * (seed % 4 == 2)
    graph = random_graph(seed, extra=extra)
    note(f"random_graph({seed}, extra={extra}):\n{graph.module}")
    return graph


def assert_same_meaning(module, expectations):
    verify_module(module)
    for expected in expectations:
        assert (module.inputs, module.outputs) == (expected.module.inputs, expected.module.outputs)
        expected.check(interpret(module, expected.inputs))


def assert_native_code_agrees(module, calls):
    model = lstmc.compile(module)
    for inputs in calls:
        Expected(module, inputs).check(model.run(inputs))


@on_random_graphs(70)
def test_text_and_pickle_give_back_an_equal_module(seed):
    graph = noted_graph(seed)
    text = str(graph.module)
    parsed = lstmc.parse(text)
    assert parsed == graph.module
    assert str(parsed) == text
    assert pickle.loads(pickle.dumps(graph.module)) == graph.module


@on_random_graphs(60)
@example(seed=754429)  # it overflows float32, which gives NaN
def test_each_pass_keeps_the_meaning(seed):
    graph = noted_graph(seed)
    expectations = [Expected(graph.module, inputs) for inputs in graph.calls]
    # Widening is meant to change the result of a call that overflowed.
    in_range = [expected for expected in expectations if not overflows(graph.module, expected.inputs)]
    for passes in PASS_LISTS:
        after = lstmc.passes.run(graph.module, passes)
        if after != graph.module:
            note(f"checking {passes}")
            assert_same_meaning(after, in_range if passes == WIDENING else expectations)


@on_random_graphs(30)
@example(seed=119)  # a loop steps through constant rows on the left of a product
@example(seed=2349)  # it has a product that is large enough
@pytest.mark.filterwarnings("ignore")
def test_quantize_stays_within_the_error_of_rounding_to_bytes(seed):
    graph = noted_graph(seed)
    after = lstmc.passes.run(graph.module, "quantize", verify=True)
    if any(node.op == "matmul" and node.result.dtype == "int32" for node in after.walk()):
        for inputs in graph.calls:
            lstmc.testing.assert_equivalent(graph.module, after, inputs)
    else:
        assert_same_meaning(after, [Expected(graph.module, inputs) for inputs in graph.calls])


@on_random_graphs(70)
def test_the_pipeline_keeps_the_meaning(seed):
    graph = noted_graph(seed)
    optimized = optimize(graph.module)
    assert_same_meaning(optimized, [Expected(graph.module, inputs) for inputs in graph.calls])
    assert lstmc.parse(str(optimized)) == optimized


@on_random_graphs(60)
def test_native_code_agrees(seed):
    graph = noted_graph(seed)
    assert_native_code_agrees(graph.module, graph.calls)


@pytest.mark.parametrize("precision", ["float16", "bfloat16:accumulate=bfloat16"])
@on_random_graphs(10)
def test_native_code_agrees_in_mixed_precision(precision, seed):
    graph = noted_graph(seed)
    assert_native_code_agrees(lstmc.passes.run(graph.module, f"mixed-precision={precision}"), graph.calls)


def test_a_scatter_through_one_broadcast_index_adds_every_update(backend):
    module = lstmc.parse("""
        func @main(%x: int64[2], %index: int64[], %updates: int64[3]) {
          %indices = broadcast %index {shape=[3]}
          %y = scatter %x, %indices, %updates {axis=0, add=true}
          return %y
        }""")
    outputs = lstmc.compile(module, backend=backend).run({"x": [0, 1000], "index": 1, "updates": [1, 10, 100]})
    assert outputs["y"].tolist() == [0, 1111]


def test_the_graphs_use_every_op():
    used = {node.op.name for module in lstmc.testing.modules(300) for node in module.walk()}
    assert used == set(OPS), "add the op to a move in workbench/fuzz/graphs.py, such as `unary`"


def test_the_tolerance_is_tight_enough_to_see_a_small_fault():
    def skewed(b, node, operands):
        return b.mul(b.tanh(*operands), 1.001) if node.op == "tanh" else None

    module, params = lstmc.workloads.unrolled_lstm(3, 4)
    inputs = {name: params.get(name, [[1, -1, 0.5, 2]]) for name in module.inputs}
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        Expected(module, inputs).check(interpret(lstmc.ir.rewrite(module, skewed), inputs))
