"""Reductions, running totals and the softmax family."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from lstmc.frontend.library import indexing, logarithms, ranking, reductions
from lstmc.frontend.onnx.builder import Integers, OnnxBuilder
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Builder, Value
from lstmc.ir.building.builder import normal_axis
from lstmc.ir.shapes import dims
from lstmc.ir.types import BOOL, FLOAT16, FLOAT32, FLOAT64, is_float

# (builder, x, axes, keepdims=) -> the result
Reduce = Callable[..., Value]


def _in_floats(reduce: Reduce) -> Reduce:
    def through_float64(b: Builder, x: Value, axes: list[int], *, keepdims: bool) -> Value:
        return b.cast(reduce(b, x if is_float(x.dtype) else b.cast(x, FLOAT64), axes, keepdims=keepdims), x.dtype)

    return through_float64


_REDUCTIONS: dict[str, Reduce] = {
    "Sum": Builder.reduce_sum,
    "Prod": Builder.reduce_prod,
    "Max": Builder.reduce_max,
    "Min": Builder.reduce_min,
    "Mean": reductions.mean,
    "L1": lambda b, x, axes, **keep: reductions.norm(b, x, axes, 1, **keep),
    "SumSquare": lambda b, x, axes, **keep: b.reduce_sum(b.mul(x, x), axes, **keep),
    "L2": _in_floats(reductions.norm),
    "LogSum": _in_floats(lambda b, x, axes, **keep: logarithms.log(b, b.reduce_sum(x, axes, **keep))),
    "LogSumExp": _in_floats(reductions.log_sum_exp),
}


def _reduction(
    reduce: Reduce,
    b: OnnxBuilder,
    x: Value,
    axes: Integers | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    listed = b.axes(axes or (), x.rank) or ([] if noop_with_empty_axes else list(range(x.rank)))
    numbers = b.cast(x, "uint8") if x.dtype == BOOL else x
    return b.cast(reduce(b, numbers, listed, keepdims=bool(keepdims)), x.dtype)


for _name, _reduce in _REDUCTIONS.items():
    operator(f"Reduce{_name}", widen=True)(functools.partial(_reduction, _reduce))


def _arg_extreme(
    largest: bool, b: OnnxBuilder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    return ranking.arg_extreme(b, x, axis, largest=largest, last=bool(select_last_index), keepdims=bool(keepdims))


operator("ArgMax")(functools.partial(_arg_extreme, True))
operator("ArgMin")(functools.partial(_arg_extreme, False))


def _cumulative(
    combine: Callable[..., Value],
    identity: int,
    b: OnnxBuilder,
    x: Value,
    axis: Value,
    *,
    exclusive: int = 0,
    reverse: int = 0,
) -> Value:
    along = b.number(axis, "the axis")
    return reductions.cumulative(b, combine, identity, x, along, exclusive=bool(exclusive), reverse=bool(reverse))


operator("CumSum")(functools.partial(_cumulative, Builder.add, 0))
operator("CumProd")(functools.partial(_cumulative, Builder.mul, 1))


@operator("LogCumSumExp")
def log_cum_sum_exp(b: OnnxBuilder, x: Value, *, axis: int = 0) -> Value:
    return reductions.cumulative(b, logarithms.log_add_exp, -math.inf, x, axis)


def _softmax(b: Builder, x: Value, axis: int) -> Value:
    """ONNX's own tests of float16 attention expect each step to round. A total that would overflow does not."""
    if x.dtype != FLOAT16:
        return reductions.softmax(b, x, axis)
    weights = b.cast(b.exp(b.sub(x, b.reduce_max(x, axis, keepdims=True))), FLOAT32)
    total = b.reduce_sum(weights, axis, keepdims=True)
    rounded = b.cast(b.cast(total, FLOAT16), FLOAT32)
    return b.cast(b.div(weights, b.select(b.lt(rounded, math.inf), rounded, total)), FLOAT16)


def _hardmax(b: Builder, x: Value, axis: int) -> Value:
    return b.cast(b.eq(indexing.positions(b, x, axis), ranking.arg_extreme(b, x, axis, keepdims=True)), x.dtype)


def _along_axis(function: Callable[..., Value], b: OnnxBuilder, x: Value, *, axis: int | None = None) -> Value:
    if b.opset >= 13:
        return function(b, x, -1 if axis is None else axis)
    # The older operators take all the axes from `axis` on as one.
    first = normal_axis(1 if axis is None else axis, x.rank)
    return b.reshape(function(b, b.reshape(x, (*x.shape[:first], dims.product(x.shape[first:]))), -1), x.shape)


operator("Softmax")(functools.partial(_along_axis, _softmax))
operator("LogSoftmax")(functools.partial(_along_axis, reductions.log_softmax))
operator("Hardmax")(functools.partial(_along_axis, _hardmax))
