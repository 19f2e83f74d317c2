"""Plans a matrix product: its operands' layouts, and the packing of the right one into panels."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from lstmc.backend.plan import tiles
from lstmc.backend.plan.block import Block
from lstmc.backend.plan.formula import Formula
from lstmc.backend.plan.kernels import Map, Product, copy
from lstmc.backend.plan.views import Buffer, Space, View, is_at_most
from lstmc.backend.target import Target
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import BFLOAT16, computation_dtype

# Each slab loads and stores the whole result, which costs about 1% at this depth and pays from about eight slabs.
_SLAB_DEPTH = 256
_DEEPEST_WHOLE = 8 * _SLAB_DEPTH


@dataclass(frozen=True)
class Ending:
    """What becomes of the sums: `writes = formula(sums, *extras)`."""

    formula: Formula
    extras: tuple[View, ...]
    writes: tuple[View, ...]

    def index(self, position: Dim) -> Ending:
        extras, writes = (tuple(view.index(position) for view in views) for views in (self.extras, self.writes))
        return Ending(self.formula, extras, writes)


@dataclass
class ProductPlanner:
    target: Target
    _packed_constants: dict[Hashable, View] = field(default_factory=dict)

    def add(self, block: Block, left: View, right: View, ending: Ending, origin: str) -> None:
        if 0 in ending.writes[0].shape:
            return
        if len(right.shape) > 2:
            batch = Block(block, right.shape[0], {right.buffer})
            self.add(batch, left.index(batch.index), right.index(batch.index), ending.index(batch.index), origin)
            block.add(batch.as_loop())
        elif _is_too_deep(block, left, right):
            self._add_in_slabs(block, left, right, ending, origin)
        else:
            self._add_kernel(block, left, right, ending, origin)

    def _add_in_slabs(self, block: Block, left: View, right: View, ending: Ending, origin: str) -> None:
        """Adds up products over parts of K, so that the packed operands stay in cache however long K is.

        A weight's gradient is such a product, with every step of every sequence along K.
        """
        dtype, rounded = computation_dtype(left.dtype), ending.formula.arguments[0]
        store = Formula.conversion(dtype, dtype)
        is_result = ending.formula == store
        total = ending.writes[0] if is_result else block.temporary(ending.writes[0].shape, dtype)

        def operands(start: Dim, depth: Dim) -> tuple[View, View]:
            return left.slice(len(left.shape) - 1, start, depth), right.slice(0, start, depth)

        slabs = Block(block, right.shape[0] // _SLAB_DEPTH)
        # The clamp changes nothing, but shows the workspace's layout that the rest does not grow with K.
        rest = dims.maximum(dims.minimum(right.shape[0] % _SLAB_DEPTH, _SLAB_DEPTH), 0)
        self._add_kernel(block, *operands(0, rest), Ending(store, (), (total,)), origin)
        slab = operands(rest + slabs.index * _SLAB_DEPTH, _SLAB_DEPTH)
        self._add_kernel(slabs, *slab, Ending(Formula.addition(dtype), (total,), (total,)), origin)
        block.add(slabs.as_loop())
        if not is_result:
            sums = total if rounded == dtype else block.dense_copy(total, origin, rounded)
            block.add(Map(reads=(sums, *ending.extras), writes=ending.writes, formula=ending.formula, origin=origin))

    def _add_kernel(self, block: Block, left: View, right: View, ending: Ending, origin: str) -> None:
        left = self._rows(block, left, right.shape[1], origin)
        lanes, rows, columns = self.target.lanes(left.dtype), dims.product(left.shape[:-1]), right.shape[1]
        vectors = -(-columns // lanes) if isinstance(columns, int) else None
        known_rows = rows if isinstance(rows, int) else None
        one_stream = tiles.is_one_stream(self.target, right.size, right.dtype)
        width = tiles.panel_vectors(self.target, vectors, known_rows, one_stream=one_stream) * lanes
        interleaved = right.dtype == BFLOAT16 and width % (2 * lanes) == 0
        constant = self._pack_constant(block, right, width, interleaved)
        kernel = Product(
            reads=(left, constant or self._panels(block, right, width, rows, origin), *ending.extras),
            writes=ending.writes,
            epilogue=ending.formula,
            lanes=lanes,
            interleaved=interleaved and constant is not None,
            origin=origin,
        )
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
        outer = block.outermost_for(matrix)
        is_read_once = outer is block and isinstance(rows, int) and rows <= tiles.TALLEST
        columns = matrix.shape[1]
        # The last tile reads whole vectors, or a whole panel where its width is known only at run time.
        grain = self.target.lanes(matrix.dtype) if isinstance(columns, int) else width
        is_one_panel = columns == width and matrix.strides == (width, 1)
        if is_one_panel or (is_read_once and matrix.strides[1] == 1 and columns % grain == 0):
            return _in_panels(matrix, dims.ceil_divide(columns, width), width)
        if (matrix, width) not in outer.packed:
            outer.packed[matrix, width] = _pack_at_run_time(outer, matrix, width, origin)
        return outer.packed[matrix, width]

    def _pack_constant(self, block: Block, matrix: View, width: int, interleaved: bool) -> View | None:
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
            if interleaved:
                packed = packed.reshape(-1, 2, self.target.lanes(data.dtype)).swapaxes(1, 2).reshape(packed.shape)
            buffer = Buffer(Space.WEIGHTS, data.dtype, packed.size, data=packed.reshape(-1))
            self._packed_constants[key] = buffer.whole(packed.shape)
        view = self._packed_constants[key]
        for loop in loops:
            view = view.index(loop.index)
        return view


def _is_too_deep(block: Block, left: View, right: View) -> bool:
    """A right operand that is packed once for many products, or read by one tile only, gains nothing from slabs."""
    is_packed_here = right.buffer.data is None and block.outermost_for(right) is block
    is_one_tile = is_at_most(dims.product(left.shape[:-1]), tiles.TALLEST)
    return is_packed_here and not is_one_tile and not is_at_most(right.shape[0], _DEEPEST_WHOLE)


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
