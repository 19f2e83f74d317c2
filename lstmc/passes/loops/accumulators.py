"""Carries that only add up a term from each step, and their totals as ops over all the steps at once.

sum of transpose(a[t]) @ g[t]   becomes   transpose(a as [T*B, M]) @ (g as [T*B, N])
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from lstmc.ir import Builder, Kind, Node, Value, ops
from lstmc.ir.shapes.dims import Shape
from lstmc.ir.types import WIDE_FLOATS, DType, computation_dtype, widens_exactly
from lstmc.passes.loops.loop import Hoister, Loop
from lstmc.passes.subgraphs import copy_nodes, is_zero, operand_of


@dataclass(frozen=True)
class Summand:
    """A value to be summed over the steps. `node` makes it if that op can do the summing, from `parts` stacked."""

    value: Value
    node: Node | None
    parts: tuple[Value, ...]

    @property
    def is_product(self) -> bool:
        return self.node is not None and self.node.op is ops.MATMUL

    def total(self, b: Builder, outside: Hoister, dtype: DType) -> Value:
        """`dtype` is the carry's, as the sum may overflow the type of its terms."""
        stacks = [outside.stacked(part) for part in self.parts]
        if self.node is None:
            return b.reduce_sum(b.cast(stacks[0], dtype), 0)
        with b.at(self.node.origin):
            if self.node.op is ops.REDUCE_SUM:
                return b.reduce_sum(b.cast(stacks[0], dtype), [0, *(axis + 1 for axis in self.node.attrs["axes"])])
            if self.node.op is ops.SCATTER:
                axis = self.node.attrs["axis"]
                updates = b.move_axis(b.cast(stacks[1], dtype), 0, axis)
                return b.scatter(b.full(self.value.shape, 0, dtype), stacks[0], updates, axis, add=True)
            if not _untransposed(self.node.operands[0]):
                stacks[0] = b.swap_axes(stacks[0], 1, 2)
            left, right = (b.reshape(x, (x.shape[0] * x.shape[1], x.shape[2])) for x in stacks)
            left = b.cast(left, right.dtype)
            if dtype != computation_dtype(right.dtype):
                left, right = b.cast(left, dtype), b.cast(right, dtype)
            return b.matmul(b.transpose(left), right, dtype)


@dataclass(frozen=True)
class Accumulator:
    """A carry that only sums terms over the steps.

    `carry` grows by `terms`, which the `linear` nodes make from the `summands`. Nothing else reads any of it.
    """

    carry: Value
    chain: list[Node]
    terms: list[tuple[Value, Shape]]  # each with the shape at which it is added
    linear: list[Node]
    summands: list[Summand]

    @property
    def nodes(self) -> list[Node]:
        return [*self.chain, *self.linear, *(summand.node for summand in self.summands if summand.node)]

    def total(self, loop: Loop, outside: Hoister) -> Value:
        b, init = loop.b, loop.carries[self.carry]
        totals = {summand.value: summand.total(b, outside, init.dtype) for summand in self.summands}
        for node in self.linear:
            if node.op is ops.CAST:
                totals[node.result] = totals[node.operands[0]]
            else:
                copy_nodes(b, [node], totals)
        terms = [b.reshape(b.broadcast(totals[term], shape), init.shape) for term, shape in self.terms]
        return functools.reduce(b.add, terms if terms and is_zero(init) else [init, *terms])


def find_accumulator(loop: Loop, carry: Value) -> Accumulator | None:
    """A narrow carry is none, since the rounding of each partial sum shapes its result."""
    last = loop.following[carry]
    if carry.dtype not in WIDE_FLOATS or last is carry or loop.body.use_counts[last] > 1:
        return None
    chain, terms, running = [], [], carry
    while running is not last:
        link = loop.sole_user(running)
        if link is None or link.op not in (ops.ADD, ops.RESHAPE):
            return None
        chain.append(link)
        terms += [(operand, link.result.shape) for operand in link.operands if operand is not running]
        running = link.result

    linear, summands, pending = [], [], [term for term, _ in terms]
    while pending:
        value = pending.pop()
        node = value.producer if loop.sole_user(value) else None
        if node and _is_linear(node, carry.dtype):
            linear.append(node)
            pending += node.operands
        else:
            summands.append(_summand(value, node))
    if any(part in loop.invariant for summand in summands for part in summand.parts):
        return None
    return Accumulator(carry, chain, terms, linear[::-1], summands)


def _is_linear(node: Node, dtype: DType) -> bool:
    """Whether `node` may follow a sum in `dtype` instead of preceding it, with no coarser rounding lost."""
    if node.op is ops.CAST:
        return widens_exactly(node.operands[0].dtype, node.result.dtype)
    if node.op in (ops.ADD, ops.SUB):
        return node.result.dtype == dtype
    return node.op.kind is Kind.VIEW or node.op is ops.NEG


def _summand(value: Value, node: Node | None) -> Summand:
    if node and node.op is ops.MATMUL and node.operands[0].rank == 2:
        left, right = node.operands
        return Summand(value, node, (_untransposed(left) or left, right))
    if node and node.op is ops.REDUCE_SUM:
        return Summand(value, node, node.operands)
    if node and node.op is ops.SCATTER and node.attrs["add"] and is_zero(node.operands[0]):
        return Summand(value, node, node.operands[1:])
    return Summand(value, None, (value,))


def _untransposed(matrix: Value) -> Value | None:
    """`a`, if `matrix` is `transpose(a)` or a cast of that."""
    node = (operand_of(matrix, ops.CAST) or matrix).made_by(ops.TRANSPOSE)
    return node.operands[0] if node and node.attrs["perm"] == (1, 0) else None
