"""Arithmetic beyond the builder's own, and what the recipes of this library share.

A recipe's derivative is that of its steps, so a recipe with branches keeps two rules:

- Each branch is an identity up to and including its ends, and `select` picks one. `abs` and `maximum` would blend
  the slopes of two branches where they meet, and the blend is not the function's slope.
- A branch that is not taken gets harmless operands. Its cotangent is zero, but zero times infinity is NaN.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from lstmc.ir import Builder, Value
from lstmc.ir.types import FLOAT32, NARROW_FLOATS, computation_dtype, is_float

P = ParamSpec("P")


def widened(recipe: Callable[Concatenate[Builder, P], Value]) -> Callable[Concatenate[Builder, P], Value]:
    """Narrow floats go in as float32, and the result is rounded once, so that no step overflows or rounds early."""

    @functools.wraps(recipe)
    def wide(b: Builder, /, *args: P.args, **kwargs: P.kwargs) -> Value:
        narrow = {x: b.cast(x, FLOAT32) for x in args if isinstance(x, Value) and x.dtype in NARROW_FLOATS}
        result = recipe(b, *(narrow.get(x, x) if isinstance(x, Value) else x for x in args), **kwargs)  # type: ignore[arg-type]
        return b.cast(result, next(iter(narrow)).dtype) if narrow else result

    return wide


def total(b: Builder, *terms: Value | None) -> Value:
    """The sum of the terms that are present, as when a bias is optional."""
    return functools.reduce(b.add, filter(None, terms))


def negated_where(b: Builder, condition: Value, x: Value) -> Value:
    return b.select(condition, b.neg(x), x)


def trunc(b: Builder, x: Value) -> Value:
    return b.select(b.lt(x, 0), b.ceil(x), b.floor(x))


def floor_divmod(b: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """The quotient rounded down, and a remainder with the sign of the divisor."""
    dtype = x.dtype
    x, y = (b.cast(operand, computation_dtype(dtype)) for operand in (x, y))
    quotient, remainder = b.div(x, y), b.rem(x, y)
    if is_float(dtype):  # the plain quotient may have been rounded up to a whole number
        quotient = b.apply("round", b.select(b.eq(y, 0), quotient, b.div(b.sub(x, remainder), y)))
    overshot = b.or_(b.and_(b.lt(remainder, 0), b.gt(y, 0)), b.and_(b.gt(remainder, 0), b.lt(y, 0)))
    quotient, remainder = b.sub(quotient, b.cast(overshot, x.dtype)), b.select(overshot, b.add(remainder, y), remainder)
    return b.cast(quotient, dtype), b.cast(remainder, dtype)


@widened
def fixed_power(b: Builder, x: Value, exponent: int) -> Value:
    """By repeated squaring. The exponent is positive."""
    result = x
    for bit in f"{exponent:b}"[1:]:
        result = b.mul(result, result)
        result = b.mul(result, x) if bit == "1" else result
    return result


def integer_power(b: Builder, x: Value, y: Value) -> Value:
    """By repeated squaring, as floats do not hold every int64. `y` is not negative."""
    result = b.constant(1, x.dtype)
    for position in range(8 * y.dtype.itemsize):
        result = b.select(b.eq(b.and_(b.shift_right(y, position), 1), 1), b.mul(result, x), result)
        x = b.mul(x, x)
    return result


def norm_root(b: Builder, powers: Value, p: float = 2) -> Value:
    """The last step of a norm. The root is infinitely steep at zero, where a norm's gradient is taken to be zero."""
    powers = b.select(b.eq(powers, 0), 0, powers)
    return b.sqrt(powers) if p == 2 else b.pow(powers, 1 / p)
