"""Operators that move data to places given by other tensors. An index out of range fails the run."""

from __future__ import annotations

from typing import Literal

from lstmc.errors import Error
from lstmc.frontend.library import indexing, ranking
from lstmc.frontend.library.control import true_positions
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Builder, Value, ops
from lstmc.ir.building.builder import normal_axis
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import BOOL, INT64, is_integer

Reduction = Literal["none", "add", "mul", "max", "min"]

_FOLDS = {"mul": ops.MUL, "max": ops.MAXIMUM, "min": ops.MINIMUM}


def _checked(b: OnnxBuilder, indices: Value, size: Dim) -> Value:
    """Indices in `[0, size)`. Constants are checked now, or by a size constraint."""
    known = b.known_numbers(indices) if is_integer(indices.dtype) else None
    low, high = (int(known.min()), int(known.max())) if known is not None and known.size else (0, -1)
    if known is None or not b.holds_at_least(size, max(high + 1, -low)):
        if known is not None and not b.in_branch and b.sizes.at_least(max(high, -low - 1), size):
            raise Error(f"the index {high if high >= -low else low} is out of range for an axis of size {size}")
        return b.checked_indices(indices, size, f"{b.origin}: an index is out of range for an axis of size {size}")
    wide = b.cast(indices, INT64)
    return wide if low >= 0 else b.select(b.lt(wide, 0), b.add(wide, b.dim(size)), wide)


@operator("Gather")
def gather(b: OnnxBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = normal_axis(axis, x.rank)
    size = b.shape(x)[axis]
    if indices.type.size != 1 or not is_integer(indices.dtype):
        return b.gather(x, _checked(b, indices, size), axis)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if b.statics.contents(indices) is not None and b.holds_at_least(size, 1):
        position = b.size(b.reshape(indices, ()), "the index")
        # An index whose sign depends on the sizes, such as T - 2, is left to run time.
        negative = b.sizes.at_least(-1, position)
        if (negative or b.sizes.at_least(position, 0)) and b.holds_at_least(
            size, -position if negative else position + 1
        ):
            position += size if negative else 0
            return b.reshape(b.slice(x, axis, position, 1), shape)
    return b.gather(x, _checked(b, indices, size), axis)


@operator("GatherElements")
def gather_elements(b: OnnxBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.take_along_axis(b, x, _checked(b, indices, x.shape[normal_axis(axis, x.rank)]), axis)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    b: OnnxBuilder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    flat = indexing.flat_indices(b, x, _checked(b, indices, x.shape[normal_axis(axis, x.rank)]), axis)
    return b.reshape(_scatter(b, b.reshape(x, (x.type.size,)), flat, updates, reduction), x.shape)


@operator("GatherND")
def gather_nd(b: OnnxBuilder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return b.gather(*_rows_and_numbers(b, x, indices, batch_dims))


@operator("ScatterND")
def scatter_nd(b: OnnxBuilder, x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    return b.reshape(_scatter(b, *_rows_and_numbers(b, x, indices, 0), updates, reduction), x.shape)


def _rows_and_numbers(b: OnnxBuilder, x: Value, indices: Value, batch_dims: int) -> tuple[Value, Value]:
    """`x` with its indexed axes merged into one, and each tuple of indices as a position along that axis."""
    depth = batch_dims + b.static(indices.shape[normal_axis(-1, indices.rank)], "the length of an index")
    batches_agree = b.sizes.match_shapes(x.shape[:batch_dims], indices.shape[:batch_dims])
    if not (0 <= batch_dims < indices.rank and batch_dims < depth <= x.rank and batches_agree):
        raise Error(f"the indices, {indices.type}, do not fit the data, {x.type}, with batch_dims={batch_dims}")
    parts = [b.index(indices, -1, axis) for axis in range(depth - batch_dims)]
    coordinates = [indexing.positions(b, parts[0], axis) for axis in range(batch_dims)]
    coordinates += [_checked(b, part, size) for part, size in zip(parts, x.shape[batch_dims:], strict=False)]
    number = coordinates[0]
    for coordinate, size in zip(coordinates[1:], x.shape[1:], strict=False):
        number = b.add(b.mul(number, b.dim(size)), coordinate)
    return b.reshape(x, (dims.product(x.shape[:depth]), *x.shape[depth:])), number


def _scatter(b: OnnxBuilder, rows: Value, indices: Value, updates: Value, reduction: Reduction) -> Value:
    if reduction not in _FOLDS:
        return b.scatter(rows, indices, updates, add=reduction == "add")
    if not b.sizes.match_shapes(updates.shape, (*indices.shape, *rows.shape[1:])):
        raise Error(f"the updates, {updates.type}, do not fit the indices and the data")

    def update(b: Builder, carries: list[Value], step: list[Value]) -> tuple[list[Value], list[Value]]:
        (rows,), (index, row) = carries, step
        return [b.scatter(rows, index, b.apply(_FOLDS[reduction], b.gather(rows, index), row))], []

    count = indices.type.size
    return b.scan(update, [rows], [b.reshape(indices, (count,)), b.reshape(updates, (count, *rows.shape[1:]))])[0][0]


@operator("ReverseSequence")
def reverse_sequence(
    b: OnnxBuilder, x: Value, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Value:
    return indexing.reversed_prefixes(b, x, lengths, batch_axis, time_axis, "sequence_lens")


def _true_positions(b: OnnxBuilder, mask: Value) -> Value:
    known = b.known_numbers(mask)
    return true_positions(b, mask) if known is None else b.constant(known.nonzero()[0], INT64)


@operator("NonZero")
def non_zero(b: OnnxBuilder, x: Value) -> Value:
    flat = _true_positions(b, b.reshape(b.cast(x, BOOL), [x.type.size]))
    if x.rank == 0:
        return b.full((0, *flat.shape), 0, INT64)
    quotients = (b.div(flat, b.dim(dims.product(x.shape[axis + 1 :]))) for axis in range(x.rank))
    return b.stack([b.apply(ops.REM, q, b.dim(size)) for q, size in zip(quotients, x.shape, strict=True)])


@operator("Compress")
def compress(b: OnnxBuilder, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    """The condition may be shorter than the axis, or longer."""
    if condition.rank != 1 or condition.dtype != BOOL:
        raise Error(f"the condition must be a vector of bools, but is {condition.type}")
    x, axis = (b.reshape(x, [x.type.size]), 0) if axis is None else (x, normal_axis(axis, x.rank))
    return b.gather(x, _true_positions(b, b.slice_range(condition, 0, 0, x.shape[axis])), axis)


@operator("TopK")
def top_k(
    b: OnnxBuilder, x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    """Unsorted results may come in any order, so they too come sorted."""
    if isinstance(k, Value) and b.statics.contents(k) is None:
        count = b.size_from(b.scalar(k, "K"), x.shape[normal_axis(axis, x.rank)], f"{b.origin}: K exceeds the axis")
    else:
        count = b.size(k, "K") if isinstance(k, Value) else k
    indices = ranking.top_k(b, x, count, axis, largest=bool(largest))
    return [indexing.take_along_axis(b, x, indices, axis), indices]
