import dataclasses
from dataclasses import replace

import numpy as np
import pytest

import lstmc
from lstmc.backend.llvm.elementwise import EMITTERS
from lstmc.backend.llvm.host.jit import native_code
from lstmc.backend.llvm.targets import host_target, resolve_target
from lstmc.backend.plan import tiles
from lstmc.backend.plan.costs import print_costs
from lstmc.backend.plan.dots import plain_dot
from lstmc.backend.plan.kernels import LoopStep, Map, Product, kernels_in
from lstmc.backend.plan.lowering import lowering_of
from lstmc.backend.plan.planner import make_plan
from lstmc.backend.plan.printer import print_plan
from lstmc.backend.plan.views import Space
from lstmc.ir import ops
from lstmc.passes.pipeline import optimize
from tests.cases import Case
from tests.layers import assert_close, random_floats, recurrent_layer

AVX2 = resolve_target("x86_64-linux-gnu", "x86-64-v3")


def plan_of(source, target=AVX2, precision=None, **options):
    module = lstmc.parse(source) if isinstance(source, str) else lstmc.load(source)
    return make_plan(optimize(module, precision), target, **options)


def innermost_loop(steps):
    loop = next(step for step in steps if isinstance(step, LoopStep))
    return innermost_loop(loop.body) if any(isinstance(step, LoopStep) for step in loop.body) else loop


def is_copy(kernel):
    return isinstance(kernel, Map) and not kernel.formula.instructions


@pytest.mark.parametrize(("op", "attributes"), [("LSTM", {}), ("GRU", {"linear_before_reset": 1})])
def test_a_step_is_one_product_and_one_map_that_writes_the_output(op, attributes):
    product, gates = innermost_loop(plan_of(recurrent_layer(op, hidden=64, **attributes)).steps).body
    assert isinstance(product, Product)
    assert Space.OUTPUT in [view.buffer.space for view in gates.writes]
    assert product.reads[0].buffer in [view.buffer for view in gates.writes]


@pytest.mark.parametrize("name", ["models/dtln_2", "models/silero"])
def test_written_out_cells_get_the_kernels_of_a_recurrent_node(name):
    case = Case(name)
    kernels = list(kernels_in(plan_of(lstmc.load(case.model, **case.options)).steps))
    cells = [k for k in kernels if isinstance(k, Map) and "tanh" in k.formula.operations]
    assert cells
    for cell in cells:
        assert [cell.formula.operations.count(op) for op in ("sigmoid", "tanh")] == [3, 2]
    assert all(k.reads[1].buffer.space is Space.WEIGHTS for k in kernels if isinstance(k, Product))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"direction": "bidirectional"},
        {"lengths": True},
        {"layout": 1},
        {"layout": 1, "lengths": True},
        {"op": "GRU"},
    ],
    ids=str,
)
def test_the_workspace_does_not_grow_with_the_length(options):
    plan = plan_of(recurrent_layer(hidden=32, **options), replace(host_target(), l1_bytes=32 * 1024))
    code = native_code(plan)
    sizes = [code.workspace_size([{"T": steps, "B": 4}[name] for name in plan.module.symbols]) for steps in (10, 10**6)]
    assert sizes[0] == sizes[1] < 100_000


def workspace_of(function, x, *symbols):
    """Also checks the native result against the interpreter's."""
    module = lstmc.trace(function, lstmc.ir.TensorType((*symbols, *x.shape[len(symbols) :])))
    model, inputs = lstmc.compile(module), {"x": x}
    assert_close(model.run(inputs), lstmc.compile(module, backend="interpreter").run(inputs))
    return model.workspace_bytes(inputs)


def test_small_buffers_lie_side_by_side_in_the_slot_of_a_large_one():
    def wide_then_narrow(x):
        wide = lstmc.ops.tanh(x @ random_floats(16, 64))
        parts = [lstmc.ops.tanh((wide / wide.max(0)).mean(1, keepdims=True) * x)]
        for _ in range(3):  # the reductions keep every part whole
            parts.append(lstmc.ops.tanh(parts[-1] - parts[-1].max(0)) * len(parts))
        return sum(part * parts[-1].max(0) for part in parts)

    x = random_floats(40_001, 16)
    assert workspace_of(wide_then_narrow, x, "T") < 5.5 * x.nbytes


@pytest.mark.parametrize("shape", [(1, 20_001), (3, 5003), (700, 9), (7, 60), (2, 0)], ids=str)
def test_a_long_row_of_a_batch_is_chunked_too(shape):
    def scores(x):
        # Its first two axes cannot be merged, so the batch is cut first.
        return lstmc.ops.softmax(x[:, ::-1] @ random_floats(4, 256)) @ random_floats(256, 2)

    assert workspace_of(scores, random_floats(*shape, 4), "B", "T") < 8 * host_target().l2_bytes + 2**21


