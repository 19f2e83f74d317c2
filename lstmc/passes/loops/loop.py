"""A scan taken apart: what the loop passes and differentiation know about one, and how they rebuild it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lstmc.errors import IRError
from lstmc.ir import Builder, Function, Kind, Module, Node, TensorType, Value, ops
from lstmc.ir.building.rewriting import Rule, replay, rewrite_where
from lstmc.ir.emitting.scope import rebuilt
from lstmc.ir.ops.buffers import versions
from lstmc.ir.shapes.dims import Dim
from lstmc.passes.remarks import remark_at
from lstmc.passes.subgraphs import copy_nodes, needed_nodes
from lstmc.support.concurrency import cached_property

# An op up to this cost is quicker to repeat than to store and load again.
_RECOMPUTED_COST = 2

_FEW_STEPS = 64


@dataclass(frozen=True, eq=False)
class Loop:
    """A scan that `b` has yet to emit. `consts`, `init` and `xs` are values of `b`; the rest are the body's."""

    b: Builder
    body: Function
    consts: Sequence[Value]
    init: Sequence[Value]
    xs: Sequence[Value]
    length: Dim
    reverse: bool
    stops: bool = False  # whether it is a `while`

    @classmethod
    def of(cls, b: Builder, scan: Node, operands: Sequence[Value]) -> Loop:
        consts, init, xs = ops.split_scan_inputs(scan, operands)
        attrs = scan.attrs
        return cls(b, attrs["body"], consts, init, xs, attrs["length"], attrs["reverse"], scan.op is ops.WHILE)

    @cached_property
    def const_params(self) -> dict[Value, Value]:
        """Each with its operand, as in `carries` and `x_params`."""
        return dict(zip(self.body.params, self.consts, strict=False))

    @cached_property
    def carries(self) -> dict[Value, Value]:
        return dict(zip(self.body.params[len(self.consts) :], self.init, strict=False))

    @cached_property
    def x_params(self) -> dict[Value, Value]:
        return dict(zip(self.body.params[len(self.consts) + len(self.init) :], self.xs, strict=True))

    @cached_property
    def following(self) -> dict[Value, Value]:
        """Each carry's value in the next step."""
        return dict(zip(self.carries, self.body.results, strict=False))

    @property
    def ys(self) -> Sequence[Value]:
        return self.body.results[len(self.init) :]

    @cached_property
    def invariant(self) -> set[Value]:
        """The values that are the same in every step. None can fail, as a loop of no steps must not."""
        found, own_sizes = set(self.const_params), self.body.found.keys()
        for node in self.body.nodes:
            is_sized_here = own_sizes and not own_sizes.isdisjoint(node.symbols)
            if not node.can_fail and not is_sized_here and found.issuperset(node.operands):
                found.update(node.results)
        return found

    @cached_property
    def per_step(self) -> set[Value]:
        """The values that vary, but depend on no carry, and can be computed for all steps at once."""
        found = set(self.x_params)
        for node in self.body.nodes:
            if all(x in found or x in self.invariant for x in node.operands) and self.can_batch(node):
                found.update(node.results)
        return found

    @cached_property
    def buffers(self) -> set[Value]:
        """The versions of each carry that a step updates by index. To stack one would take the square of its size."""
        chains = (versions(self.following[carry]) for carry in self.carries)
        updated = (x for x in chains if any(y.made_by(ops.SCATTER) for y in x))
        return {version for chain in updated if chain[-1] in self.carries for version in chain}

    def remark(self, text: str) -> None:
        remark_at(self.b.origin, f"loop of {self.length} steps", text)

    def sole_user(self, value: Value) -> Node | None:
        """The node that reads `value`, if it is read just once and is not returned."""
        users = self.body.users[value]
        return users[0] if len(users) == self.body.use_counts[value] == 1 else None

    def sources(self, value: Value) -> Sequence[Value]:
        """What one of the body's values is made from. For a carry, that is its next value in the step before."""
        return value.producer.operands if value.producer else [self.following[value]] if value in self.carries else []

    def stacked_type(self, value: Value) -> TensorType:
        return value.type.with_shape((self.length, *value.shape))

    def can_stack(self, value: Value) -> bool:
        """Whether all its steps together are within the limits on a tensor."""
        try:
            self.stacked_type(value)
        except IRError:
            return False
        return True

    @cached_property
    def _inner_lengths(self) -> set[Dim]:
        lengths = (node.attrs["length"] for node in self.body.nodes if node.op is ops.SCAN)
        return {length for length in lengths if not self.b.sizes.at_least(_FEW_STEPS, length)}

    def follows_inner_loop(self, node: Node) -> bool:
        """Whether it is a product with a row for each step of a loop in this one's body."""
        return node.op is ops.MATMUL and not self._inner_lengths.isdisjoint(node.result.shape[:-1])

    def can_batch(self, node: Node) -> bool:
        """Whether a node that varies has a form over all steps that is within the limits, and worth having."""
        stacked = [operand not in self.invariant for operand in node.operands]
        if self.follows_inner_loop(node):
            return False  # it has many rows already, and must stay beside that loop to run in chunks with it
        if not any(stacked) or not _gains_from_stacking(node, stacked):
            return False
        scratch = self.b.detached()
        try:
            operands = [
                scratch.input("", x.type if x in self.invariant else self.stacked_type(x)) for x in node.operands
            ]
            return bool(ops.Batch(scratch, node, operands, stacked, self.length).run())
        except IRError:
            return False

    def worth_stacking(self, wanted: Collection[Value], stacked: Collection[Value]) -> list[Value]:
        """What to stack, beside `stacked`, so that all of `wanted` follows by cheap ops from stacks and operands."""
        chosen = [carry for carry in self.carries if carry in wanted and carry not in stacked]
        available = {*self.invariant, *self.x_params, *stacked, *chosen}
        for node in self.body.nodes:
            is_cheap = node.op.kind in (Kind.VIEW, Kind.ELEMENTWISE) and node.op.cost <= _RECOMPUTED_COST
            if is_cheap and available.issuperset(node.operands):
                available.update(node.results)
            missing = [result for result in node.results if result in wanted and result not in available]
            chosen += missing
            available.update(missing)
        return chosen

    def rewritten(self, rule: Rule, values: dict[Value, Value] | None = None) -> Loop:
        """This loop with `rule` applied to its body, less its dead nodes. `values` gains the new parameters."""

        def fill(b: Builder, body: Function, params: list[Value]) -> list[Value]:
            if values is not None:
                values.update(zip(body.params, params, strict=True))
            return replay(b, body, params, rule)

        return replace(self, body=rebuilt(self.b, self.body, fill)).supplied({})

    def supplied(self, values: Mapping[Value, Value]) -> Loop:
        """This loop with some values passed in and not computed: as consts if invariant, and else as xs."""
        return self.part(list(self.carries), self.ys, values, must_run=set(self.body.nodes))

    def emit(self) -> list[Value]:
        """Add the scan to `b`. Gives the last carries, then the stacked ys."""
        attrs: dict[str, Any] = {"consts": len(self.consts), "carries": len(self.init), "body": self.body}
        attrs |= {"length": self.length, "reverse": self.reverse}
        return list(self.b.emit(ops.WHILE if self.stops else ops.SCAN, [*self.consts, *self.init, *self.xs], attrs))

    def part(
        self,
        carries: Sequence[Value],
        ys: Sequence[Value],
        supplied: Mapping[Value, Value],
        *,
        must_run: Container[Node],
    ) -> Loop:
        """As `supplied`, with other ys and only some carries. A check that nothing reads stays if in `must_run`."""
        outer = {**self.const_params, **self.x_params, **supplied}
        results = [*(self.following[carry] for carry in carries), *ys]
        nodes = needed_nodes(self.body, results, outer, must_run=must_run)
        read = {*results, *(operand for node in nodes for operand in node.operands)}
        consts = [value for value in outer if value in read and value in self.invariant]
        xs = [value for value in outer if value in read and value not in self.invariant]
        inner = self.b.detached()
        values = {value: inner.input(value.name, value.type) for value in (*consts, *carries, *xs)}
        copy_nodes(inner, nodes, values)
        return replace(
            self,
            body=inner.function([values[result] for result in results]),
            consts=[outer[value] for value in consts],
            init=[self.carries[carry] for carry in carries],
            xs=[outer[value] for value in xs],
        )


