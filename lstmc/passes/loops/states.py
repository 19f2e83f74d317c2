"""Takes apart a carry that bundles several states, as models that are exported for streaming have one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lstmc.ir import Builder, Kind, Module, Node, Value, ops
from lstmc.passes.loops.loop import Loop, rewrite_loops
from lstmc.passes.registry import register
from lstmc.passes.subgraphs import copy_nodes, unarranged


@register("split-states")
def split_states(module: Module) -> Module:
    """Make a carry of each part of a carry that a step takes apart and then joins again.

    In a bundle, every state seems to depend on every other, which would hide the recurrences from `fission`. It
    needs calls inlined, and leaves needless views for `simplify`. It changes no rounding.
    """
    return rewrite_loops(module, _unbundled)


def _unbundled(loop: Loop) -> Loop | Sequence[Value]:
    bundles = {carry: _bundling(loop, carry) for carry in loop.carries}
    if not any(bundles.values()):
        return loop
    parts = {
        carry: _parts(loop.b, loop.following[carry], start, bundles[carry]) for carry, start in loop.carries.items()
    }
    flat = [pair for pairs in parts.values() for pair in pairs]

    loop.remark(f"split its state into {len(flat)} carries: each step takes it apart and joins it again")

    def joined(b: Builder, states: Sequence[Value]) -> list[Value]:
        wholes, rest = [], iter(states)
        for carry, pairs in parts.items():
            values = {part: next(rest) for part, _ in pairs}
            copy_nodes(b, bundles[carry], values)
            wholes.append(values[loop.following[carry]])
        return wholes

    inner = loop.b.detached()
    consts, states, xs = (
        [inner.input(value.name, value.type) for value in values]
        for values in (loop.const_params, (part for part, _ in flat), loop.x_params)
    )
    values = dict(zip(loop.body.params, [*consts, *joined(inner, states), *xs], strict=True))
    copy_nodes(inner, loop.body.nodes, values)
    body = inner.function([values[value] for value in (*(part for part, _ in flat), *loop.ys)])
    results = replace(loop, body=body, init=[start for _, start in flat]).emit()
    return [*joined(loop.b, results), *results[len(flat) :]]


def _bundling(loop: Loop, carry: Value) -> list[Node]:
    """The nodes, in order, that only arrange the parts of a carry's next value. Empty if it is no bundle."""
    if any(user.op.kind not in (Kind.VIEW, Kind.INDEXING) for user in loop.body.users[carry]):
        return []
    nodes, pending, seen = [], [loop.following[carry]], set()
    while pending:
        if (part := pending.pop()) in seen:
            return []  # one value in two places, which may start differently
        seen.add(part)
        if (node := part.producer) and node.op in (ops.CONCAT, ops.RESHAPE, ops.TRANSPOSE):
            nodes.append(node)
            pending += node.operands
        elif node and node.op.kind is Kind.VIEW and not loop.carries.keys().isdisjoint(node.operands):
            return []  # a queue, whose parts move along
    return nodes[::-1] if any(node.op is ops.CONCAT for node in nodes) else []


def _parts(b: Builder, whole: Value, start: Value, nodes: Sequence[Node]) -> list[tuple[Value, Value]]:
    """What `nodes` make `whole` of, each with the same part of `start`."""
    starts = {whole: start}
    for node in reversed(nodes):
        starts.update(zip(node.operands, unarranged(b, node, starts.pop(node.result)), strict=True))
    return list(starts.items())
