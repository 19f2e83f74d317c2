"""The batching rules, against the interpreter on one row at a time."""

import itertools
import random

import numpy as np
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.ir import Builder, Kind, TensorType
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.building.verifier import verify_module
from lstmc.ir.ops import OPS
from lstmc.ir.shapes import dims
from lstmc.passes.batching import pooling
from lstmc.passes.pipeline import optimize
from lstmc.workbench.fuzz.operands import random_array
from tests.random_graphs import random_graph, random_loops
from tests.rounding import Expected
from tests.test_random_graphs import on_random_graphs

ROWS = dims.symbol("rows")


def vmap(module, rows, shared=()):
    b, inputs = builder_for(module), module.inputs.items()
    arguments = [b.input(name, x if name in shared else x.with_shape((rows, *x.shape))) for name, x in inputs]
    return b.module(module.named(pooling.mapped(b, module.main, arguments, rows)))


def assert_maps(module, inputs, shared, count, *, symbolic=True, run=interpret):
    """The first row has `inputs`, and the others have new values for what is not shared."""
    rng = np.random.default_rng(count)
    rows = [
        {name: x if name in shared or not row else random_array(rng, x.shape, x.dtype) for name, x in inputs.items()}
        for row in range(count)
    ]
    stacks = {
        name: x if name in shared else np.array([row[name] for row in rows], x.dtype).reshape(count, *x.shape)
        for name, x in inputs.items()
    }
    mapped = vmap(module, ROWS if symbolic else count, shared)
    verify_module(mapped)
    outputs = run(mapped, stacks)
    for name, one in interpret(module, inputs).items():
        assert (outputs[name].shape, outputs[name].dtype) == ((count, *one.shape), one.dtype)
    for index, row in enumerate(rows):
        Expected(module, row).check({name: y[index, ...] for name, y in outputs.items()})


def assert_maps_some_inputs(graph, seed, run=interpret, module=None):
    rng, module = random.Random(seed), module or graph.module
    names = list(module.inputs)
    for inputs in graph.calls[:2]:
        shared = rng.sample(names, rng.randrange(len(names)))
        assert_maps(module, inputs, shared, rng.choice([0, 1, 2, 3, 3]), symbolic=rng.random() < 0.5, run=run)


def natively(module, inputs):
    return lstmc.compile(module).run(inputs)


def test_only_ops_without_operands_lack_a_rule():
    assert [name for name, op in OPS.items() if op.batch is None and op.kind is not Kind.SOURCE] == []


@on_random_graphs(80)
def test_random_graphs(seed):
    assert_maps_some_inputs(random_graph(seed), seed)


@on_random_graphs(10)
def test_random_graphs_with_fused_groups(seed):
    graph = random_graph(seed)
    assert_maps_some_inputs(graph, seed, module=optimize(graph.module))


@on_random_graphs(6)
def test_random_graphs_as_native_code(seed):
    assert_maps_some_inputs(random_graph(seed), seed, natively)


@on_random_graphs(25)
def test_random_graphs_whose_rows_stop_at_different_steps(seed):
    assert_maps_some_inputs(random_graph(seed, extra=("stopping", "ranking")), seed)


@on_random_graphs(8)
def test_random_loops(seed):
    assert_maps_some_inputs(random_loops(seed), seed)


def assert_maps_every_way(module, sizes=None):
    rng = np.random.default_rng(0)
    inputs = {
        name: random_array(rng, [dims.evaluate(size, sizes or {}) for size in tensor.shape], tensor.dtype)
        for name, tensor in module.inputs.items()
    }
    for length in range(len(inputs)):
        for shared in itertools.combinations(inputs, length):
            assert_maps(module, inputs, shared, 3)


def module_of(function, *types):
    b = Builder()
    return b.module({"y": function(b, *(b.input(f"x{n}", TensorType(*tensor)) for n, tensor in enumerate(types)))})


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("shapes", [([4], [4, 5]), ([2, 3, 4], [4, 1]), ([2, 3, 4], [2, 4, 5]), ([2, 0], [0, 5])])
def test_products(shapes, dtype):
    module = module_of(Builder.matmul, *((shape, dtype) for shape in shapes))
    assert_maps_every_way(module)
    for shared in module.inputs:
        (product,) = (node for node in vmap(module, ROWS, [shared]).walk() if node.op == "matmul")
        assert product.operands[1].type.is_static  # so the shared operand is not repeated for each row


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("indices", [(), (4, 2)])
def test_an_index_out_of_range_stays_out_of_the_other_rows(axis, indices):
    table, updates = ((3, 3),), (dims.splice((3, 3), axis, *indices),)
    assert_maps_every_way(module_of(lambda b, x, i: b.gather(x, i, axis), table, (indices, "int64")))
    for add in (False, True):
        scatter = module_of(lambda b, *xs, add=add: b.scatter(*xs, axis, add=add), table, (indices, "int64"), updates)
        assert_maps_every_way(scatter)


def delay_line(reverse):
    """`x` takes two steps to reach the second carry, and never reaches the counter."""
    b = Builder()
    xs, start, weights = (b.input(n, TensorType(s)) for n, s in (("xs", ("T", 2)), ("h", (2,)), ("w", (2, 2))))

    def step(b, carries, x):
        first, second, count = carries
        return [b.matmul(x[0], weights), first, b.add(count, 1)], [second, count]

    last, ys = b.scan(step, [start, b.zeros(start.type), b.dim(0)], [xs], reverse=reverse)
    return b.module({f"y{n}": y for n, y in enumerate(last + ys)})


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 4])
def test_scans(steps, reverse):
    assert_maps_every_way(delay_line(reverse), {"T": steps})


def test_a_scan_stacks_only_the_carries_that_rows_reach():
    (scan,) = (node for node in vmap(delay_line(False), 5, ["h", "w"]).walk() if node.op == "scan")
    assert [result.shape for result in scan.results[:3]] == [(5, 2), (5, 2), ()]


def test_a_function_with_many_callers_stays_one():
    module, _ = lstmc.workloads.unrolled_lstm(6, 4, shared_weights=True)
    mapped = vmap(module, ROWS, [name for name in module.inputs if not name.startswith("data")])
    assert len(mapped.functions) == 3  # the first step, whose states are shared; the others; main


def test_a_check_fails_for_any_row_but_not_for_none(backend):
    module = module_of(lambda b, x: b.check(b.gt(x, 0), x, message="x must be positive"), ((),))
    model = lstmc.compile(vmap(module, ROWS), backend=backend)
    assert model.run({"x0": [1.0, 2.0]})["y"].tolist() == [1, 2]
    assert model.run({"x0": []})["y"].shape == (0,)
    with pytest.raises(lstmc.Error, match="x must be positive"):
        model.run({"x0": [1.0, -2.0]})


@pytest.mark.parametrize(
    "step",
    [
        lambda b, x, i, w: b.matmul(w, x),
        lambda b, x, i, w: b.matmul(x, x),
        lambda b, x, i, w: b.matmul(b.gather(x, i), w),
        lambda b, x, i, w: b.matmul(b.scatter(w, i, x), w),
    ],
)
def test_loop_passes_leave_what_would_gain_nothing_from_stacking(step):
    def looped(b, xs, indices, w):
        return b.scan(lambda b, h, x: ([b.tanh(b.add(h[0], step(b, *x, w)))], []), [w], [xs, indices])[0][0]

    module = module_of(looped, (("T", 4, 4),), (("T", 4), "int64"), ((4, 4),))
    assert [node.op for node in lstmc.passes.run(module, "batch,sink").main.nodes] == ["scan"]
