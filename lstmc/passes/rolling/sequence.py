"""A function as the sequence of nodes that do its work.

Sources and views are left out of it. An exporter shares some between steps and repeats others, and
`x[0]`, `x[1]`, ... differ in every step, so they would hide the repetition. They count as part of an operand.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from lstmc.ir import Function, Kind, Node, Value
from lstmc.ir.structure import attrs_key


class Trace(NamedTuple):
    """Where a value comes from. Equal numbers mean equal things."""

    root: Value  # what it is a view of, or the value itself
    position: int  # of the root's producer in the sequence, or -1 for a parameter or a source
    path: int  # numbers which of that node's results the root is, and the views from there
    content: int  # numbers the value, so that equal constants, and equal views of one value, agree


def viewed(value: Value) -> Value | None:
    """The operand, if `value` is the result of a view."""
    node = value.producer
    return node.operands[0] if node and node.op.kind is Kind.VIEW else None


def action(node: Node) -> Hashable:
    """Equal for nodes that do the same to operands of the same types."""
    return node.op.name, attrs_key(node.attrs) if node.attrs else (), *[x.type for x in node.operands]


class WorkSequence:
    def __init__(self, function: Function) -> None:
        self.nodes: list[Node] = []
        self.traces: dict[Value, Trace] = {}
        self.last_use: dict[Value, int] = {}  # by root; being returned is a use after the last node
        numbers: dict[Hashable, int] = {}
        actions: list[int] = []

        def number(key: Hashable) -> int:
            return numbers.setdefault(key, len(numbers))

        for param in function.params:
            self.traces[param] = Trace(param, -1, 0, number(param))
        for node in function.nodes:
            kind = number(action(node))
            if node.op.kind is Kind.SOURCE:
                self.traces[node.result] = Trace(node.result, -1, 0, kind)
            elif node.op.kind is Kind.VIEW:
                root, position, path, content = self.traces[node.operands[0]]
                self.traces[node.result] = Trace(root, position, number((kind, path)), number((kind, content)))
            else:
                for operand in node.operands:
                    self.last_use[self.traces[operand].root] = len(self.nodes)
                for index, result in enumerate(node.results):
                    self.traces[result] = Trace(result, len(self.nodes), number(index), number(result))
                self.nodes.append(node)
                actions.append(kind)
        self.last_use.update((self.traces[result].root, len(self.nodes)) for result in function.results)
        self.actions = np.array(actions, np.int64)
