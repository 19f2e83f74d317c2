"""Ends the op `carried`, once it is known which outputs the caller feeds back as state.

ONNX gives a zero state for an empty sequence, but a stream must keep the state that it has. A reader cannot know how
its module will be called, so it asks with this op. Neither function here needs anything, or changes rounding.
"""

from __future__ import annotations

from collections.abc import Collection

from lstmc.ir import Builder, Module, Node, Value, ops
from lstmc.ir.building.rewriting import builder_for, replay, rewrite_where
from lstmc.ir.emitting.scope import parameters_like
from lstmc.support.names import unused


def watched_outputs(module: Module) -> frozenset[str]:
    """The outputs whose feeding back changes what the module computes."""
    return frozenset(name for node in module.walk() if node.op is ops.CARRIED for name in node.attrs["outputs"])


def resolve_carried(module: Module, fed_back: Collection[str] = ()) -> Module:
    """Replaces each `carried` node with its answer."""

    def answer(b: Builder, node: Node, _: list[Value]) -> Value:
        return b.constant(any(name in fed_back for name in node.attrs["outputs"]))

    return rewrite_where(module, lambda node: node.op is ops.CARRIED, answer)


def carried_as_inputs(module: Module) -> tuple[Module, dict[str, list[str]]]:
    """Leaves the answers to the caller, for code that cannot be compiled again.

    Each `carried` node outside any loop becomes a new input, which is returned with the outputs that it asks about.
    """
    if not watched_outputs(module):
        return module, {}
    b, questions = builder_for(module), dict[str, list[str]]()

    def rule(b: Builder, node: Node, _: list[Value]) -> Value | None:
        if node.op is not ops.CARRIED:
            return None
        questions[name := unused("carried", [*module.inputs, *questions])] = list(node.attrs["outputs"])
        return b.input(name, node.result.type)

    return b.module(module.named(replay(b, module.main, parameters_like(b, module.main), rule))), questions
