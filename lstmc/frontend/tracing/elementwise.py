"""Elementwise operations, with NumPy's promotion and broadcasting. On Python numbers alone they give one."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.library import activations, arithmetic, logarithms, special, trigonometry
from lstmc.frontend.library.control import selected
from lstmc.frontend.tracing import trees
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.integers import on_python_integers
from lstmc.frontend.tracing.promotion import common_dtype, converted, float_dtype, promoted
from lstmc.frontend.tracing.sizes import of_sizes
from lstmc.frontend.tracing.staging import integer, is_static, lift, named_op, op
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Builder, Value
from lstmc.ir.types import BOOL, FLOAT64, INT64, DType, is_float, is_integer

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


def _apply(rule: TypeRule, build: Callable[..., Value], *arguments: Any, name: str = "") -> Tracer:
    operands = [lift(x) for x in arguments]
    dtype, is_weak = rule(operands), all(x.weak for x in operands)
    if is_weak and dtype == INT64:
        return on_python_integers(name, build, operands)
    return Tracer(build(builder(), *(converted(x, dtype) for x in operands)), weak=is_weak)


def _unary(name: str, rule: TypeRule, build: Callable[[Builder, Value], Value], doc: str = "") -> Callable[..., Any]:
    def function(x: Any, /) -> Any:
        return _apply(rule, build, x, name=name)

    return named_op(function, name, doc or f"As `numpy.{name}`.")


def _binary(name: str, rule: TypeRule, build: Callable[[Builder, Value, Value], Value]) -> Callable[..., Any]:
    def function(x1: Any, x2: Any, /) -> Any:
        size = of_sizes(name, x1, x2)
        return _apply(rule, build, x1, x2, name=name) if size is None else size

    return named_op(function, name, f"As `numpy.{name}`.")


def _on_bools(logical: Callable[..., Value], otherwise: Callable[..., Value]) -> Callable[..., Value]:
    return lambda b, *operands: (logical if operands[0].dtype == BOOL else otherwise)(b, *operands)


def _on_floats(build: Callable[[Builder, Value], Value]) -> Callable[[Builder, Value], Value]:
    return lambda b, x: build(b, x) if is_float(x.dtype) else x


def _power(b: Builder, x: Value, y: Value) -> Value:
    exponent = y.constant.item() if y.constant is not None and y.rank == 0 else None
    if is_float(x.dtype) and exponent not in (1, 2, 3, 4):
        return b.sqrt(x) if exponent == 0.5 else b.pow(x, y)
    if exponent is not None and exponent > 0:
        return arithmetic.fixed_power(b, x, int(exponent))
    y = b.check(b.ge(y, 0), y, "condition", "an integer cannot be raised to a negative integer power; use a float")
    return arithmetic.integer_power(b, x, y)


add = _binary("add", _numeric, _on_bools(Builder.or_, Builder.add))
subtract = _binary("subtract", _numeric, Builder.sub)
multiply = _binary("multiply", _numeric, _on_bools(Builder.and_, Builder.mul))
divide = _binary("divide", _dividing, Builder.div)
floor_divide = _binary("floor_divide", _counting, lambda b, x, y: arithmetic.floor_divmod(b, x, y)[0])
remainder = _binary("remainder", _counting, lambda b, x, y: arithmetic.floor_divmod(b, x, y)[1])
power = _binary("power", _counting, _power)
maximum = _binary("maximum", common_dtype, _on_bools(Builder.or_, Builder.maximum))
minimum = _binary("minimum", common_dtype, _on_bools(Builder.and_, Builder.minimum))
logaddexp = _binary("logaddexp", _floating, logarithms.log_add_exp)

positive = _unary("positive", _numeric, lambda b, x: x)
negative = _unary("negative", _numeric, Builder.neg)
absolute = _unary("absolute", _numeric, _on_bools(lambda b, x: x, Builder.abs))
sign = _unary("sign", _numeric, Builder.sign)
square = _unary("square", _counting, lambda b, x: b.mul(x, x))
reciprocal = _unary("reciprocal", _counting, lambda b, x: b.div(1, x))
floor = _unary("floor", _numeric, _on_floats(Builder.floor))
ceil = _unary("ceil", _numeric, _on_floats(Builder.ceil))
trunc = _unary("trunc", _numeric, _on_floats(arithmetic.trunc))

sqrt = _unary("sqrt", _floating, Builder.sqrt)
exp = _unary("exp", _floating, Builder.exp)
expm1 = _unary("expm1", _floating, Builder.expm1)
log = _unary("log", _floating, logarithms.log)
log1p = _unary("log1p", _floating, Builder.log1p)
log2 = _unary("log2", _floating, lambda b, x: logarithms.log_in_base(b, x, 2))
log10 = _unary("log10", _floating, lambda b, x: logarithms.log_in_base(b, x, 10))
sin = _unary("sin", _floating, Builder.sin)
cos = _unary("cos", _floating, Builder.cos)
tan = _unary("tan", _floating, trigonometry.tan)
arcsin = _unary("arcsin", _floating, trigonometry.asin)
arccos = _unary("arccos", _floating, trigonometry.acos)
arctan = _unary("arctan", _floating, Builder.atan)
arctan2 = _binary("arctan2", _floating, trigonometry.atan2)
sinh = _unary("sinh", _floating, trigonometry.sinh)
cosh = _unary("cosh", _floating, trigonometry.cosh)
tanh = _unary("tanh", _floating, Builder.tanh)
arcsinh = _unary("arcsinh", _floating, trigonometry.asinh)
arccosh = _unary("arccosh", _floating, trigonometry.acosh)
arctanh = _unary("arctanh", _floating, trigonometry.atanh)
erf = _unary("erf", _floating, Builder.erf, "The error function.")
erfc = _unary("erfc", _floating, special.erfc, "1 - erf(x), without cancellation.")
erfinv = _unary("erfinv", _floating, special.erfinv, "The inverse of the error function.")
gammaln = _unary("gammaln", _floating, special.lgamma, "The logarithm of the gamma function's absolute value.")
digamma = _unary("digamma", _floating, special.digamma, "The derivative of `gammaln`.")
sigmoid = _unary("sigmoid", _floating, Builder.sigmoid, "1 / (1 + exp(-x)), without overflow.")
relu = _unary("relu", _counting, Builder.relu, "maximum(x, 0), with a derivative of zero at zero.")
softplus = _unary("softplus", _floating, logarithms.softplus, "log(1 + exp(x)), without overflow.")
log_sigmoid = _unary("log_sigmoid", _floating, logarithms.log_sigmoid, "log(sigmoid(x)), without underflow.")
silu = _unary("silu", _floating, activations.silu, "x * sigmoid(x).")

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
def gelu(x: Any, /, approximate: str = "none") -> Any:
    """x times the normal distribution function at x. With `approximate="tanh"`, the usual approximation of it."""
    if approximate not in ("none", "tanh"):
        raise Error(f"approximate is {approximate!r}, but must be 'none' or 'tanh'")
    return _apply(_floating, lambda b, x: activations.gelu(b, x, approximate), x)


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
    result = selected(builder(), converted(mask, BOOL), *promoted(choices))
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
