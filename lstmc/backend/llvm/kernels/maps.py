"""Elementwise loops, and reductions of them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from llvmlite import ir

from lstmc.backend.llvm.elementwise import emit_elementwise
from lstmc.backend.llvm.kernels.frame import Cursor, Frame
from lstmc.backend.llvm.narrow import to_storage
from lstmc.backend.llvm.vector import I32, constant_vector
from lstmc.backend.plan.formula import Formula
from lstmc.backend.plan.kernels import Map, Reduce
from lstmc.ir import ops
from lstmc.ir.types import DType


def emit_map(f: Frame, kernel: Map) -> None:
    outer = f.whole(kernel.shape, range(len(kernel.shape) - 1))
    if outer:
        outer[0] = f.share(f.dim(kernel.shape[0]))
    with f.nest(f.cursors, outer) as row:
        if kernel.row_mask is None:
            _map_row(f, kernel, kernel.formula, row)
            return
        for case in f.cases([f.is_true(row[kernel.row_mask])]):
            _map_row(f, kernel, kernel.formula.where_false(kernel.row_mask) if case else kernel.formula, row)


def _map_row(f: Frame, kernel: Map, formula: Formula, row: Sequence[Cursor]) -> None:
    count, is_shared = len(kernel.reads), kernel.shared and len(kernel.shape) == 1
    for start, lanes in f.vectors(f.dim(kernel.shape[-1]), kernel.lanes, shared=is_shared):
        here = [cursor.along(-1, start) for cursor in row]
        # Every load comes before any store, which is what lets a map work in place.
        if formula.instructions:
            results = f.compute(formula, [f.load(cursor, lanes) for cursor in here[:count]], lanes)
            stored = [to_storage(f.b, f.target, x, to.dtype) for x, to in zip(results, here[count:], strict=True)]
        else:
            loaded = [f.read(cursor, lanes) for cursor in here[:count]]
            stored = [loaded[source] for source in formula.results]
        _store(f, kernel, here[count:], stored)


def _store(f: Frame, kernel: Map, cursors: Sequence[Cursor], stored: Sequence[ir.Value]) -> None:
    partners, lanes = dict(kernel.interleaved), stored[0].type.count
    for index, cursor in enumerate(cursors):
        if index in partners:
            places = ir.VectorType(I32, 2 * lanes)([lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)])
            both = f.b.shuffle_vector(stored[index], stored[partners[index]], places)
            f.write(cursor.dense, both)
        elif index not in partners.values():
            f.write(cursor, stored[index])


def emit_reduce(f: Frame, kernel: Reduce) -> None:
    reducer, axis = _Reducer(f, kernel), kernel.vector_axis
    with f.nest(f.cursors, f.whole(kernel.shape, [kept for kept in range(kernel.kept) if kept != axis])) as row:
        if axis >= kernel.kept:
            reducer.along_vectors(row)
            return
        for start, lanes in f.vectors(f.dim(kernel.shape[axis]), kernel.lanes):
            reducer.across_vectors([cursor.along(axis, start) for cursor in row], lanes)


class _Reducer:
    def __init__(self, f: Frame, kernel: Reduce) -> None:
        self.f, self.kernel, self.axis = f, kernel, kernel.vector_axis
        self.dtype = kernel.writes[0].dtype
        self.fold, self.identity = ops.FOLDS[kernel.op]

    def across_vectors(self, cursors: Sequence[Cursor], lanes: int) -> None:
        """Each lane is a result of its own."""
        totals = [self._empty(lanes)]
        with ExitStack() as loops:
            here = self._enter(loops, cursors, totals, range(self.kernel.kept, len(self.kernel.shape)))
            totals[0] = self._combined(totals[0], self._terms(here, lanes))
        self._finish(cursors[-1], totals[0])

    def along_vectors(self, cursors: Sequence[Cursor]) -> None:
        """The lanes are parts of one result."""
        f, lanes, size = self.f, self.kernel.lanes, self.f.dim(self.kernel.shape[-1])
        whole = size // lanes * lanes
        rest_lanes = 1 if size.known is None else size.known % lanes or 1
        totals = [self._empty(lanes), self._empty(rest_lanes)]
        with ExitStack() as loops:
            row = self._enter(loops, cursors, totals, range(self.kernel.kept, self.axis))
            for which, start, stop, step in ((0, f.integer(0), whole, lanes), (1, whole, size, rest_lanes)):
                if start.known is None or start.known != stop.known:
                    with f.folding(totals, stop, start, step) as (index, _):
                        terms = self._terms([cursor.along(-1, index) for cursor in row], step)
                        totals[which] = self._combined(totals[which], terms)
        places = ir.VectorType(I32, lanes)([min(lane, rest_lanes) for lane in range(lanes)])
        total = self._combined(totals[0], f.b.shuffle_vector(totals[1], self._empty(rest_lanes), places))
        while lanes > 1:
            lanes //= 2
            total = self._combined(f.pick(total, range(lanes)), f.pick(total, range(lanes, 2 * lanes)))
        self._finish(cursors[-1], total)

    def _enter(self, loops: ExitStack, cursors: Sequence[Cursor], totals: list[ir.Value], axes: range) -> list[Cursor]:
        for axis in axes:
            index, _ = loops.enter_context(self.f.folding(totals, self.f.dim(self.kernel.shape[axis])))
            cursors = [cursor.along(axis, index) for cursor in cursors]
        return list(cursors)

    def _empty(self, lanes: int) -> ir.Value:
        return constant_vector(self.identity(self.dtype), self.kernel.accumulator, lanes)

    def _terms(self, cursors: Sequence[Cursor], lanes: int) -> ir.Value:
        loaded = [self.f.load(cursor, lanes, self.axis) for cursor in cursors[:-1]]
        (terms,) = self.f.compute(self.kernel.formula, loaded, lanes)
        return self._cast(terms, self.dtype, self.kernel.accumulator)

    def _combined(self, a: ir.Value, b: ir.Value) -> ir.Value:
        dtype = self.kernel.accumulator
        return emit_elementwise(self.f.b, self.f.target, self.fold, [a, b], [dtype, dtype], dtype)

    def _finish(self, output: Cursor, total: ir.Value) -> None:
        self.f.save(output, self._cast(total, self.kernel.accumulator, self.dtype), self.axis)

    def _cast(self, value: ir.Value, source: DType, result: DType) -> ir.Value:
        if source == result:
            return value
        return emit_elementwise(self.f.b, self.f.target, ops.CAST, [value], [source], result)
