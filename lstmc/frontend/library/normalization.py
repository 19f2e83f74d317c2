"""The steps that normalisation layers share."""

from __future__ import annotations

from collections.abc import Sequence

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


def rescaled(b: Builder, x: Value, scale: Value | None, bias: Value | None = None) -> Value:
    x = b.mul(x, b.cast(scale, x.dtype)) if scale else x
    return b.add(x, b.cast(bias, x.dtype)) if bias else x
