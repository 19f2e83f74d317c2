"""ONNX Runtime's QLinear operators that have no product: each dequantises, runs a float operator and quantises."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

from lstmc.errors import Error
from lstmc.frontend.library import pooling
from lstmc.frontend.library.quantisation import quantise
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.ops.convolution import AutoPad, Ints, auto_padded, sliding
from lstmc.frontend.onnx.ops.quantised import dequantize_linear
from lstmc.frontend.onnx.registry import function_of, operator
from lstmc.ir import Value

_microsoft = functools.partial(operator, standard=False)


def _between(
    function: Callable[..., Value], b: OnnxBuilder, *inputs: Any, plain: Sequence[Value] = (), **attributes: Any
) -> Value:
    """`inputs` has a tensor, a scale and a zero point for each operand, and then the result's scale and zero point."""
    *operands, scale, zero = inputs
    if len(operands) % 3:
        raise Error("each of its operands needs three inputs: the tensor, its scale and its zero point")
    triples = zip(operands[::3], operands[1::3], operands[2::3], strict=True)
    floats = [dequantize_linear(b, x, b.scalar(s, "a scale"), z and b.scalar(z, "a zero point")) for x, s, z in triples]
    y = function(b, *plain, *floats, **attributes)
    scaled = b.div(y, b.scalar(scale, "the result's scale"))
    return quantise(b, scaled, zero and b.scalar(zero, "the result's zero point"), (zero or operands[0]).dtype)


def _unary(
    function: Callable[..., Value],
    b: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    **attributes: Any,
) -> Value:
    return _between(function, b, x, x_scale, x_zero, y_scale, y_zero, **attributes)


def _binary(
    function: Callable[..., Value],
    b: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y: Value,
    y_scale: Value,
    y_zero: Value | None,
    z_scale: Value,
    z_zero: Value | None = None,
) -> Value:
    return _between(function, b, x, x_scale, x_zero, y, y_scale, y_zero, z_scale, z_zero)


def _pool(
    function: Callable[..., Value],
    b: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    channels_last: Literal[0] = 0,
    **attributes: Any,
) -> Value:
    return _between(function, b, x, x_scale, x_zero, y_scale, y_zero, **attributes)


_FORMS: dict[str, Callable[..., Value]] = {
    "Add": _binary,
    "GlobalAveragePool": _pool,
    "LeakyRelu": _unary,
    "Mul": _binary,
    "Sigmoid": _unary,
}
for _name, _form in _FORMS.items():
    _microsoft(f"com.microsoft.QLinear{_name}", extends=_name)(functools.partial(_form, function_of(_name)))


def _average_pool(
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
    """Unlike AveragePool, this keeps a last partial window under VALID too, and counts what overhangs as padding."""
    if max(dilations, default=1) > 1:
        raise Error("ONNX Runtime does not dilate this operator; use AveragePool")
    axes = auto_padded(b, x, sliding(x, kernel_shape, strides, dilations, pads, auto_pad), auto_pad)
    axes = pooling.rounded_up(b, x, axes) if ceil_mode else axes
    return pooling.average(b, x, axes, axes, count_padding=bool(count_include_pad))


_microsoft("com.microsoft.QLinearAveragePool", extends="AveragePool", limits="no `dilations`")(
    functools.partial(_pool, _average_pool)
)


@_microsoft("com.microsoft.QLinearSoftmax")
def softmax(
    b: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    """ONNX Runtime gives a probability of one a whole number of steps."""
    y_scale = b.div(1, b.floor(b.div(1, y_scale)))
    with b.handling(opset, b.wanted):
        return _between(function_of("Softmax"), b, x, x_scale, x_zero, y_scale, y_zero, axis=axis)


@_microsoft("com.microsoft.QLinearConcat")
def concat(b: OnnxBuilder, y_scale: Value, y_zero: Value, *operands: Value, axis: int) -> Value:
    return _between(function_of("Concat"), b, *operands, y_scale, y_zero, axis=axis)


@_microsoft("com.microsoft.QLinearWhere")
def where(b: OnnxBuilder, condition: Value, *inputs: Value) -> Value:
    return _between(function_of("Where"), b, *inputs, plain=[condition])
