"""Activation functions beyond the builder's own. Each keeps NaN. At a corner, a rectifier has its slope on the left."""

from __future__ import annotations

import math

from lstmc.frontend.library.arithmetic import widened
from lstmc.frontend.library.logarithms import softplus
from lstmc.ir.building.builder import Builder
from lstmc.ir.emitting.arithmetic import Operand
from lstmc.ir.graph import Value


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
