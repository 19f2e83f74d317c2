"""The ops that compute, each as ONNX operators with the same results at the edges: NaN, overflow and zero divisors."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from lstmc.ir.graph import Node
from lstmc.ir.onnx.writer import Writer, held
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import BOOL, FLOAT64, INT16, INT32, INT64, DType, TensorType, is_float

Rule: TypeAlias = Callable[..., str]  # (writer, node, *operands)

_UINT64 = np.dtype("uint64")
# The other operators have the names of their ops, as ReduceSum has that of reduce_sum.
_RENAMED = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "maximum": "Max", "minimum": "Min"}
_ERF_TERMS = 100
_DEEPEST_IN_FLOAT64 = 2**23  # products of int16, each up to 2**30


def ordered(w: Writer, x: str, dtype: DType) -> str:
    """Flipping its top bit gives a uint64 the order of an int64. Flipping it again restores the value."""
    return w("BitwiseXor", x, w.constant(-(2**63))) if dtype == _UINT64 else x


def _operator(node: Node) -> str:
    return _RENAMED.get(node.op.name) or node.op.name.title().replace("_", "")


def _plain(w: Writer, node: Node, *operands: str) -> str:
    return w.rounded(w(_operator(node), *operands), node.result.dtype)


def _atan(w: Writer, node: Node, x: str) -> str:
    if node.result.dtype != FLOAT64:
        return _plain(w, node, x)
    # ONNX Runtime has float32 alone. What that misses is so small an angle that it equals its own tangent.
    x = w("Clip", x, w.constant(-1e30, FLOAT64), w.constant(1e30, FLOAT64))
    rough = w.cast(w("Atan", w.cast(x, "float32")), FLOAT64)
    sine, cosine = w("Sin", rough), w("Cos", rough)
    return w("Add", rough, w("Div", w("Sub", w("Mul", x, cosine), sine), w("Add", cosine, w("Mul", x, sine))))


def _erf(w: Writer, node: Node, x: str) -> str:
    if node.result.dtype != FLOAT64:
        return _plain(w, node, x)
    # ONNX Runtime has float32 alone. This series has no negative term, and beyond 6 the result rounds to 1.
    number = partial(w.constant, dtype=FLOAT64)
    x = w("Clip", x, number(-6), number(6))
    square, total = w("Mul", x, x), number(1)
    for term in range(_ERF_TERMS, 0, -1):
        total = w("Add", w("Mul", total, w("Div", square, number(term + 0.5))), number(1))
    y = w("Mul", w("Mul", x, number(2 / math.sqrt(math.pi))), w("Mul", total, w("Exp", w("Neg", square))))
    return w("Clip", y, number(-1), number(1))


def _comparison(w: Writer, node: Node, *operands: str) -> str:
    return w(_operator(node), *(ordered(w, x, node.operands[0].dtype) for x in operands))


def _extreme(w: Writer, node: Node, x: str, y: str) -> str:
    return ordered(w, _comparison(w, node, x, y), node.result.dtype)


def _logical(w: Writer, node: Node, *operands: str) -> str:
    dtype = node.result.dtype
    return w.rounded(w(_operator(node) if dtype == BOOL else f"Bitwise{_operator(node)}", *operands), dtype)


def _abs(w: Writer, node: Node, x: str) -> str:
    return x if node.result.dtype.kind == "u" else _plain(w, node, x)


def _quotient(w: Writer, x: str, y: str, dtype: DType) -> str:
    """Neither a zero divisor nor the lowest int64 over -1 may reach Div, which would trap."""
    special = w("Equal", y, w.constant(0))
    if dtype != _UINT64:
        special = w("Or", special, w("Equal", y, w.constant(-1)))
    operands = (x, w("Where", special, w.constant(1), y))
    quotient = (
        w.cast(w("Div", *(w.cast(v, dtype) for v in operands)), INT64) if dtype == _UINT64 else w("Div", *operands)
    )
    return w("Where", special, w("Mul", x, y), quotient)


def _div(w: Writer, node: Node, x: str, y: str) -> str:
    dtype = node.result.dtype
    return w.rounded(w("Div", x, y) if is_float(dtype) else _quotient(w, x, y, dtype), dtype)


def _rem(w: Writer, node: Node, x: str, y: str) -> str:
    if is_float(node.result.dtype):
        return w("Mod", x, y, fmod=1)
    remainder = w("Sub", x, w("Mul", _quotient(w, x, y, node.result.dtype), y))
    return w("Where", w("Equal", y, w.constant(0)), y, remainder)


def _shift(w: Writer, node: Node, x: str, count: str) -> str:
    dtype, zero, direction = node.result.dtype, w.constant(0), node.op.name.removeprefix("shift_").upper()
    fits = w("And", w("GreaterOrEqual", count, zero), w("Less", count, w.constant(64)))
    # BitShift is unsigned. A negative number shifts right as the complement of its complement.
    keeps_sign = direction == "RIGHT" and dtype.kind == "i"
    fill = w("Neg", w.cast(w("Less", x, zero), INT64)) if keeps_sign else zero
    operands = w("BitwiseXor", x, fill), w("Where", fits, count, zero)
    shifted = w.cast(w("BitShift", *(w.cast(v, _UINT64) for v in operands), direction=direction), INT64)
    return w.rounded(w("BitwiseXor", w("Where", fits, shifted, zero), fill), dtype)


def _near_zero(w: Writer, node: Node, x: str) -> str:
    """expm1 and log1p, by Kahan's correction: the rounding of u, which is exp(x) or 1 + x, cancels in a ratio."""
    one, half = (w.constant(value, held(node.result.dtype)) for value in (1, 0.5))
    u = w("Exp", x) if node.op == "expm1" else w("Add", x, one)
    step, logarithm = w("Sub", u, one), w("Log", u)
    plain, other = (step, logarithm) if node.op == "expm1" else (logarithm, step)
    corrected = w("Where", w("Equal", u, one), x, w("Mul", plain, w("Div", x, other)))
    return w.rounded(w("Where", w("Less", w("Abs", x), half), corrected, plain), node.result.dtype)


