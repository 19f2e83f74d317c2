"""What stands for a tensor of the whole sequence while one block runs, and the state that joins the blocks."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from lstmc.ir import Builder, Function, Node, TensorType, Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.types import INT64
from lstmc.passes.streaming.lengths import Lengths
from lstmc.support.concurrency import cached_property


class Unstreamable(Exception):
    """The rest of a sentence about a node, which is the one being followed unless another is given."""

    def __init__(self, complaint: str, node: Node | None = None) -> None:
        super().__init__(complaint)
        self.node = node


@dataclass(frozen=True)
class Timing:
    """After n ticks a signal has `rate*n + end` elements, of which the first `rate*n + lead` can no longer change.

    A block from tick p to tick n holds the elements from `rate*p + first` up to `rate*n + lead`. So padding at the
    start gives a positive lead, and each block then begins with its history. A window takes that lead away again.
    With a negative lead the first blocks hold elements of negative index, which mean nothing.

    A reshape can merge time with other axes. The axis then holds `outer` runs, with `inner` entries to an element.
    """

    rate: int
    lead: int = 0
    end: int = 0
    outer: Dim = 1
    inner: Dim = 1
    cause: Node | None = field(default=None, compare=False)  # what to blame if `lead` or `end` is left other than 0

    @property
    def first(self) -> int:
        return min(self.lead, 0)


@dataclass(frozen=True)
class Signal:
    """A block of a tensor that has a time axis. If it is the same at all times, `uniform` broadcasts to it."""

    data: Value
    axis: int
    timing: Timing
    uniform: Value | None = None


@dataclass(frozen=True)
class Aggregate:
    """A tensor with no time axis that changes as the sequence grows, such as a final state."""

    data: Value
    cause: Node


# A plain value is one that the sequence does not affect, or that is settled by its first tick.
Tracked: TypeAlias = Value | Signal | Aggregate


def data_of(x: Tracked) -> Value:
    return x if isinstance(x, Value) else x.data


class StreamState:
    """The derived state: inputs of the main function that start as zeros, each with the output that feeds it."""

    def __init__(self, b: Builder, lengths: Lengths, names_in_use: Collection[str]) -> None:
        self.b, self.lengths = b, lengths
        self.ticks = dims.symbol(lengths.symbol) // lengths.stride  # in this block
        self.carry: dict[str, str] = {}
        self.outputs: dict[str, Value] = {}
        self.histories: dict[tuple[Value, int], Value] = {}
        self._prefix = "stream_"
        while any(name.startswith(self._prefix) for name in names_in_use):
            self._prefix += "own_"

    def state(self, b: Builder, kind: str, tensor: TensorType) -> Value:
        if b is not self.b:
            raise Unstreamable("needs state inside a loop over another axis; write that loop's steps out")
        count = sum(name.startswith(self._prefix + kind) for name in self.carry)
        name = self._prefix + kind + ("" if kind == "position" else str(count))
        self.carry[name] = f"{name}_next"
        return b.input(name, tensor)

    def keep(self, state: Value, following: Value) -> Value:
        self.outputs[self.carry[state.name]] = following
        return following

    @cached_property
    def position(self) -> Value:
        """The ticks before this block. The state itself counts steps."""
        b, stride = self.b, self.lengths.stride
        steps = self.state(b, "position", TensorType((), INT64))
        self.keep(steps, b.add(steps, b.dim(self.ticks * stride)))
        return b.div(steps, stride)

    @cached_property
    def total(self) -> Value:
        """The ticks up to the end of this block."""
        return self.b.add(self.position, self.b.dim(self.ticks))

    def started_as(self, initial: Value, state: Value) -> Value:
        return self.b.select(self.b.eq(self.position, 0), initial, state)

    def latched(self, b: Builder, value: Value) -> Value:
        """What `value` was in the first block that was not empty."""
        state = self.state(b, "start", value.type)
        return self.keep(state, self.started_as(value, state))


class SignalBuilder:
    """Cuts, extends and aligns signals within one function."""

    def __init__(self, b: Builder, memory: StreamState, function: Function) -> None:
        self.b, self.memory, self.lengths, self.function = b, memory, memory.lengths, function

    def size(self, timing: Timing) -> Dim:
        """That of a block's time axis."""
        return timing.outer * (timing.rate * self.memory.ticks + timing.lead - timing.first) * timing.inner

    def indices(self, rate: int, first: int, last: int) -> Value:
        """From `rate*p + first` up to `rate*n + last`."""
        b = self.b
        start = b.add(b.mul(self.memory.position, rate), first)
        return b.add(b.iota(rate * self.memory.ticks + last - first), start)

    def indices_within(self, x: Signal) -> Value:
        """Each element's index in the whole sequence, in a shape that broadcasts against the block."""
        timing = unmerged(x.timing)
        indices = self.indices(timing.rate, timing.first, timing.lead)
        return self.b.reshape(indices, splice((1,) * x.data.rank, x.axis, *indices.shape))

    def span(self, x: Signal, first: int, last: int) -> Value:
        """The elements from `rate*p + first` up to `rate*n + last`. Earlier ones than `x` holds become state."""
        b, timing = self.b, x.timing
        if (first, last) == (timing.first, timing.lead):
            return x.data
        depth = max(unmerged(timing).first - first, 0)
        data = self._with_history(x, depth) if depth else x.data
        # A stride can pass over the last elements, so that a span may end with some that are not there, nor read.
        data = b.pad(data, x.axis, 0, max(last - timing.lead, 0))
        return b.slice(data, x.axis, first - timing.first + depth, timing.rate * self.memory.ticks + last - first)

    def _with_history(self, x: Signal, depth: int) -> Value:
        b, memory = self.b, self.memory
        if (x.data, depth) not in memory.histories:
            state = memory.state(b, "history", x.data.type.with_shape(splice(x.data.shape, x.axis, depth)))
            joined = memory.histories[x.data, depth] = b.concat([state, x.data], x.axis)
            memory.keep(state, b.slice(joined, x.axis, x.timing.rate * memory.ticks, depth))
        return memory.histories[x.data, depth]

    def retimed(self, x: Signal, timing: Timing) -> Value:
        """A block of `x` with the given timing, whose lead is no greater."""
        if x.uniform:
            return self.b.broadcast(x.uniform, splice(x.data.shape, x.axis, self.size(timing)))
        if replace(x.timing, lead=timing.lead) != timing:
            raise Unstreamable("combines tensors that hold their steps in different orders; transpose one of them")
        return self.span(x, timing.first, timing.lead)

    def aligned(self, operands: Sequence[Tracked]) -> tuple[list[Value], Timing]:
        """The operands, with each signal delayed to match the latest of them, and that one's timing."""
        signals = [x for x in operands if isinstance(x, Signal)]
        timing = min(signals, key=lambda x: (x.uniform is not None, x.timing.lead)).timing
        return [self.retimed(x, timing) if isinstance(x, Signal) else settled(x) for x in operands], timing


def settled(x: Tracked) -> Value:
    """A value that every step may read."""
    if isinstance(x, Aggregate):
        raise Unstreamable(
            f"looks ahead: every step reads what {described(x.cause)} gives for the whole sequence; "
            "use a running value, such as a cumulative sum, in its place"
        )
    if isinstance(x, Signal):
        raise Unstreamable("looks ahead: each of its steps may read the whole sequence; pass it one step at a time")
    return x


def unmerged(timing: Timing) -> Timing:
    if (timing.outer, timing.inner) != (1, 1):
        raise Unstreamable("works along an axis in which time is merged with another; split them again before it")
    return timing


def described(node: Node) -> str:
    return f"the {node.op} node{f' from {node.origin}' if node.origin else ''}"
