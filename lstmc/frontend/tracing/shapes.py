"""Operations that rearrange, join and divide arrays."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.library import movement
from lstmc.frontend.tracing import trees
from lstmc.frontend.tracing.creation import arange, asarray, astype
from lstmc.frontend.tracing.elementwise import ceil, floor
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.promotion import promoted
from lstmc.frontend.tracing.staging import dimension, dimensions, integer, integers, lift, op, size_of, value_of
from lstmc.frontend.tracing.tracer import Tracer, as_size
from lstmc.ir import Value
from lstmc.ir.building.builder import normal_axes, normal_axis
from lstmc.ir.types import BOOL
from lstmc.support.limits import MAX_UNROLL


def one_axis(axis: Any, rank: int) -> int:
    return normal_axis(integer(axis, "an axis"), rank)


def some_axes(axis: Any, rank: int) -> list[int]:
    """One axis or several, or all of them for None."""
    return normal_axes(None if axis is None else integers(axis, "an axis"), rank)


def along(a: Any, axis: Any) -> tuple[Value, int]:
    """An operand and an axis of it, where None means that of the flattened operand."""
    x = value_of(ravel(a) if axis is None else a)
    return x, 0 if axis is None else one_axis(axis, x.rank)


@op
def reshape(a: Any, /, shape: Any) -> Any:
    """As `numpy.reshape`. One size may be -1."""
    return movement.reshape(builder(), value_of(a), dimensions(shape, "a size in a shape"))


@op
def ravel(a: Any) -> Any:
    """As `numpy.ravel`."""
    return reshape(a, -1)


@op
def transpose(a: Any, axes: Any = None) -> Any:
    """As `numpy.transpose`."""
    return builder().transpose(value_of(a), None if axes is None else integers(axes, "an axis"))


@op
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Any:
    """As `numpy.swapaxes`."""
    return builder().swap_axes(value_of(a), integer(axis1, "an axis"), integer(axis2, "an axis"))


@op
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    """As `numpy.moveaxis`."""
    x = value_of(a)
    sources, destinations = some_axes(source, x.rank), some_axes(destination, x.rank)
    if len(sources) != len(destinations):
        raise Error(f"moveaxis is given {len(sources)} sources, but {len(destinations)} destinations")
    order = [axis for axis in range(x.rank) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(position, axis)
    return builder().transpose(x, order)


@op
def expand_dims(a: Any, axis: Any) -> Any:
    """As `numpy.expand_dims`."""
    x = value_of(a)
    return builder().expand_dims(x, *some_axes(axis, x.rank + len(integers(axis, "an axis"))))


@op
def squeeze(a: Any, axis: Any = None) -> Any:
    """As `numpy.squeeze`. With dynamic sizes, `axis` is needed."""
    b, x = builder(), value_of(a)
    if axis is not None:
        return b.squeeze(x, *some_axes(axis, x.rank))
    ones = [index for index, size in enumerate(x.shape) if b.sizes.match_one(size)]
    if not b.sizes.simplify_type(x.type).is_static:
        raise Error(f"squeeze needs `axis` for {x.type}, as a dynamic size may or may not be 1")
    return b.squeeze(x, *ones)


@op
def broadcast_to(array: Any, shape: Any) -> Any:
    """As `numpy.broadcast_to`."""
    return builder().broadcast(value_of(array), dimensions(shape, "a size in a shape"))


@op
def concatenate(arrays: Any, /, axis: Any = 0) -> Any:
    """As `numpy.concatenate`."""
    parts = [along(part, axis) for part in promoted(_parts(arrays))]
    return builder().concat([part for part, _ in parts], parts[0][1])


@op
def stack(arrays: Any, axis: Any = 0) -> Any:
    """As `numpy.stack`."""
    return builder().stack(promoted(_parts(arrays)), integer(axis, "an axis"))


@op
def hstack(tup: Any) -> Any:
    """As `numpy.hstack`."""
    parts = [part if part.ndim else part[None] for part in _parts(tup)]
    return concatenate(parts, min(parts[0].ndim - 1, 1))


@op
def vstack(tup: Any) -> Any:
    """As `numpy.vstack`."""
    return concatenate([part[(None,) * (2 - part.ndim)] for part in _parts(tup)])


def _parts(arrays: Any) -> list[Tracer]:
    parts = [lift(part) for part in (arrays if isinstance(arrays, list | tuple) else lift(arrays))]
    if not parts:
        raise Error("there are no arrays to join; pass at least one")
    return parts


@op
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    """As `numpy.split`: into a number of equal parts, or at the given positions."""
    b, x = builder(), value_of(ary)
    axis = one_axis(axis, x.rank)
    if as_size(indices_or_sections) is not None or isinstance(indices_or_sections, Tracer):
        if (count := integer(indices_or_sections, "the number of parts")) < 1:
            raise Error(f"an array cannot be split into {count} parts")
        return b.split(x, axis, count)
    cuts = [None, *dimensions(indices_or_sections, "a position to split at"), None]
    return [b.slice_range(x, axis, start, stop) for start, stop in itertools.pairwise(cuts)]


@op
def diff(a: Any, n: Any = 1, axis: Any = -1) -> Any:
    """As `numpy.diff`."""
    x, order = lift(a), integer(n, "the order of diff")
    if not 0 <= order <= MAX_UNROLL:
        raise Error(f"the order of diff must be from 0 to {MAX_UNROLL}, not {order}")
    leading = (slice(None),) * one_axis(axis, x.ndim)
    for _ in range(order):
        later, earlier = x[*leading, 1:], x[*leading, :-1]
        x = later != earlier if x.dtype == BOOL else later - earlier
    return x


@op
def unstack(x: Any, /, *, axis: Any = 0) -> Any:
    """As `numpy.unstack`."""
    return tuple(moveaxis(x, integer(axis, "an axis"), 0))


@op
def flip(m: Any, axis: Any = None) -> Any:
    """As `numpy.flip`."""
    x = value_of(m)
    for flipped in some_axes(axis, x.rank):
        x = builder().flip(x, flipped)
    return x


@op
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    """As `numpy.roll`, along one axis. `shift` may be traced."""
    x, position = along(a, axis)
    length = size_of(x.shape[position])
    if lift(shift).ndim or lift(shift).dtype.kind not in "iu":
        raise Error(f"roll takes one integer as its shift, not {shift!r}")
    if isinstance(length, int) and isinstance(steps := as_size(shift), int):
        b, cut = builder(), -steps % max(length, 1)
        parts = b.slice(x, position, cut, length - cut), b.slice(x, position, 0, cut)
        return reshape(b.concat(parts, position), lift(a).shape)
    sources = (arange(length) - asarray(shift, "int64")) % length
    return reshape(builder().gather(x, sources.value, position), lift(a).shape)


@op
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    """As `numpy.repeat`, with one count for all elements."""
    return movement.repeat(builder(), *along(a, axis), dimension(repeats, "the number of repeats"))


@op
def tile(A: Any, reps: Any) -> Any:
    """As `numpy.tile`."""
    b, x, counts = builder(), value_of(A), dimensions(reps, "the number of repeats")
    x = b.expand_dims(x, *range(len(counts) - x.rank))
    return movement.tile(b, x, [*[1] * (x.rank - len(counts)), *counts])


@op
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    """As `numpy.pad`, with one constant, or in the modes edge, reflect, symmetric and wrap."""
    b, x = builder(), value_of(array)
    fill = asarray(constant_values, x.dtype)
    if mode not in movement.PAD_MODES:
        raise Error(f"the mode {mode!r} is not supported; use one of {', '.join(map(repr, movement.PAD_MODES))}")
    if fill.ndim or (mode != "constant" and as_size(constant_values) != 0):
        raise Error("constant_values is one constant, for the mode 'constant'; for anything else use concatenate")
    try:
        widths = np.broadcast_to(np.array(trees.map_leaves(_width, pad_width), object), (x.rank, 2))
    except ValueError:
        raise Error(f"pad_width must give (before, after) for {x.rank} axes, but is {pad_width!r}") from None
    for axis, (before, after) in enumerate(widths):
        x = movement.pad(b, x, axis, before, after, mode, fill.value)
    return x


def _width(width: Any) -> Any:
    what = "a width in pad_width"
    return trees.map_leaves(_width, width.tolist()) if isinstance(width, np.ndarray) else dimension(width, what)


@op
def tril(m: Any, k: Any = 0) -> Any:
    """As `numpy.tril`."""
    return movement.triangle(builder(), value_of(m), value_of(astype(floor(k), "int64")), upper=False)


@op
def triu(m: Any, k: Any = 0) -> Any:
    """As `numpy.triu`."""
    return movement.triangle(builder(), value_of(m), value_of(astype(ceil(k), "int64")), upper=True)
