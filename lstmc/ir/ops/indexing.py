"""Gather and scatter along one axis.

They are total: outside `[0, size)` a gather reads zero and a scatter does nothing. A frontend that wants
an error, or negative indices, says so with `Builder.checked_indices`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lstmc.ir.emitting.emitter import Emitter
from lstmc.ir.graph import Value
from lstmc.ir.op import Kind
from lstmc.ir.ops.attributes import primitive
from lstmc.ir.ops.ranking import RANK
from lstmc.ir.ops.rules import Backward, Batch, expect
from lstmc.ir.ops.views import expect_axis
from lstmc.ir.shapes.dims import Dim, product, splice
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import BOOL, INT64, Array, TensorType

# Filling a table of this many entries for each index costs no more than sorting the indices.
_ENTRIES_PER_SORTED_INDEX = 16


def _gather_type(sizes: Sizes, x: TensorType, indices: TensorType, axis: int) -> TensorType:
    expect_axis(x, axis)
    expect(indices.dtype == INT64, "the indices must be int64")
    return x.with_shape(splice(x.shape, axis, *indices.shape))


def _gather(x: Array, indices: Array, axis: int) -> Array:
    if not x.shape[axis]:
        return np.zeros((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    is_inside = (indices >= 0) & (indices < x.shape[axis])
    found = np.asarray(np.take(x, indices, axis, mode="clip"))
    found[(*[slice(None)] * axis, ~is_inside)] = 0
    return found


def _gather_derivative(back: Backward, _: int) -> Value:
    x, indices = back.operands
    return back.b.scatter(back.b.zeros(x.type), indices, back.cotangent, back.attrs["axis"], add=True)


def _end_to_end(batch: Batch, tables: Value, indices: Value) -> tuple[Value, Value]:
    """The rows' tables with all axes up to the indexed one merged, and indices into that.

    No index strays into another row's table. It moves no elements, so that a loop can update the tables in place.
    """
    b, axis = batch.b, batch.node.attrs["axis"] + 1
    before, size = tables.shape[:axis], b.dim(tables.shape[axis])
    joined = b.reshape(tables, (product(tables.shape[: axis + 1]), *tables.shape[axis + 1 :]))
    starts = b.reshape(b.mul(b.iota(product(before)), size), (*before, *[1] * (indices.rank - 1)))
    indices = b.expand_dims(indices, *range(1, axis))
    return joined, b.select(b.and_(b.ge(indices, 0), b.lt(indices, size)), b.add(indices, starts), -1)


def _batch_gather(batch: Batch) -> Value:
    b, axis, (x, indices) = batch.b, batch.node.attrs["axis"], batch.operands
    if not batch.stacked[1]:
        return b.gather(x, indices, axis + 1)
    if batch.stacked[0]:
        return b.gather(*_end_to_end(batch, x, indices))
    return b.move_axis(b.gather(x, indices, axis), axis, 0)


GATHER = primitive("gather", Kind.INDEXING, _gather_type, _gather, derivative=_gather_derivative, batch=_batch_gather)


def _scatter_type(
    sizes: Sizes, x: TensorType, indices: TensorType, updates: TensorType, axis: int, add: bool
) -> TensorType:
    wanted = _gather_type(sizes, x, indices, axis)
    expect(sizes.match_types(updates, wanted), f"the updates must be {wanted}")
    expect(not add or x.dtype != BOOL, "bool values cannot be added")
    return x


def _scatter(x: Array, indices: Array, updates: Array, axis: int, add: bool) -> Array:
    before: Any = (slice(None),) * axis
    result = np.array(x)
    is_inside = (indices >= 0) & (indices < x.shape[axis])
    rows, updates = np.asarray(indices)[is_inside], np.asarray(updates)[(*before, is_inside)]
    if add:
        np.add.at(result, (*before, rows), updates)
    else:
        # NumPy does not say which of two assignments to one place wins.
        rows, from_end = np.unique(rows[::-1], return_index=True)
        result[(*before, rows)] = np.flip(updates, axis).take(from_end, axis)
    return result


def _scatter_derivative(back: Backward, index: int) -> Value:
    b, g, axis, add = back.b, back.cotangent, back.attrs["axis"], back.attrs["add"]
    x, indices, updates = back.operands
    if index == 0:
        return g if add else b.scatter(g, indices, b.zeros(updates.type), axis)
    if not add and indices.type.size != 1:
        # An update that a later one overwrote has no effect.
        is_last = _is_last(b, b.reshape(indices, [indices.type.size]), x.shape[axis])
        indices = b.select(b.reshape(is_last, indices.shape), indices, -1)
    return b.gather(g, indices, axis)


def _is_last(b: Emitter, indices: Value, size: Dim) -> Value:
    """Which of the indices in `[0, size)` no later one repeats. The work does not grow with `size`."""
    (count,), order = indices.shape, b.iota(indices.type.size)
    if b.sizes.at_least(_ENTRIES_PER_SORTED_INDEX * count, size):
        last = b.scatter(b.zeros(TensorType((size,), INT64)), indices, order)
        return b.eq(b.gather(last, indices), order)
    ranked = b.apply(RANK, indices, count=count, largest=False)
    ascending = b.add(b.gather(indices, ranked), 1)  # so that none equals the zero that lies past the end
    differs = b.not_(b.eq(ascending, b.gather(ascending, b.add(order, 1))))
    return b.scatter(differs, ranked, differs)


def _batch_scatter(batch: Batch) -> Value:
    b, axis, add = batch.b, batch.node.attrs["axis"], batch.node.attrs["add"]
    x, indices, updates = batch.operands
    x, updates = batch.spread(x, batch.node.operands[0]), batch.spread(updates, batch.node.operands[2])
    if not batch.stacked[1]:
        return b.scatter(x, indices, updates, axis + 1, add=add)
    return b.reshape(b.scatter(*_end_to_end(batch, x, indices), updates, add=add), x.shape)


# Updates apply in row-major order of the indices, so of two that collide the later wins.
SCATTER = primitive(
    "scatter", Kind.INDEXING, _scatter_type, _scatter, derivative=_scatter_derivative, batch=_batch_scatter
)
