"""The two ends of a stream: inputs cut into whole ticks, and outputs cut to what is ready."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from lstmc.ir import Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.passes.streaming.signals import Signal, SignalBuilder, Timing, Tracked
from lstmc.passes.streaming.state import StreamState, Unstreamable


def argument(blocks: SignalBuilder, x: Value) -> Tracked:
    """Gives the signal of an input. Steps that do not complete a tick wait in a queue."""
    b, memory, lengths = blocks.b, blocks.memory, blocks.lengths
    axes = [axis for axis, size in enumerate(x.shape) if lengths.symbol in dims.symbols(size)]
    if not axes:
        return x
    axis, size = axes[0], x.shape[axes[0]]
    (rate, end), each = lengths.line(size) or (0, 0), dims.exact_quotient(size, memory.steps)
    if len(axes) == 1 and isinstance(rate, int) and rate > 0 and lengths.is_steady(size):
        if not memory.is_buffered and end == 0:
            return Signal(b.slice(x, axis, 0, blocks.size(Timing(rate))), axis, Timing(rate))
        if memory.is_buffered and isinstance(each, int):
            timing, depth = Timing(rate, *[each * lengths.phase] * 2), each * (lengths.stride - 1 + lengths.phase)
            queue = memory.state(b, "queue", x.type.with_shape(splice(x.shape, axis, depth)))
            joined = b.concat([queue, x], axis)
            memory.keep(queue, b.slice(joined, axis, size, depth))
            waiting = b.sub(b.mul(memory.seen, each), b.mul(memory.position, rate))
            return Signal(
                b.gather(joined, b.add(b.iota(blocks.size(timing)), b.sub(depth, waiting)), axis), axis, timing
            )
    raise Unstreamable(
        f"the input {x.name!r} is {x.type}, which cannot be cut into blocks; "
        f"an input may have one axis of {lengths.symbol}, or of a multiple of it"
    )


def ready(blocks: SignalBuilder, y: Signal, whole_size: Dim) -> tuple[Value, Value]:
    """Gives a block of an output with its new elements first, and their number."""
    b, memory, timing = blocks.b, blocks.memory, y.timing
    inner = b.dim(timing.inner)

    def given_by(ticks: Value) -> Value:
        count = b.select(b.gt(ticks, 0), b.maximum(b.add(b.mul(ticks, timing.rate), timing.lead), 0), 0)
        return b.mul(count, inner)

    start, last = given_by(memory.position), b.select(b.gt(memory.seen, 0), memory.final(whole_size), 0)
    count = b.maximum(b.sub(b.select(memory.end, last, given_by(memory.total)), start), 0)
    room = (timing.rate * memory.room + timing.lead - timing.first) * timing.inner
    if timing.lead == 0:
        return b.pad(y.data, y.axis, 0, room - blocks.size(timing)), count
    skipped = b.sub(start, b.mul(b.add(b.mul(memory.position, timing.rate), timing.first), inner))
    return b.gather(y.data, b.add(b.iota(room), skipped), y.axis), count


def check_length(memory: StreamState, output_sizes: Iterable[Dim | None]) -> None:
    """Refuses a sequence that the whole model would refuse. One that is too short to give anything may end quietly.

    `output_sizes` has the size of each output's time axis, or None where it has none.
    """
    b, lengths = memory.b, memory.lengths
    if longest := lengths.longest:
        steps = b.add(memory.seen, b.dim(memory.steps))
        steps = b.select(memory.end, memory.seen, steps) if memory.waits else steps
        message = f"the model takes at most {longest} steps of {lengths.symbol}; reset the stream"
        b.check(b.le(steps, longest), steps, "length", message)
    if not memory.waits:
        return
    empties = (b.constant(False) if size is None else b.le(memory.final(size), 0) for size in output_sizes)
    excused = b.or_(b.or_(b.not_(memory.end), b.eq(memory.seen, 0)), functools.reduce(b.and_, empties))
    for fact, unless_empty in lengths.final_conditions:
        holds = functools.reduce(b.and_, (b.ge(memory.final(margin), 0) for margin in fact.margins))
        holds = b.or_(b.or_(holds, excused), b.le(memory.final(unless_empty), 0))
        message = f"the sequence cannot end here, since a stream of this model needs {fact} in all; give it more steps"
        b.check(holds, memory.seen, "length", message)
