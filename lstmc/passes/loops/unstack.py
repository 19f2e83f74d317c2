"""Writes out the loops whose steps have constant weights of their own, so that a pass can read those weights."""

from __future__ import annotations

import functools

from lstmc.ir import Builder, Kind, Module, Node, Value, ops, rewrite
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.types import Array
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.loops.unroll import unrolled


def unstack_weights(module: Module) -> Module:
    """Unrolls each scan that runs over a constant stack of matrices, and makes each step's rows constants again.

    This undoes what `reroll` does to steps with their own weights. A module without such a scan is returned as it is.
    """
    elements = functools.cache(_elements)

    def rule(b: Builder, node: Node, operands: list[Value]) -> list[Value] | None:
        def row(x: Value, step: int) -> Value:
            return b.index(x, 0, step) if (stack := elements(x)) is None else b.constant(stack[step], name=x.name)

        if node.op is not ops.SCAN or not node.body:
            return None
        matrices = {_source(inner.operands[1]) for inner in node.body.nodes if inner.op is ops.MATMUL}
        xs = ops.split_scan_inputs(node, list(zip(node.body.params, operands, strict=True)))[2]
        has_weights = any(param in matrices and elements(x) is not None for param, x in xs)
        return unrolled(b, node, operands, row) if has_weights else None

    rewritten = rewrite(module, rule)
    return module if rewritten is module else dce(rewritten)


def _is_passed_through(node: Node) -> bool:
    return node.op.kind is Kind.VIEW or node.op is ops.CAST


def _source(value: Value) -> Value:
    while value.producer and _is_passed_through(value.producer):
        value = value.producer.operands[0]
    return value


def _elements(value: Value) -> Array | None:
    """Returns the array of a constant, or of views and casts of one, as the stack is before `fold`."""
    views = []
    while value.producer and _is_passed_through(value.producer) and not value.producer.symbols:
        views.append(value.producer)
        value = value.producer.operands[0]
    if (array := value.constant) is None:
        return None
    return functools.reduce(lambda x, view: Evaluator().node(view, [x])[0], reversed(views), array)
