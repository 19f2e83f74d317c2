"""Symmetric scaling of a product's operands to integers: each row of the left one, and each column of the right."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lstmc.ir import Builder, Value
from lstmc.ir.types import FLOAT32, FLOAT64, INT8, INT16, Array, DType, computation_dtype


@dataclass(frozen=True)
class IntegerFormat:
    """No scaled element is beyond the type's range, and no scaled vector beyond its Euclidean length, if one is given.

    slab: the most values of K that share a scale. None if one scale serves any number.
    """

    dtype: DType
    row_length: float | None = None
    column_length: float | None = None
    slab: int | None = None

    @property
    def largest(self) -> int:
        return int(np.iinfo(self.dtype).max)


# By the Cauchy-Schwarz inequality no sum exceeds the product of the two lengths. Rounding lengthens each vector by at
# most half the root of a slab, and (32,750 + 12) * (65,500 + 12) is below 2**31. The error of a product grows with the
# root of a slab too, and at 512 is about that of float16.
FORMATS = {
    "int8": IntegerFormat(INT8),
    "int16": IntegerFormat(INT16, row_length=32_750, column_length=65_500, slab=512),
}


def quantize_columns(weights: Array, format: IntegerFormat = FORMATS["int8"]) -> tuple[Array, Array]:
    """Constant `[..., K, N]` as integers, and the `[..., 1, N]` scales that restore it."""
    weights = weights.astype(computation_dtype(weights.dtype), copy=False)
    with np.errstate(under="ignore"):
        largest = np.abs(weights).max(-2, keepdims=True)
        scales = largest / format.largest
        if format.column_length:
            lengths = np.linalg.norm(weights / np.where(largest > 0, largest, 1), axis=-2, keepdims=True)
            scales = np.maximum(scales, largest * (lengths / format.column_length))
            # A denormal scale is too coarse to keep the length within its bound.
            scales = np.maximum(scales, np.finfo(weights.dtype).smallest_normal)
        steps = np.rint(weights / np.where(scales > 0, scales, 1))
    return steps.clip(-format.largest, format.largest).astype(format.dtype), scales


def quantize_rows(b: Builder, x: Value, format: IntegerFormat = FORMATS["int8"]) -> tuple[Value, Value]:
    """`[..., K]` as integers, and the `[..., 1]` scales that restore it."""
    return quantize_along(b, x, -1, format, format.row_length)


def quantize_along(b: Builder, x: Value, axis: int, format: IntegerFormat, length: float | None) -> tuple[Value, Value]:
    """Each vector along `axis` as integers, and the scales that restore them. NaN makes its vector's scale NaN.

    Both a scale and its inverse are normal numbers. An infinity counts as the largest finite number, and so still
    saturates a gate.
    """
    limits = np.finfo(x.dtype)
    least, most = float(limits.smallest_normal) * (format.largest + 1), float(limits.max)

    def largest() -> Value:
        return b.minimum(b.maximum(b.reduce_max(b.abs(x), axis, keepdims=True), least), most)

    def clamped() -> Value:
        return b.maximum(b.minimum(x, most), -most)

    if not length:
        size = largest()
        return b.cast(b.round(b.mul(x, b.div(format.largest, size))), format.dtype), b.mul(size, 1 / format.largest)
    if x.dtype == FLOAT64:
        unit = b.div(clamped(), size := largest())
        scale = b.mul(size, b.div(b.sqrt(b.reduce_sum(b.mul(unit, unit), axis, keepdims=True)), length))
    else:
        wide = b.cast(b.minimum(b.abs(x), most), FLOAT64)  # which holds the square of any float32
        scale = _scaled_root(b, b.reduce_sum(b.mul(wide, wide), axis, keepdims=True), 1 / length)
    floor = b.mul(largest(), 1 / format.largest) if length > format.largest else float(limits.smallest_normal)
    scale = b.maximum(scale, floor)
    return b.cast(b.round(b.mul(clamped(), b.div(1, scale))), format.dtype), scale


def _scaled_root(b: Builder, squares: Value, factor: float) -> Value:
    """`sqrt(squares) * factor` as float32, by way of that type's range: a microcontroller has no other root."""
    is_huge, is_tiny = b.gt(squares, 2.0**100), b.lt(squares, 2.0**-100)
    moved = b.select(is_huge, b.mul(squares, 2.0**-160), b.select(is_tiny, b.mul(squares, 2.0**160), squares))
    root = b.mul(b.sqrt(b.cast(moved, FLOAT32)), factor)
    return b.select(is_huge, b.mul(root, 2.0**80), b.select(is_tiny, b.mul(root, 2.0**-80), root))
