"""Follows the time axis through a function, and emits the function for one block."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from lstmc.ir import Builder, Function, Kind, Node, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, SymbolicDim, splice
from lstmc.passes.streaming import picks, steps
from lstmc.passes.streaming.signals import Aggregate, Signal, SignalBuilder, Timing, Tracked, data_of, settled, unmerged
from lstmc.passes.streaming.state import StreamState, Unstreamable
from lstmc.passes.streaming.steps import DEPENDS_ON_LENGTH, line

# Like the elementwise ops, these treat all steps alike unless they work along the time axis.
_STEPWISE = {ops.TRANSPOSE, ops.BROADCAST, ops.MATMUL, ops.RANK, ops.GATHER, ops.SCATTER, *ops.FOLDS, *steps.ALONG_TIME}

_CHECKS_UNREAL_STEPS = "checks its inputs at every step, but a delayed stream also runs it on steps that do not exist"


class Follower(SignalBuilder):
    """Propagates the time axis through a function, and emits the streaming form of each node.

    `fed_back` holds the final carries that the caller's own state already brings back to their scans.
    """

    def __init__(self, b: Builder, memory: StreamState, function: Function, fed_back: Collection[Value] = ()) -> None:
        super().__init__(b, memory, function)
        self._fed_back = fed_back

    def follow(self, arguments: Sequence[Tracked]) -> list[Tracked]:
        function, ramps = self.function, picks.find_ramps(self.function, self.lengths)
        skipped, values = picks.only_for_ramps(function, ramps), dict(zip(function.params, arguments, strict=True))
        for node in (node for node in function.nodes if node not in skipped):
            try:
                with self.b.at(node.origin):
                    axes = [self.time_axis(x) for x in node.results]
                    if node in ramps:
                        values[node.result] = picks.pick(self, node, ramps[node], values.__getitem__)
                    else:
                        results = self._node(node, [values[x] for x in node.operands], axes)
                        values.update(zip(node.results, results, strict=True))
            except Unstreamable as refusal:
                if pick := self._pick_indexed_by(node):
                    raise Unstreamable(picks.COMPUTED_PICK, pick) from None
                refusal.node = refusal.node or node
                raise
        return [values[x] for x in function.results]

    def time_axis(self, value: Value) -> int | None:
        axes = [axis for axis, size in enumerate(value.shape) if self.lengths.grows(size)]
        if len(axes) > 1:
            raise Unstreamable("looks ahead: it pairs every step with every other, as attention does; use a window")
        # Padding at the end may have any width, and a concatenation checks that of any other.
        is_steady = self.lengths.is_steady if self._is_padding(value) else self.lengths.assume_steady
        if not all(is_steady(size) for axis, size in enumerate(value.shape) if axis not in axes):
            raise Unstreamable(DEPENDS_ON_LENGTH)
        return axes[0] if axes else None

    def _is_padding(self, value: Value) -> bool:
        node, users = value.producer, self.function.users
        if not node or node.op is not ops.BROADCAST or node.operands[0].rank or value in self.function.results:
            return False
        return all(user.op is ops.CONCAT and self._works_along_time(user) for user in users.get(value, ()))

    def _node(self, node: Node, operands: list[Tracked], axes: Sequence[int | None]) -> Sequence[Tracked]:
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
            is_padding = node.op is ops.BROADCAST and self._is_padding(node.result)
            if self.lengths.grows(attribute) or not (is_padding or self.lengths.assume_steady(attribute)):
                raise Unstreamable(DEPENDS_ON_LENGTH)
            return self.lengths.steady(attribute)

        attrs = {name: steady(x) for name, x in node.attrs.items() if name not in changed}
        return self.b.copy(node, operands, **attrs, **changed)

    def _timeless(self, node: Node, operands: list[Tracked]) -> Sequence[Tracked]:
        b, memory = self.b, self.memory
        if node.op is ops.DIM and self.lengths.grows(size := node.attrs["size"]):
            if not (terms := self.lengths.line(size)) or not self.lengths.is_steady(size):
                raise Unstreamable(DEPENDS_ON_LENGTH)
            so_far = b.add(b.mul(memory.total, b.dim(terms[0])), b.dim(terms[1]))
            return [Aggregate(b.select(memory.end, memory.final(size), so_far) if memory.waits else so_far, node)]
        results = self._copy(node, list(map(data_of, operands)))
        cause = next((x.cause for x in operands if isinstance(x, Aggregate)), None)
        return [Aggregate(result, cause) for result in results] if cause else results

    def _new_signal(self, node: Node, operands: list[Value], axis: int) -> Signal:
        """One that starts here: a broadcast, the positions, or a table with a row for each position."""
        b, size = self.b, node.result.shape[axis]
        # A broadcast may hold a symbolic batch on either side of time. The signal that it meets decides.
        inner = 1 if node.op not in (ops.BROADCAST, ops.IOTA) else self.lengths.symbolic_factor(size)
        rate, end = line(self, dims.exact_quotient(size, inner) or size)
        timing = Timing(rate, end, end, inner=inner)
        if node.op is ops.BROADCAST:
            return Signal(
                b.broadcast(operands[0], self._block_shape(node.result, axis, timing)), axis, timing, operands[0]
            )
        indices = self.indices(rate, timing.first, end)
        if node.op is ops.IOTA:
            if inner != 1:
                numbers = b.add(b.expand_dims(b.mul(indices, b.dim(inner)), 1), b.iota(inner))
                indices = b.reshape(numbers, (self.size(timing),))
            return Signal(indices, axis, timing)
        if node.op is not ops.SLICE or not isinstance(operands[0].shape[axis], int):
            raise Unstreamable(DEPENDS_ON_LENGTH)
        rows = b.add(b.mul(indices, node.attrs["step"]), steps.fixed(self, node.attrs["start"], size))
        return Signal(b.gather(operands[0], rows, axis), axis, timing)

    def _on_signals(self, node: Node, operands: list[Tracked], axis: int | None) -> Tracked:
        x = next(x for x in operands if isinstance(x, Signal))
        if node.op not in _STEPWISE and node.op.kind is not Kind.ELEMENTWISE and node.op is not ops.RESHAPE:
            raise Unstreamable("has no form for a block of steps; keep it out of the model that is streamed")
        if node.op in (ops.GATHER, ops.SCATTER) and self._works_along_time(node):
            raise Unstreamable(picks.COMPUTED_PICK)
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
            memory = self.memory
            is_partial = b.lt(memory.total, self.lengths.shortest)
            if memory.waits:
                is_partial = b.select(memory.end, b.eq(memory.seen, 0), b.constant(True) if memory.lag else is_partial)
            holds = b.or_(holds, is_partial)
            value = value if isinstance(value, Aggregate) else Aggregate(settled(value), condition.cause)
        elif isinstance(condition, Signal):
            holds = self.excused(condition, node.operands[0].shape[condition.axis])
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
        xs, timing = self.aligned(signals) if signals else ([], Timing(rate, end, end))
        old_finals, _ = ops.split_scan_outputs(node, node.results)
        has_finals = any(self.function.use_counts[x] for x in old_finals)
        if has_finals:
            memory.lag = max(memory.lag, timing.lag)
            if not self.lengths.is_steady(length, unless_empty=length):
                raise Unstreamable(DEPENDS_ON_LENGTH)
        if node.can_fail and (timing.lead < 0 or memory.waits):
            raise Unstreamable(_CHECKS_UNREAL_STEPS)

        states: dict[int, Value] = {}
        for index, (start, final) in enumerate(zip(starts, old_finals, strict=True)):
            if final not in self._fed_back:
                state = states[index] = memory.state(b, "carry", start.type)
                starts[index] = state if steps.is_zero(start) else memory.started_as(start, state)
            elif timing.lead > 0:
                raise Unstreamable("runs over padding before the sequence, which `carry` would repeat; leave it out")
        # The carries pass over steps before the sequence, after the last complete tick, and after the end.
        first, lead = unmerged(timing).first, timing.lead
        count, masks = rate * memory.ticks, []
        limit = memory.limit(length) if has_finals and memory.waits else None
        if lead < 0:
            masks.append(b.ge(self.indices(rate, first, first), 0))
        if memory.is_buffered:
            masks.append(b.lt(b.iota(count), b.mul(memory.live, rate)))
        if limit:
            masks.append(b.lt(self.indices(rate, first, first), limit))
        finals, ys = self._masked_scan(node, consts, starts, [b.slice(x, 0, 0, count) for x in xs], count, masks)
        for index, state in states.items():
            memory.keep(state, finals[index])
        if lead > 0:  # the next block begins with these steps, so the state is kept from before them
            masks = [b.lt(b.add(b.iota(lead), b.mul(memory.total, rate)), limit)] if limit else []
            rest = [self.after_ticks(x, 0, rate, 0, lead) for x in xs]
            finals, more = self._masked_scan(node, consts, finals, rest, lead, masks)
            ys = list(map(b.concat, zip(ys, more, strict=True)))
            if memory.is_buffered:
                places = b.add(b.iota(lead), b.mul(memory.live, rate))
                ys = [b.scatter(y, places, last) for y, last in zip(ys, more, strict=True)]
        return [*(Aggregate(final, node) for final in finals), *(Signal(y, 0, timing) for y in ys)]

    def _masked_scan(
        self, node: Node, consts: list[Value], starts: list[Value], xs: list[Value], length: Dim, masks: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        """A step for which any of `masks` is false leaves the carries alone."""
        if not masks:
            return ops.split_scan_outputs(node, self.b.copy(node, [*consts, *starts, *xs], length=length))

        def step(b: Builder, old: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
            new, ys = ops.split_scan_outputs(node, b.inline(node.attrs["body"], [*consts, *old, *row[1:]]))
            return [b.select(row[0], *pair) for pair in zip(new, old, strict=True)], ys

        return self.b.scan(step, starts, [functools.reduce(self.b.and_, masks), *xs])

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

        if node.can_fail and (timing.lead < 0 or self.memory.waits):
            raise Unstreamable(_CHECKS_UNREAL_STEPS)
        finals, ys = self.b.scan(step, starts, xs, length=node.attrs["length"], reverse=node.attrs["reverse"])
        return list(map(tracked, node.results, [*finals, *ys]))

    def _block_shape(self, whole: Value, axis: int, timing: Timing) -> dims.Shape:
        return splice(tuple(map(self.lengths.steady, whole.shape)), axis, self.size(timing))

    def _mentions_time(self, body: Function) -> bool:
        return self.lengths.symbol in body.symbols.union(*(param.type.symbols for param in body.params))
