"""Matrix products and their generalisations, all of which come down to `matmul`."""

from __future__ import annotations

from typing import Any

from lstmc.errors import Error
from lstmc.frontend.library import products
from lstmc.frontend.library.einsum import Labelled, arranged, contracted, einstein_sum
from lstmc.frontend.tracing.creation import asarray
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.promotion import promoted
from lstmc.frontend.tracing.shapes import ravel, some_axes
from lstmc.frontend.tracing.staging import integer, lift, op, private_op
from lstmc.ir import Value
from lstmc.ir.types import BFLOAT16, BOOL, FLOAT32, INT64


def _operands(*arrays: Any) -> tuple[list[Value], Any]:
    """The operands as numbers of one type, and the type of their product."""
    values = promoted([lift(x) for x in arrays])
    return [builder().cast(x, INT64) if x.dtype == BOOL else x for x in values], values[0].dtype


@op
def matmul(x1: Any, x2: Any, /) -> Any:
    """As `numpy.matmul`."""
    (left, right), dtype = _operands(x1, x2)
    return builder().cast(products.matmul(builder(), left, right), dtype)


@private_op
def _numpy_matmul(x1: Any, x2: Any, /) -> Any:
    """`@` and `numpy.matmul`, which have no loop for bfloat16 and so give float32."""
    return matmul(*(builder().cast(x, FLOAT32) if x.dtype == BFLOAT16 else x for x in promoted([lift(x1), lift(x2)])))


@op
def dot(a: Any, b: Any) -> Any:
    """As `numpy.dot`."""
    left, right = lift(a), lift(b)
    if left.ndim == 0 or right.ndim == 0:
        return asarray(left) * asarray(right)
    return matmul(left, right) if right.ndim <= 2 else tensordot(left, right, (-1, -2))


@op
def outer(a: Any, b: Any) -> Any:
    """As `numpy.outer`."""
    return ravel(a)[:, None] * ravel(b)


@op
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    """As `numpy.tensordot`."""
    (left, right), dtype = _operands(a, b)
    if not isinstance(axes, tuple | list):
        axes = range(-integer(axes, "axes"), 0), range(integer(axes, "axes"))
    summed = [some_axes(listed, x.rank) for listed, x in zip(axes, (left, right), strict=False)]
    if len(axes) != 2 or len(summed[0]) != len(summed[1]):
        raise Error(f"tensordot's axes must be a count, or two lists of one length, not {axes!r}")
    for first, second in zip(*summed, strict=True):
        if not builder().sizes.match(*(pair := (left.shape[first], right.shape[second]))):
            raise Error(f"{left.type} and {right.type} pair axes of sizes {pair[0]} and {pair[1]}")
    partner = dict(zip(summed[1], summed[0], strict=True))
    labels = range(left.rank), [partner.get(axis, left.rank + axis) for axis in range(right.rank)]
    kept = [label for label in (*labels[0], *labels[1]) if label not in summed[0]]
    product = contracted(builder(), Labelled(left, labels[0]), Labelled(right, labels[1]), kept)
    return builder().cast(arranged(builder(), product, kept), dtype)


@op
def einsum(subscripts: str, /, *operands: Any) -> Any:
    """As `numpy.einsum`. It chooses the order of the contractions."""
    if not operands:
        raise Error(f"einsum is given {subscripts!r} and no operand; pass one for each term")
    values, dtype = _operands(*operands)
    return builder().cast(einstein_sum(builder(), str(subscripts), *values), dtype)
