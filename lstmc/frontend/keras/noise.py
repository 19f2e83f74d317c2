"""Dropout and noise. They change their input only where the model calls them with `training=True`."""

from __future__ import annotations

import math

from lstmc.errors import Error
from lstmc.frontend.keras.calls import LayerCall, Tensor, builds
from lstmc.frontend.keras.convolutions import channel_axis
from lstmc.frontend.library import activations, random
from lstmc.frontend.library.activations import SELU_ALPHA, SELU_SCALE
from lstmc.frontend.library.settings import integer
from lstmc.ir import TensorType, Value
from lstmc.ir.shapes.dims import Shape
from lstmc.ir.types import FLOAT32, INT64, shape_text


def _key(c: LayerCall) -> Value:
    """Give a key for one draw, independent of the model's other draws. The first adds the input `seed`."""
    b, keys = c.b, c.context.keys
    if not keys:
        keys.append(random.seeded(b, b.input("seed", TensorType((), INT64))))
    keys.append(random.folded(b, keys[0], b.constant(len(keys))))
    return keys[-1]


def rate_of(c: LayerCall, key: str) -> float:
    """Give the share of elements that this call drops."""
    c.config.skip(key)
    rate = c.config.number(key, 0) if c.training else 0
    if not 0 <= rate < 1:
        raise Error(f"its {key} is {rate}, but must be at least 0 and below 1")
    return rate


def dropped(c: LayerCall, x: Value, rate: float, shape: Shape | None = None) -> Value:
    """Apply dropout. Where `shape` has a 1, the elements along that axis share a draw."""
    if not rate:
        return x
    return c.b.mul(x, random.dropout(c.b, _key(c), c.b.full(x.shape if shape is None else shape, 1, x.dtype), rate))


def _noise_shape(c: LayerCall, x: Value) -> Shape:
    if c.layer.kind.startswith("Spatial"):
        channels = x.rank - 1 if channel_axis(c) == -1 else 1
        return tuple(size if axis in (0, channels) else 1 for axis, size in enumerate(x.shape))
    given = c.config.get("noise_shape", list, [None] * x.rank)
    if len(given) != x.rank:
        raise Error(f"its noise_shape must have one size for each axis of {shape_text(x.shape)}")
    return tuple(own if n is None else integer(n, "noise_shape", 1) for n, own in zip(given, x.shape, strict=True))


@builds("Dropout", "AlphaDropout", "GaussianDropout", settings="rate")
@builds("SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D", settings="rate")
def _dropout(c: LayerCall) -> Tensor:
    b, given, rate = c.b, c.input(), rate_of(c, "rate")
    c.config.skip("noise_shape", "data_format")
    if not rate:
        return given
    x = c.floats(given)
    if c.layer.kind == "GaussianDropout":
        noise = random.normal(b, _key(c), x.shape, x.dtype)
        return Tensor(b.mul(x, activations.affine(b, noise, math.sqrt(rate / (1 - rate)), 1)), given.mask)
    if c.layer.kind == "AlphaDropout":
        # A dropped element takes SELU's lower limit, and the result keeps a mean of 0 and a variance of 1.
        limit = -SELU_ALPHA * SELU_SCALE
        scale = ((1 - rate) * (1 + rate * limit**2)) ** -0.5
        kept = b.ge(random.uniform(b, _key(c), _noise_shape(c, x), FLOAT32), rate)
        return Tensor(activations.affine(b, b.select(kept, x, limit), scale, -scale * limit * rate), given.mask)
    return Tensor(dropped(c, x, rate, _noise_shape(c, x)), given.mask)


@builds("GaussianNoise", settings="stddev")
def _gaussian_noise(c: LayerCall) -> Tensor:
    b, x, deviation = c.b, c.input(), c.config.number("stddev")
    if not c.training:
        return x
    return Tensor(b.add(c.floats(x), b.mul(random.normal(b, _key(c), x.value.shape, c.dtype), deviation)), x.mask)
