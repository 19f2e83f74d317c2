"""A builder that simplifies each node as it is added, so that what a rule builds is simplified in turn."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from lstmc.ir import Builder, Kind, Node, Op, TensorType, Value, ops
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import Array
from lstmc.passes.cleanup.cse import expression_key
from lstmc.passes.cleanup.known import common_element, is_static
from lstmc.passes.rules.rule import Rule
from lstmc.passes.subgraphs import operand_of

# A simplification sees a node that is not in the graph yet, and gives what should stand in its place, or None.
Simplification: TypeAlias = Callable[["Simplifier", Node], Value | None]
Rules: TypeAlias = Mapping[Op | Kind, Sequence[Simplification]]

# Rules call each other through the builder. Past this depth a node is added as it is, for the next round.
_MAX_DEPTH = 12

_MAX_FOLDED_ELEMENTS = 256


class Simplifier(Builder):
    def __init__(self, sizes: Sizes, parent: Simplifier | None = None, *, rules: Rules) -> None:
        super().__init__(sizes, parent)
        self.offsets: dict[Node, list[Dim]] = {}  # where each part of a concatenation starts
        self.shared: set[Value] = set()  # read more than once, so that rebuilding one would repeat its work
        self._rules, self._outer = rules, parent
        self._rule_depth = 0
        self._expressions: dict[Hashable, tuple[Value, ...]] = {}

    def nested(self) -> Self:
        return type(self)(self.sizes, self, rules=self._rules)

    def detached(self) -> Self:
        return type(self)(self.sizes, rules=self._rules)

    def array(self, value: Value) -> Array | None:
        """The elements, if `value` is a constant here or in an enclosing scope."""
        while value in self.captures:
            value = self.captures[value]
        return value.constant

    def element(self, value: Value) -> Array | None:
        """The scalar, if `value` is a constant of equal elements, or a broadcast of one."""
        array = self.array(operand_of(value, ops.BROADCAST) or value)
        return None if array is None else common_element(array)

    def is_all(self, value: Value, number: float) -> bool:
        element = self.element(value)
        return element is not None and bool(element.item() == number)

    def apply_rule(self, node: Node, rule: Rule) -> Value | None:
        return rule.replace(self, node, self.array, self.shared)

    def _append(
        self,
        op: Op,
        operands: tuple[Value, ...],
        attrs: Mapping[str, Any],
        types: Sequence[TensorType],
        name: str | Sequence[str],
        origin: str,
    ) -> tuple[Value, ...]:
        if op is ops.CONSTANT and types[0].rank and self._outer:
            return self._outer._append(op, operands, attrs, types, name, origin)
        key = expression_key(op, operands, attrs)
        if (results := self._expressions.get(key)) is None:
            simpler = None
            has_rules = len(types) == 1 and op is not ops.CONSTANT and op.kind is not Kind.STRUCTURE
            if has_rules and self._rule_depth < _MAX_DEPTH:
                self._rule_depth += 1
                simpler = self._simpler(Node(op, operands, attrs, (Value(types[0]),), origin))
                self._rule_depth -= 1
            results = (simpler,) if simpler else super()._append(op, operands, attrs, types, name, origin)
            self._expressions[key] = results
        return results

    def _simpler(self, node: Node) -> Value | None:
        for rule in (_empty, _fold_small, *self._rules.get(node.op, ()), *self._rules.get(node.op.kind, ())):
            if simpler := rule(self, node):
                return self.broadcast(simpler, node.result.shape) if node.op.kind is Kind.ELEMENTWISE else simpler
        return None


def _empty(b: Simplifier, node: Node) -> Value | None:
    if 0 not in node.result.shape or node.can_fail or (node.op is ops.BROADCAST and node.operands[0].rank == 0):
        return None
    return b.zeros(node.result.type)


def _fold_small(b: Simplifier, node: Node) -> Value | None:
    """Rules make new constant expressions, on which further rules depend. Large ones are left to `fold`."""
    arrays = [array for operand in node.operands if (array := b.array(operand)) is not None]
    if not 0 < len(arrays) == len(node.operands) or not is_static(node) or node.can_fail:
        return None
    # `fold` chooses these two forms on purpose.
    if node.op is ops.BROADCAST or (node.op is ops.CAST and node.result.rank > 1):
        return None
    if not all(b.sizes.at_least(_MAX_FOLDED_ELEMENTS, x.type.size) for x in (*node.operands, node.result)):
        return None
    name = next((operand.name for operand in node.operands if operand.name), "")
    return b.constant(Evaluator().node(node, arrays)[0], name=name)