def _select(w: Writer, node: Node, condition: str, x: str, y: str) -> str:
    if node.result.dtype == BOOL:
        return w("Or", w("And", condition, x), w("And", w("Not", condition), y))
    return w("Where", condition, x, y)


def _cast(w: Writer, node: Node, x: str) -> str:
    source, target = node.operands[0].dtype, node.result.dtype
    if is_float(target) or target == BOOL or not is_float(source):
        return w.rounded(w.cast(w.narrowed(x, source) if source == _UINT64 else x, held(target)), target)
    # ONNX leaves the result undefined outside the target's range. Ours saturates, and NaN is zero.
    x, limits = w.cast(x, FLOAT64), np.iinfo(target)
    low, high = w("Less", x, w.constant(limits.min, FLOAT64)), w("GreaterOrEqual", x, w.constant(limits.max, FLOAT64))
    inside = w("Where", w("Or", w("IsNaN", x), w("Or", low, high)), w.constant(0, FLOAT64), x)
    largest = w.constant(np.array(limits.max, target).astype(INT64))
    return w("Where", high, largest, w("Where", low, w.constant(limits.min), w.widened(w.cast(inside, target), target)))


def _integer_sum(w: Writer, rows: str, count: Dim, zeros: str) -> str:
    return w("Gather", w("CumSum", w("Concat", w.vector(zeros), rows, axis=0), w.constant(0)), w.size(count))


def _integer_product(w: Writer, rows: str, count: Dim, ones: str) -> str:
    inner, (step, going, before) = Writer(w.tables, w), (w.name() for _ in range(3))
    results = inner("Identity", going), inner("Mul", before, inner("Gather", rows, step))
    flag, total = TensorType((), BOOL), TensorType(("N",), INT64)
    body = inner.body([step, going, before], [TensorType((), INT64), flag, total], results, [flag, total])
    return w("Loop", w.size(count), w.constant(True, BOOL), ones, body=body)


