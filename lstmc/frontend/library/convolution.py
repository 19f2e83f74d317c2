"""Convolutions as matrix products over windows. Tensors come and go as [batch, channels, spatial axes...].

Inside, the channels are last, so that a product reads and writes whole rows. The transposes between one
layer and the next cancel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lstmc.errors import IRError
from lstmc.ir.building.builder import Builder
from lstmc.ir.graph import Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.types import computation_dtype


@dataclass(frozen=True)
class Sliding:
    """How a kernel moves along one spatial axis, and the padding at each end."""

    size: Dim
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    @property
    def span(self) -> Dim:
        return (self.size - 1) * self.dilation + 1

    def centred(self, total: Dim, *, odd_last: bool = True) -> Sliding:
        """With `total` elements of padding, shared between the ends."""
        before = total // 2 if odd_last else total - total // 2
        return replace(self, before=before, after=total - before)


def windows(b: Builder, x: Value, axes: Sequence[Sliding], fill: float = 0) -> Value:
    """[N, C, spatial...] -> [N, positions..., kernel..., C]"""
    x = b.move_axis(x, 1, -1)
    for index, axis in enumerate(axes, 1):
        x = b.pad(x, index, axis.before, axis.after, fill)
        if not b.sizes.assume_at_least(length := x.shape[index], axis.span):
            raise IRError(f"the kernel spans {axis.span} elements, but a padded axis has only {length}; pad it more")
    for index, axis in enumerate(axes):
        x = b.window(x, 1 + 2 * index, axis.size, axis.stride, axis.dilation)
    last = x.rank - 1
    return b.transpose(x, (0, *range(1, last, 2), *range(2, last, 2), last))


def conv(b: Builder, x: Value, weight: Value, bias: Value | None, axes: Sequence[Sliding], groups: int = 1) -> Value:
    """`weight` is [outputs, channels / groups, kernel...]."""
    outputs, per_group, *kernel = b.shape(weight)
    if groups < 1 or not (b.sizes.match(x.shape[1], per_group * groups) and b.sizes.match(outputs % groups, 0)):
        raise _misfit(x, weight, groups, "outputs, channels / groups")
    patches = windows(b, x, axes)
    places, taps = patches.shape[: 1 + len(axes)], dims.product(kernel)
    patches = b.swap_axes(b.reshape(patches, (*places, taps, groups, per_group)), -3, -2)
    matrices = b.transpose(b.reshape(weight, (groups, outputs // groups, per_group, taps)), (0, 3, 2, 1))
    depth = taps * per_group
    y = _grouped_product(
        b, b.reshape(patches, (*places, groups, depth)), b.reshape(matrices, (groups, depth, outputs // groups))
    )
    return _finished(b, y, bias, x)


def conv_transpose(
    b: Builder, x: Value, weight: Value, bias: Value | None, axes: Sequence[Sliding], groups: int = 1
) -> Value:
    """`weight` is [channels, outputs / groups, kernel...]. Here the padding is cut from the result.

    One product gives each position's whole patch, and the patches are added where they overlap.
    """
    channels, per_group, *kernel = b.shape(weight)
    if groups < 1 or not (b.sizes.match(x.shape[1], channels) and b.sizes.match(channels % groups, 0)):
        raise _misfit(x, weight, groups, "channels, outputs / groups")
    rows = b.move_axis(x, 1, -1)
    places, taps, depth = rows.shape[:-1], dims.product(kernel), channels // groups
    matrices = b.swap_axes(b.reshape(weight, (groups, depth, per_group, taps)), 2, 3)
    y = _grouped_product(
        b, b.reshape(rows, (*places, groups, depth)), b.reshape(matrices, (groups, depth, taps * per_group))
    )
    y = b.swap_axes(b.reshape(y, (*places, groups, taps, per_group)), -3, -2)
    y = b.reshape(y, (*places, *kernel, groups * per_group))
    for index, axis in enumerate(axes, 1):
        y, count = b.move_axis(y, len(places), index + 1), places[index]
        starts = b.sub(b.mul(b.iota(count), axis.stride), b.dim(axis.before))
        targets = b.add(b.expand_dims(starts, 1), b.mul(b.iota(axis.size), axis.dilation))
        length = (count - 1) * axis.stride + axis.span - axis.before - axis.after
        if not b.sizes.assume_at_least(length, 0):
            raise IRError(f"the padding is cut from the result, which would leave {length} elements; use less")
        empty = b.full(splice(splice(y.shape, index + 1), index, length), 0, y.dtype)
        y = b.scatter(empty, targets, y, index, add=True)
    return _finished(b, y, bias, x)


def _misfit(x: Value, weight: Value, groups: int, layout: str) -> IRError:
    return IRError(
        f"the weights, {weight.type}, do not fit the input, {x.type}, in {groups} groups; "
        f"they must be [{layout}, kernel...], and the groups must divide both the channels and the outputs"
    )


def _grouped_product(b: Builder, rows: Value, matrices: Value) -> Value:
    """[..., G, K] x [G, K, N] -> [..., G*N], in float32 at least."""
    (groups, depth, width), places, wide = matrices.shape, rows.shape[:-2], computation_dtype(rows.dtype)
    if groups == 1:
        return b.matmul(b.squeeze(rows, -2), b.squeeze(matrices, 0), wide)
    if width == 1:
        # Depthwise. A product of one column would leave most of each vector idle, so the groups fill it.
        weights = b.transpose(b.squeeze(matrices, 2))
        return b.reduce_sum(b.mul(b.cast(b.swap_axes(rows, -2, -1), wide), b.cast(weights, wide)), -2)
    by_group = b.swap_axes(b.reshape(rows, (dims.product(places), groups, depth)), 0, 1)
    return b.reshape(b.swap_axes(b.matmul(by_group, matrices, wide), 0, 1), (*places, groups * width))


def _finished(b: Builder, y: Value, bias: Value | None, x: Value) -> Value:
    if bias:
        if not b.sizes.match_shapes(bias.shape, y.shape[-1:]):
            raise IRError(f"the bias is {bias.type}, but there are {y.shape[-1]} output channels; give one for each")
        y = b.add(y, b.cast(bias, y.dtype))
    return b.move_axis(b.cast(y, x.dtype), -1, 1)
