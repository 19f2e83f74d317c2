"""What a Loop's body does to its carries, and how long it runs."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx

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

_BOOL = onnx.TensorProto.BOOL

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
) -> Dim | None:
    """The trip count, or less if the condition bounds a counter. `counters` has each one's first value and step."""
    from_data = trips if trips and b.statics.contents(trips) is None else None
    bounds = [dims.maximum(b.size(trips, "the trip count"), 0)] if trips and not from_data else []
    if start and _is_proved(b, b.not_(start)):
        return 0
    for within in _steps_within_limits(b, body, counters) if start else ():
        # The first step depends on the initial condition alone, which mostly tests the same limit.
        agrees = start and _is_proved(b, b.not_(start), Constraint(within, "<=", 0))
        bounds.append(dims.maximum(within, 0 if agrees else 1))
    bounds = [bound for bound in bounds if not b.sizes.at_least(bound, _NO_BOUND)]
    most = b.sizes.simplify(functools.reduce(dims.minimum, bounds)) if bounds else None
    if not from_data:
        return most
    count = b.maximum(b.cast(b.scalar(from_data, "the trip count"), INT64), 0)
    return b.open_size(count, "the trip count") if most is None else b.size_from(b.minimum(count, b.dim(most)), most)


class Growth(NamedTuple):
    """How a body lengthens a tensor that it carries. `at_front` is None unless that is all that it does with it."""

    axis: int
    at_front: bool | None


def growth_of(graph: onnx.GraphProto, index: int) -> Growth | None:
    before, producers = graph.input[2 + index].name, _producers(graph)
    after = _origin(producers, graph.output[1 + index].name)
    if not (join := _join_with(before, graph, after)):
        return None
    axis = next((attribute.i for attribute in join.attribute if attribute.name == "axis"), 0)
    others = [node for node in graph.node if node != join and node.op_type != "Identity"]
    outputs = [output.name for place, output in enumerate(graph.output) if place != 1 + index]
    read = {_origin(producers, name) for name in protos.names_used(others, outputs)}
    operands = [_origin(producers, name) for name in join.input]
    if after in join.output and read.isdisjoint([before, after]) and before in (operands[0], operands[-1]):
        return Growth(axis, before != operands[0] if operands.count(before) == 1 else None)
    return Growth(axis, None)


def _join_with(before: str, graph: onnx.GraphProto, name: str) -> onnx.NodeProto | None:
    """The Concat that makes `name` of `before` and more, maybe in a branch."""
    producers = _producers(graph)
    node = producers.get(name := _origin(producers, name))
    if node and node.op_type == "If":
        place = list(node.output).index(name)
        branches = (branch for branch in protos.subgraphs(node) if place < len(branch.output))
        return next(filter(None, (_join_with(before, x, x.output[place].name) for x in branches)), None)
    is_join = node and node.op_type == "Concat" and any(_origin(producers, x) == before for x in node.input)
    return node if is_join else None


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
        if node and _needs_its_operands(b, body, node):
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


def _needs_its_operands(b: OnnxBuilder, body: Graph, node: onnx.NodeProto) -> bool:
    """Whether its result is true only if they all are. A scripted `and` is an If that is otherwise false."""
    if node.op_type != "If":
        return node.op_type == "And" or any(x.name == "to" and x.i == _BOOL for x in node.attribute)
    branches = [x.g for x in node.attribute if x.name == "else_branch" and len(x.g.output) == len(node.output) == 1]
    for branch in branches:
        name = _origin(_producers(branch), branch.output[0].name)
        result = body.within(branch).constant(b, name) or body.constant(b, _origin(_producers(body.proto), name))
        return isinstance(result, Value) and result.type.size == 1 and _is_proved(b, b.not_(b.cast(result, "bool")))
    return False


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
