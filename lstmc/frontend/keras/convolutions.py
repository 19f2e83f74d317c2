"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lstmc.errors import Error
from lstmc.frontend.keras.activations import activation
from lstmc.frontend.keras.calls import LayerCall, builds
from lstmc.frontend.library import convolution, pooling, reductions
from lstmc.frontend.library.convolution import Sliding
from lstmc.ir import Value, ops
from lstmc.ir.shapes.dims import Dim, Shape

_SETTINGS = "strides dilation_rate activation use_bias"
_CHANNEL_AXES = {"channels_last": -1, "channels_first": 1}
_POOLINGS = [f"{kind}Pooling{rank}D" for kind in ("Max", "Average") for rank in (1, 2, 3)]


def channel_axis(c: LayerCall) -> int:
    return _CHANNEL_AXES[c.config.choice("data_format", _CHANNEL_AXES, "channels_last")]


def _channels_first(c: LayerCall) -> Value:
    """The input of a layer such as Conv2D, in the library's order of axes."""
    rank = 2 + int(c.layer.kind[-2])
    return c.b.move_axis(c.floats(c.input(rank)), channel_axis(c), 1)


def _sliding(
    c: LayerCall, lengths: Shape, size_key: str, paddings: Sequence[str], dilations: Sequence[int]
) -> list[Sliding]:
    if c.context.file.metadata.any("backend", None) == "theano":
        raise Error(
            "it was saved on Theano, which flips kernels and pads in its own way; "
            "load its weights with Keras 2.3 on TensorFlow, which converts them, and save the model there"
        )
    sizes, padding = c.config.integers(size_key, length=len(lengths)), c.config.choice("padding", paddings)
    axes = list(map(Sliding, sizes, c.config.integers("strides", sizes, length=len(lengths)), dilations))
    if padding == "causal":
        return [replace(axis, before=axis.span - 1) for axis in axes]
    return axes if padding == "valid" else convolution.same_padded(c.b, c.b.full((1, 1, *lengths), 0, c.dtype), axes)


def kernel_axes(c: LayerCall, lengths: Shape) -> list[Sliding]:
    """Tell how a convolution's kernel moves along spatial axes of these lengths."""
    dilations = c.config.integers("dilation_rate", 1, length=len(lengths))
    return _sliding(c, lengths, "kernel_size", ("valid", "same", "causal"), dilations)


def kernel(c: LayerCall, name: str, axes: Sequence[Sliding], inputs: Dim, outputs: Dim) -> Value:
    """Give a convolution's kernel in the library's order of axes."""
    rank = len(axes)
    return c.b.transpose(c.weight(name, *(axis.size for axis in axes), inputs, outputs), (rank + 1, rank, *range(rank)))


@builds("Conv1D", "Conv2D", "Conv3D", settings=_SETTINGS, weights="kernel bias")
def _convolution(c: LayerCall) -> Value:
    b, x, filters, groups = c.b, _channels_first(c), c.config.count("filters"), c.config.count("groups", 1)
    c.config.skip("lora_rank", "lora_alpha")
    axes, bias = kernel_axes(c, x.shape[2:]), c.optional_weight("bias", "use_bias", filters)
    y = convolution.conv(b, x, kernel(c, "kernel", axes, x.shape[1] // groups, filters), bias, axes, groups)
    return activation(c)(b, b.move_axis(y, 1, channel_axis(c)))


@builds("DepthwiseConv1D", "DepthwiseConv2D", settings=_SETTINGS, weights="depthwise_kernel bias")
@builds("SeparableConv1D", "SeparableConv2D", settings=_SETTINGS, weights="depthwise_kernel pointwise_kernel bias")
def _depthwise_convolution(c: LayerCall) -> Value:
    b, x, multiplier = c.b, _channels_first(c), c.config.count("depth_multiplier")
    c.config.skip("groups")  # Keras 2 saves it, but these layers do not read it
    axes, channels = kernel_axes(c, x.shape[2:]), x.shape[1]
    weight = b.swap_axes(kernel(c, "depthwise_kernel", axes, channels, multiplier), 0, 1)
    weight = b.reshape(weight, (channels * multiplier, 1, *weight.shape[2:]))
    groups = c.layer.weights["depthwise_kernel"].shape[-2]
    if c.layer.kind.startswith("Separable"):
        x, axes, groups = convolution.conv(b, x, weight, None, axes, groups), [Sliding(1)] * len(axes), 1
        weight = kernel(c, "pointwise_kernel", axes, x.shape[1], c.config.count("filters"))
    y = convolution.conv(b, x, weight, c.optional_weight("bias", "use_bias", weight.shape[0]), axes, groups)
    return activation(c)(b, b.move_axis(y, 1, channel_axis(c)))


@builds(*_POOLINGS, settings="strides")
def _pooling(c: LayerCall) -> Value:
    b, x = c.b, _channels_first(c)
    axes = _sliding(c, x.shape[2:], "pool_size", ("valid", "same"), [1] * (x.rank - 2))
    if c.layer.kind.startswith("Max"):
        return b.move_axis(pooling.pool(b, ops.REDUCE_MAX, x, axes), 1, channel_axis(c))
    return b.move_axis(pooling.average(b, x, axes, axes, count_padding=False), 1, channel_axis(c))


@builds(*(f"Global{name}" for name in _POOLINGS), settings="data_format")
def _global_pooling(c: LayerCall) -> Value:
    b, x, mask = c.b, _channels_first(c), c.mask_read()
    axes = list(range(2, x.rank))
    if c.layer.kind.startswith("GlobalMax"):
        y = b.reduce_max(x, axes, keepdims=True)
    elif mask and x.rank == 3:
        mask = b.expand_dims(c.fitting(mask, (x.shape[0], x.shape[2])), 1)
        y = b.div(*(b.reduce_sum(part, 2, keepdims=True) for part in (b.select(mask, x, 0), b.cast(mask, x.dtype))))
    else:
        y = reductions.mean(b, x, axes, keepdims=True)
    return b.move_axis(y, 1, channel_axis(c)) if c.config.get("keepdims", bool, False) else b.squeeze(y, *axes)
