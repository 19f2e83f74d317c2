"""The operators that the importer knows.

An operator's signature is its whole declaration, as `library/rules.py` describes, and a `Literal` in it lists the
supported values. The importer, the list of what a model lacks and the table in the docs all read it from there.

An operator outside ONNX's own domain is named with its domain, as in "com.microsoft.Gelu". Where ONNX has no schema
for an operator, the signature gives one.
"""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Literal, TypeVar

from onnx.defs import OpSchema, SchemaError, get_schema

from lstmc.frontend.library.rules import ReaderRule
from lstmc.ir import Value

OLDEST_OPSET = 7

# The operators were written against the definitions up to this opset. A later one may mean something else.
NEWEST_OPSET = 29

# ONNX Runtime had these before ONNX did, so it writes them into models of older opsets.
_ADOPTED_IN = {"LayerNormalization": 17}

_ATTRIBUTE_TYPES = {
    int: OpSchema.AttrType.INT,
    float: OpSchema.AttrType.FLOAT,
    str: OpSchema.AttrType.STRING,
    Sequence[int]: OpSchema.AttrType.INTS,
    Sequence[float]: OpSchema.AttrType.FLOATS,
    Sequence[str]: OpSchema.AttrType.STRINGS,
}

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator(ReaderRule):
    """function: None for an operator that is replaced by the function body in ONNX's definition of it.
    limits: what a user should know, for the docs.
    widen: narrow floats go in as float32 and are rounded once on the way out, as the operator has many steps.
    sequences: it takes sequences of tensors as well as tensors.
    standard: ONNX defines it, which is the default for a name with no domain.
    """

    limits: str = ""
    widen: bool = False
    sequences: bool = False
    standard: bool = True

    def takes(self, attribute: str) -> bool:
        takes_all = not self.function or any(p.kind is p.VAR_KEYWORD for p in self.parameters.values())
        return takes_all or attribute in self.parameters

    def choices(self, attribute: str) -> tuple[Any, ...]:
        """The only values that are supported, or nothing if any is."""
        annotation = self.parameters[attribute].annotation if attribute in self.parameters else None
        return typing.get_args(annotation) if typing.get_origin(annotation) is Literal else ()


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, **properties: Any) -> Callable[[F], F]:
    """Register a function under these names. The `properties` are the other fields of `Operator`."""

    def register(function: F) -> F:
        for name in names:
            OPERATORS[name] = Operator(function, **{"standard": "." not in name, **properties})
        return function

    return register


@functools.lru_cache(maxsize=4096)
def schema_of(name: str, opset: int) -> OpSchema | None:
    if not OPERATORS[name].standard:
        return _schema_from_signature(name)
    try:
        return get_schema(name, max(opset, _ADOPTED_IN.get(name, opset)))
    except (SchemaError, TypeError):
        return None


def _schema_from_signature(name: str) -> OpSchema:
    inputs, attributes = [], []
    for key, p in OPERATORS[name].parameters.items():
        if p.kind is p.KEYWORD_ONLY:
            attributes.append(OpSchema.Attribute(key, _attribute_type(p.annotation), required=p.default is p.empty))
        else:
            inputs.append(OpSchema.FormalParameter(key, "T", param_option=_option(p)))
    any_tensor = [("T", ["tensor(float)"], "")]  # the importer asks only whether it is a tensor
    return OpSchema(name, "", 1, inputs=inputs, type_constraints=any_tensor, attributes=attributes)


def _option(parameter: Parameter) -> OpSchema.FormalParameterOption:
    option = OpSchema.FormalParameterOption
    if parameter.kind is parameter.VAR_POSITIONAL:
        return option.Variadic
    return option.Single if parameter.annotation is Value else option.Optional


def _attribute_type(annotation: Any) -> OpSchema.AttrType:
    if annotation in _ATTRIBUTE_TYPES:
        return _ATTRIBUTE_TYPES[annotation]
    first, *_ = typing.get_args(annotation)  # of a Literal, or of a union with None
    return _attribute_type(type(first) if typing.get_origin(annotation) is Literal else first)
