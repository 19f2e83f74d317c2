"""How each value that a Loop carries becomes a scan's carries and outputs, and comes back from them."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping, Sequence
from typing import cast

from lstmc.frontend.onnx import protos
from lstmc.frontend.onnx.builder import (
    Graph,
    Growing,
    Item,
    OnnxBuilder,
    SequenceRead,
    TensorSequence,
)
from lstmc.frontend.onnx.loop_analysis import (
    Growth,
    growth_of,
)
from lstmc.frontend.onnx.ops.control import check_carry, tensors
from lstmc.frontend.onnx.ops.growth import Additions, GrowingTensor, pieces_of, ragged_axis, resized_axis
from lstmc.frontend.onnx.ops.sequences import extended, extended_raggedly
from lstmc.ir import Value
from lstmc.ir.building.builder import normal_axis
from lstmc.ir.shapes.dims import Dim


class Carries:
    """The carried values that change, other than counters. `arguments` is what the body gets for each."""

    def __init__(
        self, b: OnnxBuilder, inner: OnnxBuilder, body: Graph, initial: Mapping[int, Item], resized: Mapping[int, int]
    ) -> None:
        self._b, self._inner, self._initial, self._formals = b, inner, initial, body.proto.input[2:]
        self._growing: dict[int, GrowingTensor] = {}
        self._appended: dict[int, tuple[int, bool]] = {}  # tensors that the body only adds to: the axis and the end
        self._ragged: dict[int, int] = {}  # sequences whose new tensors differ in size, with the axis
        self._additions: list[tuple[int, Additions]] = []
        self.arguments: dict[int, Item] = {}
        for index, x in initial.items():
            name = protos.text(self._formals[index].name)
            if not isinstance(x, Value):
                self.arguments[index] = Growing(self._formals[index])
            elif not (growth := Growth(resized[index], None) if index in resized else growth_of(body.proto, index)):
                self.arguments[index] = inner.input(name, x.type)
            elif growth.at_front is None:
                self._growing[index] = GrowingTensor(b, inner, name, x, normal_axis(growth.axis, x.rank))
                self.arguments[index] = self._growing[index].before
            else:
                self._appended[index] = growth.axis, growth.at_front
                self.arguments[index] = b.slice(x, growth.axis, 0, 0)

    def index_of(self, read: SequenceRead) -> int:
        """The sequence may be that of a loop around this one, which then has to start again."""
        for index, x in self.arguments.items():
            if isinstance(x, Growing) and x.formal is read.formal:
                return index
        raise read

    def check_growing(self, results: Sequence[Item], *, but: Container[int]) -> None:
        for index, before in self.arguments.items():
            after = results[index]
            is_kept = isinstance(before, Growing) and isinstance(after, Growing) and after.formal is before.formal
            if isinstance(before, Growing) and not is_kept and index not in but:
                raise SequenceRead(before.formal)

    def resized(self, results: Sequence[Item]) -> dict[int, int]:
        """The carries that were taken to keep their shapes and do not, each with the axis that changes."""
        plain = [index for index in self._initial if index not in self._growing and index not in self._appended]
        axes = {index: resized_axis(self._inner, self._initial[index], results[index]) for index in plain}
        return {index: axis for index, axis in axes.items() if axis is not None}

    def adds(self, index: int) -> bool:
        return any(index == own for own, _ in self._additions)

    def close(self, results: Sequence[Item], length: Dim) -> tuple[list[tuple[Value, Value]], list[Value]]:
        """From the body's results: each of the scan's carries with its first value and its next, and its ys."""
        inner, pairs = self._inner, []
        for index, first in self._initial.items():
            after = results[index]
            if isinstance(after, Growing) and not isinstance(first, Value):
                if (ragged := ragged_axis(inner, [*after.front, *after.back])) is not None:
                    self._ragged[index] = ragged
                for blocks, at_front in (after.front, True), (after.back, False):
                    if rows := [x if ragged is None else pieces_of(inner, x, ragged) for x in blocks]:
                        self._additions.append((index, Additions(inner, inner.concat(rows), at_front=at_front)))
                continue
            first, after = tensors([first, after])
            if index in self._growing:
                pairs += self._growing[index].carries(after, length)
            elif index in self._appended:
                axis, at_front = self._appended[index]
                self._additions.append((index, Additions(inner, inner.move_axis(after, axis, 0), at_front=at_front)))
            else:
                check_carry(self._b, self._formals[index].name, first, after)
                pairs.append((first, after))
        return pairs, [y for _, added in self._additions for y in added.ys]

    def finals(self, last: Sequence[Value], ys: Sequence[Value]) -> dict[int, Item]:
        b, finals, carried, stacked = self._b, dict(self._initial), iter(last), iter(ys)
        for index, x in finals.items():
            if index in self._growing:
                finals[index] = self._growing[index].final(next(carried), next(carried))
            elif isinstance(x, Value) and index not in self._appended:
                finals[index] = next(carried)
        for index, added in self._additions:
            rows, old = added.joined(b, list(itertools.islice(stacked, len(added.ys)))), finals[index]
            if isinstance(old, Value):
                axis, _ = self._appended[index]
                finals[index] = b.concat([old, b.move_axis(rows, 0, axis)][:: -1 if added.at_front else 1], axis)
            elif index in self._ragged:
                part, axis = b.move_axis(rows, 0, self._ragged[index]), self._ragged[index]
                finals[index] = extended_raggedly(b, cast(TensorSequence, old), part, axis, at_front=added.at_front)
            else:
                finals[index] = extended(b, cast(TensorSequence, old), rows, at_front=added.at_front)
        return finals
