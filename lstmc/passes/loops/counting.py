"""Turns loops that count into scans.

while(go, i, h) { h = f(h, x[i]); i = i + 1; go = i < T }    becomes    scan(h; x[:T]) { h = f(h, row) }
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from lstmc.ir import Builder, Module, Node, Value, ops
from lstmc.ir.building.rewriting import replay
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.types import BOOL
from lstmc.passes.loops.induction import Counters, StepValues, at_step, stride_of
from lstmc.passes.loops.loop import Loop, rewrite_loops
from lstmc.passes.loops.trip_counts import UNBOUNDED, TripCount
from lstmc.passes.registry import register


@register("count-loops")
def count_loops(module: Module) -> Module:
    """Shorten each `while` whose condition limits a counter, and make it a scan if nothing else can stop it.

    A gather by a counter becomes a scanned input, which `fission` can then batch. A buffer that a scan only fills by a
    counter becomes one of its ys, and a check that holds in every step goes. It does not look into calls, so inline
    first. It changes no rounding.
    """

    def rule(loop: Loop) -> Loop | list[Value]:
        b = loop.b
        if not loop.stops or loop.reverse or not Counters(loop, {}).strides:
            return loop
        trips = TripCount(loop, {})
        length = b.sizes.simplify(functools.reduce(dims.minimum, trips.bounds(), loop.length))
        stops = trips.may_stop_before(length)
        if b.sizes.at_least(length, UNBOUNDED) or (stops and length == loop.length):
            return loop
        finals, ys = emit_counted(loop, {}, length, stops=stops)
        return [*finals, *(b.pad(y, 0, 0, b.sizes.simplify(loop.length - length)) for y in ys)]

    has_while = any(node.op is ops.WHILE for node in module.walk())
    return rewrite_loops(module, rule, stopping=True) if has_while else module


def emit_counted(
    loop: Loop, captures: Mapping[Value, Value], length: Dim, *, stops: bool
) -> tuple[list[Value], list[Value]]:
    """Emit at most `length` steps of a `while`, as a scan unless it `stops`, and return its last carries and its ys."""
    b, counters = loop.b, Counters(loop, captures)
    known = counters.values(length)
    scanned = {node: x for node in loop.body.nodes if (x := _gathered_rows(counters, known, node, length))}
    filled = {} if stops else {x: fill for x in loop.carries if (fill := _filling(counters, known, x, length))}

    def counted(b: Builder, carry: Value, steps: Value) -> Value:
        return b.add(loop.carries[carry], b.mul(b.cast(steps, carry.dtype), counters.strides[carry]))

    def step(inner: Builder, carries: list[Value], xs: list[Value]) -> tuple[list[Value], list[Value]]:
        index, own, rows = xs[0], xs[1 : 1 + len(loop.xs)], dict(zip(scanned, xs[1 + len(loop.xs) :], strict=True))
        written: dict[Value, Value] = {}

        def rule(inner: Builder, node: Node, operands: list[Value]) -> Value | None:
            if node.op is ops.CHECK and known.integer(node.operands[0]) == 1:
                return operands[1]
            if node.op is ops.SCATTER and (buffer := node.operands[0]) in filled:
                written[buffer] = inner.reshape(operands[2], splice(buffer.shape, node.attrs["axis"]))
                return operands[0]
            return inner.reshape(rows[node], node.result.shape) if node in rows else None

        pairs = zip(loop.carries, carries, strict=True)
        carries = [counted(inner, carry, index) if carry in counters.strides else x for carry, x in pairs]
        results = replay(inner, loop.body, [*loop.consts, *carries, *own], rule)
        return results[: len(carries)], [*results[len(carries) :], *(written[x] for x in filled)]

    def final(carry: Value, last: Value) -> Value:
        """A scan's last counters and flags follow from its length, so its steps need not compute them."""
        if carry in filled:
            return filled[carry].written(b, loop.carries[carry], stacks[carry])
        if carry in counters.strides:
            return counted(b, carry, b.dim(length))
        flag = known.integer(loop.following[carry]) if carry.dtype == BOOL else None
        if flag is None or not counters.is_outer(flag):
            return last
        return b.select(b.gt(b.dim(length), 0), b.gt(b.dim(at_step(flag, length - 1)), 0), loop.carries[carry])

    xs = [b.iota(length), *(b.slice(x, 0, 0, length) for x in loop.xs), *scanned.values()]
    finals, ys = b.scan(step, loop.init, xs, stops=stops)
    ys, stacks = ys[: len(loop.ys)], dict(zip(filled, ys[len(loop.ys) :], strict=True))
    return finals if stops else list(map(final, loop.carries, finals)), ys


class _Sweep(NamedTuple):
    """The positions along an axis that an index takes over the steps."""

    axis: int
    start: Dim
    stride: int

    def written(self, b: Builder, x: Value, rows: Value) -> Value:
        """Return `x` with one of `rows` at each position. The stride is 1 or -1."""
        count = rows.shape[0]
        first, rows = (self.start, rows) if self.stride > 0 else (self.start + 1 - count, b.flip(rows, 0))
        after = b.slice(x, self.axis, first + count, x.shape[self.axis] - first - count)
        parts = b.slice(x, self.axis, 0, first), b.move_axis(rows, 0, self.axis), after
        return b.concat([part for part in parts if part.shape[self.axis] != 0] or parts, self.axis)


def _sweep(counters: Counters, known: StepValues, node: Node, length: Dim) -> _Sweep | None:
    """Match a gather or a scatter whose index moves evenly through its tensor, and stays within it."""
    sizes, axis, index = counters.loop.b.sizes, node.attrs["axis"], known.integer(node.operands[1])
    if index is None or not counters.is_outer(index) or not (isinstance(stride := stride_of(index), int) and stride):
        return None
    low, high = (at_step(index, step) for step in (0, length - 1)[:: 1 if stride > 0 else -1])
    is_within = sizes.at_least(low, 0) and sizes.at_least(node.operands[0].shape[axis] - 1, high)
    return _Sweep(axis, at_step(index, 0), stride) if is_within else None


def _gathered_rows(counters: Counters, known: StepValues, node: Node, length: Dim) -> Value | None:
    """Emit all that a gather reads over the steps, if it sweeps an outer tensor."""
    if node.op is not ops.GATHER or node.operands[0] not in counters.outer:
        return None
    b, x, sweep = counters.loop.b, counters.outer[node.operands[0]], _sweep(counters, known, node, length)
    return sweep and b.move_axis(b.slice(x, sweep.axis, sweep.start, length, sweep.stride), sweep.axis, 0)


def _filling(counters: Counters, known: StepValues, carry: Value, length: Dim) -> _Sweep | None:
    """Match a carry of which each step replaces the next row, and which no step reads."""
    body, after = counters.loop.body, counters.loop.following[carry]
    node = after.made_by(ops.SCATTER)
    if not node or node.attrs["add"] or node.operands[0] is not carry:
        return None
    if body.use_counts[carry] > 1 or body.use_counts[after] > 1:
        return None
    sweep = _sweep(counters, known, node, length)
    return sweep if sweep and abs(sweep.stride) == 1 else None
