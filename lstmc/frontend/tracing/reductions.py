"""Operations along axes: sums, statistics, extremes and normalisations."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.library import arithmetic, logarithms, ranking, reductions
from lstmc.frontend.tracing.creation import asarray, astype
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.promotion import float_dtype
from lstmc.frontend.tracing.shapes import along, some_axes
from lstmc.frontend.tracing.staging import is_number, op, value_of
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Builder, Op, Value, ops
from lstmc.ir.types import BOOL, FLOAT64, INT64, DType, as_dtype, computation_dtype, is_float


def _accumulated(a: Any, dtype: Any) -> Value:
    """Unless `dtype` is given, sums and products of integers are 64 bits wide."""
    x = value_of(a)
    default = x.dtype if is_float(x.dtype) else "uint64" if x.dtype.kind == "u" else INT64
    return builder().cast(x, default if dtype is None else dtype)


def _counted(x: Value) -> Value:
    """Reductions take no bools."""
    return builder().cast(x, "uint8") if x.dtype == BOOL else x


@op
def sum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """As `numpy.sum`."""
    x = _accumulated(a, dtype)
    return builder().reduce_sum(x, some_axes(axis, x.rank), keepdims=keepdims)


@op
def prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """As `numpy.prod`."""
    x = _accumulated(a, dtype)
    return builder().reduce_prod(x, some_axes(axis, x.rank), keepdims=keepdims)


@op
def cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    """As `numpy.cumsum`."""
    return reductions.cumulative(builder(), Builder.add, 0, *along(_accumulated(a, dtype), axis))


@op
def cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    """As `numpy.cumprod`."""
    return reductions.cumulative(builder(), Builder.mul, 1, *along(_accumulated(a, dtype), axis))


@op
def cummax(a: Any, axis: Any = None) -> Any:
    """The largest element so far. As in PyTorch, a NaN stays, and of equal elements the last takes the gradient."""
    b, x = builder(), value_of(a)
    counted = _counted(x)
    least = -math.inf if is_float(x.dtype) else int(np.iinfo(counted.dtype).min)

    def larger(b: Builder, best: Value, new: Value) -> Value:
        return b.select(b.or_(b.ge(new, best), b.ne(new, new)), new, best)

    return b.cast(reductions.cumulative(b, larger, least, *along(counted, axis)), x.dtype)


@op
def logcumsumexp(a: Any, axis: Any = None) -> Any:
    """log(cumsum(exp(a))), without overflow."""
    b, x = builder(), value_of(a)
    return reductions.cumulative(b, logarithms.log_add_exp, -math.inf, *along(b.cast(x, float_dtype(x.dtype)), axis))


def _for_statistics(a: Any, dtype: Any) -> tuple[Value, DType]:
    """The operand in a type that can hold its sum and its count, and the type of the result."""
    x = value_of(a)
    result = as_dtype(dtype) if dtype is not None else x.dtype if is_float(x.dtype) else FLOAT64
    if not is_float(result):
        raise Error(f"a mean or a variance needs a float dtype, not {result}")
    return builder().cast(x, computation_dtype(result)), result


@op
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """As `numpy.mean`."""
    x, dtype = _for_statistics(a, dtype)
    return astype(reductions.mean(builder(), x, some_axes(axis, x.rank), keepdims=keepdims), dtype)


@op
def var(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    """As `numpy.var`."""
    x, dtype = _for_statistics(a, dtype)
    if not (is_number(ddof) or isinstance(ddof, Tracer | np.integer | np.floating)):
        raise Error(f"ddof must be a number, not {type(ddof).__name__}")
    b, axes = builder(), some_axes(axis, x.rank)
    _, variance = reductions.moments(b, x, axes, asarray(ddof, x.dtype).value)
    return astype(variance if keepdims else b.squeeze(variance, *axes), dtype)


@op
def std(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    """As `numpy.std`. Where it is zero, so is its gradient."""
    x, dtype = _for_statistics(a, dtype)
    return astype(arithmetic.norm_root(builder(), var(x, axis, ddof=ddof, keepdims=keepdims).value), dtype)


def _extreme(reduction: Op, a: Any, axis: Any, keepdims: bool) -> Value:
    b, x = builder(), value_of(a)
    axes = some_axes(axis, x.rank)
    for index in axes:
        if not b.sizes.assume_at_least(x.shape[index], 1):
            raise Error(f"axis {index} of {x.type} is empty, so it has no largest or smallest element")
    return b.cast(b.reduce(reduction, _counted(x), axes, keepdims=keepdims), x.dtype)


@op
def max(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """As `numpy.max`. Elements that tie share the gradient evenly."""
    return _extreme(ops.REDUCE_MAX, a, axis, keepdims)


@op
def min(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """As `numpy.min`. Elements that tie share the gradient evenly."""
    return _extreme(ops.REDUCE_MIN, a, axis, keepdims)


@op
def any(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """As `numpy.any`."""
    b, x = builder(), _counted(value_of(astype(a, BOOL)))
    return b.ne(b.reduce(ops.REDUCE_MAX, x, some_axes(axis, x.rank), keepdims=keepdims), 0)


@op
def all(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """As `numpy.all`."""
    return ~any(~astype(a, BOOL), axis, keepdims=keepdims)


def _arg_extreme(a: Any, axis: Any, keepdims: bool, *, largest: bool) -> Value:
    b, x = builder(), _counted(value_of(a))
    index = ranking.arg_extreme(b, *along(x, axis), largest=largest, keepdims=keepdims)
    return b.reshape(index, (1,) * x.rank) if keepdims and axis is None else index


@op
def argmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """As `numpy.argmax`."""
    return _arg_extreme(a, axis, keepdims, largest=True)


@op
def argmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """As `numpy.argmin`."""
    return _arg_extreme(a, axis, keepdims, largest=False)


def _floats_along(a: Any, axis: Any) -> tuple[Value, list[int]]:
    x = value_of(a)
    return builder().cast(x, float_dtype(x.dtype)), some_axes(axis, x.rank)


@op
def softmax(x: Any, axis: Any = -1) -> Any:
    """exp(x), scaled to sum to one along `axis`, without overflow."""
    return reductions.softmax(builder(), *_floats_along(x, axis))


@op
def log_softmax(x: Any, axis: Any = -1) -> Any:
    """log(softmax(x)), without underflow."""
    return reductions.log_softmax(builder(), *_floats_along(x, axis))


@op
def logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """log(sum(exp(a))), without overflow."""
    return reductions.log_sum_exp(builder(), *_floats_along(a, axis), keepdims=keepdims)
