"""Moves products that depend on no carry before their loop, where one product serves all the steps.

scan(x -> f((x @ W + h @ R) + b), xs)   becomes   scan(p -> f(p + h @ R), xs @ W + b)
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from lstmc.ir import Builder, Kind, Module, Node, Value, ops
from lstmc.ir.types import WIDE_FLOATS
from lstmc.passes.loops.hoist import hoisted
from lstmc.passes.loops.loop import Hoister, Loop, rewrite_loops
from lstmc.passes.registry import register
from lstmc.passes.remarks import remark
from lstmc.passes.subgraphs import operand_of


@register("batch")
def batch(module: Module) -> Module:
    """Run a scan's products of xs with a shared matrix before it, so that the matrix is read once.

    The work that feeds such a product moves with it, and so do its bias and other cheap ops on its result.
    Other per-step work stays, since the loop does it without storing it. It needs calls inlined. It may
    change rounding, by regrouping sums, though never those of a narrow type, which rounds each partial sum.
    """
    return rewrite_loops(module, batched)


def batched(loop: Loop, *, exact: bool = False) -> Loop:
    if not exact:
        # A part is the same in every step, or changes with the xs alone, or changes with the carries.
        split = with_joined_operands_split(loop, lambda _, part: (part in loop.invariant, part in loop.per_step))
        loop = _with_sums_regrouped(split)
    loop = hoisted(loop)
    products = _products(loop)
    if not products:
        return loop
    outside = Hoister(loop)
    nodes = outside.compute(products)
    for product in (node for node in nodes if node.op is ops.MATMUL):
        remark(product, "hoisted before its loop, for all steps at once: it needs no state")
    moved = [x for node in nodes if node.op.kind is not Kind.VIEW for x in node.results]
    return loop.supplied({value: outside.values[value] for value in moved if value in loop.per_step})


def _products(loop: Loop) -> set[Value]:
    """The per-step products, each with the chain of cheap ops that alone reads it and can join its kernel."""
    found: set[Value] = set()
    for node in loop.body.nodes:
        if node.results and node.results[0] in loop.per_step:
            extends = any(x in found and loop.sole_user(x) and x.shape == node.results[0].shape for x in node.operands)
            if node.op.kind is Kind.CONTRACTION or (extends and node.op.kind is Kind.ELEMENTWISE and node.op.cost == 1):
                found.update(node.results)
    return found


def with_joined_operands_split(loop: Loop, kind: Callable[[Node, Value], object]) -> Loop:
    """`concat(x, h) @ W` becomes `x @ W[:n] + h @ W[n:]` where `kind(product, part)` differs between x and h."""
    joins = {node: join for node in loop.body.nodes if (join := _mixed_join(loop, node, kind))}
    if not joins:
        return loop
    parts: dict[Node, list[tuple[Value, Value]]] = {}

    def rule(b: Builder, node: Node, operands: list[Value]) -> Value | None:
        if node.op is ops.CONCAT:
            parts[node] = list(zip(node.operands, operands, strict=True))
        if node not in joins:
            return None
        runs = itertools.groupby(parts[joins[node]], key=lambda pair: kind(node, pair[0]))
        lefts = [b.concat([b.cast(new, operands[0].dtype) for _, new in run], -1) for _, run in runs]
        remark(node, f"split in {len(lefts)}: its rows are joined from parts that can leave the loop separately")
        rights = b.split(operands[1], 0, [left.shape[-1] for left in lefts])
        return functools.reduce(b.add, (b.matmul(*pair, node.result.dtype) for pair in zip(lefts, rights, strict=True)))

    return loop.rewritten(rule)


def _mixed_join(loop: Loop, product: Node, kind: Callable[[Node, Value], object]) -> Node | None:
    """The concatenation that gives a product's left operand, if its parts are of different kinds."""
    if product.op is not ops.MATMUL or product.result.dtype not in WIDE_FLOATS:
        return None
    left, right = product.operands
    join = (operand_of(left, ops.CAST) or left).made_by(ops.CONCAT)
    if not join or join.attrs["axis"] != left.rank - 1:
        return None
    has_shared_matrix = right in loop.invariant and right.rank == 2
    return join if has_shared_matrix and len({kind(product, part) for part in join.operands}) > 1 else None


def _with_sums_regrouped(loop: Loop) -> Loop:
    """In a sum of several terms, add the per-step products and the invariants first."""
    products = _products(loop)
    if not products:
        return loop
    partial_sums: dict[Value, list[tuple[Value, Value]]] = {}

    def rule(b: Builder, node: Node, operands: list[Value]) -> Value | None:
        if node.op is not ops.ADD or node.result.dtype not in WIDE_FLOATS:
            return None
        terms, others = (partial_sums.pop(old, [(old, new)]) for old, new in zip(node.operands, operands, strict=True))
        terms += others
        user = loop.sole_user(node.result)
        if user and user.op is ops.ADD and user.result.shape == node.result.shape:
            partial_sums[node.result] = terms
            return None
        early = [new for old, new in terms if old in products and old.shape == node.result.shape]
        biases = [new for old, new in terms if old in loop.invariant]
        if not early or len(early) + len(biases) < 2:
            return None
        if biases:
            early.append(functools.reduce(b.add, biases))
        taken = {*early, *biases}
        return functools.reduce(b.add, [*early, *(new for _, new in terms if new not in taken)])

    return loop.rewritten(rule)
