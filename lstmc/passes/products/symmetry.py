"""Halves a product whose columns of weights read the same, or the same but for their sign, from either end.

x @ W   becomes   concat((x + reversed x) @ even columns, (x - reversed x) @ odd columns),   over half of K

Linear-phase filters have such weights. So has a windowed Fourier basis, by which many audio models compute their STFT.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lstmc.ir import Builder, Module, Node, Value
from lstmc.ir.types import FLOAT32, Array
from lstmc.passes.products.weights import WeightMatrix, rewrite_products
from lstmc.passes.registry import register
from lstmc.passes.remarks import remark

# With fewer, the pass over the rows costs more than is saved.
_FEWEST_ROWS, _FEWEST_COLUMNS = 64, 64

# A basis is as a rule computed in float64, so it has noise where it should be zero, and its halves may round apart.
_RELATIVE_SLACK, _NOISE = 2.0**-23, 2.0**-36


class _Symmetry(NamedTuple):
    """Row `k` after the first `unpaired` mirrors row `k` from the end. Each run of columns has a sign of its own."""

    unpaired: int
    runs: list[tuple[slice, int]]


@register("halve-symmetric")
def halve_symmetric(module: Module) -> Module:
    """Save half the multiplications and weights of each float32 product whose constant columns are even or odd.

    It needs `fold` and `simplify` first. It changes rounding.
    """
    matrices = (result.constant for node in module.walk() for result in node.results if result.constant is not None)
    return rewrite_products(module, _halved) if any(_symmetry(x) or _symmetry(x.T) for x in matrices) else module


def _halved(b: Builder, product: Node, rows: Value, weights: WeightMatrix) -> Value | None:
    if rows.dtype != FLOAT32 or product.result.dtype != FLOAT32 or not (symmetry := _symmetry(weights.array)):
        return None
    remark(product, "halved: its weights are symmetric")
    depth, unpaired, last = len(weights.array), symmetry.unpaired, rows.rank - 1
    pairs = (depth - unpaired + 1) // 2
    # The inputs are halved, so that no two overflow together. A middle row is paired with itself, which undoes that.
    half = weights.array[: unpaired + pairs].copy()
    half[unpaired : unpaired + (depth - unpaired) // 2] *= 2
    ahead, behind = (b.mul(b.slice(rows, last, *span), 0.5) for span in ((unpaired, pairs), (depth - 1, pairs, -1)))
    parts = []
    for columns, sign in symmetry.runs:
        paired = b.add(ahead, behind) if sign > 0 else b.sub(ahead, behind)
        left = b.concat([b.slice(rows, last, 0, unpaired), paired], last) if unpaired else paired
        parts.append(b.matmul(left, weights.place(half[:, columns], weights.name)))
    return b.concat(parts, last)


def _symmetry(matrix: Array) -> _Symmetry | None:
    """Filters mirror all their taps. A Fourier basis under a periodic window mirrors all but the first."""
    if matrix.ndim != 2 or matrix.dtype != FLOAT32 or len(matrix) < _FEWEST_ROWS or matrix.shape[1] < _FEWEST_COLUMNS:
        return None
    for unpaired in (0, 1):
        # A few columns rule out nearly every matrix, and quickly.
        if not np.logical_or(*_parities(matrix[unpaired:, :4])).all():
            continue
        is_like = dict(zip((1, -1), _parities(matrix[unpaired:]), strict=True))
        for sign in (1, -1):
            if is_like[sign].all():
                return _Symmetry(unpaired, [(slice(None), sign)])
            if is_like[-sign][(split := int(is_like[sign].argmin())) :].all() and split:
                return _Symmetry(unpaired, [(slice(split), sign), (slice(split, None), -sign)])
    return None


def _parities(matrix: Array) -> tuple[Array, Array]:
    """Which columns are even, and which are odd. One that is not finite when doubled is neither."""
    with np.errstate(all="ignore"):
        slack = _RELATIVE_SLACK * abs(matrix) + _NOISE * np.minimum(abs(matrix).max(), 1)
        even, odd = ((abs(matrix - sign * matrix[::-1]) <= slack) & np.isfinite(2 * matrix) for sign in (1, -1))
    return even.all(0), odd.all(0)
