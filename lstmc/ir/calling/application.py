"""Calling a module like a function: on arrays, or on values of another graph that is being built."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lstmc.errors import Error, IRError
from lstmc.ir import ops
from lstmc.ir.building.builder import Builder
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.calling.signature import Signature, name_list
from lstmc.ir.graph import Function, Value
from lstmc.ir.module import Module
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, SymbolicDim
from lstmc.ir.shapes.sizes import Constraint
from lstmc.ir.types import TensorType, shape_text


def apply_module(module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Interpret the module, unless an argument takes the call over with `__apply_module__`, as traced values do."""
    signature, inputs = Signature.of(module), _named_inputs(list(module.inputs), args, kwargs)
    signature.check_names(inputs)
    if handler := next(filter(None, map(_handler, inputs.values())), None):
        results = handler(module, inputs)
    else:
        arrays, sizes = signature.bind(inputs)
        results = [np.array(x, order="C") for x in Evaluator(sizes).function(module.main, list(arrays.values()))]
    return results[0] if len(results) == 1 else dict(zip(module.output_names, results, strict=True))


def _handler(argument: Any) -> Callable[[Module, Mapping[str, Any]], Sequence[Any]] | None:
    if isinstance(argument, list | tuple):
        return next(filter(None, map(_handler, argument)), None)
    return getattr(argument, "__apply_module__", None)


def _named_inputs(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments by input name. A container stands for the inputs `name.key`, undoing what tracing does to it."""
    known = set(names)
    inputs: dict[str, Any] = {}

    def leaves(name: str, argument: Any) -> Iterator[tuple[str, Any]]:
        if name in known or not isinstance(argument, Mapping | list | tuple):
            yield name, argument
            return
        for key, item in argument.items() if isinstance(argument, Mapping) else enumerate(argument):
            yield from leaves(f"{name}.{key}" if name else str(key), item)

    def assign(name: str, argument: Any) -> None:
        for path, leaf in leaves(name, argument):
            if path in inputs:
                raise Error(f"input {path!r} is given twice")
            inputs[path] = leaf

    unassigned = (name for name in names if name not in inputs)
    for argument in args:
        if (name := next(unassigned, None)) is None:
            raise Error(f"the module is given {len(args)} arguments, but takes {name_list(names)}")
        root = name.partition(".")[0]
        if isinstance(argument, Mapping) and argument.keys() <= known:
            name = ""
        elif isinstance(argument, Mapping | list | tuple) and all(path in known for path, _ in leaves(root, argument)):
            name = root
        assign(name, argument)
    for name, argument in kwargs.items():
        assign(name, argument)
    return inputs


def inline_module(b: Builder, module: Module, arguments: Sequence[Value]) -> list[Value]:
    """Add the module's nodes to `b`, with its symbols bound to the sizes of the arguments."""
    sizes = _bind_sizes(b, module, arguments)
    bodies: dict[Function, Function] = {}

    def bound(attribute: Any) -> Any:
        if isinstance(attribute, tuple):
            return tuple(map(bound, attribute))
        if isinstance(attribute, Function):
            return bound_body(attribute)
        return dims.substitute(attribute, sizes) if isinstance(attribute, SymbolicDim) else attribute

    def bound_body(body: Function) -> Function:
        if body not in bodies:
            inner = b.detached()
            params = [inner.input(param.name, TensorType(bound(param.shape), param.dtype)) for param in body.params]
            bodies[body] = inner.function(emit(inner, body, params), body.name)
        return bodies[body]

    def emit(b: Builder, function: Function, operands: Sequence[Value]) -> list[Value]:
        values = dict(zip(function.params, operands, strict=True))
        for node in function.nodes:
            if node.op is ops.CARRIED:
                # It names this module's outputs, which are now inner values. The caller may name its own.
                values[node.result] = b.apply(ops.CARRIED, outputs=[])
                continue
            attrs = {name: bound(attribute) for name, attribute in node.attrs.items()}
            results = b.copy(node, [values[operand] for operand in node.operands], **attrs)
            values.update(zip(node.results, results, strict=True))
        return [values[result] for result in function.results]

    return emit(b, module.main, arguments)


def _bind_sizes(b: Builder, module: Module, arguments: Sequence[Value]) -> dict[str, Dim]:
    """The caller's size for each of the module's symbols. The module's constraints become the caller's."""
    pairs = list(zip(module.main.params, arguments, strict=True))
    sizes: dict[str, Dim] = {}
    for param, argument in pairs:
        for dim, size in zip(param.shape, b.shape(argument), strict=False):
            if name := dims.symbol_name(dim):
                sizes.setdefault(name, size)
    for param, argument in pairs:
        if not b.sizes.match_shapes(tuple(dims.substitute(dim, sizes) for dim in param.shape), b.shape(argument)):
            raise IRError(
                f"input {param.name!r} has shape {shape_text(b.shape(argument))}, "
                f"but the module takes {shape_text(param.shape)}"
            )
    for needed in module.constraints:
        left, right = dims.substitute(needed.left, sizes), dims.substitute(needed.right, sizes)
        if not b.sizes.assume(Constraint(left, needed.relation, right, needed.origin)):
            raise IRError(f"the module needs {needed}, but for these inputs that is {left} {needed.relation} {right}")
    return sizes
