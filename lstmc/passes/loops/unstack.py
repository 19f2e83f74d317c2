"""Writes out the loops whose steps have constant weights of their own, so that a pass can read those weights."""

from __future__ import annotations

import functools

from lstmc.ir import Builder, Kind, Module, Node, Value, ops, rewrite
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.types import Array
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.loops.unroll import unrolled
from lstmc.passes.subgraphs import source_of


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
        matrices = {source_of(x.operands[1], Kind.VIEW, ops.CAST) for x in node.body.nodes if x.op is ops.MATMUL}
        xs = ops.split_scan_inputs(node, list(zip(node.body.params, operands, strict=True)))[2]
        has_weights = any(param in matrices and elements(x) is not None for param, x in xs)
        return unrolled(b, node, operands, row) if has_weights else None

    rewritten = rewrite(module, rule)
    return module if rewritten is module else dce(rewritten)


def _elements(value: Value) -> Array | None:
    """Returns the array of a constant, or of views and casts of one, as the stack is before `fold`."""
    views = []
    while (node := value.producer) and (node.op.kind is Kind.VIEW or node.op is ops.CAST) and not node.symbols:
        views.append(node)
        value = node.operands[0]
    if (array := value.constant) is None:
        return None
    return functools.reduce(lambda x, view: Evaluator().node(view, [x])[0], reversed(views), array)
