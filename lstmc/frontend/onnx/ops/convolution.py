"""Convolution and pooling, over any number of spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from lstmc.errors import Error
from lstmc.frontend.library import arithmetic, convolution, pooling, reductions
from lstmc.frontend.library.convolution import Sliding
from lstmc.frontend.library.rules import Group
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import INT64


@dataclass(frozen=True, kw_only=True)
class Windows(Group):
    """The attributes that say how a kernel slides over the spatial axes."""

    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET"
    dilations: Sequence[int] = ()
    kernel_shape: Sequence[int] = ()
    pads: Sequence[int] = ()
    strides: Sequence[int] = ()

    @property
    def is_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    @property
    def is_dilated(self) -> bool:
        return max(self.dilations, default=1) > 1

    def explicit(self, b: OnnxBuilder, x: Value, weight: Value | None = None) -> list[Sliding]:
        """Each spatial axis, with the padding that `pads` gives it."""
        if weight and self.kernel_shape and not b.sizes.match_shapes(weight.shape[2:], tuple(self.kernel_shape)):
            raise Error(f"kernel_shape is {self.kernel_shape}, but the weights are {weight.type}")
        if self.auto_pad != "NOTSET" and any(self.pads):
            raise Error(f"it has both pads and auto_pad={self.auto_pad}")
        rank, kernel = x.rank - 2, b.shape(weight)[2:] if weight else self.kernel_shape
        strides, dilations, pads = self.strides or [1] * rank, self.dilations or [1] * rank, self.pads or [0] * 2 * rank
        if rank < 1 or not len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank:
            raise Error(f"its kernel, strides, dilations and pads do not fit the spatial axes of {x.type}")
        if min(*strides, *dilations, *(size for size in kernel if isinstance(size, int))) < 1 or min(pads) < 0:
            raise Error("its kernel, strides and dilations must be positive, and its pads not negative")
        return [Sliding(*axis) for axis in zip(kernel, strides, dilations, pads, pads[rank:], strict=False)]

    def padded(self, b: OnnxBuilder, x: Value, weight: Value | None = None) -> list[Sliding]:
        """Each spatial axis, with the padding that `pads` or `auto_pad` gives it."""
        axes = self.explicit(b, x, weight)
        return convolution.same_padded(b, x, axes, odd_last=self.auto_pad == "SAME_UPPER") if self.is_same else axes

    def pooled(self, b: OnnxBuilder, x: Value, ceil_mode: int) -> list[Sliding]:
        """As `padded`, with room for a last partial window if `ceil_mode` asks for it."""
        axes = self.padded(b, x)
        return pooling.rounded_up(b, x, axes) if ceil_mode and self.auto_pad == "NOTSET" else axes


@dataclass(frozen=True, kw_only=True)
class Kernels(Windows):
    """The attributes of a convolution."""

    group: int = 1


@operator("Conv")
def conv(b: OnnxBuilder, x: Value, weight: Value, bias: Value | None = None, *, windows: Kernels) -> Value:
    return convolution.conv(b, x, weight, bias, windows.padded(b, x, weight), windows.group)


@operator("ConvTranspose")
def conv_transpose(
    b: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    windows: Kernels,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Value:
    axes = windows.explicit(b, x, weight)
    extras, lengths = output_padding or [0] * len(axes), b.shape(x)[2:]
    wanted: Sequence[Dim] = output_shape[-len(axes) :]
    if not wanted and windows.is_same:
        wanted = [length * axis.stride for length, axis in zip(lengths, axes, strict=True)]
    if len(extras) != len(axes) or len(wanted) not in (0, len(axes)):
        raise Error(f"its output_padding and output_shape do not fit the spatial axes of {x.type}")
    for index, (axis, extra, length) in enumerate(zip(axes, extras, lengths, strict=True)):
        if wanted:
            total = (length - 1) * axis.stride + axis.span + extra - wanted[index]
            cut = axis.centred(dims.maximum(total, 0), odd_last=windows.auto_pad == "SAME_UPPER").before
            axis = replace(axis, before=cut, after=total - cut)
        axes[index] = replace(axis, after=axis.after - extra)
    return convolution.conv_transpose(b, x, weight, bias, axes, windows.group)


def _largest_indices(b: OnnxBuilder, x: Value, axes: list[Sliding], column_major: bool) -> Value:
    """Where in the whole of `x` each window has its first largest element."""
    spatial, (_, place) = x.shape[2:], pooling.first_largest(b, x, axes)
    if column_major:
        rest, place = place, b.constant(0, INT64)
        for size in map(b.dim, reversed(spatial)):
            place, rest = b.add(b.mul(place, size), b.rem(rest, size)), b.div(rest, size)
    planes = b.reshape(b.iota(x.shape[0] * x.shape[1]), (*x.shape[:2], *[1] * len(axes)))
    return b.add(b.mul(planes, b.dim(dims.product(spatial))), place)


@operator("MaxPool")
def max_pool(b: OnnxBuilder, x: Value, *, windows: Windows, ceil_mode: int = 0, storage_order: int = 0) -> list[Value]:
    axes = windows.pooled(b, x, ceil_mode)
    largest = pooling.pool(b, ops.REDUCE_MAX, x, axes)
    return [largest, _largest_indices(b, x, axes, bool(storage_order))] if any(b.wanted[1:]) else [largest]


@operator("AveragePool", widen=True, limits="not `ceil_mode`, `count_include_pad` and `dilations` all at once")
def average_pool(
    b: OnnxBuilder, x: Value, *, windows: Windows, ceil_mode: int = 0, count_include_pad: int = 0
) -> Value:
    padded, axes = windows.padded(b, x), windows.pooled(b, x, ceil_mode)
    if count_include_pad and axes != padded and windows.is_dilated:
        raise Error("runtimes disagree on the divisor for ceil_mode with count_include_pad and dilations; drop one")
    return pooling.average(b, x, padded, axes, count_padding=bool(count_include_pad))


def _root(b: OnnxBuilder, total: Value, p: int) -> Value:
    if p < 1:
        raise Error(f"p is {p}, but must be positive")
    return arithmetic.norm_root(b, total, p)


@operator("LpPool", widen=True)
def lp_pool(b: OnnxBuilder, x: Value, *, windows: Windows, ceil_mode: int = 0, p: int = 2) -> Value:
    axes = windows.pooled(b, x, ceil_mode)
    return _root(b, pooling.pool(b, ops.REDUCE_SUM, b.pow(b.abs(x), p), axes), p)


@operator("GlobalAveragePool", widen=True)
def global_average_pool(b: OnnxBuilder, x: Value) -> Value:
    return reductions.mean(b, x, range(2, x.rank), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(b: OnnxBuilder, x: Value) -> Value:
    return b.reduce_max(x, range(2, x.rank), keepdims=True)


@operator("GlobalLpPool", widen=True)
def global_lp_pool(b: OnnxBuilder, x: Value, *, p: int = 2) -> Value:
    return _root(b, b.reduce_sum(b.pow(b.abs(x), p), range(2, x.rank), keepdims=True), p)
