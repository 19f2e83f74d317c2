"""Reductions, running totals and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lstmc import ops
from lstmc.errors import Error
from lstmc.frontend.library import reductions
from lstmc.frontend.library.arithmetic import norm_root
from lstmc.frontend.library.ranking import top_k
from lstmc.frontend.tracing.staging import dimension
from lstmc.torch.operators.table import built, rule

rule("softmax _softmax", promotes=True)(lambda x, dim, dtype=None: ops.softmax(x, _axes(x, dim)))
rule("log_softmax _log_softmax", promotes=True)(lambda x, dim, dtype=None: ops.log_softmax(x, _axes(x, dim)))
rule("cumsum", promotes=True)(lambda x, dim: ops.cumsum(x, dim))
rule("cumprod", promotes=True)(lambda x, dim: ops.cumprod(x, dim))
rule("logcumsumexp", promotes=True)(ops.logcumsumexp)


@rule("_safe_softmax", promotes=True)
def _attention_weights(x: Any, dim: int, dtype: Any = None) -> Any:
    """A row whose keys are all masked gives zeros, and no gradient."""
    is_masked = ops.all(x == -math.inf, dim, keepdims=True)
    return ops.where(is_masked, 0, ops.softmax(ops.where(is_masked, 0, x), dim))


def _axes(x: Any, dim: Any) -> Any:
    """To PyTorch no axes mean all of them, and a scalar has an axis 0."""
    return None if dim in (None, []) or not x.ndim else dim if isinstance(dim, int) else tuple(dim)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False: function(x, _axes(x, dim), keepdims=keepdim)


def _quantifier(function: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike the other reductions, `any` and `all` take an empty list of axes at its word."""
    return lambda x, dim=None, keepdim=False: x != 0 if dim == [] else _reduction(function)(x, dim, keepdim)


for _name in ("sum", "mean", "prod", "logsumexp"):
    rule(_name, promotes=True)(_reduction(getattr(ops, _name)))
for _name in ("any", "all", "argmax", "argmin", "max", "min"):
    rule(_name)(_reduction(getattr(ops, _name)))
for _name in ("any", "all"):
    rule(f"{_name}.dims")(_quantifier(getattr(ops, _name)))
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
    @rule(f"{name}.correction", promotes=True)
    def corrected(x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
        return function(x, _axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)

    @rule(f"{name}_mean.correction", promotes=True)
    def with_mean(x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
        return corrected(x, dim, correction, keepdim), _reduction(ops.mean)(x, dim, keepdim)

    rule(f"{name}.dim")(lambda x, dim, unbiased=True, keepdim=False: corrected(x, dim, int(unbiased), keepdim))
    rule(f"{name}.default")(lambda x, unbiased=True: corrected(x, None, int(unbiased)))


_spread("var", ops.var)
_spread("std", ops.std)


@rule("linalg_vector_norm", promotes=True)
def _norm(x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Any:
    if ord in (math.inf, -math.inf):
        return _reduction(ops.max if ord > 0 else ops.min)(abs(x), dim, keepdim)
    if ord < 1:
        raise Error(f"a norm of order {ord} is not supported; use an order of 1 or more")
    return built(reductions.norm)(x, _axes(x, dim), ord, keepdims=keepdim)


@rule("_euclidean_dist", promotes=True)
def _distances(x: Any, y: Any) -> Any:
    """Between each row of `x` and each row of `y`, by one product."""
    columns = ops.swapaxes(y, -1, -2)
    squares = ops.sum(x * x, -1, keepdims=True) + ops.sum(columns * columns, -2, keepdims=True) - 2 * (x @ columns)
    return built(norm_root)(ops.relu(squares))


@rule("topk")
def _top(x: Any, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    indices = built(top_k)(x, dimension(k, "k"), dim, largest=largest)
    return ops.take_along_axis(x, indices, dim), indices


@rule("sort")
def _sort(x: Any, dim: int = -1, descending: bool = False, stable: bool = True) -> Any:
    return _top(x, x.shape[dim], dim, descending)
