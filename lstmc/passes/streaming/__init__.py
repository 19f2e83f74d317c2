"""Derives a stream from a module that takes whole sequences.

    (x[T], ...) -> y[T]    becomes    (x[T], ..., state) -> (y[T], next state)

The state is each forward scan's carry, each causal window's history and, where it matters, the position.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from lstmc.errors import Error, suggestion
from lstmc.ir import Builder, Module, Value
from lstmc.ir.shapes import dims
from lstmc.ir.sizes import Constraint, Sizes
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.cleanup.fold import fold
from lstmc.passes.cleanup.inline import inline
from lstmc.passes.cleanup.stops import release_stops
from lstmc.passes.loops.counting import count_loops
from lstmc.passes.simplify import simplify
from lstmc.passes.streaming import steps
from lstmc.passes.streaming.feedback import fed_back
from lstmc.passes.streaming.following import Follower
from lstmc.passes.streaming.lengths import Lengths
from lstmc.passes.streaming.signals import Signal, StreamState, Timing, Tracked, Unstreamable, data_of, described


def derive_stream(module: Module, along: str, carry: Mapping[str, str]) -> tuple[Module, dict[str, str]]:
    """The module for one block of the symbol `along`, and `carry` with the derived state added.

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
        return _for_blocks(dce(module), along, carry)
    except Unstreamable as refusal:
        subject = f"{described(refusal.node)} " if refusal.node else ""
        raise Error(f"cannot stream along {along}: {subject}{refusal}") from None


def _for_blocks(module: Module, along: str, carry: Mapping[str, str]) -> tuple[Module, dict[str, str]]:
    lengths = Lengths(module, along)
    b = Builder(Sizes(_block_constraints(module, lengths)))
    memory = StreamState(b, lengths, [*module.inputs, *module.outputs])
    direct, finals = fed_back(module, carry)
    follower = Follower(b, memory, module.main, finals)

    inputs = {name: b.input(name, tensor) for name, tensor in module.inputs.items()}
    arguments = [
        # The whole sequence sees a carried input as it was at the start.
        memory.latched(b, x) if name in carry and name not in direct else _argument(follower, x)
        for name, x in inputs.items()
    ]
    results = dict(zip(module.output_names, follower.follow(arguments), strict=True))
    outputs = {name: _output(name, result) for name, result in results.items()}
    for name, source in carry.items():
        if isinstance(results[source], Signal) or along in dims.symbols(inputs[name].type.size):
            raise Unstreamable(f"carry pairs {name!r} with {source!r}, but a state cannot have a time axis")
        if name not in direct:
            outputs[source] = b.select(b.gt(b.dim(memory.ticks), 0), outputs[source], inputs[name])
    if longest := lengths.longest:
        message = f"the model takes at most {longest * lengths.stride} steps of {along}; reset the stream"
        b.check(b.le(memory.total, longest), memory.total, "length", message)
    states = {source: memory.outputs[source] for source in memory.carry.values()}
    return dce(b.module(outputs | states)), {**carry, **memory.carry}


def _block_constraints(module: Module, lengths: Lengths) -> list[Constraint]:
    """What the model asks of the whole sequence, it does not ask of a block."""
    kept = [x for x in module.constraints if lengths.symbol not in dims.symbols(x.left - x.right)]
    if not lengths.strided_by:
        return kept
    count, stride = dims.symbol(lengths.symbol), lengths.stride
    origin = f"a stream in blocks of a multiple of {stride} steps, for the stride of {described(lengths.strided_by)}"
    return [*kept, Constraint(count, "==", count // stride * stride, origin)]


def _argument(follower: Follower, x: Value) -> Tracked:
    lengths = follower.lengths
    axes = [axis for axis, size in enumerate(x.shape) if lengths.symbol in dims.symbols(size)]
    if not axes:
        return x
    match lengths.line(x.shape[axes[0]]):
        case (int(rate), 0) if rate > 0 and len(axes) == 1 and lengths.is_steady(x.shape[axes[0]]):
            timing = Timing(rate)
            return Signal(follower.b.slice(x, axes[0], 0, follower.size(timing)), axes[0], timing)
    raise Unstreamable(
        f"the input {x.name!r} is {x.type}, which cannot be cut into blocks; "
        f"an input may have one axis of {lengths.symbol}, or of a multiple of it"
    )


def _output(name: str, result: Tracked) -> Value:
    if not isinstance(result, Signal):
        return data_of(result)
    timing = result.timing
    if timing.lead < timing.end:
        raise steps.tail_error(timing)
    if timing.end:
        change, remedy = ("shorter", "pad the start") if timing.end < 0 else ("longer", "cut the end")
        raise Unstreamable(
            f"leaves the output {name!r} {change} by {abs(timing.end)}, so the first block's results would differ in "
            f"length from the others'; {remedy} by as much",
            timing.cause,
        )
    if timing.outer != 1:
        raise Unstreamable(
            f"the output {name!r} holds one whole sequence after another, so its blocks would not join; "
            "give it an axis of its own for time",
            result.data.producer,
        )
    return result.data
