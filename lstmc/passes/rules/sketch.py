"""Runs a pattern's function before any types are known, to find which ops it applies to which operands."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lstmc.ir import Builder, Op, TensorType, Value
from lstmc.ir.emitting.emitter import Axes
from lstmc.ir.op import lookup
from lstmc.ir.shapes.dims import Dim

# Every value of a sketch has this type, which lets the builder's helpers name, add and squeeze any likely axis.
PLACEHOLDER = TensorType((1,) * 6, "float32")


def _recording(name: str) -> Any:
    """Returns a method that always adds its op. The builder's own would read its attributes, and might add nothing."""
    signature = inspect.signature(getattr(Builder, name))

    def method(self: Sketcher, /, *args: Any, **kwargs: Any) -> Value:
        _, *arguments = signature.bind(self, *args, **kwargs).arguments.items()
        attrs = {key: x for key, x in arguments if key in lookup(name).attributes}
        operands = [x for key, given in arguments if key not in attrs for x in (given if key == "parts" else [given])]
        return self.apply(name, *operands, **attrs)

    return method


class Sketcher(Builder):
    """A builder that checks no types. Only the ops and the wiring of what it builds mean anything.

    An attribute may be one of its inputs, which then stands for whatever that attribute is in a match.
    """

    cast = _recording("cast")
    reshape = _recording("reshape")
    transpose = _recording("transpose")
    broadcast = _recording("broadcast")
    slice = _recording("slice")
    window = _recording("window")
    concat = _recording("concat")
    matmul = _recording("matmul")
    gather = _recording("gather")
    scatter = _recording("scatter")

    def emit(
        self, op: Op | str, operands: Sequence[Value], attrs: Mapping[str, Any] | None = None, *, name: Any = ""
    ) -> tuple[Value, ...]:
        return self._append(lookup(op), tuple(map(self._localize, operands)), attrs or {}, [PLACEHOLDER], "", "")

    def reduce(self, op: Op | str, x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
        reduced = self.apply(op, x, axes=axes)
        return self.expand_dims(reduced, 0) if keepdims else reduced

    def split(self, x: Value, axis: int, parts: int | Sequence[Dim]) -> list[Value]:
        return [self.apply("slice", x) for _ in range(parts if isinstance(parts, int) else len(parts))]


def parameter_names(function: Callable[..., object]) -> list[str]:
    """Returns the positional parameters that have no default."""
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD]
