"""Keras's activation functions, by name and as layers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from lstmc.errors import Error
from lstmc.frontend.keras.calls import LayerCall, Tensor, builds, call, check_built_in
from lstmc.frontend.keras.description import described, function_name, supplying
from lstmc.frontend.keras.functions import tensors_returned, traced
from lstmc.frontend.library import activations, reductions
from lstmc.frontend.library.activations import BY_NAME
from lstmc.frontend.library.cells import Activation
from lstmc.frontend.library.settings import shown
from lstmc.ir import Value

# Before these versions, such a name is a user's function, and users define these in several ways.
_BUILT_IN_FROM = {"gelu": (2, 4), "hard_silu": (3, 0), "hard_swish": (3, 0), "hard_tanh": (3, 0), "celu": (3, 0)}


def activation(c: LayerCall, key: str = "activation", default: str = "linear") -> Activation:
    name = c.config.any(key, default if key not in c.layer.config else "linear")
    if isinstance(name, dict) and name.get("class_name") in ("ReLU", "LeakyReLU", "ELU", "Softmax", "Activation"):
        layer = described(name, {})
        check_built_in(layer, c.version)
        return lambda b, x: call(replace(c.context, b=b), layer, [Tensor(x)], {})[0].value
    if function := c.context.functions.get(function_name(name)):
        return lambda b, x: tensors_returned(traced(b, function, [Tensor(x)], {}))[0].value
    if name == "hard_sigmoid" and c.version < (3, 0):
        return partial(activations.hard_sigmoid, alpha=0.2, beta=0.5)
    remedy = supplying(function_name(name))
    if not isinstance(name, str) or name not in BY_NAME:
        raise Error(f"the {key} {shown(function_name(name))} is not supported; {remedy}")
    if c.version < _BUILT_IN_FROM.get(name, (2, 0)):
        raise Error(f"the {key} {name!r} is a custom function, as the Keras that saved it had none; {remedy}")
    return BY_NAME[name]


@builds("Activation", settings="activation")
def _activation(c: LayerCall) -> Tensor:
    x = c.input()
    return Tensor(activation(c)(c.b, c.floats(x)), x.mask)


@builds("LeakyReLU")
def _leaky_relu(c: LayerCall) -> Tensor:
    x, slope = c.input(), c.config.number("alpha" if "alpha" in c.config else "negative_slope")
    return Tensor(activations.leaky_relu(c.b, c.floats(x), slope), x.mask)


@builds("ELU")
def _elu(c: LayerCall) -> Tensor:
    x = c.input()
    return Tensor(activations.elu(c.b, c.floats(x), c.config.number("alpha", 1)), x.mask)


@builds("ReLU", settings="max_value")
def _relu(c: LayerCall) -> Tensor:
    b, given, threshold = c.b, c.input(), c.config.number("threshold", 0)
    x = c.floats(given)
    y = activations.thresholded_relu(b, x, threshold)
    if "max_value" in c.config:
        y = b.clip(y, 0, c.config.number("max_value"))
    if slope := c.config.number("negative_slope", 0):
        y = b.sub(y, b.mul(b.relu(b.sub(threshold, x)), slope))
    # The ReLU of TensorFlow before 2.5 dropped the mask.
    return Tensor(y, given.mask if c.version >= (2, 5) or c.context.file.is_standalone else None)


@builds("PReLU", settings="shared_axes alpha_initializer", weights="alpha")
def _prelu(c: LayerCall) -> Tensor:
    x, shared = c.input(), c.config.integers("shared_axes", [])
    alpha = c.weight("alpha", *(1 if axis in shared else size for axis, size in enumerate(x.value.shape) if axis))
    return Tensor(activations.leaky_relu(c.b, c.floats(x), alpha), x.mask)


@builds("Softmax", settings="axis")
def _softmax(c: LayerCall) -> Value:
    x = c.input()
    if x.mask or c.mask_read():
        raise Error("versions of Keras disagree on what it does with a mask; use Activation('softmax')")
    return reductions.softmax(c.b, c.floats(x), c.axes(x.value))
