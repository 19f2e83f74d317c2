"""Follows the time axis through a function, and emits the function for one block."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from lstmc.ir import Builder, Function, Kind, Node, Value, ops
from lstmc.ir.graph import carry_through
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import SymbolicDim, splice
from lstmc.passes.streaming import steps
from lstmc.passes.streaming.signals import (
    Aggregate,
    Signal,
    SignalBuilder,
    StreamState,
    Timing,
    Tracked,
    Unstreamable,
    data_of,
    settled,
    unmerged,
)
from lstmc.passes.streaming.steps import DEPENDS_ON_LENGTH, line

# Like the elementwise ops, these treat all steps alike unless they work along the time axis.
_STEPWISE = {ops.TRANSPOSE, ops.BROADCAST, ops.MATMUL, ops.RANK, *ops.FOLDS, *steps.ALONG_TIME}


class Follower(SignalBuilder):
    """Propagates the time axis through a function, and emits the streaming form of each node.

    `fed_back` holds the final carries that the caller's own state already brings back to their scans.
    """

    def __init__(self, b: Builder, memory: StreamState, function: Function, fed_back: Collection[Value] = ()) -> None:
        super().__init__(b, memory, function)
        self._fed_back = fed_back

    def follow(self, arguments: Sequence[Tracked]) -> list[Tracked]:
        return carry_through(self.function, arguments, self._node)

    def time_axis(self, value: Value) -> int | None:
        axes = [axis for axis, size in enumerate(value.shape) if self.lengths.grows(size)]
        if len(axes) > 1:
            raise Unstreamable("looks ahead: it pairs every step with every other, as attention does; use a window")
        if not all(self.lengths.is_steady(size) for axis, size in enumerate(value.shape) if axis not in axes):
            raise Unstreamable(DEPENDS_ON_LENGTH)
        return axes[0] if axes else None

    def _node(self, node: Node, operands: list[Tracked]) -> Sequence[Tracked]:
        try:
            with self.b.at(node.origin):
                axes = list(map(self.time_axis, node.results))
                if node.op is ops.SCAN and self.lengths.grows(node.attrs["length"]):
                    return self._scan_over_time(node, operands)
                if node.op is ops.SCAN and self._mentions_time(node.attrs["body"]):
                    return self._scan_across_time(node, operands)
                if node.op is ops.CHECK:
                    return [self._check(node, *operands)]
                if any(isinstance(x, Signal) for x in operands):
                    return [self._on_signals(node, operands, axes[0])]
                if axes and axes[0] is not None:
                    return [self._new_signal(node, list(map(settled, operands)), axes[0])]
                return self._timeless(node, operands)
        except Unstreamable as refusal:
            if pick := self._pick_indexed_by(node):
                raise Unstreamable(steps.COMPUTED_PICK, pick) from None
            refusal.node = refusal.node or node
            raise

    def _pick_indexed_by(self, node: Node) -> Node | None:
        """The gather along time whose indices `node` works out. Flat indices use the length, but look at no step."""
        while node.op in (ops.ADD, ops.MUL) and len(users := self.function.users[node.result]) == 1:
            indices, (node,) = node.result, users
            if node.op is ops.GATHER and node.operands[1] is indices and self._works_along_time(node):
                return node
        return None

    def _copy(self, node: Node, operands: Sequence[Value], **changed: Any) -> tuple[Value, ...]:
        def steady(attribute: Any) -> Any:
            if isinstance(attribute, Function) and self._mentions_time(attribute):
                raise Unstreamable(DEPENDS_ON_LENGTH)
            if isinstance(attribute, tuple):
                return tuple(map(steady, attribute))
            if not isinstance(attribute, SymbolicDim):
                return attribute
            if self.lengths.grows(attribute) or not self.lengths.is_steady(attribute):
                raise Unstreamable(DEPENDS_ON_LENGTH)
            return self.lengths.steady(attribute)

        attrs = {name: steady(x) for name, x in node.attrs.items() if name not in changed}
        return self.b.copy(node, operands, **attrs, **changed)

    def _timeless(self, node: Node, operands: list[Tracked]) -> Sequence[Tracked]:
        b = self.b
        if node.op is ops.DIM and self.lengths.grows(size := node.attrs["size"]):
            if not (terms := self.lengths.line(size)) or not self.lengths.is_steady(size):
                raise Unstreamable(DEPENDS_ON_LENGTH)
            return [Aggregate(b.add(b.mul(self.memory.total, b.dim(terms[0])), b.dim(terms[1])), node)]
        results = self._copy(node, list(map(data_of, operands)))
        cause = next((x.cause for x in operands if isinstance(x, Aggregate)), None)
        return [Aggregate(result, cause) for result in results] if cause else results

    def _new_signal(self, node: Node, operands: list[Value], axis: int) -> Signal:
        """One that starts here: a broadcast, the positions, or a table with a row for each position."""
        b, size = self.b, node.result.shape[axis]
        if node.op is ops.BROADCAST:
            # A multiple of a symbolic batch may hold it on either side of time. The signal that it meets decides.
            rate, _ = self.lengths.line(size) or (1, 0)
            inner = 1 if isinstance(rate, int) else rate
            rate, end = line(self, dims.exact_quotient(size, inner) or size)
            timing = Timing(rate, end, end, inner=inner, cause=node if end else None)
            return Signal(
                b.broadcast(operands[0], self._block_shape(node.result, axis, timing)), axis, timing, operands[0]
            )
        rate, end = line(self, size)
        timing = Timing(rate, end, end, cause=node if end else None)
        indices = self.indices(rate, timing.first, end)
        if node.op is ops.IOTA:
            return Signal(indices, axis, timing)
        if node.op is not ops.SLICE or not isinstance(operands[0].shape[axis], int):
            raise Unstreamable(DEPENDS_ON_LENGTH)
        rows = b.add(b.mul(indices, node.attrs["step"]), steps.fixed(self, node.attrs["start"], size))
        return Signal(b.gather(operands[0], rows, axis), axis, timing)

    def _on_signals(self, node: Node, operands: list[Tracked], axis: int | None) -> Tracked:
        x = next(x for x in operands if isinstance(x, Signal))
        if node.op not in _STEPWISE and node.op.kind is not Kind.ELEMENTWISE and node.op is not ops.RESHAPE:
            raise Unstreamable("has no form for a block of steps; keep it out of the model that is streamed")
        if node.op in steps.ALONG_TIME and self._works_along_time(node):
            return steps.ALONG_TIME[node.op](self, node, operands)
        if axis is None or (node.op in (ops.MATMUL, ops.RANK) and self.lengths.grows(node.operands[0].shape[-1])):
            raise Unstreamable(
                "looks ahead: it combines all steps, as a mean or a softmax over time does; "
                "use a running value, such as a cumulative sum, or a window"
            )
        if node.op is ops.RESHAPE:
            return steps.reshape(self, node, x, axis)
        blocks, timing = self.aligned(operands)
        changed = {"shape": self._block_shape(node.result, axis, timing)} if node.op is ops.BROADCAST else {}
        return Signal(self._copy(node, blocks, **changed)[0], axis, timing)

    def _works_along_time(self, node: Node) -> bool:
        whole = node.result if node.op is ops.CONCAT else node.operands[0]
        return self.lengths.grows(whole.shape[node.attrs["axis"]])

    def _check(self, node: Node, condition: Tracked, value: Tracked) -> Tracked:
        b, holds = self.b, data_of(condition)
        if isinstance(condition, Aggregate):
            if node.attrs["code"] == "length":
                raise Unstreamable(
                    "looks ahead: it takes the length of each whole sequence; export the model without lengths, "
                    "or with its state as inputs, so that `carry` alone streams it with the lengths of each block"
                )
            holds = b.or_(holds, b.lt(self.memory.total, self.lengths.shortest))
            value = value if isinstance(value, Aggregate) else Aggregate(settled(value), condition.cause)
        elif isinstance(condition, Signal) and condition.timing.lead < 0:
            holds = b.or_(holds, b.lt(self.indices_within(condition), 0))
        (checked,) = b.copy(node, [holds, data_of(value)])
        return checked if isinstance(value, Value) else replace(value, data=checked)

    def _scan_over_time(self, node: Node, operands: list[Tracked]) -> list[Tracked]:
        b, memory, length = self.b, self.memory, node.attrs["length"]
        if node.attrs["reverse"]:
            raise Unstreamable("looks ahead: it runs backward in time; a stream takes only forward layers")
        tracked_consts, tracked_starts, signals = ops.split_scan_inputs(node, operands)
        consts, starts = list(map(settled, tracked_consts)), list(map(settled, tracked_starts))
        if self._mentions_time(node.attrs["body"]):
            raise Unstreamable(DEPENDS_ON_LENGTH)
        rate, end = line(self, length)
        xs, timing = self.aligned(signals) if signals else ([], Timing(rate, end, end, cause=node if end else None))
        old_finals, _ = ops.split_scan_outputs(node, node.results)
        if any(self.function.users[x] or x in self.function.results for x in old_finals):
            if timing.lead < timing.end:
                raise steps.tail_error(timing)
            if not self.lengths.is_steady(length, unless_empty=length):
                raise Unstreamable(DEPENDS_ON_LENGTH)

        states: dict[int, Value] = {}
        for index, (start, final) in enumerate(zip(starts, old_finals, strict=True)):
            if final not in self._fed_back:
                state = states[index] = memory.state(b, "carry", start.type)
                starts[index] = state if steps.is_zero(start) else memory.started_as(start, state)
            elif timing.lead > 0:
                raise Unstreamable("runs over padding before the sequence, which `carry` would repeat; leave it out")
        count = rate * memory.ticks
        if unmerged(timing).lead < 0:
            results = self._scan_from_zero(node, consts, starts, xs, self.indices(rate, timing.lead, timing.lead))
        else:
            results = b.copy(node, [*consts, *starts, *(b.slice(x, 0, 0, count) for x in xs)], length=count)
        finals, ys = ops.split_scan_outputs(node, results)
        for index, state in states.items():
            memory.keep(state, finals[index])
        if timing.lead > 0:  # the next block begins with these steps, so the state is kept from before them
            rest = [*consts, *finals, *(b.slice(x, 0, count, timing.lead) for x in xs)]
            finals, more = ops.split_scan_outputs(node, b.copy(node, rest, length=timing.lead))
            ys = list(map(b.concat, zip(ys, more, strict=True)))
        return [*(Aggregate(final, node) for final in finals), *(Signal(y, 0, timing) for y in ys)]

    def _scan_from_zero(
        self, node: Node, consts: list[Value], starts: list[Value], xs: list[Value], indices: Value
    ) -> tuple[Value, ...]:
        """Steps of negative index leave the carries alone."""
        if node.can_fail:
            raise Unstreamable("checks its inputs, which begin later than the model's; pad the start of them")

        def step(b: Builder, old: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
            new, ys = ops.split_scan_outputs(node, b.inline(node.attrs["body"], [*consts, *old, *row[1:]]))
            return [b.select(row[0], *pair) for pair in zip(new, old, strict=True)], ys

        finals, ys = self.b.scan(step, starts, [self.b.ge(indices, 0), *xs])
        return (*finals, *ys)

    def _scan_across_time(self, node: Node, operands: list[Tracked]) -> list[Tracked]:
        """A loop over another axis, such as frequency, for which the steps are like a batch."""
        if not any(isinstance(x, Signal) for x in operands):
            raise Unstreamable(DEPENDS_ON_LENGTH)
        body, (blocks, timing) = node.attrs["body"], self.aligned(operands)
        consts, starts, xs = ops.split_scan_inputs(node, blocks)

        def tracked(old: Value, new: Value) -> Tracked:
            return new if (axis := self.time_axis(old)) is None else Signal(new, axis, timing)

        def step(b: Builder, carries: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            inner = Follower(b, self.memory, body)
            results = inner.follow(list(map(tracked, body.params, [*consts, *carries, *rows])))
            if any(isinstance(x, Signal) and x.timing.lead < timing.lead for x in results):
                raise Unstreamable("shifts time inside a loop over another axis; write that loop's steps out")
            values = [inner.retimed(x, timing) if isinstance(x, Signal) else settled(x) for x in results]
            return ops.split_scan_outputs(node, values)

        if timing.lead < 0 and node.can_fail:
            raise Unstreamable("checks its inputs, which begin later than the model's; pad the start of them")
        finals, ys = self.b.scan(step, starts, xs, length=node.attrs["length"], reverse=node.attrs["reverse"])
        return list(map(tracked, node.results, [*finals, *ys]))

    def _block_shape(self, whole: Value, axis: int, timing: Timing) -> dims.Shape:
        return splice(tuple(map(self.lengths.steady, whole.shape)), axis, self.size(timing))

    def _mentions_time(self, body: Function) -> bool:
        nodes = list(body.walk())
        sizes = [size for x in (*body.params, *(x for node in nodes for x in node.results)) for size in x.shape]
        sizes += [x for node in nodes for x in node.attrs.values() if isinstance(x, SymbolicDim)]
        return any(self.lengths.symbol in dims.symbols(size) for size in sizes)
