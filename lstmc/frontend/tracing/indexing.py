"""NumPy's indexing. A position that is out of range is an error, while tracing or else at run time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.library.indexing import positions
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.promotion import converted
from lstmc.frontend.tracing.shapes import along
from lstmc.frontend.tracing.staging import dimension, dimensions, integer, lift, op, private_op, value_of
from lstmc.frontend.tracing.tracer import as_size
from lstmc.ir import Builder, Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.types import BOOL, INT64, is_float, is_integer, shape_text

_ALL = slice(None, None, 1)


@private_op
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
    picks = {other: chosen if other == axis else positions(b, x, other) for other in range(x.rank)}
    return _gathered(b, x, picks, 0)


@private_op
def updated(a: Any, key: Any, values: Any, *, add: bool) -> Any:
    """`a.at[key].set(values)` or `.add(values)`. The result has the dtype of `a`."""
    b, x, given = builder(), value_of(a), lift(values, "the new values")
    if is_float(given.dtype) and not is_float(x.dtype):
        raise Error(f"floats cannot be stored in {x.type}; convert them with astype")
    table, indices, axis = _selection(b, x, key)
    shape = splice(table.shape, axis, *indices.shape)
    updates = b.broadcast(converted(given, x.dtype), shape)
    return b.reshape(b.scatter(table, indices, updates, axis, add=add), x.shape)


def _selection(b: Builder, x: Value, key: Any) -> tuple[Value, Value, int]:
    """`x` reshaped, indices and an axis, whose `gather` is `x[key]`."""
    items, shape = [_parsed(item) for item in (key if isinstance(key, tuple) else (key,))], b.shape(x)
    if sum(item is ... for item in items) == 1 and len(items) <= x.rank + 1:
        place = next(place for place, item in enumerate(items) if item is ...)
        items[place : place + 1] = [_ALL] * (x.rank + 1 - len(items))
    picks = {axis: item for axis, item in enumerate(items) if not (isinstance(item, slice) and item == _ALL)}
    is_plain = all(item.dtype != BOOL if isinstance(item, Value) else isinstance(item, Dim) for item in picks.values())
    if picks and is_plain and len(items) <= x.rank and max(picks) - min(picks) < len(picks):
        first, stop = min(picks), max(picks) + 1
        flat = _flat(b, shape, {axis: item if isinstance(item, Value) else b.dim(item) for axis, item in picks.items()})
        return b.reshape(x, (*shape[:first], dims.product(shape[first:stop]), *shape[stop:])), flat, first
    numbers = b.reshape(b.iota(x.type.size), shape)
    return b.reshape(x, [x.type.size]), getitem(numbers, key).value, 0


@op
def dynamic_slice(x: Any, starts: Any, sizes: Any) -> Any:
    """`x[start : start + size]` along each axis, for starts that may be traced. A slice that overhangs is an error."""
    b, y, sizes = builder(), value_of(x), dimensions(sizes, "the size of a slice")
    firsts = list(starts) if isinstance(starts, list | tuple) or lift(starts).ndim else [starts]
    if not len(firsts) == len(sizes) == y.rank:
        raise Error(f"dynamic_slice needs a start and a size for each of the {y.rank} axes of {y.type}")
    for axis, (first, size, length) in enumerate(zip(firsts, sizes, b.shape(y), strict=True)):
        if not b.sizes.assume_at_least(length, size):
            raise Error(f"a slice of {size} does not fit axis {axis} of {y.type}")
        if isinstance(known := as_size(first), int) and known >= 0:
            y = b.slice(y, axis, known, size)
            continue
        if (start := value_of(first, "a start")).rank or not is_integer(start.dtype):
            raise Error(f"the start of a slice must be an integer, not {start.type}")
        start = b.cast(start, INT64)
        start = b.select(b.lt(start, 0), b.add(start, b.dim(length)), start)
        fits = b.and_(b.ge(start, 0), b.le(start, b.dim(length - size)))
        start = b.check(fits, start, "index", f"a slice of {size} is out of range for an axis of size {length}")
        y = b.gather(y, b.add(b.iota(size), start), axis)
    return y


def _parsed(item: Any) -> Any:
    """None, an ellipsis, a slice of dimensions, a dimension, or a value."""
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        what = "the bound of a slice (for a run-time start, use ops.dynamic_slice)"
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
    return [b.constant(found, INT64) for found in np.nonzero(indices.constant)]


def _element(b: Builder, x: Value, axis: int, position: Dim) -> Value:
    length = b.shape(x)[axis]
    start = position + length if b.sizes.at_least(-1, position) else position
    if not (b.sizes.assume_at_least(start, 0) and b.sizes.assume_at_least(length - 1, start)):
        raise Error(f"index {position} is out of range for an axis of size {length}")
    return b.squeeze(b.slice(x, axis, start, 1), axis)


def _gathered(b: Builder, x: Value, picks: dict[int, Value], destination: int) -> Value:
    """Index several axes at once, as one flat axis. The axes of the broadcast indices go to `destination`.

    The axes between them are picked whole, since a transpose of `x` would cost all of it for each read.
    """
    shape, first, stop = b.shape(x), min(picks), max(picks) + 1
    between = [axis for axis in range(first, stop) if axis not in picks]
    spread = {axis: b.reshape(i, (*i.shape, *[1] * len(between))) for axis, i in picks.items()}
    for place, axis in enumerate(between):
        spread[axis] = b.reshape(b.iota(shape[axis]), splice((1,) * len(between), place, shape[axis]))
    indices = _flat(b, shape, dict(sorted(spread.items())))
    y = b.gather(b.reshape(x, (*shape[:first], dims.product(shape[first:stop]), *shape[stop:])), indices, first)
    picked = range(first, first + indices.rank - len(between))
    order = [axis for axis in range(y.rank) if axis not in picked]
    order[destination:destination] = picked
    return b.transpose(y, order)


def _flat(b: Builder, shape: Sequence[Dim], picks: dict[int, Value]) -> Value:
    terms = [(shape[axis], _in_range(b, indices, shape[axis])) for axis, indices in picks.items()]
    return functools.reduce(lambda total, term: b.add(b.mul(total, b.dim(term[0])), term[1]), terms[1:], terms[0][1])


def _in_range(b: Builder, indices: Value, size: Dim) -> Value:
    return b.checked_indices(indices, size, f"an index is out of range for an axis of size {size}")
