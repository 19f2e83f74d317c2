"""Scans to straight-line code."""

from __future__ import annotations

from collections.abc import Callable

from lstmc.errors import IRError
from lstmc.ir import Builder, Module, Node, Value, ops, rewrite
from lstmc.passes.registry import register
from lstmc.passes.subgraphs import written_out
from lstmc.support.limits import MAX_NODES, MAX_UNROLL


@register("unroll")
def unroll(module: Module) -> Module:
    """Replace each scan of a fixed length by one copy of its body for each step.

    A scan of symbolic length stays; `shapes=` can fix the length. It needs nothing, and changes no rounding.
    """
    fixed = [node for node in module.walk() if _fixed_length(node) is not None]
    if not fixed:
        return module
    longest = max(fixed, key=lambda scan: scan.attrs["length"])
    if longest.attrs["length"] > MAX_UNROLL:
        raise IRError(
            f"cannot unroll {longest!r}: it has {longest.attrs['length']:,} steps; the limit is {MAX_UNROLL:,}"
        )
    # A body is unrolled before its scan, so it is built once even for no steps.
    counts = written_out(module, lambda node: _fixed_length(node) or 1)
    if (count := sum(copies * _own_size(node) for node, copies in counts)) > MAX_NODES:
        raise IRError(f"unrolling would give the model about {count:,} nodes; the limit is {MAX_NODES:,}")
    return rewrite(module, unrolled)


def _fixed_length(node: Node) -> int | None:
    return length if node.op is ops.SCAN and isinstance(length := node.attrs["length"], int) else None


def unrolled(
    b: Builder, node: Node, operands: list[Value], row: Callable[[Value, int], Value] | None = None
) -> list[Value] | None:
    """Writes out a scan of a fixed length. `row(x, step)` may give each step's part of a scanned input."""
    if (length := _fixed_length(node)) is None:
        return None
    consts, carries, xs = ops.split_scan_inputs(node, operands)
    rows: dict[int, list[Value]] = {}
    for step in reversed(range(length)) if node.attrs["reverse"] else range(length):
        results = b.inline(
            node.attrs["body"], [*consts, *carries, *(row(x, step) if row else b.index(x, 0, step) for x in xs)]
        )
        carries, rows[step] = ops.split_scan_outputs(node, results)
    ys = [
        b.stack([rows[step][index] for step in range(length)]) if length else b.zeros(y.type)
        for index, y in enumerate(ops.split_scan_outputs(node, node.results)[1])
    ]
    return [*carries, *ys]


def _own_size(node: Node) -> int:
    """The nodes that it becomes, beside those of its body. Each step of a scan slices the xs and adds to the ys."""
    if (length := _fixed_length(node)) is None:
        return 1
    xs, ys = ops.split_scan_inputs(node, node.operands)[2], ops.split_scan_outputs(node, node.results)[1]
    return length * max(2 * len(xs) + len(ys), 1)
