"""NumPy's indexing. A position that is out of range is an error, while tracing or else at run time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.shapes import along
from lstmc.frontend.tracing.staging import dimension, integer, op, value_of
from lstmc.frontend.tracing.tracer import as_size
from lstmc.ir import Builder, Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.types import BOOL, INT64, shape_text


@op
def getitem(a: Any, key: Any) -> Any:
    """`a[key]`, for integers, slices, None, an ellipsis, integer arrays, and masks that are not traced."""
    b, x = builder(), value_of(a)
    items = [_parsed(item) for item in (key if isinstance(key, tuple) else (key,))]
    if sum(item is ... for item in items) > 1:
        raise Error("an index can hold only one ellipsis")
    spare = x.rank - sum(map(_axes_taken, items))
    if spare < 0:
        raise Error(f"{x.type} has {x.rank} axes, but is indexed along {x.rank - spare}")
    has_arrays = any(isinstance(item, Value) for item in items)
    axis, picks = 0, dict[int, Value]()
    for item in items:
        if item is None:
            x = b.expand_dims(x, axis)
        elif isinstance(item, slice):
            x = b.slice_range(x, axis, item.start, item.stop, item.step)
        elif isinstance(item, Value):
            picks.update(enumerate(_positions(b, item, b.shape(x)[axis:]), axis))
        elif item is not ... and has_arrays:
            picks[axis] = b.dim(item)
        elif item is not ...:
            x = _element(b, x, axis, item)
            continue
        axis += spare if item is ... else 1 if item is None else _axes_taken(item)
    if not picks:
        return x
    # The picked axes stay in place only if nothing stands between the arrays, not even an empty ellipsis.
    places = [place for place, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    return _gathered(b, x, picks, min(picks) if places[-1] - places[0] < len(places) else 0)


@op
def take(a: Any, indices: Any, axis: Any = None) -> Any:
    """As `numpy.take`. This is how a NumPy array is indexed by a traced value."""
    x, axis = along(a, axis)
    return _gathered(builder(), x, {axis: index_array(indices)}, axis)


@op
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    """As `numpy.take_along_axis`."""
    b, (x, axis), chosen = builder(), along(arr, axis), value_of(indices)
    if chosen.rank != x.rank:
        raise Error(f"take_along_axis needs indices with the {x.rank} axes of {x.type}, not {chosen.type}")
    picks = {
        other: chosen if other == axis else b.reshape(b.iota(size), splice((1,) * x.rank, other, size))
        for other, size in enumerate(b.shape(x))
    }
    return _gathered(b, x, picks, 0)


def _parsed(item: Any) -> Any:
    """None, an ellipsis, a slice of dimensions, a dimension, or a value."""
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        what = "the bound of a slice (for a run-time start, index with start + ops.arange(length))"
        start, stop = (None if bound is None else dimension(bound, what) for bound in (item.start, item.stop))
        return slice(start, stop, 1 if item.step is None else integer(item.step, "the step of a slice"))
    if (position := as_size(item)) is not None:
        return position
    indices = index_array(item)
    if indices.dtype == BOOL and (indices.constant is None or indices.rank == 0):
        raise Error("the shape that this mask selects is not known while tracing; use lstmc.ops.where")
    return indices


def index_array(indices: Any, what: str = "an index") -> Value:
    """NumPy takes an empty list for floats, but here it is integers."""
    return value_of(np.zeros(0, INT64) if isinstance(indices, list | tuple) and not indices else indices, what)


def _axes_taken(item: Any) -> int:
    if isinstance(item, Value) and item.dtype == BOOL:
        return item.rank
    return 0 if item is None or item is ... else 1


def _positions(b: Builder, indices: Value, sizes: Sequence[Dim]) -> list[Value]:
    if indices.constant is None or indices.dtype != BOOL:
        return [indices]
    if not b.sizes.match_shapes(indices.shape, tuple(sizes[: indices.rank])):
        raise Error(f"a mask of shape {shape_text(indices.shape)} does not fit {shape_text(sizes[: indices.rank])}")
    return [b.constant(positions, INT64) for positions in np.nonzero(indices.constant)]


def _element(b: Builder, x: Value, axis: int, position: Dim) -> Value:
    length = b.shape(x)[axis]
    start = position + length if b.sizes.at_least(-1, position) else position
    if not (b.sizes.assume_at_least(start, 0) and b.sizes.assume_at_least(length - 1, start)):
        raise Error(f"index {position} is out of range for an axis of size {length}")
    return b.squeeze(b.slice(x, axis, start, 1), axis)


def _gathered(b: Builder, x: Value, picks: dict[int, Value], destination: int) -> Value:
    """Index several axes at once, as one flat axis. The axes of the broadcast indices go to `destination`."""
    shape = b.shape(x)
    order = [axis for axis in range(x.rank) if axis not in picks]
    sizes = [shape[axis] for axis in order]
    order[destination:destination] = picks
    sizes.insert(destination, dims.product(shape[axis] for axis in picks))
    terms = [(shape[axis], _in_range(b, indices, shape[axis])) for axis, indices in picks.items()]
    flat = functools.reduce(lambda total, term: b.add(b.mul(total, b.dim(term[0])), term[1]), terms[1:], terms[0][1])
    return b.gather(b.reshape(b.transpose(x, order), sizes), flat, destination)


def _in_range(b: Builder, indices: Value, size: Dim) -> Value:
    return b.checked_indices(indices, size, f"an index is out of range for an axis of size {size}")
