"""Conversions between floats and the integer steps that stand for them. `keep-bytes` makes their products integer."""

from __future__ import annotations

from lstmc.errors import Error
from lstmc.ir.building.builder import Axes, Builder
from lstmc.ir.graph import Value
from lstmc.ir.types import FLOAT32, UINT8, DType, computation_dtype, is_integer


def quantise(b: Builder, scaled: Value, zero: Value | None, dtype: DType, *, most_bits: int = 16) -> Value:
    """Round `scaled`, which is in steps already, and saturate."""
    if not is_integer(dtype) or 8 * dtype.itemsize > most_bits:
        raise Error(f"the quantised type is {dtype}, but must be an integer of 8 to {most_bits} bits")
    steps = b.round(b.cast(scaled, computation_dtype(scaled.dtype)))
    return b.cast(b.add(steps, b.cast(zero, steps.dtype)) if zero else steps, dtype)


def centred(b: Builder, x: Value, zero: Value | None, dtype: DType = FLOAT32) -> Value:
    """`x - zero`, as floats."""
    if not is_integer(x.dtype) or (zero and zero.dtype != x.dtype):
        found = f"{x.type} and {zero.type}" if zero else x.type
        raise Error(f"a quantised tensor and its zero point must be integers of one type, not {found}")
    return shaped_like(b, b.sub(b.cast(x, dtype), b.cast(zero, dtype)), x) if zero else b.cast(x, dtype)


def shaped_like(b: Builder, result: Value, x: Value) -> Value:
    """Return `result`, unless a scale or a zero point has stretched it beyond the shape of `x`."""
    if b.shape(result) != b.shape(x):
        raise Error(f"a scale or a zero point has more elements along an axis than its tensor, {x.type}")
    return result


def quantise_by_range(b: Builder, x: Value, axes: Axes = None) -> tuple[Value, Value, Value]:
    """Return uint8 steps, a scale and a zero point that span 0 and the range of `x` over `axes`, or over all of it."""
    keepdims = axes is not None
    low = b.minimum(b.reduce_min(x, axes, keepdims=keepdims), 0)
    high = b.maximum(b.reduce_max(x, axes, keepdims=keepdims), 0)
    scale = b.select(b.eq(low, high), 1, b.div(b.sub(high, low), 255))
    zero = quantise(b, b.div(b.neg(low), scale), None, UINT8)
    return quantise(b, b.div(x, scale), zero, UINT8), scale, zero
