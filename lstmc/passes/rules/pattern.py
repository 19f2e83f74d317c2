"""Finds the operands from which a pattern's function would build a given node.

Matching has two steps. The pattern's sketch, which has no types, proposes operands. The function then runs on their
types, and what it builds must equal the graph in every attribute and constant. So a pattern may use negative axes, and
its operands' shapes and types, just as any code that builds IR does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from lstmc.errors import IRError
from lstmc.ir import Builder, Function, Kind, Node, TensorType, Value, ops
from lstmc.ir.sizes import Sizes
from lstmc.ir.structure import attrs_key
from lstmc.ir.types import Array
from lstmc.passes.cleanup.known import common_element
from lstmc.passes.rules.sketch import PLACEHOLDER, Sketcher, parameter_names
from lstmc.passes.subgraphs import needed_nodes, operand_of

# Gives the elements of a value that is a constant, and None for any other.
ArrayOf: TypeAlias = Callable[[Value], Array | None]

# For each value of a pattern, the value of the graph that it stands for, or the attribute.
_Bindings: TypeAlias = dict[Value, Any]


class Match(NamedTuple):
    """`arguments` has a value or an attribute for each parameter, and `inner` the other values that were computed."""

    arguments: list[Any]
    inner: list[Value]


class Pattern:
    """A function of a builder and some operands. `attributes` says which of them stand for which attribute."""

    def __init__(self, function: Callable[..., Value]) -> None:
        self.function, self.names = function, parameter_names(function)[1:]
        b = Sketcher()
        self._params = [b.input(name, PLACEHOLDER) for name in self.names]
        result = function(b, *self._params)
        if not isinstance(result, Value) or not result.producer or not result.producer.operands:
            raise IRError("it must return the result of an op on its operands, as `lambda b, x: b.neg(x)` does")
        self.root, self.nodes = result.producer, needed_nodes(b.function([result]), [result])
        if any(node.op.kind is Kind.STRUCTURE for node in self.nodes):
            raise IRError("it cannot hold a loop or a call; lstmc.ir.rewrite can replace those")
        self.attributes = {x.name: key for node in self.nodes for key, x in node.attrs.items() if isinstance(x, Value)}
        used = {x.name for node in self.nodes for x in node.operands} | self.attributes.keys()
        if unused := [name for name in self.names if name not in used]:
            raise IRError(f"it does not use its operand {unused[0]!r}, so no match could give that a value")
        self._inner_ops = {x.producer.op for x in self.root.operands if x.producer and x.producer.operands}
        self.typed = functools.lru_cache(maxsize=256)(self._typed)

    def matches(self, node: Node, array_of: ArrayOf) -> Iterator[Match]:
        """Yields each way in which the pattern gives `node`, as commutative ops may allow several."""
        if node.op is not self.root.op or len(node.results) != 1:
            return
        if not self._inner_ops <= {x.producer.op for x in node.operands if x.producer}:
            return  # most nodes end here, which keeps rules as quick as tests written by hand
        for proposed in _Matcher(array_of, is_exact=False).node(self.root, node, {}):
            arguments = [proposed[param] for param in self._params]
            typed = self.typed(*(x.type if isinstance(x, Value) else x for x in arguments))
            if typed and (root := typed.results[0].producer):
                given = dict(zip(typed.params, (x for x in arguments if isinstance(x, Value)), strict=True))
                if (found := next(_Matcher(array_of, is_exact=True).node(root, node, given), None)) is not None:
                    yield Match(arguments, [x for own, x in found.items() if own.producer])

    def _typed(self, *arguments: Hashable) -> Function | None:
        """Builds the pattern from a type or an attribute for each parameter. Returns None if they do not suit it."""
        b = Builder(Sizes())
        try:
            operands = [b.input("", x) if isinstance(x, TensorType) else x for x in arguments]
            return b.function([self.function(b, *operands)])
        except (IRError, IndexError):  # the second is an axis that the operand's shape does not have
            return None


@dataclass(frozen=True)
class _Matcher:
    """Each method yields the bindings, extended in every way that makes its part of the pattern match."""

    array_of: ArrayOf
    is_exact: bool

    def node(self, own: Node, node: Node, bindings: _Bindings) -> Iterator[_Bindings]:
        if own.op is not node.op or len(own.operands) != len(node.operands):
            return
        if self.is_exact and not _is_same_application(own, node):
            return
        bindings = {x: node.attrs[key] for key, x in own.attrs.items() if isinstance(x, Value)} | bindings
        for operands in (node.operands, node.operands[::-1]) if node.op.commutative else (node.operands,):
            yield from self._values(own.operands, operands, bindings)

    def _values(self, own: Sequence[Value], values: Sequence[Value], bindings: _Bindings) -> Iterator[_Bindings]:
        if not own:
            yield bindings
            return
        for extended in self._value(own[0], values[0], bindings):
            yield from self._values(own[1:], values[1:], extended)

    def _value(self, own: Value, value: Value, bindings: _Bindings) -> Iterator[_Bindings]:
        if (literal := own.constant) is not None:
            if (array := self._compact(value)) is not None and (not self.is_exact or _is_same(literal, array)):
                yield bindings
        elif bindings.get(own) is value:
            yield bindings
        elif own.producer:
            if value.producer and len(value.producer.results) == 1:
                yield from self.node(own.producer, value.producer, bindings | {own: value})
        elif own not in bindings:
            yield bindings | {own: value}
        elif self._are_equal_constants(bindings[own], value):
            yield bindings

    def _compact(self, value: Value) -> Array | None:
        """Returns a constant's elements, or the scalar of which the value is a broadcast."""
        if source := operand_of(value, ops.BROADCAST):
            return None if (array := self.array_of(source)) is None else common_element(array)
        return self.array_of(value)

    def _are_equal_constants(self, first: object, second: Value) -> bool:
        if not isinstance(first, Value) or first.type != second.type:
            return False
        one, other = self._compact(first), self._compact(second)
        return one is not None and other is not None and _is_same(one, other)


def _is_same_application(own: Node, node: Node) -> bool:
    """A tensor of equal elements may stand for a number and widen the result, but only under elementwise ops."""
    if attrs_key(own.attrs) != attrs_key(node.attrs):
        return False
    return own.op.kind is Kind.ELEMENTWISE or [x.type for x in own.operands] == [x.type for x in node.operands]


def _is_same(literal: Array, array: Array) -> bool:
    """Compares bits, so 0.0 is not -0.0. A scalar equals any tensor that holds nothing else."""
    found = array if literal.ndim else common_element(array)
    return found is not None and attrs_key({"value": literal}) == attrs_key({"value": found})
