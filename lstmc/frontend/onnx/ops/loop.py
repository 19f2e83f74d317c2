"""Loop, as a scan over its trip count.

Exporters thread everything through a Loop's carries: weights, sizes, and a counter by which the body gathers
its input. Here a carry that never changes becomes an outer value, and a counter becomes a scanned range. A
Gather by a counter then becomes a scanned input (see `indexing`), so the loop is one that the passes can batch.
A sequence that the body only appends to becomes a scan output.
"""

from __future__ import annotations

from dataclasses import dataclass

from lstmc.errors import Error
from lstmc.frontend.onnx import protos
from lstmc.frontend.onnx.builder import Graph, Item, LoopState, OnnxBuilder, Rows
from lstmc.frontend.onnx.loop_analysis import check_only_appends, counter_steps, most_steps, runs_to_the_end
from lstmc.frontend.onnx.ops.control import check_carry, condition_of, inline_where, tensors
from lstmc.frontend.onnx.ops.sequences import extended
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Builder, Value
from lstmc.ir.graph import Function
from lstmc.ir.types import INT64


@operator(
    "Loop",
    sequences=True,
    limits="needs a trip count, or a limit on a counter, from constants or sizes; carries keep their shapes, "
    "and a sequence is only appended to; with scan outputs, stopping early is a run-time error",
)
def loop(
    b: OnnxBuilder, trips: Value | None = None, condition: Value | None = None, *initial: Item, body: Graph
) -> list[Item]:
    graph, count = body.proto, len(initial)
    if len(graph.input) != 2 + count or len(graph.output) < 1 + count:
        raise Error(f"its body's inputs and outputs do not fit its {count} carried values")
    steps = counter_steps(b, body, initial)
    counters = {
        index: (x, steps[index]) for index, x in enumerate(initial) if steps.get(index) and isinstance(x, Value)
    }
    moving = {index: x for index, x in enumerate(initial) if index not in steps and isinstance(x, Value)}
    growing = {index: x for index, x in enumerate(initial) if index not in steps and not isinstance(x, Value)}
    for index in growing:
        check_only_appends(graph, index)
    start = condition_of(b, condition) if condition else b.constant(True)
    length = most_steps(b, trips, condition and start, body, counters)

    inner = b.nested()
    inner.loop = state = LoopState(length)
    arguments: dict[int, Item] = dict(enumerate(initial)) | dict.fromkeys(growing, ())
    # The body's parameters are its carries, and then the scanned inputs.
    arguments |= {index: inner.input(protos.text(graph.input[2 + index].name), x.type) for index, x in moving.items()}
    state.iteration = _counter(inner, b.constant(0, INT64), 1)
    arguments |= {index: _counter(inner, *counter) for index, counter in counters.items()}
    # A body only ever sees a true condition, as it would not run otherwise.
    verdict, *results = body(inner, [state.iteration, inner.constant(True), *arguments.values()])
    proceed, *updated = tensors([verdict, *(results[index] for index in moving)])
    for (index, before), after in zip(moving.items(), updated, strict=True):
        check_carry(b, graph.input[2 + index].name, before, after)
    added = [inner.stack(items) for index in growing if isinstance(items := results[index], tuple)]
    proceed, ys = condition_of(inner, proceed), [*added, *tensors(results[count:])]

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
    for (index, sequence), y in zip(growing.items(), stacked, strict=False):
        finals[index] = extended(b, sequence, Rows(b.reshape(y, (length * y.shape[1], *y.shape[2:]))))
    return [*finals.values(), *stacked[len(growing) :]]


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
        self, b: Builder, initial: list[Value], start: Value, *, must_finish: bool
    ) -> tuple[list[Value], list[Value], Value]:
        """A scan cannot stop, so the steps after the condition fails run, and neither change nor check anything."""

        def step(b: Builder, carries: list[Value], x: list[Value]) -> tuple[list[Value], list[Value]]:
            running, *old = carries
            proceed, *results = inline_where(b, running, self.function, [*self.consts, *old, *x])
            new, ys = results[: len(old)], results[len(old) :]
            if not must_finish:
                new = [b.select(running, *pair) for pair in zip(new, old, strict=True)]
            return [b.and_(running, proceed), *new], [running, *ys]

        (_, *finals), (ran, *stacked) = b.scan(step, [start, *initial], self.state.xs)
        done = b.reduce_sum(b.cast(ran, INT64))
        if must_finish:
            done = b.check(ran, done, "condition", f"{b.origin}: the loop stops before its trip count")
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
