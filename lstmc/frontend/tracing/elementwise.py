"""Elementwise operations, with NumPy's promotion and broadcasting. On Python numbers alone they give one."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.tracing import trees
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.promotion import common_dtype, converted, float_dtype, promoted
from lstmc.frontend.tracing.staging import integer, is_static, lift, op
from lstmc.frontend.tracing.tracer import Tracer, of_sizes
from lstmc.ir import Builder, Value
from lstmc.ir.types import BOOL, FLOAT32, FLOAT64, INT64, DType, is_float, is_integer

# From the operands to the type that they are all converted to.
TypeRule: TypeAlias = Callable[[Sequence[Tracer]], DType]


def _numeric(operands: Sequence[Tracer]) -> DType:
    """Python's bools count as integers."""
    dtype = common_dtype(operands)
    return INT64 if dtype == BOOL and all(x.weak for x in operands) else dtype


def _counting(operands: Sequence[Tracer]) -> DType:
    """For operations that NumPy does on bools by way of int8."""
    dtype = _numeric(operands)
    return np.dtype("int8") if dtype == BOOL else dtype


def _floating(operands: Sequence[Tracer]) -> DType:
    return float_dtype(_numeric(operands))


def _dividing(operands: Sequence[Tracer]) -> DType:
    dtype = common_dtype(operands)
    return dtype if is_float(dtype) else FLOAT64


def _comparing(operands: Sequence[Tracer]) -> DType:
    """A Python integer can be compared with an array whose type it does not fit."""
    dtype = _counting(operands)
    return INT64 if is_integer(dtype) and dtype.itemsize < 8 and any(x.weak for x in operands) else dtype


def _logical(operands: Sequence[Tracer]) -> DType:
    return BOOL


def _apply(rule: TypeRule, build: Callable[..., Value], *arguments: Any) -> Tracer:
    operands = [lift(x) for x in arguments]
    dtype = rule(operands)
    result = build(builder(), *(converted(x, dtype) for x in operands))
    return Tracer(result, weak=all(x.weak for x in operands))


def _unary(name: str, rule: TypeRule, build: Callable[[Builder, Value], Value], doc: str = "") -> Callable[..., Any]:
    def function(x: Any, /) -> Any:
        return _apply(rule, build, x)

    return _published(function, name, doc)


def _binary(name: str, rule: TypeRule, build: Callable[[Builder, Value, Value], Value]) -> Callable[..., Any]:
    def function(x1: Any, x2: Any, /) -> Any:
        size = of_sizes(name, x1, x2) if name in ("maximum", "minimum") else None
        return _apply(rule, build, x1, x2) if size is None else size

    return _published(function, name, "")


def _published(function: Callable[..., Any], name: str, doc: str) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc or f"As `numpy.{name}`."
    return op(function)


def _on_bools(logical: Callable[..., Value], otherwise: Callable[..., Value]) -> Callable[..., Value]:
    return lambda b, *operands: (logical if operands[0].dtype == BOOL else otherwise)(b, *operands)


def _on_floats(build: Callable[[Builder, Value], Value]) -> Callable[[Builder, Value], Value]:
    return lambda b, x: build(b, x) if is_float(x.dtype) else x


def _trunc(b: Builder, x: Value) -> Value:
    return b.select(b.lt(x, 0), b.ceil(x), b.floor(x))


