"""The kinds of attribute. Each has a function that checks a value and gives its canonical, immutable form."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lstmc.errors import IRError
from lstmc.ir.graph import Function
from lstmc.ir.op import Kind, Op
from lstmc.ir.shapes.dims import as_dim, as_shape
from lstmc.ir.types import Array, as_dtype


def integer(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or abs(int(value)) >= 2**62:
        raise IRError(f"expected an integer below 2**62, but found {value!r}")
    return int(value)


def integers(value: object) -> tuple[int, ...]:
    return tuple(map(integer, _items(value)))


def flag(value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise IRError(f"expected true or false, but found {value!r}")
    return bool(value)


def text(value: object) -> str:
    if not isinstance(value, str):
        raise IRError(f"expected a string, but found {value!r}")
    return value


def texts(value: object) -> tuple[str, ...]:
    return tuple(map(text, _items(value)))


def function(value: object) -> Function:
    if not isinstance(value, Function):
        raise IRError(f"expected a function, but found {value!r}")
    return value


def array(value: object) -> Array:
    """Copies unless the data already lives in immutable bytes, so no caller can change a constant later."""
    if not isinstance(value, np.ndarray | np.generic):
        raise IRError(f"expected a NumPy array, but found {type(value).__name__}")
    dtype = as_dtype(value.dtype)
    owner: Any = value
    while isinstance(owner, np.ndarray):
        owner = owner.base
    is_frozen = type(value) is np.ndarray and isinstance(owner, bytes)
    if is_frozen and value.dtype == dtype and value.flags.c_contiguous and value.flags.aligned:
        return np.asarray(value)
    return np.frombuffer(np.asarray(value, dtype).tobytes(), dtype).reshape(value.shape)


def _items(value: object) -> Iterable[object]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise IRError(f"expected a list, but found {value!r}")
    return value


_BY_ANNOTATION: dict[str, Callable[[Any], Any]] = {
    "int": integer,
    "tuple[int, ...]": integers,
    "bool": flag,
    "str": text,
    "tuple[str, ...]": texts,
    "Dim": as_dim,
    "Shape": as_shape,
    "DType": as_dtype,
    "Array": array,
    "Function": function,
}


def primitive(name: str, kind: Kind, infer: Callable[..., Any], evaluate: Any = None, **traits: Any) -> Op:
    """Make an op whose operands and attributes are those that its type rule declares, after the `Sizes`."""
    _, *parameters = inspect.signature(infer).parameters.values()
    attributes = {x.name: _BY_ANNOTATION[x.annotation] for x in parameters if x.annotation != "TensorType"}
    arity = None if any(x.kind is x.VAR_POSITIONAL for x in parameters) else len(parameters) - len(attributes)
    return Op(name, kind, arity, infer, evaluate, attributes, **traits)
