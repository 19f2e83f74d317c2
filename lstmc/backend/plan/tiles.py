"""Register tiles for products, from the target's vector width, register count and FMA ports."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from lstmc.backend.plan.costs import costs_of
from lstmc.backend.plan.dots import Dot
from lstmc.backend.plan.kernels import Tiling
from lstmc.backend.plan.views import is_at_most
from lstmc.backend.target import Target
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.shapes.estimates import STAND_INS
from lstmc.ir.types import NARROW_FLOATS, DType

# Six row pointers and a few more for the panels fit the integer registers of every target.
TALLEST = 6

# In half cycles. Ten independent sums on two units only just hide it, and never make up for a stall.
_FMA_LATENCY = 10.5
_MOST_VECTORS = 16

# Threads take whole strips of columns, so wide strips leave one thread waiting for another.
_MOST_SHARED_VECTORS = 8

# Finding a row's addresses and bringing in its outputs, spread over a typical K.
_ROW_OVERHEAD = 0.1

# Of two tiles that do the same work, the taller reads fewer weights.
_VECTOR_OVERHEAD = 0.01

# A tile that straddles panels needs a pointer for each vector, which only a narrow one can afford.
_MOST_STRADDLING_VECTORS = 4
_STRADDLING_PENALTY = 1.03

# Enough sums to keep up with L2. A wider panel would leave less of a sweep in cache for the next one.
_WIDEST_STREAM = 8

# A tile for an unknown number of rows must do well on each of these.
_SAMPLE_ROWS = (8, 16, 32, STAND_INS.product_rows)


def is_one_stream(target: Target, weights: Dim, dtype: DType) -> bool:
    """Whether tiles should read this many weights one panel at a time. Narrow ones wait for conversion instead."""
    is_in_l1 = is_at_most(weights * dtype.itemsize, costs_of(target).resident_weights)
    return target.reads_one_stream_fastest and not is_in_l1 and dtype not in NARROW_FLOATS


class Core(NamedTuple):
    registers: int  # for a tile's sums and operands
    fma_ports: int


def core(target: Target, dot: Dot) -> Core:
    return Core(target.vector_registers - (not dot.is_fused), target.fma_ports)


def panel_vectors(core: Core, columns: int | None, rows: int | None = None, *, one_stream: bool = False) -> int:
    """The width in which to pack a right operand of `columns` vectors: as a rule that of a tall tile.

    A wider tile then reads several panels side by side, which most hardware prefetches better than one stream.
    """
    if columns is None:
        return _widest(core, TALLEST)
    widths = {height: min(_widest(core, height), columns) for height in (TALLEST, 4)}
    if one_stream and rows == 1:
        panels = -(-columns // _WIDEST_STREAM)
        return -(-columns // panels)
    if one_stream or rows is None or rows < 4:
        return widths[TALLEST]
    return widths[
        min(widths, key=lambda height: _time(core, min(rows, STAND_INS.product_rows), columns, height, widths[height]))
    ]


@functools.cache
def tilings(
    core: Core,
    rows: int | None,
    columns: int | None,
    panel: int,
    *,
    shared: bool = False,
    one_stream: bool = False,
    in_pairs: bool = False,
    within_panels: bool = False,
) -> tuple[Tiling, ...]:
    """For `rows` rows, or for any number if that is None.

    With `shared`, threads divide the columns. With `in_pairs`, every strip starts at an even vector.
    With `within_panels`, no tile spans two.
    """

    def best(tallests: Sequence[int], samples: Sequence[int]) -> tuple[int, int]:
        """The quickest height and width."""
        if columns is None:
            return max(tallests), panel
        shapes = [(height, width) for height in tallests for width in _widths(core, height, columns, panel)]
        if within_panels:
            shapes = [(h, width) for h in tallests for width in range(1, _widest(core, h) + 1) if panel % width == 0]
        if in_pairs:
            shapes = [shape for shape in shapes if shape[1] % 2 == 0 or shape[1] == columns]
        if shared:
            shapes = [shape for shape in shapes if shape[1] <= _MOST_SHARED_VECTORS] or shapes

        def time(shape: tuple[int, int]) -> float:
            penalty = 1 if within_panels or shape[1] % panel == 0 else _STRADDLING_PENALTY
            return penalty * sum(_time(core, count, columns, *shape) / count for count in samples)

        return min(shapes, key=time)

    def exactly(count: int) -> Tiling:
        if count == 1 and one_stream:
            return Tiling((1,), panel, 1)
        tallest, width = best([count] if count <= TALLEST else [4, TALLEST], [count])
        return Tiling(tuple(sorted(set(_heights(count, tallest)))), width, count)

    if rows is not None:
        return (exactly(rows),)
    # With more rows than these few, tiles that share them out evenly have three rows or more.
    tallest, width = best([4, TALLEST], _SAMPLE_ROWS)
    return *map(exactly, range(1, 6 if tallest == 4 else 5)), Tiling(tuple(range(3, tallest + 1)), width)


def for_at_least(tiling: Tiling, rows: int) -> Tiling:
    """A tiling for any number of rows, without the short tiles that only fewer than `rows` would need."""
    tallest = max(tiling.heights)
    shortest = min(min(_heights(count, tallest)) for count in range(rows, rows + tallest))
    return Tiling(tuple(height for height in tiling.heights if height >= shortest), tiling.vectors)


def is_as_quick(core: Core, general: Tiling, exact: Tiling) -> bool:
    """Whether `general` has a tile for all the rows of `exact` that is as wide, or has sums enough to hide latency."""
    if (height := exact.most_rows) is None or height not in general.heights:
        return False
    return general.vectors == exact.vectors or 2 * height * general.vectors >= _FMA_LATENCY * core.fma_ports


def _heights(rows: int, tallest: int) -> list[int]:
    count = -(-rows // tallest)
    return [rows // count + (tile < rows % count) for tile in range(count)]


def _time(core: Core, rows: int, columns: int, tallest: int, width: int) -> float:
    """In half cycles for each k."""
    strips = {width: columns // width, columns % width: columns % width > 0}
    return sum(
        count * _tile_time(core, height, vectors)
        for height in _heights(rows, tallest)
        for vectors, count in strips.items()
    )


def _tile_time(core: Core, height: int, vectors: int) -> float:
    """Each tile is limited by FMAs, by loads or by latency."""
    overhead = _ROW_OVERHEAD * height + _VECTOR_OVERHEAD * vectors
    return max(2 * height * vectors / core.fma_ports, height + vectors, _FMA_LATENCY) + overhead


def _widths(core: Core, height: int, columns: int, panel: int) -> list[int]:
    widest = _widest(core, height)
    if columns <= widest:
        return [columns]
    return [width for width in range(1, widest + 1) if width % panel == 0 or width <= _MOST_STRADDLING_VECTORS]


def _widest(core: Core, height: int) -> int:
    """Beside the sums, registers hold all of the tile's shorter side and one element of the other."""
    widths = range(1, _MOST_VECTORS + 1)
    return max(width for width in widths if height * width + min(height, width) < core.registers)
