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
_ERFINV_END = 5.9  # just beyond its largest finite value
_ERFINV_PIVOT = 10


def _in_float64(recipe: Callable[[Builder, Value], Value]) -> Callable[[Builder, Value], Value]:
    return functools.wraps(recipe)(lambda b, x: b.cast(recipe(b, b.cast(x, FLOAT64)), x.dtype))


def _polynomial(b: Builder, x: Value, coefficients: Iterable[float]) -> Value:
    """The constant term comes first. Estrin's scheme joins terms in pairs, which keeps each chain of steps short."""
    terms = [b.constant(float(c), x.dtype) for c in coefficients]
    while len(terms) > 1:
        pairs = [b.add(b.mul(high, x), low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], b.mul(x, x)
    return terms[0]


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
    # The recurrence leads from 2 + t, up or down, to the operand.
    whole = b.stop_gradient(b.round(near))
    t, is_below = b.sub(near, whole), b.lt(whole, 2)
    rising = functools.reduce(b.mul, (b.select(b.gt(whole, k), b.add(t, k), 1) for k in range(2, _FAR)))
    falling = b.mul(near, b.select(b.eq(whole, 0), b.add(t, 1), 1))
    logarithm = b.log(b.select(is_far, far, b.select(is_below, falling, rising)))
    stirling = b.mul(b.sub(far, 0.5), b.sub(b.select(is_far, logarithm, 1), 1))
    stirling = b.add(stirling, b.add(b.mul(series, inverse), (math.log(2 * math.pi) - 1) / 2))
    taylor = b.mul(t, _polynomial(b, t, _taylor_coefficients_at_two()))
    y = b.select(is_far, stirling, b.add(taylor, negated_where(b, is_below, logarithm)))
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


@functools.cache
def _erfinv_ratio() -> np.polynomial.Chebyshev:
    """erfinv(x) / x as a series in 1 / (10 - log(1 - x*x)), fitted at x = erf(y)."""
    y = np.linspace(1e-9, _ERFINV_END, 1000)
    x, rest = np.array([*map(math.erf, y)]), np.array([*map(math.erfc, y)])
    return np.polynomial.Chebyshev.fit(1 / (_ERFINV_PIVOT - np.log(rest * (1 + x))), y / x, 34)


@_in_float64
def erfinv(b: Builder, x: Value) -> Value:
    """The inverse of erf, as x times a polynomial."""
    is_end = b.eq(b.abs(x), 1)
    inside = b.select(is_end, 0, x)
    logarithm = b.log(b.mul(b.sub(1, inside), b.add(inside, 1)))
    ratio = _erfinv_ratio()
    offset, scale = map(float, ratio.mapparms())
    t = b.add(b.div(scale, b.sub(_ERFINV_PIVOT, logarithm)), offset)
    y = b.mul(inside, _polynomial(b, t, np.polynomial.chebyshev.cheb2poly(ratio.coef)))
    return b.select(is_end, b.select(b.lt(x, 0), b.constant(-math.inf, x.dtype), math.inf), y)
