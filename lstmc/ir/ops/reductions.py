"""Reductions, which drop the axes that they reduce, and the matrix product."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lstmc.ir.graph import Value
from lstmc.ir.op import Kind, Op, Precision
from lstmc.ir.ops import elementwise
from lstmc.ir.ops.attributes import primitive
from lstmc.ir.ops.rules import Backward, Batch, Derivative, expect
from lstmc.ir.ops.views import expect_axis
from lstmc.ir.shapes import dims
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import (
    BOOL,
    FLOAT64,
    INT8,
    INT16,
    INT64,
    Array,
    DType,
    TensorType,
    computation_dtype,
    is_float,
    product_dtype,
    sum_dtype,
)

# A float32 sum of up to this many terms may be one chain of additions, whose error grows with its length.
LONGEST_CHAIN = 2048

# For each reduction, the elementwise op that it folds with and its value over no elements.
FOLDS: dict[Op, tuple[Op, Callable[[DType], float]]] = {}


def _reduction_type(sizes: Sizes, x: TensorType, axes: tuple[int, ...]) -> TensorType:
    expect(x.dtype != BOOL, "it takes numbers; cast the operand")
    expect(list(axes) == sorted(set(axes)), "the axes must be in increasing order, each once")
    for axis in axes:
        expect_axis(x, axis)
    return x.with_shape(size for axis, size in enumerate(x.shape) if axis not in axes)


def _reduction(
    name: str, fold: Op, meaning: np.ufunc, identity: Callable[[DType], float], derivative: Derivative
) -> Op:
    def evaluate(x: Array, axes: tuple[int, ...]) -> Any:
        wide = x.astype(FLOAT64) if is_float(x.dtype) else x
        return meaning.reduce(wide, axes, dtype=wide.dtype, initial=identity(x.dtype))

    op = primitive(
        name,
        Kind.REDUCTION,
        _reduction_type,
        evaluate,
        derivative=derivative,
        batch=lambda batch: batch.copied(axes=[axis + 1 for axis in batch.node.attrs["axes"]]),
        precision=Precision.NEVER,
    )
    FOLDS[op] = fold, identity
    return op


def _restored(back: Backward, reduced: Value) -> Value:
    return back.b.expand_dims(reduced, *back.attrs["axes"])


def _sum_derivative(back: Backward, _: int) -> Value:
    return back.b.broadcast(_restored(back, back.cotangent), back.operands[0].shape)


def _extreme_derivative(back: Backward, _: int) -> Value:
    """Elements that tie share the cotangent evenly."""
    b, x = back.b, back.operands[0]
    hits = b.eq(x, _restored(back, back.result))
    ties = b.reduce_sum(b.cast(hits, wide := computation_dtype(x.dtype)), back.attrs["axes"])
    return b.select(hits, _restored(back, b.cast(b.div(b.cast(back.cotangent, wide), ties), x.dtype)), 0)


def _product_derivative(back: Backward, _: int) -> Value:
    """The product of the other elements, found without dividing by a zero."""
    b, x, axes = back.b, back.operands[0], back.attrs["axes"]
    is_zero = b.eq(x, 0)
    non_zero, zero_count = b.select(is_zero, 1, x), b.cast(is_zero, "int64")
    others = b.div(b.reduce_prod(non_zero, axes, keepdims=True), non_zero)
    no_other_zero = b.eq(b.reduce_sum(zero_count, axes, keepdims=True), zero_count)
    return b.mul(_restored(back, back.cotangent), b.select(no_other_zero, others, 0))


def _lowest(dtype: DType) -> float:
    return -np.inf if is_float(dtype) else np.iinfo(dtype).min


def _highest(dtype: DType) -> float:
    return np.inf if is_float(dtype) else np.iinfo(dtype).max


REDUCE_SUM = _reduction("reduce_sum", elementwise.ADD, np.add, lambda _: 0, _sum_derivative)
REDUCE_PROD = _reduction("reduce_prod", elementwise.MUL, np.multiply, lambda _: 1, _product_derivative)
REDUCE_MAX = _reduction("reduce_max", elementwise.MAXIMUM, np.maximum, _lowest, _extreme_derivative)
REDUCE_MIN = _reduction("reduce_min", elementwise.MINIMUM, np.minimum, _highest, _extreme_derivative)


def _matmul_type(sizes: Sizes, left: TensorType, right: TensorType, dtype: DType) -> TensorType:
    is_allowed = is_float(left.dtype) or left.dtype in (INT8, INT16)
    expect(left.dtype == right.dtype and is_allowed, "it takes two floats of one type, or two of int8 or of int16")
    wide = sum_dtype(left.dtype)
    expect(dtype in (product_dtype(left.dtype), wide), f"the result cannot be {dtype}; it accumulates in {wide}")
    expect(left.rank >= 1 and right.rank >= 2, "the left operand needs one axis or more, the right two")
    if right.rank > 2:
        same = left.rank == right.rank and sizes.match_shapes(left.shape[:-2], right.shape[:-2])
        expect(same, "the leading axes differ")
    inner = left.shape[-1], right.shape[-2]
    expect(sizes.match(*inner), f"the inner sizes {inner[0]} and {inner[1]} differ")
    return TensorType((*left.shape[:-1], right.shape[-1]), dtype)


def _evaluate_matmul(left: Array, right: Array, dtype: DType) -> Any:
    if left.ndim == 1 and not is_float(dtype):  # such as the totals of weights, which a wide copy would dwarf
        return np.einsum("k,kn", left, right, dtype=INT64)
    wide = INT64 if left.dtype == INT16 and left.shape[-1] > 2**23 else FLOAT64  # either holds integer sums exactly
    sums = left.astype(wide) @ right.astype(wide)
    return sums if is_float(dtype) else sums.astype(INT64)


def _matmul_derivative(back: Backward, index: int) -> Value:
    b, g = back.b, back.cotangent
    left, right = (b.cast(operand, g.dtype) for operand in back.operands)
    if index == 0:
        return b.cast(b.matmul(g, b.swap_axes(right, -1, -2)), back.operands[0].dtype)
    if right.rank == 2:
        left, g = (b.reshape(x, (dims.product(x.shape[:-1]), x.shape[-1])) for x in (left, g))
    return b.cast(b.matmul(b.swap_axes(left, -1, -2), g), back.operands[1].dtype)


def _batch_matmul(batch: Batch) -> Value:
    """Where the rows share either operand there is one product, which reads that operand once."""
    b, dtype, (left, right) = batch.b, batch.node.attrs["dtype"], batch.operands
    groups = batch.node.operands[1].shape[:-2]

    def with_shared(rows: Value, matrices: Value) -> Value:
        if not groups:
            return b.matmul(rows, matrices, dtype)
        height, depth = rows.shape[-2:]
        tall = b.reshape(b.move_axis(rows, 0, -3), (*groups, batch.length * height, depth))
        sums = b.reshape(b.matmul(tall, matrices, dtype), (*groups, batch.length, height, matrices.shape[-1]))
        return b.move_axis(sums, -3, 0)

    if not batch.stacked[1]:
        return with_shared(left, right)
    if not groups:
        *rows, depth = batch.node.operands[0].shape
        left = b.reshape(left, (*left.shape[: batch.stacked[0]], dims.product(rows), depth))
    if batch.stacked[0]:
        sums = b.matmul(left, right, dtype)
    else:
        sums = b.swap_axes(with_shared(b.swap_axes(right, -1, -2), b.swap_axes(left, -1, -2)), -1, -2)
    return b.reshape(sums, (batch.length, *batch.node.result.shape))


# [..., K] x [K, N], or [..., M, K] x [..., K, N] with equal leading axes. Floats accumulate in float32 or
# wider, and round once to `dtype`. Integers accumulate in int32, which wraps, but for int8 only from a K of 2**17.
MATMUL = primitive(
    "matmul",
    Kind.CONTRACTION,
    _matmul_type,
    _evaluate_matmul,
    derivative=_matmul_derivative,
    batch=_batch_matmul,
    precision=Precision.ALWAYS,
)
