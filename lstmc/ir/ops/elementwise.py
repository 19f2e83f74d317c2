"""Elementwise ops. Operands broadcast as in NumPy, except that a symbolic size never stretches.

None of them traps: integers wrap, and integer division by zero gives zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lstmc.errors import IRError
from lstmc.ir.emitting.emitter import Emitter
from lstmc.ir.graph import Value
from lstmc.ir.op import Kind, Op, Precision
from lstmc.ir.ops.attributes import primitive
from lstmc.ir.ops.rules import Backward, Batch, Derivative, expect
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import (
    BOOL,
    DTYPES,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INTEGERS,
    NARROW_FLOATS,
    NUMBERS,
    Array,
    DType,
    TensorType,
    computation_dtype,
    is_float,
    is_integer,
)

# `(builder, cotangent, result, *operands)` to one operand's cotangent, in the result's shape.
Partial = Callable[..., Value]

_BITS = (*INTEGERS, BOOL)


def broadcast_shapes(sizes: Sizes, shapes: Sequence[Shape]) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if (joint := sizes.broadcast(result[axis], size)) is None:
                raise IRError(f"sizes {result[axis]} and {size} do not broadcast")
            result[axis] = joint
    return tuple(result)


def _batch(batch: Batch) -> Value:
    return batch.b.apply(batch.node.op, *batch.aligned(), **batch.node.attrs)


def _derivative(partials: Sequence[Partial | None]) -> Derivative:
    def derivative(back: Backward, index: int) -> Value | None:
        if index >= len(partials) or (partial := partials[index]) is None:
            return None
        full = partial(back.b, back.cotangent, back.result, *back.operands)
        return back.b.sum_to(full, back.operands[index].shape)

    return derivative


def _elementwise(
    name: str,
    arity: int,
    dtypes: Sequence[DType],
    meaning: Callable[..., Any],
    *partials: Partial | None,
    result: DType | None = None,
    **traits: Any,
) -> Op:
    def infer(sizes: Sizes, first: TensorType, *others: TensorType) -> TensorType:
        expect(all(other.dtype == first.dtype for other in others), "the element types differ; cast one")
        if first.dtype not in dtypes:
            expect(False, f"it takes {', '.join(map(str, dtypes))}")
        if result is None and all(other.shape in (first.shape, ()) for other in others):
            return first
        shape = broadcast_shapes(sizes, [tensor.shape for tensor in (first, *others)])
        return TensorType(shape, first.dtype if result is None else result)

    def evaluate(*operands: Array) -> Any:
        return meaning(*(x.astype(computation_dtype(x.dtype), copy=False) for x in operands))

    derivative = _derivative(partials)
    return Op(name, Kind.ELEMENTWISE, arity, infer, evaluate, derivative=derivative, batch=_batch, **traits)


def _function(name: str, meaning: Callable[..., Any], *partials: Partial, **traits: Any) -> Op:
    """A transcendental function. It is evaluated in float64, so that the oracle is the more exact side."""

    def exactly(*operands: Array) -> Any:
        return meaning(*(operand.astype(FLOAT64) for operand in operands))

    return _elementwise(name, len(partials), FLOATS, exactly, *partials, **traits)


def _symmetric(name: str, meaning: Callable[..., Any], partial: Partial) -> Op:
    """A commutative op on numbers. The derivative for its first operand serves the second too."""
    partials = partial, lambda b, g, r, x, y: partial(b, g, r, y, x)
    return _elementwise(name, 2, NUMBERS, meaning, *partials, commutative=True)


def _divide(x: Array, y: Array) -> Any:
    """Integers round toward zero, as in C and ONNX."""
    return x / y if is_float(x.dtype) else (x - np.fmod(x, y)) // y


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def _power(x: Array, y: Array) -> Any:
    """For a scalar exponent of 0.5 NumPy takes a square root, which differs from IEEE's pow at -inf and -0."""
    return np.power(np.where((y == 0.5) & ((x == 0) | np.isinf(x)), np.abs(x), x), y)


