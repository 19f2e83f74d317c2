"""Products of bytes that have zero points, exactly, from the one signed product that the IR has."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from lstmc.ir import Builder, Value
from lstmc.ir.types import FLOAT32, INT8, INT32, UINT8

BYTES = (INT8, UINT8)

# No sum of this many products overflows int32: of signed bytes, and of differences of bytes.
DEEPEST, DEEPEST_CENTRED = 2**17 - 1, 2**15


@dataclass(frozen=True)
class QuantisedOperand:
    """An operand that stands for `steps - zero`. `zero` is int32, within the range of `steps`, and the same along K."""

    steps: Value
    zero: Value | None = None


def integer_product(b: Builder, left: QuantisedOperand, right: QuantisedOperand, dtype: object = FLOAT32) -> Value:
    """The product as floats. Each sum is exact until it is converted, and a K that could overflow is split."""
    depth = left.steps.shape[-1]
    deepest = DEEPEST if _is_plain(left) and _is_plain(right) else DEEPEST_CENTRED
    if not isinstance(depth, int) or depth <= deepest:
        return b.cast(_sums(b, _signed(b, left), _signed(b, right)), dtype)
    sizes = [min(deepest, depth - start) for start in range(0, depth, deepest)]
    pairs = zip(b.split(left.steps, -1, sizes), b.split(right.steps, -2, sizes), strict=True)
    terms = (integer_product(b, replace(left, steps=x), replace(right, steps=w), dtype) for x, w in pairs)
    return functools.reduce(b.add, terms)


def _is_plain(operand: QuantisedOperand) -> bool:
    return operand.steps.dtype != UINT8 and not operand.zero


def _signed(b: Builder, operand: QuantisedOperand) -> QuantisedOperand:
    """Lowering the steps and their zero by 128 leaves the differences as they were."""
    if operand.steps.dtype != UINT8:
        return operand
    return QuantisedOperand(b.cast(b.xor(operand.steps, 128), INT8), b.sub(operand.zero or b.constant(0, INT32), 128))


def _sums(b: Builder, left: QuantisedOperand, right: QuantisedOperand) -> Value:
    """(x - p)(w - q) = x w - p (sum(w) - K q) - q sum(x). Where a term wraps, the total is still right.

    With constant weights the second term folds to a bias, and with symmetric ones the third simplifies away.
    """
    x, w = left.steps, right.steps
    sums, depth = b.matmul(x, w), x.shape[-1]
    if left.zero:
        # As a product, since a reduction would need the weights widened.
        totals = b.matmul(b.full((*w.shape[:-2], 1, depth) if w.rank > 2 else (depth,), 1, INT8), w)
        if right.zero:
            totals = b.sub(totals, b.mul(right.zero, b.cast(b.dim(depth), INT32)))
        sums = b.sub(sums, b.mul(left.zero, totals))
    if right.zero:
        sums = b.sub(sums, b.mul(right.zero, b.reduce_sum(b.cast(x, INT32), -1, keepdims=True)))
    return sums
