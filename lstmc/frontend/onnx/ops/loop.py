"""Loop, as a scan over its trip count.

Exporters thread everything through a Loop's carries: weights, sizes, and a counter by which the body gathers
its input. Here a carry that never changes becomes an outer value, and a counter becomes a scanned range. A
Gather by a counter then becomes a scanned input (see `indexing`), so the loop is one that the passes can batch.
What the body adds to either end of a sequence becomes a scan output.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from lstmc.errors import Error
from lstmc.frontend.onnx import protos
from lstmc.frontend.onnx.builder import Absent, Graph, Growing, Item, LoopState, OnnxBuilder, Tensors, TensorSequence
from lstmc.frontend.onnx.loop_analysis import counter_steps, most_steps, runs_to_the_end
from lstmc.frontend.onnx.ops.control import check_carry, condition_of, fixed_among, inline_where, tensors
from lstmc.frontend.onnx.ops.sequences import extended
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Builder, Value
from lstmc.ir.graph import Function
from lstmc.ir.types import BOOL, INT64

_STOPS_EARLY = (
    "the loop stops before its trip count, which it may do only if it has an initial condition and collects no "
    "results from its steps; write them into a carried tensor of fixed size, and carry their number"
)


@operator(
    "Loop",
    sequences=True,
    limits="needs a trip count, or a limit on a counter, from constants or sizes; carries keep their shapes, "
    "and a sequence only grows at its ends; with scan outputs or a sequence in use, stopping early is a run-time error",
)
def loop(
    b: OnnxBuilder, trips: Value | None = None, condition: Value | None = None, *initial: Item, body: Graph
) -> list[Item]:
    graph, count = body.proto, len(initial)
    if len(graph.input) != 2 + count or len(graph.output) < 1 + count:
        raise Error(f"its body's inputs and outputs do not fit its {count} carried values")
    steps = counter_steps(b, body, initial)
    if any(isinstance(x, Absent) and index not in steps for index, x in enumerate(initial)):
        raise Error("a carried value starts as an empty optional; start it as a tensor, such as one of zeros")
    counters = {
        index: (x, steps[index]) for index, x in enumerate(initial) if steps.get(index) and isinstance(x, Value)
    }
    moving = {index: x for index, x in enumerate(initial) if index not in steps and isinstance(x, Value)}
    growing = {index: Growing(graph.input[2 + index]) for index in range(count) if index not in steps | moving}
    start = condition_of(b, condition) if condition else b.constant(True)
    length = most_steps(b, trips, condition and start, body, counters)

    inner = b.nested()
    inner.loop = state = LoopState(length)
    arguments: dict[int, Item] = dict(enumerate(initial)) | growing
    # The body's parameters are its carries, and then the scanned inputs.
    arguments |= {index: inner.input(protos.text(graph.input[2 + index].name), x.type) for index, x in moving.items()}
    # A body only ever sees a true condition, as it would not run otherwise. Either may be declared with one axis.
    counter_shape, condition_shape = ((1,) * bool(x.type.tensor_type.shape.dim) for x in graph.input[:2])
    iteration, going = _counter(inner, b.full(counter_shape, 0, INT64), 1), inner.full(condition_shape, True, BOOL)
    state.iteration = inner.reshape(iteration, ())
    arguments |= {index: _counter(inner, *counter) for index, counter in counters.items()}
    verdict, *results = body(inner, [iteration, going, *arguments.values()])
    proceed, *updated = tensors([verdict, *(results[index] for index in moving)])
    for (index, before), after in zip(moving.items(), updated, strict=True):
        check_carry(b, graph.input[2 + index].name, before, after)
    added = {
        (index, at_front): inner.concat(blocks)
        for index, before in growing.items()
        for at_front, blocks in zip((True, False), _additions(before, results[index]), strict=True)
        if blocks
    }
    proceed, ys = condition_of(inner, proceed), [*added.values(), *tensors(results[count:])]

    # Stopping would change the shape of a scan output. Without an initial condition, runtimes disagree on it.
    must_finish = not condition or any(
        wanted for index, wanted in enumerate(b.wanted) if index in growing or index >= count
    )
    step = _Step(inner.function([proceed, *updated, *ys]), inner.captured, state)
    if runs_to_the_end(b, state, start, proceed):
        carries, stacked, done = step.run_all(b, list(moving.values()))
    else:
        carries, stacked, done = step.run_while(b, list(moving.values()), start, must_finish=must_finish)

    finals: dict[int, Item] = dict(enumerate(initial)) | dict(zip(moving, carries, strict=True))
    finals |= {index: b.add(x, b.mul(b.cast(done, x.dtype), stride)) for index, (x, stride) in counters.items()}
    for (index, at_front), y in zip(added, stacked, strict=False):
        rows = b.reshape(b.flip(y, 0) if at_front else y, (length * y.shape[1], *y.shape[2:]))
        finals[index] = extended(b, cast(TensorSequence, finals[index]), rows, at_front=at_front)
    return [*finals.values(), *stacked[len(added) :]]


def _additions(before: Growing, after: Item) -> tuple[Tensors, Tensors]:
    if not (isinstance(after, Growing) and after.formal is before.formal):
        raise before.misuse()
    return after.front, after.back


@dataclass(frozen=True)
class _Step:
    """A loop's body, as (consts, carries, x) -> (condition, carries, y).

    Running it gives the last carries, the stacked y, and the number of steps that counted.
    """

    function: Function
    consts: list[Value]
    state: LoopState

    def run_all(self, b: Builder, initial: list[Value]) -> tuple[list[Value], list[Value], Value]:
        def step(b: Builder, carries: list[Value], x: list[Value]) -> tuple[list[Value], list[Value]]:
            _, *results = b.inline(self.function, [*self.consts, *carries, *x])
            return results[: len(carries)], results[len(carries) :]

        return *b.scan(step, initial, self.state.xs), b.dim(self.state.length)

    def run_while(
        self, b: OnnxBuilder, initial: list[Value], start: Value, *, must_finish: bool
    ) -> tuple[list[Value], list[Value], Value]:
        """A scan cannot stop, so the steps after the condition fails run, and neither change nor check anything."""
        fixed = fixed_among(b, self.consts)

        def step(b: Builder, carries: list[Value], x: list[Value]) -> tuple[list[Value], list[Value]]:
            running, *old = carries
            proceed, *results = inline_where(b, running, self.function, [*self.consts, *old, *x], fixed)
            new, ys = results[: len(old)], results[len(old) :]
            if not must_finish:
                new = [b.select(running, *pair) for pair in zip(new, old, strict=True)]
            return [b.and_(running, proceed), *new], [running, *ys]

        (_, *finals), (ran, *stacked) = b.scan(step, [start, *initial], self.state.xs)
        done = b.reduce_sum(b.cast(ran, INT64))
        if must_finish:
            done = b.check(ran, done, "condition", f"{b.origin}: {_STOPS_EARLY}")
        return finals, stacked, done


def _counter(inner: OnnxBuilder, start: Value, step: int) -> Value:
    """A scanned input that counts from `start`."""
    b, state = inner.outer, inner.loop
    assert b and state
    counts = b.reshape(b.cast(b.iota(state.length), start.dtype), (state.length, *start.shape))
    state.xs.append(b.add(b.mul(counts, step), start))
    value = inner.input("counter", start.type)
    if b.statics.contents(start) is not None:
        state.counters[value] = b.size(b.reshape(start, ()), "a counter") + step * state.index
    return value
