"""Reductions over sliding windows. Tensors come and go as [batch, channels, spatial axes...]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lstmc.frontend.library.convolution import Sliding, kernel_taps, padded, place_of_channels, windows
from lstmc.frontend.library.indexing import take_along_axis
from lstmc.frontend.library.ranking import arg_extreme
from lstmc.ir import Builder, Op, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import BOOL, NARROW_FLOATS

# Padding gets a place after all others, so it never wins a tie with data that is as low as it can be.
_LAST_PLACE = 2**62

_LONGEST_CHAIN = 16


def rounded_up(b: Builder, x: Value, axes: Sequence[Sliding]) -> list[Sliding]:
    """Padding for a last window that overhangs the end, unless it would start beyond the data."""

    def overhanging(axis: Sliding, length: Dim) -> Sliding:
        last = dims.ceil_divide(length + axis.before + axis.after - axis.span, axis.stride)
        last = dims.minimum(last, (length + axis.before - 1) // axis.stride)
        after = last * axis.stride + axis.span - length - axis.before
        return replace(axis, after=b.sizes.simplify(dims.maximum(after, 0)))

    return list(map(overhanging, axes, b.shape(x)[2:]))


def pool(b: Builder, reduction: Op, x: Value, axes: Sequence[Sliding]) -> Value:
    fill = ops.FOLDS[reduction][1](x.dtype)
    if place_of_channels(b, x) != 1 or x.dtype in NARROW_FLOATS:
        return _reduced(b, reduction, windows(b, x, axes, fill))
    # One axis at a time, so that only the last and smallest pass reads its vectors with a stride.
    x = padded(b, x, axes, 2, fill)
    for index, axis in enumerate(axes, 2):
        x = b.reduce(reduction, b.window(x, index, axis.size, axis.stride, axis.dilation), index + 1)
    return x


def _reduced(b: Builder, reduction: Op, patches: Value) -> Value:
    return b.move_axis(b.reduce(reduction, patches, _kernel_axes(patches)), -1, 1)


def _kernel_axes(patches: Value) -> range:
    return range(patches.rank // 2, patches.rank - 1)


def first_largest(b: Builder, x: Value, axes: Sequence[Sliding]) -> tuple[Value, Value]:
    """Each window's first largest element, or its last NaN, and its place in the flattened spatial axes.

    That element alone gets the gradient, where `pool` shares it among those that tie.
    """
    patches = windows(b, x, axes, ops.FOLDS[ops.REDUCE_MAX][1](x.dtype))
    kernel, spatial = _kernel_axes(patches), x.shape[2:]
    places = windows(b, b.reshape(b.iota(dims.product(spatial)), (1, 1, *spatial)), axes, _LAST_PLACE)
    ranks = b.select(b.eq(patches, b.reduce_max(patches, kernel, keepdims=True)), places, _LAST_PLACE)
    first = b.abs(b.reduce_min(b.select(b.ne(patches, patches), b.neg(places), ranks), kernel, keepdims=True))
    chosen = b.select(b.eq(places, first), patches, 0)
    return _reduced(b, ops.REDUCE_SUM, chosen), b.move_axis(b.squeeze(first, *kernel), -1, 1)


def largest(b: Builder, x: Value, axes: Sequence[Sliding]) -> Value:
    """The values of `first_largest`. Over a small kernel, a chain of comparisons finds them in one pass, not three."""
    count = dims.product(axis.size for axis in axes)
    if not isinstance(count, int) or count > _LONGEST_CHAIN:
        return first_largest(b, x, axes)[0]

    place = place_of_channels(b, x)

    def taps(x: Value, fill: float) -> list[Value]:
        return kernel_taps(b, b.move_axis(x, 1, place), axes, 2 if place == 1 else 1, fill)

    elements = taps(x, ops.FOLDS[ops.REDUCE_MAX][1](x.dtype))
    (best, is_data), *rest = zip(elements, taps(b.full((1, 1, *x.shape[2:]), True, BOOL), False), strict=True)
    for element, inside in rest:
        stays = b.and_(is_data, b.and_(b.not_(b.lt(best, element)), b.eq(element, element)))
        best, is_data = b.select(stays, best, element), b.or_(is_data, inside)
    return b.move_axis(best, place, 1)


def average(b: Builder, x: Value, given: Sequence[Sliding], axes: Sequence[Sliding], *, count_padding: bool) -> Value:
    """The means over `axes`, which are `given` itself or that `rounded_up`. What overhangs never counts."""
    total, axes = pool(b, ops.REDUCE_SUM, x, axes), list(axes)
    if axes == list(given) and (count_padding or all(axis.before == axis.after == 0 for axis in axes)):
        return b.div(total, b.cast(b.dim(dims.product(axis.size for axis in axes)), x.dtype))
    counted = list(x.shape[2:])
    for index, (axis, own) in enumerate(zip(axes, given, strict=True) if count_padding else ()):
        within = dims.minimum(axis.after, own.after)
        counted[index] += axis.before + within
        axes[index] = replace(axis, before=0, after=axis.after - within)
    return b.div(total, pool(b, ops.REDUCE_SUM, b.full((1, 1, *counted), 1, x.dtype), axes))


def _bins(b: Builder, length: Dim, count: Dim) -> tuple[Value, Value]:
    """The places that each of an adaptive pool's `count` outputs covers, as rows, and which of them to count.

    A row that is shorter than the others repeats its last place.
    """
    numbers = b.mul(b.expand_dims(b.iota(count), 1), b.dim(length))
    last = b.div(b.add(numbers, b.dim(length - 1)), b.dim(count))
    width = dims.exact_quotient(length, count) or length // count + 2
    places = b.add(b.div(numbers, b.dim(count)), b.iota(width))
    return b.minimum(places, last), b.le(places, last)


def adaptive_average(b: Builder, x: Value, axis: int, count: Dim) -> Value:
    """The means of `count` bins that cover an axis, and that overlap where they do not divide it."""
    x = b.move_axis(x, axis, -1)
    places, counted = _bins(b, x.shape[-1], count)
    total = b.reduce_sum(b.select(counted, b.gather(x, places, x.rank - 1), 0), -1)
    return b.move_axis(b.div(total, b.reduce_sum(b.cast(counted, x.dtype), -1)), -1, axis)


def adaptive_largest(b: Builder, x: Value, counts: Sequence[Dim]) -> tuple[Value, Value]:
    """As `first_largest`, for bins that cover the last two axes."""
    *leading, height, width = x.shape
    (rows, _), (columns, _) = _bins(b, height, counts[0]), _bins(b, width, counts[1])
    places = b.add(b.mul(b.expand_dims(rows, 1, 3), b.dim(width)), b.expand_dims(columns, 1))
    places = b.reshape(places, (*counts, rows.shape[1] * columns.shape[1]))
    bins = b.gather(b.reshape(x, (*leading, height * width)), places, len(leading))
    first = arg_extreme(b, bins, -1, keepdims=True)
    values, indices = (take_along_axis(b, part, first, -1) for part in (bins, b.broadcast(places, bins.shape)))
    return b.squeeze(values, -1), b.squeeze(indices, -1)
