"""Operators as ONNX Runtime computes them, where that differs from ONNX's definition. Each wraps the standard one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes

from lstmc.errors import Error
from lstmc.frontend.library import pooling
from lstmc.frontend.library.quantisation import quantise
from lstmc.frontend.onnx.builder import Integers, OnnxBuilder
from lstmc.frontend.onnx.ops import convolution, elementwise, movement, sources
from lstmc.frontend.onnx.ops.convolution import Kernels, Windows
from lstmc.frontend.onnx.ops.quantised import dynamic_quantize_linear
from lstmc.frontend.onnx.ops.recurrent import Multiply, dynamic_quantize_lstm
from lstmc.frontend.onnx.registry import OPERATORS, Operator
from lstmc.ir import Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.types import INT32, UINT8, is_float
from lstmc.passes.precision.integers import QuantisedOperand, integer_product

_TO_THE_END = (2**31 - 1, 2**63 - 1)


def _largest(x: Value) -> float:
    return float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]


def _clip(b: OnnxBuilder, x: Value, min: Any = None, max: Any = None) -> Any:
    if is_float(x.dtype):
        min, max = -_largest(x) if min is None else min, _largest(x) if max is None else max
    return elementwise.clip(b, x, min, max)


def _slice(
    b: OnnxBuilder, x: Value, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Value | None = None
) -> Any:
    if steps and isinstance(ends, Value) and b.statics.contents(ends) is not None:
        pairs = zip(b.dims(ends, "the end"), b.ints(steps, "the step"), strict=True)
        ends = b.vector([-(2**63) if step < 0 and end in _TO_THE_END else end for end, step in pairs])
    return movement.slice_(b, x, starts, ends, axes, steps)


def _pool(pool: Callable[..., Any], b: OnnxBuilder, x: Value, *, windows: Windows, **attributes: Any) -> Any:
    """`ceil_mode` counts with VALID too."""
    is_unpadded = windows.auto_pad == "VALID" and not any(windows.pads)
    return pool(b, x, windows=replace(windows, auto_pad="NOTSET") if is_unpadded else windows, **attributes)


def _max_pool(b: OnnxBuilder, x: Value, *, windows: Windows, **attributes: Any) -> list[Value]:
    if windows.is_same and windows.is_dilated:
        if any(b.wanted[1:]):
            raise Error(f"its indices are in use with both dilations and auto_pad={windows.auto_pad}; give it pads")
        pairs = zip(replace(windows, dilations=()).padded(b, x), windows.explicit(b, x), strict=True)
        axes = [replace(plain, dilation=dilated.dilation) for plain, dilated in pairs]
        largest, indices = pooling.pool(b, ops.REDUCE_MAX, x, axes), []
    else:
        largest, *indices = _pool(convolution.max_pool, b, x, windows=windows, **attributes)
    return [b.maximum(largest, -_largest(x)) if is_float(x.dtype) else largest, *indices]


def _conv_transpose(
    b: OnnxBuilder, x: Value, weight: Value, *bias: Value, windows: Kernels, **attributes: Any
) -> Value:
    """SAME never gives more elements than the kernel reaches."""
    y = convolution.conv_transpose(b, x, weight, *bias, windows=windows, **attributes)
    if windows.is_same and not attributes.get("output_shape"):
        extras = attributes.get("output_padding")
        for index, axis in enumerate(windows.explicit(b, x, weight)):
            unreached = dims.maximum(axis.stride - axis.span - (extras[index] if extras else 0), 0)
            y = b.slice(y, 2 + index, 0, b.shape(y)[2 + index] - unreached)
    return y


def _squeeze(b: OnnxBuilder, x: Value, axes: Integers | None = None) -> Any:
    return movement.squeeze(b, x, None if axes is None else b.axes(axes, x.rank) or None)


def _one_hot(b: OnnxBuilder, *inputs: Value, **attributes: Any) -> Any:
    with b.handling(max(b.opset, 11), b.wanted):
        return sources.one_hot(b, *inputs, **attributes)


def _dropout(b: OnnxBuilder, *inputs: Any, **attributes: Any) -> list[Value]:
    y, mask = movement.dropout(b, *inputs, **attributes)
    return [y, mask if b.opset >= 12 else b.full(mask.shape, 0, mask.dtype)]


def _reduce_mean(b: OnnxBuilder, x: Value, *axes: Value, **attributes: Any) -> Value:
    mean: Value = OPERATORS["ReduceMean"](b, x, *axes, **attributes)
    is_empty = b.eq(b.dim(x.type.size), 0)
    return mean if b.sizes.at_least(x.type.size, 1) else b.select(is_empty, 0, mean)


def _whole_tensor_products(b: OnnxBuilder, x: Value) -> tuple[Multiply, Multiply]:
    """The whole of x shares one scale and zero point, and at each step so does the whole of h."""

    def product(
        given: list[Value] | None, b: OnnxBuilder, rows: Value, right: QuantisedOperand, scales: Value
    ) -> Value:
        _, scale, zero = given or dynamic_quantize_linear(b, rows)
        left = QuantisedOperand(quantise(b, b.div(rows, scale), zero, UINT8), b.cast(zero, INT32))
        return b.mul(integer_product(b, left, right), b.mul(scale, scales))

    return partial(product, dynamic_quantize_linear(b, x)), partial(product, None)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "AveragePool": partial(_pool, convolution.average_pool),
    "Clip": _clip,
    "ConvTranspose": _conv_transpose,
    "Dropout": _dropout,
    "LpPool": partial(_pool, convolution.lp_pool),
    "MaxPool": _max_pool,
    "OneHot": _one_hot,
    "ReduceMean": _reduce_mean,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "com.microsoft.DynamicQuantizeLSTM": partial(dynamic_quantize_lstm, _whole_tensor_products),
}
RUNTIME_DIALECT = {name: Operator(function) for name, function in _FUNCTIONS.items()}