def _gains_from_stacking(node: Node, stacked: Sequence[bool]) -> bool:
    """Every op has a stacked form, but these would only store more than the loop does, and save nothing."""
    if node.op is ops.MATMUL:  # a shared matrix is read once for all the steps
        return not stacked[1] and node.operands[1].rank == 2
    if node.op is ops.GATHER:
        return not all(stacked)
    return node.op not in (ops.SCATTER, ops.SIZE, ops.BARRIER) and node.body is None


class Hoister:
    """Computes a body's values outside its loop: an invariant one once, and any other for all steps at once."""

    def __init__(self, loop: Loop, stacks: Mapping[Value, Value] | None = None) -> None:
        self.values = {**loop.const_params, **loop.x_params, **(stacks or {})}
        self._loop = loop

    def compute(self, wanted: Iterable[Value]) -> list[Node]:
        """Add `wanted` to `values`, and give the nodes that it took. Those that vary must pass `can_batch`."""
        loop = self._loop
        nodes = needed_nodes(loop.body, wanted, self.values)
        for node in nodes:
            stacked = [operand not in loop.invariant for operand in node.operands]
            if not any(stacked):
                copy_nodes(loop.b, [node], self.values)
                continue
            batch = ops.Batch(loop.b, node, [self.values[x] for x in node.operands], stacked, loop.length)
            self.values.update(zip(node.results, batch.run(), strict=True))
        return nodes

    def stacked(self, value: Value) -> Value:
        """A computed value with its leading axis of steps, even if it is invariant."""
        return self._loop.b.broadcast(self.values[value], (self._loop.length, *value.shape))


def emitted(outcome: Loop | Sequence[Value]) -> list[Value]:
    """The results of a rewrite that gives either a loop, or the results of the loops that it has emitted."""
    return outcome.emit() if isinstance(outcome, Loop) else list(outcome)


def rewrite_loops(module: Module, rule: Callable[[Loop], Loop | Sequence[Value]], *, stopping: bool = False) -> Module:
    """Replace each scan, innermost first, by the loop or the results that `rule` gives for it.

    With `stopping` the rule gets each `while` too. It must then keep the first carry, and work on no step ahead.
    """
    kinds = ops.LOOPS if stopping else (ops.SCAN,)

    def replace_scan(b: Builder, node: Node, operands: list[Value]) -> Sequence[Value] | None:
        loop = Loop.of(b, node, operands)
        return None if (outcome := rule(loop)) is loop else emitted(outcome)

    return rewrite_where(module, lambda node: node.op in kinds, replace_scan)
