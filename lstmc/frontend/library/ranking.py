"""The indices of the largest or smallest elements along an axis."""

from __future__ import annotations

from lstmc.errors import IRError
from lstmc.frontend.library.indexing import positions
from lstmc.ir import ops
from lstmc.ir.building.builder import Builder, normal_axis
from lstmc.ir.graph import Value
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import BOOL, is_float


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
