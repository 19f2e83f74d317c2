"""Derives a stream from a module that takes whole sequences.

    (x[T], ...) -> y[T]    becomes    (x[T], ..., state) -> (y[T], next state)

Each tensor with a time axis is a signal, which trails the input by a fixed amount. A window's look-ahead adds to
that, and a join delays its earlier operands. The state is each forward scan's carry, each window's or join's history
and, where it matters, the position. A stream that must wait for input has more of an interface: see `Pacing`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from lstmc.errors import Error, suggestion
from lstmc.ir import Builder, Module, Node, Value, rewrite
from lstmc.ir.building.inlining import inline_resized
from lstmc.ir.calling.pacing import Pacing
from lstmc.ir.emitting.scope import parameters_like
from lstmc.ir.shapes import dims
from lstmc.ir.sizes import Constraint, Sizes
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.cleanup.fold import fold
from lstmc.passes.cleanup.inline import inline
from lstmc.passes.cleanup.stops import release_stops
from lstmc.passes.loops.counting import count_loops
from lstmc.passes.simplify import simplify
from lstmc.passes.streaming import ends
from lstmc.passes.streaming.feedback import fed_back
from lstmc.passes.streaming.following import Follower
from lstmc.passes.streaming.lengths import Lengths
from lstmc.passes.streaming.signals import Signal, data_of, described
from lstmc.passes.streaming.state import StreamState, Unstreamable
from lstmc.passes.streaming.steps import TooEarly


@dataclass(frozen=True)
class Block:
    """The module for one block, and all that it carries.

    If it waits only for its blocks to fill whole strides, `whole_strides` is the same stream for blocks that do.
    """

    module: Module
    carry: dict[str, str]
    pacing: Pacing
    whole_strides: Block | None = None

    def map(self, change: Callable[[Module], Module]) -> Block:
        """Applies a change that keeps the interface to each of its modules."""
        return replace(
            self, module=change(self.module), whole_strides=self.whole_strides and self.whole_strides.map(change)
        )


def derive_stream(module: Module, along: str, carry: Mapping[str, str]) -> Block:
    """Gives the module for one block of the symbol `along`, which carries the derived state beside `carry`.

    Called on successive blocks, from derived state that is all zeros, its outputs join to give those of `module`.
    An output with no time axis is that of the sequence so far. It rounds as `simplify` does.
    """
    if along not in module.symbols:
        choice = f"the model's are {', '.join(module.symbols)}" if module.symbols else "all of the model's are fixed"
        raise Error(
            f"cannot stream along {along!r}{suggestion(along, module.symbols)}: it must name a size of the inputs, "
            f"and {choice}; export the model with a dynamic time axis, and do not fix that with shapes"
        )
    if module.main.found:
        raise Error(f"cannot stream along {along}: the data decides a size in this model; stream the part before that")
    # An empty sequence needs no case of its own, since it gives no results and leaves every state alone.
    whole = Sizes([*module.constraints, Constraint(dims.symbol(along), ">=", 1)])
    module = fold(simplify(fold(count_loops(release_stops(inline(replace(module, constraints=whole.constraints)))))))
    try:
        return _stream(dce(module), along, carry)
    except Unstreamable as refusal:
        subject = f"{described(refusal.node)} " if refusal.node else ""
        raise Error(f"cannot stream along {along}: {subject}{refusal}") from None


def with_full_blocks(module: Module) -> Module:
    """Makes the module for one block compute every tick that it has room for, so that its calls can share their work.

    It changes no result. Otherwise a call computes only the ticks that it completes, a size that its state decides.
    """
    if not (rooms := module.found):
        return module

    def rule(b: Builder, node: Node, _: list[Value]) -> Sequence[Value] | None:
        return b.copy(node, [b.dim(rooms[node.binds])]) if node.binds else None

    b = Builder(Sizes(fact for fact in module.constraints if rooms.keys().isdisjoint(fact.symbols)))
    results = inline_resized(b, rewrite(module, rule).main, parameters_like(b, module.main), rooms, {})
    return dce(b.module(module.named(results)))


def _stream(module: Module, along: str, carry: Mapping[str, str]) -> Block:
    lengths = Lengths(module, along)
    while True:
        try:
            return _with_phase(module, lengths, carry)
        except TooEarly as early:
            lengths = Lengths(module, along, lengths.phase + early.steps)


def _with_phase(module: Module, lengths: Lengths, carry: Mapping[str, str]) -> Block:
    """A stream waits only if it must, since that costs some time and adds to its interface."""
    causal = None if lengths.phase else _for_blocks(module, lengths, carry, waits=False)
    # A slice that is clamped in a short sequence, and then padded, leaves more steps than came in. `flush` gives those.
    sizes = [size for y in module.outputs.values() for size in y.shape]
    if causal and lengths.stride == 1 and all(map(lengths.is_steady, sizes)):
        return causal
    try:
        block = _for_blocks(module, lengths, carry, waits=True)
    except Unstreamable:
        if causal is None:
            raise
        return causal
    assert block
    return replace(block, whole_strides=causal)


def _for_blocks(module: Module, lengths: Lengths, carry: Mapping[str, str], *, waits: bool) -> Block | None:
    """Gives None if the results of whole strides would have to wait, and may not."""
    b = Builder(Sizes(_block_constraints(module, lengths, waits)))
    memory = StreamState(b, lengths, [*module.inputs, *module.outputs], waits=waits)
    direct, finals = fed_back(module, carry)
    follower = Follower(b, memory, module.main, finals)

    inputs = {name: b.input(name, tensor) for name, tensor in module.inputs.items()}
    end = memory.end.name if waits else None
    arguments = {
        # The whole sequence sees a carried input as it was at the start.
        name: memory.latched(b, x) if name in carry and name not in direct else ends.argument(follower, x)
        for name, x in inputs.items()
    }
    results = module.named(follower.follow(list(arguments.values())))
    outputs = {name: data_of(result) for name, result in results.items()}
    fed, signals = ({name: x for name, x in each.items() if isinstance(x, Signal)} for each in (arguments, results))
    for name, source in carry.items():
        if source in signals or lengths.symbol in inputs[name].type.symbols:
            raise Unstreamable(f"carry pairs {name!r} with {source!r}, but a state cannot have a time axis")
        if name not in direct:
            outputs[source] = b.select(b.gt(memory.live, 0), outputs[source], inputs[name])
    for name, y in signals.items():
        if y.timing.outer != 1:
            raise Unstreamable(
                f"the output {name!r} holds one whole sequence after another, so its blocks would not join; "
                "give it an axis of its own for time",
                y.data.producer,
            )
    timings = [y.timing for y in signals.values()]
    if not waits and (memory.lag or any(timing.lead or timing.end for timing in timings)):
        return None

    sizes = {name: module.outputs[name].shape[y.axis] for name, y in signals.items()}
    ends.check_length(memory, map(sizes.get, module.output_names))
    stride, phase = lengths.stride, lengths.phase
    # Of the elements that one tick gives, the first has waited longest.
    waited = [(timing.rate - 1 - timing.lead) * stride // timing.rate for timing in timings]
    waited += [memory.lag * stride] if memory.lag or not timings else []
    axes = [{name: x.axis for name, x in each.items()} for each in (fed, signals)]
    pacing = Pacing(lengths.symbol, axes[0], axes[1], delay=max(max(waited) + phase, 0))
    if waits:
        counts = {name: f"{memory.prefix}count{index}" for index, name in enumerate(signals)}
        for name, y in signals.items():
            outputs[name], outputs[counts[name]] = ends.ready(follower, y, sizes[name])
        ticks = max([memory.lag, *(timing.lag for timing in timings)]) + memory.is_buffered + lengths.slack
        pacing = replace(pacing, end=end, counts=counts, flush_steps=ticks * stride + phase)
    states = {source: memory.outputs[source] for source in memory.carry.values()}
    return Block(dce(b.module(outputs | states)), {**carry, **memory.carry}, pacing)


def _block_constraints(module: Module, lengths: Lengths, waits: bool) -> list[Constraint]:
    """What the model asks of the whole sequence, it does not ask of a block."""
    kept = [x for x in module.constraints if lengths.symbol not in x.symbols]
    if waits or not lengths.strided_by:
        return kept
    count, stride = dims.symbol(lengths.symbol), lengths.stride
    origin = f"a stream in blocks of a multiple of {stride} steps, for the stride of {described(lengths.strided_by)}"
    return [*kept, Constraint(count, "==", count // stride * stride, origin)]
