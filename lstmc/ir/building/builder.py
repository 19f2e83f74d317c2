"""The one way to make IR."""

from __future__ import annotations

from collections.abc import Mapping

from lstmc.errors import IRError
from lstmc.ir.emitting.arithmetic import Operand
from lstmc.ir.emitting.emitter import Axes, Emitter, normal_axes, normal_axis
from lstmc.ir.emitting.scope import closed
from lstmc.ir.graph import Value
from lstmc.ir.module import Module, as_module
from lstmc.support.arguments import explained

__all__ = ["Axes", "Builder", "Operand", "normal_axes", "normal_axis"]


class Builder(Emitter):
    """Builds one function, checking each node's types as it is added.

    >>> b = Builder()
    >>> x = b.input("x", TensorType(("T", 4), "float32"))
    >>> module = b.module({"y": b.tanh(b.mul(x, 2))})
    """

    @explained
    def module(self, outputs: Mapping[str, Value]) -> Module:
        """Close this scope as the main function of a module."""
        if not isinstance(outputs, Mapping) or not all(isinstance(name, str) for name in outputs):
            raise IRError("a module's outputs are a dict from names to values")
        return as_module(closed(self, outputs))
