"""Reverse-mode differentiation of a function, from the derivative rules in the op records."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import TypeAlias

from lstmc.errors import Error, IRError
from lstmc.ir import Builder, Function, Node, Value, ops
from lstmc.ir.building.rewriting import replay
from lstmc.ir.emitting.scope import parameters_like, rebuilt
from lstmc.ir.graph import reachable
from lstmc.ir.ops.stopping import masked_body
from lstmc.ir.types import computation_dtype, is_float
from lstmc.passes.autodiff.chunking import chunk_steps, in_chunks
from lstmc.passes.autodiff.cotangents import Cotangent
from lstmc.passes.autodiff.quantised import quantised_products
from lstmc.passes.loops.batch import batched
from lstmc.passes.loops.loop import Loop, emitted
from lstmc.passes.loops.merge_products import merged
from lstmc.passes.loops.ragged import masked
from lstmc.passes.loops.streamline import streamlined
from lstmc.passes.subgraphs import copy_nodes, needed_nodes
from lstmc.support.limits import MAX_SIZE

# From the cotangents of the results to those of the arguments. None stands for zero.
Pullback: TypeAlias = Callable[[Builder, Sequence[Value | None]], list[Value | None]]


def linearize(
    b: Builder, function: Function, arguments: Sequence[Value], active: Sequence[bool]
) -> tuple[list[Value], Pullback]:
    """Emit `function` in `b`, and give its results and their pullback to the `active` float arguments.

    `pullback(b2, cotangents)` emits the backward nodes in `b2`, which is `b` or a builder nested in it. It may
    be called more than once. Both passes consist of ordinary nodes, so they can be differentiated in turn.
    """
    function = _prepared(b, function)
    results, pullback = _linearize(b, function, arguments, active)
    lost = quantised_products(function, compress(function.params, active))

    def checked_pullback(b: Builder, seeds: Sequence[Value | None]) -> list[Value | None]:
        if product := next((lost[x] for x in compress(function.results, seeds) if x in lost), None):
            raise Error(
                f"the gradient passes through a quantised product{product.origin and f' ({product.origin})'}, whose "
                "rounding has none; differentiate the float model and quantise it afterwards, or put stop_gradient "
                "after the quantised part"
            )
        return pullback(b, seeds)

    return results, checked_pullback


def _prepared(b: Builder, function: Function) -> Function:
    """`function` without calls, and with its loops optimized, since what leaves a loop leaves its reverse too."""

    def rule(inner: Builder, node: Node, operands: list[Value]) -> list[Value] | None:
        if node.body is None or node.op is ops.CUSTOM_VJP:
            return None
        if node.op is ops.CHECKPOINT:
            return list(inner.copy(node, operands, body=_prepared(b, node.body)))
        if node.op not in ops.LOOPS:
            return replay(inner, node.body, operands, rule)
        loop = Loop.of(inner, node, operands)
        if loop.stops:
            return None
        loop = replace(loop, body=_prepared(b, node.body))
        return emitted(streamlined(loop, lambda loop: batched(masked(merged(loop), for_gradient=True))))

    return rebuilt(b, function, partial(replay, rule=rule)) if function.depth else function


def _to_its_bound(loop: Loop, node: Node, active: Sequence[bool]) -> Loop:
    """The reverse of a loop needs every step's values in a stack, so a `while` runs on, with its results masked."""
    if not loop.stops:
        return loop
    if loop.length == MAX_SIZE:
        raise Error(
            f"{node.origin}: a while_loop has no gradient; use ops.scan over a fixed number of steps, with ops.where"
        )
    differentiable = {*compress(loop.body.params, active), *loop.carries}
    return replace(loop, body=_prepared(loop.b, masked_body(loop.b, node, differentiable)), stops=False)


