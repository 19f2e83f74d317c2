"""Products, convolutions and pools, in floats, with integer weights only, or wholly in integers.

With integer weights only, LiteRT quantises each row of the input by its own range, and so does this.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.library import convolution, movement, pooling, products
from lstmc.frontend.library.convolution import Sliding
from lstmc.frontend.library.quantisation import centred, quantise_by_range, shaped_like
from lstmc.frontend.library.rules import Group
from lstmc.frontend.tflite.builder import Operand, TfliteBuilder
from lstmc.frontend.tflite.file import Quantisation
from lstmc.frontend.tflite.ops.arithmetic import clamped
from lstmc.frontend.tflite.table import operator
from lstmc.ir import Value, ops
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import FLOAT32, INT32, Array, is_float
from lstmc.passes.precision.integers import QuantisedOperand, integer_product
from lstmc.passes.precision.quantize import scaled_product
from lstmc.passes.precision.scaling import quantize_rows

_SAME, _VALID = 0, 1


@dataclass(frozen=True, kw_only=True)
class ProductOptions(Group):
    asymmetric_quantize_inputs: bool = False


@dataclass(frozen=True, kw_only=True)
class LayerOptions(ProductOptions):
    fused_activation_function: int = 0


def joined(b: TfliteBuilder, matrices: Sequence[Operand]) -> Operand:
    """Join matrices of `[outputs, inputs]` into one, with a scale for each output if they are quantised."""
    first = matrices[0]
    whole = b.concat([b.ranked(w.value, 2, "a matrix of weights") for w in matrices])
    if is_float(whole.dtype):
        return Operand(whole, first.tensor)
    scales = [_by_output(w, w.quantisation.scale) for w in matrices]
    zeros = [_by_output(w, w.quantisation.zero) for w in matrices]
    return Operand(whole, replace(first.tensor, quantisation=Quantisation(np.concat(scales), np.concat(zeros))))


def _by_output(weights: Operand, parameter: Array) -> Array:
    count = weights.value.shape[0]
    if not isinstance(count, int) or parameter.shape not in ((), (count, 1)):
        raise Error(f"the weights {weights.tensor.name!r} need one scale, or one for each of a fixed number of outputs")
    return np.broadcast_to(parameter, (count, 1))


def linear(b: TfliteBuilder, x: Operand, weights: Operand, bias: Operand | None, options: ProductOptions) -> Value:
    """Return `x @ weights.T + bias` as floats, for weights from `joined`."""
    if is_float(weights.value.dtype) or not is_float(x.value.dtype):
        return _affine(b, x, weights, bias, lambda x, w: b.matmul(x, b.transpose(w)))
    matrix, scales = b.transpose(weights.signed(b)), b.constant(weights.quantisation.scale[:, 0])
    if not b.sizes.match_shapes(x.value.shape[-1:], matrix.shape[:1]):
        raise Error(f"its input is {x.value.type}, but its weights take {matrix.shape[0]} features")
    if options.asymmetric_quantize_inputs:
        steps, row_scales, zeros = quantise_by_range(b, x.value, -1)
        sums = integer_product(b, QuantisedOperand(steps, b.cast(zeros, INT32)), QuantisedOperand(matrix))
        y = b.mul(b.mul(sums, scales), row_scales)
    else:
        y = scaled_product(b, x.value, QuantisedOperand(matrix), scales)
    return _biased(b, y, bias and bias.real(b))


def _affine(
    b: TfliteBuilder, x: Operand, weights: Operand, bias: Operand | None, product: Callable[[Value, Value], Value]
) -> Value:
    """Apply a product whose outputs are along its last axis. An integer bias counts in the steps of its sums."""
    if is_float(weights.value.dtype):
        return _biased(b, product(x.value, weights.value), bias and bias.real(b))
    scales = b.constant(weights.quantisation.scale.ravel())
    if is_float(x.value.dtype):
        steps, scale = _quantised_images(b, x.value, weights)
        sums = product(steps, centred(b, weights.signed(b), None))
        return _biased(b, b.mul(b.mul(sums, scales), scale), bias and bias.real(b))
    if x.quantisation.scale.size > 1 or (bias and is_float(bias.value.dtype)):
        raise Error("its input is in integers, so that needs a single scale, and its bias must be integers")
    sums = _biased(b, product(x.centred(b), weights.centred(b)), bias and b.cast(bias.value, FLOAT32))
    return shaped_like(b, b.mul(sums, b.mul(scales, b.constant(x.quantisation.scale))), sums)


def _quantised_images(b: TfliteBuilder, x: Value, weights: Operand) -> tuple[Value, Value]:
    """Return each image in steps from its zero point, and its scale. One of LiteRT's kernels has no zero point."""
    is_ungrouped = b.operator.kind == "CONV_2D" and x.shape[-1:] == weights.value.shape[-1:]
    if is_ungrouped and len(set(weights.quantisation.scale.flat)) == 1:
        steps, scale = quantize_rows(b, movement.reshape(b, x, (x.shape[0], -1)))
        return centred(b, b.reshape(steps, x.shape), None), b.expand_dims(scale, 1, 2)
    steps, scale, zero = quantise_by_range(b, x, None if x.shape[0] == 1 else range(1, x.rank))
    return centred(b, steps, zero), scale


def _biased(b: TfliteBuilder, y: Value, bias: Value | None) -> Value:
    return b.add(y, b.reshape(bias, y.shape[-1:])) if bias else y


