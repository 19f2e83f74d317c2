"""Divides a loop among threads by the rows of its batch, each thread with temporaries of its own."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from lstmc.backend.plan import tiles
from lstmc.backend.plan.chunks import stepwise_kernels
from lstmc.backend.plan.costs import costs_of
from lstmc.backend.plan.footprint import Footprint
from lstmc.backend.plan.kernels import (
    THREADS,
    Gather,
    Kernel,
    LoopStep,
    Map,
    Product,
    Reduce,
    copy,
    kernels_in,
    map_kernels,
    map_views,
)
from lstmc.backend.plan.memory import THREAD_GAP
from lstmc.backend.plan.views import Buffer, Space, View, is_at_most, local_symbol
from lstmc.backend.target import ALIGNMENT, Target
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim

_PART, _FIRST_ROW, _ROWS = (local_symbol(name) for name in ("part", "first_row", "rows"))

# Neighbouring rows of an output can share a cache line. A thread's work in one step must dwarf passing it around.
_LEAST_WORK_A_STEP = 20_000


def by_rows(loop: LoopStep, outside: Collection[Buffer], target: Target, threads: int) -> LoopStep:
    """`outside` holds the buffers that other steps use too."""
    kernels = stepwise_kernels(loop)
    batch = kernels[0].shape[0] if kernels[0].shape else 1
    if batch == 1 or (row_sizes := _row_sizes(loop, batch)) is None:
        return loop
    # Each thread reads all the weights. Unless they stay in its cache, it needs a full tile of rows to pay for that.
    weight_bytes = dims.total(kernel.weight_bytes for kernel in kernels if isinstance(kernel, Product))
    if is_cached := is_at_most(weight_bytes, costs_of(target).swept_weights // 2):
        parts = dims.minimum(dims.maximum(batch // _least_rows(kernels, batch), 1), threads)
    else:
        parts = 1 + (threads - 1) * dims.minimum(batch // (tiles.TALLEST * threads), 1)
    if parts == 1:
        return loop

    # With a fixed count of rows, a part's kernels need code for no other.
    even = dims.exact_quotient(batch, parts) if isinstance(parts, int) and isinstance(loop.work, int) else None
    count, rows = (parts, even) if even else (THREADS, _ROWS)
    part = map_kernels([loop], lambda kernel: _rows_of(kernel, batch, _FIRST_ROW, rows))

    states = {
        buffer: buffer.whole((batch, size)).slice(0, _FIRST_ROW, rows)
        for buffer, size in row_sizes.items()
        if buffer in outside and buffer.space is Space.WORKSPACE and buffer.size == batch * size
    }
    private = {
        buffer: Buffer(Space.WORKSPACE, buffer.dtype, threads * _spaced(buffer))
        for buffer in row_sizes
        if buffer in states or (buffer not in outside and buffer.space is Space.WORKSPACE)
    }

    def own(view: View) -> View:
        if view.buffer not in private:
            return view
        return replace(view, buffer=private[view.buffer], offset=view.offset + _PART * _spaced(view.buffer))

    body = (
        *(copy(state, own(state), kernels[0].origin) for state in states.values()),
        *map_views(part, own),
        *(copy(own(state), state, kernels[0].origin) for state in states.values()),
    )
    lets = (_FIRST_ROW, batch * _PART // count), (_ROWS, batch * (_PART + 1) // count - _FIRST_ROW)
    may_have_few_rows = not is_cached and not isinstance(parts, int)
    return LoopStep(_PART, count, body, lets=lets, threads=parts, work=loop.work, may_share_kernels=may_have_few_rows)


def _spaced(buffer: Buffer) -> Dim:
    """The elements from one thread's copy of a buffer to the next's."""
    return (buffer.size // ALIGNMENT + 1) * ALIGNMENT + THREAD_GAP // buffer.dtype.itemsize


def _least_rows(kernels: list[Kernel], batch: Dim) -> Dim:
    row_work = dims.total(_rows_of(kernel, batch, 0, 1).work for kernel in kernels)
    return dims.ceil_divide(_LEAST_WORK_A_STEP, max(row_work, 1)) if isinstance(row_work, int) else 1


def _batch_axis(kernel: Kernel, batch: Dim) -> int | None:
    if not isinstance(kernel, Map | Product | Gather):
        return None
    free = kernel.kept if isinstance(kernel, Reduce) else len(kernel.shape) - isinstance(kernel, Product)
    return kernel.shape.index(batch) if batch in kernel.shape[:free] else None


def _rows_of(kernel: Kernel, batch: Dim, first: Dim, count: Dim) -> Kernel:
    axis = _batch_axis(kernel, batch)
    assert axis is not None
    return kernel.with_rows(lambda view: view.slice(axis, first, count))


def _row_sizes(loop: LoopStep, batch: Dim) -> dict[Buffer, Dim] | None:
    """The stride between rows in each buffer that the loop both writes and reads, if no kernel mixes rows."""
    footprint = Footprint(loop)
    sizes: dict[Buffer, Dim] = {}
    for kernel in kernels_in([loop]):
        if (axis := _batch_axis(kernel, batch)) is None:
            return None
        for position, view in enumerate(kernel.views):
            if view.buffer not in footprint.reads or view.buffer not in footprint.writes:
                continue
            # Any row may read any part of a product's right operand, or of a gather's table.
            if (isinstance(kernel, Product | Gather) and position == 1) or not _keeps_to_its_row(view, axis):
                return None
            if sizes.setdefault(view.buffer, view.strides[axis]) != view.strides[axis]:
                return None
    return sizes


def _keeps_to_its_row(view: View, axis: int) -> bool:
    """Whether `address // stride % size`, for that axis, is always the index along it."""
    stride = view.strides[axis]
    if not isinstance(stride, int) or stride <= 0:
        return False
    period = stride * view.shape[axis]
    offset = dict(dims.terms(view.offset))
    low = high = offset.pop((), 0) % period if isinstance(period, int) else offset.pop((), 0)
    if dims.exact_quotient(dims.from_terms(offset.items()), period) is None:
        return False
    for other, (size, step) in enumerate(zip(view.shape, view.strides, strict=True)):
        if other != axis and dims.exact_quotient(step, period) is None:
            if not isinstance(reach := (size - 1) * step, int):
                return False
            low, high = low + min(reach, 0), high + max(reach, 0)
    return low >= 0 and high < stride
