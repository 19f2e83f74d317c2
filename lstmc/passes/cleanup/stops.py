"""Removes what only differentiation needs."""

from __future__ import annotations

from lstmc.ir import Builder, Module, Node, Value, ops, rewrite
from lstmc.passes.registry import register


@register("release-stops")
def release_stops(module: Module) -> Module:
    """Remove every `stop_gradient` and `custom_vjp`, so that none stands in the way of a view or of another pass.

    No value changes, but gradients now flow where they were stopped, so it belongs after the last `gradient`.
    """
    if not any(node.op in (ops.STOP_GRADIENT, ops.CUSTOM_VJP) for node in module.walk()):
        return module

    def rule(b: Builder, node: Node, operands: list[Value]) -> Value | list[Value] | None:
        if node.op is ops.CUSTOM_VJP:
            return operands[: len(node.results)]
        stops_where = node.op is ops.SELECT and operands[1] is operands[2] and operands[1].shape == node.result.shape
        return operands[-1] if stops_where or node.op is ops.STOP_GRADIENT else None

    return rewrite(module, rule)
