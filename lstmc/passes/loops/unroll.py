"""Scans to straight-line code."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from lstmc.errors import IRError
from lstmc.ir import Builder, Function, Module, Node, Value, ops, rewrite
from lstmc.passes.registry import register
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
    if (count := _unrolled_size(module.main)) > MAX_NODES:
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


def _unrolled_size(main: Function) -> int:
    """Counted before anything is built, as nested scans multiply."""

    @cache
    def size(function: Function) -> int:
        return sum(map(node_size, function.nodes))

    def node_size(node: Node) -> int:
        if (length := _fixed_length(node)) is None:
            return 1 + (size(node.body) if node.body else 0)
        xs, ys = ops.split_scan_inputs(node, node.operands)[2], ops.split_scan_outputs(node, node.results)[1]
        # A body is unrolled before its scan, so it is built once even for no steps.
        return max(length, 1) * max(size(node.attrs["body"]) + 2 * len(xs) + len(ys), 1)

    return size(main)
