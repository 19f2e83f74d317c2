"""Settles each kernel's loops once its views are final: their order, vector width, tiles and sharing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from lstmc.backend.plan import tiles
from lstmc.backend.plan.costs import costs_of
from lstmc.backend.plan.kernels import Indexed, Kernel, LoopStep, Map, Product, Rank, Reduce, Step, Tiling, Transpose
from lstmc.backend.plan.views import View, is_at_most, merge_axes
from lstmc.backend.target import Target
from lstmc.ir import ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import BOOL, INT8, computation_dtype, is_float

# A formula this costly is a long chain of dependent steps, so several vectors go through it side by side.
# With 512-bit vectors, one at a time is up to 5% faster, unless the chain is too long for the CPU to see past it.
_LONG_FORMULA, _VERY_LONG_FORMULA = 12, 40

# Few operands leave registers for more vectors. Many mean several chains already, as in an FFT's butterfly.
_FEW_VIEWS, _MANY_VIEWS = 3, 12

# By stride, the loads and shuffles of one vector. At any other, each element is a load of its own.
_VECTOR_COSTS: dict[Dim, int] = {0: 1, 1: 1, -1: 2, 2: 3, 4: 7}

# Where each lane of a sum takes no more terms than this, it is a blocked sum and needs no wider type.
_SHORT_CHAIN = 512

_LEAST_BLOCK_ROWS = 4 * tiles.TALLEST

# Inlining saves about ten cycles a kernel, which a longer step does not feel, and it takes time to compile.
_MOST_INLINED_KERNELS, _MOST_INLINED_WORK, _FEWEST_INLINED_STEPS = 12, 40_000, 16


def schedule(steps: Sequence[Step], target: Target, threads: int) -> tuple[Step, ...]:
    def scheduled(step: Step) -> Step:
        if isinstance(step, Kernel):
            return _kernel(step, target, threads)
        return replace(step, body=schedule(step.body, target, threads if step.may_share_kernels else 1))

    return tuple(map(scheduled, steps))


def is_one_function(loop: LoopStep) -> bool:
    """Whether a loop's kernels are better inlined into it, so that each takes its operands from the last in registers.

    That pays for small products of one row, whose steps take as long as their chain of dependent instructions.
    """
    kernels = [step for step in loop.body if isinstance(step, Kernel) and not step.shared]
    is_small = len(kernels) == len(loop.body) <= _MOST_INLINED_KERNELS
    if not is_small or loop.threads != 1 or is_at_most(loop.count, _FEWEST_INLINED_STEPS - 1):
        return False
    rows = {kernel.rows for kernel in kernels if isinstance(kernel, Product)}
    return rows == {1} and is_at_most(dims.total(kernel.work for kernel in kernels), _MOST_INLINED_WORK)


def _kernel(kernel: Kernel, target: Target, threads: int) -> Kernel:
    shared = threads > 1 and not is_at_most(kernel.work, costs_of(target).least_shared_work - 1)
    if isinstance(kernel, Product):
        return _product(replace(kernel, shared=shared), target, threads)
    if isinstance(kernel, Rank):
        return kernel
    if isinstance(kernel, Reduce):
        return _reduce(kernel, target, shared=shared)
    if isinstance(kernel, Map):
        kernel = replace(kernel, shared=shared)
        return _transpose(kernel) or _map(kernel, target)
    kernel = kernel.with_views(_with_an_axis(merge_axes(kernel.views)))
    # The lanes of a vector share one index, and must not collide where they are written.
    if isinstance(kernel, Indexed) and kernel.reads[0].strides[-1] == 0 and kernel.writes[0].strides[-1] != 0:
        return replace(kernel, lanes=target.lanes(kernel.reads[1].dtype))
    return kernel


def _transpose(kernel: Map) -> Transpose | None:
    if kernel.formula.instructions or len(kernel.views) != 2:
        return None
    views = merge_axes(kernel.views)
    paired = all(view.shape[-1:] == (2,) and view.strides[-1] == 1 for view in views)
    step, shape = 1 + paired, views[0].shape[: -1 if paired else None]
    if any(step not in view.strides for view in views):
        return None
    dense = [view.strides.index(step) for view in views]
    if dense[0] == dense[1] or any(is_at_most(shape[axis], 3) for axis in dense):
        return None
    order = [axis for axis in range(len(shape)) if axis not in dense] + dense + [len(shape)] * paired
    source, destination = (view.transpose(order) for view in views)
    shared = kernel.shared and not is_at_most(shape[dense[0]], 2 * Transpose.BAND)
    return Transpose(
        reads=(source,), writes=(destination,), origin=kernel.origin, node=kernel.node, shared=shared, paired=paired
    )


def _map(kernel: Map, target: Target) -> Map:
    views = _with_an_axis(merge_axes(kernel.views))
    axes = range(len(views[0].shape))
    lanes = min(map(target.lanes, kernel.formula.dtypes))
    inner = min(reversed(axes), key=lambda axis: _cost_of_vectors(views, axis, lanes))
    views = [view.transpose([*(axis for axis in axes if axis != inner), inner]) for view in views]
    if isinstance(length := views[0].shape[-1], int):
        lanes *= _side_by_side(kernel, length // lanes, target)
    kernel = kernel.with_views(views)
    places = {view: index for index, view in enumerate(kernel.writes) if view.strides[-1] == 2}
    following = {view: replace(view, offset=view.offset + 1) for view in places}
    pairs = tuple((index, places[following[view]]) for view, index in places.items() if following[view] in places)
    in_place = any(read.buffer is write.buffer for read in kernel.reads for write in kernel.writes)
    kernel = replace(kernel, lanes=lanes, in_place=in_place, interleaved=pairs)
    savings = {n: kernel.formula.cost - kernel.formula.where_false(n).cost for n in _row_masks(kernel.reads)}
    return replace(kernel, row_mask=next((n for n, saved in savings.items() if saved >= _LONG_FORMULA), None))


def _row_masks(views: Sequence[View]) -> list[int]:
    return [n for n, view in enumerate(views) if view.dtype == BOOL and view.strides[-1] == 0]


def _side_by_side(kernel: Map, vectors: int, target: Target) -> int:
    """How many of a row's vectors go through the formula together."""
    is_one_chain = len(kernel.views) <= _FEW_VIEWS and vectors >= 8
    if target.vector_bytes >= 64:
        return 4 if is_one_chain and kernel.formula.cost >= _VERY_LONG_FORMULA else 1
    if INT8 in kernel.formula.dtypes:
        return 2  # two narrow to bytes with as many shuffles as one
    if kernel.formula.cost < _LONG_FORMULA or len(kernel.views) > _MANY_VIEWS:
        return 1
    return 4 if is_one_chain else 2


