"""The indices of a row's first few elements in sorted order, by a heap that is kept in the result itself.

The heap's root is the worst of those kept, so most elements of a long row cost one comparison.
"""

from __future__ import annotations

from llvmlite import ir

from lstmc.backend.llvm.code import Int
from lstmc.backend.llvm.kernels.frame import Cursor, Frame
from lstmc.backend.llvm.kernels.sorting import emit_sort
from lstmc.backend.llvm.vector import Vector
from lstmc.backend.plan.kernels import Rank


def emit_rank(f: Frame, kernel: Rank) -> None:
    if kernel.sorts:
        emit_sort(f, kernel)
        return
    size, count = f.dim(kernel.reads[0].shape[-1]), f.dim(kernel.shape[-1])
    with f.b.if_then(count > 0), f.rows() as rows:
        heap = _Heap(f, kernel.largest, *rows)
        with f.loop(count) as index:
            heap[index] = index
        with f.loop(half := count // 2) as done:
            heap.sift(heap[half - 1 - done], half - 1 - done, count)
        root = heap.key(heap[f.integer(0)])
        f.b.store(root.value, worst := f.local(root.value.type))
        with f.loop(size, count) as index:
            is_kept = heap.is_better(heap.key(index), root.wrap(f.b.load(worst, typ=root.value.type)))
            with f.b.if_then(is_kept, likely=False):
                heap.sift(index, f.integer(0), count)
                f.b.store(heap.key(heap[f.integer(0)]).value, worst)
        with f.loop(count - 1) as done:
            moved = heap[last := count - 1 - done]
            heap[last] = heap[f.integer(0)]
            heap.sift(moved, f.integer(0), last)


class _Heap:
    def __init__(self, f: Frame, largest: bool, keys: Cursor, indices: Cursor) -> None:
        self.f, self.largest, self.keys, self.indices = f, largest, keys, indices

    def __getitem__(self, place: Int) -> Int:
        return self.f.load_int(self.indices.along(-1, place).position)

    def __setitem__(self, place: Int, index: Int) -> None:
        self.f.store(self.indices.along(-1, place).position, 0, index)

    def key(self, index: Int) -> Vector:
        return self.f.load(self.keys.along(-1, index), 1)

    def is_better(self, a: Vector, b: Vector) -> ir.Value:
        high, low = (a, b) if self.largest else (b, a)
        # With a NaN on either side, the first test fails.
        return self.f.b.and_(self.f.b.not_((high <= low).lane(0)), low.equals(low).lane(0))

    def sift(self, index: Int, start: Int, size: Int) -> None:
        """Put `index` in the vacant place `start`, or as far below it as the heap's order needs."""
        f, vacant = self.f, self.f.local()
        f.store(vacant, 0, start)
        with f.forever() as break_if:
            place = f.load_int(vacant)
            break_if((left := place * 2 + 1) >= size)
            right = (left + 1).at_most(size - 1)
            child = f.select(self._comes_before(self[left], self[right]), right, left)
            break_if(self._comes_before(self[child], index))
            self[place] = self[child]
            f.store(vacant, 0, child)
        self[f.load_int(vacant)] = index

    def _comes_before(self, first: Int, second: Int) -> ir.Value:
        b, ours, theirs = self.f.b, self.key(first), self.key(second)
        return b.or_(self.is_better(ours, theirs), b.and_(b.not_(self.is_better(theirs, ours)), first < second))
