"""Rearranging and extending tensors, by amounts that are known at compile time."""

from __future__ import annotations

from collections.abc import Sequence

from lstmc.errors import IRError
from lstmc.ir import Builder, Value
from lstmc.ir.emitting.arithmetic import Operand
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.types import shape_text

PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def reshape(b: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    """One size may be -1, for whatever the others leave."""
    if -1 not in shape:
        return b.reshape(x, shape)
    # Sizes on both sides cancel first, so that [B, -1] of an empty batch still has an answer.
    left, right = list(b.shape(x)), [size for size in shape if size != -1]
    for size in b.shape(x):
        if size in right:
            left.remove(size)
            right.remove(size)
    total, known = dims.product(left), dims.product(right)
    rest = dims.exact_quotient(total, known)
    if shape.count(-1) > 1 or known == 0 or (rest is None and isinstance(total + known, int)):
        raise IRError(f"{x.type} cannot be reshaped to {shape_text(shape)}")
    return b.reshape(x, splice(tuple(shape), shape.index(-1), total // known if rest is None else rest))


def tile(b: Builder, x: Value, counts: Sequence[Dim]) -> Value:
    """Copies of `x`, with one count for each axis."""
    for axis, (count, size) in enumerate(zip(counts, b.shape(x), strict=True)):
        if size == 1:
            x = b.broadcast(x, splice(x.shape, axis, count))
        elif count != 1:
            copies = b.broadcast(b.expand_dims(x, axis), splice(x.shape, axis, count, size))
            x = b.reshape(copies, splice(x.shape, axis, count * size))
    return x


def repeat(b: Builder, x: Value, axis: int, count: Dim) -> Value:
    """Each element `count` times in a row, along an axis that counts from the front."""
    copies = b.broadcast(b.expand_dims(x, axis + 1), splice(x.shape, axis, x.shape[axis], count))
    return b.reshape(copies, splice(x.shape, axis, x.shape[axis] * count))


def pad(b: Builder, x: Value, axis: int, before: Dim, after: Dim, mode: str, fill: Operand = 0) -> Value:
    """NumPy's pad along one axis, in one of `PAD_MODES`."""
    if mode == "constant" or before == after == 0:
        return b.pad(x, axis, before, after, fill)
    length = b.shape(x)[axis]
    if not b.sizes.assume_at_least(dims.minimum(before, after), 0):
        raise IRError(f"padding of {before} and {after} elements cannot be negative; cut with a slice")
    if not b.sizes.assume_at_least(length, 1):
        raise IRError(f"axis {axis} of {x.type} is empty, so it has no {mode} padding; pad it with a constant")
    period = {"reflect": dims.maximum(2 * length - 2, 1), "symmetric": 2 * length}.get(mode, length)
    skipped = int(mode == "reflect")  # a reflection does not repeat the element at the end

    def border(start: Dim, width: Dim, *, leading: bool) -> Value:
        if mode == "edge":
            return b.broadcast(b.slice(x, axis, 0 if leading else length - 1, 1), splice(x.shape, axis, width))
        if mode != "wrap" and b.sizes.at_least(length - skipped, width):
            return b.slice(x, axis, width - 1 + skipped if leading else length - 1 - skipped, width, -1)
        places = b.rem(b.add(b.iota(width), b.dim(start % period)), b.dim(period))
        mirrored = b.sub(b.dim(period - 1 + skipped), places)
        return b.gather(x, places if mode == "wrap" else b.minimum(places, mirrored), axis)

    parts = border(-before, before, leading=True), x, border(length, after, leading=False)
    return b.concat([part for part in parts if part.shape[axis] != 0], axis)


def diagonals(b: Builder, rows: Dim, columns: Dim) -> Value:
    """A matrix of each element's diagonal, which is 0 for the main one and counts upward."""
    return b.sub(b.iota(columns), b.expand_dims(b.iota(rows), 1))


def triangle(b: Builder, x: Value, k: Operand, *, upper: bool) -> Value:
    """The matrices in `x` with zeros below diagonal `k` if `upper`, or else above it."""
    if x.rank < 2:
        raise IRError(f"a triangle needs two axes or more, but is taken of {x.type}")
    numbers = diagonals(b, *x.shape[-2:])
    return b.select(b.ge(numbers, k) if upper else b.le(numbers, k), x, 0)


def one_hot(b: Builder, indices: Value, count: Dim, axis: int) -> Value:
    """A new axis of `count` bools, which is true at each of the int64 `indices`."""
    classes = b.move_axis(b.reshape(b.iota(count), (count, *[1] * indices.rank)), 0, axis)
    return b.eq(b.expand_dims(indices, axis), classes)
