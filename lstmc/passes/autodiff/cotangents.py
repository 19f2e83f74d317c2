"""The cotangent of one value, gathered from each of its uses."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from lstmc.ir import Builder, TensorType, Value
from lstmc.ir.shapes.dims import Dim, splice


@dataclass
class Cotangent:
    """The sum of the cotangents that reach one value.

    The cotangents of slices wait to be joined: padding each and summing would cost a whole tensor apiece.
    """

    type: TensorType
    _whole: Value | None = None
    _slices: dict[int, dict[tuple[Dim, Dim], Value]] = field(default_factory=dict)

    def add(self, b: Builder, term: Value) -> None:
        self._whole = b.add(self._whole, term) if self._whole else term

    def add_slice(self, b: Builder, term: Value, axis: int, start: Dim) -> None:
        spans, span = self._slices.setdefault(axis, {}), (start, start + term.shape[axis])
        spans[span] = b.add(spans[span], term) if span in spans else term

    def total(self, b: Builder) -> Value | None:
        """Emit the sum, or return None if it is zero."""
        while self._slices:
            axis, spans = self._slices.popitem()
            for row in _disjoint_rows(b, list(spans)):
                self.add(b, self._joined(b, axis, {span: spans[span] for span in row}))
        return self._whole

    def _joined(self, b: Builder, axis: int, pieces: dict[tuple[Dim, Dim], Value]) -> Value:
        def gap(size: Dim) -> list[Value]:
            return [] if b.sizes.equal(size, 0) else [b.full(splice(self.type.shape, axis, size), 0, self.type.dtype)]

        parts: list[Value] = []
        filled: Dim = 0
        for (start, end), piece in pieces.items():
            parts += [*gap(start - filled), piece]
            filled = end
        return b.concat([*parts, *gap(self.type.shape[axis] - filled)], axis)


def _disjoint_rows(b: Builder, spans: list[tuple[Dim, Dim]]) -> list[list[tuple[Dim, Dim]]]:
    """`spans` dealt into a few rows, in each of which they provably follow one another."""

    def compare(first: tuple[Dim, Dim], second: tuple[Dim, Dim]) -> int:
        return b.sizes.at_least(first[0], second[0]) - b.sizes.at_least(second[0], first[0])

    rows: list[list[tuple[Dim, Dim]]] = []
    for span in sorted(spans, key=functools.cmp_to_key(compare)):
        row = next((row for row in rows if b.sizes.at_least(span[0], row[-1][1])), None)
        if row is None:
            rows.append([span])
        else:
            row.append(span)
    return rows