def _reduce(kernel: Reduce, target: Target, *, shared: bool) -> Reduce:
    inner_merged = merge_axes(kernel.views, kernel.kept)
    reduced = len(inner_merged[0].shape) - kernel.kept
    views = merge_axes(inner_merged, 0, kernel.kept)
    if reduced == 0:
        views, reduced = [replace(view, shape=(*view.shape, 1), strides=(*view.strides, 0)) for view in views], 1
    kept, lanes = len(views[0].shape) - reduced, target.lanes(kernel.writes[0].dtype)
    last = len(views[0].shape) - 1
    axis = min([last, *([kept - 1] if kept else [])], key=lambda axis: _cost_of_vectors(views, axis, lanes))
    if is_float(kernel.accumulator) and kernel.op in (ops.REDUCE_SUM, ops.REDUCE_PROD):
        # The order of the terms shapes the result, so the kept axes have no say in it: a row gives the same bits
        # however many rows there are. Either the lanes share the terms, or they are taken strictly in order.
        strides = [view.strides[last] for view in views[:-1] if view.strides[last] != 0]
        if (2 * strides.count(1) > len(strides) or not strides) and not is_at_most(views[0].shape[last], lanes - 1):
            axis = last
        elif kept:
            axis = kept - 1
        else:
            return replace(kernel.with_views(views), kept=kept, vector_axis=axis, lanes=1)
    # Several vectors at once hide the latency of each fold.
    size = views[0].shape[axis]
    is_long = size >= 4 * lanes if isinstance(size, int) else axis < kept
    lanes *= 1 if not is_long else 4 if kernel.formula.cost < _LONG_FORMULA else 2
    kernel = replace(kernel.with_views(views), kept=kept, vector_axis=axis, lanes=lanes, shared=shared and kept > 0)
    if axis == last == kept and is_float(kernel.accumulator) and is_at_most(size, _SHORT_CHAIN * lanes):
        kernel = replace(kernel, accumulator=computation_dtype(kernel.writes[0].dtype))
    return _tiled(kernel, target) if axis < kept and kernel.formula.cost <= 1 else kernel


