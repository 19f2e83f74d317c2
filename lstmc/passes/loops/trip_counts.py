"""Trip counts: what the exit condition of a `while` says about the number of its steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from lstmc.ir import Builder, Node, Value, ops
from lstmc.ir.building.rewriting import replay
from lstmc.ir.graph import reachable
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import Constraint, Sizes
from lstmc.ir.types import INT64, is_float
from lstmc.passes.loops.induction import Counters
from lstmc.passes.loops.loop import Hoister, Loop

# A loop with no limit is written with the largest int32 or int64 as one. Nothing near that is meant as a bound.
UNBOUNDED = 2**30


class _ExitTest(NamedTuple):
    """A comparison that holds after step n, counted from 0, while `(end - start) * sign + slack > n * stride`."""

    start: Value
    end: Value
    sign: int
    slack: Dim
    stride: int


class TripCount:
    """Takes the condition of a `while` apart into the terms that must all hold, such as `i < T` and `token != end`."""

    def __init__(self, loop: Loop, captures: Mapping[Value, Value]) -> None:
        self._loop = loop = _flattened(loop)
        self._counters = Counters(loop, captures)
        self._terms = [x for x in reachable(loop.body.results[:1], self._conjuncts) if not self._conjuncts(x)]
        self._tests = {term: test for term in self._terms if (test := self._exit_test(term))}
        self._counts = {term: n for term, test in self._tests.items() if (n := self._count(test)) is not None}

    def bounds(self) -> list[Dim]:
        """Return sizes that the number of steps cannot exceed."""
        return [0] if self._starts(False) else list(self._counts.values())

    def bounds_from_data(self) -> Iterator[Value]:
        """Emit a bound before the loop for each test whose limit only the data gives."""
        b, outside = self._loop.b, Hoister(self._loop)
        for start, end, sign, slack, stride in (x for term, x in self._tests.items() if term not in self._counts):
            outside.compute([end])
            distance = b.mul(b.sub(*(b.reshape(b.cast(x, INT64), ()) for x in (outside.values[end], start))), sign)
            yield b.maximum(b.div(b.add(distance, b.dim(slack + 2 * stride - 1)), stride), 1)

    def may_stop_before(self, length: Dim) -> bool:
        """Tell whether the loop may take fewer than `length` steps."""
        sizes, values = self._loop.b.sizes, self._counters.values(length - 1)

        def holds(term: Value) -> bool:
            return (term in self._counts and sizes.at_least(self._counts[term], length)) or values.integer(term) == 1

        goes_on = sizes.at_least(1, length) or all(map(holds, self._terms))
        return not (goes_on and self._starts(True, Constraint(length, ">=", 1)))

    def _conjuncts(self, value: Value) -> Sequence[Value]:
        """Return the conditions that `value` joins, if it is true just where they all are."""
        if (node := value.producer) and node.op in (ops.AND, ops.RESHAPE):
            return node.operands
        return (
            node.operands[:2] if node and node.op is ops.SELECT and self._counters.fixed(node.operands[2]) == 0 else ()
        )

    def _exit_test(self, term: Value) -> _ExitTest | None:
        """Match a counter that moves toward a limit which no step changes."""
        node = term.producer
        for sign in (1, -1) if node and node.op in (ops.LT, ops.LE) else ():
            assert node
            moving, end = node.operands[::sign]
            counter, offset = self._counters.split(moving)
            stride = self._counters.strides.get(counter, 0) * sign
            if stride > 0 and end in self._loop.invariant:
                return _ExitTest(self._loop.carries[counter], end, sign, (node.op is ops.LE) - offset * sign, stride)
        return None

    def _count(self, test: _ExitTest) -> Dim | None:
        statics = self._counters.statics
        start, end = statics.integer(test.start), statics.integer(test.end)
        if start is None or end is None:
            return None
        count = dims.ceil_divide((end - start) * test.sign + test.slack, test.stride) + 1
        # A comparison of floats is that of the integers, as far as the type holds the last two of them exactly.
        if is_float(test.end.dtype) and not statics.fits(end + test.sign, test.end.dtype):
            return None
        # The first step depends on the initial condition alone, which mostly tests the same limit.
        return dims.maximum(count, 0 if self._starts(False, Constraint(count, "<=", 0)) else 1)

    def _starts(self, truth: bool, *facts: Constraint) -> bool:
        """Tell whether the initial condition is proved to be `truth` wherever the facts hold."""
        start = self._counters.statics.integer(self._loop.init[0])
        sizes = Sizes(self._loop.b.sizes.constraints)
        simplify = self._loop.b.sizes.simplify
        if not all(sizes.assume(replace(fact, left=simplify(fact.left))) for fact in facts):
            return True
        return start is not None and sizes.equal(start, int(truth))


def _flattened(loop: Loop) -> Loop:
    """Make a copy to analyse, in which unchanging carries are consts and conditionals are selects."""

    def speculate(b: Builder, node: Node, operands: list[Value]) -> list[Value] | None:
        if node.op is not ops.WHILE or node.attrs["length"] != 1 or node.attrs["carries"] != 1:
            return None
        consts, (flag,), xs = ops.split_scan_inputs(node, operands)
        again, *ys = replay(b, node.attrs["body"], [*consts, flag, *(b.squeeze(x, 0) for x in xs)], speculate)
        return [b.and_(flag, again), *(b.expand_dims(b.select(flag, y, b.zeros(y.type)), 0) for y in ys)]

    inner = loop.b.nested()
    own = {x: inner.input(x.name, x.type) for x in (*loop.carries, *loop.x_params)}
    own |= {x: start for x, start in loop.carries.items() if loop.following[x] is x}
    body = inner.function(replay(inner, loop.body, [*loop.consts, *own.values()], speculate))
    return replace(loop, body=body, consts=inner.captured)
