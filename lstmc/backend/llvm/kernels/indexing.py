"""Gather, scatter and check: the kernels whose control flow depends on data."""

from __future__ import annotations

from collections.abc import Iterator

from llvmlite import ir

from lstmc.backend.llvm.code import I1
from lstmc.backend.llvm.elementwise import emit_elementwise
from lstmc.backend.llvm.kernels.frame import Cursor, Frame
from lstmc.backend.llvm.vector import I32, Vector, storage_type
from lstmc.backend.plan.kernels import Check, Gather, Indexed, Kernel, Scatter
from lstmc.ir import ops
from lstmc.ir.types import BOOL


def emit_gather(f: Frame, kernel: Gather) -> None:
    for (indices, table, output), lanes in _elements(f, kernel, kernel.lanes):
        is_inside, moved = _indexed(f, kernel, indices, table)
        with f.b.if_else(is_inside, likely=True) as (inside, outside):
            with inside:
                f.write(output, f.read(moved, lanes))
            with outside:
                f.write(output, ir.VectorType(storage_type(output.dtype), lanes)(None))


def emit_scatter(f: Frame, kernel: Scatter) -> None:
    for (indices, updates, table), lanes in _elements(f, kernel, kernel.lanes):
        is_inside, moved = _indexed(f, kernel, indices, table)
        with f.b.if_then(is_inside, likely=True):
            if kernel.add:
                terms, dtype = [f.load(moved, lanes), f.load(updates, lanes)], table.dtype
                f.save(moved, emit_elementwise(f.b, f.target, ops.ADD, terms, [dtype, dtype], dtype))
            else:
                f.write(moved, f.read(updates, lanes))


def emit_check(f: Frame, kernel: Check) -> None:
    is_dense = kernel.reads[0].strides[-1] == 1
    for (condition,), lanes in _elements(f, kernel, f.target.vector_bytes if is_dense else 1):
        f.return_if(Vector(f.b, f.target, f.b.not_(f.load(condition, lanes)), BOOL).any(), I1(True))


def _elements(f: Frame, kernel: Kernel, lanes: int) -> Iterator[tuple[list[Cursor], int]]:
    with f.nest(f.cursors, f.whole(kernel.shape, range(len(kernel.shape) - 1))) as row:
        for start, count in f.vectors(f.dim(kernel.shape[-1]), lanes):
            yield [cursor.along(-1, start) for cursor in row], count


def _indexed(f: Frame, kernel: Indexed, indices: Cursor, table: Cursor) -> tuple[ir.Value, Cursor]:
    index = f.integer(f.b.extract_element(f.load(indices, 1), I32(0)))
    is_inside = f.b.icmp_unsigned("<", index.value, f.dim(kernel.extent).value)
    return is_inside, table.moved(index * f.dim(kernel.stride))