def _share(b: Emitter, g: Value, wins: Value, ties: Value) -> Value:
    """A tie splits the cotangent evenly, as in PyTorch and JAX."""
    return b.select(wins, g, b.select(ties, b.mul(g, 0.5), 0))


def _power_by_base(b: Emitter, g: Value, r: Value, x: Value, y: Value) -> Value:
    return b.mul(g, b.select(b.eq(y, 0), 0, b.mul(y, b.pow(x, b.sub(y, 1)))))


def _power_by_exponent(b: Emitter, g: Value, r: Value, x: Value, y: Value) -> Value:
    return b.mul(g, b.mul(r, b.log(b.select(b.eq(x, 0), 1, x))))


ADD = _symmetric("add", np.add, lambda b, g, *_: g)
SUB = _elementwise("sub", 2, NUMBERS, np.subtract, lambda b, g, *_: g, lambda b, g, *_: b.neg(g))
MUL = _symmetric("mul", np.multiply, lambda b, g, r, x, y: b.mul(g, y))
DIV = _elementwise(
    "div",
    2,
    NUMBERS,
    _divide,
    lambda b, g, r, x, y: b.div(g, y),
    lambda b, g, r, x, y: b.neg(b.mul(b.div(g, y), r)),
    cost=5,
)
# It is exact, and takes the sign of the dividend.
REM = _elementwise(
    "rem",
    2,
    NUMBERS,
    np.fmod,
    lambda b, g, *_: g,
    lambda b, g, r, x, y: b.mul(g, b.apply("round", b.div(b.sub(r, x), y))),
    cost=20,
)
NEG = _elementwise("neg", 1, NUMBERS, np.negative, lambda b, g, *_: b.neg(g))
ABS = _elementwise("abs", 1, NUMBERS, np.abs, lambda b, g, r, x: b.mul(g, b.sign(x)))

# Both give NaN if either operand is NaN.
MAXIMUM = _symmetric("maximum", np.maximum, lambda b, g, r, x, y: _share(b, g, b.gt(x, y), b.eq(x, y)))
MINIMUM = _symmetric("minimum", np.minimum, lambda b, g, r, x, y: _share(b, g, b.lt(x, y), b.eq(x, y)))

FLOOR = _elementwise("floor", 1, FLOATS, np.floor)
ROUND = _elementwise("round", 1, FLOATS, np.rint)  # halves go to the even neighbour
SQRT = _elementwise("sqrt", 1, FLOATS, np.sqrt, lambda b, g, r, x: b.div(b.mul(g, 0.5), r), cost=6)

# The identity, with a derivative of zero. Only the pass `release-stops` may remove it from a value that can vary.
STOP_GRADIENT = _elementwise("stop_gradient", 1, FLOATS, lambda x: x, cost=0)

# The identity, which no pass looks through, so that what a backward pass computes again stays apart.
BARRIER = _elementwise("barrier", 1, FLOATS, lambda x: x, lambda b, g, *_: g, cost=0)

TANH = _function("tanh", np.tanh, lambda b, g, r, x: b.mul(g, b.sub(1, b.mul(r, r))), cost=16)
SIGMOID = _function("sigmoid", _sigmoid, lambda b, g, r, x: b.mul(g, b.mul(r, b.sub(1, r))), cost=16)
SIN = _function("sin", np.sin, lambda b, g, r, x: b.mul(g, b.cos(x)), cost=60)
COS = _function("cos", np.cos, lambda b, g, r, x: b.neg(b.mul(g, b.sin(x))), cost=60)
ATAN = _function("atan", np.arctan, lambda b, g, r, x: b.div(g, b.add(b.mul(x, x), 1)), cost=24)
ERF = _function(
    "erf",
    np.vectorize(math.erf, otypes=[float]),
    lambda b, g, r, x: b.mul(g, b.mul(b.exp(b.neg(b.mul(x, x))), 2 / math.sqrt(math.pi))),
    cost=40,
)

