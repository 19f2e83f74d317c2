"""Winograd's F(2, 3): two neighbouring results from four products, not six. On both axes, four from 16, not 36.

Larger tiles save more, but make each result from inputs outside its own window, which then cancel only as far as
rounding allows. Here the first result reads the tile's first three inputs, and the second its last three.
"""

from __future__ import annotations

import math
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

# An input is rounded at the scale of its filter's largest tap, so one that meets only a fainter tap loses precision.
_FAINTEST_TAP = 2.0**-10


@register("winograd")
def winograd(module: Module) -> Module:
    """Save up to five ninths of the multiplications of wide convolutions with constant float32 weights.

    It takes kernels that are three wide, and needs `fold` and `simplify` first. It changes rounding by a few units.
    Results that are huge or not finite come from the direct form, which runs only if the input could give any.
    """
    return rewrite_products(module, _rewritten) if any(node.op is ops.WINDOW for node in module.walk()) else module


def _rewritten(b: Builder, product: Node, rows: Value, weights: WeightMatrix) -> Value | None:
    if not (windows := _windows(rows)) or not _pays(rows, windows, weights) or _is_masked(windows, weights):
        return None
    quick, direct = _tiled(b, windows, weights), _direct_if_needed(b, windows, weights)
    return b.reshape(b.select(b.lt(b.abs(quick), _LARGEST), quick, direct), product.result.shape)


def _tiled(b: Builder, windows: Sequence[Node], weights: WeightMatrix) -> Value:
    """The convolution as [batch, positions..., outputs], by tiles along each axis that allows them.

    With a dilation of d, every d-th position is a convolution of its own, so an axis of d follows each tiled one.
    """
    (image,), outputs = windows[0].operands, weights.array.shape[1]
    tiled = {axis: window.attrs for axis, window in enumerate(windows, 1) if _can_tile(window)}
    lengths = [window.attrs["count"] for window in windows]
    for axis, attrs in reversed(tiled.items()):
        count, dilation = attrs["count"], attrs["dilation"]
        lengths[axis - 1] += (excess := -count % (2 * dilation))
        image = b.pad(b.slice(image, axis, 0, count + 2 * dilation), axis, 0, excess)
        image = b.reshape(image, splice(image.shape, axis, image.shape[axis] // dilation, dilation))

    def multiplied(part: Value, kernel: Array) -> Value:
        matrix, places = kernel.reshape(-1, outputs).astype(FLOAT32), part.shape[:-1]
        if 1 not in tiled:
            part = b.move_axis(b.copy(windows[0], [part])[0], 2, -2)
            places = part.shape[:-2]
        return b.matmul(b.reshape(part, (*places, len(matrix))), weights.place(matrix, weights.name))

    axes = [axis + earlier for earlier, axis in enumerate(tiled)]
    kernel = weights.array.reshape(*(window.attrs["size"] for window in windows), -1, outputs)
    phases = _phases(b, image, kernel, axes, multiplied)
    for axis in reversed(axes):
        phases = [b.stack(pair, axis + 1) for pair in zip(phases[::2], phases[1::2], strict=True)]
    result = b.reshape(phases[0], (image.shape[0], *lengths, outputs))
    for axis, attrs in tiled.items():
        result = b.slice(result, axis, 0, attrs["count"])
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


def _direct_if_needed(b: Builder, windows: Sequence[Node], weights: WeightMatrix) -> Value:
    """The plain convolution if the tiles' results may reach `_LARGEST`, and otherwise zeros.

    Tiles add an input to some products and subtract it from others, which makes NaN of an infinity. This loop takes
    one line of an image at a time, so that it needs little memory.
    """
    gain = _GROWTH * max(1.0, np.abs(weights.array).sum(0, FLOAT64).max())
    is_safe = b.lt(b.reduce_max(b.abs(windows[0].operands[0])), _LARGEST / gain)
    matrix, across = weights.place(weights.array, weights.name), windows[-1]
    (x,) = across.operands
    lines = b.swap_axes(x, 0, 1) if len(windows) == 2 else b.expand_dims(x, 0, 2)

    def step(b: Builder, carries: list[Value], line: list[Value]) -> tuple[list[Value], list[Value]]:
        patches = b.swap_axes(b.copy(across, line, axis=2)[0], 1, 2)
        return carries, [b.matmul(b.reshape(patches, (*patches.shape[:2], matrix.shape[0])), matrix)]

    _, (results,) = b.scan(step, [b.not_(is_safe)], [lines], stops=True)
    return b.swap_axes(results, 0, 1) if len(windows) == 2 else b.squeeze(results, 0)


def _windows(rows: Value) -> list[Node]:
    """Those along the one or two middle axes of a [batch, ..., channels], if `rows` holds its patches."""
    chain, value = list[Node](), rows
    while (node := value.producer) and node.op in (ops.RESHAPE, ops.TRANSPOSE, ops.WINDOW) and len(chain) < 4:
        chain.append(node)
        value = node.operands[0]
    forms = [(node.op, node.attrs.get("perm", node.attrs.get("axis"))) for node in chain]
    if forms == [(ops.RESHAPE, None), (ops.TRANSPOSE, (0, 1, 3, 2, 4, 5)), (ops.WINDOW, 3), (ops.WINDOW, 1)]:
        windows = [chain[3], chain[2]]
    elif forms[:2] == [(ops.RESHAPE, None), (ops.WINDOW, 1)] and chain[1].result.rank == 4:
        windows = [chain[1]]
    else:
        return []
    is_whole_patch = rows.shape[-1] == dims.product(chain[1].result.shape[1 + len(windows) :])
    return windows if is_whole_patch and _can_tile(windows[-1]) else []


def _can_tile(window: Node) -> bool:
    count, size, stride, dilation = (window.attrs[name] for name in ("count", "size", "stride", "dilation"))
    return (size, stride) == (3, 1) and isinstance(count, int) and count >= _SHORTEST_AXIS * dilation


def _is_masked(windows: Sequence[Node], weights: WeightMatrix) -> bool:
    """Whether a filter all but ignores a tap, as a causal one does. An outlier there would not quite cancel."""
    taps = math.prod(window.attrs["size"] for window in windows)
    largest = np.abs(weights.array).reshape(taps, -1, weights.array.shape[1]).max(1)
    return bool((largest < _FAINTEST_TAP * largest.max(0)).any())


def _pays(rows: Value, windows: Sequence[Node], weights: WeightMatrix) -> bool:
    """Pruned weights stay as they are, since the transform would fill their zeros."""
    array, positions, channels = weights.array, dims.product(rows.shape[:-1]), windows[0].result.shape[-1]
    if array.ndim != 2 or not rows.dtype == array.dtype == FLOAT32 or not isinstance(channels, int):
        return False
    # Along one axis alone it saves only a third.
    is_large = channels * len(windows) >= 2 * _FEWEST_CHANNELS and array.shape[1] >= _FEWEST_OUTPUTS
    has_many_rows = not isinstance(positions, int) or positions >= _FEWEST_POSITIONS
    is_bounded = is_large and np.abs(array).max() < _LARGEST
    return bool(is_bounded and has_many_rows and 2 * np.count_nonzero(array) > array.size)
