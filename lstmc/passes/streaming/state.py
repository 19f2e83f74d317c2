"""The state that joins the blocks of a stream, and the clock that says where in the sequence a block lies."""

from __future__ import annotations

import functools
from collections.abc import Collection

from lstmc.ir import Builder, Node, TensorType, Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Atom, Dim
from lstmc.ir.types import BOOL, INT64
from lstmc.passes.streaming.lengths import Lengths
from lstmc.support.concurrency import cached_property

_ENDLESS = 2**62


class Unstreamable(Exception):
    """The rest of a sentence about a node, which is the one being followed unless another is given."""

    def __init__(self, complaint: str, node: Node | None = None) -> None:
        super().__init__(complaint)
        self.node = node


class StreamState:
    """The derived state: inputs of the main function that start as zeros, each with the output that feeds it.

    A stream that `waits` takes blocks of any length, and is told when its sequence has ended. A block then has `room`
    for some ticks, of which `live` are complete. Any other stream takes whole ticks, and knows of no end.
    """

    def __init__(self, b: Builder, lengths: Lengths, names_in_use: Collection[str], *, waits: bool) -> None:
        self.b, self.lengths, self.waits = b, lengths, waits
        self.steps = dims.symbol(lengths.symbol)
        self.room = dims.ceil_divide(self.steps, lengths.stride) if waits else self.steps // lengths.stride
        self.is_buffered = waits and (lengths.stride, lengths.phase) != (1, 0)
        self.carry: dict[str, str] = {}
        self.outputs: dict[str, Value] = {}
        self.histories: dict[tuple[Value, int], Value] = {}
        self.lag = 0  # the most ticks by which an output, or a value of the whole sequence, trails the input
        self.prefix = "stream_"
        while any(name.startswith(self.prefix) for name in names_in_use):
            self.prefix += "own_"

    def state(self, b: Builder, kind: str, tensor: TensorType) -> Value:
        if b is not self.b:
            raise Unstreamable("needs state inside a loop over another axis; write that loop's steps out")
        count = sum(name.startswith(self.prefix + kind) for name in self.carry)
        name = self.prefix + kind + ("" if kind == "position" else str(count))
        self.carry[name] = f"{name}_next"
        return b.input(name, tensor)

    def keep(self, state: Value, following: Value) -> Value:
        self.outputs[self.carry[state.name]] = following
        return following

    @cached_property
    def end(self) -> Value:
        """Whether the sequence ended before this block, whose steps then only push the last results out."""
        return self.b.input(f"{self.prefix}end", TensorType((), BOOL))

    @cached_property
    def seen(self) -> Value:
        """The steps before this block."""
        steps = self.state(self.b, "position", TensorType((), INT64))
        self.keep(steps, self.b.add(steps, self.b.dim(self.steps)))
        return steps

    @cached_property
    def position(self) -> Value:
        """The ticks before this block."""
        return self._ticks_in(self.seen)

    @cached_property
    def total(self) -> Value:
        """The ticks up to the end of this block."""
        return self._ticks_in(self.b.add(self.seen, self.b.dim(self.steps)))

    @cached_property
    def ticks(self) -> Dim:
        """The ticks that a block computes. Any number from `live` to `room` gives the same results."""
        if not self.waits or self.lengths.stride == 1:
            return self.room
        return self.b.size_from(self.b.minimum(self.live, self.b.dim(self.room)), self.room)

    @cached_property
    def live(self) -> Value:
        """The ticks that this block completes."""
        return self.b.sub(self.total, self.position) if self.is_buffered else self.b.dim(self.room)

    def _ticks_in(self, steps: Value) -> Value:
        b, phase = self.b, self.lengths.phase
        return b.div(b.maximum(b.sub(steps, phase), 0) if phase else steps, self.lengths.stride)

    def final(self, size: Dim) -> Value:
        """The value of one of the whole model's sizes, if the sequence ended before this block."""
        b = self.b

        def value(atom: Atom) -> Value:
            if isinstance(atom, str):
                return self.seen if atom == self.lengths.symbol else b.dim(dims.symbol(atom))
            left, right = self.final(atom.left), self.final(atom.right)
            if atom.function != "//":
                return b.minimum(left, right) if atom.function == "min" else b.maximum(left, right)
            return b.sub(b.div(left, right), b.cast(b.lt(b.rem(left, right), 0), INT64))

        terms = (functools.reduce(b.mul, map(value, atoms), b.dim(factor)) for atoms, factor in dims.terms(size))
        return functools.reduce(b.add, terms, b.dim(0))

    def limit(self, size: Dim) -> Value:
        """A size that grows, once the sequence has ended, and until then more than any index."""
        return self.b.select(self.end, self.final(size), _ENDLESS)

    def started_as(self, initial: Value, state: Value) -> Value:
        return self.b.select(self.b.eq(self.position, 0), initial, state)

    def latched(self, b: Builder, value: Value) -> Value:
        """What `value` was in the block that completed the first tick."""
        state = self.state(b, "start", value.type)
        return self.keep(state, self.started_as(value, state))
