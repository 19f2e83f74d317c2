"""Convolutions as matrix products over windows. Tensors come and go as [batch, channels, spatial axes...].

Inside, the channels are last, so that a product reads and writes whole rows. The transposes between one layer and the
next cancel. Outputs too few to fill a vector keep their layout, and vectors run along the positions.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lstmc.errors import IRError
from lstmc.ir import Builder, Kind, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.types import computation_dtype
from lstmc.passes.subgraphs import source_of

# More taps than these would not fuse into one kernel.
_MOST_SUMMED_TAPS = 10
_MOST_PARTIAL_SUMS = 70  # that `_product_first` stores for a group at each position
_MOST_NARROW_OUTPUTS = 12
_MOST_DIRECT_OUTPUTS, _MOST_GROUPED_OUTPUTS = 24, 63  # wider products can be quantised
_MOST_UNCOPIED_OUTPUTS = 4
_FULL_VECTOR = 8
_SHORT_ROW, _LONG_ROW = 15, 48

# A transposed convolution goes by phases up to these. Each phase is code of its own, and gathers its inputs again.
_MOST_PHASES, _MOST_INPUTS_FOR_AN_OUTPUT = 4, 8


@dataclass(frozen=True)
class Sliding:
    """How a kernel moves along one spatial axis, and the padding at each end."""

    size: Dim
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0
    may_be_empty: bool = False  # whether the kernel may find no position, as when it stands for a transposed one

    @property
    def span(self) -> Dim:
        return (self.size - 1) * self.dilation + 1

    def positions(self, length: Dim) -> Dim:
        """How many the kernel takes along an axis that is padded already."""
        return (length - self.span) // self.stride + 1

    def spread(self, count: Dim) -> Dim:
        """The length that a transposed convolution makes of `count` elements."""
        return (count - 1) * self.stride + self.span - self.before - self.after

    def centred(self, total: Dim, *, odd_last: bool = True) -> Sliding:
        """With `total` elements of padding, shared between the ends."""
        before = total // 2 if odd_last else total - total // 2
        return replace(self, before=before, after=total - before)


def same_padded(b: Builder, x: Value, axes: Sequence[Sliding], *, odd_last: bool = True) -> list[Sliding]:
    """Add the padding with which the kernel takes one position for each stride that an axis of `x` begins."""

    def same(axis: Sliding, length: Dim) -> Sliding:
        total = (dims.ceil_divide(length, axis.stride) - 1) * axis.stride + axis.span - length
        return axis.centred(b.sizes.simplify(dims.maximum(total, 0)), odd_last=odd_last)

    return list(map(same, axes, b.shape(x)[2:]))


def padded(b: Builder, x: Value, axes: Sequence[Sliding], first: int, fill: float = 0) -> Value:
    for index, axis in enumerate(axes, first):
        x = b.pad(x, index, axis.before, axis.after, fill)
        if not b.sizes.assume_at_least(length := x.shape[index], axis.span - int(axis.may_be_empty)):
            raise IRError(f"the kernel spans {axis.span} elements, but a padded axis has only {length}; pad it more")
    return x


def windows(b: Builder, x: Value, axes: Sequence[Sliding], fill: float = 0) -> Value:
    """[N, C, spatial...] -> [N, positions..., kernel..., C]"""
    x = _slid(b, padded(b, b.move_axis(x, 1, -1), axes, 1, fill), axes, 1)
    last = x.rank - 1
    return b.transpose(x, (0, *range(1, last, 2), *range(2, last, 2), last))


def _slid(b: Builder, x: Value, axes: Sequence[Sliding], first: int) -> Value:
    """Replace each spatial axis of a padded tensor by (positions, kernel). Those axes start at `first`."""
    for place, axis in zip(itertools.count(first, 2), axes):
        x = _window(b, x, place, axis, axis.positions(x.shape[place]))
    return x


def kernel_taps(b: Builder, x: Value, axes: Sequence[Sliding], first: int, fill: float) -> list[Value]:
    """For each place in the kernel, that element of every window. The spatial axes start at `first`.

    Through windows, the gradient of a strided pool is up to twice as fast as through the slices of `_taps`.
    """
    parts = [padded(b, x, axes, first, fill)]
    for place, axis in enumerate(axes, first):
        slid = [_slid(b, part, [axis], place) for part in parts]
        parts = [b.index(part, place + 1, index) for part in slid for index in range(dims.evaluate(axis.size, {}))]
    return parts


def _window(b: Builder, x: Value, place: int, axis: Sliding, count: Dim) -> Value:
    return b.apply(ops.WINDOW, x, axis=place, count=count, size=axis.size, stride=axis.stride, dilation=axis.dilation)


def conv(b: Builder, x: Value, weight: Value, bias: Value | None, axes: Sequence[Sliding], groups: int = 1) -> Value:
    """`weight` is [outputs, channels / groups, kernel...]."""
    outputs, per_group, *kernel = b.shape(weight)
    if groups < 1 or not (b.sizes.match(x.shape[1], per_group * groups) and b.sizes.match(outputs % groups, 0)):
        raise _misfit(x, weight, groups, "outputs, channels / groups")
    _check_bias(b, bias, outputs)
    taps = dims.product(kernel)
    if groups > 1 and outputs == groups and per_group == 1:
        is_small = isinstance(taps, int) and 0 < taps <= _MOST_SUMMED_TAPS
        if not is_small and place_of_channels(b, x) == 1 and _has_long_rows(x, axes):
            return _direct(b, x, weight, bias, axes, groups)
        # Strided taps that miss the padding would each be taken from the old layout, and transposed apart.
        turns = place_of_channels(b, x) != 1 and not _has_channels_last(x)
        is_split = turns and any(axis.stride > 1 and (axis.before, axis.after) != (0, 0) for axis in axes)
        return (_depthwise if is_small and not is_split else _long_depthwise)(b, x, weight, bias, axes)
    is_constant, width = source_of(weight, Kind.VIEW).constant is not None, outputs // groups
    is_narrow = _is_narrow(b, x, width, taps, groups) and all(n.stride == 1 for n in axes)
    # Its gradients are slower than a product's, so this form is for constant weights.
    may_keep_planes = groups > 1 if is_narrow else not _has_channels_last(x)
    if is_constant and may_keep_planes and _suits_planes(b, x, width, axes, groups):
        return _direct(b, x, weight, bias, axes, groups)
    if _is_stored(weight) and is_narrow and (is_constant or taps != 1):  # with one tap, a plain product trains faster
        return _product_first(b, x, weight, bias, axes, groups)
    if b.sizes.at_least(_MOST_DIRECT_OUTPUTS, width) and taps != 1 and _is_stored(weight) and _has_long_rows(x, axes):
        return _direct(b, x, weight, bias, axes, groups)
    # With the groups outermost, as a batch is, the taps of one group along the last axis lie side by side.
    batch, _, *spatial = x.shape
    apart = b.swap_axes(b.reshape(x, (batch, groups, per_group, *spatial)), 0, 1)
    patches = windows(b, x if groups == 1 else b.reshape(apart, (groups * batch, per_group, *spatial)), axes)
    places, depth = (batch, *patches.shape[1 : 1 + len(axes)]), taps * per_group
    matrices = b.transpose(b.reshape(weight, (groups, width, per_group, taps)), (0, 3, 2, 1))
    rows = b.move_axis(b.reshape(patches, (groups, *places, depth)), 0, -2)
    y = _grouped_product(b, rows, b.reshape(matrices, (groups, depth, width)))
    return _finished(b, y, bias, x)


def _is_narrow(b: Builder, x: Value, width: Dim, taps: Dim, groups: int) -> bool:
    """Whether vectors should run along the positions. With one group that saves no transposes, and so pays less."""
    if not (isinstance(width, int) and isinstance(taps, int) and 0 < width * taps <= _MOST_PARTIAL_SUMS):
        return False
    if groups > 1:
        return width <= _MOST_NARROW_OUTPUTS
    return width < _FULL_VECTOR and taps > 1 and not b.sizes.at_least(_FULL_VECTOR - 1, dims.product(x.shape[2:]))


def _suits_planes(b: Builder, x: Value, width: Dim, axes: Sequence[Sliding], groups: int) -> bool:
    """Whether to keep the channels first, as a product of `width` columns would lose to idle lanes and transposes."""
    positions = dims.product(length // axis.stride for length, axis in zip(x.shape[2:], axes, strict=True))
    has_many = isinstance(positions, int) and positions > 2 * _SHORT_ROW and axes[-1].stride <= 2
    is_few = b.sizes.at_least(_SHORT_ROW if groups == 1 else _MOST_GROUPED_OUTPUTS, width)
    return has_many and is_few


def _has_long_rows(x: Value, axes: Sequence[Sliding]) -> bool:
    """Whether `_direct` would fill its vectors, and load them cheaply. A stream's blocks may be of any length."""
    row = dims.product(x.shape[2:]) if _is_one_row(x, axes) else x.shape[-1] // axes[-1].stride
    return axes[-1].stride <= 2 and isinstance(row, int) and row > 2 * _SHORT_ROW


