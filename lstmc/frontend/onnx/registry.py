"""The operators that the importer knows.

An operator is a function `(builder, inputs..., *, attributes...)`. Its signature is its whole declaration:
an attribute that it does not name is unsupported, and so is a value outside a `Literal`. The importer, the
list of what a model lacks and the table in the docs all read it from there. Parameters that several operators
share are declared once, as a `Group`.

An operator outside ONNX's own domain is named with its domain, as in "com.microsoft.Gelu". Where ONNX has no schema
for an operator, the signature gives one.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Literal, TypeVar

from onnx.defs import OpSchema, SchemaError, get_schema

from lstmc.ir import Builder, Value
from lstmc.support.concurrency import cached_property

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


class Group:
    """A dataclass of this kind stands for its fields: for that many inputs, or as a keyword, for those attributes."""


@dataclass(frozen=True)
class Operator:
    """function: None for an operator that is replaced by the function body in ONNX's definition of it.
    limits: what a user should know, for the docs.
    widen: narrow floats go in as float32 and are rounded once on the way out, as the operator has many steps.
    sequences: it takes sequences of tensors as well as tensors.
    standard: ONNX defines it.
    """

    function: Callable[..., Any] | None
    limits: str = ""
    widen: bool = False
    sequences: bool = False
    standard: bool = True

    @cached_property
    def _fields(self) -> list[tuple[Parameter, list[Parameter]]]:
        """Each parameter after the builder, with its fields if it is a group."""
        own = _parameters(self.function)[1:] if self.function else []
        return [(p, _parameters(p.annotation) if p.annotation in Group.__subclasses__() else []) for p in own]

    @cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        """The inputs and attributes by name, with each group spelled out."""
        return {
            f"{p.name}_{field.name}" if fields and p.kind is not p.KEYWORD_ONLY else field.name: field
            for p, fields in self._fields
            for field in fields or [p]
        }

    def __call__(self, b: Builder, *inputs: Any, **attributes: Any) -> Any:
        assert self.function
        arguments = list(inputs)
        for place, (p, fields) in enumerate(self._fields):
            if fields and p.kind is p.KEYWORD_ONLY:
                given = {field.name: attributes.pop(field.name) for field in fields if field.name in attributes}
                attributes[p.name] = p.annotation(**given)
            elif fields:
                arguments[place : place + len(fields)] = [p.annotation(*arguments[place : place + len(fields)])]
        return self.function(b, *arguments, **attributes)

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
        OPERATORS.update(dict.fromkeys(names, Operator(function, **properties)))
        return function

    return register


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    return list(inspect.signature(function, eval_str=True).parameters.values())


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
            attributes.append(OpSchema.Attribute(key, _attribute_type(_annotation(p)), required=p.default is p.empty))
        else:
            inputs.append(OpSchema.FormalParameter(key, "T", param_option=_option(p)))
    any_tensor = [("T", ["tensor(float)"], "")]  # the importer asks only whether it is a tensor
    return OpSchema(name, "", 1, inputs=inputs, type_constraints=any_tensor, attributes=attributes)


def _option(parameter: Parameter) -> OpSchema.FormalParameterOption:
    option = OpSchema.FormalParameterOption
    if parameter.kind is parameter.VAR_POSITIONAL:
        return option.Variadic
    return option.Single if parameter.annotation is Value else option.Optional


def _annotation(parameter: Parameter) -> Any:
    """A lambda has no annotations, but its defaults show the types."""
    return type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation


def _attribute_type(annotation: Any) -> OpSchema.AttrType:
    if annotation in _ATTRIBUTE_TYPES:
        return _ATTRIBUTE_TYPES[annotation]
    first, *_ = typing.get_args(annotation)  # of a Literal, or of a union with None
    return _attribute_type(type(first) if typing.get_origin(annotation) is Literal else first)
