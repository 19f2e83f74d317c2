"""The operators that the importer knows.

An operator is a function `(builder, inputs..., *, attributes...)`. Its signature is its whole declaration:
an attribute that it does not name is unsupported, and so is a value outside a `Literal`. The importer, the
list of what a model lacks and the table in the docs all read it from there.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import onnx

from lstmc.support.concurrency import cached_property

OLDEST_OPSET = 7

# The operators were written against the definitions up to this opset. A later one may mean something else.
NEWEST_OPSET = 29

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    """function: None for an operator that is replaced by the function body in ONNX's definition of it.
    limits: what a user should know, for the docs.
    widen: narrow floats go in as float32 and are rounded once on the way out, as the operator has many steps.
    sequences: it takes sequences of tensors as well as tensors.
    """

    function: Callable[..., Any] | None
    limits: str = ""
    widen: bool = False
    sequences: bool = False

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function, eval_str=True).parameters if self.function else {}

    def takes(self, attribute: str) -> bool:
        takes_all = not self.function or any(p.kind is p.VAR_KEYWORD for p in self.parameters.values())
        return takes_all or attribute in self.parameters

    def choices(self, attribute: str) -> tuple[Any, ...]:
        """The only values that are supported, or nothing if any is."""
        annotation = self.parameters[attribute].annotation if attribute in self.parameters else None
        return typing.get_args(annotation) if typing.get_origin(annotation) is Literal else ()


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, limits: str = "", widen: bool = False, sequences: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, Operator(function, limits, widen, sequences)))
        return function

    return register


def expanded(*names: str, limits: str = "") -> None:
    OPERATORS.update(dict.fromkeys(names, Operator(None, limits)))


@functools.lru_cache(maxsize=4096)
def schema_of(name: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(name, opset)
    except (onnx.defs.SchemaError, TypeError):
        return None
