"""tanh and sigmoid. In float32 they are the inner loop of every gate, so each instruction counts."""

from __future__ import annotations

import math

from lstmc.backend.llvm.math import coefficients
from lstmc.backend.llvm.math.exponential import exp, expm1
from lstmc.backend.llvm.math.polynomial import paired
from lstmc.backend.llvm.math.rounding import exponent_bias, fraction_bits, shifter
from lstmc.backend.llvm.vector import Vector, multiply_add, where
from lstmc.ir.types import FLOAT64

_SCALING = 32  # in powers of two


def tanh(x: Vector) -> Vector:
    """Within 6e-7 in float32 and 6e-16 in float64. Odd, never beyond 1, and exactly 1 at infinity.

    float32 uses x P(x^2) / Q(x^2). Only the square is clamped on the way in: past that point the quotient
    grows with x until the final clamp takes over.
    """
    if x.dtype == FLOAT64:
        grown = expm1(2 * abs(x).at_most(20))
        return (grown / (grown + 2)).with_sign_of(x)
    square = (x * x).at_most(coefficients.TANH_LIMIT**2)
    fourth = square * square
    # x stays out of the division, which is slow on a denormal.
    ratio = paired(square, fourth, coefficients.TANH_NUMERATOR) / paired(square, fourth, coefficients.TANH_DENOMINATOR)
    return (x * ratio).clamp(-1, 1)


def sigmoid(x: Vector) -> Vector:
    """In float32 within 3e-7 absolutely and 6e-6 relatively; in float64 within 5e-16 relatively.

    With exp(-x) = 2^n 2^f, float32 takes 2^f as P(f) / P(-f) for a quadratic P. That costs no division of its
    own, since 1 / (1 + 2^n P(f) / P(-f)) = P(-f) / (P(-f) + 2^n P(f)).
    """
    if x.dtype == FLOAT64:
        small = exp(-abs(x))
        return where(x < 0, small, 1) / (1 + small)
    # Both sides of the fraction are scaled down, so that 2^n stays finite while the result is a denormal.
    # At the lower bound it has the bits of infinity, which makes the result exactly zero.
    x, scale = x.clamp(-(128 + _SCALING) * math.log(2), 32), 2.0**-_SCALING
    biased_shifter = shifter(x) + exponent_bias(x) - _SCALING
    shifted = multiply_add(x, -math.log2(math.e), biased_shifter)
    f = multiply_add(x, -math.log2(math.e), biased_shifter - shifted)
    two_to_the_n = (shifted.bits << fraction_bits(x)).view(x.dtype)
    constant, slope = coefficients.SIGMOID
    rising = multiply_add(f + slope, f, constant)
    falling = multiply_add(multiply_add(f, scale, -slope * scale), f, constant * scale)
    return falling / multiply_add(two_to_the_n, rising, falling)
