"""Winograd's F(2, 3): two neighbouring results from four products, not six. On both axes, four from 16, not 36.

Larger tiles save more, but make each result from inputs outside its own window, which then cancel only as far as
rounding allows. Here the first result reads the tile's first three inputs, and the second its last three.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lstmc.ir import Builder, Module, Node, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import splice
from lstmc.ir.types import FLOAT32, FLOAT64, Array
from lstmc.passes.products.weights import WeightMatrix, rewrite_products
from lstmc.passes.registry import register

# The kernel's polynomial at 0, 1, -1 and infinity, each scaled as interpolation needs (Lavin and Gray, 2015).
_OF_WEIGHTS = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2

# With fewer, the sums around the products cost more than is saved, or the larger weights are read for too few rows.
_FEWEST_CHANNELS, _FEWEST_OUTPUTS, _FEWEST_POSITIONS, _SHORTEST_AXIS = 16, 32, 48, 4

# On each of two axes, two inputs are added, and then three products. So no sum exceeds this many of a direct form's.
_GROWTH = (2 * 3) ** 2

# A larger result may come of a sum that overflowed, or that int16's scaling took for the largest finite number.
_LARGEST = 2.0**80


@register("winograd")
def winograd(module: Module) -> Module:
    """Save up to five ninths of the multiplications of wide 2-D convolutions with constant float32 weights.

    It takes kernels that are three wide, and needs `fold` and `simplify` first. It changes rounding by a few units.
    Results that are huge or not finite come from the direct form, which runs only if the input could give any.
    """
    return rewrite_products(module, _rewritten) if any(node.op is ops.WINDOW for node in module.walk()) else module


def _rewritten(b: Builder, product: Node, rows: Value, weights: WeightMatrix) -> Value | None:
    if not (windows := _windows(rows)) or not _pays(rows, windows[0].operands[0], weights):
        return None
    quick, direct = _tiled(b, *windows, weights), _direct_if_needed(b, *windows, weights)
    return b.reshape(b.select(b.lt(b.abs(quick), _LARGEST), quick, direct), product.result.shape)


def _tiled(b: Builder, down: Node, across: Node, weights: WeightMatrix) -> Value:
    """The convolution as [batch, height, width, outputs], by tiles along each axis that allows them."""
    counts = {axis: window.attrs["count"] for axis, window in enumerate((down, across), 1) if _can_tile(window)}
    (image,) = down.operands
    for axis, count in counts.items():
        image = b.pad(b.slice(image, axis, 0, count + 2), axis, 0, count % 2)

    def multiplied(part: Value, kernel: Array) -> Value:
        patches = part if _can_tile(down) else b.swap_axes(b.copy(down, [part])[0], 2, 3)
        matrix = kernel.reshape(-1, kernel.shape[-1]).astype(FLOAT32)
        return b.matmul(b.reshape(patches, (*patches.shape[:3], len(matrix))), weights.place(matrix, weights.name))

    kernel = weights.array.reshape(down.attrs["size"], 3, -1, weights.array.shape[1])
    phases = _phases(b, image, kernel, list(counts), multiplied)
    for axis, count in reversed(counts.items()):
        pairs = (b.stack(pair, axis + 1) for pair in zip(phases[::2], phases[1::2], strict=True))
        phases = [b.reshape(pair, splice(phases[0].shape, axis, count + count % 2)) for pair in pairs]
    (result,) = phases
    for axis, count in counts.items():
        result = b.slice(result, axis, 0, count)
    return result


def _phases(
    b: Builder, image: Value, kernel: Array, axes: Sequence[int], multiplied: Callable[[Value, Array], Value]
) -> list[Value]:
    """The results at the even and at the odd positions along each of `axes`, of which the last varies fastest."""
    if not axes:
        return [multiplied(image, kernel)]
    axis, *others = axes
    d = [b.slice(image, axis, start, image.shape[axis] // 2 - 1, 2) for start in range(4)]
    parts = b.sub(d[0], d[2]), b.add(d[1], d[2]), b.sub(d[2], d[1]), b.sub(d[3], d[1])
    kernels = np.tensordot(_OF_WEIGHTS, kernel, (1, -3 - len(others)))  # its last axes are channels and outputs
    terms = (_phases(b, *pair, others, multiplied) for pair in zip(parts, kernels, strict=True))
    tiles = list(zip(*terms, strict=True))
    return [b.add(m[0], b.add(m[1], m[2])) for m in tiles] + [b.add(m[3], b.sub(m[1], m[2])) for m in tiles]


def _direct_if_needed(b: Builder, down: Node, across: Node, weights: WeightMatrix) -> Value:
    """The plain convolution if the tiles' results may reach `_LARGEST`, and otherwise zeros.

    Tiles add an input to some products and subtract it from others, which makes NaN of an infinity. This loop takes
    one line of the image at a time, so that it needs little memory.
    """
    gain = _GROWTH * max(1.0, np.abs(weights.array).sum(0, FLOAT64).max())
    is_safe = b.lt(b.reduce_max(b.abs(down.operands[0])), _LARGEST / gain)
    matrix = weights.place(weights.array, weights.name)

    def step(b: Builder, carries: list[Value], lines: list[Value]) -> tuple[list[Value], list[Value]]:
        patches = b.swap_axes(b.copy(across, lines, axis=2)[0], 1, 2)
        return carries, [b.matmul(b.reshape(patches, (*patches.shape[:2], matrix.shape[0])), matrix)]

    _, (lines,) = b.scan(step, [b.not_(is_safe)], [b.swap_axes(down.result, 0, 1)], stops=True)
    return b.swap_axes(lines, 0, 1)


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
    return (down, across) if is_image and is_whole_patch and _can_tile(across) else None


def _can_tile(window: Node) -> bool:
    is_long = isinstance(count := window.attrs["count"], int) and count >= _SHORTEST_AXIS
    return is_long and [window.attrs[name] for name in ("size", "stride", "dilation")] == [3, 1, 1]


def _pays(rows: Value, image: Value, weights: WeightMatrix) -> bool:
    """Pruned weights stay as they are, since the transform would fill their zeros."""
    array, positions = weights.array, dims.product(rows.shape[:-1])
    if array.ndim != 2 or not rows.dtype == array.dtype == FLOAT32 or not isinstance(channels := image.shape[-1], int):
        return False
    is_large = channels >= _FEWEST_CHANNELS and array.shape[1] >= _FEWEST_OUTPUTS
    has_many_rows = not isinstance(positions, int) or positions >= _FEWEST_POSITIONS
    is_bounded = is_large and np.abs(array).max() < _LARGEST
    return bool(is_bounded and has_many_rows and 2 * np.count_nonzero(array) > array.size)
