"""Elementwise arithmetic, logic and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Literal

from lstmc.frontend.library import activations, arithmetic, logarithms, trigonometry
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.reading import element_type
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Builder, Value
from lstmc.ir.types import FLOAT32, FLOAT64, is_float

_NAMED_AS_IN_THE_BUILDER = (
    "Abs Add Atan Ceil Cos Erf Exp Expm1 Floor Log1p Mul Neg Relu Round Sigmoid Sign Sin Sqrt Sub Tanh Xor"
)
_TRIGONOMETRY = "Acos Acosh Asin Asinh Atanh Cosh Sinh Tan"
_DIRECT: dict[str, Callable[..., Value]] = {
    **{name: getattr(Builder, name.lower()) for name in _NAMED_AS_IN_THE_BUILDER.split()},
    "And": Builder.and_,
    "BitwiseAnd": Builder.and_,
    "BitwiseNot": Builder.not_,
    "BitwiseOr": Builder.or_,
    "BitwiseXor": Builder.xor,
    "Equal": Builder.eq,
    "Greater": Builder.gt,
    "GreaterOrEqual": Builder.ge,
    "Less": Builder.lt,
    "LessOrEqual": Builder.le,
    "Log": logarithms.log,
    "Not": Builder.not_,
    "Or": Builder.or_,
    "Where": Builder.select,
    "IsNaN": lambda b, x: b.ne(x, x),
    "Reciprocal": lambda b, x: b.div(1, x),
    "Max": lambda b, *xs: functools.reduce(b.maximum, xs),
    "Min": lambda b, *xs: functools.reduce(b.minimum, xs),
    "PRelu": lambda b, x, slope: activations.leaky_relu(b, x, slope),
}
_COMPOSITE: dict[str, Callable[..., Value]] = {
    "Sum": lambda b, *xs: functools.reduce(b.add, xs),
    "Mean": lambda b, *xs: b.div(functools.reduce(b.add, xs), len(xs)),
    **{name: getattr(trigonometry, name.lower()) for name in _TRIGONOMETRY.split()},
    "Softplus": logarithms.softplus,
    "Softsign": activations.softsign,
    "Mish": activations.mish,
    "HardSwish": activations.hard_swish,
    "LeakyRelu": lambda b, x, *, alpha=0.01: activations.leaky_relu(b, x, alpha),
    "ThresholdedRelu": lambda b, x, *, alpha=1.0: activations.thresholded_relu(b, x, alpha),
    "HardSigmoid": lambda b, x, *, alpha=0.2, beta=0.5: activations.hard_sigmoid(b, x, alpha, beta),
    "Elu": lambda b, x, *, alpha=1.0: activations.elu(b, x, alpha),
    "Celu": lambda b, x, *, alpha=1.0: activations.elu(b, x, alpha, alpha),
    "Swish": lambda b, x, *, alpha=1.0: activations.silu(b, x, alpha),
}
for _name, _function in (_DIRECT | _COMPOSITE).items():
    operator(_name, widen=_name in _COMPOSITE)(_function)


@operator("Cast")
def cast(b: OnnxBuilder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only the 8-bit floats, which are refused."""
    return b.cast(x, element_type(to, "the result"))


@operator("CastLike")
def cast_like(b: OnnxBuilder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return b.cast(x, like.dtype)


@operator("Clip")
def clip(b: OnnxBuilder, x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    low, high = (b.scalar(bound, "each bound") if isinstance(bound, Value) else bound for bound in (min, max))
    x = x if low is None else b.select(b.lt(x, low), low, x)
    return x if high is None else b.select(b.gt(x, high), high, x)


@operator("IsInf")
def is_inf(b: OnnxBuilder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    signs = [sign for sign, detect in ((-1, detect_negative), (1, detect_positive)) if detect]
    return functools.reduce(b.or_, (b.eq(x, sign * math.inf) for sign in signs), b.full(x.shape, False, "bool"))


@operator("BitShift")
def bit_shift(b: OnnxBuilder, x: Value, count: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return b.shift_left(x, count) if direction == "LEFT" else b.shift_right(x, count)


def _divisor(b: OnnxBuilder, y: Value) -> Value:
    """Return `y`, checked not to be an integer zero."""
    if is_float(y.dtype) or ((known := b.known_numbers(y)) is not None and known.all()):
        return y
    return b.check(b.ne(y, 0), y, "condition", f"{b.origin}: an integer is divided by zero")


@operator("Div")
def div(b: OnnxBuilder, x: Value, y: Value) -> Value:
    return b.div(x, _divisor(b, y))


@operator("Mod")
def mod(b: OnnxBuilder, x: Value, y: Value, *, fmod: Literal[0, 1] = 0) -> Value:
    y = _divisor(b, y)
    return b.rem(x, y) if fmod else arithmetic.floor_divmod(b, x, y)[1]


@operator("Pow", widen=True)
def power(b: OnnxBuilder, x: Value, y: Value) -> Value:
    known = b.known_numbers(y) if y.type.size == 1 and y.rank <= x.rank else None
    if known is not None and known.item() in (1, 2, 3):
        return arithmetic.fixed_power(b, x, int(known.item()))
    if is_float(x.dtype) or is_float(y.dtype):
        wide = FLOAT32 if x.dtype == y.dtype == FLOAT32 or (known is not None and x.dtype == FLOAT32) else FLOAT64
        return b.cast(b.pow(b.cast(x, wide), b.cast(y, wide)), x.dtype)
    # A negative power of an integer rounds toward zero.
    return b.select(b.and_(b.lt(y, 0), b.ne(b.abs(x), 1)), 0, arithmetic.integer_power(b, x, b.abs(y)))


@operator("Selu", widen=True)
def selu(b: OnnxBuilder, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return b.mul(activations.elu(b, x, alpha), gamma)


@operator("Gelu", widen=True)
def gelu(b: OnnxBuilder, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return activations.gelu(b, x, approximate)


@operator("Shrink", widen=True)
def shrink(b: OnnxBuilder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = x if is_float(x.dtype) else b.cast(x, FLOAT64)
    inner = b.select(b.gt(wide, lambd), b.sub(wide, bias), 0)
    return b.cast(b.select(b.lt(wide, -lambd), b.add(wide, bias), inner), x.dtype)
