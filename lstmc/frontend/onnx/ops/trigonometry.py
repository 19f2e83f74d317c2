"""The circular and hyperbolic functions that are not primitives, in forms that neither cancel nor overflow."""

from __future__ import annotations

import math

from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Builder, Value
from lstmc.ir.types import FLOAT64

# Above this, x*x + 1 is x*x in float64 too.
_LARGE = 2.0**28


def _with_sign_of(b: Builder, x: Value, size: Value) -> Value:
    return b.select(b.lt(x, 0), b.neg(size), size)


def _angle(b: Builder, y: Value, x: Value) -> Value:
    """The angle of the point (x, y), both of which are at least zero.

    Within the first octant, the guess t*pi/4 is off by less than 0.08. Each step subtracts the tangent of the
    error e, which leaves e**3/3: 2e-4, 2e-12, then 2e-36.
    """
    t = b.div(b.minimum(x, y), b.maximum(x, y))
    angle = b.mul(t, math.pi / 4)
    for _ in range(3 if t.dtype == FLOAT64 else 2):
        sine, cosine = b.sin(angle), b.cos(angle)
        angle = b.sub(angle, b.div(b.sub(sine, b.mul(t, cosine)), b.add(cosine, b.mul(t, sine))))
    return b.select(b.gt(y, x), b.sub(math.pi / 2, angle), angle)


def _other_side(b: Builder, x: Value) -> Value:
    return b.sqrt(b.mul(b.sub(1, x), b.add(1, x)))


@operator("Tan", widen=True)
def tan(b: Builder, x: Value) -> Value:
    return b.div(b.sin(x), b.cos(x))


@operator("Atan", widen=True)
def atan(b: Builder, x: Value) -> Value:
    return _with_sign_of(b, x, _angle(b, b.abs(x), b.constant(1, x.dtype)))


@operator("Asin", widen=True)
def asin(b: Builder, x: Value) -> Value:
    return _with_sign_of(b, x, _angle(b, b.abs(x), _other_side(b, x)))


@operator("Acos", widen=True)
def acos(b: Builder, x: Value) -> Value:
    angle = _angle(b, _other_side(b, x), b.abs(x))
    return b.select(b.lt(x, 0), b.sub(math.pi, angle), angle)


@operator("Cosh", widen=True)
def cosh(b: Builder, x: Value) -> Value:
    root = b.exp(b.mul(b.abs(x), 0.5))
    half = b.mul(b.mul(root, 0.5), root)
    return b.add(half, b.div(0.25, half))


@operator("Sinh", widen=True)
def sinh(b: Builder, x: Value) -> Value:
    return b.mul(b.tanh(x), cosh(b, x))


@operator("Asinh", widen=True)
def asinh(b: Builder, x: Value) -> Value:
    size, square = b.abs(x), b.mul(x, x)
    moderate = b.log1p(b.add(size, b.div(square, b.add(b.sqrt(b.add(square, 1)), 1))))
    return _with_sign_of(b, x, b.select(b.gt(size, _LARGE), b.add(b.log(size), math.log(2)), moderate))


@operator("Acosh", widen=True)
def acosh(b: Builder, x: Value) -> Value:
    excess = b.sub(x, 1)
    moderate = b.log1p(b.add(excess, b.mul(b.sqrt(excess), b.sqrt(b.add(x, 1)))))
    return b.select(b.gt(x, _LARGE), b.add(b.log(x), math.log(2)), moderate)


@operator("Atanh", widen=True)
def atanh(b: Builder, x: Value) -> Value:
    return b.mul(b.sub(b.log1p(x), b.log1p(b.neg(x))), 0.5)
