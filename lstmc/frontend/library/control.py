"""Conditionals, and tensors whose size the data decides."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lstmc.frontend.library.reductions import cumulative
from lstmc.ir import Builder, Function, Kind, Node, Value
from lstmc.ir.shapes import bounds
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.ir.types import INT64, is_float

_MOST_FREE_ELEMENTS = 16


class Branch(NamedTuple):
    function: Function
    captured: Sequence[Value]


def conditional(b: Builder, condition: Value, if_true: Branch, if_false: Branch) -> list[Value]:
    """The results of one branch. The other does not run."""
    chosen, other = _only_if(b, condition, if_true), _only_if(b, b.not_(condition), if_false)
    return [b.select(condition, *pair) for pair in zip(chosen, other, strict=True)]


def _only_if(b: Builder, condition: Value, branch: Branch) -> list[Value]:
    if all(map(_is_free, branch.function.nodes)):
        return b.inline(*branch)
    _, ys = b.scan(lambda b, flag, _: (flag, b.inline(*branch)), [condition], length=1, stops=True)
    return [b.squeeze(y, 0) for y in ys]


def _is_free(node: Node) -> bool:
    """Whether it costs less than a branch would, cannot fail, and has no NaN to give to a gradient."""
    if node.op.kind is not Kind.ELEMENTWISE:
        return node.op.kind in (Kind.SOURCE, Kind.VIEW)
    size = node.result.type.size
    return not is_float(node.result.dtype) and isinstance(size, int) and size <= _MOST_FREE_ELEMENTS


def upper_shape(b: Builder, x: Value, limits: Mapping[str, Dim]) -> Shape:
    return tuple(b.sizes.simplify(bounds.upper_bound(size, limits)) for size in b.shape(x))


def padded(b: Builder, x: Value, shape: Shape) -> Value:
    """A size from data is known only within its function, so a result leaves that in a larger shape."""
    for axis, size in enumerate(shape):
        x = b.pad(x, axis, 0, b.sizes.simplify(size - x.shape[axis]))
    return x


def trimmed(b: Builder, x: Value, axis: int, count: Value) -> Value:
    return b.slice(x, axis, 0, b.size_from(count, b.shape(x)[axis]))


def true_positions(b: Builder, mask: Value) -> Value:
    """The indices at which a vector is true."""
    ones, everywhere = b.cast(mask, INT64), b.iota(mask.shape[0])
    places = b.select(mask, b.sub(cumulative(b, Builder.add, 0, ones, 0), 1), -1)
    return trimmed(b, b.scatter(everywhere, places, everywhere), 0, b.reduce_sum(ones))
