"""Common subexpression elimination."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from lstmc.ir import Builder, Function, Module, Node, Op, Value
from lstmc.ir.building.rewriting import NewBody, builder_for, rebuild, replay
from lstmc.ir.structure import attrs_key
from lstmc.passes.registry import register


@register("cse")
def cse(module: Module) -> Module:
    """Within each function, compute each expression once. Constants are equal if their bits are.

    Calls, groups and scans merge if their bodies have the same structure. It needs nothing, and changes no rounding.
    """
    return rebuild(module, _merged, builder_for(module)) if any(map(_has_repeat, module.bodies)) else module


def expression_key(op: Op, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Hashable:
    return op, frozenset(operands) if op.commutative else tuple(operands), attrs_key(attrs) if attrs else ()


def _has_repeat(function: Function) -> bool:
    return len({expression_key(node.op, node.operands, node.attrs) for node in function.nodes}) < len(function.nodes)


def _merged(b: Builder, function: Function, arguments: list[Value], new_body: NewBody) -> list[Value]:
    seen: dict[Hashable, tuple[Value, ...]] = {}

    def rule(b: Builder, node: Node, operands: list[Value]) -> tuple[Value, ...]:
        changed = {"body": new_body(node.body)} if node.body else {}
        key = expression_key(node.op, operands, {**node.attrs, **changed})
        if (results := seen.get(key)) is None:
            results = seen[key] = b.copy(node, operands, **changed)
        return results

    return replay(b, function, arguments, rule)
