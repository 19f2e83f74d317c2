"""log and log1p, from x = 2^n (1 + f) and log(1 + f) = 2 atanh(s), where s = f / (2 + f)."""

from __future__ import annotations

import math

from lstmc.backend.llvm.math import coefficients
from lstmc.backend.llvm.math.polynomial import horner
from lstmc.backend.llvm.math.rounding import exponent_bias, fraction_bits
from lstmc.backend.llvm.vector import Vector, multiply_add, where
from lstmc.ir.types import INT32


def log(x: Vector) -> Vector:
    """Within 2e-7 in float32 and 3e-16 in float64."""
    n, f = decompose(x)
    s = f / (2 + f)
    square = s * s
    high, low = coefficients.LN2[x.width]
    # 2s = f - sf, which leaves the exact f as the leading term.
    correction = multiply_add(s, square * horner(square, coefficients.LOG[x.width]) - f, n * low)
    return with_limits(x, multiply_add(n, high, f + correction))


def log1p(x: Vector) -> Vector:
    """Within 3e-7 in float32 and 5e-16 in float64."""
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return where(rounded.equals(1), x, log(rounded) + where(lost.is_nan(), 0, lost))


def decompose(x: Vector) -> tuple[Vector, Vector]:
    """n and f, both exact, with 1 + f between the square roots of a half and of two."""
    places = fraction_bits(x)
    denormal = x < 2.0 ** (1 - exponent_bias(x))
    bits = where(denormal, x * 2.0**places, x).bits
    exponent = (bits - x.like(math.sqrt(0.5)).bits) >> places
    n = exponent.astype(INT32).astype(x.dtype)
    return where(denormal, n - places, n), (bits - (exponent << places)).view(x.dtype) - 1


def with_limits(x: Vector, logarithm: Vector) -> Vector:
    """Complete a logarithm that is right for positive, finite x."""
    return where(x > 0, where(x < math.inf, logarithm, x), where(x.equals(0), -math.inf, x.like(math.nan)))