def attention_layers(x, counts=(4, 4, 4, 2)):  # the first three are rolled into a loop
    o = lstmc.ops
    for seed, count in enumerate(counts):
        weight = np.random.default_rng(seed).normal(size=(16, 16)).astype("float32") / 8
        heads = (x @ weight).reshape(*x.shape[:2], count, 16 // count).transpose(0, 2, 1, 3)
        x = x + (o.softmax(heads @ heads.transpose(0, 1, 3, 2)) @ heads).transpose(0, 2, 1, 3).reshape(x.shape)
    return x


@pytest.mark.parametrize("shape", [("B", "T"), (1, "T"), (2, 1000)], ids=str)
def test_attention_holds_the_scores_of_one_head_at_a_time(shape):
    module = lstmc.trace(attention_layers, lstmc.ir.TensorType((*shape, 16)))
    plan = make_plan(optimize(module, None), replace(host_target(), l2_bytes=2**20))
    size = native_code(plan).workspace_size([{"T": 1000, "B": 2}[name] for name in plan.module.symbols])
    assert size < 2.5 * 4 * 1000**2


def test_attention_by_heads_is_right():
    module = lstmc.trace(lambda x: attention_layers(x, [4]), lstmc.ir.TensorType(("B", "T", 16)))
    model = lstmc.compile(module, threads=2)
    for shape in [(3, 300, 16), (1, 1, 16), (0, 5, 16)]:
        x = np.random.default_rng(1).normal(size=shape).astype("float32") / 4
        np.testing.assert_allclose(model.run({"x": x})["output"], module(x), atol=1e-4)


def test_the_plan_is_the_same_length_for_any_number_of_steps():
    counts = [len(list(kernels_in(plan_of(recurrent_layer(steps=steps, batch=1)).steps))) for steps in (10, 10_000)]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("as_constants", [True, False])
def test_many_inputs_are_copied_by_a_loop(as_constants):
    module, params = lstmc.workloads.unrolled_lstm(200, 4)
    plan = plan_of(lstmc.load(module, constants=params if as_constants else None))
    assert len(list(kernels_in(plan.steps))) < 30


def test_narrow_weights_stay_narrow():
    layer = recurrent_layer(features=64, hidden=64)
    assert plan_of(layer, precision="float16").weights.size < 0.51 * plan_of(layer).weights.size


def test_parts_of_a_concatenation_are_written_in_place():
    plan = plan_of("""
        func @main(%x: float32[T, 8], %y: float32[T, 3]) {
          %a = tanh %x
          %b = exp %y
          %c = concat %a, %b {axis=1}
          return c = %c
        }""")
    assert not plan.slots
    assert not any(map(is_copy, kernels_in(plan.steps)))


def test_run_time_weights_are_packed_once_outside_the_loop():
    plan = plan_of(lstmc.load(recurrent_layer(hidden=32), trainable=["R"]))
    assert not any(map(is_copy, innermost_loop(plan.steps).body))


def test_carries_that_swap_are_not_updated_in_place():
    module = lstmc.parse("""
        func @main(%a: float32[9], %b: float32[9], %x: float32[T, 9]) {
          %p, %q, %y = scan %a, %b, %x {carries=2} body(%a: float32[9], %b: float32[9], %x: float32[9]) {
            %back = slice %a {axis=0, start=8, size=9, step=-1}
            %sum = add %back, %x
            return %b, %sum, %a
          }
          return p = %p, q = %q, y = %y
        }""")
    inputs = {"a": random_floats(9), "b": random_floats(9, seed=1), "x": random_floats(5, 9)}
    a, b, rows = inputs["a"], inputs["b"], []
    for x in inputs["x"]:
        rows.append(a)
        a, b = b, a[::-1] + x
    assert_close(lstmc.compile(module).run(inputs), {"p": a, "q": b, "y": np.stack(rows)})


def test_small_work_is_not_shared():
    assert not any(k.shared for k in kernels_in(plan_of(recurrent_layer(steps=3, batch=1), threads=2).steps))
    large = plan_of(recurrent_layer(steps=3, batch=1, hidden=256), threads=2)
    assert any(kernel.shared for kernel in kernels_in(large.steps))


@pytest.mark.parametrize(
    ("triple", "cpu"),
    [("x86_64-linux-gnu", cpu) for cpu in ("x86-64", "x86-64-v3", "x86-64-v4")] + [("aarch64-linux-gnu", None)],
)
def test_tiles_fill_the_registers_without_exceeding_them(triple, cpu):
    target = resolve_target(triple, cpu)
    core = tiles.core(target, plain_dot(target, np.dtype("float32")))
    for tiling in tiles.tilings(core, None, 96, tiles.panel_vectors(core, 96)):
        height = max(tiling.heights)
        assert 8 <= height * tiling.vectors < target.vector_registers - min(height, tiling.vectors)


def test_rolled_stores_to_outputs_keep_two_loops_in_order():
    """The second loop depends on the first only through one of a run of like outputs."""
    b = lstmc.ir.Builder()

    def summed(rows):
        start = [b.full(rows.shape[1:], 0, rows.dtype)]
        return b.scan(lambda b, h, x: ([new := b.tanh(b.add(h[0], x[0]))], [new]), start, [rows])[1][0]

    first = summed(b.input("x", lstmc.TensorType(("T", 64))))
    parts = [b.exp(b.slice(first, 1, 7 * n, 7)) for n in range(9)]
    outputs = {f"part{n}": part for n, part in enumerate(parts)} | {"second": summed(parts[4])}
    plan = make_plan(lstmc.passes.run(b.module(outputs), "dce"), AVX2, threads=2)
    assert not any(isinstance(step, LoopStep) and step.threads != 1 for step in plan.steps)


def test_long_sizes_may_be_multiplied_together():
    """Each size is short, but the number of elements has 256 terms."""
    b = lstmc.ir.Builder()
    total, expected, inputs = b.constant(0, "float32"), np.float32(0), {}
    for axis in "abcd":
        parts = {f"{axis}{n}": random_floats(n % 3, seed=n) for n in range(4)}
        line = b.concat([b.input(name, lstmc.TensorType((name,))) for name in parts])
        total = b.add(b.expand_dims(total, total.rank), line)
        expected, inputs = expected[..., None] + np.concatenate(list(parts.values())), inputs | parts
    model = lstmc.compile(b.module({"y": total}))
    assert_close(model.run(inputs), {"y": expected})
    assert "map" in model.dump("plan")
    assert model.profile(inputs, seconds=0)


@pytest.mark.parametrize("batch", [1, "B"])
@pytest.mark.parametrize(("cpu", "is_one_stream"), [("znver5", True), ("x86-64-v4", False)])
def test_one_row_reads_one_panel_at_a_time_where_that_is_fastest(cpu, is_one_stream, batch):
    plan = plan_of(recurrent_layer(hidden=256, batch=batch), resolve_target("x86_64-linux-gnu", cpu))
    product = innermost_loop(plan.steps).body[0]
    assert (product.tilings[0].vectors * product.lanes == product.reads[1].shape[-1]) == is_one_stream
    assert product.prefetch != is_one_stream


@pytest.mark.parametrize(("widths", "is_paired"), [((512, 512), True), ((512, 64), False)])
def test_loops_of_large_products_are_paired_only_if_their_work_is_equal(widths, is_paired):
    b = lstmc.ir.Builder()
    x = b.input("x", lstmc.TensorType(("K", 64)))
    gradients = {f"g{n}": b.input(f"g{n}", lstmc.TensorType(("K", width))) for n, width in enumerate(widths)}
    module = b.module({f"y{name}": b.matmul(b.transpose(x), g) for name, g in gradients.items()})
    loops = [step for step in plan_of(module, threads=2).steps if isinstance(step, LoopStep)]
    assert [loop.threads for loop in loops] == ([2] if is_paired else [1, 1])


def test_every_op_has_a_native_form():
    dissolved = ["call", "checkpoint", "custom_vjp", "carried"]  # by the passes
    assert [name for name, op in ops.OPS.items() if lowering_of(op) is None] == dissolved
    elementwise = {op for op in ops.OPS.values() if op.kind is ops.Kind.ELEMENTWISE}
    assert elementwise - EMITTERS.keys() == {ops.CAST}


@pytest.mark.parametrize("like", ["gather", "transpose", "reduce_sum", "matmul", "tanh", "add", "check"])
def test_a_new_op_is_refused_and_never_taken_for_another_of_its_kind(like, monkeypatch):
    monkeypatch.setitem(ops.OPS, "novel", None)
    novel = dataclasses.replace(ops.OPS[like], name="novel")
    b = lstmc.ir.Builder()
    x, indices = b.input("x", lstmc.TensorType((3, 3))), b.input("i", lstmc.TensorType((3,), "int64"))
    operands, attrs = {
        "gather": ([x, indices], {"axis": 0}),
        "transpose": ([x], {"perm": (1, 0)}),
        "reduce_sum": ([x], {"axes": (0,)}),
        "matmul": ([x, x], {"dtype": "float32"}),
        "tanh": ([x], {}),
        "add": ([x, x], {}),
        "check": ([b.lt(x, 1), x], {"code": "condition", "message": "no"}),
    }[like]
    operands[-1] = b.neg(operands[-1])
    module = b.module({"y": b.neg(b.apply(novel, *operands, **attrs))})
    with pytest.raises(lstmc.Error, match=r"novel has no native form.*interpreter"):
        lstmc.compile(module)


def test_the_plan_follows_the_machines_properties_and_not_its_name():
    layer, usual = recurrent_layer(hidden=64), resolve_target("x86_64-linux-gnu", "haswell")

    def printed(**changes):
        return print_plan(plan_of(layer, replace(usual, **changes))).partition("\n")[2]

    assert printed(cpu="znver5") == printed()
    assert printed(l1_bytes=2048) != printed()
    assert "row_block = 131072" in print_costs(usual)
    assert "row_block = 262144" in print_costs(replace(usual, l2_bytes=2**20))
    assert "least_shared_work = 50000" in print_costs(replace(usual, fma_ports=1))
    assert lstmc.compile(layer).dump("costs") == print_costs(host_target())
