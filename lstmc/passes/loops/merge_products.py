"""Joins products that share their left operand.

x @ A, x @ B   become   split(x @ concat(A, B))
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lstmc.ir import Builder, Function, Module, Node, Value, ops, rewrite
from lstmc.ir.building.rewriting import Rule
from lstmc.passes.loops.hoist import hoisted
from lstmc.passes.loops.loop import Loop, rewrite_loops
from lstmc.passes.registry import register
from lstmc.passes.remarks import remark


@register("merge-products")
def merge_products(module: Module) -> Module:
    """Make one wide product of several with one left operand, where the right ones can be joined in advance.

    They can be if they are constant, or invariant in a loop. A wide product fills the register tiles better,
    and suits cells that are written with one matrix for each gate. It needs calls inlined and CSE done, and
    should precede `batch`. It changes no rounding.
    """
    module = rewrite_loops(module, merged)
    families = {x: family for body in module.bodies for x, family in _families(body, _has_constant_weights).items()}
    return rewrite(module, _merging(families, {})) if families else module


def merged(loop: Loop) -> Loop:
    loop = hoisted(loop)
    families = _families(loop.body, lambda product: product.operands[1] in loop.const_params)
    if not families:
        return loop
    params: dict[Value, Value] = {}
    return hoisted(loop.rewritten(_merging(families, params), params))


def _has_constant_weights(product: Node) -> bool:
    """A product over a whole sequence already has rows enough, and merging would only cost it its epilogue."""
    left, right = product.operands
    return right.constant is not None and left.rank <= 2


def _families(function: Function, is_candidate: Callable[[Node], bool]) -> dict[Node, list[Node]]:
    """For each product to be merged, all those that it merges with, itself included."""
    by_left: dict[object, list[Node]] = {}
    for node in function.nodes:
        if node.op is ops.MATMUL and node.operands[1].rank == 2 and is_candidate(node):
            by_left.setdefault((node.operands[0], node.result.dtype), []).append(node)
    families: dict[Node, list[Node]] = {}
    # A matrix joins one set of partners only, so the weights are copied once at most.
    partners: dict[Value, tuple[Value, ...]] = {}
    for family in by_left.values():
        rights = tuple(node.operands[1] for node in family)
        if len(set(rights)) == len(rights) > 1 and all(partners.get(right, rights) == rights for right in rights):
            partners.update(dict.fromkeys(rights, rights))
            families.update(dict.fromkeys(family, family))
    return families


def _merging(families: Mapping[Node, list[Node]], params: Mapping[Value, Value]) -> Rule:
    """A right operand is a constant, or one of the `params`, which map the old parameters to the new."""
    joined: dict[tuple[Value, ...], Value] = {}
    parts: dict[Node, Value] = {}

    def join(b: Builder, rights: Sequence[Value]) -> Value:
        arrays = [right.constant for right in rights if right.constant is not None]
        return b.constant(np.concatenate(arrays, 1)) if arrays else b.concat([params[right] for right in rights], 1)

    def rule(b: Builder, node: Node, operands: list[Value]) -> Value | None:
        if node in families and node not in parts:
            rights = tuple(member.operands[1] for member in families[node])
            if rights not in joined:
                joined[rights] = join(b, rights)
            remark(node, f"merged with {len(rights) - 1} more into one product: they share their left operand")
            wide = b.matmul(operands[0], joined[rights], node.result.dtype)
            parts.update(zip(families[node], b.split(wide, -1, [right.shape[1] for right in rights]), strict=True))
        return parts.get(node)

    return rule
