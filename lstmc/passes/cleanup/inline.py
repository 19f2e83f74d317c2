"""Inlining."""

from __future__ import annotations

from collections.abc import Container
from functools import cache

from lstmc.errors import IRError
from lstmc.ir import Function, Module, Node, Op, ops
from lstmc.ir.building.rewriting import rewrite_where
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
    def is_dissolved(node: Node) -> bool:
        return node.body is not None and node.op in kinds

    if any(map(is_dissolved, module.walk())) and (count := _inlined_size(module.main, kinds)) > MAX_NODES:
        raise IRError(f"inlining its calls would give the model {count:,} nodes; the limit is {MAX_NODES:,}")
    return rewrite_where(module, is_dissolved, lambda b, node, operands: b.inline(node.attrs["body"], operands))


def _inlined_size(main: Function, kinds: Container[Op]) -> int:
    """Counted before anything is built, as nested calls can multiply a small file without bound."""

    @cache
    def size(function: Function) -> int:
        return sum((node.op not in kinds) + (size(node.body) if node.body else 0) for node in function.nodes)

    return size(main)
