"""Inlining."""

from __future__ import annotations

from collections.abc import Container
from functools import cache

from lstmc.errors import IRError
from lstmc.ir import Builder, Function, Module, Node, Op, Value, ops, rewrite
from lstmc.passes.registry import register
from lstmc.support.limits import MAX_NODES

CALLS = (ops.CALL, ops.FUSED)


@register("inline")
def inline(module: Module) -> Module:
    """Replace each `call`, `fused` and `checkpoint` node by its body.

    It needs nothing, and changes no rounding.
    """
    return dissolved(module, (*CALLS, ops.CHECKPOINT))


def dissolved(module: Module, kinds: Container[Op]) -> Module:
    if not any(node.body and node.op in kinds for node in module.walk()):
        return module
    if (count := _inlined_size(module.main, kinds)) > MAX_NODES:
        raise IRError(f"inlining its calls would give the model {count:,} nodes; the limit is {MAX_NODES:,}")

    def rule(b: Builder, node: Node, operands: list[Value]) -> list[Value] | None:
        return b.inline(node.body, operands) if node.body and node.op in kinds else None

    return rewrite(module, rule)


def _inlined_size(main: Function, kinds: Container[Op]) -> int:
    """Counted before anything is built, as nested calls can multiply a small file without bound."""

    @cache
    def size(function: Function) -> int:
        return sum((node.op not in kinds) + (size(node.body) if node.body else 0) for node in function.nodes)

    return size(main)
