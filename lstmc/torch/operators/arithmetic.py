"""Elementwise operators and products."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lstmc import ops
from lstmc.errors import Error
from lstmc.frontend.tracing import elementwise
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Builder
from lstmc.ir.types import is_float
from lstmc.torch.operators.table import Context, built, cast, rule, scaled

_SAME_NAMES = (
    "abs acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor floor_divide log log10 log1p log2 "
    "logaddexp maximum minimum outer reciprocal remainder sin sinh sqrt square tan trunc "
    "bitwise_and bitwise_or bitwise_xor digamma erfc erfinv lgamma"
)
for _name in _SAME_NAMES.split():
    rule(_name, promotes=True)(getattr(ops, _name))
for _name in ("isfinite", "isinf", "isnan", "logical_and", "logical_not", "logical_or", "logical_xor", "dot"):
    rule(_name)(getattr(ops, _name))


rule("eq", compares=True)(elementwise.equal)
rule("ne", compares=True)(elementwise.not_equal)
rule("lt", compares=True)(elementwise.less)
rule("le", compares=True)(elementwise.less_equal)
rule("gt", compares=True)(elementwise.greater)
rule("ge", compares=True)(elementwise.greater_equal)
rule("__and__", promotes=True)(elementwise.bitwise_and)
rule("__or__", promotes=True)(elementwise.bitwise_or)
rule("bitwise_not")(elementwise.invert)
rule("neg")(elementwise.negative)
rule("mul", promotes=True)(elementwise.multiply)
rule("max.other", promotes=True)(elementwise.maximum)
rule("min.other", promotes=True)(elementwise.minimum)
rule("matmul mm bmm mv")(ops.matmul)
rule("rsqrt", promotes=True)(lambda x: 1 / ops.sqrt(x))
rule("round.default")(ops.round)
rule("sign")(lambda x: cast(x > 0, "int8") - cast(x < 0, "int8"))  # which is zero for NaN
rule("addcmul", promotes=True)(lambda x, left, right, value=1: x + scaled(left * right, value))
rule("add", promotes=True)(lambda x, y, alpha=1: ops.add(x, scaled(y, alpha)))
rule("sub", promotes=True)(lambda x, y, alpha=1: ops.subtract(x, scaled(y, alpha)))
rule("rsub", promotes=True)(lambda x, y, alpha=1: ops.subtract(y, scaled(x, alpha)))
rule("masked_fill")(lambda x, mask, value: ops.where(mask, cast(value, x.dtype), x))
rule("einsum")(lambda equation, tensors, path=None: ops.einsum(equation, *tensors))
rule("clamp_min", promotes=True)(lambda x, low: ops.clip(x, low))
rule("clamp_max", promotes=True)(lambda x, high: ops.clip(x, None, high))


@rule("where.self where.ScalarSelf where.ScalarOther where.Scalar", context=True)
def _where(context: Context, condition: Any, x: Any, y: Any) -> Any:
    return ops.where(condition, cast(x, context.dtype), cast(y, context.dtype))


@rule("clamp clip", promotes=True)
def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    if isinstance(min, Tracer) and isinstance(max, Tracer):
        # Below two equal bounds, PyTorch gives neither of them the gradient.
        min = ops.where(min == max, ops.stop_gradient(min), min)
    return ops.clip(x, min, max)


@rule("div", promotes=True)
def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return ops.divide(x, y)
    if rounding_mode == "floor":
        return ops.floor_divide(x, y)
    dtype = ops.add(x, y).dtype
    return ops.trunc(built(Builder.div)(cast(x, dtype), cast(y, dtype)))


@rule("pow", promotes=True)
def _power(x: Any, y: Any) -> Any:
    if isinstance(x, bool) or isinstance(y, bool):
        raise Error("PyTorch gives a power of bools another type in a trace; use a number")
    return ops.pow(x, y)


@rule("lerp", promotes=True)
def _interpolated(start: Any, end: Any, weight: Any) -> Any:
    """It measures from the nearer end, so that both ends are exact."""
    is_near = abs(weight) < 0.5
    return ops.where(is_near, start, end) + ops.where(is_near, weight, weight - 1) * (end - start)


@rule("sinc", promotes=True)
def _sinc(x: Any) -> Any:
    angle = math.pi * ops.where(x == 0, 1, x)
    return ops.where(x == 0, 1, ops.sin(angle) / angle)


def _times_logarithm(logarithm: Callable[[Any], Any], root: int) -> Callable[..., Any]:
    """`x * logarithm(y)`, which is zero where `x` is, unless `y` is NaN. The logarithm of `root` is zero."""
    return lambda x, y: x * logarithm(ops.where((x == 0) & ((y <= root - 1) | (y == math.inf)), root, y))


rule("xlogy", promotes=True)(_times_logarithm(ops.log, 1))
rule("special_xlog1py", promotes=True)(_times_logarithm(ops.log1p, 0))


@rule("addmm baddbmm")
def _added_product(x: Any, left: Any, right: Any, beta: float = 1, alpha: float = 1) -> Any:
    beta, alpha = (beta, alpha) if is_float(x.dtype) else (int(beta), int(alpha))
    product = scaled(left @ right, alpha)
    return product + scaled(x, beta) if beta else product
