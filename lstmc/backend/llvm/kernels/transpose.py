"""A copy that reads along one axis and writes along another, with vectors on both sides."""

from __future__ import annotations

from llvmlite import ir

from lstmc.backend.llvm.kernels.frame import Frame
from lstmc.backend.llvm.vector import I32
from lstmc.backend.plan.kernels import Transpose

# Every target can turn a square of this side in its registers, with shuffles that stay within 128 bits.
_SIDE = 4


def emit_transpose(f: Frame, kernel: Transpose) -> None:
    *outer, across, down = kernel.shape
    with f.nest(f.cursors, f.whole(outer, range(len(outer)))) as corner:
        for column, width in f.vectors(f.dim(across), kernel.BAND, shared=kernel.shared):
            for row, height in f.vectors(f.dim(down), _SIDE):
                for first in range(0, width, _SIDE):
                    source, destination = (cursor.along(-2, column + first).along(-1, row) for cursor in corner)
                    count = min(_SIDE, width - first)
                    if height == count == _SIDE:
                        lines = _turned(f, [f.read(source.along(-1, line), _SIDE, -2) for line in range(_SIDE)])
                    else:
                        lines = [f.read(source.along(-2, line), height) for line in range(count)]
                    for line, stored in enumerate(lines):
                        f.write(destination.along(-2, line), stored)


def _turned(f: Frame, rows: list[ir.Value]) -> list[ir.Value]:
    """Two rounds of interleaving row i with row i + 2."""
    halves = [ir.VectorType(I32, _SIDE)(lanes) for lanes in ([0, 4, 1, 5], [2, 6, 3, 7])]
    for _ in range(2):
        rows = [f.b.shuffle_vector(rows[index], rows[index + 2], half) for index in range(2) for half in halves]
    return rows
