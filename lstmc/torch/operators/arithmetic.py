"""Elementwise operators, reductions and products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lstmc import ops
from lstmc.errors import Error
from lstmc.frontend.library import activations, reductions
from lstmc.frontend.library.layers import top_k
from lstmc.frontend.tracing import elementwise
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.staging import dimension
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Builder
from lstmc.torch.operators.table import built, rule

_SAME_NAMES = (
    "abs acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor floor_divide log log10 log1p log2 "
    "log_sigmoid logaddexp matmul maximum minimum outer pow reciprocal relu remainder sigmoid sign silu sin sinh "
    "sqrt square tan tanh trunc dot bitwise_and bitwise_or bitwise_xor"
)
for _name in _SAME_NAMES.split():
    rule(_name, promotes=True)(getattr(ops, _name))
for _name in ("isfinite", "isinf", "isnan", "logical_and", "logical_not", "logical_or", "logical_xor"):
    rule(_name)(getattr(ops, _name))

rule("eq")(elementwise.equal)
rule("ne")(elementwise.not_equal)
rule("lt")(elementwise.less)
rule("le")(elementwise.less_equal)
rule("gt")(elementwise.greater)
rule("ge")(elementwise.greater_equal)
rule("__and__", promotes=True)(elementwise.bitwise_and)
rule("__or__", promotes=True)(elementwise.bitwise_or)
rule("bitwise_not")(elementwise.invert)
rule("neg")(elementwise.negative)
rule("mul", promotes=True)(elementwise.multiply)
rule("max.other", promotes=True)(elementwise.maximum)
rule("min.other", promotes=True)(elementwise.minimum)
rule("mm bmm mv")(ops.matmul)
rule("rsqrt", promotes=True)(lambda x: 1 / ops.sqrt(x))
rule("round")(lambda x: ops.round(x))
rule("mish")(built(activations.mish))
rule("lstmc::stop_gradient")(built(Builder.stop_gradient))
rule("gelu")(lambda x, approximate="none": built(activations.gelu)(x, approximate))
rule("leaky_relu")(lambda x, slope=0.01: ops.where(x > 0, x, x * slope))
rule("lerp", promotes=True)(lambda start, end, weight: start + weight * (end - start))
rule("addcmul", promotes=True)(lambda x, left, right, value=1: x + _scaled(left * right, value))
rule("add", promotes=True)(lambda x, y, alpha=1: ops.add(x, _scaled(y, alpha)))
rule("sub", promotes=True)(lambda x, y, alpha=1: ops.subtract(x, _scaled(y, alpha)))
rule("rsub", promotes=True)(lambda x, y, alpha=1: ops.subtract(y, _scaled(x, alpha)))
rule("where.self where.ScalarSelf where.ScalarOther where.Scalar")(ops.where)
rule("masked_fill")(lambda x, mask, value: ops.where(mask, ops.asarray(value, x.dtype), x))
rule("einsum")(lambda equation, tensors, path=None: ops.einsum(equation, *tensors))
rule("softmax", promotes=True)(lambda x, dim, dtype=None: ops.softmax(x, dim))
rule("log_softmax", promotes=True)(lambda x, dim, dtype=None: ops.log_softmax(x, dim))
rule("_softmax", promotes=True)(lambda x, dim, widens: ops.softmax(x, dim))
rule("_log_softmax", promotes=True)(lambda x, dim, widens: ops.log_softmax(x, dim))
rule("cumsum", promotes=True)(lambda x, dim: ops.cumsum(x, dim))
rule("cumprod", promotes=True)(lambda x, dim: built(_running_products)(x, dim))
rule("logcumsumexp", promotes=True)(ops.logcumsumexp)
rule("hardtanh")(lambda x, low=-1, high=1: ops.where(x <= low, low, ops.where(x >= high, high, x)))


def _scaled(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


def _running_products(b: Builder, x: Any, axis: int) -> Any:
    return reductions.cumulative(b, Builder.mul, 1, x, axis)


@rule("clamp clip", promotes=True)
def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else ops.where(x < min, min, x)
    return x if max is None else ops.where(x > max, max, x)


rule("clamp_min", promotes=True)(lambda x, low: _clamp(x, low))
rule("clamp_max", promotes=True)(lambda x, high: _clamp(x, None, high))


@rule("div", promotes=True)
def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return ops.divide(x, y)
    if rounding_mode == "floor":
        return ops.floor_divide(x, y)
    return ops.sign(x) * ops.sign(y) * ops.floor_divide(abs(x), abs(y))


@rule("softplus")
def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    scaled = _scaled(x, beta)
    return ops.where(scaled > threshold, x, _scaled(ops.softplus(scaled), 1 / beta))


@rule("elu")
def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return _scaled(ops.where(x > 0, x, alpha * ops.expm1(_scaled(_clamp(x, None, 0), input_scale))), scale)


@rule("glu")
def _gated(x: Any, dim: int = -1) -> Any:
    value, gate = ops.split(x, 2, dim)
    return value * ops.sigmoid(gate)


@rule("addmm baddbmm")
def _added_product(x: Any, left: Any, right: Any, beta: float = 1, alpha: float = 1) -> Any:
    product = _scaled(left @ right, alpha)
    return product + _scaled(x, beta) if beta else product


def _axes(x: Any, dim: Any) -> Any:
    """To PyTorch no axes mean all of them, and a scalar has an axis 0."""
    return None if dim in (None, []) or not x.ndim else dim if isinstance(dim, int) else tuple(dim)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False: function(x, _axes(x, dim), keepdims=keepdim)


for _name in ("sum", "mean", "prod", "logsumexp"):
    rule(_name, promotes=True)(_reduction(getattr(ops, _name)))
for _name in ("any", "all", "argmax", "argmin", "max", "min"):
    rule(_name)(_reduction(getattr(ops, _name)))
rule("amax")(_reduction(ops.max))
rule("amin")(_reduction(ops.min))


def _extreme(find: Callable[..., Any]) -> Callable[..., Any]:
    """Only the first of equal elements gets the gradient."""

    def values_and_indices(x: Any, dim: int, keepdim: bool = False) -> Any:
        indices = find(x, dim, keepdims=True)
        return [part if keepdim else ops.squeeze(part, dim) for part in (ops.take_along_axis(x, indices, dim), indices)]

    return values_and_indices


rule("max.dim")(_extreme(ops.argmax))
rule("min.dim")(_extreme(ops.argmin))


def _spread(name: str, function: Callable[..., Any]) -> None:
    @rule(f"{name}.correction")
    def corrected(x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
        return function(x, _axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)

    rule(f"{name}.dim")(lambda x, dim, unbiased=True, keepdim=False: corrected(x, dim, int(unbiased), keepdim))
    rule(f"{name}.default")(lambda x, unbiased=True: corrected(x, None, int(unbiased)))


_spread("var", ops.var)
_spread("std", ops.std)


@rule("linalg_vector_norm", promotes=True)
def _norm(x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Any:
    if ord in (np.inf, -np.inf):
        return _reduction(ops.max if ord > 0 else ops.min)(abs(x), dim, keepdim)
    if ord < 1:
        raise Error(f"a norm of order {ord} is not supported; use an order of 1 or more")
    total = _reduction(ops.sum)(x * x if ord == 2 else abs(x) ** ord, dim, keepdim)
    # The root is infinitely steep at zero, where PyTorch takes the gradient to be zero.
    safe = ops.where(total == 0, 1, total)
    return ops.where(total == 0, 0, ops.sqrt(safe) if ord == 2 else safe ** (1 / ord))


@rule("topk")
def _top(x: Any, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    indices = Tracer(top_k(builder(), x.value, dimension(k, "k"), dim, largest=largest))
    return ops.take_along_axis(x, indices, dim), indices


@rule("sort")
def _sort(x: Any, dim: int = -1, descending: bool = False, stable: bool = True) -> Any:
    return _top(x, x.shape[dim], dim, descending)
