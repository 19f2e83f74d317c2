"""A function as the sequence of nodes that do its work.

Sources and views are left out of it. An exporter shares some between steps and repeats others, and
`x[0]`, `x[1]`, ... differ in every step, so they would hide the repetition. They count as part of an operand.
A cast counts as a view here, because a first step's state is mostly a constant that needs none.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lstmc.ir import Function, Kind, Node, Value, ops
from lstmc.ir.structure import attrs_key
from lstmc.passes.reroll.ordering import by_demand


class Provenance(NamedTuple):
    """Where a value comes from. Equal numbers mean equal things."""

    root: Value  # what it is a view of, or the value itself
    position: int  # of the root's producer in the sequence, or -1 for a parameter or a source
    path: int  # numbers which of that node's results the root is, and the views from there
    content: int  # numbers the value, so that equal constants, and equal views of one value, agree


def viewed(value: Value) -> Value | None:
    """The operand, if `value` is the result of a view."""
    node = value.producer
    return node.operands[0] if node and (node.op.kind is Kind.VIEW or node.op is ops.CAST) else None


def action(node: Node) -> Hashable:
    """Equal for nodes that do the same to operands of the same types."""
    attrs = node.attrs
    if node.op is ops.CHECK:  # its message may name its origin, which is another node of the model in each step
        attrs = {**attrs, "message": attrs["message"].removeprefix(node.origin)}
    return node.op.name, attrs_key(attrs) if attrs else (), *[x.type for x in node.operands]


class WorkSequence:
    def __init__(self, function: Function, order: Iterable[Node] | None = None) -> None:
        self._function = function
        self._order = list(_with_flat_concatenations(function) if order is None else order)
        self.nodes: list[Node] = []
        self.traces: dict[Value, Provenance] = {}
        self.last_use: dict[Value, int] = {}  # by root; being returned is a use after the last node
        numbers: dict[Hashable, int] = {}
        actions: list[int] = []

        def number(key: Hashable) -> int:
            return numbers.setdefault(key, len(numbers))

        for param in function.params:
            self.traces[param] = Provenance(param, -1, 0, number(param))
        for node in self._order:
            kind = number(action(node))
            if node.op.kind is Kind.SOURCE:
                self.traces[node.result] = Provenance(node.result, -1, 0, kind)
            elif len(node.results) == 1 and (base := viewed(node.result)):
                root, position, path, content = self.traces[base]
                self.traces[node.result] = Provenance(root, position, number((kind, path)), number((kind, content)))
            else:
                for operand in node.operands:
                    self.last_use[self.traces[operand].root] = len(self.nodes)
                for index, result in enumerate(node.results):
                    self.traces[result] = Provenance(result, len(self.nodes), number(index), number(result))
                self.nodes.append(node)
                actions.append(kind)
        self.last_use.update((self.traces[result].root, len(self.nodes)) for result in function.results)
        self.actions = np.array(actions, np.int64)

    def reordered(self) -> WorkSequence:
        """The same work, in an order in which steps that are wired alike look alike."""
        order = by_demand(self._order, self._function.results, lambda value: self.traces[value].root)
        return WorkSequence(self._function, order)


def _with_flat_concatenations(function: Function) -> Iterator[Node]:
    """`ys = concat(ys, y)` has another type in every step, so such a chain is taken as one node at its end."""
    partial = {
        part: inner
        for node in function.nodes
        if node.op is ops.CONCAT
        for part in node.operands
        if (inner := part.made_by(ops.CONCAT)) and inner.attrs == node.attrs and function.use_counts[part] == 1
    }
    for node in function.nodes:
        if node.op is not ops.CONCAT:
            yield node
        elif node.result not in partial:
            parts, pending = [], list(node.operands)
            while pending:
                if (part := pending.pop()) in partial:
                    pending += partial[part].operands
                else:
                    parts.append(part)
            yield replace(node, operands=tuple(reversed(parts)))
