"""Indexing along an axis, as NumPy has it."""

from __future__ import annotations

from lstmc.errors import IRError
from lstmc.ir.building.builder import Builder, normal_axis
from lstmc.ir.graph import Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.types import INT64, is_integer


def positions(b: Builder, x: Value, axis: int) -> Value:
    """Each element's index along an axis, in a shape that broadcasts against `x`."""
    axis = normal_axis(axis, x.rank)
    return b.reshape(b.iota(x.shape[axis]), splice((1,) * x.rank, axis, x.shape[axis]))


def in_range(b: Builder, indices: Value, size: Dim, message: str) -> Value:
    """Return indices as int64. Unlike in NumPy, a negative one fails the run, as one beyond the end does."""
    if not is_integer(indices.dtype):
        raise IRError(f"indices must be integers, not {indices.type}; convert them to int64")
    wide = b.cast(indices, INT64)
    return b.check(b.and_(b.ge(wide, 0), b.lt(wide, b.dim(size))), wide, "index", message)


def flat_indices(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    """Where `take_along_axis` finds each element in `x` flattened. The indices are int64, and within range."""
    axis = normal_axis(axis, x.rank)
    if indices.rank != x.rank:
        raise IRError(f"the indices are {indices.type}, but need as many axes as the data, {x.type}")
    flat = b.mul(indices, b.dim(dims.product(x.shape[axis + 1 :])))
    for other in (other for other in range(x.rank) if other != axis):
        if not b.sizes.assume_at_least(x.shape[other], indices.shape[other]):
            raise IRError(f"the indices, {indices.type}, are larger than the data, {x.type}, along axis {other}")
        flat = b.add(flat, b.mul(positions(b, indices, other), b.dim(dims.product(x.shape[other + 1 :]))))
    return flat


def take_along_axis(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    """The result has the shape of `indices`, which are int64 and within range."""
    return b.gather(b.reshape(x, (x.type.size,)), flat_indices(b, x, indices, axis))


def checked_lengths(b: Builder, lengths: Value, steps: Dim, what: str) -> Value:
    """Return the lengths of sequences as int64. One outside `[0, steps]` fails the run."""
    wide, message = b.cast(lengths, INT64), f"{what} holds a length below 0 or above the number of steps"
    return b.check(b.and_(b.ge(wide, 0), b.le(wide, b.dim(steps))), wide, "length", message)


def reversed_prefixes(b: Builder, x: Value, lengths: Value, batch_axis: int, time_axis: int, what: str) -> Value:
    """Reverse as many steps of each sequence as its length counts. The two axes are 0 and 1, in either order."""
    if x.rank < 2 or batch_axis == time_axis or not b.sizes.match_shapes(lengths.shape, (x.shape[batch_axis],)):
        raise IRError(f"{what}, {lengths.type}, does not fit the input, {x.type}, and its batch and time axes")
    steps = x.shape[time_axis]
    ends = b.expand_dims(checked_lengths(b, lengths, steps, f"{b.origin}: {what}"), time_axis)
    times = b.expand_dims(b.iota(steps), batch_axis)
    sources = b.select(b.lt(times, ends), b.sub(b.sub(ends, 1), times), times)
    rows = b.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
    return b.gather(rows, flat_indices(b, sources, sources, time_axis))
