"""Rules for transposes, and for reshapes that only add or drop axes of size one.

Both move toward the outputs. There they meet and cancel, and on the way they leave computations joined by
direct edges, which fusion needs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from lstmc.ir import Kind, Node, Value, ops
from lstmc.ir.shapes.dims import Shape
from lstmc.passes.simplify.engine import Simplifier
from lstmc.passes.subgraphs import operand_of

# For each axis of a value, the axis of another value that it runs along, or None for an axis of size one.
Axes: TypeAlias = Sequence[int | None]


class Arrangement(NamedTuple):
    """A value seen as `base` with its axes rearranged by a chain of `length` nodes."""

    base: Value
    axes: Axes
    length: int

    @property
    def permutes(self) -> bool:
        return _is_permuted(self.axes)


def merge_arrangements(b: Simplifier, node: Node) -> Value | None:
    if (step := _step(node)) is None:
        return None
    base, inner, length = _peel(node.operands[0])
    axes = _compose(step, inner)
    if source := operand_of(base, ops.BROADCAST):
        offset = base.rank - source.rank
        shifted = [None if axis is None or axis < offset else axis - offset for axis in axes]
        return b.broadcast(_arrange(b, source, shifted), node.result.shape)
    shortest = 1 + (_is_permuted(axes) and base.rank != len(axes))
    is_needless = node.op is ops.TRANSPOSE and not _is_permuted(axes)
    return _arrange(b, base, axes) if is_needless or length >= shortest else None


def transpose_of_concat(b: Simplifier, node: Node) -> Value | None:
    """If no part then needs a transpose, as with a stack or with padding, they are joined in the new order."""
    concat, perm = node.operands[0].made_by(ops.CONCAT), node.attrs["perm"]
    if not concat or concat.result in b.shared:
        return None
    # The two parts of a complex number are best stored together, and moved together.
    is_pair = concat.attrs["axis"] == perm[-1] == len(perm) - 1 and node.result.shape[-1] == 2
    if is_pair or not all(_is_free(b, part, perm) for part in concat.operands):
        return None
    return b.concat([b.transpose(part, perm) for part in concat.operands], perm.index(concat.attrs["axis"]))


def sink_below_elementwise(b: Simplifier, node: Node) -> Value | None:
    whole = [operand for operand in node.operands if operand.shape == node.result.shape]
    for leader in map(_peel, whole):
        if leader.permutes:
            pays = all(_is_free(b, x, _frame(x, leader)) for x in node.operands)
        else:
            pays = leader.length > 0 and _is_computed(leader.base) and not any(map(_is_computed, whole))
        if pays:
            operands = [_without_leading_ones(b, x, _frame(x, leader)) for x in node.operands]
            return _arrange(b, b.apply(node.op, *operands, **node.attrs), leader.axes)
    return None


def sink_below_product(b: Simplifier, node: Node) -> Value | None:
    """A product of a scan's ys keeps their order of steps, so that it can run in chunks with the scan."""
    (left, right), turn = node.operands, node.operands[0].made_by(ops.TRANSPOSE)
    if not turn or right.rank > 2 or turn.attrs["perm"][-1] != left.rank - 1:
        return None
    (ys,) = turn.operands
    return b.transpose(b.apply(node.op, ys, right, **node.attrs), turn.attrs["perm"]) if ys.made_by(ops.SCAN) else None


def sink_below_concat(b: Simplifier, node: Node) -> Value | None:
    """Only where computed parts meet. Padding copies its tensor anyway, and can transpose it on the way."""
    made = (operand for operand in node.operands if operand.producer)
    leaders = [part for part in map(_peel, made) if part.permutes and _is_computed(part.base)]
    if len(leaders) < 2 or (axis := leaders[0].axes[node.attrs["axis"]]) is None:
        return None
    frame = _frame(node.result, leaders[0])
    if not all(_is_free(b, part, frame) for part in node.operands):
        return None
    return _arrange(b, b.concat([_arrange(b, part, frame) for part in node.operands], axis), leaders[0].axes)


