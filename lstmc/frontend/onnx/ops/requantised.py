"""ONNX Runtime's QLinear operators that have no product: each dequantises, runs a float operator and quantises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from lstmc.errors import Error
from lstmc.frontend.library import activations, pooling
from lstmc.frontend.library.quantisation import quantise
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.ops import convolution, movement
from lstmc.frontend.onnx.ops.quantised import Quantised, dequantize_linear
from lstmc.frontend.onnx.registry import OPERATORS, operator
from lstmc.ir import Value


def _floats(b: OnnxBuilder, x: Quantised) -> Value:
    scale, zero = b.scalar(x.scale, "a scale"), x.zero and b.scalar(x.zero, "a zero point")
    return dequantize_linear(b, Quantised(x.steps, scale, zero))


def _steps(b: OnnxBuilder, y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    scaled = b.div(y, b.scalar(scale, "the result's scale"))
    return quantise(b, scaled, zero and b.scalar(zero, "the result's zero point"), (zero or like).dtype)


def _operands(b: OnnxBuilder, inputs: Sequence[Value]) -> list[Value]:
    if len(inputs) % 3:
        raise Error("each of its operands needs three inputs: the tensor, its scale and its zero point")
    return [_floats(b, Quantised(*inputs[first : first + 3])) for first in range(0, len(inputs), 3)]


@operator("com.microsoft.QLinearAdd")
def add(b: OnnxBuilder, x: Quantised, other: Quantised, y_scale: Value, y_zero: Value | None = None) -> Value:
    return _steps(b, b.add(_floats(b, x), _floats(b, other)), y_scale, y_zero, x.steps)


@operator("com.microsoft.QLinearMul")
def mul(b: OnnxBuilder, x: Quantised, other: Quantised, y_scale: Value, y_zero: Value | None = None) -> Value:
    return _steps(b, b.mul(_floats(b, x), _floats(b, other)), y_scale, y_zero, x.steps)


@operator("com.microsoft.QLinearSigmoid")
def sigmoid(b: OnnxBuilder, x: Quantised, y_scale: Value, y_zero: Value | None = None) -> Value:
    return _steps(b, b.sigmoid(_floats(b, x)), y_scale, y_zero, x.steps)


@operator("com.microsoft.QLinearLeakyRelu")
def leaky_relu(
    b: OnnxBuilder, x: Quantised, y_scale: Value, y_zero: Value | None = None, *, alpha: float = 0.01
) -> Value:
    return _steps(b, activations.leaky_relu(b, _floats(b, x), alpha), y_scale, y_zero, x.steps)


@operator("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(
    b: OnnxBuilder, x: Quantised, y_scale: Value, y_zero: Value | None = None, *, channels_last: Literal[0] = 0
) -> Value:
    return _steps(b, convolution.global_average_pool(b, _floats(b, x)), y_scale, y_zero, x.steps)


@operator("com.microsoft.QLinearAveragePool", limits="no `dilations`")
def average_pool(
    b: OnnxBuilder,
    x: Quantised,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    windows: convolution.Windows,
    ceil_mode: int = 0,
    channels_last: Literal[0] = 0,
    count_include_pad: int = 0,
) -> Value:
    """Unlike AveragePool, this keeps a last partial window under VALID too, and counts what overhangs as padding."""
    if windows.is_dilated:
        raise Error("ONNX Runtime does not dilate this operator; use AveragePool")
    axes = windows.padded(b, y := _floats(b, x))
    axes = pooling.rounded_up(b, y, axes) if ceil_mode else axes
    return _steps(b, pooling.average(b, y, axes, axes, count_padding=bool(count_include_pad)), y_scale, y_zero, x.steps)


@operator("com.microsoft.QLinearSoftmax")
def softmax(b: OnnxBuilder, x: Quantised, y_scale: Value, y_zero: Value, *, opset: int, axis: int = -1) -> Value:
    """ONNX Runtime gives a probability of one a whole number of steps."""
    y_scale = b.div(1, b.floor(b.div(1, y_scale)))
    with b.handling(opset, b.wanted):
        return _steps(b, OPERATORS["Softmax"](b, _floats(b, x), axis=axis), y_scale, y_zero, x.steps)


@operator("com.microsoft.QLinearConcat")
def concat(b: OnnxBuilder, y_scale: Value, y_zero: Value, *inputs: Value, axis: int) -> Value:
    return _steps(b, movement.concat(b, *_operands(b, inputs), axis=axis), y_scale, y_zero, y_zero)


@operator("com.microsoft.QLinearWhere")
def where(b: OnnxBuilder, condition: Value, x: Quantised, other: Quantised, y_scale: Value, y_zero: Value) -> Value:
    return _steps(b, b.select(condition, _floats(b, x), _floats(b, other)), y_scale, y_zero, y_zero)
