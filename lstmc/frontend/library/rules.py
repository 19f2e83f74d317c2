"""The rules of the ONNX and TFLite readers, whose signatures say what they support.

A rule is a function `(builder, inputs..., *, attributes...)`. An attribute that it does not name is unsupported.
Parameters that several rules share are declared once, as a `Group`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from lstmc.ir import Builder
from lstmc.support.concurrency import cached_property


class Group:
    """A dataclass of this kind stands for its fields: for that many inputs, or as a keyword, for those attributes."""


@dataclass(frozen=True)
class ReaderRule:
    """Calling it gathers the inputs and the attributes into the groups that its function takes."""

    function: Callable[..., Any] | None

    @cached_property
    def _fields(self) -> list[tuple[Parameter, list[Parameter]]]:
        """Each parameter after the builder, with its fields if it is a group."""
        own = _parameters(self.function)[1:] if self.function else []
        return [(p, _parameters(p.annotation) if Group in getattr(p.annotation, "__mro__", ()) else []) for p in own]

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


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    return list(inspect.signature(function, eval_str=True).parameters.values())
