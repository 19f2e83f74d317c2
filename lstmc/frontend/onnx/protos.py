"""Small questions about ONNX's messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import onnx

from lstmc.errors import Error
from lstmc.ir.graph import reachable

FunctionKey: TypeAlias = tuple[str, str, str]
Sizes: TypeAlias = tuple[int | str | None, ...]

# What exporters write for a size that they know nothing about. Two of these need not be equal.
_NAMELESS = ("", "?", "*", "-1", "None", "none")


def text(value: str | bytes) -> str:
    """Protobuf gives bytes for string attributes, and for any name that is not valid UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def default_opset(imports: Iterable[onnx.OperatorSetIdProto], otherwise: int) -> int:
    return next((entry.version for entry in imports if not domain(entry.domain)), otherwise)


def callee(node: onnx.NodeProto) -> FunctionKey:
    return domain(node.domain), node.op_type, node.overload


def label(node: onnx.NodeProto) -> str:
    """The node's name. Many exporters give none, and then its first output identifies it."""
    return text(node.name or next(filter(None, node.output), ""))


def operator_name(node: onnx.NodeProto) -> str:
    """Such as "Gelu" or "com.microsoft.Gelu"."""
    return ".".join(filter(None, (domain(node.domain), text(node.op_type))))


def tensor_type(type: onnx.TypeProto) -> onnx.TypeProto.Tensor | None:
    """That of a tensor, or of an optional one."""
    element = type.optional_type.elem_type if type.HasField("optional_type") else type
    return element.tensor_type if element.HasField("tensor_type") else None


def declared_shape(tensor: onnx.TypeProto.Tensor) -> Sizes | None:
    """Each size as a number, a name or None. There is no shape if the rank is open."""

    def size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
        if dim.HasField("dim_value"):
            return dim.dim_value if dim.dim_value >= 0 else None
        return None if (name := text(dim.dim_param)) in _NAMELESS else name

    return tuple(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [text(item) for item in value]
    return text(value) if isinstance(value, bytes) else value


def source(graph: onnx.GraphProto, name: str) -> str:
    """Return the name that `name` is a copy of, through any of the graph's Identity nodes."""
    copies = {x.output[0]: x.input[0] for x in graph.node if operator_name(x) == "Identity" and x.input and x.output}
    while name in copies:
        name = copies.pop(name)
    return name


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from the graphs around them."""
    names = list(filter(None, node.input))
    for graph in subgraphs(node):
        local = {item.name for items in (graph.input, graph.initializer) for item in items}
        local.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in names_read(inner)), *(out.name for out in graph.output)]
        names += [name for name in used if name not in local]
    return names


def schedule(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs need, in the file's order as far as each comes after its inputs."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise Error(f"two nodes both give the value {name!r}; the model is not valid ONNX")
    needs = [{producers[name] for name in names_read(node) if name in producers} for node in nodes]
    is_ordered = all(need < index for index, earlier in enumerate(needs) for need in earlier)
    order = range(len(nodes)) if is_ordered else _sorted(nodes, needs)
    needed = reachable((producers[name] for name in outputs if name in producers), needs.__getitem__)
    return [nodes[index] for index in order if index in needed]


def _sorted(nodes: Sequence[onnx.NodeProto], needs: Sequence[set[int]]) -> Sequence[int]:
    import networkx  # slow to import, and ONNX asks for files to be in order

    graph = networkx.DiGraph(dict(enumerate(needs))).reverse()
    try:
        return list(networkx.lexicographical_topological_sort(graph))
    except networkx.NetworkXUnfeasible:
        on_cycles = (min(part) for part in networkx.strongly_connected_components(graph) if part & needs[min(part)])
        node = nodes[min(on_cycles)]
        raise Error(f"the node {label(node)!r} depends on itself; the model is not valid ONNX") from None
