"""Normalisation layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from lstmc.errors import Error
from lstmc.frontend.library import normalization, reductions
from lstmc.frontend.library.normalization import normalized, per_channel, rescaled
from lstmc.frontend.library.rules import Group
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.reading import element_type
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value
from lstmc.ir.building.builder import normal_axis
from lstmc.ir.types import FLOAT64, computation_dtype

_EPSILON = 9.999999747378752e-06  # 1e-5 as a float32 attribute


@dataclass(frozen=True, kw_only=True)
class Statistics(Group):
    """The attributes of a layer that measures its input."""

    epsilon: float = _EPSILON
    stash_type: int = 1

    def widened(self, b: OnnxBuilder, x: Value) -> Value:
        """`x` in the type of its statistics, which is never narrower than its own or than float32."""
        stash = element_type(self.stash_type, "stash_type")
        return b.cast(x, FLOAT64 if stash == FLOAT64 else computation_dtype(x.dtype))


@operator("BatchNormalization", widen=True, limits="`training_mode` needs opset 14")
def batch_normalization(
    b: OnnxBuilder,
    x: Value,
    *parameters: Value,
    epsilon: float = _EPSILON,
    momentum: float = 0.8999999761581421,
    spatial: Literal[1] = 1,
    training_mode: int = 0,
) -> list[Value]:
    if b.opset < 14 and len(b.wanted) > 1:
        raise Error("before opset 14, more than one output means training mode; export the model for inference")
    scale, bias, mean, variance = (per_channel(b, values, x) for values in parameters)
    running = []
    if training_mode:
        old = mean, variance
        mean, variance = reductions.moments(b, x, [0, *range(2, x.rank)])
        for before, now in zip(old, (mean, variance), strict=True):
            running.append(b.reshape(b.add(b.mul(before, momentum), b.mul(now, 1 - momentum)), x.shape[1:2]))
    return [normalized(b, x, mean, variance, epsilon, scale, bias), *running]


@operator("InstanceNormalization", widen=True)
def instance_normalization(b: OnnxBuilder, x: Value, scale: Value, bias: Value, *, epsilon: float = _EPSILON) -> Value:
    mean, variance = reductions.moments(b, x, range(2, x.rank))
    return normalized(b, x, mean, variance, epsilon, per_channel(b, scale, x), per_channel(b, bias, x))


@operator("GroupNormalization")
def group_normalization(
    b: OnnxBuilder, x: Value, scale: Value, bias: Value, *, statistics: Statistics, num_groups: int
) -> Value:
    y = normalization.standardized_groups(b, statistics.widened(b, x), num_groups, statistics.epsilon)
    # Before opset 21, the scale and the bias have one value for each group.
    y = y if b.opset < 21 else b.reshape(y, x.shape)
    return b.cast(b.reshape(rescaled(b, y, per_channel(b, scale, y), per_channel(b, bias, y)), x.shape), x.dtype)


@operator("LayerNormalization")
def layer_normalization(
    b: OnnxBuilder, x: Value, scale: Value, bias: Value | None = None, *, statistics: Statistics, axis: int = -1
) -> list[Value]:
    axes, stash = range(normal_axis(axis, x.rank), x.rank), element_type(statistics.stash_type, "stash_type")
    y, *saved = normalization.standardized(b, statistics.widened(b, x), axes, statistics.epsilon)
    return [b.cast(rescaled(b, y, scale, bias), x.dtype), *(b.cast(value, stash) for value in saved)]


@operator("RMSNormalization")
def rms_normalization(b: OnnxBuilder, x: Value, scale: Value, *, statistics: Statistics, axis: int = -1) -> Value:
    wide = statistics.widened(b, x)
    power = reductions.mean(b, b.mul(wide, wide), range(normal_axis(axis, x.rank), x.rank), keepdims=True)
    return b.cast(
        rescaled(b, b.mul(wide, normalization.inverse_deviation(b, power, statistics.epsilon)), scale), scale.dtype
    )


@operator("LpNormalization", widen=True)
def lp_normalization(b: OnnxBuilder, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    total = b.reduce_sum(b.abs(x) if p == 1 else b.mul(x, x), axis, keepdims=True)
    # A vector of zeros is divided by one, as the branch not taken would otherwise put NaN into the gradient.
    divisor = b.select(b.eq(total, 0), 1, total)
    return b.select(b.eq(total, 0), 0, b.div(x, divisor if p == 1 else b.sqrt(divisor)))


@operator("LRN", widen=True)
def local_response_normalization(
    b: OnnxBuilder, x: Value, *, size: int, alpha: float = 0.0001, beta: float = 0.75, bias: float = 1.0
) -> Value:
    squares = b.pad(b.mul(x, x), 1, (size - 1) // 2, size // 2)
    return b.div(x, b.pow(b.add(b.mul(b.reduce_sum(b.window(squares, 1, size), 2), alpha / size), bias), beta))
