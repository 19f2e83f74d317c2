"""What a Loop's body does to its carries, and how long it runs."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import onnx

from lstmc.errors import Error
from lstmc.frontend.onnx import protos
from lstmc.frontend.onnx.builder import Graph, Item, LoopState, OnnxBuilder
from lstmc.frontend.onnx.statics import EXACT_UP_TO, Statics
from lstmc.ir import Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import Constraint, Sizes
from lstmc.ir.types import FLOAT32, INT32, INT64

# Exporters write a while loop with the largest int32 or int64 as its limit. Nothing near that is meant as a bound.
_NO_BOUND = 2**30

# Whether the first operand is the lower, and whether the two may be equal.
_COMPARISONS = {"Less": (1, 0), "LessOrEqual": (1, 1), "Greater": (-1, 0), "GreaterOrEqual": (-1, 1)}


def counter_steps(b: OnnxBuilder, body: Graph, initial: Sequence[Item]) -> dict[int, int]:
    """The carries that each iteration adds a fixed integer to. It is 0 for those that stay as they are."""
    graph, producers = body.proto, _producers(body.proto)
    steps = {}
    for index, (value, before, after) in enumerate(zip(initial, graph.input[2:], graph.output[1:], strict=False)):
        name = _origin(producers, after.name)
        node = producers.get(name)
        if name == before.name:
            steps[index] = 0
        elif node and node.op_type in ("Add", "Sub") and len(node.input) == 2:
            first, second = (_origin(producers, name) for name in node.input)
            if node.op_type == "Add" and second == before.name:
                first, second = second, first
            step = _integer(b, body.constant(b, second), value) if first == before.name else None
            if isinstance(step, int) and 0 < abs(step) < _NO_BOUND:
                steps[index] = step if node.op_type == "Add" else -step
    return steps


def most_steps(
    b: OnnxBuilder, trips: Value | None, start: Value | None, body: Graph, counters: Mapping[int, tuple[Value, int]]
) -> Dim:
    """The trip count, or less if the condition bounds a counter. `counters` has each one's first value and step."""
    bounds = [dims.maximum(b.size(trips, "the trip count"), 0)] if trips else []
    if start and _is_proved(b, b.not_(start)):
        return 0
    for within in _steps_within_limits(b, body, counters) if start else ():
        # The first step depends on the initial condition alone, which mostly tests the same limit.
        agrees = start and _is_proved(b, b.not_(start), Constraint(within, "<=", 0))
        bounds.append(dims.maximum(within, 0 if agrees else 1))
    if not (bounds := [bound for bound in bounds if not b.sizes.at_least(bound, _NO_BOUND)]):
        raise Error(
            "it has no bound on its trip count; write it as a `for` loop, "
            "or have its condition compare a counter with a constant or a size"
        )
    return b.sizes.simplify(functools.reduce(dims.minimum, bounds))


def runs_to_the_end(b: OnnxBuilder, state: LoopState, start: Value, proceed: Value) -> bool:
    """Whether the condition is proved true before every step."""

    def proved(*facts: Constraint) -> bool:
        first, several = (Constraint(state.length, ">=", count) for count in (1, 2))
        later = Constraint(state.index, "<=", state.length - 2)
        return _is_proved(b, start, first, *facts) and _is_proved(
            b, proceed, several, *facts, later, seeds=state.counters
        )

    # Keras compares its counters as float32, which is exact only so far. Longer inputs are then refused.
    limit = EXACT_UP_TO[FLOAT32]
    assert limit
    bounded = Constraint(state.length, "<=", limit), Constraint(state.index, "<=", limit - 2)
    return proved() or (proved(*bounded) and b.sizes.assume_at_least(limit, state.length))


def _is_proved(b: OnnxBuilder, condition: Value, *facts: Constraint, seeds: Mapping[Value, Dim] | None = None) -> bool:
    sizes = Sizes(b.sizes.constraints)
    if not all(map(sizes.assume, facts)):
        return True
    known = Statics(sizes, b.captures, seeds, assume=False).contents(condition)
    return known is not None and sizes.at_least(known.item(), 1)


def _steps_within_limits(b: OnnxBuilder, body: Graph, counters: Mapping[int, tuple[Value, int]]) -> Iterator[Dim]:
    """For each test such as `t < T` that the condition needs, how many values of the counter t pass it."""
    graph, producers = body.proto, _producers(body.proto)
    by_name = {_origin(producers, graph.output[1 + index].name): counter for index, counter in counters.items()}
    pending = [graph.output[0].name]
    while pending:
        node = producers.pop(_origin(producers, pending.pop()), None)
        if node and node.op_type == "And":
            pending += node.input
        elif node and node.op_type in _COMPARISONS and len(node.input) == 2:
            order, inclusive = _COMPARISONS[node.op_type]
            lower, upper = [_origin(producers, name) for name in node.input][::order]
            for own, other, sign in (lower, upper, 1), (upper, lower, -1):
                value, step = by_name.get(own, (None, 0))
                if value and step * sign > 0:
                    first, limit = _integer(b, value, value), _integer(b, body.constant(b, other), value)
                    if first is not None and limit is not None:
                        yield dims.ceil_divide((limit - first) * sign + inclusive, abs(step))


def _producers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.node for name in node.output if not protos.domain(node.domain)}


def _origin(producers: Mapping[str, onnx.NodeProto], name: str) -> str:
    """The name behind any Identity nodes."""
    seen = set()
    while name in producers and producers[name].op_type == "Identity" and name not in seen:
        seen.add(name)
        name = producers[name].input[0]
    return name


def _integer(b: OnnxBuilder, item: Item | None, counter: Item) -> Dim | None:
    """The value of `item`, if it is known, and is a single integer that leaves the counter's type as it is."""
    if not (isinstance(item, Value) and isinstance(counter, Value) and item.dtype == counter.dtype in (INT32, INT64)):
        return None
    known = b.statics.contents(item) if item.type.size == counter.type.size == 1 and item.rank <= counter.rank else None
    return None if known is None else known.item()
