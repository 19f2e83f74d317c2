"""Quantised operators, each as the float operator between its conversions.

The pass `keep-bytes` then makes the products integer ones, so no operator here has a product of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lstmc.errors import Error
from lstmc.frontend.library import products
from lstmc.frontend.library.quantisation import centred, quantise, quantise_by_range, shaped_like
from lstmc.frontend.library.rules import Group
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.ops.convolution import Kernels, conv
from lstmc.frontend.onnx.ops.linear import Product
from lstmc.frontend.onnx.reading import element_type
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value
from lstmc.ir.building.builder import normal_axis
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import splice
from lstmc.ir.types import FLOAT32, FLOAT64, INT32, UINT8, DType, computation_dtype, is_float
from lstmc.passes.precision.integers import BYTES

_WIDTHS = "no 2-bit, 4-bit or float8 types"


@dataclass(frozen=True)
class Quantised(Group):
    """Three inputs that stand for `(steps - zero) * scale`."""

    steps: Value
    scale: Value
    zero: Value | None = None


@dataclass(frozen=True)
class Encoding(Group):
    """Two inputs that say how a product's result is quantised."""

    scale: Value
    zero: Value


def _along(b: OnnxBuilder, parameter: Value, x: Value, axis: int) -> Value:
    """A scale or a zero point, as a scalar, or with a vector's elements along an axis of `x`."""
    if b.sizes.simplify(parameter.type.size) == 1:
        return b.reshape(parameter, ())
    axis = normal_axis(axis, x.rank)
    if parameter.rank != 1 or not b.sizes.match(parameter.shape[0], x.shape[axis]):
        raise Error(
            f"a scale or a zero point is {parameter.type}, but must be one value, "
            f"or a vector with one for each element along axis {axis} of {x.type}"
        )
    return b.expand_dims(parameter, *range(1, x.rank - axis))


