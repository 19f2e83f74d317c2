"""Common subexpression elimination."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from lstmc.ir import Builder, Function, Module, Node, Op, Value
from lstmc.ir.building.rewriting import replay, transform
from lstmc.ir.structure import attrs_key
from lstmc.passes.registry import register


@register("cse")
def cse(module: Module) -> Module:
    """Within each function, compute each expression once. Constants are equal if their bits are.

    Calls, groups and scans merge if their bodies have the same structure. It needs nothing, and changes no rounding.
    """
    functions = dict.fromkeys([module.main, *(node.body for node in module.walk() if node.body)])
    return transform(module, _merged) if any(map(_has_repeat, functions)) else module


def expression_key(op: Op, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Hashable:
    return op, frozenset(operands) if op.commutative else tuple(operands), attrs_key(attrs)


def _has_repeat(function: Function) -> bool:
    return len({expression_key(node.op, node.operands, node.attrs) for node in function.nodes}) < len(function.nodes)


def _merged(b: Builder, function: Function, arguments: list[Value]) -> list[Value]:
    seen: dict[Hashable, tuple[Value, ...]] = {}

    def rule(b: Builder, node: Node, operands: list[Value]) -> tuple[Value, ...]:
        key = expression_key(node.op, operands, node.attrs)
        if (results := seen.get(key)) is None:
            results = seen[key] = b.copy(node, operands)
        return results

    return replay(b, function, arguments, rule)
