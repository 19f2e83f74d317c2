"""Plans a matrix product: its operands' layouts, and the packing of the right one into panels."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from lstmc.backend.plan import tiles
from lstmc.backend.plan.block import Block
from lstmc.backend.plan.formula import Formula
from lstmc.backend.plan.kernels import Product, copy
from lstmc.backend.plan.views import Buffer, Space, View, is_at_most
from lstmc.backend.target import Target
from lstmc.ir import dims
from lstmc.ir.dims import Dim
from lstmc.ir.types import computation_dtype


@dataclass
class ProductPlanner:
    target: Target
    _packed_constants: dict[Hashable, View] = field(default_factory=dict)

    def add(
        self,
        block: Block,
        left: View,
        right: View,
        epilogue: Formula,
        extras: tuple[View, ...],
        writes: tuple[View, ...],
        origin: str,
    ) -> None:
        if 0 in writes[0].shape:
            return
        if len(right.shape) > 2:
            batch = Block(block, right.shape[0], {right.buffer})
            left, right, *rest = (view.index(batch.index) for view in (left, right, *extras, *writes))
            self.add(batch, left, right, epilogue, tuple(rest[: len(extras)]), tuple(rest[len(extras) :]), origin)
            block.add(batch.as_loop())
            return

        left = self._rows(block, left, right.shape[1], origin)
        lanes, rows, columns = self.target.lanes(left.dtype), dims.product(left.shape[:-1]), right.shape[1]
        vectors = -(-columns // lanes) if isinstance(columns, int) else None
        width = tiles.panel_vectors(self.target, vectors, rows if isinstance(rows, int) else None) * lanes
        panels = self._panels(block, right, width, rows, origin)
        kernel = Product(reads=(left, panels, *extras), writes=writes, epilogue=epilogue, lanes=lanes, origin=origin)
        is_repeated = block.outermost_for(right) is not block
        fits_l1 = is_at_most(kernel.weight_bytes, self.target.l1_bytes)
        block.add(replace(kernel, sweep=block.index) if is_repeated and not fits_l1 else kernel)

    def _rows(self, block: Block, left: View, columns: Dim, origin: str) -> View:
        """The left operand is read once for every panel, so it can pay to widen or transpose it beforehand."""
        dtype = computation_dtype(left.dtype)
        is_one_panel = is_at_most(columns, tiles.panel_vectors(self.target, None) * self.target.lanes(dtype))
        is_one_tile = is_at_most(dims.product(left.shape[:-1]), tiles.TALLEST)
        is_dense = left.shape[-1] == 1 or left.strides[-1] in (0, 1)
        if left.dtype == dtype and (is_dense or is_one_panel or is_one_tile):
            return left
        outer = block.outermost_for(left)
        if left not in outer.packed:
            outer.packed[left] = outer.dense_copy(left, origin, dtype)
        return outer.packed[left]

    def _panels(self, block: Block, matrix: View, width: int, rows: Dim, origin: str) -> View:
        """`matrix`, which is [K, N], as [panels, K, width]."""
        if packed := self._pack_constant(block, matrix, width):
            return packed
        outer = block.outermost_for(matrix)
        is_read_once = outer is block and isinstance(rows, int) and rows <= tiles.TALLEST
        columns = matrix.shape[1]
        # The last tile reads whole vectors, or a whole panel where its width is known only at run time.
        grain = self.target.lanes(matrix.dtype) if isinstance(columns, int) else width
        if is_read_once and matrix.strides[1] == 1 and columns % grain == 0:
            return _in_panels(matrix, dims.ceil_divide(columns, width), width)
        if (matrix, width) not in outer.packed:
            outer.packed[matrix, width] = _pack_at_run_time(outer, matrix, width, origin)
        return outer.packed[matrix, width]

    def _pack_constant(self, block: Block, matrix: View, width: int) -> View | None:
        """Where enclosing loops step through a stack of matrices, the whole stack is packed."""
        if (data := matrix.buffer.data) is None:
            return None
        steps = dict(dims.terms(matrix.offset))
        loops = [loop for loop in block.lineage if (str(loop.index),) in steps]
        shape = (*(loop.count for loop in loops), *matrix.shape)
        strides = (*(steps.pop((str(loop.index),)) for loop in loops), *matrix.strides)
        start = steps.pop((), 0)
        sizes, jumps = ([n for n in dims_ if isinstance(n, int)] for dims_ in (shape, strides))
        is_static = not steps and len(sizes) == len(jumps) == len(shape)
        if not is_static or not 0 < np.prod(sizes) <= data.size:
            return None

        key = (matrix.buffer, start, shape, strides, width)
        if key not in self._packed_constants:
            stack = np.lib.stride_tricks.as_strided(data[start:], sizes, [jump * data.itemsize for jump in jumps])
            *leading, depth, columns = sizes
            packed = np.zeros((*leading, -(-columns // width), depth, width), data.dtype)
            for panel, first in enumerate(range(0, columns, width)):
                packed[..., panel, :, : columns - first] = stack[..., first : first + width]
            buffer = Buffer(Space.WEIGHTS, data.dtype, packed.size, data=packed.reshape(-1))
            self._packed_constants[key] = buffer.whole(packed.shape)
        view = self._packed_constants[key]
        for loop in loops:
            view = view.index(loop.index)
        return view


def _in_panels(matrix: View, count: Dim, width: int) -> View:
    return matrix.window(1, count, width, width, 1).transpose((1, 0, 2))


def _pack_at_run_time(block: Block, matrix: View, width: int, origin: str) -> View:
    """The last panel's spare columns keep whatever they held: their sums are computed, but never stored."""
    depth, columns = matrix.shape
    whole, rest = columns // width, columns % width
    packed = block.temporary((dims.ceil_divide(columns, width), depth, width), matrix.dtype)
    block.add(copy(_in_panels(matrix, whole, width), packed.slice(0, 0, whole), origin))
    block.add(copy(matrix.slice(1, whole * width, rest), packed.index(whole).slice(1, 0, rest), origin))
    return packed
