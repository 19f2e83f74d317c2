"""Small questions about ONNX's messages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import onnx

from lstmc.errors import Error

FunctionKey: TypeAlias = tuple[str, str, str]


def text(value: str | bytes) -> str:
    """Protobuf gives bytes for string attributes, and for any name that is not valid UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def default_opset(imports: Iterable[onnx.OperatorSetIdProto], otherwise: int) -> int:
    return next((entry.version for entry in imports if not domain(entry.domain)), otherwise)


def local_functions(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(domain(f.domain), f.name, f.overload): f for f in model.functions}


def callee(node: onnx.NodeProto) -> FunctionKey:
    return domain(node.domain), node.op_type, node.overload


def label(node: onnx.NodeProto) -> str:
    """The node's name. Many exporters give none, and then its first output identifies it."""
    return text(node.name or next(filter(None, node.output), ""))


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [text(item) for item in value]
    return text(value) if isinstance(value, bytes) else value


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from the graphs around them."""
    names = list(filter(None, node.input))
    for graph in subgraphs(node):
        local = {item.name for items in (graph.input, graph.initializer) for item in items}
        local.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in names_read(inner)), *(out.name for out in graph.output)]
        names += [name for name in used if name not in local]
    return names


def names_used(nodes: Iterable[onnx.NodeProto], outputs: Iterable[str]) -> Counter[str]:
    """How often the nodes and the graph's outputs read each name."""
    return Counter([*outputs, *(name for node in nodes for name in names_read(node))])


def schedule(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs need, in the file's order as far as each comes after its inputs."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise Error(f"two nodes both give the value {name!r}; the model is not valid ONNX")
    needs: dict[int, list[int]] = {}
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        if (index := pending.pop()) not in needs:
            needs[index] = [producers[name] for name in names_read(nodes[index]) if name in producers]
            pending += needs[index]

    order: dict[int, onnx.NodeProto] = {}
    entered: set[int] = set()
    pending = sorted(needs, reverse=True)
    while pending:
        waiting = [need for need in needs[pending[-1]] if need not in order] if pending[-1] not in order else []
        if not waiting:
            index = pending.pop()
            order.setdefault(index, nodes[index])
        elif pending[-1] in entered:
            raise Error(f"the node {label(nodes[pending[-1]])!r} depends on itself; the model is not valid ONNX")
        else:
            entered.add(pending[-1])
            pending += waiting
    return list(order.values())
