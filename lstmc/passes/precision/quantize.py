"""Products with constant weights, in int8.

x @ W   becomes   (round(x / s) @ round(W / t)) * t * s,   with s for each row of x and t for each column of W
"""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from lstmc.ir import Builder, Module, Node, Value, ops
from lstmc.ir.types import INT8, Array, computation_dtype
from lstmc.passes.precision.integers import Bytes, integer_product
from lstmc.passes.precision.weights import Weights, rewrite_products, with_plain_weights
from lstmc.passes.registry import register
from lstmc.passes.remarks import remark

LARGEST = 127

# Quantising a row takes three passes over it, which a smaller matrix does not win back.
_FEWEST_ROWS, _FEWEST_COLUMNS, _FEWEST_WEIGHTS = 32, 64, 4096

_MOST_PARTS = 4


@register("quantize")
def quantize(module: Module) -> Module:
    """Compute in int8 each product with constant weights that is large enough to gain.

    Both operands are scaled symmetrically: the weights by column, and the other operand by row, at run time. So it
    needs no calibration, and no row depends on another. Everything else keeps its type. It inlines, folds and
    simplifies first, to find the weights. Each product changes by about 1% of the size of its results.
    """
    return rewrite_products(with_plain_weights(module), quantized)


def quantized(b: Builder, product: Node, rows: Value, weights: Weights) -> Value | None:
    """Rows that were joined, as `concat(x, h)`, get a scale for each part, and the parts can leave a loop apart."""
    if not _pays(weights.array):
        least = f"{_FEWEST_ROWS} rows, {_FEWEST_COLUMNS} columns and {_FEWEST_WEIGHTS:,} weights"
        reason = f"int8 gains only from {least}" if np.isfinite(weights.array).all() else "a weight is not finite"
        remark(product, f"left alone: {reason}")
        return None
    remark(product, "quantised to int8: its weights are constant, and large enough to gain")
    parts = _parts(rows)
    arrays = np.split(weights.array, np.array([part.shape[-1] for part in parts[:-1]], int).cumsum(), -2)
    if not any(map(_pays, arrays)):
        parts, arrays = (rows,), [weights.array]
    terms = (_product(b, part, replace(weights, array=array)) for part, array in zip(parts, arrays, strict=True))
    return b.cast(functools.reduce(b.add, terms), product.result.dtype)


def quantize_columns(weights: Array) -> tuple[Array, Array]:
    """`[..., K, N]` as int8, and the `[..., 1, N]` scales that restore it."""
    weights = weights.astype(computation_dtype(weights.dtype), copy=False)
    scales = np.abs(weights).max(-2, keepdims=True) / LARGEST
    with np.errstate(under="ignore"):
        steps = np.rint(weights / np.where(scales > 0, scales, 1))
    return steps.clip(-LARGEST, LARGEST).astype(INT8), scales


def quantize_rows(b: Builder, x: Value) -> tuple[Value, Value]:
    """`[..., K]` as int8, and the `[..., 1]` scales that restore it. NaN makes its row's scale NaN.

    The largest magnitude is bounded so that both the scale and its inverse are normal numbers. An infinity
    therefore counts as the largest finite number, and still saturates a gate.
    """
    limits = np.finfo(x.dtype)
    largest = b.reduce_max(b.abs(x), -1, keepdims=True)
    largest = b.minimum(b.maximum(largest, float(limits.smallest_normal) * 128), float(limits.max))
    return b.cast(b.round(b.mul(x, b.div(LARGEST, largest))), INT8), b.mul(largest, 1 / LARGEST)


def scaled_product(b: Builder, rows: Value, right: Bytes, column_scales: Value) -> Value:
    """`rows @ (right * column_scales)`, with the rows quantised."""
    left, row_scales = quantize_rows(b, rows)
    # The columns' scales come first, so that nothing overflows unless the result does.
    return b.mul(b.mul(integer_product(b, Bytes(left), right, rows.dtype), column_scales), row_scales)


def _product(b: Builder, rows: Value, weights: Weights) -> Value:
    rows = b.cast(rows, dtype := computation_dtype(rows.dtype))
    if not _pays(weights.array):
        return b.matmul(rows, b.cast(weights.place(weights.array, weights.name), dtype))
    matrix, scales = quantize_columns(weights.array)
    right, column_scales = (
        weights.place(matrix, weights.name),
        weights.place(scales.astype(dtype), f"{weights.name}_scale"),
    )
    return scaled_product(b, rows, Bytes(right), b.squeeze(column_scales, 0) if right.rank == 2 else column_scales)


def _pays(weights: Array) -> bool:
    """Weights that are not finite have no scale, and stay as they are."""
    *_, depth, columns = weights.shape
    is_large = depth >= _FEWEST_ROWS and columns >= _FEWEST_COLUMNS and depth * columns >= _FEWEST_WEIGHTS
    return is_large and weights.size > 0 and bool(np.isfinite(weights).all())


def _parts(rows: Value) -> tuple[Value, ...]:
    join = rows.producer
    if join and join.op is ops.CONCAT and join.attrs["axis"] == rows.rank - 1 and len(join.operands) <= _MOST_PARTS:
        return join.operands if all(isinstance(part.shape[-1], int) for part in join.operands) else (rows,)
    return (rows,)
