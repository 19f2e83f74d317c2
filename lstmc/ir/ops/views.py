"""Ops that move data without computing: the views, and concatenation."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from lstmc.ir.graph import Value
from lstmc.ir.op import Kind
from lstmc.ir.ops.attributes import primitive
from lstmc.ir.ops.rules import Backward, Batch, expect
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, Shape, splice
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import Array, TensorType, shape_text


def expect_axis(tensor: TensorType, axis: int) -> None:
    expect(0 <= axis < tensor.rank, f"axis {axis} is out of range for {tensor.rank} axes")


def _batch_along_axis(batch: Batch) -> Sequence[Value]:
    return batch.copied(axis=batch.node.attrs["axis"] + 1)


def _reshape_type(sizes: Sizes, x: TensorType, shape: Shape) -> TensorType:
    result = x.with_shape(shape)
    expect(sizes.match(x.size, result.size), f"the shape {shape_text(shape)} has another number of elements")
    return result


RESHAPE = primitive(
    "reshape",
    Kind.VIEW,
    _reshape_type,
    lambda x, shape: x.reshape(shape),
    derivative=lambda back, _: back.b.reshape(back.cotangent, back.operands[0].shape),
    batch=lambda batch: batch.b.reshape(batch.operands[0], (batch.length, *batch.node.result.shape)),
)


def _transpose_type(sizes: Sizes, x: TensorType, perm: tuple[int, ...]) -> TensorType:
    expect(sorted(perm) == list(range(x.rank)), f"{shape_text(perm)} is not a permutation of {x.rank} axes")
    return x.with_shape(x.shape[axis] for axis in perm)


def inverse_permutation(perm: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(perm.index(axis) for axis in range(len(perm)))


TRANSPOSE = primitive(
    "transpose",
    Kind.VIEW,
    _transpose_type,
    lambda x, perm: x.transpose(perm),
    derivative=lambda back, _: back.b.transpose(back.cotangent, inverse_permutation(back.attrs["perm"])),
    batch=lambda batch: batch.b.transpose(batch.operands[0], (0, *(a + 1 for a in batch.node.attrs["perm"]))),
)


def _broadcast_type(sizes: Sizes, x: TensorType, shape: Shape) -> TensorType:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    fits = x.rank <= len(shape) and all(
        sizes.equal(old, new) or sizes.match_one(old) or sizes.match(old, new) for old, new in pairs
    )
    expect(fits, f"it does not stretch to {shape_text(shape)}")
    return x.with_shape(shape)


BROADCAST = primitive(
    "broadcast",
    Kind.VIEW,
    _broadcast_type,
    lambda x, shape: np.broadcast_to(x, shape),
    derivative=lambda back, _: back.b.sum_to(back.cotangent, back.operands[0].shape),
    batch=lambda batch: batch.b.broadcast(batch.aligned()[0], (batch.length, *batch.node.result.shape)),
)


def _slice_type(sizes: Sizes, x: TensorType, axis: int, start: Dim, size: Dim, step: int) -> TensorType:
    expect_axis(x, axis)
    expect(step != 0, "the step is zero")
    if size != 0:
        low, high = (start, start + (size - 1) * step)[:: 1 if step > 0 else -1]
        inside = sizes.assume_at_least(low, 0) and sizes.assume_at_least(x.shape[axis] - 1, high)
        expect(inside, f"elements {low} to {high} are not all within axis {axis}")
    return x.with_shape(splice(x.shape, axis, size))


def _slice_derivative(back: Backward, _: int) -> Value:
    b, x, g = back.b, back.operands[0], back.cotangent
    axis, start, size, step = (back.attrs[name] for name in ("axis", "start", "size", "step"))
    if size == 0:
        return b.zeros(x.type)
    if abs(step) > 1:
        return b.scatter(b.zeros(x.type), b.add(b.mul(b.iota(size), step), b.dim(start)), g, axis, add=True)
    if step < 0:
        g, start = b.flip(g, axis), start - size + 1
    return b.pad(g, axis, start, x.shape[axis] - start - size)


SLICE = primitive(
    "slice",
    Kind.VIEW,
    _slice_type,
    lambda x, axis, start, size, step: x.take((start if size else 0) + step * np.arange(size), axis),
    derivative=_slice_derivative,
    batch=_batch_along_axis,
)


def _window_type(
    sizes: Sizes, x: TensorType, axis: int, count: Dim, size: Dim, stride: int, dilation: int
) -> TensorType:
    expect_axis(x, axis)
    expect(stride > 0 and dilation > 0, "the stride and the dilation must be positive")
    span = (count - 1) * stride + (size - 1) * dilation + 1
    fits = 0 in (count, size) or sizes.assume_at_least(x.shape[axis], span)
    expect(fits, f"the windows cover {span} elements, more than axis {axis} has")
    return x.with_shape(splice(x.shape, axis, count, size))


def _windows(x: Array, axis: int, count: int, size: int, stride: int, dilation: int) -> Array:
    return x.take(stride * np.arange(count)[:, None] + dilation * np.arange(size), axis)


def _window_derivative(back: Backward, _: int) -> Value:
    b, attrs = back.b, back.attrs
    starts = b.expand_dims(b.mul(b.iota(attrs["count"]), attrs["stride"]), 1)
    positions = b.add(starts, b.mul(b.iota(attrs["size"]), attrs["dilation"]))
    return b.scatter(b.zeros(back.operands[0].type), positions, back.cotangent, attrs["axis"], add=True)


# Replaces an axis by two, `count` windows of `size` elements, so that a convolution is a product.
WINDOW = primitive("window", Kind.VIEW, _window_type, _windows, derivative=_window_derivative, batch=_batch_along_axis)


def _concat_type(sizes: Sizes, *parts: TensorType, axis: int) -> TensorType:
    expect(bool(parts), "there is nothing to join")
    first = parts[0]
    for part in parts:
        expect_axis(part, axis)
        expect(part.dtype == first.dtype, "the element types differ; cast one")
        same = sizes.match_shapes(splice(part.shape, axis), splice(first.shape, axis))
        expect(same, f"the shapes differ outside axis {axis}")
    return first.with_shape(splice(first.shape, axis, dims.total(part.shape[axis] for part in parts)))


def _concat_derivative(back: Backward, index: int) -> Value:
    axis = back.attrs["axis"]
    if not back.memo:
        back.memo["starts"] = list(itertools.accumulate((part.shape[axis] for part in back.operands), initial=0))
    return back.b.slice(back.cotangent, axis, back.memo["starts"][index], back.operands[index].shape[axis])


CONCAT = primitive(
    "concat",
    Kind.CONCATENATION,
    _concat_type,
    lambda *parts, axis: np.concatenate(parts, axis),
    derivative=_concat_derivative,
    batch=_batch_along_axis,
)
