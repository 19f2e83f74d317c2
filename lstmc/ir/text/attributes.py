"""The meaning of the types and attribute values in a text."""

from __future__ import annotations

import base64
import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from lark import Token

from lstmc.errors import Error, IRError, suggestion
from lstmc.ir import ops
from lstmc.ir.graph import Value
from lstmc.ir.ops import Op, attributes
from lstmc.ir.shapes.dims import as_dim, as_shape
from lstmc.ir.text import literals
from lstmc.ir.text.syntax import Data, Literal, ParseError, SourceText, Statement, WeightsKey
from lstmc.ir.types import BOOL, DTYPES, FLOAT32, INT64, Array, DType, TensorType, as_dtype, product_dtype, shape_text

_DTYPES = {str(dtype): dtype for dtype in DTYPES}

# For each attribute that holds a list, the kind of its items.
_ITEM_KINDS: Mapping[object, object] = {
    attributes.integers: attributes.integer,
    as_shape: as_dim,
    attributes.texts: attributes.text,
}

_DEFAULTS: Mapping[Op, Mapping[str, Any]] = {
    ops.CHECK: {"code": "condition", "message": "a check failed"},
    **{loop: {"consts": 0, "reverse": False} for loop in ops.LOOPS},
    ops.SCATTER: {"add": False},
    ops.SLICE: {"step": 1},
    ops.WINDOW: {"stride": 1, "dilation": 1},
}


@contextlib.contextmanager
def blaming(source: SourceText, token: Token) -> Iterator[None]:
    """Make the errors raised within this block point at `token`."""
    try:
        yield
    except ParseError:
        raise
    except Error as error:
        raise source.error(token, str(error).removeprefix(f"{source.origin(token)}: ")) from None


def read_type(source: SourceText, token: Token) -> TensorType:
    with blaming(source, token):
        return _tensor_type(token[:])


def read_attributes(
    source: SourceText, statement: Statement, op: Op, operands: Sequence[Value], weights: Callable[[str], Array]
) -> dict[str, Any]:
    """All that `op` takes except a body, with defaults for those that are left out."""
    known = [name for name in op.attributes if name != "body"]
    attrs: dict[str, Any] = {}
    for name, literal in statement.attributes or ():
        if name not in known:
            takes = ", ".join(known) or "none"
            raise source.error(name, f"{op} has no attribute {name}{suggestion(name, known)}; it takes {takes}")
        if name in attrs:
            raise source.error(name, f"the attribute {name} is given twice")
        with blaming(source, name):
            if op.attributes[name] is not attributes.array:
                attrs[name[:]] = _attribute(source, literal, op.attributes[name])
            elif isinstance(literal, WeightsKey):
                attrs[name[:]] = weights(source.unquoted(literal.key))
            else:
                attrs[name[:]] = _array(source, literal, statement.types[0] if statement.types else None)
    attrs = {**_DEFAULTS.get(op, {}), **attrs}
    if op is ops.MATMUL and operands:
        attrs.setdefault("dtype", product_dtype(operands[0].dtype))
    if op in ops.LOOPS and "carries" in attrs and len(operands) > max(attrs["consts"] + attrs["carries"], 0):
        attrs.setdefault("length", (*operands[-1].shape, 0)[0])
    if missing := [name for name in known if name not in attrs]:
        raise source.error(statement.op, f"{op} needs {{{', '.join(f'{name}=...' for name in missing)}}}")
    return attrs


def read_operand(source: SourceText, token: Token, op: Op, others: Sequence[Value | None], index: int) -> Array:
    """A number takes the element type of the value beside it. A condition or an index has its own."""
    apart = {ops.SELECT: 0, ops.CHECK: 0, ops.GATHER: 1, ops.SCATTER: 1}.get(op)
    beside = (x.dtype for position, x in enumerate(others) if x and apart not in (index, position))
    with blaming(source, token):
        return literals.element(token[:], next(beside, _plain_dtype([token])))


def read_data(source: SourceText, data: Data) -> Array:
    tensor = read_type(source, data.type)
    try:
        content = base64.b64decode(data.content, validate=True)
    except ValueError:
        content = None
    if content is None or not tensor.is_static or len(content) != tensor.size * tensor.dtype.itemsize:
        raise source.error(data.content, f"these are not the bytes of a {tensor} in base64; dump the module again")
    array = np.frombuffer(content, np.uint8) != 0 if tensor.dtype == BOOL else np.frombuffer(content, tensor.dtype)
    return array.reshape([size for size in tensor.shape if isinstance(size, int)])


def _attribute(source: SourceText, literal: Literal, kind: object) -> object:
    if kind in _ITEM_KINDS:
        if not isinstance(literal, list):
            raise IRError("this attribute takes a list in square brackets")
        return [_attribute(source, item, _ITEM_KINDS[kind]) for item in literal]
    if not isinstance(literal, Token):
        raise IRError("expected a single value, but found an array")
    with blaming(source, literal):
        if kind is attributes.text:
            return source.unquoted(literal)
        if kind is as_dtype:
            return _dtype(source.unquoted(literal))
        if kind is as_dim:
            return int(literal) if literals.INTEGER.fullmatch(literal) else as_dim(literal[:])
        return literals.element(literal[:], BOOL if kind is attributes.flag else INT64).item()


def _array(source: SourceText, literal: Literal, annotation: Token | None) -> Array:
    shape: list[int] = []
    items: list[Any] = [literal]
    while items and all(isinstance(item, list) and len(item) == len(items[0]) for item in items):
        shape.append(len(items[0]))
        items = [inner for item in items for inner in item]
    if not all(isinstance(item, Token) for item in items):
        raise IRError("the rows of a constant must be lists of numbers, all of one length")
    tensor = read_type(source, annotation) if annotation else TensorType(shape, _plain_dtype(items))
    if not tensor.is_static or (tensor.shape != tuple(shape) and (items or tensor.size != 0)):
        remedy = "" if shape else "; broadcast a scalar to repeat it"
        raise IRError(f"the value has shape {shape_text(shape)}, but the type is {tensor}{remedy}")
    elements = np.empty(len(items), tensor.dtype)
    for index, item in enumerate(items):
        try:
            elements[index, ...] = literals.element(item[:], tensor.dtype)
        except IRError as error:
            raise source.error(item, str(error)) from None
    return elements.reshape([size for size in tensor.shape if isinstance(size, int)])


def _plain_dtype(items: Sequence[Token]) -> DType:
    if items and all(item in literals.FLAGS for item in items):
        return BOOL
    return INT64 if items and all(map(literals.INTEGER.fullmatch, items)) else FLOAT32


def _dtype(name: str) -> DType:
    if name not in _DTYPES:
        raise IRError(f"{name} is not an element type{suggestion(name, _DTYPES)}; use one of {', '.join(_DTYPES)}")
    return _DTYPES[name]


@functools.lru_cache(maxsize=1024)
def _tensor_type(text: str) -> TensorType:
    dtype, _, axes = text.removesuffix("]").partition("[")
    cuts, depth = [-1], 0
    for mark in re.finditer("[(),]", axes):
        depth += {"(": 1, ")": -1, ",": 0}[mark[0]]
        if mark[0] == "," and depth == 0:
            cuts.append(mark.start())
    sizes = [axes[start + 1 : end].strip() for start, end in zip(cuts, [*cuts[1:], None], strict=True)]
    return TensorType(sizes if sizes[-1] else sizes[:-1], _dtype(dtype.strip()))