def _tiled(kernel: Reduce, target: Target) -> Reduce:
    """Results that read the same vectors, as a convolution's output channels do, are found together."""
    vectors = [view for view in kernel.reads if view.strides[kernel.vector_axis] != 0]
    for axis, size in enumerate(kernel.shape[: kernel.kept]):
        if vectors and isinstance(size, int) and all(view.strides[axis] == 0 for view in vectors):
            lanes = min(kernel.lanes, target.lanes(kernel.accumulator) * target.vector_registers // 8)
            return replace(kernel, lanes=lanes, tile=(axis, math.ceil(size / math.ceil(size / tiles.TALLEST))))
    return kernel


def _needed(
    tilings: Sequence[Tiling], core: tiles.Core, rows: Dim, block_rows: Dim, share_rows: bool
) -> tuple[Tiling, ...]:
    """Each tile takes long to compile, so those go that no multiple of the rows' constant factor would use."""
    *exact, general = tilings
    if not exact:
        return (general,)
    factor = math.gcd(*(factor for _, factor in dims.terms(rows)))
    half_block = (block_rows if isinstance(block_rows, int) else _LEAST_BLOCK_ROWS) // 2
    fewest = min(factor, tiles.TALLEST if share_rows else half_block)
    exact = [tiling for tiling in exact if tiling.most_rows and tiling.most_rows % factor == 0]
    # Where the general tile is as quick, an exact tiling saves only two divisions, which a batch's step alone feels.
    while exact and not dims.symbol_name(rows) and tiles.is_as_quick(core, general, exact[-1]):
        exact.pop()
    return *exact, tiles.for_at_least(general, fewest)


def _product(kernel: Product, target: Target, threads: int) -> Product:
    (left, panels, *others), costs = kernel.views, costs_of(target)
    left, *others = merge_axes([left, *others], 0, len(left.shape) - 1)
    rows, columns, is_pruned = kernel.rows, kernel.shape[-1], kernel.blocks is not None

    row_bytes = dims.maximum(kernel.depth * left.dtype.itemsize, 1)
    block_rows = dims.maximum(costs.row_block // row_bytes, _LEAST_BLOCK_ROWS)
    is_one_block = is_at_most(rows, block_rows if isinstance(block_rows, int) else _LEAST_BLOCK_ROWS)
    # A core that takes rows reads all the weights, which is free only if they stay in its cache.
    share_rows = (
        kernel.shared
        and is_at_most(kernel.weight_bytes, costs.private_weights)
        and not is_at_most(rows, 2 * tiles.TALLEST - 1)
    )
    masks = (1 + n for n in _row_masks(others[: len(kernel.epilogue.arguments) - 1]))
    row_mask = next((n for n in masks if not kernel.epilogue.where_false(n).reads(0)), None)
    is_fixed = isinstance(rows, int) and (row_mask is None or rows == 1)
    known_rows = rows if isinstance(rows, int) and is_fixed and is_one_block and not share_rows else None
    # A loop that sweeps the same weights again finds them in L2, if each thread's share fits there.
    cache = costs.swept_weights * (threads if kernel.shared else 1) if kernel.sweep != 0 else costs.resident_weights
    vectors = -(-columns // kernel.lanes) if isinstance(columns, int) else None
    tilings = tiles.tilings(
        core := tiles.core(target, kernel.dot),
        known_rows,
        vectors,
        kernel.panel_vectors,
        shared=kernel.shared and not share_rows,
        one_stream=tiles.is_one_stream(target, kernel.weight_count, panels.dtype),
        within_panels=is_pruned,
        in_pairs=kernel.interleaved,
    )
    is_beyond_l2 = not is_at_most(kernel.weight_bytes, costs.far_weights)
    return replace(
        kernel.with_views([left, panels, *others]),
        tilings=tilings if row_mask is not None else _needed(tilings, core, rows, block_rows, share_rows),
        block_rows=block_rows,
        prefetch=not target.reads_one_stream_fastest and not is_at_most(kernel.weight_bytes, cache),
        prefetch_strips=target.reads_one_stream_fastest and is_beyond_l2 and not is_pruned,
        row_mask=row_mask,
        share_rows=share_rows,
    )


def _cost_of_vectors(views: list[View], axis: int, lanes: int) -> float:
    """Loads and stores per element, if vectors run along `axis`."""
    size = views[0].shape[axis]
    filled = min(size, lanes) if isinstance(size, int) and size else lanes
    return sum(min(_VECTOR_COSTS.get(view.strides[axis], filled), filled) for view in views) / filled + 1 / filled


def _with_an_axis(views: list[View]) -> list[View]:
    return [view if view.shape else view.broadcast((1,)) for view in views]
