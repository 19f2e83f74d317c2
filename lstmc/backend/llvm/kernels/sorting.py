"""The indices that sort a row, by Batcher's bitonic network on whole vectors. Its time does not depend on the data.

Each element becomes one 64-bit word of the result, with its key above its index. No two words are equal, so the sort
is stable. Every comparison puts the smaller word first, so the vectors that a power of two would add can be left out.
"""

from __future__ import annotations

import numpy as np

from lstmc.backend.llvm.code import I1, Int
from lstmc.backend.llvm.kernels.frame import Cursor, Frame
from lstmc.backend.llvm.vector import I64, Vector, call, where
from lstmc.backend.plan.kernels import Rank
from lstmc.ir.types import INT64

_LANES = Rank.LANES
_INDEX_BITS = 31  # enough for any size, and they leave room for a key of 32 bits and its sign
_INFINITY_BITS = 0x7F800000
_PADDING = int(np.iinfo(INT64).max)

# Each step within a vector compares lane n with lane n ^ step.
_SORTING_STEPS, _MERGING_STEPS = (1, 3, 1, 7, 2, 1), (4, 2, 1)


def emit_sort(f: Frame, kernel: Rank) -> None:
    size, count = f.dim(kernel.reads[0].shape[-1]), f.dim(kernel.shape[-1]) // _LANES
    with f.b.if_then(count > 0), f.rows() as (keys, result):
        words = _Words(f, result, count)
        words[count - 1] = words[count - 1].like(_PADDING)
        for start, lanes in f.vectors(size, _LANES):
            f.write(result.along(-1, start), _packed(f, keys, start, lanes, kernel.largest))
        words.exchange_lanes(_SORTING_STEPS)
        leading_zeros = f.integer(call(f.b, "llvm.ctlz.i64", I64, [(count - 1).value, I1(False)]))
        with f.loop(64 - leading_zeros) as level:
            words.exchange_vectors(level, mirrored=True)
            with f.loop(level) as done:
                words.exchange_vectors(level - 1 - done, mirrored=False)
            words.exchange_lanes(_MERGING_STEPS)
        with f.loop(count) as place:
            words[place] &= 2**_INDEX_BITS - 1


def _packed(f: Frame, keys: Cursor, start: Int, lanes: int, largest: bool) -> Vector:
    """Words that are ordered as their elements are, with both zeros alike and every NaN above infinity."""
    x = f.load(keys.along(-1, start), lanes)
    if x.is_float:
        magnitude = x.bits & (2**31 - 1)
        x = where(magnitude > _INFINITY_BITS, _INFINITY_BITS + 1, where(x.bits < 0, -magnitude, magnitude))
    key = -x.astype(INT64) if largest else x.astype(INT64)
    return key << _INDEX_BITS | f.counting(start.value, lanes)


class _Words:
    """One row of the result, as `count` vectors."""

    def __init__(self, f: Frame, row: Cursor, count: Int) -> None:
        self.f, self.row, self.count = f, row, count

    def __getitem__(self, place: Int) -> Vector:
        return self.f.read(self.row.along(-1, place * _LANES), _LANES)

    def __setitem__(self, place: Int, words: Vector) -> None:
        self.f.write(self.row.along(-1, place * _LANES), words)

    def exchange_lanes(self, steps: tuple[int, ...]) -> None:
        with self.f.loop(self.count) as place:
            x = self[place]
            for step in steps:
                other = x.pick(n ^ step for n in range(_LANES))
                x = x.at_most(other).pick((n + _LANES * (n > n ^ step) for n in range(_LANES)), x.at_least(other))
            self[place] = x

    def exchange_vectors(self, level: Int, *, mirrored: bool) -> None:
        """Compares the two halves of each block of `2 << level` vectors, from their outer ends if `mirrored`."""
        f, order = self.f, range(_LANES)[:: -1 if mirrored else 1]
        half = f.integer(f.b.shl(I64(1), level.value))
        with f.loop(self.count) as upper, f.b.if_then((upper & half).differs(0)):
            lower = upper - 1 - 2 * (upper & (half - 1)) if mirrored else upper - half
            x, y = self[lower], self[upper].pick(order)
            self[lower], self[upper] = x.at_most(y), x.at_least(y).pick(order)