def sink_below_slice(b: Simplifier, node: Node) -> Value | None:
    base, axes, length = _peel(node.operands[0])
    if not length or (axis := axes[node.attrs["axis"]]) is None:
        return None
    return _arrange(b, b.apply(ops.SLICE, base, **{**node.attrs, "axis": axis}), axes)


def sink_below_reduction(b: Simplifier, node: Node) -> Value | None:
    """It also stops reducing over axes of size one."""
    base, axes, length = _peel(node.operands[0])
    reduced = [axis for position in node.attrs["axes"] if (axis := axes[position]) is not None]
    if not length and 0 < len(reduced) == len(node.attrs["axes"]):
        return None
    kept = [axis for position, axis in enumerate(axes) if position not in node.attrs["axes"]]
    renumbered = [None if axis is None else axis - sum(gone < axis for gone in reduced) for axis in kept]
    return _arrange(b, b.reduce(node.op, base, reduced), renumbered)


def _peel(value: Value) -> Arrangement:
    axes: Axes = [None if size == 1 else axis for axis, size in enumerate(value.shape)]
    length = 0
    while value.producer and (step := _step(value.producer)) is not None:
        value, axes, length = value.producer.operands[0], _compose(axes, step), length + 1
    return Arrangement(value, axes, length)


def _step(node: Node) -> Axes | None:
    if node.op is ops.TRANSPOSE:
        return [None if size == 1 else axis for axis, size in zip(node.attrs["perm"], node.result.shape, strict=True)]
    if node.op is not ops.RESHAPE or _long_sizes(node.operands[0].shape) != _long_sizes(node.result.shape):
        return None
    long_axes = (axis for axis, size in enumerate(node.operands[0].shape) if size != 1)
    return [None if size == 1 else next(long_axes) for size in node.result.shape]


def _arrange(b: Simplifier, x: Value, axes: Axes) -> Value:
    """The shortest chain that gives these axes of `x`. Any that they leave out have size one."""
    axes = [None if axis is None or x.shape[axis] == 1 else axis for axis in axes]
    shape = [1 if axis is None else x.shape[axis] for axis in axes]
    if not _is_permuted(axes):
        return b.reshape(x, shape)
    if x.rank == len(axes):
        spare = (axis for axis in range(x.rank) if axis not in axes)
        return b.transpose(x, [next(spare) if axis is None else axis for axis in axes])
    order = (axis for axis in axes if axis is not None)
    return b.reshape(b.transpose(x, [next(order) if axis in axes else axis for axis in range(x.rank)]), shape)


def _frame(x: Value, leader: Arrangement) -> Axes:
    """The axes that line `x` up with the leader's base, as it is now lined up with the leader."""
    offset = len(leader.axes) - x.rank
    position = {axis: index - offset for index, axis in enumerate(leader.axes) if index >= offset}
    return [position.get(axis) for axis in range(leader.base.rank)]


def _without_leading_ones(b: Simplifier, x: Value, axes: Axes) -> Value:
    """Broadcasting supplies them. They stay if they make the operand its own base again."""
    base = _peel(x).base
    first = next((index for index, axis in enumerate(axes) if axis is not None and x.shape[axis] != 1), len(axes))
    return _arrange(b, x, axes[min(first, max(len(axes) - base.rank, 0)) :])


def _is_free(b: Simplifier, x: Value, wanted: Axes) -> bool:
    """Whether these axes of `x` can be had without a transpose at run time."""
    base, axes, _ = _peel(x)
    return b.array(base) is not None or b.element(base) is not None or not _is_permuted(_compose(wanted, axes))


def _is_computed(value: Value) -> bool:
    producer = (operand_of(value, ops.SLICE) or value).producer
    return producer is not None and producer.op.kind in (Kind.ELEMENTWISE, Kind.CONTRACTION)


def _compose(outer: Axes, inner: Axes) -> Axes:
    return [None if axis is None else inner[axis] for axis in outer]


def _is_permuted(axes: Axes) -> bool:
    order = [axis for axis in axes if axis is not None]
    return order != sorted(order)


def _long_sizes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
