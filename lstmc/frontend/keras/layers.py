"""The layers around a recurrent one. A rule that gives a bare value drops the mask, as that layer does in Keras."""

from __future__ import annotations

from collections.abc import Sequence

from lstmc.errors import Error
from lstmc.frontend.keras.activations import activation
from lstmc.frontend.keras.calls import LayerCall, Tensor, builds
from lstmc.frontend.keras.convolutions import channel_axis
from lstmc.frontend.keras.description import contents
from lstmc.frontend.library import movement, normalization, reductions
from lstmc.frontend.library.settings import numbers
from lstmc.ir import Value
from lstmc.ir.shapes import dims
from lstmc.ir.types import is_float

_EPSILON = 1e-7  # keras.config.epsilon()
_AFFINE = "axis epsilon center scale gamma_initializer"


@builds("ActivityRegularization", settings="l1 l2")
def _only_in_training(c: LayerCall) -> Tensor:
    c.config.skip("l1", "l2")
    return c.input()


def _mask_from_keras_3(c: LayerCall, x: Tensor) -> Value | None:
    """Give the mask of a layer that drops it in Keras 2."""
    return x.mask if c.version >= (3, 0) else None


@builds("Identity")
def _identity(c: LayerCall) -> Tensor:
    x = c.input()
    return Tensor(x.value, _mask_from_keras_3(c, x))


@builds("Dense", settings="units activation use_bias kernel_initializer", weights="kernel bias")
def _dense(c: LayerCall) -> Tensor:
    x, units = c.input(), c.config.count("units")
    c.config.skip("lora_rank", "lora_alpha")  # the saved kernel has the adapters merged in
    y = c.b.matmul(c.floats(x), c.weight("kernel", x.value.shape[-1], units))
    y = normalization.rescaled(c.b, y, None, c.optional_weight("bias", "use_bias", units))
    return Tensor(activation(c)(c.b, y), x.mask)


@builds("Embedding", settings="mask_zero embeddings_initializer", weights="embeddings")
def _embedding(c: LayerCall) -> Tensor:
    b, x, rows = c.b, c.input().value, c.config.count("input_dim")
    c.config.skip("input_length", "lora_rank", "lora_alpha")
    c.config.only(sparse=False)
    message = f"{c.layer} is given an index outside its {rows} rows"
    indices = b.checked_indices(b.cast(x, "int64") if is_float(x.dtype) else x, rows, message)
    y = b.gather(c.weight("embeddings", rows, c.config.count("output_dim")), indices)
    return Tensor(y, b.ne(x, 0) if c.config.get("mask_zero", bool, False) else None)


@builds("Masking", settings="mask_value")
def _masking(c: LayerCall) -> Tensor:
    b, x = c.b, c.floats(c.input())
    mask = reductions.any_true(b, b.ne(x, c.config.number("mask_value", 0)), [x.rank - 1])
    return Tensor(b.select(b.expand_dims(mask, -1), x, 0), mask)


def _along(c: LayerCall, x: Value, axes: Sequence[int], name: str, stated: Value | None = None) -> Value | None:
    """A weight that spans `axes`, or else the value that is `stated` for it, shaped to broadcast against `x`."""
    shape = [x.shape[axis] for axis in axes]
    weight = c.weight(name, *shape) if name in c.layer.weights else stated and c.b.broadcast(stated, shape)
    return weight and c.b.expand_dims(weight, *(axis for axis in range(x.rank) if axis not in axes))


@builds("LayerNormalization", settings=_AFFINE, weights="gamma beta", autocast=False)
def _layer_normalization(c: LayerCall) -> Tensor:
    given = c.input()
    x, axes = c.floats(given), c.axes(given.value)
    c.config.skip("center", "scale")
    c.config.only(rms_scaling=False)
    y = normalization.standardized(c.b, x, axes, c.config.number("epsilon", 1e-3))[0]
    return Tensor(normalization.rescaled(c.b, y, _along(c, x, axes, "gamma"), _along(c, x, axes, "beta")), given.mask)