def _linearize(
    b: Builder, function: Function, arguments: Sequence[Value], active: Sequence[bool], *, is_chunked: bool = False
) -> tuple[list[Value], Pullback]:
    """`is_chunked` says that `function` is part of a loop that has been divided, and is not to be divided again."""
    values = dict(zip(function.params, arguments, strict=True))
    varied = _reached(compress(function.params, active), lambda value: _read_into(function, value))
    varied &= _reached(function.results, _pulled_back_to)
    pullbacks: dict[Node, Pullback] = {}
    for node in function.nodes:
        operands, varies = [values[x] for x in node.operands], [x in varied for x in node.operands]
        if node.op is ops.CHECKPOINT:
            pullbacks[node] = _recomputing(node.attrs["body"], operands, varies, is_chunked)
        if node.op in ops.LOOPS and not varied.isdisjoint(node.results):
            with b.at(node.origin):
                loop = _to_its_bound(Loop.of(b, node, operands), node, varies)
                results, pullbacks[node] = _linearize_loop(loop, varies, is_chunked)
        else:
            results = list(b.copy(node, operands))
        values.update(zip(node.results, results, strict=True))
    tape = _Tape(function, values, varied, pullbacks)
    return [values[result] for result in function.results], tape.pull_back


def _recomputing(body: Function, operands: Sequence[Value], active: Sequence[bool], is_chunked: bool) -> Pullback:
    """The pullback of a checkpoint. A chunk is one loop within another, which no pass would merge with its original."""

    def pullback(b: Builder, seeds: Sequence[Value | None]) -> list[Value | None]:
        pairs = zip(operands, active, strict=True)
        arguments = [b.apply(ops.BARRIER, x) if is_active and not is_chunked else x for x, is_active in pairs]
        return _linearize(b, body, arguments, active, is_chunked=is_chunked)[1](b, seeds)

    return pullback


@dataclass(frozen=True)
class _Tape:
    """A forward pass. `values` has what was emitted for each value, and `varied` those that need a cotangent."""

    function: Function
    values: dict[Value, Value]
    varied: set[Value]
    own_pullbacks: dict[Node, Pullback]

    def pull_back(self, b: Builder, seeds: Sequence[Value | None]) -> list[Value | None]:
        cotangents = {value: Cotangent(self.values[value].type) for value in self.varied}

        def total(value: Value) -> Value | None:
            return cotangents[value].total(b) if value in cotangents else None

        def add(values: Sequence[Value], terms: Sequence[Value | None]) -> None:
            for value, term in zip(values, terms, strict=True):
                if term and value in cotangents:
                    cotangents[value].add(b, term)

        for result, seed in zip(self.function.results, seeds, strict=True):
            if seed and not b.sizes.match_types(seed.type, self.values[result].type):
                raise IRError(f"a result is {self.values[result].type}, but its cotangent is {seed.type}")
        add(self.function.results, seeds)
        for node in reversed(self.function.nodes):
            with b.at(node.origin):
                incoming = [total(result) for result in node.results]
                if not any(incoming):
                    continue
                if node in self.own_pullbacks:
                    add(node.operands, self.own_pullbacks[node](b, incoming))
                elif node.op is ops.SLICE and incoming[0] and node.attrs["step"] == 1 and node.attrs["size"] != 0:
                    cotangents[node.operands[0]].add_slice(b, incoming[0], node.attrs["axis"], node.attrs["start"])
                else:
                    add(node.operands, self._by_rule(b, node, incoming))
        return [total(param) for param in self.function.params]

    def _by_rule(self, b: Builder, node: Node, incoming: Sequence[Value | None]) -> list[Value | None]:
        if node.op.derivative is None:
            raise IRError(f"{node!r} has no derivative")
        operands = [self.values[operand] for operand in node.operands]
        results = [self.values[result] for result in node.results]
        cotangents = [given or b.zeros(result.type) for given, result in zip(incoming, results, strict=True)]
        back = ops.Backward(b, operands, node.attrs, results, cotangents)
        return [node.op.derivative(back, index) if x in self.varied else None for index, x in enumerate(node.operands)]


