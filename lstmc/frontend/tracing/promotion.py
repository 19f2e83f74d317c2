"""NumPy's rules for the element type of a result, in which Python's numbers give way to arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Value
from lstmc.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, DType, is_float, is_integer


def common_dtype(operands: Sequence[Tracer]) -> DType:
    """A weak operand counts only where it is of a higher kind (bool, integer, float) than all the others."""
    highest = max((_kind(x.dtype) for x in operands if not x.weak), default=-1)
    return functools.reduce(_promoted, (x.dtype for x in operands if not x.weak or _kind(x.dtype) > highest))


def float_dtype(dtype: DType) -> DType:
    """The type in which a function such as `exp` takes `dtype`."""
    return dtype if is_float(dtype) else _promoted(dtype, FLOAT16)


def converted(x: Tracer, dtype: DType) -> Value:
    """`x` in another type. As in NumPy, a Python integer must fit an integer type, where an array would wrap."""
    b, value = builder(), x.value
    if not x.weak or x.dtype == dtype:
        return b.cast(value, dtype)
    narrows = is_integer(x.dtype) and is_integer(dtype)
    if value.constant is not None:
        number = value.constant.item()
        if narrows and not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
            raise Error(f"the Python integer {number} does not fit {dtype}; cast the array to a wider type")
        if narrows or is_float(dtype):
            return b.constant(number, dtype)
    return narrowed(value, dtype, "a Python integer") if narrows else b.cast(value, dtype)


def narrowed(x: Value, dtype: DType, what: str) -> Value:
    """Integers in another integer type. One that does not fit fails the run."""
    b = builder()
    result = b.cast(x, dtype)
    if np.can_cast(x.dtype, dtype):
        return result
    fits = b.and_(b.eq(b.cast(result, x.dtype), x), b.eq(b.lt(result, 0), b.lt(x, 0)))
    return b.check(fits, result, "condition", f"{what} does not fit {dtype}")


def promoted(operands: Sequence[Tracer]) -> list[Value]:
    dtype = common_dtype(operands)
    return [converted(x, dtype) for x in operands]


def _kind(dtype: DType) -> int:
    return 0 if dtype == BOOL else 1 if is_integer(dtype) else 2


def _promoted(first: DType, second: DType) -> DType:
    try:
        return np.promote_types(first, second)
    except TypeError:
        # NumPy has no rule for bfloat16 beside float16 or a wide integer.
        return np.promote_types(*(FLOAT32 if dtype == BFLOAT16 else dtype for dtype in (first, second)))
