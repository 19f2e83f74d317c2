"""Activation functions beyond the builder's own. Each keeps NaN. At a corner, a rectifier has its slope on the left."""

from __future__ import annotations

import math
from functools import partial

from lstmc.frontend.library.arithmetic import widened
from lstmc.frontend.library.cells import Activation
from lstmc.frontend.library.logarithms import log_sigmoid, softplus
from lstmc.frontend.library.reductions import log_softmax, softmax
from lstmc.ir import Builder, Value
from lstmc.ir.emitting.arithmetic import Operand

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def affine(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return b.add(b.mul(x, alpha), beta)


def leaky_relu(b: Builder, x: Value, alpha: Operand) -> Value:
    return b.select(b.le(x, 0), b.mul(x, alpha), x)


def thresholded_relu(b: Builder, x: Value, alpha: float) -> Value:
    return b.select(b.le(x, alpha), 0, x)


def scaled_tanh(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return b.mul(b.tanh(b.mul(x, beta)), alpha)


def hard_sigmoid(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return b.clip(affine(b, x, alpha, beta), 0, 1)


def elu(b: Builder, x: Value, alpha: float, width: float = 1) -> Value:
    negative = b.le(x, 0)
    return b.select(negative, b.mul(b.expm1(b.div(b.select(negative, x, 0), width)), alpha), x)


def softsign(b: Builder, x: Value) -> Value:
    # Beyond this bound the result is 1 in every type, and infinity would give NaN.
    x = b.clip(x, -(2.0**60), 2.0**60)
    return b.div(x, b.add(b.abs(x), 1))


def mish(b: Builder, x: Value) -> Value:
    return b.mul(x, b.tanh(softplus(b, x)))


@widened
def silu(b: Builder, x: Value, alpha: float = 1) -> Value:
    return b.mul(x, b.sigmoid(b.mul(x, alpha)))


@widened
def gelu(b: Builder, x: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return b.mul(b.mul(x, 0.5), b.add(b.erf(b.mul(x, math.sqrt(0.5))), 1))
    # The gate is 0 or 1 well inside this bound, and an infinite cube would give a gradient of NaN.
    near = b.clip(x, -100, 100)
    cubic = b.mul(near, affine(b, b.mul(near, near), 0.044715, 1))
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    return b.mul(x, b.sigmoid(b.mul(cubic, math.sqrt(8 / math.pi))))


def hard_swish(b: Builder, x: Value) -> Value:
    return b.mul(x, hard_sigmoid(b, x, 1 / 6, 0.5))


# Those that take no settings, by their names in Keras 3. Other formats that come from TensorFlow use them too.
BY_NAME: dict[str, Activation] = {
    "linear": lambda b, x: x,
    "tanh": Builder.tanh,
    "sigmoid": Builder.sigmoid,
    "relu": Builder.relu,
    "exponential": Builder.exp,
    "relu6": lambda b, x: b.clip(x, 0, 6),
    "hard_tanh": lambda b, x: b.clip(x, -1, 1),
    "hard_sigmoid": partial(hard_sigmoid, alpha=1 / 6, beta=0.5),
    "hard_silu": hard_swish,
    "hard_swish": hard_swish,
    "leaky_relu": partial(leaky_relu, alpha=0.2),
    "elu": partial(elu, alpha=1),
    "celu": partial(elu, alpha=1),
    "selu": lambda b, x: b.mul(elu(b, x, SELU_ALPHA), SELU_SCALE),
    "gelu": gelu,
    "silu": silu,
    "swish": silu,
    "mish": mish,
    "softsign": softsign,
    "softplus": softplus,
    "log_sigmoid": log_sigmoid,
    "softmax": softmax,
    "log_softmax": log_softmax,
}
