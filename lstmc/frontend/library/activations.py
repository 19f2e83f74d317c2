"""Activation functions beyond the builder's own. Each keeps NaN, and saturates or follows at infinity."""

from __future__ import annotations

from lstmc.ir.building.builder import Builder
from lstmc.ir.graph import Value


def affine(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return b.add(b.mul(x, alpha), beta)


def leaky_relu(b: Builder, x: Value, alpha: float) -> Value:
    return b.select(b.lt(x, 0), b.mul(x, alpha), x)


def thresholded_relu(b: Builder, x: Value, alpha: float) -> Value:
    return b.select(b.le(x, alpha), 0, x)


def scaled_tanh(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return b.mul(b.tanh(b.mul(x, beta)), alpha)


def hard_sigmoid(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return b.clip(affine(b, x, alpha, beta), 0, 1)


def elu(b: Builder, x: Value, alpha: float) -> Value:
    # The unused side must not overflow, or its zero cotangent would become NaN.
    negative = b.lt(x, 0)
    return b.select(negative, b.mul(b.expm1(b.select(negative, x, 0)), alpha), x)


def softsign(b: Builder, x: Value) -> Value:
    size = b.abs(x)
    return b.select(b.eq(size, float("inf")), b.sign(x), b.div(x, b.add(size, 1)))


def softplus(b: Builder, x: Value) -> Value:
    return b.add(b.maximum(x, 0), b.log1p(b.exp(b.neg(b.abs(x)))))
