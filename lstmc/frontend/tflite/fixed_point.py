"""Fixed-point arithmetic that gives the bits of LiteRT's integer kernels, which take it from gemmlowp.

A recurrence feeds each rounding error back, and a softmax can then turn one step into ten, so close is not enough.
Values are int32 that hold 16-bit numbers. Qn has n bits before the point and 15 - n after it.
"""

from __future__ import annotations

import math

from lstmc.errors import Error
from lstmc.ir import Builder, Value
from lstmc.ir.emitting.arithmetic import Operand
from lstmc.ir.types import INT32, INT64

ONE = 2**15 - 1  # the nearest that Q0 has
_Q2_ONE = 2**13


def saturated(b: Builder, x: Value) -> Value:
    return b.minimum(b.maximum(x, -1 - ONE), ONE)


def shifted(b: Builder, x: Value, bits: int) -> Value:
    """Divide by `2**bits`, rounding halves away from zero."""
    if not bits:
        return x
    borrow = b.shift_right(x, 8 * x.dtype.itemsize - 1)
    return b.shift_right(b.add(b.add(x, borrow), 1 << bits - 1), bits)


def rescaled(b: Builder, x: Value, scale: float) -> Value:
    """Multiply by a 31-bit fraction, and then by a power of two. Each of the two rounds."""
    if not 0 <= scale < 2**30:
        raise Error(f"its scales give the factor {scale:g}, which fixed-point numbers cannot hold")
    fraction, exponent = math.frexp(scale)
    if (multiplier := math.floor(fraction * 2**31 + 0.5)) == 2**31:
        multiplier, exponent = 2**30, exponent + 1
    if exponent < -31:
        multiplier, exponent = 0, 0
    wide = b.mul(b.cast(b.shift_left(x, exponent) if exponent > 0 else x, INT64), multiplier)
    return shifted(b, b.cast(b.shift_right(b.add(wide, 2**30), 31), INT32), max(-exponent, 0))


def sigmoid(b: Builder, x: Value) -> Value:
    """Take Q3 to Q0."""
    upper = b.minimum(b.shift_left(_twice_reciprocal(b, _exp_of_negative(b, x, 3)), 1), ONE)
    return b.select(b.eq(x, 0), 2**14, b.select(b.gt(x, 0), upper, b.sub(ONE, upper)))


def tanh(b: Builder, x: Value, whole_bits: int) -> Value:
    """Take Qn to Q0, as `2 / (1 + exp(-2|x|)) - 1`."""
    doubled = _twice_reciprocal(b, _exp_of_negative(b, x, whole_bits + 1))
    upper = saturated(b, b.shift_left(b.sub(doubled, _Q2_ONE), 2))
    return b.select(b.eq(x, 0), 0, b.select(b.gt(x, 0), upper, b.neg(upper)))


def _fixed(number: float, whole_bits: int = 0) -> int:
    return round(math.ldexp(number, 15 - whole_bits))


def _product(b: Builder, x: Value, y: Operand) -> Value:
    """Take Qm and Qn to Q(m + n), rounding halves up."""
    return b.shift_right(b.add(b.mul(x, y), 2**14), 15)


def _exp_of_negative(b: Builder, x: Value, whole_bits: int) -> Value:
    """Return `exp(-|x|)` in Q0, for x other than zero: a series around -1/8, times a factor for each higher bit."""
    negative, quarter = b.neg(b.abs(x)), 1 << 13 - whole_bits
    low = b.sub(b.and_(negative, quarter - 1), quarter)
    t = b.add(b.shift_left(low, whole_bits), _fixed(1 / 8))
    square = _product(b, t, t)
    higher = b.add(shifted(b, _product(b, square, square), 2), _product(b, square, t))
    series = b.add(t, shifted(b, b.add(_product(b, higher, _fixed(1 / 3)), square), 1))
    centre = _fixed(math.exp(-1 / 8))
    y, quarters = b.minimum(b.add(_product(b, series, centre), centre), ONE), b.sub(low, negative)
    for bit in range(whole_bits + 2):
        y = b.select(b.eq(b.and_(quarters, quarter << bit), 0), y, _product(b, y, _fixed(math.exp(-(2**bit) / 4))))
    return y


def _twice_reciprocal(b: Builder, x: Value) -> Value:
    """Return `2 / (1 + x)` in Q2, for x in Q0 and not negative, by three steps of Newton's method."""
    half = b.shift_right(b.add(x, ONE + 1), 1)
    y = b.add(_product(b, half, _fixed(-32 / 17, 2)), _fixed(48 / 17, 2))
    for _ in range(3):
        y = b.add(y, b.shift_left(_product(b, y, b.sub(_Q2_ONE, _product(b, half, y))), 2))
    return y
