"""Register tiles for products, from the target's vector width and register count."""

from __future__ import annotations

from lstmc.backend.plan.kernels import Tiling
from lstmc.backend.target import Target

# Six row pointers and a few more for the panels fit the integer registers of every target.
TALLEST = 6

# Up to this many rows, a tile is widened to keep the FMA units busy.
_FEW_ROWS = 4

# Independent sums needed to hide the latency of an FMA on two units. More than the most gain nothing.
_SUMS_IN_FLIGHT = 10
_MOST_VECTORS = 16


def panel_vectors(target: Target, columns: int | None) -> int:
    """The width in which to pack a right operand of `columns` vectors: that of the tallest tile.

    A wider tile then reads several panels side by side, which hardware prefetches better than one stream.
    """
    return min(_widest(target, TALLEST), columns or TALLEST)


def tilings(target: Target, rows: int | None, columns: int | None, panel: int) -> tuple[Tiling, ...]:
    """For `rows` rows, or for any number if that is None."""

    def single(height: int) -> Tiling:
        return Tiling((height,), panel if columns is None else _best_width(target, height, columns, panel), height)

    if rows is None:
        # Shared out evenly, five rows or more never leave a tile below three.
        return *map(single, range(1, _FEW_ROWS + 1)), Tiling(tuple(range(3, TALLEST + 1)), panel)
    if rows <= TALLEST:
        return (single(rows),)
    count = -(-rows // TALLEST)
    return (Tiling(tuple(sorted({rows // count, -(-rows // count)})), panel),)


def _widest(target: Target, height: int) -> int:
    """Beside the sums, registers hold all of the tile's shorter side and one element of the other."""
    spare = 1 if target.has_fma else 2
    widths = range(1, _MOST_VECTORS + 1)
    return max(width for width in widths if height * width + min(height, width) + spare <= target.vector_registers)


def _best_width(target: Target, height: int, columns: int, panel: int) -> int:
    widest = _widest(target, height)
    if columns <= widest:
        return columns

    def time(width: int) -> int:
        """In half cycles for each k, as limited by FMAs, by loads or by latency."""
        tiles = [width] * (columns // width) + [columns % width] * (columns % width > 0)
        return sum(max(height * tile, height + tile, _SUMS_IN_FLIGHT) for tile in tiles)

    # A tile that straddles panels needs a pointer for each vector, which only a narrow one can afford.
    return min((width for width in range(1, widest + 1) if width % panel == 0 or width <= _FEW_ROWS), key=time)
