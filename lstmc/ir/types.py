"""Tensor types and element types."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from lstmc.errors import Error, IRError, suggestion
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.pickles import restore
from lstmc.support.arguments import explained
from lstmc.support.lazy import imported, lazy_names
from lstmc.support.limits import MAX_RANK, MAX_TENSOR_BYTES

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype("bool")
INT8: DType = np.dtype("int8")
INT16: DType = np.dtype("int16")
UINT8: DType = np.dtype("uint8")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

WIDE_FLOATS = (FLOAT32, FLOAT64)
INTEGERS: tuple[DType, ...] = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))

_CANONICAL = {dtype: dtype for dtype in (FLOAT16, *WIDE_FLOATS, *INTEGERS, BOOL)}

# These are made on first use, as importing ml_dtypes can take several times as long as starting a compiled model.
BFLOAT16: DType
NARROW_FLOATS: tuple[DType, ...]
FLOATS: tuple[DType, ...]
NUMBERS: tuple[DType, ...]
DTYPES: tuple[DType, ...]


@cache
def _with_bfloat16() -> dict[str, Any]:
    ml_dtypes = imported("ml_dtypes")
    bfloat16 = _CANONICAL.setdefault(np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.bfloat16))
    floats = (FLOAT16, bfloat16, *WIDE_FLOATS)
    groups = {"NARROW_FLOATS": floats[:2], "FLOATS": floats, "NUMBERS": (*floats, *INTEGERS)}
    return {"BFLOAT16": bfloat16, "DTYPES": (*floats, *INTEGERS, BOOL), **groups}


if not TYPE_CHECKING:
    _LAZY = ("BFLOAT16", "NARROW_FLOATS", "FLOATS", "NUMBERS", "DTYPES")
    __getattr__ = lazy_names(__name__, _LAZY, lambda name: _with_bfloat16()[name])


def as_dtype(value: object) -> DType:
    if isinstance(value, np.dtype) and value in _CANONICAL:
        return _CANONICAL[value]
    if (found := _canonical(value)) is None:
        supported = _with_bfloat16()["DTYPES"]
        if (found := _canonical(value)) is None:
            raise IRError(f"the element type {value} is not supported; use one of {', '.join(map(str, supported))}")
    return found


def _canonical(value: Any) -> DType | None:
    try:
        return None if value is None else _CANONICAL.get(np.dtype(value).newbyteorder("="))
    except (TypeError, KeyError, ValueError, SyntaxError):
        return None


def chosen_float(option: str, value: object, *others: DType) -> DType:
    """The float type, or the one of `others`, that a user gave for an option."""
    with contextlib.suppress(IRError):
        if is_float(dtype := as_dtype(value)) or dtype in others:
            return dtype
    names = list(map(str, (*_with_bfloat16()["FLOATS"], *others)))
    raise Error(f"{option} must be one of {', '.join(names)}, not {value!r}{suggestion(value, names)}")


def is_narrow_float(dtype: DType) -> bool:
    return dtype == FLOAT16 or dtype.type.__name__ == "bfloat16"


def is_float(dtype: DType) -> bool:
    return dtype in WIDE_FLOATS or is_narrow_float(dtype)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def computation_dtype(dtype: DType) -> DType:
    """Narrow floats are a storage format: arithmetic on them is done in float32, then rounded."""
    return FLOAT32 if is_narrow_float(dtype) else dtype


def product_dtype(dtype: DType) -> DType:
    """The type of a product's result, unless another is asked for."""
    return INT32 if dtype in (INT8, INT16) else dtype


def sum_dtype(dtype: DType) -> DType:
    """The type in which a product adds up its terms."""
    return computation_dtype(product_dtype(dtype))


def widens_exactly(source: DType, target: DType) -> bool:
    """Whether `source` is a float type whose values all survive a cast to `target`, which is float32 or float64."""
    return is_float(source) and target in (computation_dtype(source), FLOAT64)


def shape_text(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


@dataclass(frozen=True, init=False, slots=True, repr=False)
class TensorType:
    """A shape and an element type, as in `TensorType(("T", "B", 16), "float32")`."""

    shape: Shape
    dtype: DType
    is_static: bool = field(compare=False)

    def __reduce__(self) -> tuple[object, ...]:
        return restore, ("type", self.shape, self.dtype)

    def __init__(self, shape: Iterable[Dim | str], dtype: object = "float32") -> None:
        sizes = dims.as_shape(shape)
        known = [size for size in sizes if isinstance(size, int)]
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "is_static", len(known) == len(sizes))
        if len(sizes) > MAX_RANK:
            raise IRError(f"a tensor has {len(sizes)} axes, but the limit is {MAX_RANK}")
        if min(known, default=0) < 0:
            raise IRError(f"the shape {shape_text(sizes)} has a negative size")
        if math.prod(filter(None, known)) * self.dtype.itemsize > MAX_TENSOR_BYTES:
            raise IRError(f"a tensor of type {self} is over the limit of {MAX_TENSOR_BYTES >> 30} GiB")

    @staticmethod
    @explained
    def of(array: Array) -> TensorType:
        return _shared_type(array.shape, array.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def symbols(self) -> set[str]:
        return {name for size in self.shape for name in dims.symbols(size)}

    def with_shape(self, shape: Iterable[Dim]) -> TensorType:
        sizes = tuple(shape)
        is_checked = _SIZE_TYPES.issuperset(map(type, sizes))  # as keys, 1.0 and True would pass for 1
        return (_shared_type if is_checked else TensorType)(sizes, self.dtype)

    def with_dtype(self, dtype: object) -> TensorType:
        return _shared_type(self.shape, as_dtype(dtype))

    def __str__(self) -> str:
        return f"{self.dtype}{shape_text(self.shape)}"

    def __repr__(self) -> str:
        shape = tuple(size if isinstance(size, int) else str(size) for size in self.shape)
        return f"TensorType({shape}, {str(self.dtype)!r})"


# A model's thousands of values have few types. One object for each is checked once, and compares by identity.
_shared_type = lru_cache(maxsize=4096)(TensorType)
_SIZE_TYPES = {int, dims.SymbolicDim}
