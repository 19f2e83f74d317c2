"""Matrix products in int8 or int16.

x @ W   becomes   (round(x / s) @ round(W / t)) * t * s,   with s for each row of x and t for each column of W
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from lstmc.errors import Error
from lstmc.ir import Builder, Module, Node, Value, ops
from lstmc.ir.shapes.dims import Dim, Shape, splice
from lstmc.ir.types import computation_dtype
from lstmc.passes.loops.fission import fission
from lstmc.passes.loops.hoist import hoist
from lstmc.passes.loops.merge_products import merge_products
from lstmc.passes.loops.ragged import compact_products, mask_products
from lstmc.passes.precision.integers import QuantisedOperand, integer_product
from lstmc.passes.precision.scaling import FORMATS, IntegerFormat, quantize_along, quantize_columns, quantize_rows
from lstmc.passes.products.weights import WeightMatrix, rewrite_products, with_plain_weights
from lstmc.passes.products.winograd import winograd
from lstmc.passes.registry import register
from lstmc.passes.remarks import remark

# Quantising a row takes several passes over it, which a smaller matrix does not win back.
_FEWEST_ROWS, _FEWEST_COLUMNS, _FEWEST_WEIGHTS = 32, 64, 4096

# Likewise, a matrix that is quantised at run time must meet this many rows.
_FEWEST_USES = 64

# More parts or slabs than these are not written out.
_MOST_PARTS = 8


@register("quantize")
def quantize(module: Module, dtype: str = "int8") -> Module:
    """Compute in `dtype`, int8 or int16, each product that is large enough to gain.

    Both operands are scaled symmetrically: the right one by column, and the left one by row, at run time. So it
    needs no calibration, and no row depends on another. Everything else keeps its type. It inlines, folds and
    simplifies first, to find the weights. int8 takes only constant weights, and changes each product by about 1% of
    the size of its results. int16 takes any, and changes it by about 0.02%.
    """
    if dtype not in FORMATS:
        raise Error(f"products can be quantised to {' or '.join(FORMATS)}, not to {dtype!r}")
    format, module = FORMATS[dtype], with_plain_weights(module)
    if not format.slab:
        return rewrite_products(module, functools.partial(quantized, format=format))
    # A weight's gradient becomes one long product only while it is in floats.
    module = compact_products(with_plain_weights(fission(mask_products(merge_products(hoist(winograd(module)))))))
    rule, at_run_time = (functools.partial(rule, format=format) for rule in (quantized, _quantized_at_run_time))
    return rewrite_products(module, rule, at_run_time=at_run_time)


def quantized(
    b: Builder, product: Node, rows: Value, weights: WeightMatrix, format: IntegerFormat = FORMATS["int8"]
) -> Value | None:
    """Rows that were joined, as `concat(x, h)`, get a scale for each part, and the parts can leave a loop apart."""
    if not np.isfinite(weights.array).all():
        remark(product, "left alone: a weight is not finite")
        return None
    if not weights.array.size or not _pays(b, product, weights.array.shape, format):
        return None
    remark(product, f"quantised to {format.dtype}: its weights are constant, and large enough to gain")
    parts, columns = _parts(rows), weights.array.shape[-1]
    if not any(_is_large(b, part.shape[-1], columns) for part in parts):
        parts = (rows,)
    arrays = np.split(weights.array, np.array([part.shape[-1] for part in parts[:-1]], int).cumsum(), -2)
    terms = (_product(b, x, replace(weights, array=array), format) for x, array in zip(parts, arrays, strict=True))
    return b.cast(functools.reduce(b.add, terms), product.result.dtype)


def scaled_product(
    b: Builder, rows: Value, right: QuantisedOperand, column_scales: Value, format: IntegerFormat = FORMATS["int8"]
) -> Value:
    """`rows @ (right * column_scales)`, with the rows quantised. They are padded with zeros to the depth of `right`."""
    left, row_scales = quantize_rows(b, rows, format)
    left = b.pad(left, -1, 0, right.steps.shape[-2] - left.shape[-1])
    # The columns' scales come first, so that nothing overflows unless the result does.
    return b.mul(b.mul(integer_product(b, QuantisedOperand(left), right, rows.dtype), column_scales), row_scales)


def _product(b: Builder, rows: Value, weights: WeightMatrix, format: IntegerFormat) -> Value:
    rows = b.cast(rows, dtype := computation_dtype(rows.dtype))
    array, name = weights.array, weights.name
    if not _is_large(b, *array.shape[-2:]):
        return b.matmul(rows, b.cast(weights.place(array, name), dtype))

    def slabs(start: Dim, count: Dim | None, depth: Dim) -> list[Value]:
        assert isinstance(start, int) and isinstance(count, int | None) and isinstance(depth, int)
        part = array[..., start : start + (count or 1) * depth, :]
        steps, scales = quantize_columns(part.reshape(*part.shape[:-2], count, depth, -1) if count else part, format)
        return [weights.place(steps, name), weights.place(scales.astype(dtype), f"{name}_scale")]

    return _sum_over_slabs(b, rows, array.shape[-1], slabs, lambda _, *quantised: quantised, format)


def _quantized_at_run_time(
    b: Builder, product: Node, left: Value, right: Value, repeats: Dim, format: IntegerFormat
) -> Value | None:
    """`repeats` counts the steps of the loops that leave `right` as it is, and from which its scaling is hoisted."""
    if not _pays(b, product, right.shape, format):
        return None
    rows = math.prod(left.shape[right.rank - 2 : -1], start=repeats)
    if b.sizes.at_least(_FEWEST_USES - 1, rows):
        remark(product, f"left alone: a matrix that is not constant gains only if it meets {_FEWEST_USES} rows")
        return None
    remark(product, f"quantised to {format.dtype}, both operands at run time: it has rows enough to gain")
    left, right = (b.cast(x, computation_dtype(x.dtype)) for x in (left, right))

    def columns(b: Builder, matrix: Value) -> Sequence[Value]:
        steps, scales = quantize_along(b, matrix, -2, format, format.column_length)
        return b.pad(steps, -2, 0, matrix.shape[-2] % 2), scales  # the CPU multiplies pairs

    def slabs(start: Dim, count: Dim | None, depth: Dim) -> list[Value]:
        return [_slabs(b, right, right.rank - 2, start, count, depth)]

    return b.cast(_sum_over_slabs(b, left, right.shape[-1], slabs, columns, format), product.result.dtype)


def _sum_over_slabs(
    b: Builder,
    rows: Value,
    columns: Dim,
    slabs: Callable[[Dim, Dim | None, Dim], list[Value]],
    quantised: Callable[..., Sequence[Value]],
    format: IntegerFormat,
) -> Value:
    """The product of `rows` and a matrix, with scales of their own for each slab of K.

    `slabs(start, count, depth)` gives the matrix's parts as `_slabs` cuts them, in any form, and `quantised` turns
    one slab of that form into its steps and scales.
    """
    depth, last, slab = rows.shape[-1], rows.rank - 1, format.slab

    def term(b: Builder, left: Value, *right: Value) -> Value:
        steps, scales = quantised(b, *right)
        return scaled_product(
            b, left, QuantisedOperand(steps), b.squeeze(scales, 0) if steps.rank == 2 else scales, format
        )

    def one(start: Dim, size: Dim) -> Value:
        return term(b, _slabs(b, rows, last, start, None, size), *slabs(start, None, size))

    if not slab or b.sizes.at_least(slab, depth):
        return one(0, depth)
    if isinstance(depth, int) and (parts := -(-depth // slab)) <= _MOST_PARTS:
        edges = [*range(0, depth, 2 * -(-depth // (2 * parts))), depth]
        return functools.reduce(b.add, (one(start, stop - start) for start, stop in itertools.pairwise(edges)))
    count, rest = depth // slab, depth % slab
    first = one(0, rest) if rest != 0 else b.full((*rows.shape[:-1], columns), 0, rows.dtype)
    stacks = [b.move_axis(x, -3, 0) for x in slabs(rest, count, slab)]
    stacks.insert(0, b.move_axis(_slabs(b, rows, last, rest, count, slab), -2, 0))
    (total,), _ = b.scan(lambda b, total, xs: ([b.add(term(b, *xs), total[0])], []), [first], stacks)
    return total


def _slabs(b: Builder, x: Value, axis: int, start: Dim, count: Dim | None, depth: Dim) -> Value:
    """From `start` on, one slab along `axis`, or `count` of them along a new axis before it."""
    if count is None:
        return b.slice(x, axis, start, depth)
    return b.reshape(b.slice(x, axis, start, count * depth), splice(x.shape, axis, count, depth))


def _pays(b: Builder, product: Node, matrix: Shape, format: IntegerFormat) -> bool:
    if not (is_large := _is_large(b, *matrix[-2:])):
        least = f"{_FEWEST_ROWS} rows, {_FEWEST_COLUMNS} columns and {_FEWEST_WEIGHTS:,} weights"
        remark(product, f"left alone: {format.dtype} gains only from {least}")
    return is_large


def _is_large(b: Builder, depth: Dim, columns: Dim) -> bool:
    sizes = {_FEWEST_ROWS: depth, _FEWEST_COLUMNS: columns, _FEWEST_WEIGHTS: depth * columns}
    return not any(b.sizes.at_least(least - 1, size) for least, size in sizes.items())


def _parts(rows: Value) -> tuple[Value, ...]:
    join = rows.made_by(ops.CONCAT)
    if join and join.attrs["axis"] == rows.rank - 1 and len(join.operands) <= _MOST_PARTS // 2:
        return join.operands if all(isinstance(part.shape[-1], int) for part in join.operands) else (rows,)
    return (rows,)
