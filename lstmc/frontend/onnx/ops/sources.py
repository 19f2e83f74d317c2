"""Operators that make a tensor from attributes or from sizes."""

from __future__ import annotations

import math

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.library import movement
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.reading import element_type
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value
from lstmc.ir.shapes import dims
from lstmc.ir.types import FLOAT32, FLOAT64, INT64, NARROW_FLOATS, Array, is_float


@operator("Constant")
def constant(
    b: OnnxBuilder,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    forms = [(value, None), (value_float, FLOAT32), (value_floats, FLOAT32), (value_int, INT64), (value_ints, INT64)]
    given = [np.asarray(form, dtype) for form, dtype in forms if form is not None]
    if len(given) != 1:
        raise Error(f"it needs exactly one value, but has {len(given)}")
    with b.root.at(b.origin):
        return b.root.constant(given[0])


@operator("ConstantOfShape")
def constant_of_shape(b: OnnxBuilder, shape: Value, *, value: Array | None = None) -> Value:
    fill = b.constant(0, FLOAT32) if value is None else b.scalar(b.constant(value), "the value")
    return b.broadcast(fill, b.open_dims(b.sizes_or_scalars(shape, "the shape"), "the shape"))


@operator("Shape")
def shape(b: OnnxBuilder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.vector(b.shape(x)[start:end])


@operator("Size")
def size(b: OnnxBuilder, x: Value) -> Value:
    return b.dim(x.type.size)


@operator(
    "Range",
    limits="`delta` is a constant; bounds that come from floats, or within a loop, may need `max_steps`",
)
def range_(b: OnnxBuilder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    start, limit, delta = (b.scalar(x, "each input") for x in (start, limit, delta))
    step, dtype = b.number(delta, "delta"), start.dtype
    if step == 0:
        raise Error("delta is zero")
    first, last = b.statics.contents(start), b.statics.contents(limit)
    if first is None or last is None:
        return _range_from_data(b, start, limit, step)
    distance = last.item() - first.item() if object not in (first.dtype, last.dtype) else None
    if is_float(dtype) and distance is not None:
        if not math.isfinite(distance / step):
            raise Error("its start, limit and delta must be finite")
        count: dims.Dim = math.ceil(distance / step)
    elif step == int(step):
        whole = b.size(b.cast(b.sub(limit, start), INT64), "the range")
        count = dims.ceil_divide(whole if step > 0 else -whole, abs(int(step)))
    else:
        raise b.unsettled(b.stack([start, limit]), "the range")
    wide = element_type(stash_type, "stash_type") if dtype in NARROW_FLOATS else FLOAT64 if is_float(dtype) else dtype
    steps = b.cast(b.iota(b.sizes.simplify(dims.maximum(count, 0))), wide)
    if not is_float(dtype) and step == 1 and first.item() == 0:
        return steps
    return b.cast(b.add(b.mul(steps, b.cast(delta, wide)), b.cast(start, wide)), dtype)


def _range_from_data(b: OnnxBuilder, start: Value, limit: Value, step: float) -> Value:
    wide = FLOAT64 if is_float(start.dtype) else INT64
    first, last = b.cast(start, wide), b.cast(limit, wide)
    distance = b.maximum(b.sub(last, first) if step > 0 else b.sub(first, last), 0)
    count = b.ceil(b.div(distance, abs(step))) if wide == FLOAT64 else b.div(b.add(distance, abs(step) - 1), abs(step))
    steps = b.cast(b.iota(b.open_size(count, "the length of the range")), wide)
    return b.cast(b.add(b.mul(steps, step), first), start.dtype)


@operator("EyeLike")
def eye_like(b: OnnxBuilder, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    if x.rank != 2:
        raise Error(f"its input must be a matrix, but is {x.type}")
    diagonal = b.eq(movement.diagonals(b, *x.shape), k)
    return b.cast(diagonal, x.dtype if dtype is None else element_type(dtype, "the result"))


@operator("OneHot")
def one_hot(b: OnnxBuilder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count = b.size(b.cast(depth, INT64), "the depth")
    wanted = b.cast(indices, INT64)
    if b.opset >= 11:
        wanted = b.select(b.lt(wanted, 0), b.add(wanted, b.dim(count)), wanted)
    off, on = b.split(b.reshape(values, (2,)), 0, 2)
    return b.select(movement.one_hot(b, wanted, count, axis), on, off)
