"""Loop, as a scan over its trip count.

Exporters thread everything through a Loop's carries: weights, sizes, and a counter by which the body gathers
its input. Here a carry that never changes becomes an outer value, and a counter becomes a scanned range. A
Gather by a counter then becomes a scanned input (see `indexing`), so the loop is one that the passes can batch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx

from lstmc.errors import Error
from lstmc.frontend.onnx import protos
from lstmc.frontend.onnx.builder import Counter, Item, LoopState, OnnxBuilder
from lstmc.frontend.onnx.ops.control import Graph, condition_of, tensors
from lstmc.frontend.onnx.registry import operator
from lstmc.frontend.onnx.statics import EXACT_UP_TO, Statics
from lstmc.ir import TensorType, Value, dims, ops
from lstmc.ir.dims import Dim
from lstmc.ir.sizes import Constraint, Sizes
from lstmc.ir.types import BOOL, FLOAT32, INT32, INT64

# Exporters write a while loop with the largest int32 or int64 as its trip count.
_NO_BOUND = 2**31 - 1


@operator(
    "Loop",
    limits="needs a trip count from constants or sizes; carries keep their shapes; with scan outputs, "
    "stopping early is a run-time error",
)
def loop(
    b: OnnxBuilder, trips: Value | None = None, condition: Value | None = None, *initial: Value, body: Graph
) -> list[Value]:
    graph, count = body.proto, len(initial)
    if len(graph.input) != 2 + count or len(graph.output) < 1 + count:
        raise Error(f"its body's inputs and outputs do not fit its {count} carried values")
    length = _trip_count(b, trips)
    start = condition_of(b, condition) if condition else b.constant(True)
    if (known := b.known_numbers(start)) is not None and not known:
        length = 0
    steps = _steps(b, body, initial)
    moving = [index for index in range(count) if index not in steps]

    inner = b.nested()
    inner.loop = state = LoopState(length)
    carries = {index: inner.input(protos.text(graph.input[2 + index].name), initial[index].type) for index in moving}
    # The scanned inputs come after the carries, and whether this carry is needed is not known yet.
    running = inner.input("running", TensorType((), BOOL))
    state.iteration = iteration = _counter(inner, b.constant(0, INT64), 1)
    arguments = [
        carries[index] if index in carries else _counter(inner, value, steps[index]) if steps[index] else value
        for index, value in enumerate(initial)
    ]
    # A body only ever sees a true condition, as it would not run otherwise.
    proceed, *results = tensors(body(inner, [iteration, inner.constant(True), *arguments]))
    proceed, updated, ys = condition_of(inner, proceed), [results[index] for index in moving], results[count:]

    stops = not _runs_to_the_end(b, state, start, proceed)
    # Stopping would change the shape of a scan output. Without an initial condition, runtimes disagree on it.
    must_finish = stops and bool(ys or not condition)
    if must_finish:
        ys = [*ys, proceed]
    elif stops:
        updated = [inner.select(running, new, old) for new, old in zip(updated, carries.values(), strict=True)]
        ys, running = [inner.cast(running, INT64)], inner.and_(running, proceed)
    function = inner.function([*updated, running, *ys])
    attrs = {"body": function, "consts": len(inner.captured), "carries": len(moving) + 1, "length": length}
    operands = [*inner.captured, *(initial[index] for index in moving), start, *state.xs]
    outputs = b.emit(ops.SCAN, operands, {**attrs, "reverse": False})
    finals, stacked = dict(zip(moving, outputs, strict=False)), list(outputs[len(moving) + 1 :])

    done = b.dim(length)
    if must_finish:
        # Step i runs if the condition before it holds. What the last step says no longer matters.
        before = b.slice(b.concat([b.expand_dims(start, 0), stacked.pop()]), 0, 0, length)
        done = b.check(before, done, "condition", f"{b.origin}: the loop stops before its trip count")
    elif stops:
        done = b.reduce_sum(stacked.pop())
    for index, step in steps.items():
        value = initial[index]
        finals[index] = b.add(value, b.mul(b.cast(done, value.dtype), step)) if step else value
    return [*(finals[index] for index in range(count)), *stacked]


def _trip_count(b: OnnxBuilder, trips: Value | None) -> Dim:
    count = b.size(trips, "the trip count") if trips else _NO_BOUND
    if b.sizes.at_least(count, _NO_BOUND):
        raise Error("it has no bound on its trip count; write it as a `for` loop, or give it a maximum of iterations")
    return b.sizes.simplify(dims.maximum(count, 0))


def _steps(b: OnnxBuilder, body: Graph, initial: Sequence[Value]) -> dict[int, int]:
    """The carries that each iteration adds a fixed integer to. It is 0 for those that stay as they are."""
    graph = body.proto
    producers = {name: node for node in graph.node for name in node.output if not protos.domain(node.domain)}
    steps = {}
    for index, (value, before, after) in enumerate(zip(initial, graph.input[2:], graph.output[1:], strict=False)):
        name = _origin(producers, after.name)
        node = producers.get(name)
        if name == before.name:
            steps[index] = 0
        elif node and node.op_type in ("Add", "Sub") and value.dtype in (INT32, INT64) and value.type.size == 1:
            names = [_origin(producers, name) for name in node.input]
            if node.op_type == "Add" and names[1:] == [before.name]:
                names.reverse()
            step = _integer(b, body.constant(b, names[1]), value) if len(names) == 2 else None
            if step and names[0] == before.name:
                steps[index] = step if node.op_type == "Add" else -step
    return steps


def _origin(producers: Mapping[str, onnx.NodeProto], name: str) -> str:
    """The name behind any Identity nodes."""
    seen = set()
    while name in producers and producers[name].op_type == "Identity" and name not in seen:
        seen.add(name)
        name = producers[name].input[0]
    return name


def _integer(b: OnnxBuilder, item: Item | None, like: Value) -> int | None:
    if not (isinstance(item, Value) and item.dtype == like.dtype and item.type.size == 1 and item.rank <= like.rank):
        return None
    known = b.known_numbers(item)
    return int(known.item()) if known is not None and abs(known.item()) < _NO_BOUND else None


def _counter(inner: OnnxBuilder, start: Value, step: int) -> Value:
    """A scanned input that counts from `start`."""
    b, state = inner.outer, inner.loop
    assert b and state
    counts = b.reshape(b.cast(b.iota(state.length), start.dtype), (state.length, *start.shape))
    state.xs.append(b.add(b.mul(counts, step), start))
    value = inner.input("counter", start.type)
    if b.statics.contents(start) is not None:
        state.counters[value] = Counter(b.size(b.reshape(start, ()), "a counter"), step)
    return value


def _runs_to_the_end(b: OnnxBuilder, state: LoopState, start: Value, proceed: Value) -> bool:
    """Whether the condition is proved true before every step."""
    index, seeds = state.index, state.seeds

    def holds(condition: Value, *facts: Constraint) -> bool:
        sizes = Sizes(b.sizes.constraints)
        if not all(map(sizes.assume, facts)):
            return True
        known = Statics(sizes, b.captures, seeds, assume=False).contents(condition)
        return known is not None and sizes.at_least(known.item(), 1)

    def proved(*facts: Constraint) -> bool:
        first, later = Constraint(state.length, ">=", 1), Constraint(index, "<=", state.length - 2)
        return holds(start, first, *facts) and holds(proceed, Constraint(state.length, ">=", 2), *facts, later)

    # Keras compares its counters as float32, which is exact only so far. Longer inputs are then refused.
    limit = EXACT_UP_TO[FLOAT32]
    assert limit
    bounded = Constraint(state.length, "<=", limit), Constraint(index, "<=", limit - 2)
    return proved() or (proved(*bounded) and b.sizes.assume_at_least(limit, state.length))
