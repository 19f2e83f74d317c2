"""Between values in registers and their form in memory, which differs for bool, float16 and bfloat16.

The software conversions never make or read a denormal float32, so they hold while denormals are flushed.
"""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from lstmc.backend.llvm.vector import Vector, storage_type, where
from lstmc.backend.target import Target
from lstmc.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, NARROW_FLOATS, DType

_UINT8, _UINT16 = np.dtype("uint8"), np.dtype("uint16")

_EXTRA_BITS = 23 - 10  # of float32's fraction over float16's
_EXTRA_BIAS = (127 - 15) << 23
_HALF_INFINITY, _HALF_NAN, _HALF_SMALLEST_NORMAL = 0x7C00, 0x7E00, 0x0400


def from_storage(builder: ir.IRBuilder, target: Target, vector: ir.Value, dtype: DType) -> ir.Value:
    if dtype == BOOL:
        return Vector(builder, target, vector, _UINT8).astype(BOOL).value
    if dtype not in NARROW_FLOATS:
        return vector
    stored = Vector(builder, target, vector, _UINT16)
    if dtype == BFLOAT16:
        return (stored.astype(INT32) << 16).view(FLOAT32).value
    if _converts_float16(target):
        halves = builder.bitcast(vector, ir.VectorType(ir.HalfType(), stored.lanes))
        return builder.fpext(halves, stored.type_of(FLOAT32))
    return _widen_float16(stored.astype(INT32)).value


def to_storage(builder: ir.IRBuilder, target: Target, vector: ir.Value, dtype: DType) -> ir.Value:
    """Narrow floats are rounded to nearest, ties to even."""
    if dtype == BOOL:
        return Vector(builder, target, vector, BOOL).astype(_UINT8).value
    if dtype not in NARROW_FLOATS:
        return vector
    x = Vector(builder, target, vector, FLOAT32)
    if dtype == FLOAT16 and _converts_float16(target):
        halves = builder.fptrunc(vector, ir.VectorType(ir.HalfType(), x.lanes))
        return builder.bitcast(halves, ir.VectorType(storage_type(dtype), x.lanes))
    return (_narrow_float16(x) if dtype == FLOAT16 else _round_bfloat16(x).bits >> 16).astype(_UINT16).value


def round_to(builder: ir.IRBuilder, target: Target, vector: ir.Value, dtype: DType) -> ir.Value:
    """Round a float32 vector to the values that a narrow float can hold. Other types pass through."""
    if dtype == BFLOAT16:
        return _round_bfloat16(Vector(builder, target, vector, FLOAT32)).value
    if dtype == FLOAT16:
        return from_storage(builder, target, to_storage(builder, target, vector, dtype), dtype)
    return vector


def _converts_float16(target: Target) -> bool:
    return not target.is_x86 or "f16c" in target.features


def _carry_if_rounding_up(bits: Vector, dropped: int) -> Vector:
    """Add just under half a unit, and one more if the part that is kept is odd."""
    return bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)


def _round_bfloat16(x: Vector) -> Vector:
    quiet_bit = 1 << 22  # a NaN whose payload is all in the dropped half would otherwise become infinite
    return (where(x.is_nan(), x.bits | quiet_bit, _carry_if_rounding_up(x.bits, 16)) & -(1 << 16)).view(FLOAT32)


def _widen_float16(bits: Vector) -> Vector:
    magnitude = bits & 0x7FFF
    normal = (magnitude << _EXTRA_BITS) + _EXTRA_BIAS
    large = where(magnitude >= _HALF_INFINITY, normal + _EXTRA_BIAS, normal)
    small = (magnitude.astype(FLOAT32) * 2.0**-24).bits
    return (where(magnitude < _HALF_SMALLEST_NORMAL, small, large) | ((bits ^ magnitude) << 16)).view(FLOAT32)


def _narrow_float16(x: Vector) -> Vector:
    magnitude = abs(x).at_most(65536.0)  # which has the bits of infinity once it is narrowed
    normal = _carry_if_rounding_up(magnitude.bits - _EXTRA_BIAS, _EXTRA_BITS) >> _EXTRA_BITS
    # Floats just above one half are as far apart as float16's denormals, so the addition does the rounding.
    small = (magnitude + 0.5).bits - x.like(0.5).bits
    return where(x.is_nan(), _HALF_NAN, where(magnitude < 2.0**-14, small, normal)) | ((x.bits >> 16) & 0x8000)
