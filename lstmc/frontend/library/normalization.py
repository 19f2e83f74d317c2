"""The steps that normalisation layers share."""

from __future__ import annotations

from collections.abc import Sequence

from lstmc.errors import IRError
from lstmc.frontend.library.reductions import moments
from lstmc.ir import Builder, Value
from lstmc.ir.emitting.arithmetic import Operand


def inverse_deviation(b: Builder, variance: Value, epsilon: Operand) -> Value:
    return b.div(1, b.sqrt(b.add(variance, epsilon)))


def standardized(b: Builder, x: Value, axes: Sequence[int], epsilon: Operand) -> tuple[Value, Value, Value]:
    """`x` with a mean of 0 and a variance of 1 over `axes`, then the mean and the factor that made it so."""
    mean, variance = moments(b, x, axes)
    factor = inverse_deviation(b, variance, epsilon)
    return b.mul(b.sub(x, mean), factor), mean, factor


def normalized(
    b: Builder, x: Value, mean: Value, variance: Value, epsilon: Operand, scale: Value | None, bias: Value | None
) -> Value:
    """Batch normalisation with given statistics. The factor comes first, so that constants fold into one."""
    return rescaled(b, b.sub(x, mean), rescaled(b, inverse_deviation(b, variance, epsilon), scale), bias)


def standardized_groups(b: Builder, x: Value, count: int, epsilon: Operand) -> Value:
    """Group normalisation of [batch, channels, ...]. The result is [batch, groups, channels in each, ...]."""
    if x.rank < 2 or count < 1:
        raise IRError(f"{x.type} cannot be split into {count} groups of channels")
    groups = b.reshape(x, (x.shape[0], count, x.shape[1] // count, *x.shape[2:]))
    return standardized(b, groups, range(2, groups.rank), epsilon)[0]


def per_channel(b: Builder, values: Value, x: Value) -> Value:
    """A vector, shaped to broadcast along axis 1 of `x`."""
    if x.rank < 2 or not b.sizes.match_shapes(values.shape, x.shape[1:2]):
        raise IRError(f"a parameter is {values.type}, but needs one value for each channel of {x.type}")
    return b.reshape(b.cast(values, x.dtype), (x.shape[1], *[1] * (x.rank - 2)))


def rescaled(b: Builder, x: Value, scale: Value | None, bias: Value | None = None) -> Value:
    x = b.mul(x, b.cast(scale, x.dtype)) if scale else x
    return b.add(x, b.cast(bias, x.dtype)) if bias else x