def _divmod(b: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """The quotient rounded down, and a remainder with the sign of the divisor."""
    dtype = x.dtype
    if is_float(dtype):
        x, y = b.cast(x, FLOAT64), b.cast(y, FLOAT64)
        quotient = b.floor(b.div(x, y))
        # With y in two short parts, each product is exact while the quotient is below 2**24.
        head = b.cast(b.cast(b.clip(y, -1e38, 1e38), FLOAT32), FLOAT64)
        remainder = b.select(
            b.eq(quotient, 0), x, b.sub(b.sub(x, b.mul(quotient, head)), b.mul(quotient, b.sub(y, head)))
        )
    else:
        quotient, remainder = b.div(x, y), b.rem(x, y)
    overshot = b.or_(b.and_(b.lt(remainder, 0), b.gt(y, 0)), b.and_(b.gt(remainder, 0), b.lt(y, 0)))
    quotient, remainder = b.sub(quotient, b.cast(overshot, x.dtype)), b.select(overshot, b.add(remainder, y), remainder)
    return b.cast(quotient, dtype), b.cast(remainder, dtype)


def _power(b: Builder, x: Value, y: Value) -> Value:
    exponent = y.constant.item() if y.constant is not None and y.rank == 0 else None
    if is_float(x.dtype) and exponent not in (1, 2, 3, 4):
        return b.sqrt(x) if exponent == 0.5 else b.pow(x, y)
    result: Value | None = None
    if exponent is not None and exponent > 0:
        for bit in f"{int(exponent):b}"[1:]:
            square = b.mul(result or x, result or x)
            result = b.mul(square, x) if bit == "1" else square
        return result or x
    y = b.check(b.ge(y, 0), y, "condition", "an integer cannot be raised to a negative integer power; use a float")
    result = b.constant(1, x.dtype)
    for position in range(8 * x.dtype.itemsize):
        result = b.select(b.eq(b.and_(b.shift_right(y, position), 1), 1), b.mul(result, x), result)
        x = b.mul(x, x)
    return result


def _logaddexp(b: Builder, x: Value, y: Value) -> Value:
    # Equal infinities would give NaN as their difference. At a tie, `maximum` alone has the right derivative.
    gap = b.select(b.eq(x, y), 0, b.abs(b.sub(x, y)))
    return b.add(b.maximum(x, y), b.log1p(b.exp(b.neg(gap))))


def _sinh(b: Builder, x: Value) -> Value:
    """From the half angle, so that it neither cancels near zero nor overflows early."""
    half = b.mul(x, 0.5)
    return b.mul(b.mul(b.tanh(half), b.mul(_cosh(b, half), 2)), _cosh(b, half))


def _cosh(b: Builder, x: Value) -> Value:
    return b.add(b.mul(b.exp(x), 0.5), b.mul(b.exp(b.neg(x)), 0.5))


add = _binary("add", _numeric, _on_bools(Builder.or_, Builder.add))
subtract = _binary("subtract", _numeric, Builder.sub)
multiply = _binary("multiply", _numeric, _on_bools(Builder.and_, Builder.mul))
divide = _binary("divide", _dividing, Builder.div)
floor_divide = _binary("floor_divide", _counting, lambda b, x, y: _divmod(b, x, y)[0])
remainder = _binary("remainder", _counting, lambda b, x, y: _divmod(b, x, y)[1])
power = _binary("power", _counting, _power)
maximum = _binary("maximum", common_dtype, _on_bools(Builder.or_, Builder.maximum))
minimum = _binary("minimum", common_dtype, _on_bools(Builder.and_, Builder.minimum))
logaddexp = _binary("logaddexp", _floating, _logaddexp)

positive = _unary("positive", _numeric, lambda b, x: x)
negative = _unary("negative", _numeric, Builder.neg)
absolute = _unary("absolute", _numeric, _on_bools(lambda b, x: x, Builder.abs))
sign = _unary("sign", _numeric, Builder.sign)
square = _unary("square", _counting, lambda b, x: b.mul(x, x))
reciprocal = _unary("reciprocal", _counting, lambda b, x: b.div(1, x))
floor = _unary("floor", _numeric, _on_floats(Builder.floor))
ceil = _unary("ceil", _numeric, _on_floats(Builder.ceil))
trunc = _unary("trunc", _numeric, _on_floats(_trunc))

sqrt = _unary("sqrt", _floating, Builder.sqrt)
exp = _unary("exp", _floating, Builder.exp)
expm1 = _unary("expm1", _floating, Builder.expm1)
log = _unary("log", _floating, Builder.log)
log1p = _unary("log1p", _floating, Builder.log1p)
log2 = _unary("log2", _floating, lambda b, x: b.div(b.log(x), math.log(2)))
log10 = _unary("log10", _floating, lambda b, x: b.div(b.log(x), math.log(10)))
sin = _unary("sin", _floating, Builder.sin)
cos = _unary("cos", _floating, Builder.cos)
tan = _unary("tan", _floating, lambda b, x: b.div(b.sin(x), b.cos(x)))
sinh = _unary("sinh", _floating, _sinh)
cosh = _unary("cosh", _floating, _cosh)
tanh = _unary("tanh", _floating, Builder.tanh)
erf = _unary("erf", _floating, Builder.erf, "The error function.")
sigmoid = _unary("sigmoid", _floating, Builder.sigmoid, "1 / (1 + exp(-x)), without overflow.")
relu = _unary("relu", _counting, Builder.relu, "maximum(x, 0), with a derivative of zero at zero.")
softplus = _unary(
    "softplus", _floating, lambda b, x: _logaddexp(b, x, b.constant(0, x.dtype)), "log(1 + exp(x)), without overflow."
)

equal = _binary("equal", _comparing, Builder.eq)
not_equal = _binary("not_equal", _comparing, Builder.ne)
less = _binary("less", _comparing, Builder.lt)
less_equal = _binary("less_equal", _comparing, Builder.le)
greater = _binary("greater", _comparing, Builder.gt)
greater_equal = _binary("greater_equal", _comparing, Builder.ge)
isnan = _unary("isnan", _floating, lambda b, x: b.ne(x, x))
isinf = _unary("isinf", _floating, lambda b, x: b.eq(b.abs(x), math.inf))
isfinite = _unary("isfinite", _floating, lambda b, x: b.lt(b.abs(x), math.inf))

logical_and = _binary("logical_and", _logical, Builder.and_)
logical_or = _binary("logical_or", _logical, Builder.or_)
logical_xor = _binary("logical_xor", _logical, Builder.xor)
logical_not = _unary("logical_not", _logical, Builder.not_)
bitwise_and = _binary("bitwise_and", common_dtype, Builder.and_)
bitwise_or = _binary("bitwise_or", common_dtype, Builder.or_)
bitwise_xor = _binary("bitwise_xor", common_dtype, Builder.xor)
invert = _unary("invert", _numeric, Builder.not_)
left_shift = _binary("left_shift", _counting, Builder.shift_left)
right_shift = _binary("right_shift", _counting, Builder.shift_right)


@op
def stop_gradient(x: Any, /) -> Any:
    """`x`, an array or any nesting of arrays, as a constant that no gradient flows through."""

    def stopped(leaf: Any) -> Any:
        if is_static(leaf) or not is_float((traced := lift(leaf)).dtype):
            return leaf
        return Tracer(builder().stop_gradient(traced.value), weak=traced.weak)

    return trees.map_leaves(stopped, x)


@op
def round(a: Any, decimals: Any = 0) -> Any:
    """As `numpy.round`: halves go to the even neighbour."""
    x, places = lift(a), integer(decimals, "decimals")
    if abs(places) > sys.float_info.max_10_exp:
        raise Error(f"round cannot scale by 10 to the power of {places}; pass fewer decimals")
    if places == 0 or (places > 0 and not is_float(x.dtype)):
        return _apply(_numeric, _on_floats(Builder.round), x)
    scale = 10.0 ** abs(places)
    rounded = round(x * scale) / scale if places > 0 else round(x / scale) * scale
    return Tracer(converted(rounded, x.dtype), weak=x.weak)


@op
def where(condition: Any, x: Any, y: Any, /) -> Any:
    """`x` where `condition` holds, else `y`. Both are computed."""
    mask, *choices = operands = [lift(operand) for operand in (condition, x, y)]
    result = builder().select(converted(mask, BOOL), *promoted(choices))
    # NumPy would turn a choice between two Python floats into float64, and with it all that follows.
    return Tracer(result, weak=result.rank == 0 and all(operand.weak for operand in operands[1:]))


@op
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """As `numpy.clip`. The derivative at a bound is one."""
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise Error("clip is given a bound twice; pass a_min and a_max, or min and max")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    result = lift(a)
    for bound, beyond in ((low, Builder.lt), (high, Builder.gt)):
        if bound is not None:
            result = _apply(_counting, _bounded(beyond), result, bound)
    return result


def _bounded(beyond: Callable[[Builder, Value, Value], Value]) -> Callable[[Builder, Value, Value], Value]:
    return lambda b, x, bound: b.select(b.or_(beyond(b, x, bound), b.ne(bound, bound)), bound, x)
