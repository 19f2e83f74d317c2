"""Layers of several inputs."""

from __future__ import annotations

from functools import reduce

from lstmc.errors import Error
from lstmc.frontend.keras.calls import LayerCall, Tensor, builds
from lstmc.frontend.library import products
from lstmc.ir import Value, ops
from lstmc.ir.building.builder import normal_axis
from lstmc.ir.types import BOOL
from lstmc.support.limits import MAX_RANK

# From this version a merged step counts if it does in any input, not in all, and three layers skip masked operands.
_MASKS_UNITE = (3, 4)
_MERGES = {"Add": ops.ADD, "Average": ops.ADD, "Subtract": ops.SUB}
_SKIPPING_MERGES = {"Multiply": ops.MUL, "Maximum": ops.MAXIMUM, "Minimum": ops.MINIMUM}


def drops_masks(c: LayerCall) -> bool:
    """Keras 3 at first passed no mask on from a layer that takes a list of inputs."""
    return (3, 0) <= c.version < _MASKS_UNITE


def _merged_mask(c: LayerCall, inputs: list[Tensor]) -> Value | None:
    masks = [x.mask for x in inputs if x.mask]
    if not masks or (drops_masks(c) and len(inputs) > 1):
        return None
    if c.version < _MASKS_UNITE:
        return reduce(c.b.and_, masks)
    return reduce(c.b.or_, masks) if len(masks) == len(inputs) else None


@builds(*_MERGES, *_SKIPPING_MERGES)
def _merge(c: LayerCall) -> Tensor:
    b, kind = c.b, c.layer.kind
    inputs = c.tensors(2, 2) if kind == "Subtract" else c.tensors()
    rank, op, mask = max(x.value.rank for x in inputs), (_MERGES | _SKIPPING_MERGES)[kind], _merged_mask(c, inputs)
    values = [b.expand_dims(c.floats(x), *range(1, 1 + rank - x.value.rank)) for x in inputs]
    if kind in _MERGES or c.version < _MASKS_UNITE or not any(x.mask for x in inputs):
        y = reduce(lambda left, right: b.apply(op, left, right), values)
        return Tensor(b.div(y, len(values)) if kind == "Average" else y, mask)
    if any(x.value.rank != rank for x in inputs):
        raise Error("it is given a mask and inputs of different ranks; reshape them to one rank first")
    flags = [b.expand_dims(x.mask, -1) if x.mask else b.constant(True) for x in inputs]
    y, seen = values[0], flags[0]
    for value, valid in zip(values[1:], flags[1:], strict=True):
        y, seen = b.select(valid, b.select(seen, b.apply(op, y, value), value), y), b.or_(seen, valid)
    return Tensor(b.select(seen, y, 0) if kind == "Multiply" else y, mask)


@builds("Concatenate", settings="axis")
def _concatenate(c: LayerCall) -> Tensor:
    b, inputs = c.b, c.tensors()
    axis = normal_axis(c.config.count("axis", -1, least=-MAX_RANK), inputs[0].value.rank)
    same = len({x.value.dtype for x in inputs}) == 1
    y = b.concat([x.value if same else c.floats(x) for x in inputs], axis)
    if drops_masks(c) or not any(x.mask for x in inputs):
        return Tensor(y)
    masks = [x.mask or b.full(x.value.shape[:-1], True, BOOL) for x in inputs]
    return Tensor(y, b.concat(masks, axis) if axis < y.rank - 1 else _merged_mask(c, [Tensor(y, m) for m in masks]))


@builds("Dot", settings="normalize")
def _dot(c: LayerCall) -> Value:
    b, inputs, sides = c.b, c.tensors(2, 2), []
    for x, axis in zip(map(c.floats, inputs), c.config.integers("axes", least=-MAX_RANK, length=2), strict=True):
        if x.rank not in (2, 3) or normal_axis(axis, x.rank) == 0:
            raise Error(f"axis {axis} of {x.type} is not supported; it takes 2 or 3 axes, and never sums the batch")
        x = b.move_axis(x, axis, -1)
        if c.config.get("normalize", bool, False):
            x = b.div(x, b.maximum(b.sqrt(b.reduce_sum(b.mul(x, x), -1, keepdims=True)), 1e-7))
        sides.append(x if x.rank == 3 else b.expand_dims(x, 1))
    y = products.matmul(b, sides[0], b.swap_axes(sides[1], 1, 2))
    return b.squeeze(y, 1) if inputs[0].value.rank == 2 else b.squeeze(y, 2) if inputs[1].value.rank == 2 else y
