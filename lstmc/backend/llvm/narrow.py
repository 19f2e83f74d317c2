"""Between values in registers and their form in memory, which differs for bool, float16 and bfloat16.

The software conversions never make or read a denormal float32, so they hold while denormals are flushed.
Those to float16 are called, since a kernel has one after each op, and inline they would be most of its code.
Widening is inline, as it is in the innermost loop of a product, where a call would spill every sum.
"""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from lstmc.backend.llvm.outlining import called
from lstmc.backend.llvm.vector import UINT16, Vector, storage_dtype, where
from lstmc.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, NARROW_FLOATS, DType, computation_dtype

_UINT32 = np.dtype("uint32")

_EXTRA_BITS = 23 - 10  # of float32's fraction over float16's
_EXTRA_RANGE = 127 - 15  # of float32's largest exponent over float16's
_SIGN = -(1 << 31)
_HALF_NAN, _HALF_SMALLEST_NORMAL = 0x7E00, 2.0**-14


def from_storage(stored: Vector, dtype: DType) -> Vector:
    if dtype == BFLOAT16:
        return (stored.astype(INT32) << 16).view(FLOAT32)
    if dtype == FLOAT16 and stored.target.converts_float16:
        halves = stored.builder.bitcast(stored.value, ir.VectorType(ir.HalfType(), stored.lanes))
        return stored.wrap(stored.builder.fpext(halves, stored.type_of(FLOAT32)), FLOAT32)
    return _widen_float16(stored.astype(INT32)) if dtype == FLOAT16 else stored.astype(dtype)


def to_storage(x: Vector, dtype: DType) -> Vector:
    """Narrow floats are rounded to nearest, ties to even."""
    if dtype == BFLOAT16:
        return (_round_bfloat16(x).bits >> 16).astype(UINT16)
    if dtype == FLOAT16 and x.target.converts_float16:
        halves = x.builder.fptrunc(x.value, ir.VectorType(ir.HalfType(), x.lanes))
        return x.wrap(x.builder.bitcast(halves, x.type_of(UINT16)), UINT16)
    return called(_narrow_float16, UINT16, x) if dtype == FLOAT16 else x.astype(storage_dtype(dtype))


def round_to(x: Vector, dtype: DType) -> Vector:
    """Round a float32 vector to the values that a narrow float can hold. Other types pass through."""
    if dtype == BFLOAT16:
        return _round_bfloat16(x)
    if dtype == FLOAT16 and x.target.converts_float16:
        return from_storage(to_storage(x, dtype), dtype)
    return called(_round_float16, FLOAT32, x) if dtype == FLOAT16 else x


def converted(x: Vector, dtype: DType) -> Vector:
    """Cast a vector to any type, with one rounding."""
    if dtype in NARROW_FLOATS and x.dtype != FLOAT32 and x.dtype.itemsize >= 4:
        x = _rounded_to_odd(x.astype(FLOAT64))
    return round_to(x.astype(computation_dtype(dtype)), dtype)


def _rounded_to_odd(x: Vector) -> Vector:
    """As float32, whose last bit says that something was lost, so that a second rounding gives what one would."""
    near = x.astype(FLOAT32)
    back = near.astype(x.dtype)
    is_over, is_under = abs(back) > abs(x), abs(back) < abs(x)
    return (near.bits - is_over.astype(INT32) | (is_over | is_under).astype(INT32)).view(FLOAT32)


def _carry_if_rounding_up(bits: Vector, dropped: int) -> Vector:
    """Add just under half a unit, and one more if the part that is kept is odd."""
    return bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)


def _round_bfloat16(x: Vector) -> Vector:
    quiet_bit = 1 << 22  # a NaN whose payload is all in the dropped half would otherwise become infinite
    return (where(x.is_nan(), x.bits | quiet_bit, _carry_if_rounding_up(x.bits, 16)) & -(1 << 16)).view(FLOAT32)


def _widen_float16(bits: Vector) -> Vector:
    top = bits << 16
    # Under three more exponent bits, all set, float16's infinities and NaNs are float32's. They cover the sign too.
    normal = ((top.view(_UINT32) >> 3) | 0x70000000).view(FLOAT32) * 2.0**-_EXTRA_RANGE
    # A denormal was read with a leading one that it does not have. Only for those is the corrected value less.
    magnitude = normal.at_most(normal + normal - _HALF_SMALLEST_NORMAL)
    return (magnitude.bits | (top & _SIGN)).view(FLOAT32)


def _rounded_by_addition(x: Vector) -> tuple[Vector, Vector]:
    """`abs(x) + power`, and that power of two, above which floats are as far apart as float16's are around `x`."""
    magnitude = abs(x).at_most(65536.0)  # which has the bits of infinity once it is narrowed
    power = (magnitude.bits & 0x7F800000).view(FLOAT32).at_least(_HALF_SMALLEST_NORMAL) * 2.0**_EXTRA_BITS
    return magnitude + power, power


def _round_float16(x: Vector) -> Vector:
    total, power = _rounded_by_addition(x)
    # Scaled so, what is too large for float16 overflows float32.
    return ((total - power) * 2.0**_EXTRA_RANGE * 2.0**-_EXTRA_RANGE).with_sign_of(x)


def _narrow_float16(x: Vector) -> Vector:
    # The sum's low bits are the significand, whose leading one adds one to the exponent.
    bits = _rounded_by_addition(x)[0].bits
    magnitude = bits + (bits >> _EXTRA_BITS) - ((_EXTRA_RANGE + _EXTRA_BITS + 1) << 10)
    return (where(x.is_nan(), _HALF_NAN, magnitude) | ((x.bits >> 16) & 0x8000)).astype(UINT16)
