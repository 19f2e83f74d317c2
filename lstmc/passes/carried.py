"""Ends the op `carried`, once it is known which outputs the caller feeds back as state.

ONNX gives a zero state for an empty sequence, but a stream must keep the state that it has. A reader cannot know how
its module will be called, so it asks with this op. Neither function here needs anything, or changes rounding.
"""

from __future__ import annotations

from collections.abc import Collection

from lstmc.ir import Builder, Module, Node, Value, ops, rewrite
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.emitting.scope import parameters_like
from lstmc.passes.subgraphs import copy_nodes
from lstmc.support.names import unused


def watched_outputs(module: Module) -> frozenset[str]:
    """The outputs whose feeding back changes what the module computes."""
    return frozenset(name for node in module.walk() if node.op is ops.CARRIED for name in node.attrs["outputs"])


def resolve_carried(module: Module, fed_back: Collection[str] = ()) -> Module:
    """Replaces each `carried` node with its answer."""

    def rule(b: Builder, node: Node, _: list[Value]) -> Value | None:
        return b.constant(any(name in fed_back for name in node.attrs["outputs"])) if node.op is ops.CARRIED else None

    return rewrite(module, rule) if any(node.op is ops.CARRIED for node in module.walk()) else module


def carried_as_inputs(module: Module) -> tuple[Module, dict[str, list[str]]]:
    """Leaves the answers to the caller, for code that cannot be compiled again.

    Each `carried` node outside any loop becomes a new input, which is returned with the outputs that it asks about.
    """
    if not watched_outputs(module):
        return module, {}
    b, questions = builder_for(module), dict[str, list[str]]()
    values = dict(zip(module.main.params, parameters_like(b, module.main), strict=True))
    for node in module.main.nodes:
        if node.op is ops.CARRIED:
            questions[name := unused("carried", [*module.inputs, *questions])] = list(node.attrs["outputs"])
            values[node.result] = b.input(name, node.result.type)
        else:
            copy_nodes(b, [node], values)
    return b.module(
        dict(zip(module.output_names, map(values.__getitem__, module.main.results), strict=True))
    ), questions
