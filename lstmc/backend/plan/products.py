"""Plans a matrix product: its operands' layouts, and the packing of the right one into panels."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from lstmc.backend.plan import tiles
from lstmc.backend.plan.block import Block
from lstmc.backend.plan.costs import costs_of
from lstmc.backend.plan.dots import Dot, fastest_dot, plain_dot
from lstmc.backend.plan.formula import Formula, Instruction
from lstmc.backend.plan.kernels import Blocks, Map, Product, copy, reduction
from lstmc.backend.plan.packing import find_pruning, in_panels, in_pruned_panels
from lstmc.backend.plan.views import Buffer, Space, View, is_at_most
from lstmc.backend.target import Target
from lstmc.ir import ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import BFLOAT16, BOOL, FLOAT64, INT8, INT32, Array, DType, is_float, sum_dtype

# Each slab loads and stores the whole result, which costs about 1% at this depth and pays from about eight slabs.
_SLAB_DEPTH = 256
_DEEPEST_WHOLE = 8 * _SLAB_DEPTH

# Packing a transposed matrix costs about as much as reading it for this many rows. Each lane then sums a share of K,
# which must fill a vector, and must not be so long that it needs blocks.
_MOST_UNPACKED_ROWS, _SHALLOWEST_UNPACKED, _DEEPEST_UNPACKED = 6, 16, 2**15

_PORTABLE_BLOCK_BYTES = 32


@dataclass(frozen=True)
class _Packed:
    """A packed right operand, with the kernel parameters that follow from its layout."""

    panels: View
    dot: Dot
    lanes: int
    blocks: Blocks | None = None
    interleaved: bool = False


@dataclass
class ProductPlanner:
    """Lowers the matrix products of one module to kernels, and packs each constant operand only once."""

    target: Target
    _packed_constants: dict[Hashable, _Packed] = field(default_factory=dict)

    def add(self, block: Block, product: Product) -> None:
        """The product's right operand is still [K, N], or a batch of such matrices."""
        if 0 in product.shape:
            return
        left, right, *others = product.views
        if len(right.shape) > 2 and right.shape[0] == 1:  # a loop of one step would hide those within it from fusion
            self.add(block, product.with_views([view.index(0) for view in product.views]))
        elif len(right.shape) > 2:
            batch = Block(block, right.shape[0], {right.buffer})
            self.add(batch, product.with_views([view.index(batch.index) for view in product.views]))
            block.add(batch.as_loop())
        elif _is_better_unpacked(block, left, right):
            _add_as_dot_products(block, product)
        elif cut := self._whole_vectors(block, right, product.rows):
            for columns in ((0, cut), (cut, right.shape[1] - cut)):
                parts = (view.slice(len(view.shape) - 1, *columns) for view in (right, *others))
                self._add_kernel(block, product.with_views([left, *parts]))
        elif _is_too_deep(block, right, product.rows):
            self._add_in_slabs(block, product)
        else:
            self._add_kernel(block, product)

    def _whole_vectors(self, block: Block, right: View, rows: Dim) -> int:
        """The columns of a wide operand that can be read as they lie, once those that fill no vector are cut off."""
        columns, lanes = right.shape[1], self.target.lanes(right.dtype)
        is_plain = right.buffer.data is None and right.strides[1] == 1 and is_float(right.dtype)
        if not (is_plain and isinstance(columns, int) and _is_read_once(block, right, rows)):
            return 0
        return columns - columns % lanes if columns % lanes and columns > 4 * lanes else 0

    def _add_in_slabs(self, block: Block, product: Product) -> None:
        """Adds up products over parts of K, so that the packed operands stay in cache however long K is.

        A weight's gradient is such a product, with every step of every sequence along K.
        """
        (left, right), total = product.reads[:2], _accumulator(block, product)

        def slab(start: Dim, depth: Dim, epilogue: Formula, *extras: View) -> Product:
            operands = left.slice(len(left.shape) - 1, start, depth), right.slice(0, start, depth)
            return replace(product, reads=(*operands, *extras), writes=(total,), epilogue=epilogue)

        slabs = Block(block, product.depth // _SLAB_DEPTH)
        # The clamp changes nothing, but shows the workspace's layout that the rest does not grow with K.
        rest = dims.maximum(dims.minimum(product.depth % _SLAB_DEPTH, _SLAB_DEPTH), 0)
        self._add_kernel(block, slab(0, rest, Formula.conversion(total.dtype, total.dtype)))
        start = rest + slabs.index * _SLAB_DEPTH
        self._add_kernel(slabs, slab(start, _SLAB_DEPTH, Formula.addition(total.dtype), total))
        block.add(slabs.as_loop())
        _add_epilogue(block, total, product)

    def _add_kernel(self, block: Block, product: Product) -> None:
        (left, right, *extras), rows, origin = product.reads, product.rows, product.origin
        packed = self._pack_constant(block, right, rows)
        dot = packed.dot if packed else self._run_time_dot(block, right, rows)
        left = self._left_operand(block, left, right.shape[1], dot, origin)
        if not packed:
            panels = self._panels(block, right, self._panel_width(right, rows, dot), rows, dot, origin)
            packed = _Packed(panels, dot, self.target.lanes(right.dtype))
        if packed.blocks and is_float(left.dtype):
            extras.append(_count_not_finite(block, left, right.shape[1], origin))
        kernel = replace(product, reads=(left, packed.panels, *extras), dot=dot, lanes=packed.lanes)
        kernel = replace(kernel, blocks=packed.blocks, interleaved=packed.interleaved)
        is_repeated = block.outermost_for(right) is not block
        fits_l1 = is_at_most(kernel.weight_bytes, costs_of(self.target).resident_weights)
        block.add(replace(kernel, sweep=block.index) if is_repeated and not fits_l1 else kernel)

    def _run_time_dot(self, block: Block, right: View, rows: Dim) -> Dot:
        """Choose the instruction for a run-time operand. One that takes pairs along K pays only if it is packed."""
        dot = fastest_dot(self.target, right.dtype, right.shape[0])
        is_packable = dot.depth == 2 and right.dtype.itemsize == 2 and right.shape[0] % 2 == 0
        return dot if is_packable and not _is_read_once(block, right, rows) else plain_dot(self.target, right.dtype)

    def _panel_width(self, right: View, rows: Dim, dot: Dot) -> int:
        lanes, columns = self.target.lanes(right.dtype), right.shape[1]
        return lanes * tiles.panel_vectors(
            tiles.core(self.target, dot),
            -(-columns // lanes) if isinstance(columns, int) else None,
            rows if isinstance(rows, int) else None,
            one_stream=tiles.is_one_stream(self.target, right.size, right.dtype),
        )

    def _left_operand(self, block: Block, left: View, columns: Dim, dot: Dot, origin: str) -> View:
        """Widen or transpose the left operand beforehand where that pays, as it is read once for every panel."""
        dtype = sum_dtype(left.dtype) if dot.left is None else dot.left
        widest = tiles.panel_vectors(tiles.core(self.target, dot), None) * self.target.lanes(dtype)
        is_read_little = is_at_most(columns, widest) or is_at_most(dims.product(left.shape[:-1]), tiles.TALLEST)
        is_dense = left.shape[-1] == 1 or left.strides[-1] in (0, 1)
        if left.dtype == dtype and (is_dense or (is_read_little and dot.depth == 1)):
            return left
        outer = block.outermost_for(left)
        if (left, dtype) not in outer.packed:
            outer.packed[left, dtype] = _converted(outer, left, dtype, dot, origin)
        return outer.packed[left, dtype]

    def _panels(self, block: Block, matrix: View, width: int, rows: Dim, dot: Dot, origin: str) -> View:
        """Return `matrix`, which is [K, N], packed as [panels, K / dot.depth, width * dot.depth]."""
        outer, is_read_once = block.outermost_for(matrix), _is_read_once(block, matrix, rows)
        columns = matrix.shape[1]
        # The last tile reads whole vectors, or a whole panel where its width is known only at run time.
        grain = self.target.lanes(matrix.dtype) if isinstance(columns, int) else width
        is_one_panel = columns == width and matrix.strides == (width, 1) and dot.depth == 1
        if is_one_panel or (is_read_once and matrix.strides[1] == 1 and columns % grain == 0):
            return _as_panels(matrix, dims.ceil_divide(columns, width), width)
        if (key := (matrix, width, dot.depth)) not in outer.packed:
            outer.packed[key] = _pack_at_run_time(outer, *key, origin)
        return outer.packed[key]

    def _pack_constant(self, block: Block, matrix: View, rows: Dim) -> _Packed | None:
        """Pack a constant at compile time. If enclosing loops step through a stack of matrices, pack all of it."""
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

        dot = fastest_dot(self.target, data.dtype, sizes[-2])
        like = self.target.packs_like or self.target
        width = ProductPlanner(like)._panel_width(matrix, rows, fastest_dot(like, data.dtype, sizes[-2]))
        key = (matrix.buffer, start, shape, strides, width)
        if key not in self._packed_constants:
            stack = np.lib.stride_tricks.as_strided(data[start:], sizes, [jump * data.itemsize for jump in jumps])
            self._packed_constants[key] = self._pack(stack, width, dot)
        packed = self._packed_constants[key]
        for loop in loops:
            packed = replace(packed, panels=packed.panels.index(loop.index))
        return packed

    def _pack(self, stack: Array, width: int, dot: Dot) -> _Packed:
        lanes = self.target.lanes(stack.dtype)
        is_portable = self.target.packs_like is not None  # so that nothing in the layout may follow from `lanes`
        block_lanes = _PORTABLE_BLOCK_BYTES * lanes // self.target.vector_bytes if is_portable else lanes
        if stack.ndim == 2 and (pruning := find_pruning(stack, dot, block_lanes)):
            return _Packed(stored(in_pruned_panels(stack, pruning, dot)), dot, pruning.lanes, pruning.blocks)
        panels = in_panels(stack, width, dot)
        if interleaved := stack.dtype == BFLOAT16 and dot.depth == 1 and width % (2 * lanes) == 0 and not is_portable:
            panels = panels.reshape(-1, 2, lanes).swapaxes(1, 2).reshape(panels.shape)
        return _Packed(stored(panels), dot, lanes, interleaved=interleaved)


def stored(array: Array) -> View:
    return Buffer(Space.WEIGHTS, array.dtype, array.size, data=array.reshape(-1)).whole(array.shape)


def _converted(block: Block, rows: View, dtype: DType, dot: Dot, origin: str) -> View:
    """Return a dense copy of `rows` in `dtype`. A map that has just computed them is made to store the copy too."""
    if rows.dtype == dtype or rows.dtype != INT8:
        return block.dense_copy(rows, origin, dtype)
    result = block.temporary(rows.shape, dtype)
    if block.steps and type(last := block.steps[-1]) is Map and rows in last.writes:
        formula = last.formula.with_converted(last.writes.index(rows), dtype, raised=dot.is_raised)
        block.steps[-1] = replace(last, writes=(*last.writes, result), formula=formula)
    else:
        formula = Formula.conversion(INT8, INT8).with_converted(0, dtype, raised=dot.is_raised)
        formula = replace(formula, results=formula.results[1:])
        block.add(Map(reads=(rows,), writes=(result,), formula=formula, origin=origin))
    return result


def _is_better_unpacked(block: Block, left: View, right: View) -> bool:
    """Whether the right operand lies along K, as a transposed one does, and meets too few rows to pay for packing.

    One column never pays, as it would fill one lane of each vector.
    """
    is_constant = right.buffer.data is not None
    if not is_float(right.dtype) or right.strides[0] != 1 or not (is_constant or left.strides[-1] in (0, 1)):
        return False
    if right.shape[1] == 1 and left.buffer.data is None:
        return not is_at_most(right.shape[0], _SHALLOWEST_UNPACKED - 1)
    if is_constant:
        return False
    steps = [loop.count for loop in block.lineage[len(block.outermost_for(right).lineage) :]]
    is_deep = isinstance(right.shape[0], int) and _SHALLOWEST_UNPACKED <= right.shape[0] <= _DEEPEST_UNPACKED
    return is_deep and is_at_most(dims.product([*steps, *left.shape[:-1]]), _MOST_UNPACKED_ROWS)


def _add_as_dot_products(block: Block, product: Product) -> None:
    """Lower the product to a reduction along K. The columns are its outermost loop, so each is read only once."""
    (left, right), depth, origin = product.reads[:2], product.depth, product.origin
    left = left if left.strides[-1] in (0, 1) else block.dense_copy(left, origin)  # its layout orders the terms
    total = _accumulator(block, product)
    (*rows, columns), dtype = total.shape, total.dtype
    order, shape = (len(rows), *range(len(rows))), (columns, *rows, depth)
    by_column = replace(right, shape=shape, strides=(right.strides[1], *[0] * len(rows), 1))
    widened = (Instruction(ops.CAST, (operand,), dtype) for operand in (0, 1))
    formula = Formula((left.dtype, right.dtype), (*widened, Instruction(ops.MUL, (2, 3), dtype)), (4,))
    reads, accumulator = (left.broadcast(shape), by_column), dtype if is_at_most(depth, _DEEPEST_UNPACKED) else FLOAT64
    block.add(reduction(ops.REDUCE_SUM, formula, reads, total.transpose(order), (depth,), accumulator, origin))
    _add_epilogue(block, total, product)


def _accumulator(block: Block, product: Product) -> View:
    dtype = sum_dtype(product.reads[0].dtype)
    is_result = product.epilogue == Formula.conversion(dtype, dtype)
    return product.writes[0] if is_result else block.temporary(product.shape, dtype)


def _add_epilogue(block: Block, total: View, product: Product) -> None:
    if total is not product.writes[0]:
        formula, origin = product.epilogue, product.origin
        sums = total if formula.arguments[0] == total.dtype else block.dense_copy(total, origin, formula.arguments[0])
        block.add(Map(reads=(sums, *product.reads[2:]), writes=product.writes, formula=formula, origin=origin))


def _count_not_finite(block: Block, rows: View, columns: Dim, origin: str) -> View:
    """How many NaNs and infinities each row holds, repeated for every column of the product."""
    counts = block.temporary((*rows.shape[:-1], 1), INT32)
    steps = [(ops.SUB, (0, 0), rows.dtype), (ops.EQ, (1, 1), BOOL), (ops.NOT, (2,), BOOL), (ops.CAST, (3,), INT32)]
    formula = Formula((rows.dtype,), tuple(Instruction(*step) for step in steps), (len(steps),))
    result = counts.broadcast(rows.shape).index(0, len(rows.shape) - 1)
    block.add(reduction(ops.REDUCE_SUM, formula, (rows,), result, rows.shape[-1:], INT32, origin))
    return counts.broadcast((*rows.shape[:-1], columns))


def _is_too_deep(block: Block, right: View, rows: Dim) -> bool:
    """A right operand that is packed once for many products, or read by one tile only, gains nothing from slabs."""
    is_packed_here = right.buffer.data is None and block.outermost_for(right) is block
    return is_packed_here and not is_at_most(rows, tiles.TALLEST) and not is_at_most(right.shape[0], _DEEPEST_WHOLE)


def _is_read_once(block: Block, right: View, rows: Dim) -> bool:
    return block.outermost_for(right) is block and is_at_most(rows, tiles.TALLEST)


def _as_panels(matrix: View, count: Dim, width: int) -> View:
    return matrix.window(1, count, width, width, 1).transpose((1, 0, 2))


def _pack_at_run_time(block: Block, matrix: View, width: int, group: int, origin: str) -> View:
    """Copy `matrix` into panels, interleaving `group` values along K. The last panel's padding is not initialised."""
    steps, columns = matrix.shape[0] // group, matrix.shape[1]
    whole, rest, count = columns // width, columns % width, dims.ceil_divide(columns, width)
    packed = block.temporary((count, steps, width, group), matrix.dtype)
    ends = [(_as_panels(matrix, whole, width), packed.slice(0, 0, whole))]
    ends.append((matrix.slice(1, whole * width, rest), packed.index(whole).slice(1, 0, rest)))
    for source, destination in ends:
        rank = len(source.shape)
        grouped = source.window(rank - 2, steps, group, group, 1).transpose((*range(rank - 1), rank, rank - 1))
        if group == 1 or matrix.strides[0] == 1:
            block.add(copy(grouped, destination, origin))
            continue
        # As one map of two rows, which it stores interleaved.
        reads, writes = (tuple(view.index(k, rank) for k in range(group)) for view in (grouped, destination))
        formula = Formula((matrix.dtype,) * group, (), tuple(range(group)))
        block.add(Map(reads=reads, writes=writes, formula=formula, origin=origin))
    return packed.buffer.whole((count, steps, width * group))
