"""What stands for a tensor of the whole sequence while one block runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from lstmc.ir import Builder, Function, Node, Value
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.passes.streaming.state import StreamState, Unstreamable


@dataclass(frozen=True)
class Timing:
    """After n ticks a signal has `rate*n + end` elements, of which the first `rate*n + lead` can no longer change.

    A block from tick p to tick n holds the elements from `rate*p + first` up to `rate*n + lead`. So padding at the
    start gives a positive lead, and each block then begins with its history. A window takes that lead away again.
    With a negative lead the first blocks hold elements of negative index, which mean nothing.
    Nor do those past the last complete tick, or past the end of a sequence that has ended.

    A reshape can merge time with other axes. The axis then holds `outer` runs, with `inner` entries to an element.
    """

    rate: int
    lead: int = 0
    end: int = 0
    outer: Dim = 1
    inner: Dim = 1

    @property
    def first(self) -> int:
        return min(self.lead, 0)

    @property
    def lag(self) -> int:
        """The ticks until all the elements that there are now can no longer change."""
        return -((self.lead - self.end) // self.rate)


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

    def excused(self, condition: Signal, whole_size: Dim) -> Value:
        """Makes a condition true for the elements that mean nothing."""
        b, memory, timing = self.b, self.memory, condition.timing
        if timing.lead >= 0 and not memory.waits:
            return condition.data
        indices = self.indices(timing.rate, timing.first, timing.lead)
        unreal = b.lt(indices, 0)
        if memory.waits:
            is_early = b.or_(b.eq(memory.total, 0), b.ge(indices, b.add(b.mul(memory.total, timing.rate), timing.lead)))
            is_past = b.ge(b.mul(indices, b.dim(timing.outer * timing.inner)), memory.limit(whole_size))
            unreal = b.or_(unreal, b.or_(is_early, is_past))
        merged = b.broadcast(b.expand_dims(unreal, 1), (timing.outer, *indices.shape, timing.inner))
        shape = splice((1,) * condition.data.rank, condition.axis, self.size(timing))
        return b.or_(condition.data, b.reshape(merged, shape))

    def after_ticks(self, data: Value, axis: int, rate: int, offset: int, size: int, step: int = 1) -> Value:
        """A slice of a block that starts `offset` elements after those of its complete ticks."""
        b, memory = self.b, self.memory
        if not memory.is_buffered:
            return b.slice(data, axis, rate * memory.ticks + offset, size, step)
        return b.gather(data, b.add(b.mul(b.iota(size), step), b.add(b.mul(memory.live, rate), offset)), axis)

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
            memory.keep(state, self.after_ticks(joined, x.axis, x.timing.rate, 0, depth))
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
