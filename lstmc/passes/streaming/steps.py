"""The ops that work along the time axis. Each rule emits the op for one block, with the state that it needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from lstmc.ir import Function, Node, Op, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.passes.streaming.signals import Aggregate, Signal, SignalBuilder, Timing, Tracked, data_of, settled, unmerged
from lstmc.passes.streaming.state import Unstreamable
from lstmc.passes.subgraphs import source_of

Rule: TypeAlias = Callable[[SignalBuilder, Node, Sequence[Tracked]], Tracked]

DEPENDS_ON_LENGTH = "looks ahead: it depends on the length of the whole sequence; give it fixed sizes and positions"


class TooEarly(Exception):
    """The first tick needs at least `steps` more steps, since an op picks an element that it does not reach."""

    def __init__(self, steps: int) -> None:
        self.steps = steps


def line(blocks: SignalBuilder, size: Dim) -> tuple[int, int]:
    """The rate at which a size grows, and its offset."""
    match blocks.lengths.line(size):
        case (int(rate), int(offset)) if rate >= 0:
            return rate, offset
    raise Unstreamable(f"has the size {size}, which does not grow in step with the sequence; use fixed amounts")


def fixed(blocks: SignalBuilder, size: Dim, unless_empty: Dim = 1) -> int:
    steady = blocks.lengths.steady(size)
    if not isinstance(steady, int) or not blocks.lengths.assume_steady(size, unless_empty):
        raise Unstreamable(DEPENDS_ON_LENGTH)
    return steady


def is_zero(x: Value) -> bool:
    """Whether a state that starts as zeros can stand for `x`."""
    element = source_of(x, ops.BROADCAST).constant
    return element is not None and not any(element.tobytes())


def signal(x: Tracked) -> Signal:
    assert isinstance(x, Signal)
    unmerged(x.timing)
    return x


def windows(blocks: SignalBuilder, x: Signal, start: int, count: Dim, shape: tuple[int, int, int]) -> Signal:
    """`shape` is the windows' size, stride and dilation."""
    size, stride, dilation = shape
    (rate, end), reach = line(blocks, count), (size - 1) * dilation + 1
    if rate * stride != x.timing.rate:
        raise Unstreamable(DEPENDS_ON_LENGTH)
    timing = Timing(rate, min((x.timing.lead - start - reach) // stride + 1, end), end)
    first = start + timing.first * stride
    data = blocks.span(x, first, max(start + (timing.lead - 1) * stride + reach, first))
    attrs = {"count": blocks.size(timing), "size": size, "stride": stride, "dilation": dilation}
    return Signal(blocks.b.apply(ops.WINDOW, data, axis=x.axis, **attrs), x.axis, timing)


def _window(blocks: SignalBuilder, node: Node, operands: Sequence[Tracked]) -> Tracked:
    attrs = node.attrs
    if blocks.lengths.grows(attrs["size"]):
        raise Unstreamable("looks ahead: its window is the whole sequence; use a window of a fixed size")
    shape = fixed(blocks, attrs["size"]), attrs["stride"], attrs["dilation"]
    return windows(blocks, signal(operands[0]), 0, attrs["count"], shape)


def _windows_read(function: Function, x: Value) -> Dim:
    """How many windows read `x`, or 1 if more than they do. Where a short sequence has none, `x` does not matter."""
    if x in function.results or len(function.users[x]) != 1:
        return 1
    (user,) = function.users[x]
    if user.op in (ops.RESHAPE, ops.TRANSPOSE):
        return _windows_read(function, user.result)
    return dims.as_dim(user.attrs["count"]) if user.op is ops.WINDOW else 1


def _slice(blocks: SignalBuilder, node: Node, operands: Sequence[Tracked]) -> Tracked:
    b, x = blocks.b, signal(operands[0])
    start, size, step = (node.attrs[name] for name in ("start", "size", "step"))
    if blocks.lengths.grows(size):
        if step < 0:
            raise Unstreamable("looks ahead: it reverses time; a stream can only run forward")
        first = fixed(blocks, start, size * _windows_read(blocks.function, node.result))
        kept = windows(blocks, x, first, size, (1, step, 1))
        return replace(kept, data=b.squeeze(kept.data, x.axis + 1))

    (rate, offset), size, timing = line(blocks, start), fixed(blocks, size), x.timing
    taken = range(offset, offset + size * step, step)
    low, high = min(taken, default=offset), max(taken, default=offset) + 1
    if rate not in (0, timing.rate) or not blocks.lengths.is_steady(start):
        raise Unstreamable(DEPENDS_ON_LENGTH)
    memory = blocks.memory
    if rate == 0:
        blocks.lengths.assume_steady(start)
        if (missing := high - timing.rate - timing.lead) > 0:
            raise TooEarly((missing - 1) * blocks.lengths.stride // timing.rate + 1)
        return memory.latched(b, b.gather(x.data, b.constant(np.array(taken, np.int64) - timing.first), x.axis))
    # Until the sequence ends, the last elements that can no longer change stand in for its last ones.
    behind = max(high - timing.lead, 0)
    if not memory.waits:
        memory.lag = max(memory.lag, timing.lag if behind else 0)
        data = blocks.span(x, low - behind, high - behind)
        return Aggregate(blocks.after_ticks(data, x.axis, rate, offset - low, size, step), node)
    memory.lag, first = max(memory.lag, timing.lag), min(low - behind, timing.first)
    latest = b.select(memory.end, memory.final(start), b.add(b.mul(memory.total, rate), offset - behind))
    indices = b.add(b.mul(b.iota(size), step), b.sub(latest, b.add(b.mul(memory.position, rate), first)))
    return Aggregate(b.gather(blocks.span(x, first, timing.lead), indices, x.axis), node)


def _concat(blocks: SignalBuilder, node: Node, operands: Sequence[Tracked]) -> Tracked:
    """What comes before the signal fills its first history, and what comes after takes its place once it has ended."""
    b, places = blocks.b, [index for index, x in enumerate(operands) if isinstance(x, Signal)]
    if len(places) > 1:
        raise Unstreamable("looks ahead: it puts one whole sequence after another; join them along another axis")
    (place,), axis = places, node.attrs["axis"]
    x, sizes = signal(operands[place]), [part.shape[axis] for part in node.operands]
    heads, tails = list(map(settled, operands[:place])), list(map(data_of, operands[place + 1 :]))
    width = sum(fixed(blocks, size) for size in sizes[:place])
    timing = Timing(x.timing.rate, x.timing.lead + width, line(blocks, node.result.shape[axis])[1])
    padded = Signal(blocks.span(x, timing.first - width, x.timing.lead), axis, timing)

    def border(parts: list[Value], start: Value | int) -> Value:
        if len(parts) == 1 and not (scalar := source_of(parts[0], ops.BROADCAST)).rank:
            return scalar
        return b.gather(
            b.concat(parts, axis), b.sub(blocks.indices(timing.rate, timing.first, timing.lead), start), axis
        )

    data = padded.data
    for index, tail in enumerate(tails if blocks.memory.waits else (), place + 1):
        if source_of(tail, ops.BROADCAST).rank:
            fixed(blocks, sizes[index])
        start = blocks.memory.limit(dims.total(sizes[:index]))
        data = b.select(b.lt(blocks.indices_within(padded), start), data, border([tail], start))
    if heads and (x.timing.lead < 0 or not all(map(is_zero, heads))):
        data = b.select(b.lt(blocks.indices_within(padded), width), border(heads, 0), data)
    return replace(padded, data=data)


def reshape(blocks: SignalBuilder, node: Node, x: Signal, axis: int) -> Signal:
    """Time may merge with its neighbours, split from them, and trade a fixed factor with the axes after it."""
    steady, source = blocks.lengths.steady, x.timing
    old, new = (tuple(map(steady, value.shape)) for value in (node.operands[0], node.result))
    outer = dims.exact_quotient(dims.product(old[: x.axis]) * source.outer, dims.product(new[:axis]))
    before, after = source.inner * dims.product(old[x.axis + 1 :]), dims.product(new[axis + 1 :])
    match dims.exact_quotient(before, after), dims.exact_quotient(after, before):
        case int(factor), _ if factor > 0:
            data, scaled = x.data, [factor * n for n in (source.rate, source.lead, source.end)]
            timing = Timing(scaled[0], scaled[1], scaled[2], outer or 0)
        case None, int(factor) if factor > 0:
            scaled = [n // factor for n in (source.rate, source.lead, source.end)]
            timing = Timing(scaled[0], scaled[1], scaled[2], outer or 0)
            data = blocks.span(x, timing.first * factor, timing.lead * factor)
        case inner, _:
            data, timing = x.data, replace(source, outer=outer or 0, inner=inner or 0)
    elements = timing.rate * dims.symbol(blocks.lengths.symbol) + timing.end
    if timing.outer * elements * timing.inner != new[axis]:
        if (source_node := node.operands[0].producer) and source_node.op is ops.IOTA:
            raise Unstreamable(
                "numbers the elements row by row, as a random draw or dropout does, so each number depends on the "
                "length of the whole sequence; draw with time as the first axis and transpose, or leave dropout out"
            )
        raise Unstreamable("moves elements between steps by the length of the sequence; transpose before reshaping")
    return Signal(blocks.b.reshape(data, splice(new, axis, blocks.size(timing))), axis, timing)


ALONG_TIME: dict[Op, Rule] = {
    ops.WINDOW: _window,
    ops.SLICE: _slice,
    ops.CONCAT: _concat,
}
