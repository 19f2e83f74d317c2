"""Lays out a constant right operand in the order in which a product reads it.

A panel holds some columns. Each of its rows is one step of the `Dot`: for every column, that many values of k.

Pruned weights keep only their blocks that are not all zero. A panel is then several blocks wide, so that one row
of the left operand has sums enough in flight. Each column of blocks lists its own values of k, in order, and those
with fewer than their panel's fullest make up the number with blocks of zeros. The buffer holds, in this order:

    for each panel, three int32: its first row, its number of steps, and the first of its positions
    for each panel, each step and each column of blocks, a uint16 position: the block's first k
    the rows of each panel
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmc.backend.plan.dots import Dot
from lstmc.backend.plan.kernels import Blocks
from lstmc.backend.target import ALIGNMENT
from lstmc.ir.types import INT32, Array, is_float

PRUNED_PANEL_VECTORS = 8
POSITION = np.dtype("uint16")

# Narrower blocks would waste more of each instruction than skipping them saves.
_FEWEST_LANES = 8
_BLOCK_DEPTHS = (1, 2, 4, 8)
_FEWEST_WEIGHTS = 4096
_MOST_KEPT = 0.6

# The time of a block's step beyond that of its vectors, and of reading its position, in vectors of a dense product.
# On Zen 3 they foretell the time of 1 and of 24 rows to within a fifth, and err toward staying dense.
_BROADCAST_COST, _POSITION_COST = 0.4, 0.3
_MOST_COST = 0.85


@dataclass(frozen=True)
class Pruning:
    """The blocks of a sparse matrix that are stored.

    `counts` gives the steps of each panel, and `occupied`, which is [block rows, block columns], what to keep.
    """

    blocks: Blocks
    lanes: int
    occupied: Array
    counts: Array


def in_panels(stack: Array, width: int, dot: Dot) -> Array:
    """`[..., K, N]` as `[..., panels, rows, width * dot.depth]`."""
    stack = _in_whole_steps(stack, dot.depth)
    *leading, depth, columns = stack.shape
    steps = stack.reshape(*leading, depth // dot.depth, dot.depth, columns).swapaxes(-1, -2)
    packed = np.zeros((*leading, -(-columns // width), depth // dot.depth, width, dot.depth), stack.dtype)
    for panel, first in enumerate(range(0, columns, width)):
        packed[..., panel, :, : columns - first, :] = steps[..., first : first + width, :]
    if dot.is_raised:
        totals = (-128 * packed.sum((-3, -1), INT32)).view(stack.dtype)
        packed = np.concatenate([totals.reshape(*packed.shape[:-3], 1, width, dot.depth), packed], -3)
    return packed.reshape(*packed.shape[:-2], width * dot.depth)


def find_pruning(matrix: Array, dot: Dot, vector_lanes: int) -> Pruning | None:
    """The shape of block by which skipping zeros gains most, if any gains."""
    if matrix.size < _FEWEST_WEIGHTS or len(matrix) > np.iinfo(POSITION).max:
        return None
    is_used = matrix != 0
    if np.count_nonzero(is_used) > _MOST_KEPT * matrix.size:
        return None
    best, least = None, _MOST_COST
    dense_vectors = len(matrix) / dot.depth * -(-matrix.shape[1] // vector_lanes)
    for depth in (depth for depth in _BLOCK_DEPTHS if dot.depth <= depth <= len(matrix)):
        if is_float(matrix.dtype) and len(matrix) % depth:
            continue  # the last block would multiply some inputs again, by zero, and so make NaN of an infinity
        rows: Any = _in_whole_steps(is_used, depth).reshape(-1, depth, matrix.shape[1]).any(1)
        for width in (min(_FEWEST_LANES, vector_lanes) << power for power in range(3)):
            lanes = min(width, vector_lanes)
            panel = PRUNED_PANEL_VECTORS * lanes
            occupied: Any = np.pad(rows, ((0, 0), (0, -rows.shape[1] % panel))).reshape(len(rows), -1, width).any(2)
            counts = occupied.sum(0).reshape(-1, panel // width).max(1)
            stored = int(counts.sum()) * (panel // width)
            each = depth / dot.depth * (width / lanes + _BROADCAST_COST) + _POSITION_COST
            each *= (1 + lanes / vector_lanes) / 2  # half a vector is a whole instruction, but half the bytes
            if (cost := stored * each / dense_vectors) < least:
                blocks = Blocks(width, depth, stored * width * depth / matrix.size)
                best, least = Pruning(blocks, lanes, occupied, counts), cost
    return best


def in_pruned_panels(matrix: Array, pruning: Pruning, dot: Dot) -> Array:
    """`[K, N]` as `[1, rows, panel width * dot.depth]`. The tables fill the first rows."""
    depth, width, occupied = pruning.blocks.depth, pruning.blocks.width, pruning.occupied
    panel = PRUNED_PANEL_VECTORS * pruning.lanes
    padded = np.pad(_in_whole_steps(matrix, depth), ((0, 0), (0, -matrix.shape[1] % panel)))
    blocks = padded.reshape(len(occupied), depth, -1, width)
    preference = np.argsort(~occupied, axis=0, kind="stable")
    positions, panels = [], []
    for columns, count in zip(np.arange(occupied.shape[1]).reshape(-1, panel // width), pruning.counts, strict=True):
        chosen = np.sort(preference[:count, columns], axis=0)
        positions.append(np.minimum(chosen * depth, len(matrix) - depth).astype(POSITION).reshape(-1))
        panels.append(in_panels(blocks[chosen, :, columns].swapaxes(1, 2).reshape(-1, panel), panel, dot)[0])

    def starts(parts: list[Array], first: int) -> Array:
        return np.cumsum([first, *map(len, parts[:-1])])

    row_bytes, directory_bytes = panel * dot.depth * matrix.itemsize, 3 * len(panels) * INT32.itemsize
    table_bytes = directory_bytes + sum(part.nbytes for part in positions)
    table_bytes += -table_bytes % max(row_bytes, ALIGNMENT)
    first_positions = starts(positions, directory_bytes // POSITION.itemsize)
    directory = np.stack([starts(panels, table_bytes // row_bytes), pruning.counts, first_positions], 1).astype(INT32)
    tables = b"".join(part.tobytes() for part in (directory, *positions)).ljust(table_bytes, b"\0")
    return np.concatenate([np.frombuffer(tables, matrix.dtype).reshape(-1, panel * dot.depth), *panels])[None]


def _in_whole_steps(stack: Array, depth: int) -> Array:
    """A last step that is not full moves back to end at K, with zeros for the rows that it takes again.

    So no step reads beyond a row of the left operand.
    """
    rest = stack.shape[-2] % depth
    return np.insert(stack, [stack.shape[-2] - rest] * (depth - rest), 0, -2) if rest else stack