def _converted(
    b: OnnxBuilder, convert: Callable[..., Value], x: Value, parameters: list[Value | None], axis: int, block: int
) -> Value:
    """`convert(x, *parameters)`, with those lined up. Blocks get an axis of their own, so nothing is repeated."""
    if block < 0:
        raise Error(f"block_size is {block}, but must not be negative")
    if not block:
        return convert(x, *(p and _along(b, p, x, axis) for p in parameters))
    axis = normal_axis(axis, x.rank)
    length = x.shape[axis]
    count = dims.ceil_divide(length, block)
    for p in filter(None, parameters):
        if not b.sizes.match_shapes(p.shape, splice(x.shape, axis, count)):
            raise Error(f"a scale or a zero point is {p.type}, but {x.type} has {count} blocks along axis {axis}")
    block = min(block, length) if isinstance(length, int) else block
    blocks = b.reshape(b.pad(x, axis, 0, count * block - length), splice(x.shape, axis, count, block))
    y = convert(blocks, *(p and b.expand_dims(p, axis + 1) for p in parameters))
    return b.slice(b.reshape(y, splice(x.shape, axis, count * block)), axis, 0, length)


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear", limits=_WIDTHS)
def quantize_linear(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    """`saturate` concerns only the 8-bit floats."""
    dtype = element_type(output_dtype, "the result") if output_dtype else zero.dtype if zero else UINT8
    if zero and zero.dtype != dtype:
        raise Error(f"output_dtype is {dtype}, but the zero point is {zero.type}")
    division = element_type(precision, "the division") if precision else scale.dtype
    division = division if is_float(division) else FLOAT64

    def convert(x: Value, scale: Value, zero: Value | None) -> Value:
        return quantise(b, b.div(b.cast(x, division), b.cast(scale, division)), zero, dtype)

    return _converted(b, convert, x, [scale, zero], axis, block_size)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear", limits=_WIDTHS)
def dequantize_linear(
    b: OnnxBuilder, x: Quantised, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    dtype = element_type(output_dtype, "the result") if output_dtype else x.scale.dtype
    if not (is_float(dtype) and is_float(x.scale.dtype)):
        raise Error(f"the scale and the result must be floats, but are {x.scale.dtype} and {dtype}")
    wide = computation_dtype(dtype)

    def convert(x: Value, scale: Value, zero: Value | None) -> Value:
        return b.cast(b.mul(centred(b, x, zero, wide), b.cast(scale, wide)), dtype)

    return _converted(b, convert, x.steps, [x.scale, x.zero], axis, block_size)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(b: OnnxBuilder, x: Value) -> list[Value]:
    if x.dtype != FLOAT32:
        raise Error(f"it takes float32, not {x.type}")
    return list(quantise_by_range(b, x))


def _for_operand(b: OnnxBuilder, parameter: Value, x: Value, kept: int, summed: int) -> Value:
    """A scale or a zero point of a matrix product's operand, which broadcasts to the product too."""
    if b.sizes.simplify(parameter.type.size) == 1 or (parameter.rank == 1 and x.rank > 1):
        return _along(b, parameter, x, kept)
    if not 1 < parameter.rank <= x.rank or parameter.shape[summed] != 1:
        raise Error(f"a scale or a zero point is {parameter.type}, which varies along the summed axis of {x.type}")
    return parameter


def _bytes(b: OnnxBuilder, x: Value, zero: Value | None, dtype: DType) -> Value:
    if x.dtype not in BYTES:
        raise Error(f"it multiplies int8 or uint8, not {x.type}")
    return centred(b, x, zero, dtype)


def _matmul(b: OnnxBuilder, x: Value, x_zero: Value | None, w: Value, w_zero: Value | None, dtype: DType) -> Value:
    left = _bytes(b, x, x_zero and _for_operand(b, x_zero, x, -2, -1), dtype)
    return products.matmul(b, left, _bytes(b, w, w_zero and _for_operand(b, w_zero, w, -1, -2), dtype))


def _matmul_scale(b: OnnxBuilder, x: Value, x_scale: Value, w: Value, w_scale: Value) -> Value:
    rows, columns = _for_operand(b, x_scale, x, -2, -1), _for_operand(b, w_scale, w, -1, -2)
    both = b.mul(b.cast(rows, FLOAT32), b.cast(columns, FLOAT32))
    # A product drops the axis that a vector lacks.
    if w.rank == 1 and both.rank:
        return b.squeeze(both, -1)
    return b.squeeze(both, -2) if x.rank < 2 <= both.rank else both


def _conv_operands(
    b: OnnxBuilder, x: Value, x_zero: Value | None, w: Value, w_zero: Value | None, dtype: DType
) -> tuple[Value, Value]:
    x = _bytes(b, x, x_zero and b.scalar(x_zero, "the input's zero point"), dtype)
    return x, _bytes(b, w, w_zero and _along(b, w_zero, w, 0), dtype)


def _requantised(b: OnnxBuilder, sums: Value, scale: Value, y: Encoding) -> Value:
    """The scales meet first, so that each sum needs one multiplication."""
    y_scale = b.cast(b.scalar(y.scale, "the result's scale"), FLOAT32)
    scaled = shaped_like(b, b.mul(sums, b.div(scale, y_scale)), sums)
    return quantise(b, scaled, b.scalar(y.zero, "the result's zero point"), y.zero.dtype)


@operator("MatMulInteger")
def matmul_integer(
    b: OnnxBuilder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    """float64 holds every sum exactly, should the product stay a float one."""
    return b.cast(_matmul(b, x, x_zero, w, w_zero, FLOAT64), INT32)


@operator("ConvInteger")
def conv_integer(
    b: OnnxBuilder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, *, windows: Kernels
) -> Value:
    return b.cast(conv(b, *_conv_operands(b, x, x_zero, w, w_zero, FLOAT64), windows=windows), INT32)


@operator("QLinearMatMul", limits="no float8 types")
def qlinear_matmul(b: OnnxBuilder, x: Quantised, w: Quantised, y: Encoding) -> Value:
    sums = _matmul(b, x.steps, x.zero, w.steps, w.zero, FLOAT32)
    return _requantised(b, sums, _matmul_scale(b, x.steps, x.scale, w.steps, w.scale), y)


@operator("QLinearConv")
def qlinear_conv(
    b: OnnxBuilder, x: Quantised, w: Quantised, y: Encoding, bias: Value | None = None, *, windows: Kernels
) -> Value:
    bias = bias and centred(b, bias, None)
    sums = conv(b, *_conv_operands(b, x.steps, x.zero, w.steps, w.zero, FLOAT32), bias, windows=windows)
    scale = b.mul(b.scalar(x.scale, "the input's scale"), _along(b, w.scale, sums, 1))
    return _requantised(b, sums, scale, y)


@operator("com.microsoft.QGemm")
def qgemm(
    b: OnnxBuilder,
    x: Quantised,
    w: Quantised,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    product: Product,
) -> Value:
    """The bias is in the steps of the sums, so `alpha` scales it too."""
    if x.steps.rank != 2 or w.steps.rank != 2:
        raise Error(f"it takes two matrices, not {x.steps.type} and {w.steps.type}")
    left = b.transpose(x.steps) if product.transA else x.steps
    right = b.transpose(w.steps) if product.transB else w.steps
    sums = _matmul(b, left, x.zero, right, w.zero, FLOAT32)
    sums = shaped_like(b, b.add(sums, centred(b, bias, None)), sums) if bias else sums
    scale = _matmul_scale(b, left, b.mul(x.scale, product.alpha), right, w.scale)
    if y_scale and y_zero:
        return _requantised(b, sums, scale, Encoding(y_scale, y_zero))
    if y_scale or y_zero:
        raise Error("it has only one of y_scale and y_zero_point; give both, or neither for a float result")
    return b.mul(sums, scale)


def _has_each_column(b: OnnxBuilder, scale: Value, w: Value) -> bool:
    """Whether a scale has one value for each column of each matrix in `w`."""
    if scale.rank == 1:
        return w.rank == 2
    return w.rank > 1 and b.shape(scale) == splice(b.shape(w), w.rank - 2, 1)


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    x_scale: Value,
    w_scale: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """ONNX Runtime fuses two multiplications into this in either order, so each scale broadcasts against the result."""
    y = _matmul(b, x, x_zero, w, w_zero, FLOAT32)
    scale = b.mul(b.cast(x_scale, FLOAT32), b.cast(w_scale, FLOAT32))
    varying = [own for own in (x_scale, w_scale) if b.sizes.simplify(own.type.size) != 1]
    by_column = len(varying) == 1 and _has_each_column(b, varying[0], w)
    if bias and varying and not by_column:
        raise Error(
            f"it has a bias, and its scales are {x_scale.type} and {w_scale.type}, not one for each column of "
            f"{w.type}. ONNX Runtime then scales the bias too, unlike the model that it optimised; use that model"
        )
    if not varying:
        scale = b.reshape(scale, ())
    elif by_column and x.rank == 1 < scale.rank:  # the product has no axis of rows
        scale = b.squeeze(scale, -2)
    y = shaped_like(b, b.mul(y, scale), y)
    return b.cast(shaped_like(b, b.add(y, b.cast(bias, FLOAT32)), y) if bias else y, x_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    b: OnnxBuilder, x: Value, w: Value, w_scale: Value, w_zero: Value | None = None, bias: Value | None = None
) -> Value:
    steps, scale, zero = dynamic_quantize_linear(b, x)
    return matmul_integer_to_float(b, steps, w, scale, w_scale, zero, w_zero, bias)
