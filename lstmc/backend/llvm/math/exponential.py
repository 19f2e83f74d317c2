"""exp and expm1, from x = n ln 2 + r with n whole and |r| <= ln(2) / 2."""

from __future__ import annotations

import math

from lstmc.backend.llvm.math import coefficients
from lstmc.backend.llvm.math.polynomial import paired
from lstmc.backend.llvm.math.rounding import exponent_bias, fraction_bits, shifter
from lstmc.backend.llvm.vector import Vector, multiply_add, where


def exp(x: Vector) -> Vector:
    """Within 2e-7 in float32 and 3e-16 in float64."""
    n, high, low = reduce(saturate(x))
    r = high + low
    return scale(1 + multiply_add(r * r, curvature(r), r), n)


def expm1(x: Vector) -> Vector:
    """Within 3e-7 in float32 and 5e-16 in float64."""
    n, high, low = reduce(x.clamp(-40, (exponent_bias(x) + 1.25) * math.log(2)))
    r = high + low
    small = multiply_add(r * r, curvature(r), r)
    half = _power_of_two(n - 1, x)  # 2^n itself can overflow where the result does not
    return where(n.equals(0), small.with_sign_of(x), 2 * multiply_add(half, small, half - 0.5))


def saturate(x: Vector) -> Vector:
    """Clamp to a little beyond where exp is zero or infinite."""
    limit = (exponent_bias(x) + fraction_bits(x) + 2) * math.log(2)
    return x.clamp(-limit, limit)


def reduce(x: Vector) -> tuple[Vector, Vector, Vector]:
    """n as an integer, and r as an exact part and a small correction."""
    shifted = multiply_add(x, math.log2(math.e), shifter(x))
    n = shifted - shifter(x)
    high, low = coefficients.LN2[x.width]
    return shifted.bits - x.like(shifter(x)).bits, multiply_add(n, -high, x), n * -low


def curvature(r: Vector) -> Vector:
    """(exp(r) - 1 - r) / r^2."""
    return paired(r, r * r, coefficients.EXP[r.width])


def scale(x: Vector, n: Vector) -> Vector:
    """x 2^n, in two steps so that it overflows and underflows only where the result does."""
    half = n >> 1
    return x * _power_of_two(half, x) * _power_of_two(n - half, x)


def _power_of_two(n: Vector, like: Vector) -> Vector:
    return ((n + exponent_bias(like)) << fraction_bits(like)).view(like.dtype)
