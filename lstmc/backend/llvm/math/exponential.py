"""exp and expm1, from x = n ln 2 + r with n whole and |r| <= ln(2) / 2."""

from __future__ import annotations

import math

from lstmc.backend.llvm.math import coefficients
from lstmc.backend.llvm.math.polynomial import paired
from lstmc.backend.llvm.math.rounding import exponent_bias, fraction_bits, shifter
from lstmc.backend.llvm.vector import Vector, multiply_add, where


def exp(x: Vector) -> Vector:
    """Within 2e-7 in float32 and 3e-16 in float64."""
    n, high, (first, second) = reduce(saturate(x))
    return multiply_add(_expm1_of_rest(n, high), first, first) * second


def expm1(x: Vector) -> Vector:
    """Within 3e-7 in float32 and 5e-16 in float64."""
    n, high, (first, second) = reduce(x.clamp(-40, (exponent_bias(x) + 1.25) * math.log(2)))
    small = _expm1_of_rest(n, high)
    half = 0.5 * first * second  # 2^n itself can overflow where the result does not
    return where(n.equals(0), small.with_sign_of(x), 2 * multiply_add(half, small, half - 0.5))


def saturate(x: Vector) -> Vector:
    """Clamp to a little beyond where exp is zero or infinite."""
    limit = (exponent_bias(x) + fraction_bits(x) + 2) * math.log(2)
    return x.clamp(-limit, limit)


def reduce(x: Vector) -> tuple[Vector, Vector, tuple[Vector, Vector]]:
    """n, the part of r that is exact, and 2^n as two factors, so that a result overflows only where it must."""
    # The sum's low bits hold n plus twice the bias, which is the sum of the two factors' exponent fields.
    biased_shifter, place = shifter(x) + 2 * exponent_bias(x), fraction_bits(x)
    shifted = multiply_add(x, math.log2(math.e), biased_shifter)
    n = shifted - biased_shifter
    first = (shifted.bits << (place - 1)) & x.like(math.inf).bits
    second = (shifted.bits << place) - first
    return n, multiply_add(n, -coefficients.LN2[x.width][0], x), (first.view(x.dtype), second.view(x.dtype))


def _expm1_of_rest(n: Vector, high: Vector) -> Vector:
    r = multiply_add(n, -coefficients.LN2[n.width][1], high)
    return multiply_add(r * r, curvature(r), r)


def curvature(r: Vector) -> Vector:
    """(exp(r) - 1 - r) / r^2."""
    return paired(r, r * r, coefficients.EXP[r.width])
