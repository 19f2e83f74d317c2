"""When an addition of zero may be dropped. `x + 0.0` differs from `x` only in that it turns -0.0 into 0.0."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from lstmc.ir import Function, Kind, Node, Op, Value, ops
from lstmc.ir.types import is_float, widens_exactly
from lstmc.passes.simplify.engine import Simplifier

# Sums start from 0.0, so they neither give -0.0 nor tell it from 0.0.
_SUMS = (ops.MATMUL, ops.REDUCE_SUM)
_IGNORE_THE_SIGN = (*_SUMS, ops.ABS, ops.EXP, ops.SIGMOID, ops.COS, ops.EQ, ops.LT, ops.LE)
_NEVER_NEGATIVE_ZERO = (*_SUMS, ops.ABS, ops.EXP, ops.SIGMOID)
# For these, the sign of a zero operand can change nothing but the sign of a zero result.
_PASS_THE_SIGN_ON = (ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.TANH, ops.CAST, ops.SELECT, ops.MAXIMUM, ops.MINIMUM)
_MOVES = (Kind.VIEW, Kind.CONCATENATION)

_MOST_VALUES_SEARCHED = 32


def added_to_zero(b: Simplifier, op: Op, operands: Sequence[Value]) -> tuple[Value, bool] | None:
    """If `op` adds a float zero to a value, return that value, and whether the zero is negative."""
    if op in (ops.ADD, ops.SUB) and is_float(operands[0].dtype):
        for kept, zero in (operands, operands[::-1]) if op is ops.ADD else (operands,):
            if (element := b.element(zero)) is not None and element == 0:
                return kept, (math.copysign(1, float(element)) < 0) == (op is ops.ADD)
    return None


def drop_zero(b: Simplifier, node: Node) -> Value | None:
    """Adding -0.0 changes nothing, and nor does adding 0.0 to a value that cannot be -0.0."""
    kept, is_negative = added_to_zero(b, node.op, node.operands) or (None, False)
    return kept if kept and (is_negative or not may_be_negative_zero(b, kept)) else None


def may_be_negative_zero(b: Simplifier, value: Value) -> bool:
    """Whether -0.0 can arise in `value`. The search is short, and in doubt the answer is yes."""
    budget = itertools.count(_MOST_VALUES_SEARCHED, -1)

    def may(x: Value) -> bool:
        if not is_float(x.dtype):
            return False
        if (array := b.array(x)) is not None:
            return bool((array.view(f"u{array.itemsize}") == 1 << (8 * array.itemsize - 1)).any())
        if not (node := x.producer) or next(budget) <= 0:
            return True
        if node.op is ops.ADD:
            return all(map(may, node.operands))
        if node.op is ops.SCATTER and node.attrs["add"]:
            return may(node.operands[0])
        is_exact_cast = node.op is ops.CAST and (
            not is_float(node.operands[0].dtype) or widens_exactly(node.operands[0].dtype, x.dtype)
        )
        if is_exact_cast or node.op is ops.SELECT or node.op.kind in _MOVES:
            return any(map(may, node.operands))
        return node.op not in _NEVER_NEGATIVE_ZERO

    return may(value)


def sign_sensitive(function: Function) -> set[Value]:
    """Find the values in which the sign of a zero can reach a result of `function`, or change one."""
    sensitive = set(function.results)
    for node in reversed(function.nodes):
        passes_it_on = node.op in _PASS_THE_SIGN_ON or node.op.kind in _MOVES
        if node.result in sensitive if passes_it_on else node.op not in _IGNORE_THE_SIGN:
            sensitive.update(node.operands)
    return sensitive
