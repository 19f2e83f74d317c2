"""Checks a module from scratch. The builder makes only valid ones, so this finds those made around it."""

from __future__ import annotations

from lstmc.errors import IRError
from lstmc.ir.building.builder import Builder
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.emitting.scope import check_interface, parameters_like
from lstmc.ir.graph import Function
from lstmc.ir.module import Module


def verify_module(module: Module) -> None:
    """Raise `IRError` unless each value is defined once, before its uses, with the type its op gives."""
    b = builder_for(module)
    if not len(set(module.output_names)) == len(module.output_names) == len(module.main.results):
        raise IRError("a module needs one distinct name for each of its outputs")
    for function in module.bodies:
        _verify_function(b.detached(), function)
    check_interface(module)


def _verify_function(b: Builder, function: Function) -> None:
    values = dict(zip(function.params, parameters_like(b, function), strict=True))
    for node in function.nodes:
        if any(operand not in values for operand in node.operands):
            raise IRError(f"in {function.name}, {node!r} uses a value that is not defined before it")
        if any(result in values or result.producer is not node for result in node.results):
            raise IRError(f"in {function.name}, {node!r} defines a value that belongs to another node")
        with b.at(node.origin):
            results = b.emit(node.op, [values[operand] for operand in node.operands], node.attrs)
        claimed, inferred = [r.type for r in node.results], [r.type for r in results]
        if len(claimed) != len(inferred) or not all(map(b.sizes.match_types, claimed, inferred)):
            raise IRError(f"in {function.name}, {node!r} claims to give {claimed}, but gives {inferred}")
        values.update(zip(node.results, results, strict=True))
    if any(result not in values for result in function.results):
        raise IRError(f"{function.name} returns a value that it does not define")
