"""The gamma and error functions that probability distributions need.

They are computed in float64. Their branches keep the rules of `arithmetic.py`, so their derivatives are accurate too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from lstmc.frontend.library.arithmetic import negated_where
from lstmc.ir import Builder, Value
from lstmc.ir.types import FLOAT64

# From here on, the asymptotic series in the Bernoulli numbers B2, B4, ... are as accurate as float64.
_FAR = 10
_BERNOULLI = dict(enumerate((1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510), 1))

_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at zero
_ERFC_END = 28  # from here on it rounds to zero
_ERFC_PIVOT = 3.75


def _in_float64(recipe: Callable[[Builder, Value], Value]) -> Callable[[Builder, Value], Value]:
    return functools.wraps(recipe)(lambda b, x: b.cast(recipe(b, b.cast(x, FLOAT64)), x.dtype))


def _polynomial(b: Builder, x: Value, coefficients: Iterable[float]) -> Value:
    """The constant term comes first."""
    *lower, top = map(float, coefficients)
    return functools.reduce(lambda y, c: b.add(b.mul(y, x), c), reversed(lower), b.constant(top, x.dtype))


def _taylor_coefficients_at_two() -> list[float]:
    """Those of lgamma(2 + t) / t. They hold zeta(k) - 1, whose tail is summed by Euler and Maclaurin's formula."""
    k, n = np.arange(2, 28), 1000.0
    tails = n ** (1 - k) / (k - 1) + n**-k / 2 + k * n ** (-k - 1) / 12
    zetas = [math.fsum(row) for row in np.arange(2, n) ** -k[:, None]] + tails
    return [1 - np.euler_gamma, *((-1.0) ** k * zetas / k)]


def _reflected(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    """Gives whether `x` is negative, its size, and where it is negative, pi times its distance from an integer."""
    negative = b.lt(x, 0)
    return negative, negated_where(b, negative, x), b.mul(b.select(negative, b.sub(x, b.round(x)), 0.25), math.pi)


@_in_float64
def lgamma(b: Builder, x: Value) -> Value:
    """The logarithm of the gamma function's size. Near its roots at 1 and 2 the relative error stays small."""
    negative, size, angle = _reflected(b, x)
    is_far = b.ge(size, _FAR)
    far, near = b.select(is_far, size, _FAR), b.select(is_far, 2, size)
    inverse = b.div(1, far)
    series = _polynomial(b, b.mul(inverse, inverse), (c / (2 * k * (2 * k - 1)) for k, c in _BERNOULLI.items()))
    stirling = b.mul(b.sub(far, 0.5), b.sub(b.log(far), 1))
    stirling = b.add(stirling, b.add(b.mul(series, inverse), (math.log(2 * math.pi) - 1) / 2))
    # The recurrence leads from 2 + t, up or down, to the operand.
    whole = b.stop_gradient(b.round(near))
    t = b.sub(near, whole)
    rising = functools.reduce(b.mul, (b.select(b.gt(whole, k), b.add(t, k), 1) for k in range(2, _FAR)))
    steps = b.sub(b.log(rising), b.log(b.select(b.eq(whole, 0), near, 1)))
    steps = b.sub(steps, b.log1p(b.select(b.lt(whole, 2), t, 0)))
    y = b.select(is_far, stirling, b.add(b.mul(t, _polynomial(b, t, _taylor_coefficients_at_two())), steps))
    mirror = b.add(b.log(b.abs(b.sin(angle))), b.log(b.div(b.select(negative, size, 1), math.pi)))
    return b.select(b.eq(size, math.inf), math.inf, b.select(negative, b.neg(b.add(mirror, y)), y))


@_in_float64
def digamma(b: Builder, x: Value) -> Value:
    """The derivative of `lgamma`. It is NaN at the negative integers."""
    negative, size, angle = _reflected(b, x)
    near = b.select(negative, b.add(size, 1), x)
    far = b.add(near, _FAR)
    inverse = b.div(1, far)
    series = _polynomial(b, b.mul(inverse, inverse), (0, *(c / (2 * k) for k, c in _BERNOULLI.items())))
    steps = functools.reduce(b.add, (b.div(1, b.add(near, k) if k else near) for k in reversed(range(_FAR))))
    y = b.sub(b.sub(b.log(far), b.add(b.mul(inverse, 0.5), series)), steps)
    mirrored = b.sub(y, b.div(b.mul(b.cos(angle), math.pi), b.sin(angle)))
    return b.select(b.eq(angle, 0), math.nan, b.select(negative, mirrored, y))


@functools.cache
def _erfc_coefficients() -> Sequence[float]:
    """Those of (1 + 2x) exp(x*x) erfc(x) in (x - 3.75) / (x + 3.75), as Shepherd and Laframboise (1981) propose."""

    def scaled(t: float) -> float:
        x = _ERFC_PIVOT * (1 + t) / (1 - t)
        fraction = functools.reduce(lambda tail, k: x + k / 2 / tail, range(200, 0, -1), x)
        return (1 + 2 * x) * (math.exp(x * x) * math.erfc(x) if x < 2 else _ERF_SLOPE / 2 / fraction)

    points = np.polynomial.chebyshev.chebpts1(200)
    return list(np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebfit(points, [*map(scaled, points)], 24)))


@_in_float64
def erfc(b: Builder, x: Value) -> Value:
    """1 - erf(x), with a small relative error in the tail."""
    negative = b.lt(x, 0)
    size = negated_where(b, negative, x)
    size = b.select(b.gt(size, _ERFC_END), _ERFC_END, size)
    scaled = _polynomial(b, b.div(b.sub(size, _ERFC_PIVOT), b.add(size, _ERFC_PIVOT)), _erfc_coefficients())
    y = b.mul(b.div(scaled, b.add(b.mul(size, 2), 1)), b.exp(b.neg(b.mul(size, size))))
    return b.select(negative, b.sub(2, y), y)


@_in_float64
def erfinv(b: Builder, x: Value) -> Value:
    """Takes three of Halley's steps from Winitzki's approximation. Only the last two carry the derivative."""
    negative = b.lt(x, 0)
    size = negated_where(b, negative, x)
    is_end = b.eq(size, 1)
    size = b.select(is_end, 0, size)
    logarithm, constant = b.add(b.log1p(b.neg(size)), b.log1p(size)), 0.147
    middle, ratio = b.add(b.mul(logarithm, 0.5), 2 / (math.pi * constant)), b.div(logarithm, constant)
    y = b.sqrt(b.maximum(b.sub(b.sqrt(b.sub(b.mul(middle, middle), ratio)), middle), 0))
    y = b.select(b.lt(size, 1e-3), b.div(size, _ERF_SLOPE), y)
    for step in range(3):
        y = b.stop_gradient(y) if step < 2 else y
        excess = b.select(b.gt(size, 0.5), b.sub(b.sub(1, size), erfc(b, y)), b.sub(b.erf(y), size))
        newton = b.mul(b.div(excess, _ERF_SLOPE), b.exp(b.mul(y, y)))
        y = b.sub(y, b.div(newton, b.add(b.mul(y, newton), 1)))
    return negated_where(b, negative, b.select(is_end, math.inf, y))
