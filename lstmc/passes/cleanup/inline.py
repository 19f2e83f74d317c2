"""Inlining."""

from __future__ import annotations

from collections.abc import Container

from lstmc.errors import IRError
from lstmc.ir import Module, Op, ops, rewrite
from lstmc.passes.registry import register
from lstmc.passes.subgraphs import written_out
from lstmc.support.limits import MAX_NODES

CALLS = (ops.CALL, ops.FUSED)


@register("inline")
def inline(module: Module) -> Module:
    """Replace each `call`, `fused` and `checkpoint` node by its body.

    It needs nothing, and changes no rounding.
    """
    return dissolved(module, (*CALLS, ops.CHECKPOINT))


def dissolved(module: Module, kinds: Container[Op]) -> Module:
    if not any(node.op in kinds for node in module.walk()):
        return module
    # They are counted before anything is built, as nested calls can multiply a small file without bound.
    if (count := sum(copies for node, copies in written_out(module) if node.op not in kinds)) > MAX_NODES:
        raise IRError(f"inlining its calls would give the model {count:,} nodes; the limit is {MAX_NODES:,}")
    return rewrite(module, lambda b, node, xs: b.inline(node.attrs["body"], xs) if node.op in kinds else None)
