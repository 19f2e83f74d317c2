"""How a value that a Loop carries becomes the carries and outputs of a scan, and comes back from them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from lstmc.errors import Error
from lstmc.frontend.library.control import trimmed, upper_shape
from lstmc.frontend.library.growing import Appended, GrowingBuffer, resized_axis
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.items import Absent, Growing, Item, Ragged, StackedSequence, Tensors, TensorSequence
from lstmc.frontend.onnx.ops.control import check_carry, tensors
from lstmc.frontend.onnx.ops.sequences import contents, extended, extended_raggedly
from lstmc.ir import Function, Node, Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim


class Carry:
    """One carried value. It starts in the cheapest form that could hold it, and `widen` moves it to the next.

    A sequence starts as one that is only added to, and becomes the rows of a tensor if the body reads it.
    A tensor starts with a fixed shape, and becomes a `GrowingBuffer` if a step resizes it.
    """

    def __init__(self, b: OnnxBuilder, name: str, start: Item) -> None:
        if isinstance(start, Absent):
            raise Error("a carried value starts as an empty optional; start it as a tensor, such as one of zeros")
        self._b, self._name, self.start, self._is_sequence = b, name, start, not isinstance(start, Value)
        self.is_read = False  # whether it is a sequence that the body has read, and is not a tensor yet
        self.appended: list[Appended] = []
        self._axis = _empty_axis(start) if isinstance(start, Value) else None
        self._buffer: GrowingBuffer | None = None

    def argument(self, inner: OnnxBuilder) -> Item:
        """Add its parameters to a new body, and return what that body sees."""
        if not isinstance(self.start, Value):
            return Growing(self._read)
        if self._axis is not None:
            self._buffer = GrowingBuffer(self._b, inner, self._name, self.start, self._axis)
        self.before = self._buffer.before if self._buffer else inner.input(self._name, self.start.type)
        return StackedSequence(self.before) if self._is_sequence else self.before

    def _read(self) -> Tensors | StackedSequence:
        """Return what the first step would read, which serves until `widen` makes a tensor of it."""
        self.is_read, start = True, contents(self._b, cast(TensorSequence, self.start))
        return () if start == () else StackedSequence(_rows(self._b, start))

    def widen(self, inner: OnnxBuilder, after: Item) -> bool:
        """Change its form if that cannot hold what a step made of it, and tell whether it did."""
        if isinstance(self.start, Value):
            if self._axis is not None:
                return False
            self._axis = resized_axis(inner, self.before, *tensors([self.following(inner, after)]))
            return self._axis is not None
        if isinstance(after, Growing) and after.read == self._read and not self.is_read:
            return False
        if isinstance(start := self._read(), StackedSequence):
            self.start = start.stacked
        else:
            rows = _rows(inner, after)
            self.start, self._axis = self._b.full((0, *upper_shape(inner, rows, inner.found)[1:]), 0, rows.dtype), 0
        self.is_read = False
        return True

    def following(self, inner: OnnxBuilder, after: Item) -> Item:
        """Return a result of the body in the form that this carry has."""
        return _rows(inner, after) if self._is_sequence and isinstance(self.start, Value) else after

    def close(
        self, inner: OnnxBuilder, body: Function, after: Item, steps: Dim, unused: set[Node]
    ) -> dict[Value, tuple[Value, Value]]:
        """Return the first and next value of each parameter that the scan must carry, and fill `appended`."""
        self.appended = []
        if isinstance(after, Growing):
            self._axis = _ragged_axis(inner, [*after.front, *after.back])
            ends = [
                [x if self._axis is None else _pieces(inner, x, self._axis) for x in own]
                for own in (after.front, after.back)
            ]
        elif not self._buffer:
            check_carry(self._b, self._name, *tensors([self.start, after]))
            return {self.before: (cast(Value, self.start), cast(Value, after))}
        elif nodes := self._buffer.appending_nodes(body, cast(Value, after)):
            unused.update(nodes)
            join, place = nodes[-1], nodes[-1].operands.index(self.before)
            parts = join.operands[:place], join.operands[place + 1 :]
            ends = [[inner.move_axis(x, join.attrs["axis"], 0) for x in own] for own in parts]
        else:
            return self._buffer.carries(cast(Value, after), steps)
        self.appended = [Appended(inner, own, at_front=own is ends[0]) for own in ends if own]
        return {}

    def final(self, last: Mapping[Value, Value], ys: Iterator[Value]) -> Item:
        """Return its value after the loop, from the last value of each parameter and from the stacked `appended`."""
        b, x, axis = self._b, self.start, self._axis
        for end in self.appended:
            rows = b.move_axis(end.joined(b, ys), 0, axis or 0)
            if isinstance(x, Value):
                x = b.concat([rows, x] if end.at_front else [x, rows], axis or 0)
            elif axis is None:
                x = extended(b, cast(TensorSequence, x), rows, at_front=end.at_front)
            else:
                x = extended_raggedly(b, cast(TensorSequence, x), rows, axis, at_front=end.at_front)
        if isinstance(x, Value) and self.before in last:
            x = last[self.before]
        elif self._buffer and self._buffer.params[0] in last:
            buffer, count = (last[param] for param in self._buffer.params)
            x = trimmed(b, buffer, axis or 0, count)
        return StackedSequence(x) if self._is_sequence and isinstance(x, Value) else x


def _empty_axis(x: Value) -> int | None:
    """Return the one empty axis of a carry. It is there to grow, and a body may well fail to type while it is empty."""
    return x.shape.index(0) if x.shape.count(0) == 1 else None


def _rows(b: OnnxBuilder, sequence: Item) -> Value:
    sequence = contents(b, sequence) if isinstance(sequence, Growing) else sequence
    if isinstance(sequence, StackedSequence | Ragged):
        return sequence.stacked
    items = sequence if isinstance(sequence, tuple) else ()
    if items and all(b.sizes.match_shapes(x.shape, items[0].shape) for x in items):
        return b.stack(items)
    raise Error(
        "its body reads a carried sequence, which must then hold tensors of one shape after the first step; "
        "carry them one by one, or start the sequence with a tensor"
    )


def _ragged_axis(inner: OnnxBuilder, blocks: Sequence[Value]) -> int | None:
    """Return the first axis whose size the step finds, in the tensors that are the rows of `blocks`."""
    sizes = (pair for x in blocks for pair in enumerate(inner.shape(x)[1:]))
    return next((axis for axis, size in sizes if any(name in inner.found for name in dims.symbols(size))), None)


def _pieces(b: OnnxBuilder, block: Value, axis: int) -> Value:
    """Concatenate the rows of `block` along their `axis`, which then comes first."""
    moved = b.move_axis(block, axis + 1, 1)
    return b.reshape(moved, (dims.product(moved.shape[:2]), *moved.shape[2:]))
