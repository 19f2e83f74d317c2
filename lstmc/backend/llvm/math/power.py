"""pow, as exp(y log |x|). The product magnifies the logarithm's error, so that needs more bits than the result."""

from __future__ import annotations

import math

from lstmc.backend.llvm.math import coefficients, exponential, logarithm
from lstmc.backend.llvm.math.polynomial import horner
from lstmc.backend.llvm.math.rounding import nearest
from lstmc.backend.llvm.vector import Vector, multiply_add, where
from lstmc.ir.types import FLOAT64

# A number held as a float64 and the error of that float64.
Pair = tuple[Vector, Vector]


def power(x: Vector, y: Vector) -> Vector:
    """Within 1e-7 in float32 and 3e-16 in float64, with the special cases of C's pow."""
    base = abs(x)
    if x.dtype == FLOAT64:
        magnitude = _positive_power(base, y)
    else:
        magnitude = exponential.exp(y.astype(FLOAT64) * logarithm.log(base.astype(FLOAT64))).astype(x.dtype)
    magnitude = where(y.equals(0) | x.equals(1) | (base.equals(1) & ~y.is_nan()), 1, magnitude)
    whole = nearest(y).equals(y)
    odd = whole & ~nearest(y * 0.5).equals(y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & ~whole
    return where(undefined, math.nan, where(odd, magnitude.with_sign_of(x), magnitude))


def _positive_power(x: Vector, y: Vector) -> Vector:
    log, log_error = _log(x)
    exponent, error = _product(y, logarithm.with_limits(x, log))
    error = multiply_add(y, log_error, error)
    error = where(abs(error) < 1e-9, error, 0)  # anything larger comes of an exponent that saturates
    n, high, (first, second) = exponential.reduce(exponential.saturate(exponent))
    r, r_error = _sum(high, n * -coefficients.LN2[x.width][1] + error)
    linear, linear_error = _sum(x.like(1), r)
    rest = multiply_add(r * r, exponential.curvature(r), multiply_add(r_error, linear, linear_error))
    return (linear + rest) * first * second


def _log(x: Vector) -> Pair:
    """n ln 2 + 2s + 2s^3/3 + ..., with those three terms in double length."""
    n, f = logarithm.decompose(x)
    divisor, divisor_error = _sum(x.like(2), f)
    s = f / divisor
    back, back_error = _product(s, divisor)
    s_error = (f - back - back_error - s * divisor_error) / divisor

    square, square_error = _product(s, s)
    cube, cube_error = _product(square, s)
    two_thirds, two_thirds_error = 2 / 3, 2.0**-53 / 3
    cubic, cubic_error = _product(cube, x.like(two_thirds))
    cubic_error += (cube_error + square_error * s) * two_thirds + cube * two_thirds_error
    rest = cube * square * horner(square, [2 / odd for odd in range(5, 27, 2)]) + 2 * s_error / (1 - square)

    high, low = coefficients.LN2[x.width]
    series, series_error = _sum(2 * s, cubic)
    total, total_error = _sum(n * high, series)
    return _sum(total, total_error + (series_error + cubic_error + n * low + rest))


def _sum(a: Vector, b: Vector) -> Pair:
    """Knuth's exact sum."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _product(a: Vector, b: Vector) -> Pair:
    """Dekker's exact product."""
    product = a * b
    if a.fuses:
        return product, multiply_add(a, b, -product)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(a: Vector) -> Pair:
    spread = a * (2.0**27 + 1)
    high = spread - (spread - a)
    return high, a - high
