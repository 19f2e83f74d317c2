"""Matrix products and their generalisations, all of which come down to `matmul`."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from lstmc.errors import Error
from lstmc.frontend.library import layers
from lstmc.frontend.tracing.creation import asarray
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.promotion import promoted
from lstmc.frontend.tracing.shapes import ravel, some_axes
from lstmc.frontend.tracing.staging import integer, lift, op
from lstmc.ir import Builder, Value
from lstmc.ir.shapes import dims
from lstmc.ir.types import BOOL, INT64

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Labelled(NamedTuple):
    """A value with a label for each axis: a letter, or a number."""

    value: Value
    labels: Sequence[object]


def _operands(*arrays: Any) -> tuple[list[Value], Any]:
    """The operands as numbers of one type, and the type of their product."""
    values = promoted([lift(x) for x in arrays])
    return [builder().cast(x, INT64) if x.dtype == BOOL else x for x in values], values[0].dtype


@op
def matmul(x1: Any, x2: Any, /) -> Any:
    """As `numpy.matmul`."""
    (left, right), dtype = _operands(x1, x2)
    return builder().cast(layers.matmul(builder(), left, right), dtype)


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
    partner = dict(zip(summed[1], summed[0], strict=True))
    labels = range(left.rank), [partner.get(axis, left.rank + axis) for axis in range(right.rank)]
    kept = [label for label in (*labels[0], *labels[1]) if label not in summed[0]]
    product = _contracted(builder(), _Labelled(left, labels[0]), _Labelled(right, labels[1]), kept)
    return builder().cast(product.value, dtype)


@op
def einsum(subscripts: str, /, *operands: Any) -> Any:
    """As `numpy.einsum`, from left to right, where no operand repeats a label and equal labels have equal sizes."""
    inputs, arrow, output = str(subscripts).replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands) or not all(map(_TERM.fullmatch, [*terms, output])):
        raise Error(f"einsum needs one term for each of its {len(operands)} operands, but is given {subscripts!r}")
    b, (values, dtype) = builder(), _operands(*operands)
    factors = [_Labelled(x, _labels(term, x.rank)) for term, x in zip(terms, values, strict=True)]
    labels = [label for factor in factors for label in factor.labels]
    if not arrow:
        output = "..." + "".join(
            sorted(label for label in labels if isinstance(label, str) and labels.count(label) == 1)
        )
    unnamed = len({label for label in labels if isinstance(label, int)})
    wanted = _labels(output, len(output.replace("...", "")) + unnamed)
    if not set(wanted) <= set(labels):
        raise Error(f"the output of einsum {subscripts!r} has a label that no operand has")
    total = factors[0]
    for index, factor in enumerate(factors[1:], 2):
        total = _contracted(
            b, total, factor, {*wanted, *(label for later in factors[index:] for label in later.labels)}
        )
    return b.cast(_arranged(b, _summed(b, total, wanted), wanted), dtype)


def _labels(term: str, rank: int) -> list[object]:
    """The axes under an ellipsis are numbered from its end, as they broadcast."""
    before, ellipsis, after = term.partition("...")
    unnamed = rank - len(before + after)
    if unnamed < 0 or (unnamed and not ellipsis) or len(set(before + after)) < len(before + after):
        raise Error(f"the einsum term {term!r} must give each of {rank} axes a label of its own")
    return [*before, *range(-unnamed, 0), *after]


def _summed(b: Builder, x: _Labelled, kept: Collection[object]) -> _Labelled:
    axes = [axis for axis, label in enumerate(x.labels) if label not in kept]
    return _Labelled(b.reduce_sum(x.value, axes), [label for label in x.labels if label in kept])


def _arranged(b: Builder, x: _Labelled, labels: Sequence[object]) -> Value:
    return b.transpose(x.value, [x.labels.index(label) for label in labels])


def _contracted(b: Builder, left: _Labelled, right: _Labelled, kept: Collection[object]) -> _Labelled:
    left, right = _summed(b, left, {*kept, *right.labels}), _summed(b, right, {*kept, *left.labels})
    sizes = dict(zip(left.labels, left.value.shape, strict=True))
    for label, size in zip(right.labels, right.value.shape, strict=True):
        if not b.sizes.match(sizes.setdefault(label, size), size):
            raise Error(f"{left.value.type} and {right.value.type} pair axes of sizes {sizes[label]} and {size}")
    shared = [label for label in left.labels if label in right.labels]
    batch, inner = ([label for label in shared if (label in kept) == is_kept] for is_kept in (True, False))
    rows, columns = ([label for label in x.labels if label not in shared] for x in (left, right))

    def matrices(x: _Labelled, first: list[object], second: list[object]) -> Value:
        groups = [*([label] for label in batch), first, second]
        arranged = _arranged(b, x, [*batch, *first, *second])
        return b.reshape(arranged, [dims.product(sizes[label] for label in group) for group in groups])

    labels = [*batch, *rows, *columns]
    product = layers.matmul(b, matrices(left, rows, inner), matrices(right, inner, columns))
    return _Labelled(b.reshape(product, [sizes[label] for label in labels]), labels)