def _total(w: Writer, node: Node, x: str) -> str:
    source, result, axes = node.operands[0], node.result, node.attrs["axes"]
    if not axes:
        return x
    if is_float(result.dtype):
        return w.rounded(w(_operator(node), x, w.constant(axes), keepdims=0), result.dtype)
    # ONNX Runtime's reductions neither wrap nor keep the low bits of a large integer.
    count, width = dims.product(source.shape[axis] for axis in axes), result.type.size
    x = w("Transpose", x, perm=[*axes, *(axis for axis in range(source.rank) if axis not in axes)])
    integers, identity = (_integer_sum, 0) if node.op == "reduce_sum" else (_integer_product, 1)
    total = integers(w, w.reshape(x, (count, width)), count, w.full((width,), identity, INT64))
    return w.rounded(w.reshape(total, result.shape), result.dtype)


def _reduce_extreme(w: Writer, node: Node, x: str) -> str:
    op, dtype, axes = _operator(node).removeprefix("Reduce"), node.result.dtype, w.constant(node.attrs["axes"])

    def reduced(op: str, x: str) -> str:
        return w(op, x, axes, keepdims=0, noop_with_empty_axes=1)

    if is_float(dtype):
        nans = reduced("ReduceSum", w("Where", w("IsNaN", x), x, w.constant(0, held(dtype))))
        return w("Where", w("IsNaN", nans), nans, reduced(f"Reduce{op}", x))
    y = ordered(w, reduced(f"Reduce{op}", ordered(w, x, dtype)), dtype)
    # Over no elements the result is the limit of the type, and not that of int64.
    limit = np.iinfo(dtype).min if op == "Max" else np.iinfo(dtype).max
    return y if dtype.itemsize == 8 else w(op, y, w.constant(limit))


def _matmul(w: Writer, node: Node, x: str, y: str) -> str:
    if is_float(node.result.dtype):
        return w.rounded(w("MatMul", x, y), node.result.dtype)
    if node.operands[0].dtype == INT16:
        # Runtimes have a fast kernel for float64, which holds these sums exactly, and none for int64.
        is_exact = isinstance(depth := node.operands[0].shape[-1], int) and depth <= _DEEPEST_IN_FLOAT64
        sums = w.cast(w("MatMul", w.cast(x, FLOAT64), w.cast(y, FLOAT64)), INT64) if is_exact else w("MatMul", x, y)
        # Without the mask, ONNX Runtime would merge the casts into one that does not wrap.
        return w.rounded(w("BitwiseAnd", sums, w.constant(2**32 - 1)), INT32)
    # With a signed operand, ONNX Runtime saturates its sums on some CPUs.
    unsigned, zero = [w.cast(w("Add", v, w.constant(128)), "uint8") for v in (x, y)], w.constant(128, "uint8")
    return w.cast(w("MatMulInteger", *unsigned, zero, zero), INT64)


ARITHMETIC: dict[str, Rule] = {
    **dict.fromkeys(("add", "sub", "mul", "neg", "floor", "round", "eq"), _plain),
    **dict.fromkeys(("sqrt", "exp", "log", "pow", "tanh", "sigmoid", "sin", "cos"), _plain),
    **dict.fromkeys(("and", "or", "xor", "not"), _logical),
    **dict.fromkeys(("expm1", "log1p"), _near_zero),
    **dict.fromkeys(("maximum", "minimum"), _extreme),
    **dict.fromkeys(("lt", "le"), _comparison),
    **dict.fromkeys(("shift_left", "shift_right"), _shift),
    **dict.fromkeys(("stop_gradient", "barrier"), lambda w, node, x: x),
    **dict.fromkeys(("reduce_sum", "reduce_prod"), _total),
    **dict.fromkeys(("reduce_max", "reduce_min"), _reduce_extreme),
    "atan": _atan,
    "erf": _erf,
    "abs": _abs,
    "div": _div,
    "rem": _rem,
    "select": _select,
    "cast": _cast,
    "matmul": _matmul,
}
