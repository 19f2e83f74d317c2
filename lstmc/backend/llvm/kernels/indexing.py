"""Gather, scatter and check: the kernels whose control flow depends on data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from llvmlite import ir

from lstmc.backend.llvm.code import I1, Int
from lstmc.backend.llvm.kernels.frame import Cursor, Frame
from lstmc.backend.llvm.vector import storage_dtype
from lstmc.backend.plan.kernels import Check, Gather, Indexed, Kernel, Scatter

_RUN = 16


def emit_gather(f: Frame, kernel: Gather) -> None:
    for is_inside, table, output, lanes in _indexed(f, kernel, table=1):
        with f.b.if_else(is_inside, likely=True) as (inside, outside):
            with inside:
                f.write(output, f.read(table, lanes))
            with outside:
                f.write(output, f.constant(0, storage_dtype(output.dtype), lanes))


def emit_scatter(f: Frame, kernel: Scatter) -> None:
    for is_inside, table, updates, lanes in _indexed(f, kernel, table=2):
        with f.b.if_then(is_inside, likely=True):
            if kernel.add:
                f.save(table, f.load(table, lanes) + f.load(updates, lanes))
            else:
                f.write(table, f.read(updates, lanes))


def emit_check(f: Frame, kernel: Check) -> None:
    is_dense = kernel.reads[0].strides[-1] == 1
    for (condition,), lanes in _elements(f, kernel, f.target.vector_bytes if is_dense else 1):
        f.return_if((~f.load(condition, lanes)).any(), I1(True))


def _elements(f: Frame, kernel: Kernel, lanes: int) -> Iterator[tuple[list[Cursor], int]]:
    with f.rows() as row:
        for start, count in f.vectors(f.dim(kernel.shape[-1]), lanes):
            yield [cursor.along(-1, start) for cursor in row], count


def _indexed(f: Frame, kernel: Indexed, table: int) -> Iterator[tuple[ir.Value, Cursor, Cursor, int]]:
    """Yields whether an index is in range, its place in the view `table`, the place in the other view, and the lanes.

    Where each element has an index of its own, a run of consecutive indices, as a slice gives, moves as one vector.
    """
    extent, stride, other = f.dim(kernel.extent), f.dim(kernel.stride), 3 - table

    def located(cursors: Sequence[Cursor]) -> tuple[ir.Value, Cursor, Cursor]:
        index = f.integer(f.load(cursors[0], 1).lane(0))
        is_inside = f.b.icmp_unsigned("<", index.value, extent.value)
        return is_inside, cursors[table].moved(index * stride), cursors[other]

    may_run = kernel.stride == 1 and [kernel.views[n].strides[-1] for n in (0, table, other)] == [1, 0, 1]
    for cursors, lanes in _elements(f, kernel, _RUN if may_run else kernel.lanes):
        if not may_run or lanes == 1:
            yield *located(cursors), lanes
            continue
        for case in f.cases([_is_run(f, cursors[0], lanes, extent)]):
            if case == 0:
                _, first, partner = located(cursors)
                yield I1(True), first.dense, partner, lanes
                continue
            with f.loop(lanes) as lane:
                yield *located([cursor.along(-1, lane) for cursor in cursors]), 1


def _is_run(f: Frame, indices: Cursor, lanes: int, extent: Int) -> ir.Value:
    """Whether the next indices are consecutive and in range."""
    found = f.load(indices, lanes)
    first = f.integer(found.lane(0))
    is_broken = (~found.equals(f.counting(first.value, lanes))).any()
    return f.b.and_(f.b.not_(is_broken), f.b.and_(first >= 0, first <= extent - lanes))