@operator("FULLY_CONNECTED", takes="operands")
def fully_connected(
    b: TfliteBuilder,
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    *,
    options: LayerOptions,
    keep_num_dims: bool = False,
) -> Value:
    weights = joined(b, [weights])
    rows = x.value if keep_num_dims and x.value.rank else movement.reshape(b, x.value, (-1, weights.value.shape[1]))
    y = linear(b, x._replace(value=rows), weights, bias, options)
    return clamped(b, y, options.fused_activation_function)


@operator("BATCH_MATMUL", takes="operands")
def batch_matmul(
    b: TfliteBuilder, x: Operand, y: Operand, *, options: ProductOptions, adj_x: bool = False, adj_y: bool = False
) -> Value:
    left, right = (b.swap_axes(z.real(b), -1, -2) if adjoint else z.real(b) for z, adjoint in ((x, adj_x), (y, adj_y)))
    if is_float(x.value.dtype) and y.value.rank == 2 and y.tensor.quantisation and y.quantisation.scale.size == 1:
        weights = joined(b, [y._replace(value=y.value if adj_y else b.transpose(y.value))])
        return linear(b, x._replace(value=left), weights, None, options)
    return products.matmul(b, left, right)


@dataclass(frozen=True, kw_only=True)
class WindowOptions(Group):
    """The options of the layers whose kernel slides over an image."""

    padding: int = _SAME
    stride_w: int = 0
    stride_h: int = 0
    dilation_w_factor: int = 1
    dilation_h_factor: int = 1
    fused_activation_function: int = 0

    def axes(self, b: TfliteBuilder, image: Value, kernel: Sequence[Dim]) -> list[Sliding]:
        """Tell how a kernel of `[height, width]` moves over an image of `[batch, channels, height, width]`."""
        strides, dilations = (self.stride_h, self.stride_w), (self.dilation_h_factor, self.dilation_w_factor)
        is_positive = all(b.sizes.at_least(size, 1) for size in (*kernel, *strides, *dilations))
        if self.padding not in (_SAME, _VALID) or not is_positive:
            raise Error("its padding must be SAME or VALID, and its kernel, strides and dilations positive")
        axes = list(map(Sliding, kernel, strides, dilations))
        return convolution.same_padded(b, image, axes) if self.padding == _SAME else axes


def _channels_first(b: TfliteBuilder, x: Value, what: str = "the input") -> Value:
    return b.move_axis(b.ranked(x, 4, what), -1, 1)


def _check_convolution(b: TfliteBuilder, x: Operand, weights: Operand, output_axis: int) -> None:
    b.ranked(x.value, 4, "the input")
    if weights.tensor.quantisation and weights.quantisation.scale.ndim not in (0, 4 - output_axis):
        raise Error(f"the weights {weights.tensor.name!r} need one scale, or one for each output channel")


@operator("CONV_2D", "DEPTHWISE_CONV_2D", takes="operands")
def conv(
    b: TfliteBuilder, x: Operand, weights: Operand, bias: Operand | None = None, *, options: WindowOptions
) -> Value:
    """The weights are `[outputs, height, width, inputs]`, with the ends swapped if depthwise."""
    is_depthwise = b.operator.kind == "DEPTHWISE_CONV_2D"
    _check_convolution(b, x, weights, 3 if is_depthwise else 0)

    def product(x: Value, w: Value) -> Value:
        image, kernel = _channels_first(b, x), _channels_first(b, w, "the kernel")
        kernel = b.swap_axes(kernel, 0, 1) if is_depthwise else kernel
        channels, (_, taken, *sizes) = image.shape[1], b.shape(kernel)
        groups = b.sizes.simplify(channels // taken) if taken != 0 else 0
        axes = options.axes(b, image, sizes)
        y = convolution.conv(b, image, kernel, None, axes, groups if isinstance(groups, int) else 1)
        return b.move_axis(y, 1, -1)

    return clamped(b, _affine(b, x, weights, bias, product), options.fused_activation_function)


@operator("TRANSPOSE_CONV", takes="operands")
def transpose_conv(
    b: TfliteBuilder,
    shape: Operand,
    weights: Operand,
    x: Operand,
    bias: Operand | None = None,
    *,
    options: WindowOptions,
) -> Value:
    """It pads the start as the convolution from its result to its input would, and cuts the end to `shape`."""
    _, *lengths, _ = b.dims(shape.value, "the result's shape", 4)
    _check_convolution(b, x, weights, 0)

    def product(x: Value, w: Value) -> Value:
        image, kernel = _channels_first(b, x), b.swap_axes(_channels_first(b, w, "the kernel"), 0, 1)
        forward = options.axes(b, b.full((1, 1, *lengths), 0, x.dtype), b.shape(kernel)[2:])
        axes = [
            replace(axis, after=axis.after + axis.spread(count) - length)
            for axis, count, length in zip(forward, image.shape[2:], lengths, strict=True)
        ]
        return b.move_axis(convolution.conv_transpose(b, image, kernel, None, axes), 1, -1)

    return clamped(b, _affine(b, x, weights, bias, product), options.fused_activation_function)


@operator("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pool(b: TfliteBuilder, x: Value, *, options: WindowOptions, filter_width: int = 0, filter_height: int = 0) -> Value:
    image = _channels_first(b, x)
    axes = options.axes(b, image, (filter_height, filter_width))
    if b.operator.kind == "MAX_POOL_2D":
        y = pooling.pool(b, ops.REDUCE_MAX, image, axes)
    else:
        y = pooling.average(b, image, axes, axes, count_padding=False)
    return clamped(b, b.move_axis(y, 1, -1), options.fused_activation_function)
