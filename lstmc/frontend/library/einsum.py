"""Sums of products over labelled axes, as matrix products."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from lstmc.errors import IRError
from lstmc.frontend.library import products
from lstmc.frontend.library.arithmetic import widened
from lstmc.ir import Builder, Value
from lstmc.ir.ops.elementwise import broadcast_shapes
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.shapes.estimates import STAND_INS, estimated
from lstmc.ir.types import is_float

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?")


class Labelled(NamedTuple):
    """A value with a label for each axis: a letter, or a number."""

    value: Value
    labels: Sequence[object]


@widened
def einstein_sum(b: Builder, equation: str, *operands: Value) -> Value:
    """Contracts a pair at a time. A repeated label takes the diagonal, and an axis of size 1 stretches."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands) or not all(map(_TERM.fullmatch, [*terms, output])):
        raise IRError(f"the equation {equation!r} does not fit: it needs one term for each of {len(operands)} operands")
    factors = [_diagonal(b, Labelled(x, _labels(term, x.rank))) for term, x in zip(terms, operands, strict=True)]
    labels = {label for factor in factors for label in factor.labels}
    if not arrow:
        output = "..." + "".join(sorted(x for x in labels if isinstance(x, str) and inputs.count(x) == 1))
    before, ellipsis, after = output.partition("...")
    wanted = [*before, *sorted(label for label in labels if ellipsis and isinstance(label, int)), *after]
    if len(set(wanted)) < len(wanted) or not labels.issuperset(wanted):
        raise IRError(f"the equation {equation!r} does not fit: its output repeats a label, or has one of its own")
    while len(factors) > 1:
        pairs = itertools.combinations(range(len(factors)), 2)
        first, second = min(pairs, key=lambda pair: _cost(factors, pair, wanted))
        kept = _kept(factors, (first, second), wanted)
        factors[first] = contracted(b, factors[first], factors.pop(second), kept)
    return arranged(b, _summed(b, factors[0], wanted), wanted)


def _kept(factors: Sequence[Labelled], pair: Collection[int], wanted: Sequence[object]) -> list[object]:
    """The labels that must outlive the contraction of a pair of factors."""
    return [*wanted, *(label for place, x in enumerate(factors) if place not in pair for label in x.labels)]


def _cost(factors: Sequence[Labelled], pair: Collection[int], wanted: Sequence[object]) -> tuple[bool, int]:
    """Pairs that sum over a label go first, and of those, the one that takes the fewest multiplications."""
    sizes = {label: size for n in pair for label, size in zip(factors[n].labels, factors[n].value.shape, strict=True)}
    is_outer = sizes.keys() <= set(_kept(factors, pair, wanted))
    return is_outer, estimated(dims.product(sizes.values()), STAND_INS.product_rows)


def contracted(b: Builder, left: Labelled, right: Labelled, kept: Sequence[object]) -> Labelled:
    """The product, summed over the labels that are not `kept`. It has an axis for each of the others."""
    left, right = _summed(b, left, {*kept, *right.labels}), _summed(b, right, {*kept, *left.labels})
    sizes: dict[object, Dim] = {}
    for label, size in zip([*left.labels, *right.labels], b.shape(left.value) + b.shape(right.value), strict=True):
        (sizes[label],) = broadcast_shapes(b.sizes, [(sizes.get(label, 1),), (size,)])
    shared = [label for label in left.labels if label in right.labels]
    batch, inner = ([label for label in shared if (label in kept) == is_kept] for is_kept in (True, False))
    rows, columns = ([label for label in x.labels if label not in shared] for x in (left, right))

    labels = [*batch, *rows, *columns]
    is_vector = any(all(sizes[label] == 1 for label in side) for side in (rows, columns))
    if not inner or (is_vector and batch and is_float(left.value.dtype)):
        # No element of a matrix is used twice, so a product's kernel would gain nothing, and would fuse with nothing.
        return _elementwise(b, left, right, kept)

    def matrices(x: Labelled, first: list[object], second: list[object]) -> Value:
        order, groups = [*batch, *first, *second], [*([label] for label in batch), first, second]
        stretched = b.broadcast(arranged(b, x, order), [sizes[label] for label in order])
        return b.reshape(stretched, [dims.product(sizes[label] for label in group) for group in groups])

    product = products.matmul(b, matrices(left, rows, inner), matrices(right, inner, columns))
    return Labelled(b.reshape(product, [sizes[label] for label in labels]), labels)


def _elementwise(b: Builder, left: Labelled, right: Labelled, kept: Sequence[object]) -> Labelled:
    """A sum reads its larger operand as it lies. Without one, the axes take the order of `kept`."""
    first, second = (right, left) if len(right.labels) > len(left.labels) else (left, right)
    labels = list(dict.fromkeys([*first.labels, *second.labels]))
    if all(label in kept for label in labels):
        labels.sort(key=kept.index)

    def aligned(x: Labelled) -> Value:
        missing = [axis for axis, label in enumerate(labels) if label not in x.labels]
        return b.expand_dims(arranged(b, x, [label for label in labels if label in x.labels]), *missing)

    return _summed(b, Labelled(b.mul(aligned(left), aligned(right)), labels), kept)


def _labels(term: str, rank: int) -> list[object]:
    """The axes under an ellipsis are numbered from its end, as they broadcast."""
    before, ellipsis, after = term.partition("...")
    unnamed = rank - len(before + after)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise IRError(f"the term {term!r} does not fit an operand of {rank} axes; give each axis one label")
    return [*before, *range(-unnamed, 0), *after]


def _diagonal(b: Builder, x: Labelled) -> Labelled:
    value, labels = x.value, list(x.labels)
    for axis in reversed(range(value.rank)):
        if (first := labels.index(labels[axis])) < axis:
            if not b.sizes.match(value.shape[first], value.shape[axis]):
                raise IRError(f"the axes named {labels[axis]!r} of {x.value.type} differ in size")
            # Merged into one, the two axes hold their diagonal at every `size + 1` elements.
            size, others = b.shape(value)[axis], [other for other in range(value.rank) if other not in (first, axis)]
            square = b.transpose(value, [*others, first, axis])
            line = b.reshape(square, (*square.shape[:-2], size * size))
            value = b.move_axis(b.gather(line, b.mul(b.iota(size), b.dim(size + 1)), len(others)), -1, first)
            del labels[axis]
    return Labelled(value, labels)


def _summed(b: Builder, x: Labelled, kept: Collection[object]) -> Labelled:
    axes = [axis for axis, label in enumerate(x.labels) if label not in kept]
    return Labelled(b.reduce_sum(x.value, axes), [label for label in x.labels if label in kept])


def arranged(b: Builder, x: Labelled, labels: Sequence[object]) -> Value:
    return b.transpose(x.value, [x.labels.index(label) for label in labels])