def _linearize_loop(loop: Loop, active: Sequence[bool], is_chunked: bool) -> tuple[list[Value], Pullback]:
    """The forward scan also stacks the residuals: those values of a step that its reverse cannot cheaply redo.

    forward:  (consts, carries, xs) -> (carries, ys, residuals)
    reverse:  (consts, (d consts, d carries), (xs, residuals, d ys)) -> ((d consts, d carries), d xs)
    """
    body = loop.body
    feeds: dict[Value, list[Value]] = {}
    for carry, following in loop.following.items():
        feeds.setdefault(following, []).append(carry)
    varied = _reached(compress(body.params, active), lambda value: [*_read_into(body, value), *feeds.get(value, ())])

    step = loop.b.detached()
    params, varies = parameters_like(step, body), [x in varied for x in body.params]
    results, pullback = _linearize(step, body, params, varies, is_chunked=is_chunked)
    # A trial with every cotangent present shows all that the reverse step can ever read.
    trial = step.nested()
    pullback(trial, [trial.input("", result.type) for result in results])
    forward = replace(loop, body=step.function(results))
    residuals = forward.worth_stacking(set(trial.captured), set(forward.ys))
    if not is_chunked and (steps := chunk_steps(loop, residuals)):
        return _linearize(loop.b, in_chunks(loop, steps), [*loop.consts, *loop.init, *loop.xs], active, is_chunked=True)
    outputs = replace(loop, body=step.function([*results, *residuals])).emit()
    stacks = dict(zip([*forward.ys, *residuals], outputs[len(loop.init) :], strict=True))
    differentiable = set(compress(forward.body.params, (param in varied for param in body.params)))
    return outputs[: len(results)], _ReverseLoop(forward, step, pullback, stacks, differentiable).emit


@dataclass(frozen=True)
class _ReverseLoop:
    """`step` is the builder of the body of `forward`, and `step_pullback` pulls back through one step."""

    forward: Loop
    step: Builder
    step_pullback: Pullback
    stacks: dict[Value, Value]
    varied_params: set[Value]

    def emit(self, b: Builder, seeds: Sequence[Value | None]) -> list[Value | None]:
        forward = self.forward
        final_seeds = dict(zip(forward.carries, seeds, strict=False))
        y_seeds = seeds[len(forward.init) :]
        useful = _reached(compress([*forward.carries, *forward.ys], seeds), forward.sources)
        carries = [carry for carry in forward.carries if carry in useful and carry in self.varied_params]

        back = self.step.nested()
        incoming = {carry: back.input("", carry.type) for carry in carries}
        rows = [back.input("", y.type) if seed else None for y, seed in zip(forward.ys, y_seeds, strict=True)]
        pulled = self.step_pullback(back, [*map(incoming.get, forward.carries), *rows])
        outgoing = dict(zip(forward.body.params, pulled, strict=True))
        consts, xs = ([x for x in params if outgoing[x]] for params in (forward.const_params, forward.x_params))
        reverse_step = back.function([outgoing[x] or back.zeros(x.type) for x in (*consts, *carries, *xs)])

        stacks = {**forward.x_params, **{x: stack for x, stack in self.stacks.items() if x not in forward.invariant}}
        redone = needed_nodes(forward.body, back.captured, stacks)
        read = {*back.captured, *(operand for node in redone for operand in node.operands)}
        stacks = {value: stack for value, stack in stacks.items() if value in read}

        def step(inner: Builder, state: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
            values = {**forward.const_params, **dict(zip(stacks, row, strict=False))}
            copy_nodes(inner, redone, values)
            arguments = [*(values[value] for value in back.captured), *state[len(consts) :], *row[len(stacks) :]]
            terms = inner.inline(reverse_step, arguments)
            totals = [
                inner.add(total, inner.cast(term, total.dtype))
                for total, term in zip(state[: len(consts)], terms, strict=False)
            ]
            return [*totals, *terms[len(consts) : len(state)]], terms[len(state) :]

        init = [b.full(const.shape, 0, computation_dtype(const.dtype)) for const in consts]
        init += [final_seeds[carry] or b.zeros(carry.type) for carry in carries]
        inputs = [*stacks.values(), *filter(None, y_seeds)]
        last, stacked = b.scan(step, init, inputs, length=forward.length, reverse=not forward.reverse)
        found = {x: b.cast(result, x.dtype) for x, result in zip((*consts, *carries, *xs), last + stacked, strict=True)}
        return [found.get(param) for param in forward.body.params]


def _read_into(function: Function, value: Value) -> list[Value]:
    return [result for user in function.users[value] if user.op is not ops.STOP_GRADIENT for result in user.results]


def _pulled_back_to(value: Value) -> Sequence[Value]:
    if (node := value.producer) is None or node.op is ops.STOP_GRADIENT:
        return []
    if node.op is ops.CUSTOM_VJP:
        return node.operands[node.attrs["outputs"] : len(node.results) + node.attrs["closed"]]
    return node.operands


def _reached(start: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]]) -> set[Value]:
    """The floats that paths of floats lead to, which are the only paths that a derivative follows."""
    return {x for x in reachable(start, lambda x: neighbours(x) if is_float(x.dtype) else ()) if is_float(x.dtype)}
