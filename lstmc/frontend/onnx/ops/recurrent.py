"""LSTM, GRU and RNN."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.registry import operator
from lstmc.frontend.onnx_recurrent import ATTRIBUTES, recurrent_operator
from lstmc.ir import Builder, Kind, Module, Node, Value, ops, rewrite


def _recurrent(kind: str, b: OnnxBuilder, *inputs: Value | None, **attributes: Any) -> list[Value]:
    # The outputs that each state reaches are not known until the whole graph is built. Those in a loop reach none.
    placeholder = ["?"] if b is b.root else []
    return recurrent_operator(b, kind, inputs, attributes, state_outputs=(placeholder, placeholder))


for _kind in ATTRIBUTES:
    operator(_kind)(functools.partial(_recurrent, _kind))


def name_carried_outputs(module: Module) -> Module:
    """Give each `carried` node the outputs that its state reaches with no computation on the way."""
    if not any(node.op is ops.CARRIED for node in module.main.nodes):
        return module
    reached: dict[Value, set[str]] = defaultdict(set)
    for name, result in zip(module.output_names, module.main.results, strict=True):
        reached[result].add(name)
    for node in reversed(module.main.nodes):
        moves = node.op.kind in (Kind.VIEW, Kind.CONCATENATION, Kind.INDEXING)
        # The `carried` node itself is behind the `or` in the condition of a `select`.
        if (moves or node.op in (ops.CAST, ops.SELECT, ops.OR)) and node.result in reached:
            for operand in node.operands:
                reached[operand] |= reached[node.result]

    def rule(b: Builder, node: Node, operands: list[Value]) -> Value | None:
        if node.op is not ops.CARRIED:
            return None
        outputs = sorted(reached[node.result])
        return b.apply(ops.CARRIED, outputs=outputs) if outputs else b.constant(False)

    return rewrite(module, rule)
