"""Rebuilding modules and functions through the builder. Every pass is written with these."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TypeAlias, TypeVar

from lstmc.errors import IRError
from lstmc.ir import ops
from lstmc.ir.building.builder import Builder
from lstmc.ir.emitting.scope import parameters_like, rebuilt, suggest_name
from lstmc.ir.graph import Function, Node, Value, carry_through
from lstmc.ir.module import Module
from lstmc.ir.sizes import Sizes
from lstmc.support.arguments import explained

Rule: TypeAlias = Callable[[Builder, Node, list[Value]], Value | Sequence[Value] | None]

NewBody: TypeAlias = Callable[[Function], Function]

B = TypeVar("B", bound=Builder)


@explained
def rewrite(module: Module, rule: Rule) -> Module:
    """A module in which each node is replaced by what `rule(builder, node, operands)` returns.

    `operands` are the node's operands as already rewritten, so their producers show the new graph. The rule
    returns one value for each result, of the same type, or None to keep the node. Nodes that fall out of use
    stay until `dce`.

    The rule sees the module's own nodes and values, so they can be looked up in a table made beforehand. Only
    a node that runs a body is a stand-in: it has the same operands and results, and the body already rewritten.

    A constant that is passed to a body, as a loop's weights are, is a `constant` node there while the rule looks.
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

    fixed, bodies = _fixed_operands(module), dict[Function, Function]()

    def rewritten(body: Function, operands: Sequence[Value]) -> Function:
        if body not in bodies:
            passed = {index: operands[index].producer for index in fixed[body]}
            constants = {index: node for index, node in passed.items() if node and node.op is ops.CONSTANT}
            bodies[body] = _rebuilt_with_constants(b, body, constants, entering)
        return bodies[body]

    def entering(builder: Builder, node: Node, operands: list[Value]) -> Value | Sequence[Value] | None:
        if node.body is None:
            return applying(builder, node, operands)
        stand_in = replace(node, attrs=MappingProxyType({**node.attrs, "body": rewritten(node.body, operands)}))
        replacement = applying(builder, stand_in, list(operands))
        return builder.copy(node, operands, body=stand_in.body) if replacement is None else replacement

    results = replay(b, module.main, parameters_like(b, module.main), entering)
    is_same = not has_replaced and b.sizes.constraints == module.constraints
    return module if is_same else b.module(module.named(results))


def rewrite_where(module: Module, is_wanted: Callable[[Node], object], rule: Rule) -> Module:
    """`rewrite` with a rule for some nodes only. A module without any is not rebuilt."""
    if not any(map(is_wanted, module.walk())):
        return module
    return rewrite(module, lambda b, node, operands: rule(b, node, operands) if is_wanted(node) else None)


def rebuild(module: Module, fill: Callable[[B, Function, list[Value], NewBody], Sequence[Value]], b: B) -> Module:
    """Make a module again in the empty builder `b`, for passes that need a whole function at a time.

    `fill(builder, function, parameters, new_body)` emits what a function should become, and gives its results.
    `new_body` makes a body again in the same way, once for all its callers.
    """

    @functools.cache
    def new_body(body: Function) -> Function:
        return rebuilt(b, body, lambda inner, _, params: fill(inner, body, params, new_body))

    return b.module(module.named(fill(b, module.main, parameters_like(b, module.main), new_body)))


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
        if replacement is None:
            return b.copy(node, operands)
        results = _checked(b, node, replacement)
        for old, new in zip(node.results, results, strict=True):
            if new.producer and new.producer.operands:  # the names of inputs and weights are their own
                suggest_name(new, old.name)
        return results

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


def _fixed_operands(module: Module) -> dict[Function, dict[int, Value]]:
    """For each body, by position, the operand that is its parameter in every step and from every caller."""
    fixed: dict[Function, dict[int, Value]] = {}
    for node in module.walk():
        if node.body:
            runs_once = node.op in (ops.CALL, ops.FUSED, ops.CHECKPOINT)
            own = dict(enumerate(node.operands if runs_once else node.operands[: node.attrs.get("consts", 0)]))
            fixed[node.body] = {index: x for index, x in fixed.get(node.body, own).items() if own.get(index) is x}
    return fixed


def _rebuilt_with_constants(b: Builder, body: Function, constants: Mapping[int, Node], rule: Rule) -> Function:
    """The rule meets copies of `constants` in the place of those parameters, which then take their place again."""

    def with_constants(inner: Builder, _: Function, params: list[Value]) -> list[Value]:
        for index, node in constants.items():
            (params[index],) = inner.copy(node, [])
        return replay(inner, body, params, rule)

    def with_parameters(inner: Builder, opened: Function, params: list[Value]) -> list[Value]:
        passed = {node: [params[index]] for node, index in zip(opened.nodes, constants, strict=False)}
        return carry_through(opened, params, lambda node, operands: passed.get(node) or inner.copy(node, operands))

    opened = rebuilt(b, body, with_constants)
    return rebuilt(b, opened, with_parameters) if constants else opened