@builds("BatchNormalization", settings=_AFFINE, weights="gamma beta moving_mean moving_variance")
def _batch_normalization(c: LayerCall) -> Tensor:
    b, given = c.b, c.input()
    x, axes = c.floats(given), c.axes(given.value)
    c.config.skip("center", "scale", "momentum", "synchronized", "fused", "renorm_momentum", "renorm_clipping")
    c.config.only(renorm=False)
    if c.training and c.layer.trainable:
        raise Error("with training=True it would use each batch's statistics; pass that to the dropout layers alone")
    gamma, beta, mean, variance = (_along(c, x, axes, n) for n in ("gamma", "beta", "moving_mean", "moving_variance"))
    assert mean and variance
    y = normalization.normalized(b, x, mean, variance, c.config.number("epsilon", 1e-3), gamma, beta)
    return Tensor(y, given.mask)


def _constant(c: LayerCall, key: str, default: float) -> Value:
    value = c.config.any(key, default)
    return c.b.constant(numbers(contents(value) if isinstance(value, dict) else value, repr(key), c.dtype))


@builds("Normalization", settings="axis", weights="mean variance count", autocast=False)
def _normalization(c: LayerCall) -> Tensor:
    b, given = c.b, c.input()
    x, axes = c.floats(given), c.axes(given.value, [])
    mean, variance = (_along(c, x, axes, name, _constant(c, name, 1)) for name in ("mean", "variance"))
    assert mean and variance
    deviation = b.maximum(b.sqrt(variance), _EPSILON)
    inverts = c.config.get("invert", bool, False)
    y = b.add(b.mul(x, deviation), mean) if inverts else b.div(b.sub(x, mean), deviation)
    return Tensor(y, _mask_from_keras_3(c, given))


@builds("Rescaling", settings="scale", autocast=False)
def _rescaling(c: LayerCall) -> Tensor:
    x = c.input()
    y = normalization.rescaled(c.b, c.floats(x), _constant(c, "scale", 1), _constant(c, "offset", 0))
    return Tensor(y, _mask_from_keras_3(c, x))


@builds("Flatten", settings="data_format")
def _flatten(c: LayerCall) -> Value:
    x = c.input().value
    x = x if channel_axis(c) == -1 or x.rank == 1 else c.b.move_axis(x, 1, -1)
    return c.b.reshape(x, (x.shape[0], dims.product(x.shape[1:])))


@builds("Reshape")
def _reshape(c: LayerCall) -> Value:
    x, target = c.input().value, c.config.integers("target_shape", least=-1)
    # The -1 is solved within one row, so that it needs no division by the batch size.
    row = movement.reshape(c.b, c.b.full(x.shape[1:], 0, x.dtype), target)
    return c.b.reshape(x, (x.shape[0], *row.shape))


@builds("Permute")
def _permute(c: LayerCall) -> Value:
    return c.b.transpose(c.input().value, (0, *c.config.integers("dims")))


@builds("RepeatVector")
def _repeat_vector(c: LayerCall) -> Value:
    x = c.input(2).value
    return c.b.broadcast(c.b.expand_dims(x, 1), (x.shape[0], c.config.count("n"), x.shape[1]))


@builds("UpSampling1D")
def _up_sampling(c: LayerCall) -> Value:
    return movement.repeat(c.b, c.input(3).value, 1, c.config.count("size"))


@builds("ZeroPadding1D")
def _zero_padding(c: LayerCall) -> Value:
    before, after = c.config.integers("padding", least=0, length=2)
    return c.b.pad(c.input(3).value, 1 if channel_axis(c) == -1 else 2, before, after)


@builds("Cropping1D")
def _cropping(c: LayerCall) -> Value:
    x, (before, after) = c.input(3).value, c.config.integers("cropping", least=0, length=2)
    if not c.b.sizes.assume_at_least(x.shape[1], before + after + 1):
        raise Error(f"it would leave nothing of {x.type}; crop less")
    return c.b.slice(x, 1, before, x.shape[1] - before - after)
