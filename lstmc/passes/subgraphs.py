"""Finding the nodes that some values depend on, and copying them into another function."""

from __future__ import annotations

from collections.abc import Container, Iterable

from lstmc.ir import Builder, Function, Kind, Node, Op, Value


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


def copy_nodes(b: Builder, nodes: Iterable[Node], values: dict[Value, Value]) -> None:
    """Copy `nodes` into `b`. `values` maps their operands to values of `b`, and gains their results."""
    for node in nodes:
        values.update(zip(node.results, b.copy(node, [values[x] for x in node.operands]), strict=True))
