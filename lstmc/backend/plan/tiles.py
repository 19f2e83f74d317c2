"""Register tiles for products, from the target's vector width and register count."""

from __future__ import annotations

from lstmc.backend.plan.kernels import Tiling
from lstmc.backend.target import Target
from lstmc.ir.dims import Dim

# Six row pointers and a few more for the panels fit the integer registers of every target.
TALLEST = 6

# Up to this many rows, a tile is widened to keep the FMA units busy.
_FEW_ROWS = 4

# Independent sums needed to hide the latency of an FMA on two units.
_SUMS_IN_FLIGHT = 10


def panel_vectors(target: Target, rows: Dim, columns: int | None) -> int:
    """The width in which to pack a right operand of `columns` vectors: that of its tile, if there is one."""
    if isinstance(rows, int) and rows <= TALLEST:
        return _best_width(target, max(rows, 1), columns, 1)
    return min(_widest(target, TALLEST), columns or TALLEST)


def tilings(target: Target, rows: int | None, columns: int | None, panel: int) -> tuple[Tiling, ...]:
    """For `rows` rows, or for any number if that is None."""

    def single(height: int) -> Tiling:
        return Tiling((height,), _best_width(target, height, columns, panel), height)

    width = min(panel, _widest(target, TALLEST))
    if rows is None:
        # Shared out evenly, five rows or more never leave a tile below three.
        return *map(single, range(1, _FEW_ROWS + 1)), Tiling(tuple(range(3, TALLEST + 1)), width)
    if rows <= TALLEST:
        return (single(rows),)
    count = -(-rows // TALLEST)
    return (Tiling(tuple(sorted({rows // count, -(-rows // count)})), width),)


def _widest(target: Target, height: int) -> int:
    """Beside the sums, registers hold all of the tile's shorter side and one element of the other."""
    spare = 1 if target.has_fma else 2
    widths = range(1, target.vector_registers)
    return max(width for width in widths if height * width + min(height, width) + spare <= target.vector_registers)


def _best_width(target: Target, height: int, columns: int | None, panel: int) -> int:
    widest = min(_widest(target, height), 2 * _SUMS_IN_FLIGHT - 4)
    if columns is None:
        return panel if panel > 1 else min(widest, -(-_SUMS_IN_FLIGHT // height))
    if columns <= widest:
        return max(columns, 1)

    def time(width: int) -> int:
        tiles = [width] * (columns // width) + [columns % width] * (columns % width > 0)
        return sum(max(height * tile, height + tile, _SUMS_IN_FLIGHT) for tile in tiles)

    # A tile that straddles panels needs a pointer for each vector, which only a narrow one can afford.
    return min((width for width in range(1, widest + 1) if width % panel == 0 or width <= _FEW_ROWS), key=time)
