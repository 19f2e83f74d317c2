"""Elementwise loops, and reductions of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lstmc.backend.llvm.elementwise import EMITTERS
from lstmc.backend.llvm.kernels.frame import Cursor, Frame
from lstmc.backend.llvm.narrow import converted, from_storage, to_storage
from lstmc.backend.llvm.vector import Vector, multiply_add
from lstmc.backend.plan.formula import Formula
from lstmc.backend.plan.kernels import Map, Reduce
from lstmc.backend.plan.views import is_at_most
from lstmc.ir import ops

# Going down columns pays if it saves this many loads for each store, and only among as many elements as stay in L1.
_FEWEST_SHARED_READS, _LARGEST_BLOCK = 4, 4096


def emit_map(f: Frame, kernel: Map) -> None:
    by_columns = _is_better_by_columns(kernel)
    with f.nest(f.cursors, range(len(kernel.shape) - 1 - by_columns), shared=True) as row:
        if by_columns:
            _map_columns(f, kernel, row)
        elif kernel.row_mask is None:
            _map_row(f, kernel, kernel.formula, row)
        else:
            for case in f.cases([f.load(row[kernel.row_mask], 1).lane(0)]):
                _map_row(f, kernel, kernel.formula.where_false(kernel.row_mask) if case else kernel.formula, row)


def _is_better_by_columns(kernel: Map) -> bool:
    """Whether to take one vector through all the rows, so that what they share, such as weights, stays in registers."""
    if len(kernel.shape) < 2 + kernel.shared or kernel.in_place or kernel.row_mask is not None:
        return False
    shared = sum(view.strides[-2] == 0 and view.strides[-1] != 0 for view in kernel.reads)
    is_small = is_at_most(kernel.shape[-2] * kernel.shape[-1], _LARGEST_BLOCK)
    return is_small and shared >= _FEWEST_SHARED_READS * len(kernel.writes)


def _map_row(f: Frame, kernel: Map, formula: Formula, row: Sequence[Cursor]) -> None:
    size, is_shared = f.dim(kernel.shape[-1]), kernel.shared and len(kernel.shape) == 1
    once, scalars = f.vectors(size, kernel.lanes, shared=is_shared), _invariant(f, kernel, row, -1, 1)
    for start, lanes in once if is_shared or kernel.in_place else f.overlapping_vectors(size, kernel.lanes):
        loaded = {index: scalar.pick([0] * lanes) for index, scalar in scalars.items()}
        _map_vector(f, kernel, formula, [cursor.along(-1, start) for cursor in row], lanes, loaded)


def _map_columns(f: Frame, kernel: Map, corner: Sequence[Cursor]) -> None:
    for start, lanes in f.overlapping_vectors(f.dim(kernel.shape[-1]), kernel.lanes):
        top = [cursor.along(-1, start) for cursor in corner]
        loaded = _invariant(f, kernel, top, -2, lanes)
        with f.nest(top, [-2]) as here:
            _map_vector(f, kernel, kernel.formula, here, lanes, loaded)


def _invariant(f: Frame, kernel: Map, cursors: Sequence[Cursor], axis: int, lanes: int) -> dict[int, Vector]:
    """Read what a loop along `axis` leaves the same. LLVM cannot hoist that, as it may alias a store."""
    return {n: f.read(cursors[n], lanes) for n, view in enumerate(kernel.reads) if view.strides[axis] == 0}


def _map_vector(
    f: Frame, kernel: Map, formula: Formula, here: Sequence[Cursor], lanes: int, loaded: Mapping[int, Vector]
) -> None:
    """Every load comes before any store, which is what lets a map work in place."""
    reads, writes = here[: len(kernel.reads)], here[len(kernel.reads) :]
    values = [loaded[n] if n in loaded else f.read(cursor, lanes) for n, cursor in enumerate(reads)]
    if formula.instructions:
        arguments = [from_storage(x, cursor.dtype) for x, cursor in zip(values, reads, strict=True)]
        results = zip(f.compute(formula, arguments, lanes), writes, strict=True)
        stored = [to_storage(x, cursor.dtype) for x, cursor in results]
    else:
        stored = [values[source] for source in formula.results]
    partners = dict(kernel.interleaved)
    for index, cursor in enumerate(writes):
        if index in partners:
            places = (lane // 2 + lane % 2 * lanes for lane in range(2 * lanes))
            f.write(cursor.dense, stored[index].pick(places, stored[partners[index]]))
        elif index not in partners.values():
            f.write(cursor, stored[index])


def emit_reduce(f: Frame, kernel: Reduce) -> None:
    reducer, axis, (tiled, height) = _Reducer(f, kernel), kernel.vector_axis, kernel.tile or (None, 1)
    outer = [kept for kept in range(kernel.kept) if kept not in (axis, tiled)]
    with f.nest(f.cursors, outer, shared=True) as row:
        if axis >= kernel.kept:
            reducer.along_vectors(row)
            return
        size, is_shared = f.dim(kernel.shape[axis]), kernel.shared and not outer
        once = f.vectors(size, kernel.lanes, shared=is_shared)
        for start, lanes in once if is_shared else f.overlapping_vectors(size, kernel.lanes):
            here = [cursor.along(axis, start) for cursor in row]
            if tiled is None:
                reducer.across_vectors([here], lanes)
                continue
            for first, count in f.vectors(f.dim(kernel.shape[tiled]), height):
                reducer.across_vectors([[x.along(tiled, first + n) for x in here] for n in range(count)], lanes)


class _Reducer:
    def __init__(self, f: Frame, kernel: Reduce) -> None:
        self.f, self.kernel, self.axis = f, kernel, kernel.vector_axis
        fold, identity = ops.FOLDS[kernel.op]
        self.combine, self.identity = EMITTERS[fold], identity(kernel.writes[0].dtype)

    def across_vectors(self, rows: Sequence[Sequence[Cursor]], lanes: int) -> None:
        """Each lane of each row is a result of its own. LLVM merges the loads that rows have in common."""
        totals, each = [self._empty(lanes)] * len(rows), len(rows[0])
        cursors = [cursor for row in rows for cursor in row]
        with self.f.nest(cursors, range(self.kernel.kept, len(self.kernel.shape)), totals) as here:
            totals[:] = [self._with_terms(total, here[n * each :][:each], lanes) for n, total in enumerate(totals)]
        for row, total in zip(rows, totals, strict=True):
            self.f.save(row[-1], converted(total, row[-1].dtype), self.axis)

    def along_vectors(self, cursors: Sequence[Cursor]) -> None:
        """The lanes are parts of one result."""
        f, lanes, size = self.f, self.kernel.lanes, self.f.dim(self.kernel.shape[-1])
        whole = size // lanes * lanes
        rest_lanes = 1 if size.known is None else size.known % lanes or 1
        totals = [self._empty(lanes), self._empty(rest_lanes)]
        with f.nest(cursors, range(self.kernel.kept, self.axis), totals) as row:
            for which, start, stop, step in ((0, f.integer(0), whole, lanes), (1, whole, size, rest_lanes)):
                if start.known is None or start.known != stop.known:
                    with f.folding(totals, stop, start, step) as index:
                        totals[which] = self._with_terms(totals[which], [x.along(-1, index) for x in row], step)
        places = [min(lane, rest_lanes) for lane in range(lanes)]
        total = self.combine(totals[0], totals[1].pick(places, self._empty(rest_lanes)))
        while lanes > 1:
            lanes //= 2
            total = self.combine(total.pick(range(lanes)), total.pick(range(lanes, 2 * lanes)))
        f.save(cursors[-1], converted(total, cursors[-1].dtype), self.axis)

    def _empty(self, lanes: int) -> Vector:
        return self.f.constant(self.identity, self.kernel.accumulator, lanes)

    def _with_terms(self, total: Vector, cursors: Sequence[Cursor], lanes: int) -> Vector:
        f, formula, is_sum = self.f, self.kernel.formula, self.kernel.op is ops.REDUCE_SUM
        loaded = [f.load(cursor, lanes, self.axis) for cursor in cursors[:-1]]
        last = formula.instructions[-1] if formula.results[0] == len(formula.dtypes) - 1 >= len(loaded) else None
        if last and last.op is ops.MUL and is_sum and last.dtype == total.dtype and total.is_float:
            x, y = f.compute(replace(formula, results=last.operands), loaded, lanes)
            return multiply_add(x, y, total)
        (terms,) = f.compute(formula, loaded, lanes)
        return self.combine(total, terms.astype(total.dtype))
