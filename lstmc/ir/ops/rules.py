"""What the rules in an op's record work from."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from lstmc.errors import IRError
from lstmc.ir.emitting.emitter import Emitter
from lstmc.ir.graph import Function, Node, Value, carry_through
from lstmc.ir.shapes.dims import Dim


@dataclass(frozen=True)
class Backward:
    """What a derivative rule works from. All values belong to the builder `b`, or can be captured by it."""

    b: Emitter
    operands: Sequence[Value]
    attrs: Mapping[str, Any]
    results: Sequence[Value]
    cotangents: Sequence[Value]  # one for each result, and zeros for one that nothing depends on
    memo: dict[str, Any] = field(default_factory=dict)  # for work that all the operands of one node share

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @property
    def cotangent(self) -> Value:
        (only,) = self.cotangents
        return only


@dataclass(frozen=True)
class Batch:
    """A request to run `node` for `length` rows at once. A `stacked` operand has a new leading axis, and one is.

    The rule's results have that axis too, except that an op with a body may leave it off one that all rows share.
    """

    b: Emitter
    node: Node
    operands: Sequence[Value]
    stacked: Sequence[bool]
    length: Dim
    bodies: dict[Hashable, Function] = field(default_factory=dict)  # so that a body with many callers stays one

    def run(self) -> Sequence[Value]:
        if self.node.op.batch is None:
            raise IRError(f"{self.node!r} has no batching rule")
        with self.b.at(self.node.origin):
            results = self.node.op.batch(self)
        return [results] if isinstance(results, Value) else results

    def copied(self, **changed_attrs: Any) -> Sequence[Value]:
        """The node again, with every operand stacked."""
        return self.b.copy(self.node, list(map(self.spread, self.operands, self.node.operands)), **changed_attrs)

    def aligned(self) -> list[Value]:
        """The operands, with axes of 1 after the rows' axis, so that they broadcast to the result as before."""
        rank = self.node.result.rank
        return [
            self.b.reshape(new, (self.length, *[1] * (rank - old.rank), *old.shape)) if stacked else new
            for old, new, stacked in zip(self.node.operands, self.operands, self.stacked, strict=True)
        ]

    def spread(self, new: Value, old: Value) -> Value:
        """`new`, which stands for `old`, with the leading axis whether or not it had one."""
        return new if new.rank > old.rank else self.b.broadcast(new, (self.length, *new.shape))

    def body(self, function: Function, stacked: Sequence[bool], spread: Sequence[bool] = ()) -> Function:
        """`function` with the `stacked` parameters stacked. Of its first results, those in `spread` must be so."""
        if (key := (function, tuple(stacked), tuple(spread))) not in self.bodies:
            inner = replace(self, b=self.b.detached())
            params = [
                inner.b.input(x.name, x.type.with_shape((self.length, *x.shape)) if is_stacked else x.type)
                for x, is_stacked in zip(function.params, stacked, strict=True)
            ]
            results = batch_function(inner.b, function, params, self.length, self.bodies)
            for index in itertools.compress(itertools.count(), spread):
                results[index] = inner.spread(results[index], function.results[index])
            self.bodies[key] = inner.b.function(results, function.name)
        return self.bodies[key]


def batch_function(
    b: Emitter,
    function: Function,
    arguments: Sequence[Value],
    length: Dim,
    bodies: dict[Hashable, Function] | None = None,
) -> list[Value]:
    """Emit `function` for `length` rows at once, by the ops' rules.

    An argument or a result is stacked if it has one axis more than in `function`. Otherwise all rows share it.
    """
    bodies = {} if bodies is None else bodies

    def step(node: Node, operands: list[Value]) -> Sequence[Value]:
        stacked = [new.rank > old.rank for new, old in zip(operands, node.operands, strict=True)]
        return Batch(b, node, operands, stacked, length, bodies).run() if any(stacked) else b.copy(node, operands)

    return carry_through(function, arguments, step)


Derivative: TypeAlias = Callable[[Backward, int], Value | None]


def expect(condition: bool, complaint: str) -> None:
    """For type rules. The builder adds the op, its operand types and the node's origin to the message."""
    if not condition:
        raise IRError(complaint)
