"""Loop-invariant code motion."""

from __future__ import annotations

from lstmc.ir import Kind, Module, Node, ops
from lstmc.passes.loops.loop import Hoister, Loop, rewrite_loops
from lstmc.passes.registry import register
from lstmc.passes.remarks import tally


@register("hoist")
def hoist(module: Module) -> Module:
    """Compute once, before a scan, what is the same in all its steps.

    A node that can fail stays, as there may be no steps, and a conditional keeps all of its work.
    It needs nothing, and changes no rounding.
    """
    return rewrite_loops(module, hoisted, stopping=True)


def hoisted(loop: Loop) -> Loop:
    nodes = (node for node in loop.body.nodes if not _is_better_inside(node))
    moved = [result for node in nodes for result in node.results if result in loop.invariant]
    if not moved:
        return loop
    if loop.stops and loop.length == 1:
        loop.remark("left alone: it is a conditional, whose work may not be needed")
        return loop
    outside = Hoister(loop)
    loop.remark(f"hoisted {tally(outside.compute(moved))}: the same in every step")
    return loop.supplied({value: outside.values[value] for value in moved})


def _is_better_inside(node: Node) -> bool:
    """A literal or a broadcast costs nothing, and as a parameter it would hide that its elements repeat."""
    return node.op is ops.BROADCAST or (node.op.kind is Kind.SOURCE and node.result.rank == 0)
