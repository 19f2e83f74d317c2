"""Indexing along an axis, as NumPy has it."""

from __future__ import annotations

from lstmc.errors import IRError
from lstmc.ir.building.builder import Builder, normal_axis
from lstmc.ir.graph import Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import splice


def positions(b: Builder, x: Value, axis: int) -> Value:
    """Each element's index along an axis, in a shape that broadcasts against `x`."""
    axis = normal_axis(axis, x.rank)
    return b.reshape(b.iota(x.shape[axis]), splice((1,) * x.rank, axis, x.shape[axis]))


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
