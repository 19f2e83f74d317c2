"""Adds in float64 the long float32 sums that are made one term at a time, whose error would grow with their length.

Products and reductions need none of this, as they add in blocks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lstmc.ir import Builder, Kind, Module, Node, Value, ops
from lstmc.ir.building.rewriting import rewrite_where
from lstmc.ir.ops.reductions import LONGEST_CHAIN
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import FLOAT32, FLOAT64
from lstmc.passes.loops.accumulators import find_accumulator
from lstmc.passes.loops.loop import Loop, rewrite_loops
from lstmc.passes.registry import register
from lstmc.passes.subgraphs import source_of


@register("widen-sums")
def widen_sums(module: Module) -> Module:
    """Hold in float64 a long loop's running sums, and the table of a scatter that adds more rows than the table has.

    Gradients of small parameters and of embeddings are such sums. It should follow `fission`, which turns most running
    sums into products and reductions. It changes rounding.
    """
    lengths = (node.attrs["length"] for node in module.walk() if node.op in ops.LOOPS)
    if any(not isinstance(length, int) or length > LONGEST_CHAIN for length in lengths):
        module = rewrite_loops(module, _with_wide_sums, stopping=True)
    outermost = set(module.main.nodes)

    def rule(b: Builder, node: Node, operands: list[Value]) -> Value | None:
        table, indices, updates = operands
        count, rows = indices.type.size, table.shape[node.attrs["axis"]]
        if b.sizes.at_least(LONGEST_CHAIN, count) or b.sizes.at_least(rows, count):
            return None
        if b.sizes.at_least(LONGEST_CHAIN, _most_repeats(indices)):
            return None
        if node not in outermost and not b.sizes.at_least(count, rows):
            return None  # each step might convert a large table for the sake of a few rows
        return b.cast(b.copy(node, [b.cast(table, FLOAT64), indices, b.cast(updates, FLOAT64)])[0], FLOAT32)

    return rewrite_where(module, _is_scattered_sum, rule)


def _is_scattered_sum(node: Node) -> bool:
    return node.op is ops.SCATTER and node.attrs["add"] and node.result.dtype == FLOAT32


def _most_repeats(indices: Value) -> Dim:
    """A bound on how often one index occurs. Where windows overlap, it is their size, however many there are."""
    x = source_of(indices, ops.RESHAPE)
    copies: Dim = 1
    while (node := x.producer) and node.op in (ops.ADD, ops.SUB, ops.MUL):
        few, many = sorted(node.operands, key=lambda y: y.type.size if isinstance(y.type.size, int) else math.inf)
        if node.op is ops.MUL and (few.constant is None or not few.constant.all()):
            break
        x, copies = source_of(many, ops.RESHAPE), copies * few.type.size
    if x.constant is not None:
        return copies * int(np.unique(x.constant, return_counts=True)[1].max(initial=0))
    return copies if x.made_by(ops.IOTA) else copies * x.type.size


def _with_wide_sums(loop: Loop) -> Loop | Sequence[Value]:
    if loop.b.sizes.at_least(LONGEST_CHAIN, loop.length) or not (sums := _plain_sums(loop)):
        return loop
    init = [loop.b.cast(start, FLOAT64) if carry in sums else start for carry, start in loop.carries.items()]
    b = loop.b.detached()
    params = {x: b.input(x.name, x.type.with_dtype(FLOAT64) if x in sums else x.type) for x in loop.body.params}
    # From a sum of zero, the old body gives the step's terms alone.
    results = b.inline(loop.body, [b.zeros(x.type) if x in sums else params[x] for x in params])
    for place, carry in enumerate(loop.carries):
        if carry in sums:
            results[place] = b.add(params[carry], b.cast(results[place], FLOAT64))
    ends = replace(loop, body=b.function(results), init=init).emit()
    return [loop.b.cast(x, y.dtype) for x, y in zip(ends, loop.body.results, strict=True)]


def _plain_sums(loop: Loop) -> set[Value]:
    """The float32 carries that only add up terms. A loop over the slabs of a product is a blocked sum already."""
    floats = [carry for carry in loop.carries if carry.dtype == FLOAT32]
    sums = {carry for carry in floats if find_accumulator(loop, carry)}
    has_product = any(node.op.kind is Kind.CONTRACTION for node in loop.body.nodes)
    return set() if has_product and len(sums) == len(floats) else sums
