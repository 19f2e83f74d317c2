"""Winograd's F(4, 3) along the rows of a convolution: four neighbouring results from six products, not twelve."""

from __future__ import annotations

import numpy as np

from lstmc.ir import Builder, Module, Node, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import splice
from lstmc.ir.types import FLOAT32
from lstmc.passes.precision.weights import Weights, rewrite_products
from lstmc.passes.registry import register

# The kernel's polynomial at 0, 1, -1, 2, -2 and infinity, each scaled as interpolation needs (Lavin and Gray, 2015).
_OF_WEIGHTS = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24

# With fewer, the sums around the products cost more than is saved, or the doubled weights are read for too few rows.
_FEWEST_CHANNELS, _FEWEST_OUTPUTS, _FEWEST_TILES, _SHORTEST_ROW = 16, 32, 24, 7


@register("winograd")
def winograd(module: Module) -> Module:
    """Halve the multiplications of wide 2-D convolutions with constant float32 weights, three to a row.

    It needs `fold` and `simplify` first. It changes rounding by a few units, and a NaN or an infinity reaches all
    four results of its tile.
    """
    return rewrite_products(module, _tiled) if any(node.op is ops.WINDOW for node in module.walk()) else module


def _tiled(b: Builder, product: Node, rows: Value, weights: Weights) -> Value | None:
    if not (windows := _windows(rows)) or not _pays(rows, windows[0].operands[0], weights):
        return None
    down, across = windows
    x, count = down.operands[0], across.attrs["count"]
    tiles = -(-count // 4)
    x = b.pad(b.slice(x, 2, 0, count + 2), 2, 0, 4 * tiles - count)
    kernel = weights.array.reshape(down.attrs["size"], 3, -1, weights.array.shape[1])
    products = []
    for part, factors in zip(_of_inputs(b, [b.slice(x, 2, n, tiles, 4) for n in range(6)]), _OF_WEIGHTS, strict=True):
        patches = b.swap_axes(b.copy(down, [part])[0], 2, 3)
        matrix = np.einsum("t,htco->hco", factors, kernel).reshape(-1, kernel.shape[-1]).astype(FLOAT32)
        products.append(
            b.matmul(b.reshape(patches, (*patches.shape[:3], len(matrix))), weights.place(matrix, weights.name))
        )
    y = b.reshape(b.stack(_of_products(b, products), 3), splice(products[0].shape, 2, 4 * tiles))
    return b.reshape(b.slice(y, 2, 0, count), product.result.shape)


def _windows(rows: Value) -> tuple[Node, Node] | None:
    """Those down and across an image of [batch, height, width, channels], if `rows` holds its patches."""
    chain, value = [], rows
    for op in (ops.RESHAPE, ops.TRANSPOSE, ops.WINDOW, ops.WINDOW):
        if not (node := value.producer) or node.op is not op:
            return None
        chain.append(node)
        value = node.operands[0]
    _, turn, across, down = chain
    is_image = turn.attrs["perm"] == (0, 1, 3, 2, 4, 5) and (down.attrs["axis"], across.attrs["axis"]) == (1, 3)
    is_whole_patch = rows.shape[-1] == dims.product(turn.result.shape[3:])
    is_three_wide = [across.attrs[name] for name in ("size", "stride", "dilation")] == [3, 1, 1]
    count = across.attrs["count"]
    is_long = isinstance(count, int) and count >= _SHORTEST_ROW
    return (down, across) if is_image and is_whole_patch and is_three_wide and is_long else None


def _pays(rows: Value, image: Value, weights: Weights) -> bool:
    """Pruned weights stay as they are, since the transform would fill their zeros."""
    array, positions = weights.array, dims.product(rows.shape[:-1])
    if array.ndim != 2 or not rows.dtype == array.dtype == FLOAT32 or not isinstance(channels := image.shape[-1], int):
        return False
    is_large = channels >= _FEWEST_CHANNELS and array.shape[1] >= _FEWEST_OUTPUTS
    has_many_rows = not isinstance(positions, int) or positions >= 4 * _FEWEST_TILES
    return (
        is_large and has_many_rows and bool(np.isfinite(array).all()) and 2 * int(np.count_nonzero(array)) > array.size
    )


def _of_inputs(b: Builder, d: list[Value]) -> list[Value]:
    def edge(first: Value, second: Value, third: Value) -> Value:
        return b.add(b.sub(b.mul(first, 4), b.mul(second, 5)), third)

    near = b.sub(d[4], b.mul(d[2], 4)), b.sub(d[3], b.mul(d[1], 4))
    far = b.sub(d[4], d[2]), b.mul(b.sub(d[3], d[1]), 2)
    return [edge(*d[::2]), b.add(*near), b.sub(*near), b.add(*far), b.sub(*far), edge(*d[1::2])]


def _of_products(b: Builder, m: list[Value]) -> list[Value]:
    (even, odd), (far_even, far_odd) = ((b.add(*pair), b.sub(*pair)) for pair in (m[1:3], m[3:5]))
    return [
        b.add(b.add(m[0], even), far_even),
        b.add(odd, b.mul(far_odd, 2)),
        b.add(even, b.mul(far_even, 4)),
        b.add(b.add(odd, b.mul(far_odd, 8)), m[5]),
    ]
