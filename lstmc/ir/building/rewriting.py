"""Rebuilding modules and functions through the builder. Every pass is written with these."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TypeAlias

from lstmc.errors import IRError
from lstmc.ir.building.builder import Builder
from lstmc.ir.emitting.scope import parameters_like, rebuilt, with_bodies
from lstmc.ir.graph import Function, Node, Value, carry_through
from lstmc.ir.module import Module
from lstmc.ir.sizes import Sizes

Rule: TypeAlias = Callable[[Builder, Node, list[Value]], Value | Sequence[Value] | None]

# `(builder, function, arguments)`: emits what the function should become, and gives its results.
Transform: TypeAlias = Callable[[Builder, Function, list[Value]], Sequence[Value]]


def rewrite(module: Module, rule: Rule) -> Module:
    """A module in which each node is replaced by what `rule(builder, node, operands)` returns.

    `operands` are the node's operands as already rewritten, so their producers show the new graph. The rule
    returns one value for each result, of the same type, or None to keep the node. Nodes that fall out of use
    stay until `dce`.

    The rule sees the module's own nodes and values, so they can be looked up in a table made beforehand. Only
    a node that runs a body is a stand-in: it has the same operands and results, and the body already rewritten.
    """
    b = builder_for(module)
    if not callable(rule):
        raise IRError(f"a rule is a function of (builder, node, operands), not {type(rule).__name__}")
    has_replaced = False

    def applying(builder: Builder, node: Node, operands: list[Value]) -> Value | Sequence[Value] | None:
        nonlocal has_replaced
        replacement = rule(builder, node, operands)
        has_replaced |= replacement is not None
        return replacement

    @functools.cache
    def rewritten(body: Function) -> Function:
        return rebuilt(b, body, functools.partial(replay, rule=entering))

    def entering(builder: Builder, node: Node, operands: list[Value]) -> Value | Sequence[Value] | None:
        if node.body is None:
            return applying(builder, node, operands)
        stand_in = replace(node, attrs=MappingProxyType({**node.attrs, "body": rewritten(node.body)}))
        replacement = applying(builder, stand_in, list(operands))
        return builder.copy(node, operands, body=stand_in.body) if replacement is None else replacement

    results = replay(b, module.main, parameters_like(b, module.main), entering)
    is_same = not has_replaced and b.sizes.constraints == module.constraints
    return module if is_same else b.module(dict(zip(module.output_names, results, strict=True)))


def transform(module: Module, rebuild: Transform) -> Module:
    """Rebuild each function with its signature kept, innermost first, for passes that need a whole function.

    The function that `rebuild` sees is a copy that already runs rebuilt bodies.
    """
    b = builder_for(module)

    def with_rebuilt_bodies(function: Function) -> Function:
        return with_bodies(b, function, new_body) if function.depth else function

    @functools.cache
    def new_body(body: Function) -> Function:
        return rebuilt(b, with_rebuilt_bodies(body), rebuild)

    results = rebuild(b, with_rebuilt_bodies(module.main), parameters_like(b, module.main))
    return b.module(dict(zip(module.output_names, results, strict=True)))


def builder_for(module: Module) -> Builder:
    """An empty builder that knows the module's size constraints, and unifies no further sizes."""
    if not isinstance(module, Module):
        raise IRError(f"expected a Module, but found {type(module).__name__}; lstmc.load reads one from a file")
    return Builder(Sizes(module.constraints))


def replay(b: Builder, function: Function, arguments: Sequence[Value], rule: Rule) -> list[Value]:
    """Emit the nodes of `function` through `rule`, without entering their bodies."""
    outer_origin = b.origin

    def step(node: Node, operands: list[Value]) -> Sequence[Value]:
        b.origin = node.origin or outer_origin
        replacement = rule(b, node, list(operands))
        return b.copy(node, operands) if replacement is None else _checked(b, node, replacement)

    results = carry_through(function, arguments, step)
    b.origin = outer_origin
    return results


def _checked(b: Builder, node: Node, replacement: Value | Sequence[Value]) -> Sequence[Value]:
    results = [replacement] if isinstance(replacement, Value) else replacement
    if not isinstance(results, Sequence) or not all(isinstance(result, Value) for result in results):
        raise IRError(f"a rule must return values or None, but for {node!r} it returned {replacement!r}")
    old, new = [result.type for result in node.results], [result.type for result in results]
    if len(old) != len(new) or not all(map(b.sizes.match_types, old, new)):
        raise IRError(
            f"a rule replaced {node!r}, which gives ({', '.join(map(str, old))}), "
            f"by values of type ({', '.join(map(str, new))}); the types must stay the same"
        )
    return results
