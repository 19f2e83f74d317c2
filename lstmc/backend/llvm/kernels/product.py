"""The matrix product.

for each block of rows:                  stays in L2
    for each strip of columns:           stays in L1, if K allows
        for each tile of rows:           stays in registers
            for k in range(K):
                sums += broadcast(left[rows, k]) * right[k, columns]
            store epilogue(sums)
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from llvmlite import ir

from lstmc.backend.llvm.code import Int
from lstmc.backend.llvm.kernels.dots import DOTS
from lstmc.backend.llvm.kernels.frame import Cursor, Frame
from lstmc.backend.llvm.narrow import from_storage, round_to
from lstmc.backend.llvm.vector import Vector, storage_type, where
from lstmc.backend.plan.kernels import Blocks, Product, Tiling
from lstmc.backend.plan.packing import POSITION
from lstmc.backend.plan.tiles import TALLEST
from lstmc.ir.ops.reductions import LONGEST_CHAIN
from lstmc.ir.shapes import bounds
from lstmc.ir.types import FLOAT16, FLOAT32, INT32, DType, is_float, sum_dtype

_LINE_BYTES = 64
_PREFETCH_DISTANCE = 8  # in steps of k

# A sum that is too long for one chain is cut into blocks, which grow once there are many.
_SHORTEST_BLOCK, _MOST_BLOCKS = 512, 4096

_Row = Sequence[Cursor]  # where one row starts in the left operand, and then in each view after the right one


def emit_product(f: Frame, kernel: Product) -> None:
    _ProductEmitter(f, kernel).emit()


class _ProductEmitter:
    def __init__(self, f: Frame, kernel: Product) -> None:
        self.f, self.kernel, self.lanes = f, kernel, kernel.lanes
        self.left, self.right, *self.others = f.cursors
        self.rows, self.depth, self.columns = f.dim(kernel.rows), f.dim(kernel.depth), f.dim(kernel.shape[-1])
        self.dot, self.panel_vectors = kernel.dot, kernel.panel_vectors
        self.span = kernel.lanes * kernel.dot.depth  # the weights that one vector of sums takes in a step
        self.dtype = sum_dtype(self.right.dtype)
        self.line = _LINE_BYTES // self.right.dtype.itemsize
        self.vectors_per_line = min(self.panel_vectors, max(1, self.line // self.span))
        self.row_sizes = [f.dim(size) for size in kernel.shape[:-1]]
        self.next_row = f.local(count=len(self.row_sizes))
        self.by_rows = self.rows >= f.parts * TALLEST if kernel.share_rows else None

    def emit(self) -> None:
        f = self.f
        first, stop = f.share(self.rows, self.by_rows) if self.by_rows else (f.integer(0), self.rows)
        count = stop - first
        with f.b.if_then(count > 0):
            if self.kernel.row_mask is not None:
                for start, size in self._blocks(first, count):
                    self._live_rows(start, size)
                return
            for tiling in self._tilings(count):
                blocks = [(first, f.integer(tiling.most_rows))] if tiling.most_rows else self._blocks(first, count)
                for start, size in blocks:
                    self._strips(tiling, start, size)

    def _tilings(self, rows: Int) -> Iterator[Tiling]:
        """The body of a `for` over this is emitted for each tiling, and runs for the first that admits `rows`."""
        tilings = self.kernel.tilings
        for case in self.f.cases([rows <= tiling.most_rows for tiling in tilings[:-1] if tiling.most_rows]):
            yield tilings[case]

    def _blocks(self, first: Int, count: Int) -> Iterator[tuple[Int, Int]]:
        """A loop over even blocks of rows, which gives the first row and the size of each."""
        blocks = count.ceil_divide(self.f.dim(self.kernel.block_rows))
        with self.f.loop(blocks) as block:
            start = count * block // blocks
            yield first + start, count * (block + 1) // blocks - start

    def _live_rows(self, first: Int, count: Int) -> None:
        """Tiles take only the rows whose mask is true. The others get what the epilogue makes without sums."""
        f, live, columns = self.f, [self.f.integer(0)], self.kernel.shape[-1]
        assert self.kernel.row_mask is not None
        self._start_at(self._indices(first))
        with f.folding(live, count):
            (row,) = self._take_rows(1)
            live[0] += f.integer(is_live := self._is_live(row))
            # Threads that divide the columns leave these rows to the first of them.
            is_mine = f.part.equals(0) if self.by_rows is None else f.b.or_(self.by_rows, f.part.equals(0))
            with f.b.if_then(f.b.and_(f.b.not_(is_live), is_mine)):
                for column, lanes in f.vectors(f.dim(columns), self.lanes):
                    self._finish(row, column, f.constant(0, self.dtype, lanes))
        with f.b.if_then((rows := live[0]) > 0):
            for tiling in self._tilings(rows):
                self._strips(tiling, first, f.integer(tiling.most_rows) if tiling.most_rows else rows)

    def _is_live(self, row: _Row) -> ir.Value:
        assert self.kernel.row_mask is not None
        return self.f.load(row[self.kernel.row_mask], 1).lane(0)

    def _start_at(self, indices: Sequence[Int]) -> None:
        for axis, index in enumerate(indices):
            self.f.store(self.next_row, axis, index)

    def _strips(self, tiling: Tiling, first_row: Int, rows: Int) -> None:
        f, width = self.f, tiling.vectors * self.lanes
        whole, strips = self.columns // width, self.columns.ceil_divide(width)
        start, stop = f.share(strips, f.b.not_(self.by_rows) if self.by_rows else None)
        # Rows are dealt out evenly: the first `taller` tiles have one more than the others.
        tiles = rows.ceil_divide(max(tiling.heights))
        shorter = rows // tiles
        taller = rows - shorter * tiles
        # How many columns a strip has: all, or the remainder, which is None if it is known only at run time.
        rest = None if self.columns.known is None else self.columns.known % width
        kinds = [width] * (whole.known != 0) + [rest] * (rest != 0)

        first_indices = self._indices(first_row)
        with f.loop(stop, start) as strip:
            self._start_at(first_indices)
            following = strip + 1
            if self.kernel.sweep != 0:
                is_forward = (f.dim(self.kernel.sweep) & 1).equals(0)
                strip, following = (f.select(is_forward, n, start + stop - 1 - n) for n in (strip, following))
            for kind in f.cases([strip < whole] * (len(kinds) - 1)):
                with f.loop(tiles) as tile:
                    height = shorter + f.integer(tile < taller)
                    ahead = self._share_of(following, tiling, tile)
                    for case in f.cases([height.equals(option) for option in tiling.heights[:-1]]):
                        rows_here = self._take_live_rows(tiling.heights[case])
                        self._tile(rows_here, strip, tiling, kinds[kind], ahead)

    def _share_of(self, strip: Int, tiling: Tiling, tile: Int) -> Cursor | None:
        """The part of a later strip that a tile brings into L2, one line for each k. A lone tile has no time to."""
        if not self.kernel.prefetch_strips or (tiling.most_rows is not None and tiling.most_rows <= TALLEST):
            return None
        shares = max(1, tiling.vectors // self.vectors_per_line)
        top = self._at_vector(strip, tiling.vectors, 0)
        return top.moved(tile.at_most(shares - 1) * (self.depth // self.dot.depth) * self.line)

    def _tile(self, rows: list[_Row], strip: Int, tiling: Tiling, columns: int | None, ahead: Cursor | None) -> None:
        f, lanes, strip_vectors = self.f, self.lanes, tiling.vectors
        vectors = strip_vectors if columns is None else -(-columns // lanes)
        if self.kernel.blocks:
            sums = self._pruned_sums(rows, strip * strip_vectors, vectors, self.kernel.blocks)
        else:
            sums = self._sums(rows, [self._at_vector(strip, strip_vectors, n) for n in range(vectors)], ahead)

        for vector in range(vectors):
            column = (strip * strip_vectors + vector) * lanes
            count = lanes if columns is None else min(lanes, columns - vector * lanes)
            mask = f.first_lanes(self.columns - column, lanes) if columns is None else None
            for number, row in enumerate(rows):
                self._finish(row, column, sums[number * vectors + vector].pick(range(count)), mask)

    def _finish(self, row: _Row, column: Int, sums: Vector, mask: Vector | None = None) -> None:
        """Store the epilogue of one vector of a row's sums."""
        f, epilogue, lanes, reads = self.f, self.kernel.epilogue, sums.lanes, len(self.kernel.reads) - 2
        here = [cursor.along(-1, column) for cursor in row[1:]]
        arguments = [round_to(sums, epilogue.arguments[0])]
        arguments += [f.load(cursor, lanes, mask=mask) for cursor in here[: len(epilogue.arguments) - 1]]
        for cursor, result in zip(here[reads:], f.compute(epilogue, arguments, lanes), strict=True):
            f.save(cursor, result, mask=mask)

    def _sums(self, rows: list[_Row], columns: list[Cursor], ahead: Cursor | None) -> list[Vector]:
        f, depth = self.f, self.dot.depth
        sums, columns = self._start(len(rows), columns)
        with self._summing(sums, self.depth // depth) as step:
            self._prefetch(columns, step)
            if ahead:
                f.prefetch(ahead.moved(step * self.line), level=2)
            self._step(sums, rows, [step * depth] * len(columns), columns, step)
        if (self.depth % depth).known:
            self._step(sums, rows, [self.depth - depth] * len(columns), columns, self.depth // depth)
        return sums

    def _pruned_sums(self, rows: list[_Row], first: Int, vectors: int, blocks: Blocks) -> list[Vector]:
        """For `vectors` from the one numbered `first`, all in one panel. `packing.py` describes the tables."""
        f, per_block, depth = self.f, blocks.width // self.lanes, self.dot.depth

        def entry(index: Int, dtype: DType) -> Int:
            return f.integer(f.b.load(f.element(self.right.position, index, type := storage_type(dtype)), typ=type))

        top, steps, listed = (entry(first // self.panel_vectors * 3 + field, INT32) for field in range(3))
        first %= self.panel_vectors
        columns = [self.right.along(1, top).moved((first + vector) * self.span) for vector in range(vectors)]
        sums, columns = self._start(len(rows), columns)
        listed += first // per_block

        def positions_at(step: Int) -> list[Int]:
            here = listed + step * (self.panel_vectors // per_block)
            return [entry(here + block, POSITION) for block in range(-(-vectors // per_block))]

        with self._summing(sums, steps) as step:
            positions = positions_at(step)
            for part in range(parts := blocks.depth // depth):
                self._prefetch(columns, row := step * parts + part)
                ks = [position + part * depth for position in positions]
                self._step(sums, rows, [ks[vector // per_block] for vector in range(vectors)], columns, row)
        if is_float(self.dtype):
            self._spread_skipped_nans(sums, rows, steps, positions_at, blocks)
        return sums

    def _spread_skipped_nans(
        self, sums: list[Vector], rows: list[_Row], steps: Int, positions_at: Callable[[Int], list[Int]], blocks: Blocks
    ) -> None:
        """A zero times a NaN or an infinity is NaN. So is a sum that has met fewer of those than its row holds."""
        f, vectors, per_block = self.f, len(sums) // len(rows), blocks.width // self.lanes
        totals = [f.load(row[len(self.kernel.reads) - 2], 1) for row in rows]
        with f.folding(sums, f.integer(functools.reduce(operator.or_, totals).lane(0)).at_most(1)):
            skipped = [total for total in totals for _ in range(-(-vectors // per_block))]
            with f.folding(skipped, steps) as step, f.folding(skipped, blocks.depth) as k:
                for index, (row, position) in enumerate(itertools.product(rows, positions_at(step))):
                    x = f.load(row[0].along(-1, position + k), 1)
                    skipped[index] -= (x - x).is_nan().astype(INT32)
            for index, (number, vector) in enumerate(itertools.product(range(len(rows)), range(vectors))):
                count = skipped[number * (len(skipped) // len(rows)) + vector // per_block]
                sums[index] = where(count.pick([0] * self.lanes) > 0, math.nan, sums[index])

    @contextmanager
    def _summing(self, sums: list[Vector], steps: Int) -> Iterator[Int]:
        """The loop over K. A long one adds up blocks, as the rounding error of one chain grows with its length."""
        f = self.f
        if not is_float(self.dtype) or bounds.interval(self.kernel.depth, {})[1] <= LONGEST_CHAIN:
            with f.folding(sums, steps) as step:
                yield step
            return
        size = f.select(steps > LONGEST_CHAIN, (steps // _MOST_BLOCKS).at_least(_SHORTEST_BLOCK), LONGEST_CHAIN)
        zeros = list(sums)
        with f.folding(sums, steps.ceil_divide(size)) as block:
            partial = list(zeros)
            with f.folding(partial, steps.at_most((block + 1) * size), block * size) as step:
                # The totals wait on the stack, and the caller's list stands for this block's sums.
                totals, sums[:] = list(sums), partial
                yield step
                partial[:] = sums
            sums[:] = map(operator.add, totals, partial)

    def _start(self, rows: int, columns: Sequence[Cursor]) -> tuple[list[Vector], list[Cursor]]:
        """The initial sums, and where each column's weights begin."""
        if not self.dot.is_raised:
            return [self.f.constant(0, self.dtype, self.lanes)] * (rows * len(columns)), list(columns)
        totals = [self.f.read(top, self.span).view(INT32) for top in columns]
        return totals * rows, [top.along(1, 1) for top in columns]

    def _prefetch(self, columns: Sequence[Cursor], step: Int) -> None:
        for cursor in columns[:: self.vectors_per_line] if self.kernel.prefetch else ():
            self.f.prefetch(cursor.along(1, step + _PREFETCH_DISTANCE))

    def _step(self, sums: list[Vector], rows: list[_Row], ks: list[Int], columns: list[Cursor], step: Int) -> None:
        """Add one row of the packed weights to `sums`. Each column meets the left operand at its own of `ks`."""
        # The shorter side of the tile is held in registers while the longer one streams past it.
        pairs = [(row, column) for row in range(len(rows)) for column in range(len(columns))]
        if len(rows) <= len(columns):
            pairs.sort(key=lambda pair: pair[::-1])
        factor = functools.cache(lambda row, k: self._load_factor(rows[row][0].along(-1, k)))
        weights = functools.cache(lambda column: self._load_weights(columns, column, step))
        for row, column in pairs:
            index = row * len(columns) + column
            sums[index] = DOTS[self.dot](sums[index], factor(row, ks[column]), weights(column))

    def _load_factor(self, cursor: Cursor) -> Vector:
        if self.dot.depth == 1:
            return self.f.load(cursor, 1).pick([0] * self.lanes)
        loaded, word = self.f.read(cursor, self.dot.depth), np.dtype(f"i{self.dot.depth * cursor.dtype.itemsize}")
        return self.f.splat(self.f.b.bitcast(loaded.value, storage_type(word)), word, self.lanes).view(loaded.dtype)

    def _load_weights(self, columns: Sequence[Cursor], column: int, k: Int) -> Vector:
        f = self.f
        if self.kernel.interleaved:
            # A bfloat16 is the upper half of a float32, so no value has to change lanes.
            pairs = f.read(columns[column - column % 2].along(1, k), 2 * self.lanes).view(INT32)
            return (pairs & -(1 << 16) if column % 2 else pairs << 16).view(FLOAT32)
        stored = f.read(cursor := columns[column].along(1, k), self.span)
        if cursor.dtype == FLOAT16 and f.target.widens_faster_from_registers:
            # An empty instruction that wants its operand in a register keeps LLVM from merging the load.
            identity = ir.FunctionType(stored.value.type, [stored.value.type])
            stored = stored.wrap(f.b.asm(identity, "", "=x,0", [stored.value], side_effect=False))
        return stored if self.dot.depth > 1 else from_storage(stored, cursor.dtype)

    def _indices(self, row: Int) -> list[Int]:
        """Rows count through all the leading axes, so a tile may span several images or sequences."""
        inner: list[Int] = []
        for size in reversed(self.row_sizes[1:]):
            inner.insert(0, row % size)
            row //= size
        return [row, *inner] if self.row_sizes else []

    def _take_rows(self, count: int) -> list[_Row]:
        """The cursors of the next rows. Their indices advance like an odometer, as dividing would be slow."""
        f, rows = self.f, list[_Row]()
        indices = [f.load_int(self.next_row, axis) for axis in range(len(self.row_sizes))]
        for _ in range(count):
            rows.append([self.left, *self.others])
            carry = f.integer(1)
            for axis, index in reversed(list(enumerate(indices))):
                rows[-1] = [cursor.along(axis, index) for cursor in rows[-1]]
                indices[axis] = index + carry
                if axis:
                    wraps = indices[axis].equals(self.row_sizes[axis])
                    indices[axis], carry = f.select(wraps, 0, indices[axis]), f.integer(wraps)
        self._start_at(indices)
        return rows

    def _take_live_rows(self, count: int) -> list[_Row]:
        if self.kernel.row_mask is None:
            return self._take_rows(count)
        rows = []
        for _ in range(count):
            with self.f.forever() as break_if:
                rows += self._take_rows(1)
                break_if(self._is_live(rows[-1]))
        return rows

    def _at_vector(self, strip: Int, strip_vectors: int, vector: int) -> Cursor:
        """The top of one vector's columns, in the packed right operand."""
        per_panel = self.panel_vectors
        if strip_vectors % per_panel == 0:
            first = self.right.along(0, strip * (strip_vectors // per_panel))
            return first.along(0, vector // per_panel).moved(vector % per_panel * self.span)
        number = strip * strip_vectors + vector
        return self.right.along(0, number // per_panel).moved(number % per_panel * self.span)
