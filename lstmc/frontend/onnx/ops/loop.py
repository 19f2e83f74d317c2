"""Loop, as a scan over its trip count, or as a `while` if it may stop before that.

Exporters thread everything through a Loop's carries: weights, sizes, and a counter by which the body gathers
its input. Here a carry that never changes becomes an outer value, and a counter becomes a scanned range. A
Gather by a counter then becomes a scanned input (see `indexing`), so the loop is one that the passes can batch.
What the body adds to either end of a sequence becomes a scan output, unless it reads that sequence too.
"""

from __future__ import annotations

from lstmc.errors import Error
from lstmc.frontend.onnx.builder import (
    GIVE_MAX_STEPS,
    Absent,
    Graph,
    Item,
    LoopState,
    OnnxBuilder,
    SequenceRead,
)
from lstmc.frontend.onnx.loop_analysis import (
    counter_steps,
    most_steps,
    runs_to_the_end,
    steps_from_data,
)
from lstmc.frontend.onnx.ops.carries import Carries
from lstmc.frontend.onnx.ops.control import check_step_results, condition_of, tensors
from lstmc.frontend.onnx.ops.growth import ReadSequences
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Builder, Value
from lstmc.ir.types import BOOL, INT64

_HAS_NO_CONDITION = "the loop has no initial condition, so runtimes disagree on whether it may stop early; give it one"


@operator(
    "Loop",
    sequences=True,
    limits="needs a trip count, a limit on a counter, or `max_steps`; a sequence that the body reads has "
    "tensors of one shape, and a tensor grows along one axis",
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
    start = condition_of(b, condition) if condition else b.constant(True)
    bound = most_steps(b, trips, condition and start, body, counters)
    length = b.max_steps if bound is None else bound
    if length is None and (length := steps_from_data(b, body, counters) if condition else None) is None:
        raise Error(f"it has no bound on its trip count; {GIVE_MAX_STEPS}")

    # The body is built again whenever it turns out to resize a carry, which then gets a buffer, or to read a sequence.
    resized: dict[int, int] = {}
    lists, problems = ReadSequences(b, dict(enumerate(initial))), len(b.problems or ())
    while True:
        del (b.problems or [])[problems:]
        inner = b.nested()
        inner.loop = state = LoopState(length)
        # The body's parameters are its carries, and then the scanned inputs.
        changing = {index: x for index, x in lists.initial.items() if index not in steps}
        carries = Carries(b, inner, body, changing, resized)
        # A body only ever sees a true condition, as it would not run otherwise. Either may be declared with one axis.
        counter_shape, condition_shape = ((1,) * bool(x.type.tensor_type.shape.dim) for x in graph.input[:2])
        iteration, going = _counter(inner, b.full(counter_shape, 0, INT64), 1), inner.full(condition_shape, True, BOOL)
        state.iteration = inner.reshape(iteration, ())
        arguments = dict(enumerate(initial)) | carries.arguments
        if lists.untyped:  # only the first step is tried, since it must be one that does not read them
            iteration = b.full(counter_shape, 0, INT64)
        else:
            arguments |= {index: _counter(inner, *counter) for index, counter in counters.items()}
        try:
            verdict, *results = body(inner, [iteration, going, *lists.as_sequences(arguments)])
            carries.check_growing(results, but=lists.untyped)
        except SequenceRead as read:
            lists.add(carries.index_of(read))
            continue
        if lists.learn_types(inner, results):
            continue
        results = lists.as_tensors(inner, results)
        if not (more := carries.resized(results)):
            break
        resized |= more
    pairs, additions = carries.close(results, length)
    proceed = condition_of(inner, *tensors([verdict]))
    function = inner.function([proceed, *(after for _, after in pairs), *additions, *tensors(results[count:])])
    check_step_results(inner, function.results)
    may_stop = bound is None or not runs_to_the_end(b, state, start, proceed)

    def step(b: Builder, old: list[Value], x: list[Value]) -> tuple[list[Value], list[Value]]:
        proceed, *new = b.inline(function, [*inner.captured, *old[len(own) :], *x])
        following = [proceed, b.add(old[1], 1)] if may_stop else []
        return [*following, *new[: len(pairs)]], new[len(pairs) :]

    own = [start, b.dim(0)] if may_stop else []
    last, ys = b.scan(step, [*own, *(first for first, _ in pairs)], state.xs, stops=may_stop)
    done = last[1] if may_stop else b.dim(length)
    if bound is None:
        done = b.check(b.not_(last[0]), done, "condition", f"{b.origin}: it has not stopped after max_steps={length}")
    if may_stop and not condition:
        done = b.check(b.eq(done, b.dim(length)), done, "condition", f"{b.origin}: {_HAS_NO_CONDITION}")
    elif may_stop and any(is_read for index, is_read in enumerate(b.wanted) if index >= count or carries.adds(index)):
        ran = b.size_from(done, length)
        ys = [b.slice(y, 0, 0, ran) for y in ys]

    finals = dict(enumerate(initial)) | carries.finals(last[len(own) :], ys)
    finals |= {index: b.add(x, b.mul(b.cast(done, x.dtype), stride)) for index, (x, stride) in counters.items()}
    return [*lists.as_sequences(finals), *ys[len(additions) :]]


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
