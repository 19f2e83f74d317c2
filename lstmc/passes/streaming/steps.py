"""The ops that work along the time axis. Each rule emits the op for one block, with the state that it needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from lstmc.ir import Function, Node, Op, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.types import Array
from lstmc.passes.streaming.signals import (
    Aggregate,
    Signal,
    SignalBuilder,
    Timing,
    Tracked,
    Unstreamable,
    settled,
    unmerged,
)

Rule: TypeAlias = Callable[[SignalBuilder, Node, Sequence[Tracked]], Tracked]

DEPENDS_ON_LENGTH = "looks ahead: it depends on the length of the whole sequence; give it fixed sizes and positions"
COMPUTED_PICK = (
    "picks by computed indices, which a stream cannot follow even if each stays within its step; for the values of a "
    "top_k or a sort, stream the indices and pick afterwards; along time, use slices and windows, or repeat each step "
    "a whole number of times"
)


def line(blocks: SignalBuilder, size: Dim) -> tuple[int, int]:
    """The rate at which a size grows, and its offset."""
    match blocks.lengths.line(size):
        case (int(rate), int(offset)) if rate >= 0:
            return rate, offset
    raise Unstreamable(f"has the size {size}, which does not grow in step with the sequence; use fixed amounts")


def fixed(blocks: SignalBuilder, size: Dim, unless_empty: Dim = 1) -> int:
    steady = blocks.lengths.steady(size)
    if not isinstance(steady, int) or not blocks.lengths.is_steady(size, unless_empty):
        raise Unstreamable(DEPENDS_ON_LENGTH)
    return steady


def is_zero(x: Value) -> bool:
    """Whether a state that starts as zeros can stand for `x`."""
    element = _unspread(x).constant
    return element is not None and not any(element.tobytes())


def tail_error(timing: Timing) -> Unstreamable:
    return Unstreamable(
        "looks ahead: it extends the end of the sequence, and later steps would change the results there; "
        "pad only the start, as a causal convolution does, or cut the extra results off the end",
        timing.cause,
    )


def _unspread(x: Value) -> Value:
    return x.producer.operands[0] if x.producer and x.producer.op is ops.BROADCAST else x


def _signal(x: Tracked) -> Signal:
    assert isinstance(x, Signal)
    unmerged(x.timing)
    return x


def _timing(node: Node, source: Timing, rate: int, lead: int, end: int) -> Timing:
    lead = min(lead, end)
    is_new_tail = lead < end and source.lead == source.end
    # Padding may seem to mend the length, but the window that it is for is still to come.
    is_mended = lead == end == 0 and node.op is not ops.CONCAT
    return Timing(rate, lead, end, cause=None if is_mended else node if is_new_tail else source.cause or node)


def _windows(
    blocks: SignalBuilder, node: Node, x: Signal, start: int, count: Dim, shape: tuple[int, int, int]
) -> Signal:
    size, stride, dilation = shape
    (rate, end), reach = line(blocks, count), (size - 1) * dilation + 1
    if rate * stride != x.timing.rate:
        raise Unstreamable(DEPENDS_ON_LENGTH)
    timing = _timing(node, x.timing, rate, (x.timing.lead - start - reach) // stride + 1, end)
    first = start + timing.first * stride
    data = blocks.span(x, first, max(start + (timing.lead - 1) * stride + reach, first))
    attrs = {"count": blocks.size(timing), "size": size, "stride": stride, "dilation": dilation}
    return Signal(blocks.b.apply(ops.WINDOW, data, axis=x.axis, **attrs), x.axis, timing)


def _window(blocks: SignalBuilder, node: Node, operands: Sequence[Tracked]) -> Tracked:
    attrs = node.attrs
    if blocks.lengths.grows(attrs["size"]):
        raise Unstreamable("looks ahead: its window is the whole sequence; use a window of a fixed size")
    shape = fixed(blocks, attrs["size"]), attrs["stride"], attrs["dilation"]
    return _windows(blocks, node, _signal(operands[0]), 0, attrs["count"], shape)


def _windows_read(function: Function, x: Value) -> Dim:
    """How many windows read `x`, or 1 if more than they do. Where a short sequence has none, `x` does not matter."""
    if x in function.results or len(function.users[x]) != 1:
        return 1
    (user,) = function.users[x]
    if user.op in (ops.RESHAPE, ops.TRANSPOSE):
        return _windows_read(function, user.result)
    return dims.as_dim(user.attrs["count"]) if user.op is ops.WINDOW else 1


def _slice(blocks: SignalBuilder, node: Node, operands: Sequence[Tracked]) -> Tracked:
    b, x = blocks.b, _signal(operands[0])
    start, size, step = (node.attrs[name] for name in ("start", "size", "step"))
    if blocks.lengths.grows(size):
        if step < 0:
            raise Unstreamable("looks ahead: it reverses time; a stream can only run forward")
        first = fixed(blocks, start, size * _windows_read(blocks.function, node.result))
        windows = _windows(blocks, node, x, first, size, (1, step, 1))
        return replace(windows, data=b.squeeze(windows.data, x.axis + 1))

    (rate, offset), size, timing = line(blocks, start), fixed(blocks, size), x.timing
    taken = range(offset, offset + size * step, step)
    low, high = min(taken, default=offset), max(taken, default=offset) + 1
    if rate not in (0, timing.rate) or not blocks.lengths.is_steady(start):
        raise Unstreamable(DEPENDS_ON_LENGTH)
    if rate == 0:
        if high > timing.rate + timing.lead:
            raise Unstreamable(
                f"looks ahead: it picks element {high - 1} of the sequence, which the first step does not give; "
                "pick only the first or the last ones, and pad with a constant or the edge, not a reflection"
            )
        indices = b.constant(np.array(taken, np.int64) - timing.first)
        return blocks.memory.latched(b, b.gather(x.data, indices, x.axis))
    if high > timing.lead:
        raise tail_error(timing)
    latest = b.slice(blocks.span(x, low, high), x.axis, rate * blocks.memory.ticks + offset - low, size, step)
    return Aggregate(latest, node)


def _concat(blocks: SignalBuilder, node: Node, operands: Sequence[Tracked]) -> Tracked:
    b, places = blocks.b, [index for index, x in enumerate(operands) if isinstance(x, Signal)]
    if len(places) > 1:
        raise Unstreamable("looks ahead: it puts one whole sequence after another; join them along another axis")
    x, heads = _signal(operands[places[0]]), list(map(settled, operands[: places[0]]))
    width = sum(fixed(blocks, head.shape[x.axis]) for head in heads)
    _, end = line(blocks, node.result.shape[x.axis])
    timing = _timing(node, x.timing, x.timing.rate, x.timing.lead + width, end)
    padded = Signal(blocks.span(x, timing.first - width, x.timing.lead), x.axis, timing)
    if not heads or (x.timing.lead >= 0 and all(map(is_zero, heads))):
        return padded
    head = _unspread(heads[0])
    if len(heads) > 1 or head.rank:
        head = b.gather(b.concat(heads, x.axis), blocks.indices(timing.rate, timing.first, timing.lead), x.axis)
    return replace(padded, data=b.select(b.lt(blocks.indices_within(padded), width), head, padded.data))


def _scatter(blocks: SignalBuilder, node: Node, operands: Sequence[Tracked]) -> Tracked:
    """Each step goes to its own few places, a fixed distance on from the last step's: a transposed convolution."""
    b, x, ramp = blocks.b, _signal(operands[0]), _ramp(node.operands[1])
    indices, updates = operands[1:]
    if not (
        ramp and isinstance(indices, Signal) and indices.axis == 0 and indices.data.shape[1:] in ((), ramp[1].shape)
    ):
        return _gather(blocks, node, operands)
    (slope, offsets), source = ramp, _signal(updates).timing
    if slope * source.rate != x.timing.rate:
        raise Unstreamable(DEPENDS_ON_LENGTH)
    lead = min(source.lead * slope + int(offsets.min()), x.timing.lead)
    timing = _timing(node, source, x.timing.rate, lead, x.timing.end)
    first = min(-((int(offsets.max()) - timing.first) // slope), source.first)
    steps = b.expand_dims(blocks.indices(source.rate, first, source.lead), *range(1, indices.data.rank))
    local = b.mul(b.sub(steps, b.mul(blocks.memory.position, source.rate)), slope)
    targets = b.select(b.ge(steps, 0), b.add(local, b.constant(offsets - timing.first)), -1)
    spanned = blocks.span(_signal(updates), first, source.lead)
    return Signal(b.copy(node, [blocks.retimed(x, timing), targets, spanned])[0], x.axis, timing)


def _ramp(indices: Value) -> tuple[int, Array] | None:
    """`(slope, offsets)`, if row i of the indices is `slope*i + offsets`."""
    node = indices.producer
    if (array := indices.constant) is not None:
        return (0, array.ravel()) if array.size == (array.shape or (1,))[-1] else None
    if node is None or node.op is ops.IOTA:
        return (1, np.zeros(1, np.int64)) if node and not indices.type.is_static else None
    if node.op not in (ops.RESHAPE, ops.ADD, ops.SUB, ops.MUL):
        return None
    match list(map(_ramp, node.operands)):
        case [(slope, offsets)] if offsets.size == 1 and dims.product(indices.shape[1:]) == 1:
            return slope, offsets
        case [(slope, offsets), (other, shifts)] if node.op is not ops.MUL:
            sign = 1 if node.op is ops.ADD else -1
            return slope + sign * other, offsets + sign * shifts
        case [(slope, offsets), (0, factor)] | [(0, factor), (slope, offsets)] if factor.size == 1:
            return slope * factor.item(), offsets * factor
    return None


def _gather(blocks: SignalBuilder, node: Node, operands: Sequence[Tracked]) -> Tracked:
    raise Unstreamable(COMPUTED_PICK)


def reshape(blocks: SignalBuilder, node: Node, x: Signal, axis: int) -> Signal:
    """Time may merge with its neighbours, split from them, and trade a fixed factor with the axes after it."""
    steady, source = blocks.lengths.steady, x.timing
    old, new = (tuple(map(steady, value.shape)) for value in (node.operands[0], node.result))
    outer = dims.exact_quotient(dims.product(old[: x.axis]) * source.outer, dims.product(new[:axis]))
    before, after = source.inner * dims.product(old[x.axis + 1 :]), dims.product(new[axis + 1 :])
    match dims.exact_quotient(before, after), dims.exact_quotient(after, before):
        case int(factor), _ if factor > 0:
            data, scaled = x.data, [factor * n for n in (source.rate, source.lead, source.end)]
            timing = Timing(scaled[0], scaled[1], scaled[2], outer or 0, 1, source.cause)
        case None, int(factor) if factor > 0:
            scaled = [n // factor for n in (source.rate, source.lead, source.end)]
            timing = Timing(scaled[0], scaled[1], scaled[2], outer or 0, 1, source.cause)
            data = blocks.span(x, timing.first * factor, timing.lead * factor)
        case inner, _:
            data, timing = x.data, replace(source, outer=outer or 0, inner=inner or 0)
    elements = timing.rate * dims.symbol(blocks.lengths.symbol) + timing.end
    if timing.outer * elements * timing.inner != new[axis]:
        raise Unstreamable("moves elements between steps by the length of the sequence; transpose before reshaping")
    return Signal(blocks.b.reshape(data, splice(new, axis, blocks.size(timing))), axis, timing)


ALONG_TIME: dict[Op, Rule] = {
    ops.WINDOW: _window,
    ops.SLICE: _slice,
    ops.CONCAT: _concat,
    ops.SCATTER: _scatter,
    ops.GATHER: _gather,
}
