"""The walks over a graph that several passes need, and the copying of nodes into another function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from lstmc.ir import Builder, Function, Kind, Module, Node, Op, Value, ops


def needed_nodes(
    function: Function, wanted: Iterable[Value], given: Container[Value] = (), *, must_run: Container[Node] = ()
) -> list[Node]:
    """The nodes that compute `wanted` from `given` and the parameters, and those of `must_run` that can fail."""
    missing = {value for value in wanted if value not in given}
    nodes = []
    for node in reversed(function.nodes):
        is_check = node.can_fail and node in must_run and not any(result in given for result in node.results)
        if is_check or not missing.isdisjoint(node.results):
            nodes.append(node)
            missing.update(operand for operand in node.operands if operand not in given)
    return nodes[::-1]


def operand_of(value: Value, op: Op) -> Value | None:
    """The first operand of the node that gives `value`, if that node applies `op`."""
    return node.operands[0] if (node := value.made_by(op)) else None


def source_of(value: Value, *through: Op | Kind) -> Value:
    """Follow first operands backwards from `value`, for as long as the producer is one of these ops or kinds."""
    while (node := value.producer) and (node.op in through or node.op.kind in through):
        value = node.operands[0]
    return value


def is_zero(value: Value) -> bool:
    array = source_of(value, Kind.VIEW).constant
    return array is not None and not array.any()


def written_out(module: Module, copies: Callable[[Node], Any] = lambda node: 1) -> Iterator[tuple[Node, Any]]:
    """Each node with its number of copies, if each node that runs a body held `copies(node)` of that body."""
    counts = Counter({module.main: 1})
    for function in sorted(module.bodies, key=lambda body: -body.depth):  # callers come before their callees
        for node in function.nodes:
            yield node, counts[function]
            if node.body:
                counts[node.body] += counts[function] * copies(node)


def body_edges(node: Node, body: Function) -> Iterator[tuple[Value, Value]]:
    """Pairs each value that enters a node's body, leaves it or is carried in it with the value that it becomes."""
    carries = ops.split_scan_inputs(node, body.params)[1] if node.op in ops.LOOPS else []
    for sources, receivers in ((node.operands, body.params), (body.results, node.results), (body.results, carries)):
        yield from zip(sources, receivers, strict=False)


def origins(starts: Iterable[Value], followers: Mapping[Value, list[Value]]) -> dict[Value, Value]:
    """Maps each value that any of `starts` leads to, to the first of those."""
    found: dict[Value, Value] = {}
    for start in starts:
        for value in (pending := [start]):
            if value not in found:
                found[value] = start
                pending += followers.get(value, ())
    return found


def unarranged(b: Builder, node: Node, whole: Value) -> list[Value]:
    """The operands from which a `concat`, a `reshape` or a `transpose` would give `whole`, by its derivative."""
    assert node.op.derivative
    back = ops.Backward(b, node.operands, node.attrs, node.results, [whole])
    return [node.op.derivative(back, index) for index in range(len(node.operands))]


def copy_nodes(b: Builder, nodes: Iterable[Node], values: dict[Value, Value]) -> None:
    """Copy `nodes` into `b`. `values` maps their operands to values of `b`, and gains their results."""
    for node in nodes:
        values.update(zip(node.results, b.copy(node, [values[x] for x in node.operands]), strict=True))
