"""What the rules in an op's record work from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from lstmc.errors import IRError
from lstmc.ir.emitting.emitter import Emitter
from lstmc.ir.graph import Node, Value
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
    """A request to run `node` for `length` steps at once. A `stacked` operand has a new leading axis."""

    b: Emitter
    node: Node
    operands: Sequence[Value]
    stacked: Sequence[bool]
    length: Dim

    def run(self) -> Sequence[Value]:
        """The stacked results, or none where the op has no stacked form for these operands."""
        with self.b.at(self.node.origin):
            results = self.node.op.batch(self) if self.node.op.batch else None
        return [results] if isinstance(results, Value) else results or ()

    def all_stacked(self) -> list[Value]:
        return [
            operand if stacked else self.b.broadcast(operand, (self.length, *operand.shape))
            for operand, stacked in zip(self.operands, self.stacked, strict=True)
        ]


Derivative: TypeAlias = Callable[[Backward, int], Value | None]


def expect(condition: bool, complaint: str) -> None:
    """For type rules. The builder adds the op, its operand types and the node's origin to the message."""
    if not condition:
        raise IRError(complaint)
