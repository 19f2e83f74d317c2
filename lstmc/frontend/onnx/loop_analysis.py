"""What a Loop's body does to its carries, and how long it runs."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import onnx

from lstmc.frontend.onnx import protos
from lstmc.frontend.onnx.builder import Graph, Item, LoopState, OnnxBuilder
from lstmc.frontend.onnx.statics import EXACT_UP_TO, Statics
from lstmc.ir import Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.bounds import upper_bound
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import Constraint, Sizes
from lstmc.ir.types import FLOAT32, INT32, INT64

# Exporters write a while loop with the largest int32 or int64 as its limit. Nothing near that is meant as a bound.
_NO_BOUND = 2**30

# For each carry that counts, its first value and its step.
Counters: TypeAlias = Mapping[int, tuple[Value, int]]

_BOOL = onnx.TensorProto.BOOL

# Whether the first operand is the lower, and whether the two may be equal.
_COMPARISONS = {"Less": (1, 0), "LessOrEqual": (1, 1), "Greater": (-1, 0), "GreaterOrEqual": (-1, 1)}


def counter_steps(b: OnnxBuilder, body: Graph, initial: Sequence[Item]) -> dict[int, int]:
    """The carries that each iteration adds a fixed integer to. It is 0 for those that stay as they are."""
    graph, steps = body.proto, {}
    for index, (value, before, after) in enumerate(zip(initial, graph.input[2:], graph.output[1:], strict=False)):
        step = _offset(b, body, after.name, before.name, value)
        if isinstance(step, int) and abs(step) < _NO_BOUND:
            steps[index] = step
    return steps


def most_steps(b: OnnxBuilder, trips: Value | None, start: Value | None, body: Graph, counters: Counters) -> Dim | None:
    """The trip count, or less if the condition bounds a counter."""
    from_data = trips if trips and b.statics.contents(trips) is None else None
    bounds = [dims.maximum(b.size(trips, "the trip count"), 0)] if trips and not from_data else []
    if from_data and b.loop and (counts := b.by_iteration(from_data)):
        bounds += [dims.maximum(upper_bound(count, {str(b.loop.index): b.loop.length - 1}), 0) for count in counts]
    if start and _is_proved(b, b.not_(start)):
        return 0
    for limit in _limits(b, body, counters, body.proto.output[0].name) if start else ():
        first, end = (_integer(b, x, x) for x in (limit.first, limit.end))
        if first is None or end is None:
            continue
        within = dims.ceil_divide((end - first) * limit.sign + limit.slack, limit.stride)
        # The first step depends on the initial condition alone, which mostly tests the same limit.
        agrees = start and _is_proved(b, b.not_(start), Constraint(within, "<=", 0))
        bounds.append(dims.maximum(within, 0 if agrees else 1))
    bounds = [bound for bound in bounds if not b.sizes.at_least(bound, _NO_BOUND)]
    most = b.sizes.simplify(functools.reduce(dims.minimum, bounds)) if bounds else None
    if not from_data:
        return most
    count = b.maximum(b.cast(b.scalar(from_data, "the trip count"), INT64), 0)
    return b.open_size(count, "the trip count") if most is None else b.size_from(b.minimum(count, b.dim(most)), most)


def steps_from_data(b: OnnxBuilder, body: Graph, counters: Counters) -> Dim | None:
    """Room for a loop that holds a counter to a limit from data, as a scripted `range(n)` with a `break` does."""
    counts = []
    for first, end, sign, slack, stride in _limits(b, body, counters, body.proto.output[0].name):
        if _integer(b, first, first) is None or _integer(b, end, end) is None:
            distance = b.mul(b.sub(*(b.reshape(b.cast(x, INT64), ()) for x in (end, first))), sign)
            counts.append(b.div(b.add(distance, b.dim(slack + stride - 1)), stride))
    return b.open_size(b.maximum(functools.reduce(b.minimum, counts), 1), "the trip count") if counts else None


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


class _Limit(NamedTuple):
    """A test such as `t < T` that the condition needs. `(end - first) * sign + slack` is how far the counter may go."""

    first: Value
    end: Value
    sign: int
    slack: Dim
    stride: int


def _limits(b: OnnxBuilder, body: Graph, counters: Counters, name: str) -> Iterator[_Limit]:
    """Those that hold if the value `name` is true."""
    producers, pending, seen = _producers(body.proto), [name], set()
    by_name = {body.proto.input[2 + index].name: counter for index, counter in counters.items()}
    by_name[body.proto.input[0].name] = b.full((1,), 0, INT64), 1
    while pending:
        name = _origin(producers, pending.pop())
        if name in seen or not (node := producers.get(name)):
            continue
        seen.add(name)
        if node.op_type == "And" or any(x.name == "to" and x.i == _BOOL for x in node.attribute):
            pending += node.input
        elif node.op_type == "If" and (branches := _conjunction(b, body, node)):
            pending += node.input
            yield from _limits(b, branches, counters, branches.proto.output[0].name)
        elif node.op_type in _COMPARISONS and len(node.input) == 2:
            order, inclusive = _COMPARISONS[node.op_type]
            lower, upper = list(node.input)[::order]
            for own, other, sign in (lower, upper, 1), (upper, lower, -1):
                for counter, (first, step) in by_name.items():
                    if step * sign > 0 and (offset := _offset(b, body, own, counter, first)) is not None:
                        end = body.constant(b, other)
                        if isinstance(end, Value) and end.dtype == first.dtype and end.type.size == 1:
                            yield _Limit(first, end, sign, (step - offset) * sign + inclusive, abs(step))


def _conjunction(b: OnnxBuilder, body: Graph, node: onnx.NodeProto) -> Graph | None:
    """A scripted `and` is an If that is otherwise false. This gives its first branch, joined to the graph around it."""

    def joined(name: str) -> Graph | None:
        branch = next((x.g for x in node.attribute if x.name == name and len(x.g.output) == 1), None)
        if branch is None:
            return None
        nodes = [*branch.node, *(x for x in body.proto.node if x != node)]
        weights = [*branch.initializer, *body.proto.initializer]
        return body.within(
            onnx.GraphProto(node=nodes, initializer=weights, input=body.proto.input, output=branch.output)
        )

    other = joined("else_branch")
    result = other and other.constant(b, other.proto.output[0].name)
    is_false = isinstance(result, Value) and result.type.size == 1 and _is_proved(b, b.not_(b.cast(result, "bool")))
    return joined("then_branch") if is_false else None


def _offset(b: OnnxBuilder, body: Graph, name: str, base: str, like: Item) -> Dim | None:
    """What the body adds to its input `base` to give `name`, if that is a fixed integer."""
    producers = _producers(body.proto)
    if (name := _origin(producers, name)) == base:
        return 0
    node = producers.get(name)
    if not (node and node.op_type in ("Add", "Sub") and len(node.input) == 2):
        return None
    first, second = (_origin(producers, name) for name in node.input)
    if node.op_type == "Add" and second == base:
        first, second = second, first
    amount = _integer(b, body.constant(b, second), like) if first == base else None
    return amount if amount is None or node.op_type == "Add" else -amount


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
