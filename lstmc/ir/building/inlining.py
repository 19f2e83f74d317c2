"""Copying a module into another graph, with other sizes in place of its symbols."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from lstmc.errors import IRError
from lstmc.ir import ops
from lstmc.ir.building.builder import Builder
from lstmc.ir.graph import Function, Node, Value, carry_through
from lstmc.ir.module import Module
from lstmc.ir.op import Op
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import is_found
from lstmc.ir.types import TensorType, shape_text


def inline_module(b: Builder, module: Module, arguments: Sequence[Value]) -> list[Value]:
    """Add the module's nodes to `b`, with its symbols bound to the sizes of the arguments."""
    # A `carried` node names this module's outputs, which are now inner values. The caller may name its own.
    return inline_resized(b, module.main, arguments, _bind_sizes(b, module, arguments), {ops.CARRIED: {"outputs": ()}})


def inline_resized(
    b: Builder,
    function: Function,
    arguments: Sequence[Value],
    sizes: Mapping[str, Dim],
    overrides: Mapping[Op, Mapping[str, Any]],
) -> list[Value]:
    """`b.inline`, with `sizes` in place of symbols, and with the attributes in `overrides` set on those ops."""

    @functools.cache
    def new_body(body: Function) -> Function:
        inner = b.detached()
        params = [inner.input(param.name, resized(param.type, sizes)) for param in body.params]
        return inner.function(carry_through(body, params, functools.partial(copy, inner)), body.name)

    def copy(b: Builder, node: Node, operands: list[Value]) -> Sequence[Value]:
        attrs = {name: dims.substitute_within(x, sizes) for name, x in node.attrs.items()}
        body = {"body": new_body(node.body)} if node.body else {}
        if node.binds and is_found(name := str(attrs["size"])):
            attrs["name"] = name
        return b.copy(node, operands, **{**attrs, **body, **overrides.get(node.op, {})})

    return carry_through(function, arguments, functools.partial(copy, b))


def resized(tensor: TensorType, sizes: Mapping[str, Dim]) -> TensorType:
    return tensor if tensor.is_static else tensor.with_shape(dims.substitute_within(tensor.shape, sizes))


def _bind_sizes(b: Builder, module: Module, arguments: Sequence[Value]) -> dict[str, Dim]:
    """The caller's size for each of the module's symbols. The module's constraints become the caller's."""
    pairs = list(zip(module.main.params, arguments, strict=True))
    # In their own order, which is that in which they become known.
    sizes = {name: b.sizes.new_found() for name in sorted(module.found, key=lambda name: (len(name), name))}
    for param, argument in pairs:
        for dim, size in zip(param.shape, b.shape(argument), strict=False):
            if name := dims.symbol_name(dim):
                sizes.setdefault(name, size)
    for param, argument in pairs:
        if not b.sizes.match_shapes(dims.substitute_within(param.shape, sizes), b.shape(argument)):
            raise IRError(
                f"input {param.name!r} has shape {shape_text(b.shape(argument))}, "
                f"but the module takes {shape_text(param.shape)}"
            )
    for needed in module.constraints:
        if not b.sizes.assume(here := needed.substituted(sizes)):
            raise IRError(f"the module needs {needed}, but for these inputs that is {here}")
    return sizes
