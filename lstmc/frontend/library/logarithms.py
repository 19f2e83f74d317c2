"""Logarithms of exponentials, computed without the exponentials, which would overflow or round to zero."""

from __future__ import annotations

import math

from lstmc.frontend.library.arithmetic import negated_where, widened
from lstmc.frontend.library.reductions import log_softmax, log_sum_exp
from lstmc.ir import Builder, Kind, Node, Op, Value, ops
from lstmc.ir.types import computation_dtype, is_float


@widened
def log_add_exp(b: Builder, x: Value, y: Value) -> Value:
    swapped = b.lt(x, y)
    high, low = b.select(swapped, y, x), b.select(swapped, x, y)
    # Equal infinities have no difference to take. They share the gradient evenly, as any two equal operands do.
    endless = b.and_(b.eq(x, y), b.eq(b.abs(x), math.inf))
    gap = b.select(endless, 0, b.sub(low, high))
    return b.add(b.select(endless, b.maximum(x, y), high), b.log1p(b.exp(gap)))


@widened
def softplus(b: Builder, x: Value) -> Value:
    positive = b.gt(x, 0)
    return b.add(b.relu(x), b.log1p(b.exp(negated_where(b, positive, x))))


def log_sigmoid(b: Builder, x: Value) -> Value:
    return b.neg(softplus(b, b.neg(x)))


@widened
def log_in_base(b: Builder, x: Value, base: float) -> Value:
    return b.div(log(b, x), math.log(base))


def log(b: Builder, x: Value) -> Value:
    """Where `x` is a sigmoid, one minus a sigmoid, a softmax or a sum of exponentials, from their operand."""
    steps: list[Node] = []
    source = x
    while (node := source.producer) and is_float(source.dtype) and (node.op is ops.CAST or node.op.kind is Kind.VIEW):
        steps.append(node)
        source = node.operands[0]
    if not (node and is_float(source.dtype) and (result := _log_of(b, node))):
        return b.log(x)
    for view in (step for step in reversed(steps) if step.op is not ops.CAST):
        (result,) = b.copy(view, [result])
    return b.cast(result, x.dtype)


def _log_of(b: Builder, node: Node) -> Value | None:
    def operand(source: Node) -> Value:
        return b.cast(source.operands[0], computation_dtype(source.result.dtype))

    if node.op is ops.SIGMOID:
        return log_sigmoid(b, operand(node))
    if node.op is ops.SUB and (gate := _made_by(node.operands[1], ops.SIGMOID)):
        is_one = node.operands[0].rank == 0 and node.operands[0].constant == 1
        return log_sigmoid(b, b.neg(operand(gate))) if is_one else None
    if node.op is ops.REDUCE_SUM and (terms := _made_by(node.operands[0], ops.EXP, through=ops.CAST)):
        return log_sum_exp(b, operand(terms), node.attrs["axes"])
    if node.op is ops.DIV and (terms := _made_by(node.operands[0], ops.EXP)):
        total = _made_by(node.operands[1], ops.REDUCE_SUM, through=ops.RESHAPE)
        if total and total.operands[0] is terms.result:
            axes = total.attrs["axes"]
            kept = tuple(1 if axis in axes else size for axis, size in enumerate(terms.result.shape))
            return log_softmax(b, operand(terms), axes) if node.operands[1].shape == kept else None
    return None


def _made_by(x: Value, op: Op, through: Op | None = None) -> Node | None:
    while x.producer and x.producer.op is through and is_float(x.dtype):
        x = x.producer.operands[0]
    return x.producer if x.producer and x.producer.op is op else None
