"""Loop, as a plain `while` whose counters and trip count the loop passes then find.

A body's types depend on the form of each carry, and may depend on which carries count. Neither is known before the
body is read, so it is read under a guess, and again if what it then shows proves the guess wrong.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from lstmc.errors import Error, NotStatic
from lstmc.frontend.library.control import padded
from lstmc.frontend.onnx import protos
from lstmc.frontend.onnx.builder import GIVE_MAX_STEPS, GraphAttribute, LoopState, OnnxBuilder
from lstmc.frontend.onnx.items import Item
from lstmc.frontend.onnx.ops.carries import Carry
from lstmc.frontend.onnx.ops.control import check_step_results, condition_of, tensors
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Node, TensorType, Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.bounds import upper_bound
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import found_number
from lstmc.ir.types import BOOL, INT64, is_integer
from lstmc.passes.loops.counting import emit_counted
from lstmc.passes.loops.induction import STEP, Counters
from lstmc.passes.loops.loop import Loop
from lstmc.passes.loops.trip_counts import UNBOUNDED, TripCount

# A loop that collects rows has room for all its steps. If it may stop early, a longer trip count only means "no limit".
_MOST_COLLECTED = 2**20

_HAS_NO_CONDITION = "the loop has no initial condition, so runtimes disagree on whether it may stop early; give it one"


@operator(
    "Loop",
    sequences=True,
    limits="needs a trip count, a limit on a counter, or `max_steps`; a sequence that the body reads has "
    "tensors of one shape, and a tensor grows along one axis",
)
def loop(
    b: OnnxBuilder, trips: Value | None = None, condition: Value | None = None, *initial: Item, body: GraphAttribute
) -> list[Item]:
    reader = _LoopReader(b, body, condition_of(b, condition) if condition else b.constant(True), initial)
    plain, count, is_allowance = _measured(b, reader, trips, has_condition=condition is not None)
    length, stops = plain.length, count.may_stop_before(plain.length)
    finals, ys = emit_counted(plain, b.captures, length, stops=stops)

    going, done = finals[0], b.reshape(finals[1], ())
    if is_allowance:
        message = f"{b.origin}: it has not stopped after max_steps={b.max_steps}"
        done = b.check(b.not_(b.and_(going, is_allowance)), done, "condition", message)
    if stops and not condition:
        b.check(b.eq(done, b.dim(length)), done, "condition", f"{b.origin}: {_HAS_NO_CONDITION}")
    elif stops and reader.collects():
        ran = b.size_from(done, length)
        ys = [b.slice(y, 0, 0, ran) for y in ys]
    last, stacked = dict(zip(plain.carries, finals, strict=True)), iter(ys)
    carried = [reader.carries[i].final(last, stacked) if i in reader.carries else x for i, x in enumerate(initial, 1)]
    return [*carried, *stacked]


def _measured(
    b: OnnxBuilder, reader: _LoopReader, trips: Value | None, *, has_condition: bool
) -> tuple[Loop, TripCount, Value | None]:
    """Return the loop with its length, its analysis, and a flag for when that length is only `max_steps`."""
    length = provisional = b.sizes.new_found()
    facts: object = None
    is_allowance = None
    while True:
        plain, is_first = reader.read(length), facts is None
        count = TripCount(plain, b.captures)
        before, facts = facts, (reader.learn_counters(plain), count.bounds())
        if facts == before:
            break
        is_open_ended = has_condition and reader.collects() and count.may_stop_before(_MOST_COLLECTED)
        longest = _MOST_COLLECTED if is_open_ended else UNBOUNDED - 1
        longest = max(longest, b.max_steps) if isinstance(b.max_steps, int) else longest
        length, is_allowance = _length(b, trips, count if has_condition else None, longest)
        # Sizes from data are numbered in order, so a length that the data gives has to precede the body's own.
        is_earlier = all(found_number(name) < found_number(str(provisional)) for name in dims.symbols(length))
        if is_first and is_earlier and b.sizes.match(provisional, length) and not reader.has_guessed:
            break
    init = [padded(b, x, b.shape(param)) for param, x in plain.carries.items()]
    return replace(plain, length=length, init=init), count, is_allowance


class _LoopReader:
    """Reads a body into a `while`. Its values are numbered with the iteration as 0 and the carried ones from 1."""

    def __init__(self, b: OnnxBuilder, body: GraphAttribute, start: Value, initial: Sequence[Item]) -> None:
        graph = body.proto
        if len(graph.input) != 2 + len(initial) or len(graph.output) < 1 + len(initial):
            raise Error(f"its body's inputs and outputs do not fit its {len(initial)} carried values")
        # The iteration and the condition may each be declared with one axis.
        counter_shape, self._flag_shape = ((1,) * bool(x.type.tensor_type.shape.dim) for x in graph.input[:2])
        self._b, self._body, self._start, self._initial = b, body, start, [b.full(counter_shape, 0, INT64), *initial]
        # Exporters thread weights and sizes through the carries. The body needs to see those as they are.
        names = [value.name for value in (graph.input[0], *graph.input[2:])]
        changing = [i for i, name in enumerate(names) if not i or protos.source(graph, graph.output[i].name) != name]
        self.carries = {i: Carry(b, protos.text(names[i]), self._initial[i]) for i in changing}
        scalars = {i: x for i in changing if isinstance(x := self._initial[i], Value) and is_integer(x.dtype)}
        starts = {i: b.statics.integer(x) for i, x in scalars.items()}
        self._counters = {i: first + STEP for i, first in starts.items() if first is not None}
        self._problems, self.has_guessed = len(b.problems or ()), False

    def read(self, length: Dim) -> Loop:
        """Read the body until each carry has a form that holds it. At first, every known integer is taken to count."""
        while True:
            try:
                inner, results = self._step(length, {})
            except Error:
                # An empty sequence has no type to give to a step that reads it, but the first step cannot read it.
                if not any(carry.is_read and carry.start == () for carry in self.carries.values()):
                    raise
                inner, results = self._step(length, {i: self._initial[i] for i in self._counters})
            widened = [carry.widen(inner, results[1 + i]) for i, carry in self.carries.items()]
            if not any(widened):
                return self._closed(inner, results, length)

    def learn_counters(self, loop: Loop) -> dict[int, Dim]:
        """Replace the guess by the counters that the last reading has, and return them."""
        found = Counters(loop, self._b.captures).closed_forms
        self._counters = {i: found[x] for i in self._counters if (x := self.carries[i].before) in found}
        return self._counters

    def collects(self) -> bool:
        """Tell whether a result in use has rows from each step, so that its size follows the number of steps."""
        used = (index for index, is_read in enumerate(self._b.wanted, 1) if is_read)
        return any(i >= len(self._initial) or (i in self.carries and self.carries[i].appended) for i in used)

    def _step(self, length: Dim, fixed: dict[int, Item]) -> tuple[OnnxBuilder, list[Item]]:
        """Emit the body, and return the next condition, the next of each value, and the scan outputs."""
        del (self._b.problems or [])[self._problems :]
        inner = self._b.nested()
        self._going = inner.input("going", TensorType((), BOOL))
        own = {i: carry.argument(inner) for i, carry in self.carries.items()}
        inner.loop = LoopState({self.carries[i].before: x for i, x in self._counters.items()}, length)
        iteration, *carried = (dict(enumerate(self._initial)) | own | fixed).values()
        # A body only ever sees a true condition, as it would not run otherwise.
        given = self._body(inner, [iteration, inner.full(self._flag_shape, True, BOOL), *carried])
        verdict, *results = map(inner.read, given)
        self.has_guessed = inner.loop.is_consulted
        return inner, [verdict, inner.add(self.carries[0].before, 1), *results]

    def _closed(self, inner: OnnxBuilder, results: Sequence[Item], length: Dim) -> Loop:
        outputs = tensors(results[1 + len(self._initial) :])
        pairs = {self._going: (self._start, condition_of(inner, *tensors(results[:1])))}
        following = {i: carry.following(inner, results[1 + i]) for i, carry in self.carries.items()}
        so_far = inner.function([*outputs, *(x for x in following.values() if isinstance(x, Value))])
        unused: set[Node] = set()
        for i, carry in self.carries.items():
            pairs |= carry.close(inner, so_far, following[i], length, unused)
        appended = [y for carry in self.carries.values() for end in carry.appended for y in end.ys]
        body = inner.function([*(after for _, after in pairs.values()), *appended, *outputs])
        check_step_results(inner, body.results)
        params = (*body.params[: len(inner.captured)], *pairs)
        body = replace(body, params=params, nodes=tuple(node for node in body.nodes if node not in unused))
        init = [first for first, _ in pairs.values()]
        return Loop(self._b, body, inner.captured, init, [], length, reverse=False, stops=True)


def _length(b: OnnxBuilder, trips: Value | None, count: TripCount | None, longest: int) -> tuple[Dim, Value | None]:
    """Return the steps to allow, and a flag for when they are only `max_steps`. No bound over `longest` counts."""
    bounds = count.bounds() if count else []
    given = trips and b.cast(b.scalar(trips, "the trip count"), INT64)
    known = b.statics.integer(given) if given else None
    if known is not None:
        bounds.append(dims.maximum(known, 0))
    elif given and b.loop and (outer := b.by_step(given)) is not None:
        bounds.append(dims.maximum(upper_bound(outer, {str(STEP): b.loop.length - 1}), 0))
    bounds = [bound for bound in bounds if not b.sizes.at_least(bound, longest + 1)]
    most = b.sizes.simplify(functools.reduce(dims.minimum, bounds)) if bounds else None
    if given and known is None:
        given = b.maximum(given, 0)
        if most is None:
            return _length_from_data(b, given, longest)
        return b.size_from(b.minimum(given, b.dim(most)), most), None
    if most is not None:
        return most, None
    if b.max_steps is not None:
        return b.max_steps, b.constant(True)
    if not count or not (limits := list(count.bounds_from_data())):
        raise NotStatic(f"it has no bound on its trip count; {GIVE_MAX_STEPS}", max_steps=True)
    return _length_from_data(b, functools.reduce(b.minimum, limits), longest)


def _length_from_data(b: OnnxBuilder, trips: Value, longest: int) -> tuple[Dim, Value | None]:
    is_vast = b.gt(trips, longest)
    if b.max_steps is not None:
        return b.open_size(b.select(is_vast, b.dim(b.max_steps), trips), "the trip count"), is_vast
    if not b.is_given_on_entry(trips):
        return b.open_size(trips, "the trip count"), None
    message = f"{b.origin}: the trip count does not fit the other sizes of the model, or is over {longest:,}"
    return b.size_from(b.select(is_vast, -1, trips), message=f"{message} and so no bound; {GIVE_MAX_STEPS}"), None
