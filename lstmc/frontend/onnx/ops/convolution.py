"""Convolution and pooling, over any number of spatial axes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Literal

from lstmc.errors import Error
from lstmc.frontend.library import arithmetic, convolution, pooling, reductions
from lstmc.frontend.library.convolution import Sliding
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import INT64

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = Sequence[int]


def sliding(
    x: Value, kernel: Sequence[Dim], strides: Ints, dilations: Ints, pads: Ints, auto: AutoPad
) -> list[Sliding]:
    """Each spatial axis, with its explicit padding."""
    rank = x.rank - 2
    if auto != "NOTSET" and any(pads):
        raise Error(f"it has both pads and auto_pad={auto}")
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if rank < 1 or not len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank:
        raise Error(f"its kernel, strides, dilations and pads do not fit the spatial axes of {x.type}")
    if min(*strides, *dilations, *(size for size in kernel if isinstance(size, int))) < 1 or min(pads) < 0:
        raise Error("its kernel, strides and dilations must be positive, and its pads not negative")
    return [Sliding(*axis) for axis in zip(kernel, strides, dilations, pads, pads[rank:], strict=False)]


def auto_padded(b: OnnxBuilder, x: Value, axes: list[Sliding], auto: AutoPad) -> list[Sliding]:
    return convolution.same_padded(b, x, axes, odd_last=auto == "SAME_UPPER") if auto.startswith("SAME") else axes


def _kernel(b: OnnxBuilder, weight: Value, declared: Ints) -> Sequence[Dim]:
    if declared and not b.sizes.match_shapes(weight.shape[2:], tuple(declared)):
        raise Error(f"kernel_shape is {declared}, but the weights are {weight.type}")
    return b.shape(weight)[2:]


@operator("Conv")
def conv(
    b: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    axes = sliding(x, _kernel(b, weight, kernel_shape), strides, dilations, pads, auto_pad)
    return convolution.conv(b, x, weight, bias, auto_padded(b, x, axes, auto_pad), group)


@operator("ConvTranspose")
def conv_transpose(
    b: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    axes = sliding(x, _kernel(b, weight, kernel_shape), strides, dilations, pads, auto_pad)
    extras, lengths = output_padding or [0] * len(axes), b.shape(x)[2:]
    wanted: Sequence[Dim] = output_shape[-len(axes) :]
    if not wanted and auto_pad.startswith("SAME"):
        wanted = [length * axis.stride for length, axis in zip(lengths, axes, strict=True)]
    if len(extras) != len(axes) or len(wanted) not in (0, len(axes)):
        raise Error(f"its output_padding and output_shape do not fit the spatial axes of {x.type}")
    for index, (axis, extra, length) in enumerate(zip(axes, extras, lengths, strict=True)):
        if wanted:
            total = (length - 1) * axis.stride + axis.span + extra - wanted[index]
            cut = axis.centred(dims.maximum(total, 0), odd_last=auto_pad == "SAME_UPPER").before
            axis = dataclasses.replace(axis, before=cut, after=total - cut)
        axes[index] = dataclasses.replace(axis, after=axis.after - extra)
    return convolution.conv_transpose(b, x, weight, bias, axes, group)


def _pool_axes(b: OnnxBuilder, x: Value, axes: list[Sliding], auto: AutoPad, ceil_mode: int) -> list[Sliding]:
    return pooling.rounded_up(b, x, axes) if ceil_mode and auto == "NOTSET" else axes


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
def max_pool(
    b: OnnxBuilder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> list[Value]:
    axes = auto_padded(b, x, sliding(x, kernel_shape, strides, dilations, pads, auto_pad), auto_pad)
    axes = _pool_axes(b, x, axes, auto_pad, ceil_mode)
    largest = pooling.pool(b, ops.REDUCE_MAX, x, axes)
    return [largest, _largest_indices(b, x, axes, bool(storage_order))] if any(b.wanted[1:]) else [largest]


@operator("AveragePool", widen=True, limits="not `ceil_mode`, `count_include_pad` and `dilations` all at once")
def average_pool(
    b: OnnxBuilder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    padded = auto_padded(b, x, sliding(x, kernel_shape, strides, dilations, pads, auto_pad), auto_pad)
    axes = _pool_axes(b, x, padded, auto_pad, ceil_mode)
    if count_include_pad and axes != padded and max(dilations, default=1) > 1:
        raise Error("runtimes disagree on the divisor for ceil_mode with count_include_pad and dilations; drop one")
    return pooling.average(b, x, padded, axes, count_padding=bool(count_include_pad))


def _root(b: OnnxBuilder, total: Value, p: int) -> Value:
    if p < 1:
        raise Error(f"p is {p}, but must be positive")
    return arithmetic.norm_root(b, total, p)


@operator("LpPool", widen=True)
def lp_pool(
    b: OnnxBuilder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    axes = auto_padded(b, x, sliding(x, kernel_shape, strides, dilations, pads, auto_pad), auto_pad)
    axes = _pool_axes(b, x, axes, auto_pad, ceil_mode)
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
