"""Rules for elementwise ops and checks. A result may have a smaller shape, which the engine broadcasts."""

from __future__ import annotations

import math

import numpy as np

from lstmc.ir import Node, Value, ops
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import BOOL, FLOAT64, INT32, INT64, DType, is_float, is_integer, widens_exactly
from lstmc.passes.cleanup.known import normal_range
from lstmc.passes.simplify.engine import Simplifier
from lstmc.passes.subgraphs import operand_of
from lstmc.support.limits import MAX_SIZE

# `op(x, neutral)` is x. For AND that holds on bools only.
_NEUTRAL = {
    ops.ADD: 0,
    ops.SUB: 0,
    ops.MUL: 1,
    ops.DIV: 1,
    ops.POW: 1,
    ops.OR: 0,
    ops.XOR: 0,
    ops.SHIFT_LEFT: 0,
    ops.SHIFT_RIGHT: 0,
    ops.MAXIMUM: -math.inf,
    ops.MINIMUM: math.inf,
}
_IDEMPOTENT = (ops.AND, ops.OR, ops.MAXIMUM, ops.MINIMUM)


def sink_broadcasts(b: Simplifier, node: Node) -> Value | None:
    """`op(broadcast(x), y)` is `op(x, y)`, broadcast only if that falls short of the shape."""
    operands = tuple(operand_of(operand, ops.BROADCAST) or operand for operand in node.operands)
    return None if operands == node.operands else b.apply(node.op, *operands, **node.attrs)


def neutral_operands(b: Simplifier, node: Node) -> Value | None:
    op, dtype = node.op, node.result.dtype
    if op.arity != 2:
        return None
    if node.operands[0] is node.operands[1] and op in _IDEMPOTENT:
        return node.operands[0]
    for x, y in (node.operands, node.operands[::-1]) if op.commutative else (node.operands,):
        if (element := b.element(y)) is None:
            continue
        number = element.item()
        if op in (ops.ADD, ops.SUB) and is_float(dtype):
            continue  # left to `signed_zeros`
        if number == _NEUTRAL.get(op) or (op is ops.AND and dtype == BOOL and number):
            return x
        # A float times zero is not folded, for it may be NaN.
        if (op in (ops.MUL, ops.AND) and not is_float(dtype) and not number) or (op is ops.OR and dtype == BOOL):
            return y
    return None


def exact_reciprocal(b: Simplifier, node: Node) -> Value | None:
    """Dividing by a power of two is multiplying by its reciprocal, provided that this is a normal number."""
    x, divisor = node.operands
    if not is_float(x.dtype) or (element := b.element(divisor)) is None:
        return None
    number, smallest = float(element), normal_range(x.dtype)[0]
    is_exact = abs(math.frexp(number)[0]) == 0.5 and smallest <= abs(number) <= 1 / smallest
    return b.mul(x, 1 / number) if is_exact else None


def merge_casts(b: Simplifier, node: Node) -> Value | None:
    """A cast that loses nothing is skipped by the next one. A narrowing one stays, for it rounds."""
    (x,), dtype = node.operands, node.result.dtype
    if x.dtype == dtype:
        return x
    source = operand_of(x, ops.CAST)
    if source and x.dtype == FLOAT64 and source.dtype == dtype == INT32:
        return source
    return b.cast(source, dtype) if source and _holds(x.dtype, source.dtype) else None


def _holds(wide: DType, narrow: DType) -> bool:
    if is_float(narrow):
        return widens_exactly(narrow, wide)
    return narrow == BOOL or (is_integer(wide) and bool(np.can_cast(narrow, wide)))


def decide_select(b: Simplifier, node: Node) -> Value | None:
    condition, chosen, otherwise = node.operands
    element = b.element(condition)
    return None if element is None else chosen if element else otherwise


def decide_comparison(b: Simplifier, node: Node) -> Value | None:
    """A comparison of integers whose ranges follow from the module's size constraints."""
    if node.op not in (ops.EQ, ops.LT, ops.LE) or not is_integer(node.operands[0].dtype):
        return None
    left, right = (_range(b, operand) for operand in node.operands)
    if not left or not right:
        return None
    (low, high), (other_low, other_high), at_least = left, right, b.sizes.at_least
    if node.op is ops.EQ:
        always = at_least(low, other_high) and at_least(other_low, high)
        never = at_least(low, other_high + 1) or at_least(other_low, high + 1)
    else:
        gap = int(node.op is ops.LT)
        always, never = at_least(other_low, high + gap), at_least(low + gap, other_high + 1)
    return b.constant(always) if always or never else None


def _range(b: Simplifier, value: Value, *, is_term: bool = False) -> tuple[Dim, Dim] | None:
    value = operand_of(value, ops.RESHAPE) or value
    if (array := b.array(value)) is not None and array.size:
        return int(array.min()), int(array.max())
    if dim := value.made_by(ops.DIM):
        return dim.attrs["size"], dim.attrs["size"]
    if value.made_by(ops.IOTA):
        return 0, value.shape[0] - 1
    if (total := value.made_by(ops.ADD)) and value.dtype == INT64 and not is_term:
        # These are the places of an unfolding. Small constants beside a size cannot overflow.
        left, right = (_range(b, term, is_term=True) for term in total.operands)
        if left and right and all(abs(end) <= MAX_SIZE for end in (*left, *right) if isinstance(end, int)):
            return left[0] + right[0], left[1] + right[1]
    return None


def proved_check(b: Simplifier, node: Node) -> Value | None:
    condition, value = node.operands
    return value if 0 in condition.shape or b.is_all(condition, True) else None
