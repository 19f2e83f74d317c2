"""The matrix product, as NumPy has it."""

from __future__ import annotations

from lstmc.errors import IRError
from lstmc.ir import Builder, Value
from lstmc.ir.ops.elementwise import broadcast_shapes
from lstmc.ir.ops.views import inverse_permutation
from lstmc.ir.shapes import dims
from lstmc.ir.types import is_float


def matmul(b: Builder, left: Value, right: Value, dtype: object = None) -> Value:
    """NumPy's matmul: a vector on either side, leading axes that broadcast, and integers too."""
    if left.rank == 0 or right.rank == 0:
        raise IRError(f"a matrix product needs one axis or more on each side, not {left.type} and {right.type}")
    if right.rank == 1:
        return b.squeeze(matmul(b, left, b.expand_dims(right, 1), dtype), -1)
    if left.rank == 1 and (right.rank > 2 or not is_float(left.dtype)):
        return b.squeeze(matmul(b, b.expand_dims(left, 0), right, dtype), -2)
    if not is_float(left.dtype):
        if not b.sizes.match(left.shape[-1], right.shape[-2]):
            raise IRError(f"the inner sizes of {left.type} and {right.type} differ")
        return b.reduce_sum(b.mul(b.expand_dims(left, -1), b.expand_dims(right, -3)), -2)
    if right.rank == 2:
        return b.matmul(left, right, dtype)
    leading = broadcast_shapes(b.sizes, [b.shape(left)[:-2], b.shape(right)[:-2]])
    left = b.broadcast(left, (*leading, *left.shape[-2:]))
    if all(size == 1 for size in b.shape(right)[:-2]):
        return b.matmul(left, b.reshape(right, right.shape[-2:]), dtype)
    # Where the right operand repeats, the left's axis joins its rows, so that each matrix is stored and read once.
    aligned = (*[1] * (left.rank - right.rank), *b.shape(right)[:-2])
    shared = [axis for axis, size in enumerate(leading) if aligned[axis] == 1 != size]
    order = [*(axis for axis in range(len(leading)) if axis not in shared), *shared, left.rank - 2, left.rank - 1]
    left, own = b.transpose(left, order), len(leading) - len(shared)
    rows = b.reshape(left, (*left.shape[:own], dims.product(left.shape[own:-1]), left.shape[-1]))
    y = b.matmul(rows, b.reshape(right, (*left.shape[:own], *right.shape[-2:])), dtype)
    return b.transpose(b.reshape(y, (*left.shape[:-1], y.shape[-1])), inverse_permutation(tuple(order)))
