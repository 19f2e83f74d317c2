"""Statistics, running totals and the softmax family."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from lstmc.frontend.library.arithmetic import norm_root, widened
from lstmc.ir.building.builder import Axes, Builder, normal_axes, normal_axis
from lstmc.ir.graph import Value
from lstmc.ir.ops.reductions import LONGEST_CHAIN
from lstmc.ir.shapes import dims
from lstmc.ir.types import FLOAT32, FLOAT64


@widened
def mean(b: Builder, x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    listed = normal_axes(axes, x.rank)
    return b.div(b.reduce_sum(x, listed, keepdims=keepdims), _count(b, x, listed))


def any_true(b: Builder, flags: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    return b.gt(b.reduce_max(b.cast(flags, "int32"), axes, keepdims=keepdims), 0)


def _count(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    return b.cast(b.dim(dims.product(x.shape[normal_axis(axis, x.rank)] for axis in axes)), x.dtype)


def moments(b: Builder, x: Value, axes: Sequence[int], ddof: Value | None = None) -> tuple[Value, Value]:
    """The mean and the variance, with their axes kept. Two passes, as E[x*x] - E[x]**2 cancels badly.

    The variance divides by the count less `ddof`.
    """
    centre, count = mean(b, x, axes, keepdims=True), _count(b, x, axes)
    deviation = b.sub(x, centre)
    total = b.reduce_sum(b.mul(deviation, deviation), axes, keepdims=True)
    return centre, b.div(total, b.maximum(b.sub(count, ddof), 0) if ddof else count)


@widened
def norm(b: Builder, x: Value, axes: Axes = None, p: float = 2, *, keepdims: bool = False) -> Value:
    """The vector norm of a finite order `p`, which is 1 or more."""
    if p == 1:
        return b.reduce_sum(b.abs(x), axes, keepdims=keepdims)
    return norm_root(b, b.reduce_sum(b.mul(x, x) if p == 2 else b.pow(b.abs(x), p), axes, keepdims=keepdims), p)


@widened
def softmax(b: Builder, x: Value, axes: Axes = -1) -> Value:
    weights = b.exp(b.sub(x, _largest(b, x, axes)))
    return b.div(weights, b.reduce_sum(weights, axes, keepdims=True))


@widened
def log_softmax(b: Builder, x: Value, axes: Axes = -1) -> Value:
    shifted = b.sub(x, _largest(b, x, axes))
    return b.sub(shifted, _log_of_total(b, shifted, axes))


@widened
def log_sum_exp(b: Builder, x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    largest = _largest(b, x, axes)
    shift = b.select(b.lt(b.abs(largest), math.inf), largest, 0)
    result = b.add(_log_of_total(b, b.sub(x, shift), axes), shift)
    return result if keepdims else b.squeeze(result, *normal_axes(axes, x.rank))


def _largest(b: Builder, x: Value, axes: Axes) -> Value:
    """A shift that cancels, so that its gradient would only add work and rounding."""
    return b.apply("stop_gradient", b.reduce_max(x, axes, keepdims=True))


def _log_of_total(b: Builder, shifted: Value, axes: Axes) -> Value:
    """log(sum(exp(shifted))), where the largest term is 1. That is kept out of the sum, or it would absorb the rest.

    It is taken from every term near 1, which is exact.
    """
    ones = b.cast(b.gt(shifted, -0.5), shifted.dtype)
    rest = b.reduce_sum(b.sub(b.exp(shifted), ones), axes, keepdims=True)
    return b.log1p(b.add(rest, b.sub(b.reduce_sum(ones, axes, keepdims=True), 1)))


@widened
def cumulative(
    b: Builder,
    combine: Callable[[Builder, Value, Value], Value],
    identity: float,
    x: Value,
    axis: int,
    *,
    exclusive: bool = False,
    reverse: bool = False,
) -> Value:
    """The running totals along an axis. `exclusive` leaves each element out of its own total."""
    rows = b.move_axis(x, axis, 0)
    is_long_sum = combine is Builder.add and not b.sizes.at_least(LONGEST_CHAIN, rows.shape[0])
    dtype = FLOAT64 if is_long_sum and x.dtype == FLOAT32 else x.dtype

    def step(b: Builder, before: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        after = [combine(b, before[0], b.cast(row[0], dtype))]
        return after, [b.cast((before if exclusive else after)[0], x.dtype)]

    count = rows.shape[0]
    if not (is_long_sum and isinstance(count, int) and rows.type.size == count):
        _, (totals,) = b.scan(step, [b.full(rows.shape[1:], identity, dtype)], [rows], reverse=reverse)
        return b.move_axis(totals, 0, axis)
    # One long sum would be one chain of additions, so its blocks run side by side, each from the sum of those before.
    length = math.isqrt(count) | 1  # an even stride would map many blocks to one set of the cache
    blocks = b.reshape(b.pad(b.reshape(x, [count]), 0, 0, -count % length), (dims.ceil_divide(count, length), length))
    starts = cumulative(b, combine, 0, b.reduce_sum(b.cast(blocks, dtype), 1), 0, exclusive=True, reverse=reverse)
    _, (totals,) = b.scan(step, [starts], [b.transpose(blocks)], reverse=reverse)
    return b.reshape(b.slice(b.reshape(b.transpose(totals), [blocks.type.size]), 0, 0, count), x.shape)