_WIDE: dict[str, Any] = {"precision": Precision.NEVER, "cost": 24}
EXP = _function("exp", np.exp, lambda b, g, r, x: b.mul(g, r), **_WIDE)
EXPM1 = _function("expm1", np.expm1, lambda b, g, r, x: b.mul(g, b.exp(x)), **_WIDE)
LOG = _function("log", np.log, lambda b, g, r, x: b.div(g, x), **_WIDE)
LOG1P = _function("log1p", np.log1p, lambda b, g, r, x: b.div(g, b.add(x, 1)), **_WIDE)
POW = _function("pow", _power, _power_by_base, _power_by_exponent, precision=Precision.NEVER, cost=120)

EQ = _elementwise("eq", 2, DTYPES, np.equal, result=BOOL, commutative=True)
LT = _elementwise("lt", 2, NUMBERS, np.less, result=BOOL)
LE = _elementwise("le", 2, NUMBERS, np.less_equal, result=BOOL)

AND = _elementwise("and", 2, _BITS, np.bitwise_and, commutative=True)
OR = _elementwise("or", 2, _BITS, np.bitwise_or, commutative=True)
XOR = _elementwise("xor", 2, _BITS, np.bitwise_xor, commutative=True)
NOT = _elementwise("not", 1, _BITS, np.invert)

# A count that is negative or too large shifts every bit out. Signed types shift their sign in.
SHIFT_LEFT = _elementwise("shift_left", 2, INTEGERS, np.left_shift)
SHIFT_RIGHT = _elementwise("shift_right", 2, INTEGERS, np.right_shift)


def _select_type(sizes: Sizes, condition: TensorType, chosen: TensorType, other: TensorType) -> TensorType:
    expect(condition.dtype == BOOL, "the condition must be bool")
    expect(chosen.dtype == other.dtype, "the element types of the two choices differ; cast one")
    return chosen.with_shape(broadcast_shapes(sizes, [condition.shape, chosen.shape, other.shape]))


SELECT = primitive(
    "select",
    Kind.ELEMENTWISE,
    _select_type,
    np.where,
    derivative=_derivative([None, lambda b, g, r, c, *_: b.select(c, g, 0), lambda b, g, r, c, *_: b.select(c, 0, g)]),
    batch=_batch,
)


def convert(x: Array, dtype: DType) -> Array:
    """Floats become integers by truncation, saturating, with NaN as zero."""
    if x.dtype == dtype:
        return x
    if dtype in NARROW_FLOATS and x.dtype != FLOAT32 and x.dtype.itemsize >= 4:
        x = _rounded_to_odd(x.astype(FLOAT64))
    elif x.dtype in NARROW_FLOATS or dtype in NARROW_FLOATS:
        x = x.astype(FLOAT32)
    if is_float(x.dtype) and is_integer(dtype):
        limits, wide = np.iinfo(dtype), x.astype(FLOAT64)
        above, below = wide >= float(limits.max), wide <= float(limits.min)
        inside = np.where(above | below | np.isnan(wide), 0, wide).astype(dtype)
        return np.where(above, dtype.type(limits.max), np.where(below, dtype.type(limits.min), inside))
    return x.astype(dtype)


def _rounded_to_odd(x: Array) -> Array:
    """As float32, whose last bit says that something was lost, so that a second rounding gives what one would."""
    near = x.astype(FLOAT32)
    bits = near.view(np.int32) - (np.abs(near) > np.abs(x)) | (near != x)
    return np.where(np.isnan(x), near, np.asarray(bits, np.int32).view(FLOAT32))


def _cast_type(sizes: Sizes, x: TensorType, dtype: DType) -> TensorType:
    return x.with_dtype(dtype)


CAST = primitive(
    "cast",
    Kind.ELEMENTWISE,
    _cast_type,
    convert,
    derivative=_derivative([lambda b, g, r, x: b.cast(g, x.dtype)]),
    batch=_batch,
)
