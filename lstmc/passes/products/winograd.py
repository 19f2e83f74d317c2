"""Winograd's F(2, 3) along the rows of a convolution: two neighbouring results from four products, not six.

Larger tiles save more, but make each result from inputs outside its own window, which then cancel only as far as
rounding allows. Here the first result reads the tile's first three inputs, and the second its last three.
"""

from __future__ import annotations

import numpy as np

from lstmc.ir import Builder, Module, Node, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import splice
from lstmc.ir.types import FLOAT32
from lstmc.passes.products.weights import WeightMatrix, rewrite_products
from lstmc.passes.registry import register

# The kernel's polynomial at 0, 1, -1 and infinity, each scaled as interpolation needs (Lavin and Gray, 2015).
_OF_WEIGHTS = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2

# With fewer, the sums around the products cost more than is saved, or the larger weights are read for too few rows.
_FEWEST_CHANNELS, _FEWEST_OUTPUTS, _FEWEST_TILES, _SHORTEST_ROW = 16, 32, 48, 7


@register("winograd")
def winograd(module: Module) -> Module:
    """Save a third of the multiplications of wide 2-D convolutions with constant float32 weights, three to a row.

    It needs `fold` and `simplify` first. It changes rounding by a few units.
    """
    return rewrite_products(module, _tiled) if any(node.op is ops.WINDOW for node in module.walk()) else module


def _tiled(b: Builder, product: Node, rows: Value, weights: WeightMatrix) -> Value | None:
    if not (windows := _windows(rows)) or not _pays(rows, windows[0].operands[0], weights):
        return None
    down, across = windows
    x, count = down.operands[0], across.attrs["count"]
    tiles = -(-count // 2)
    x = b.pad(b.slice(x, 2, 0, count + 2), 2, 0, 2 * tiles - count)
    kernel = weights.array.reshape(down.attrs["size"], 3, -1, weights.array.shape[1])
    d, m = [b.slice(x, 2, n, tiles, 2) for n in range(4)], []
    parts = b.sub(d[0], d[2]), b.add(d[1], d[2]), b.sub(d[2], d[1]), b.sub(d[1], d[3])
    for part, factors in zip(parts, _OF_WEIGHTS, strict=True):
        patches = b.swap_axes(b.copy(down, [part])[0], 2, 3)
        matrix = np.einsum("t,htco->hco", factors, kernel).reshape(-1, kernel.shape[-1]).astype(FLOAT32)
        m.append(b.matmul(b.reshape(patches, (*patches.shape[:3], len(matrix))), weights.place(matrix, weights.name)))
    pair = [b.add(b.add(m[0], m[1]), m[2]), b.sub(b.sub(m[1], m[2]), m[3])]
    y = b.reshape(b.stack(pair, 3), splice(m[0].shape, 2, 2 * tiles))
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


def _pays(rows: Value, image: Value, weights: WeightMatrix) -> bool:
    """Pruned weights stay as they are, since the transform would fill their zeros."""
    array, positions = weights.array, dims.product(rows.shape[:-1])
    if array.ndim != 2 or not rows.dtype == array.dtype == FLOAT32 or not isinstance(channels := image.shape[-1], int):
        return False
    is_large = channels >= _FEWEST_CHANNELS and array.shape[1] >= _FEWEST_OUTPUTS
    has_many_rows = not isinstance(positions, int) or positions >= 2 * _FEWEST_TILES
    return (
        is_large and has_many_rows and bool(np.isfinite(array).all()) and 2 * int(np.count_nonzero(array)) > array.size
    )
