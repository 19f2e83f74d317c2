"""Each elementwise op on vectors, with the meaning that its record gives it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from lstmc.backend.llvm.math import (
    error_function,
    exponential,
    logarithm,
    power,
    remainder,
    rounding,
    saturating,
    trigonometric,
)
from lstmc.backend.llvm.narrow import converted, round_to
from lstmc.backend.llvm.outlining import called
from lstmc.backend.llvm.vector import Vector, where
from lstmc.backend.plan.formula import no_native_form
from lstmc.ir.op import Op
from lstmc.ir.ops import elementwise as ops
from lstmc.ir.types import DType


def emit_elementwise(op: Op, operands: Sequence[Vector], dtype: DType) -> Vector:
    """The result has the type `dtype`. No lane traps or is poison, whatever it holds."""
    if op is ops.CAST:
        return converted(operands[0], dtype)
    if op not in EMITTERS:
        raise no_native_form(op)
    result = EMITTERS[op](*operands)
    return result if op in _EXACT else round_to(result, dtype)


def _extremum(limit: Callable[[Vector, Vector], Vector]) -> Callable[[Vector, Vector], Vector]:
    def emit(x: Vector, bound: Vector) -> Vector:
        if isinstance(x.value, ir.Constant):
            x, bound = bound, x  # so that the test for NaN folds away
        may_lose_nan = x.is_float and not x.target.has_nan_extrema
        return where(bound.is_nan(), bound, limit(x, bound)) if may_lose_nan else limit(x, bound)

    return emit


def _safe_divisor(y: Vector) -> Vector:
    """Hardware traps on a divisor of zero, and on minus one under the lowest integer. One stands in for both."""
    return where(y.equals(0) | y.equals(-1) if y.is_signed else y.equals(0), 1, y)


def _divide(x: Vector, y: Vector) -> Vector:
    if x.is_float:
        return x / y
    divisor = _safe_divisor(y)
    return where(divisor.equals(y), x.apply("sdiv" if x.is_signed else "udiv", divisor), x * y)


def _remainder(x: Vector, y: Vector) -> Vector:
    if x.is_float:
        return called(remainder.fmod, x.dtype, x, y)
    return x.apply("srem" if x.is_signed else "urem", _safe_divisor(y))


def _shift(shift: Callable[[Vector, Vector | int], Vector]) -> Callable[[Vector, Vector], Vector]:
    def emit(x: Vector, count: Vector) -> Vector:
        in_range = count.view(np.dtype(f"u{count.dtype.itemsize}")) < x.width
        return where(in_range, shift(x, count & (x.width - 1)), shift(shift(x, x.width - 1), 1))

    return emit


EMITTERS: dict[Op, Callable[..., Vector]] = {
    ops.ADD: operator.add,
    ops.SUB: operator.sub,
    ops.MUL: operator.mul,
    ops.DIV: _divide,
    ops.REM: _remainder,
    ops.NEG: operator.neg,
    ops.ABS: abs,
    ops.MAXIMUM: _extremum(Vector.at_least),
    ops.MINIMUM: _extremum(Vector.at_most),
    ops.FLOOR: rounding.floor,
    ops.ROUND: rounding.nearest,
    ops.SQRT: lambda x: x.intrinsic("sqrt"),
    ops.STOP_GRADIENT: lambda x: x,
    ops.BARRIER: lambda x: x,
    ops.TANH: saturating.tanh,
    ops.SIGMOID: saturating.sigmoid,
    ops.SIN: trigonometric.sin,
    ops.COS: trigonometric.cos,
    ops.ATAN: trigonometric.atan,
    ops.ERF: error_function.erf,
    ops.EXP: exponential.exp,
    ops.EXPM1: exponential.expm1,
    ops.LOG: logarithm.log,
    ops.LOG1P: logarithm.log1p,
    ops.POW: power.power,
    ops.EQ: Vector.equals,
    ops.LT: operator.lt,
    ops.LE: operator.le,
    ops.AND: operator.and_,
    ops.OR: operator.or_,
    ops.XOR: operator.xor,
    ops.NOT: operator.invert,
    ops.SHIFT_LEFT: _shift(operator.lshift),
    ops.SHIFT_RIGHT: _shift(operator.rshift),
    ops.SELECT: where,
}

# On narrow floats these give a value that the type holds already.
_EXACT = {ops.NEG, ops.ABS, ops.MAXIMUM, ops.MINIMUM, ops.FLOOR, ops.ROUND, ops.SELECT}
