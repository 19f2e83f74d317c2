"""Ranking, indexing and the matrix product, as NumPy has them."""

from __future__ import annotations

from lstmc.errors import IRError
from lstmc.ir import ops
from lstmc.ir.building.builder import Builder, normal_axis
from lstmc.ir.graph import Value
from lstmc.ir.ops.elementwise import broadcast_shapes
from lstmc.ir.ops.views import inverse_permutation
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.types import BOOL, is_float


def positions(b: Builder, x: Value, axis: int) -> Value:
    """Each element's index along an axis, in a shape that broadcasts against `x`."""
    axis = normal_axis(axis, x.rank)
    return b.reshape(b.iota(x.shape[axis]), splice((1,) * x.rank, axis, x.shape[axis]))


def arg_extreme(
    b: Builder, x: Value, axis: int, *, largest: bool = True, last: bool = False, keepdims: bool = False
) -> Value:
    """NumPy's argmax or argmin: the first index of the extreme, or the `last`. NaN beats every number."""
    size = x.shape[normal_axis(axis, x.rank)]
    if not b.sizes.assume_at_least(size, 1):
        raise IRError(f"axis {axis} of {x.type} is empty, so it has no {'largest' if largest else 'smallest'} element")
    hits = b.eq(x, b.reduce(ops.REDUCE_MAX if largest else ops.REDUCE_MIN, x, axis, keepdims=True))
    if is_float(x.dtype):
        hits = b.or_(hits, b.ne(x, x))
    candidates = b.select(hits, positions(b, x, axis), -1 if last else b.dim(size))
    return b.reduce(ops.REDUCE_MAX if last else ops.REDUCE_MIN, candidates, axis, keepdims=keepdims)


def top_k(b: Builder, x: Value, k: Dim, axis: int, *, largest: bool = True) -> Value:
    """The indices of the `k` extreme elements, in order. Ties go to the lower index, and NaN is the largest."""
    if not (b.sizes.assume_at_least(x.shape[normal_axis(axis, x.rank)], k) and b.sizes.assume_at_least(k, 0)):
        raise IRError(f"cannot take {k} elements from axis {axis} of {x.type}")
    keys = b.move_axis(b.cast(x, "uint8") if x.dtype == BOOL else x, axis, -1)
    return b.move_axis(b.apply(ops.RANK, keys, count=k, largest=largest), -1, axis)


def flat_indices(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    """Where `take_along_axis` finds each element in `x` flattened. The indices are int64, and within range."""
    axis = normal_axis(axis, x.rank)
    if indices.rank != x.rank:
        raise IRError(f"the indices are {indices.type}, but need as many axes as the data, {x.type}")
    flat = b.mul(indices, b.dim(dims.product(x.shape[axis + 1 :])))
    for other in (other for other in range(x.rank) if other != axis):
        if not b.sizes.assume_at_least(x.shape[other], indices.shape[other]):
            raise IRError(f"the indices, {indices.type}, are larger than the data, {x.type}, along axis {other}")
        flat = b.add(flat, b.mul(positions(b, indices, other), b.dim(dims.product(x.shape[other + 1 :]))))
    return flat


def take_along_axis(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    """The result has the shape of `indices`, which are int64 and within range."""
    return b.gather(b.reshape(x, (x.type.size,)), flat_indices(b, x, indices, axis))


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
