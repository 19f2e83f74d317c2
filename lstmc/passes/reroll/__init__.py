"""Repeated steps to scans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lstmc.ir import Builder, Function, Kind, Module, Node, Value, ops
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.emitting.scope import parameters_like
from lstmc.ir.graph import carry_through
from lstmc.passes.registry import register
from lstmc.passes.remarks import is_heard, remark_at
from lstmc.passes.reroll.benefit import can_stack, is_worth_rolling, objection
from lstmc.passes.reroll.runs import Run, best_runs
from lstmc.passes.reroll.sequence import WorkSequence, action, viewed
from lstmc.passes.reroll.stacking import Copies, Row, stacked_view
from lstmc.support.limits import MAX_NESTING


@register("reroll")
def reroll(module: Module) -> Module:
    """Replace a step that is written out three times or more, as calls or as plain nodes, by one scan.

        before:  h1 = f(w, h0, x1);  h2 = f(w, h1, x2);  ...
        after:   hn, hs = scan(f, consts=[w], carries=[h0], xs=[stack(x1, x2, ...)])

    What the steps share becomes a const, what each passes to the next a carry, and the rest xs. A first or last
    step that differs stays outside the loop, and so do a few layers with large weights of their own. The nodes may
    be written in any order. It changes no rounding.
    """
    return rerolled(module, is_worth_rolling)


def rerolled(module: Module, is_wanted: Callable[..., bool]) -> Module:
    """`reroll`, for the runs that pass `is_wanted(run, in_loop=...)`."""
    # Each level of nesting may gain a loop.
    if 2 * module.main.depth + 1 > MAX_NESTING:
        return module
    b = builder_for(module)
    results = _Reroller(module, is_wanted).emit(b, module.main)
    return module if results is None else b.module(module.named(results))


class _Reroller:
    def __init__(self, module: Module, is_wanted: Callable[..., bool]) -> None:
        self._is_wanted = is_wanted
        self._bodies: dict[Function, Function] = {}
        self._steps = {node.body for node in module.walk() if node.op in ops.LOOPS}

    def emit(self, b: Builder, function: Function) -> list[Value] | None:
        """Rebuild `function` in `b` and give its results, or None if it would come out the same."""
        sequence, found = self._runs(function)
        runs = {run.start: run for run in found}
        bodies = [node.body for node in sequence.nodes if node.body and node.op is not ops.FUSED]
        if not runs and all(self.body(b, body) is body for body in bodies):
            return None
        copies = Copies(b, sequence)
        copies.values.update(zip(function.params, parameters_like(b, function), strict=True))
        position = 0
        while position < len(sequence.nodes):
            node = sequence.nodes[position]
            with b.at(node.origin):
                if position in runs:
                    _Loop(self, runs[position], copies).emit()
                elif node.op is ops.CONCAT and any(sequence.traces[x].root in copies.rows for x in node.operands):
                    copies.values[node.result] = copies.concat(node.operands, node.attrs["axis"])
                else:
                    results = self.copy(b, node, [copies.get(x) for x in node.operands])
                    copies.values.update(zip(node.results, results, strict=True))
            position = runs[position].stop if position in runs else position + 1
        return [copies.get(result) for result in function.results]

    def _runs(self, function: Function) -> tuple[WorkSequence, list[Run]]:
        in_loop = function in self._steps
        refused: list[Run] = []

        def is_wanted(run: Run) -> bool:
            if not (answer := self._is_wanted(run, in_loop=in_loop)) and is_heard():
                refused.append(run)
            return answer

        sequence, runs = best_runs(function, is_wanted)
        verdicts = [(run, "rerolled into a loop: each step does the same work") for run in runs]
        # The search tries many runs over the same nodes, and the longest speaks for the others.
        for run in sorted((run for run in refused if run.sequence is sequence), key=lambda run: -run.saving):
            if all(run.stop <= other.start or other.stop <= run.start for other, _ in verdicts):
                verdicts.append((run, f"left alone: {objection(run, in_loop=in_loop)}"))
        for run, verdict in verdicts:
            remark_at(run.first_step[0].origin, f"{run.steps} like steps", verdict)
        return sequence, runs

    def copy(self, b: Builder, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        return b.copy(
            node, operands, **({"body": self.body(b, node.body)} if node.body and node.op is not ops.FUSED else {})
        )

    def body(self, outer: Builder, body: Function) -> Function:
        if body not in self._bodies:
            b = outer.detached()
            results = self.emit(b, body)
            self._bodies[body] = body if results is None else b.function(results, body.name)
        return self._bodies[body]


@dataclass(frozen=True)
class _ConstantStack:
    """A constant for each step, not yet made a parameter of the body, so that views of it can stay outside."""

    stack: Value


class _Carry(NamedTuple):
    initial: Value
    param: Value
    following: Value  # in the old graph: what the first step passes to the second


class _Loop:
    """Builds the scan for one run, with the run's first step as the pattern for its body."""

    def __init__(self, reroller: _Reroller, run: Run, outer: Copies) -> None:
        self._reroller, self._run, self._outer = reroller, run, outer
        self._inner = Copies(outer.b.nested(), run.sequence)
        self._carries: dict[tuple[int, int], _Carry] = {}
        self._stacks: dict[tuple[int, ...], Value] = {}
        self._xs: dict[Value, Value] = {}

    def emit(self) -> None:
        run, outer, inner = self._run, self._outer, self._inner
        columns = [run.columns(offset) for offset in range(run.period)]
        # The carries come first among the parameters, so all must be known before the first of the xs is made.
        carried = {c: self._carry(c) for cs in columns for c in cs if not run.is_local(c) and not run.is_outer(c)}
        finals, stacked = self._outputs()

        for node, operand_columns in zip(run.first_step, columns, strict=True):
            operands = [
                inner.get(column[0]) if run.is_local(column) else carried.get(column) or self._outer_operand(column)
                for column in operand_columns
            ]
            inner.values.update(zip(node.results, map(self._in_body, self._node(node, operands)), strict=True))

        initial = [carry.initial for carry in self._carries.values()]
        following = [carry.following for carry in self._carries.values()]
        body = inner.b.function([inner.get(value) for value in [*following, *(column[0] for column in stacked)]])
        consts = inner.b.captured
        attrs = {"consts": len(consts), "carries": len(initial), "length": run.steps, "reverse": False, "body": body}
        results = outer.b.emit(ops.SCAN, [*consts, *initial, *self._xs], attrs)
        for column in finals:
            outer.values[column[-1]] = results[following.index(column[0])]
        for column, ys in zip(stacked, results[len(initial) :], strict=True):
            outer.rows.update((value, Row(ys, step)) for step, value in enumerate(column))

    def _carry(self, column: tuple[Value, ...]) -> Value:
        """The views that every step takes of a carry, the first included, are taken within the body."""
        initial, following = column[:2]
        views: list[Node] = []
        while (first := initial.producer) and (second := following.producer) and viewed(following):
            if action(first) != action(second):
                break
            views.append(second)
            initial, following = first.operands[0], second.operands[0]
        traces = self._run.sequence.traces
        key = traces[initial].content, traces[following].content
        if key not in self._carries:
            param = self._inner.b.input(following.name, initial.type)
            self._carries[key] = _Carry(self._outer.get(initial), param, following)
        value = self._carries[key].param
        for view in reversed(views):
            (value,) = self._inner.b.copy(view, [value])
        return value

    def _outputs(self) -> tuple[list[tuple[Value, ...]], list[tuple[Value, ...]]]:
        """The results that are used after the run: those of the last step only, which are carried, and the others."""
        run, last_use = self._run, self._run.sequence.last_use
        carried = {carry.following for carry in self._carries.values()}
        finals, stacked = [], []
        for offset in range(run.period):
            for column in zip(*(node.results for node in run.copies(offset)), strict=True):
                if any(last_use.get(value, 0) >= run.stop for value in column[:-1]):
                    stacked.append(column)
                elif last_use.get(column[-1], 0) >= run.stop:
                    finals.append(column)
                    if (first := column[0]) not in carried:
                        param = self._inner.b.input(first.name, first.type)
                        self._carries[-1, len(finals)] = _Carry(self._outer.b.zeros(first.type), param, first)
        return finals, stacked

    def _outer_operand(self, column: tuple[Value, ...]) -> Value | _ConstantStack:
        traces = [self._run.sequence.traces[value] for value in column]
        key = tuple(trace.content for trace in traces)
        if len(set(key)) == 1:
            return self._outer.get(column[0])
        if key not in self._stacks:
            self._stacks[key] = self._outer.stack(column)
        stack = self._stacks[key]
        return _ConstantStack(stack) if all(trace.root.constant is not None for trace in traces) else self._x(stack)

    def _node(self, node: Node, operands: Sequence[Value | _ConstantStack]) -> Sequence[Value | _ConstantStack]:
        """A view of constants is taken of their stack, where it folds; a call is opened to reach such views."""
        stacks = [operand.stack for operand in operands if isinstance(operand, _ConstantStack)]
        if stacks and node.op.kind is Kind.VIEW and can_stack(node.result, self._run.steps):
            return [_ConstantStack(stacked_view(self._outer.b, node, stacks[0]))]
        if stacks and node.op is ops.CALL:
            return carry_through(node.attrs["body"], operands, self._node)
        return self._reroller.copy(self._inner.b, node, [self._in_body(operand) for operand in operands])

    def _in_body(self, operand: Value | _ConstantStack) -> Value:
        return operand if isinstance(operand, Value) else self._x(operand.stack)

    def _x(self, stack: Value) -> Value:
        if stack not in self._xs:
            self._xs[stack] = self._inner.b.input(stack.name, stack.type.with_shape(stack.shape[1:]))
        return self._xs[stack]
