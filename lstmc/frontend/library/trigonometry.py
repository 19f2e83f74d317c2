"""The circular and hyperbolic functions that are not primitives, in forms that neither cancel nor overflow early."""

from __future__ import annotations

import math

from lstmc.frontend.library.arithmetic import negated_where, widened
from lstmc.ir import Builder, Value

# Above this, x*x + 1 is x*x in float64 too.
_LARGE = 2.0**28


@widened
def tan(b: Builder, x: Value) -> Value:
    return b.div(b.sin(x), b.cos(x))


@widened
def atan2(b: Builder, y: Value, x: Value) -> Value:
    """C's atan2, with its special cases. The gradient at the origin is zero."""
    x_sign, y_sign = (negated_where(b, b.lt(b.add(z, b.div(1, z)), 0), b.constant(1, z.dtype)) for z in (x, y))
    # Two zeros or two infinities have no quotient, so a finite point in the same direction stands in for them.
    origin, corner = (b.and_(b.eq(b.abs(x), size), b.eq(b.abs(y), size)) for size in (0, math.inf))
    lost = b.or_(origin, corner)
    x, y = b.select(lost, x_sign, x), b.select(lost, b.mul(y_sign, b.cast(corner, y.dtype)), y)
    steep = b.gt(b.abs(y), b.abs(x))
    angle = b.atan(b.div(b.select(steep, x, y), b.select(steep, y, x)))
    flat = b.select(b.lt(x, 0), b.add(angle, b.mul(y_sign, math.pi)), angle)
    return b.select(steep, b.sub(b.mul(y_sign, math.pi / 2), angle), flat)


@widened
def asin(b: Builder, x: Value) -> Value:
    cosine = b.mul(b.sqrt(b.sub(1, x)), b.sqrt(b.add(1, x)))
    return b.mul(b.atan(b.div(x, b.add(cosine, 1))), 2)


@widened
def acos(b: Builder, x: Value) -> Value:
    negative = b.lt(x, 0)
    size = negated_where(b, negative, x)
    angle = b.mul(b.atan(b.div(b.sqrt(b.sub(1, size)), b.sqrt(b.add(1, size)))), 2)
    return b.select(negative, b.sub(math.pi, angle), angle)


def _half_angle(b: Builder, x: Value) -> tuple[Value, Value]:
    """sinh(x / 2) and cosh(x / 2). The two terms of the first differ in sign, so they never cancel."""
    rising, falling = (b.mul(b.expm1(b.mul(x, factor)), 0.5) for factor in (0.5, -0.5))
    return b.sub(rising, falling), b.add(b.add(rising, falling), 1)


@widened
def sinh(b: Builder, x: Value) -> Value:
    return b.mul(b.mul(*_half_angle(b, x)), 2)


@widened
def cosh(b: Builder, x: Value) -> Value:
    half, _ = _half_angle(b, x)
    return b.add(b.mul(b.mul(half, half), 2), 1)


@widened
def asinh(b: Builder, x: Value) -> Value:
    """log(x + sqrt(x*x + 1)), which far out is log(x) + log(2)."""
    negative = b.lt(x, 0)
    size = negated_where(b, negative, x)
    far = b.gt(size, _LARGE)
    near = b.select(far, 0, size)
    square = b.mul(near, near)
    excess = b.select(far, b.sub(size, 1), b.add(near, b.div(square, b.add(b.sqrt(b.add(square, 1)), 1))))
    return negated_where(b, negative, b.add(b.log1p(excess), b.mul(b.cast(far, x.dtype), math.log(2))))


@widened
def acosh(b: Builder, x: Value) -> Value:
    return b.mul(asinh(b, b.sqrt(b.mul(b.sub(x, 1), 0.5))), 2)


@widened
def atanh(b: Builder, x: Value) -> Value:
    return b.mul(b.sub(b.log1p(x), b.log1p(b.neg(x))), 0.5)