def _is_one_row(x: Value, axes: Sequence[Sliding]) -> bool:
    return len(axes) == 2 and all(n.stride == 1 for n in axes) and isinstance(dims.product(x.shape[2:]), int)


def _direct(b: Builder, x: Value, weight: Value, bias: Value | None, axes: Sequence[Sliding], groups: int) -> Value:
    """A reduction for each output channel, with vectors along the positions.

    With no stride, an image is one long row. Windows that wrap around its edge are computed too, and dropped. With a
    stride, short rows would leave lanes idle, so what each tap meets is copied into one row if several outputs read it.
    """
    (outputs, per_group, *kernel), wide, rank = b.shape(weight), computation_dtype(x.dtype), len(axes)
    whole = padded(b, b.cast(x, wide), axes, 2)
    batch, _, *spatial = whole.shape
    counts = [axis.positions(length) for axis, length in zip(axes, spatial, strict=True)]
    if is_one_row := _is_one_row(whole, axes):
        (down, across), width = axes, dims.evaluate(spatial[1], {})
        row = b.reshape(whole, (batch, groups, 1, per_group, spatial[0] * width))
        shifted = _window(b, row, 4, Sliding(length := counts[0] * width, down.dilation * width), down.size)
        patches = b.transpose(_window(b, shifted, 5, across, across.positions(length)), (0, 1, 2, 5, 3, 4, 6))
    else:
        patches = _slid(b, b.reshape(whole, (batch, groups, 1, per_group, *spatial)), axes, 4)
        patches = b.transpose(patches, (0, 1, 2, *range(4, patches.rank, 2), *range(3, patches.rank, 2)))
        is_reused = rank > 1 and not b.sizes.at_least(_MOST_UNCOPIED_OUTPUTS, outputs // groups)
        if is_reused and isinstance(count := dims.product(counts), int) and b.sizes.at_least(_LONG_ROW, counts[-1]):
            by_tap = b.transpose(patches, (0, 1, 2, *range(3 + rank, patches.rank), *range(3, 3 + rank)))
            patches = b.move_axis(b.reshape(by_tap, (batch, groups, 1, per_group, *kernel, count)), -1, 3)
    between = [1] * (patches.rank - rank - 4)
    weights = b.reshape(b.cast(weight, wide), (groups, outputs // groups, *between, per_group, *kernel))
    y = b.reduce_sum(b.mul(patches, weights), range(-rank - 1, 0))
    y = _window(b, y, 3, Sliding(counts[1], width), counts[0]) if is_one_row else y
    y = b.reshape(y, (batch, outputs, *counts))
    return b.cast(b.add(y, b.reshape(b.cast(bias, wide), (outputs, *[1] * rank))) if bias else y, x.dtype)


def _long_depthwise(b: Builder, x: Value, weight: Value, bias: Value | None, axes: Sequence[Sliding]) -> Value:
    wide = computation_dtype(x.dtype)
    weights = b.move_axis(b.squeeze(b.cast(weight, wide), 1), 0, -1)
    terms = b.mul(windows(b, b.cast(x, wide), axes), weights)
    return _finished(b, b.reduce_sum(terms, range(1 + len(axes), terms.rank - 1)), bias, x)


def _depthwise(b: Builder, x: Value, weight: Value, bias: Value | None, axes: Sequence[Sliding]) -> Value:
    wide, channels, place = computation_dtype(x.dtype), x.shape[1], place_of_channels(b, x)
    by_channel = splice((1,) * x.rank, place, channels)[1:]
    first, weights = 2 if place == 1 else 1, b.reshape(b.cast(weight, wide), (channels, dims.product(weight.shape[1:])))
    shifted = _taps(b, padded(b, b.move_axis(b.cast(x, wide), 1, place), axes, first), axes, first)
    terms = [b.mul(part, b.reshape(b.index(weights, 1, tap), by_channel)) for tap, part in enumerate(shifted)]
    terms += [b.reshape(b.cast(bias, wide), by_channel)] if bias else []
    return b.move_axis(b.cast(functools.reduce(b.add, terms), x.dtype), place, 1)


def _product_first(
    b: Builder, x: Value, weight: Value, bias: Value | None, axes: Sequence[Sliding], groups: int
) -> Value:
    """One product gives what every tap makes of every position, and vectors run along the positions."""
    (outputs, per_group, *kernel), wide = b.shape(weight), computation_dtype(x.dtype)
    whole, taps, width = padded(b, x, axes, 2), dims.product(kernel), outputs // groups
    (batch, _, *spatial), shape = whole.shape, (groups, taps * width, per_group)
    matrices = b.move_axis(b.reshape(weight, (groups, width, per_group, taps)), 3, 1)
    matrices = b.broadcast(b.reshape(matrices, shape), (batch, *shape))
    y = b.matmul(matrices, b.reshape(whole, (batch, groups, per_group, dims.product(spatial))), wide)
    shifted = _taps(b, b.reshape(y, (batch, groups, taps, width, *spatial)), axes, 4)
    y = functools.reduce(b.add, (b.index(part, 2, tap) for tap, part in enumerate(shifted)))
    y = b.add(y, b.reshape(b.cast(bias, wide), (groups, width, *[1] * len(axes)))) if bias else y
    return b.reshape(b.cast(y, x.dtype), (batch, outputs, *y.shape[3:]))


def _is_stored(weight: Value) -> bool:
    """Weights that are computed may be dequantised bytes, which only a product's right operand keeps."""
    node = source_of(weight, Kind.VIEW).producer
    return node is None or not node.operands


def _taps(b: Builder, x: Value, axes: Sequence[Sliding], first: int) -> list[Value]:
    """For each element of the kernel in order, what it meets of a padded tensor. The axes start at `first`."""
    parts = [x]
    for index, axis in enumerate(axes, first):
        count, starts = axis.positions(x.shape[index]), range(dims.evaluate(axis.size, {}))
        parts = [b.slice(part, index, tap * axis.dilation, count, axis.stride) for part in parts for tap in starts]
    return parts


def place_of_channels(b: Builder, x: Value) -> int:
    """For work on each channel alone. Vectors run along the channels if they are last already, or if rows are short."""
    return x.rank - 1 if _has_channels_last(x) or b.sizes.at_least(_SHORT_ROW, x.shape[-1]) else 1


def _has_channels_last(x: Value) -> bool:
    """Whether it comes, through ops that keep a layout, from the transpose that ends another layer."""
    while (node := x.producer) and (node.op.kind is Kind.ELEMENTWISE or node.op in (ops.SLICE, ops.CONCAT)):
        x = max(node.operands, key=lambda y: (y.rank, y.producer is None or y.producer.op is not ops.BROADCAST))
    return node is not None and node.op is ops.TRANSPOSE and node.attrs["perm"][1] == x.rank - 1


def conv_transpose(
    b: Builder, x: Value, weight: Value, bias: Value | None, axes: Sequence[Sliding], groups: int = 1
) -> Value:
    """`weight` is [channels, outputs / groups, kernel...]. Here the padding is cut from the result.

    With no stride, it is a convolution with the kernel reversed, and with a short one, several of those interleaved.
    Otherwise one product gives each position's whole patch, and the patches are added where they overlap.
    """
    channels, per_group, *kernel = b.shape(weight)
    if groups < 1 or not (b.sizes.match(x.shape[1], channels) and b.sizes.match(channels % groups, 0)):
        raise _misfit(x, weight, groups, "channels, outputs / groups")
    _check_bias(b, bias, groups * per_group)
    taps, depth = dims.product(kernel), channels // groups
    for axis, count in zip(axes, x.shape[2:], strict=True):
        if not b.sizes.assume_at_least(length := axis.spread(count), 0):
            raise IRError(f"the padding is cut from the result, which would leave {length} elements; use less")
    full = [replace(n, before=n.span - 1 - n.before, after=n.span - 1 - n.after, may_be_empty=True) for n in axes]
    if all(axis.stride == 1 and b.sizes.at_least(dims.minimum(axis.before, axis.after), 0) for axis in full):
        flipped = b.slice(b.reshape(weight, (groups, depth, per_group, taps)), 3, taps - 1, taps, -1)
        return conv(
            b, x, b.reshape(b.swap_axes(flipped, 1, 2), (groups * per_group, depth, *kernel)), bias, full, groups
        )
    is_shallow = b.sizes.at_least(_MOST_INPUTS_FOR_AN_OUTPUT * per_group, depth)
    if is_shallow and _is_stored(weight) and (y := _by_phases(b, x, weight, bias, axes, groups)):
        return y
    pointwise = b.transpose(b.reshape(weight, (groups, depth, per_group, taps)), (0, 3, 2, 1))
    pointwise = b.reshape(pointwise, (groups * taps * per_group, depth, *[1] * len(axes)))
    wide = computation_dtype(x.dtype)
    y = b.move_axis(conv(b, b.cast(x, wide), b.cast(pointwise, wide), None, [Sliding(1)] * len(axes), groups), 1, -1)
    places = y.shape[:-1]
    y = b.swap_axes(b.reshape(y, (*places, groups, taps, per_group)), -3, -2)
    y = b.reshape(y, (*places, *kernel, groups * per_group))
    for index, axis in enumerate(axes, 1):
        y, count = b.move_axis(y, len(places), index + 1), places[index]
        if axis.span == axis.size == axis.stride and b.sizes.at_least(dims.minimum(axis.before, axis.after), 0):
            y = b.reshape(y, splice(splice(y.shape, index + 1), index, count * axis.size))
            y = b.slice(y, index, axis.before, axis.spread(count))
            continue
        starts = b.sub(b.mul(b.iota(count), axis.stride), b.dim(axis.before))
        targets = b.add(b.expand_dims(starts, 1), b.mul(b.iota(axis.size), axis.dilation))
        empty = b.full(splice(splice(y.shape, index + 1), index, axis.spread(count)), 0, y.dtype)
        y = b.scatter(empty, targets, y, index, add=True)
    return _finished(b, y, bias, x)


def _by_phases(
    b: Builder, x: Value, weight: Value, bias: Value | None, axes: Sequence[Sliding], groups: int
) -> Value | None:
    """With a stride of s, every s-th result needs only every s-th tap. None where that does not apply or pay."""
    index = next((n for n, axis in enumerate(axes) if axis.stride > 1), None)
    if index is None or math.prod(axis.stride for axis in axes) > _MOST_PHASES:
        return None
    axis, place, count = axes[index], 2 + index, x.shape[2 + index]
    stride, size, before, length = axis.stride, axis.size, axis.before, axis.spread(count)
    if not (isinstance(length, int) and isinstance(size, int) and isinstance(before, int)):
        return None
    if axis.dilation > 1 or size < stride or length <= stride:
        return None
    each, phases = -(-length // stride), []
    for skipped, first in (divmod(before + phase, stride) for phase in range(stride)):
        taps = len(range(first, size, stride))
        # Inputs that reach no result are left out, so that the phase is a plain convolution.
        unused = max(skipped - (taps - 1), 0)
        used = b.slice(x, place, unused, dims.maximum(dims.minimum(count, skipped + each) - unused, 0))
        own = Sliding(taps, before=skipped - unused, after=used.shape[place] + taps - 1 - (skipped - unused) - each)
        part = b.slice(weight, place, first, taps, stride)
        phases.append(conv_transpose(b, used, part, bias, [*axes[:index], own, *axes[index + 1 :]], groups))
    channels = x.rank - 1 if _has_channels_last(phases[0]) else 1
    place -= channels > 1
    y = b.stack([b.move_axis(phase, 1, channels) for phase in phases], place + 1)
    y = b.reshape(y, (*y.shape[:place], each * stride, *y.shape[place + 2 :]))
    return b.move_axis(b.slice(y, place, 0, length), channels, 1)


def _misfit(x: Value, weight: Value, groups: int, layout: str) -> IRError:
    return IRError(
        f"the weights, {weight.type}, do not fit the input, {x.type}, in {groups} groups; "
        f"they must be [{layout}, kernel...], and the groups must divide both the channels and the outputs"
    )


def _check_bias(b: Builder, bias: Value | None, outputs: Dim) -> None:
    if bias and not b.sizes.match_shapes(bias.shape, (outputs,)):
        raise IRError(f"the bias is {bias.type}, but there are {outputs} output channels; give one for each")


def _grouped_product(b: Builder, rows: Value, matrices: Value) -> Value:
    """[..., G, K] x [G, K, N] -> [..., G*N], in float32 at least."""
    (groups, depth, width), places, wide = matrices.shape, rows.shape[:-2], computation_dtype(rows.dtype)
    if groups == 1:
        return b.matmul(b.squeeze(rows, -2), b.squeeze(matrices, 0), wide)
    if depth == 1:
        weights = b.cast(b.transpose(b.squeeze(matrices, 1)), wide)
        return b.reshape(
            b.swap_axes(b.mul(b.cast(b.swap_axes(rows, -2, -1), wide), weights), -2, -1), (*places, groups * width)
        )
    if width == 1:
        # Depthwise. A product of one column would leave most of each vector idle, so the groups fill it.
        weights = b.transpose(b.squeeze(matrices, 2))
        return b.reduce_sum(b.mul(b.cast(b.swap_axes(rows, -2, -1), wide), b.cast(weights, wide)), -2)
    by_group = b.swap_axes(b.reshape(rows, (dims.product(places), groups, depth)), 0, 1)
    return b.reshape(b.swap_axes(b.matmul(by_group, matrices, wide), 0, 1), (*places, groups * width))


def _finished(b: Builder, y: Value, bias: Value | None, x: Value) -> Value:
    y = b.add(y, b.cast(bias, y.dtype)) if bias else y
    return b.move_axis(b.cast(y, x.dtype), -1, 1)
