"""A copy that reads along one axis and writes along another, with vectors on both sides."""

from __future__ import annotations

import itertools
from dataclasses import replace

from lstmc.backend.llvm.kernels.frame import Frame
from lstmc.backend.llvm.vector import Vector
from lstmc.backend.plan.kernels import Transpose

# Every target can turn a square with rows this long in its registers, with shuffles that stay within 128 bits.
_LANES = 4


def emit_transpose(f: Frame, kernel: Transpose) -> None:
    run = 1 + kernel.paired
    *outer, across, down = shape = kernel.shape[: -1 if kernel.paired else None]
    cursors, side = [replace(cursor, strides=cursor.strides[: len(shape)]) for cursor in f.cursors], _LANES // run
    with f.nest(cursors, range(len(outer))) as corner:
        for column, width in f.vectors(f.dim(across), kernel.BAND, shared=kernel.shared):
            for row, height in f.vectors(f.dim(down), side):
                for first in range(0, width, side):
                    source, destination = (cursor.along(-2, column + first).along(-1, row) for cursor in corner)
                    count = min(side, width - first)
                    if height == count == side:
                        lines = [f.read(source.along(-1, line).dense, _LANES) for line in range(side)]
                        for line, stored in enumerate(_turned(lines)):
                            f.write(destination.along(-2, line).dense, stored)
                        continue
                    for line, part in itertools.product(range(count), range(run)):
                        stored = f.read(source.along(-2, line).moved(part), height)
                        f.write(destination.along(-2, line).moved(part), stored)


def _turned(rows: list[Vector]) -> list[Vector]:
    """Each row is interleaved with the one half way down: twice for four rows of elements, once for two of pairs."""
    masks = ([0, 4, 1, 5], [2, 6, 3, 7]) if len(rows) == _LANES else ([0, 1, 4, 5], [2, 3, 6, 7])
    half = len(rows) // 2
    for _ in range(half):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [upper.pick(mask, lower) for upper, lower in pairs for mask in masks]
    return rows
