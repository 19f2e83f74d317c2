"""Operations that make arrays. Unlike NumPy's, they take dynamic sizes."""

from __future__ import annotations

from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.tracing.elementwise import floor, where
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.promotion import common_dtype, converted
from lstmc.frontend.tracing.staging import dimension, dimensions, integer, lift, op, size_of
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir.shapes import dims
from lstmc.ir.types import FLOAT64, as_dtype, is_float


@op
def asarray(a: Any, dtype: Any = None) -> Any:
    """As `numpy.asarray`. Lists may hold traced values."""
    x = lift(a)
    return converted(x, x.dtype if dtype is None else as_dtype(dtype))


@op
def astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Any:
    """As `numpy.astype`, but always a copy. Floats outside an integer type's range saturate, and NaN gives zero."""
    return asarray(x, as_dtype(dtype))


@op
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    """As `numpy.full`."""
    return builder().broadcast(asarray(fill_value, dtype).value, dimensions(shape, "a size in a shape"))


@op
def zeros(shape: Any, dtype: Any = None) -> Any:
    """As `numpy.zeros`, so float64 unless `dtype` is given."""
    return full(shape, 0.0, dtype)


@op
def ones(shape: Any, dtype: Any = None) -> Any:
    """As `numpy.ones`, so float64 unless `dtype` is given."""
    return full(shape, 1.0, dtype)


@op
def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    """As `numpy.full_like`."""
    x = lift(a)
    return full(x.shape if shape is None else shape, fill_value, x.dtype if dtype is None else dtype)


@op
def zeros_like(a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    """As `numpy.zeros_like`."""
    return full_like(a, 0, dtype, shape=shape)


@op
def ones_like(a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    """As `numpy.ones_like`."""
    return full_like(a, 1, dtype, shape=shape)


@op
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    """As `numpy.arange`. The bounds are numbers that are known while tracing, or dynamic sizes."""
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = (start, stop, step)
    if any(isinstance(x, float | np.floating) for x in bounds) and not any(isinstance(x, Tracer) for x in bounds):
        if step == 0 or not np.isfinite(count := (stop - start) / step):
            raise Error(f"arange cannot count from {start} to {stop} in steps of {step}")
        return asarray(arange(int(np.ceil(count))) * np.float64(step) + start, dtype)
    first, end = dimension(start, "the start of arange"), dimension(stop, "the stop of arange")
    if (stride := integer(step, "the step of arange")) == 0:
        raise Error("the step of arange cannot be zero")
    length = dims.ceil_divide(dims.maximum(end - first if stride > 0 else first - end, 0), abs(stride))
    return asarray(Tracer(builder().iota(length)) * stride + size_of(first), dtype)


@op
def linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
    """As `numpy.linspace`, between two scalars. `num` may be a dynamic size."""
    first, last, count = lift(start), lift(stop), dimension(num, "the number of points")
    if first.ndim or last.ndim or not builder().sizes.assume_at_least(count, 0):
        raise Error(f"linspace takes two scalars and a count of 0 or more, not {first.type}, {last.type} and {count}")
    result = common_dtype([first, last, lift(0.0)]) if dtype is None else as_dtype(dtype)
    first, last = asarray(first, FLOAT64), asarray(last, FLOAT64)
    positions, intervals = arange(size_of(count)), size_of(dims.maximum(count - bool(endpoint), 1))
    points = where(positions == intervals, last, positions * ((last - first) / intervals) + first)
    return astype(points if is_float(result) else floor(points), result)


@op
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Any:
    """As `numpy.eye`."""
    return astype(arange(N)[:, None] + k == arange(N if M is None else M), FLOAT64 if dtype is None else dtype)
