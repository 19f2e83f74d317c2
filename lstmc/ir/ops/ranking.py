"""The one op that sorts."""

from __future__ import annotations

import numpy as np

from lstmc.ir.op import Kind
from lstmc.ir.ops.attributes import primitive
from lstmc.ir.ops.rules import Batch, expect
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import BOOL, INT64, Array, TensorType, computation_dtype


def _rank_type(sizes: Sizes, x: TensorType, count: Dim, largest: bool) -> TensorType:
    expect(x.rank > 0 and x.dtype != BOOL, "it takes numbers along one axis or more")
    expect(sizes.assume_at_least(x.shape[-1], count), f"the last axis has fewer than {count} elements")
    return TensorType((*x.shape[:-1], count), INT64)


def _rank(x: Array, count: int, largest: bool) -> Array:
    x = x.astype(computation_dtype(x.dtype))
    if not largest:
        return np.argsort(x, kind="stable")[..., :count]
    return np.asarray(x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable"))[..., ::-1][..., :count]


# The indices of the `count` largest or smallest elements along the last axis, in order.
# The lower index wins a tie, and NaN is larger than any number.
RANK = primitive("rank", Kind.INDEXING, _rank_type, _rank, batch=Batch.copied)
