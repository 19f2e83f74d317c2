"""What a model holds and what it needs, found without importing it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from lstmc.errors import Error
from lstmc.frontend.onnx import protos
from lstmc.frontend.onnx.ops import OPERATORS
from lstmc.frontend.onnx.reading import ELEMENT_TYPES, ModelFile, Source, element_type_name
from lstmc.frontend.onnx.registry import NEWEST_OPSET, OLDEST_OPSET, schema_of
from lstmc.ir.calling.signature import name_list
from lstmc.ir.types import shape_text
from lstmc.support.limits import MAX_NESTING, MAX_NODES

_QUANTISED = ("Quant", "quant", "QLinear", "Integer", "NBits", "QGemm")

_LAYOUTS = ("nchwc", "nhwc")
_TIED_TO_A_CPU = (
    " (ONNX Runtime laid it out for one CPU; use the original model, or save it at the level ORT_ENABLE_EXTENDED)"
)


@dataclass(frozen=True)
class Summary:
    """A model as its file declares it. Types are text, such as "float32[batch, ?, 6]"."""

    opset: int
    inputs: dict[str, str]
    outputs: dict[str, str]
    weights: dict[str, str]
    parameters: int
    operators: dict[str, int]
    unsupported: list[str]


def unsupported(source: Source) -> list[str]:
    """One line for each operator, attribute or element type that lstmc lacks, with the nodes that use it."""
    return Survey(ModelFile.read(source)).problems


def summarize(source: Source) -> Summary:
    """Describe a model as its file declares it, even if it cannot be imported."""
    file = ModelFile.read(source)
    survey, graph = Survey(file), file.proto.graph
    initialized = {tensor.name for tensor in graph.initializer}
    return Summary(
        file.opset,
        {protos.text(x.name): _declared(x.type) for x in graph.input if x.name not in initialized},
        {protos.text(x.name): _declared(x.type) for x in graph.output},
        {name: _type_name(tensor.data_type) + shape_text(tensor.dims) for name, tensor in survey.weights.items()},
        sum(math.prod(tensor.dims) for tensor in survey.weights.values()),
        dict(survey.operators.most_common()),
        survey.problems,
    )


class Survey:
    """One walk over the graphs and the functions that they call. It enforces the limits on size and nesting."""

    def __init__(self, file: ModelFile) -> None:
        self.operators: Counter[str] = Counter()
        self.weights: dict[str, onnx.TensorProto] = {}
        self._functions = file.functions
        self._function_sizes: dict[protos.FunctionKey, int] = {}
        self._users: dict[str, list[str]] = {}
        self._problems: list[str] = []
        newest = onnx.defs.onnx_opset_version()
        self.knows_opset = 1 <= file.opset <= newest
        if not self.knows_opset:
            self._problems.append(f"opset {file.opset}, which is not among {OLDEST_OPSET} to {newest}")
        for value in file.proto.graph.input:
            if not (tensor := protos.tensor_type(value.type)):
                self._problems.append(f"the input {value.name!r}, which is not a tensor")
            elif (code := tensor.elem_type) not in ELEMENT_TYPES:
                self._problems.append(f"the element type {element_type_name(code)} of the input {value.name!r}")
        if self._graph(file.proto.graph, file.opset if self.knows_opset else newest, 0) > MAX_NODES:
            raise Error(f"with its functions inlined, the model has more nodes than the limit of {MAX_NODES:,}")

    @property
    def problems(self) -> list[str]:
        at_nodes = (
            f"{problem}, at node{'s' * (len(users) > 1)} {name_list(users)}" for problem, users in self._users.items()
        )
        return [*self._problems, *at_nodes]

    def refuse_unsupported(self) -> None:
        if problems := self.problems:
            lines = "".join(f"\n  {problem}" for problem in problems)
            raise Error(
                f"lstmc does not support these parts of the model:{lines}\n"
                "Export it without them; docs/onnx.md lists what is supported."
            ) from None

    def _graph(self, graph: onnx.GraphProto, opset: int, depth: int) -> int:
        self._problems += [f"the sparse initializer {sparse.values.name!r}" for sparse in graph.sparse_initializer]
        self.weights.update((protos.text(tensor.name), tensor) for tensor in graph.initializer)
        return self._nodes(graph.node, [output.name for output in graph.output], opset, depth)

    def _nodes(self, nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], opset: int, depth: int) -> int:
        """How many nodes these come to, once the functions are inlined."""
        if depth > MAX_NESTING:
            raise Error(f"the model's graphs and functions nest deeper than the limit of {MAX_NESTING}")
        count = 0
        for node in nodes:
            self.operators[protos.text(node.op_type)] += 1
            if node.op_type == "Constant":
                # Some exporters keep the weights in nodes. Scalars and integers there are shapes and settings.
                tensors = (attribute.t for attribute in node.attribute if attribute.t.dims)
                self.weights.update((protos.label(node), t) for t in tensors if "float" in _type_name(t.data_type))
            count += 1 + sum(self._graph(graph, opset, depth + 1) for graph in protos.subgraphs(node))
            if (key := protos.callee(node)) in self._functions:
                if key not in self._function_sizes:
                    function = self._functions[key]
                    own_opset = protos.default_opset(function.opset_import, opset)
                    self._function_sizes[key] = self._nodes(function.node, function.output, own_opset, depth + 1)
                count += self._function_sizes[key]
        for node in protos.schedule(nodes, outputs):
            if protos.callee(node) not in self._functions:
                for problem in node_problems(node, node.attribute, opset):
                    self._users.setdefault(problem, []).append(protos.label(node))
        return count


def node_problems(node: onnx.NodeProto, attributes: Iterable[onnx.AttributeProto], opset: int) -> Iterator[str]:
    """What is unsupported about a node that has these attributes."""
    name = protos.operator_name(node)
    if not (operator := OPERATORS.get(name)):
        quantised = "quantised " if any(part in name for part in _QUANTISED) else ""
        yield f"the {quantised}operator {name}" + _TIED_TO_A_CPU * any(part in name.lower() for part in _LAYOUTS)
        return
    schema = schema_of(name, opset)
    # In an older opset, an operator is supported if its definition was still the same in the oldest one.
    lasting = schema_of(name, max(opset, OLDEST_OPSET))
    if not (schema and lasting and lasting.since_version == schema.since_version <= NEWEST_OPSET):
        yield f"the operator {name} in opset {opset}"
        return
    defined: Mapping[str, Any] = schema.attributes
    for attribute in attributes:
        key = attribute.name
        if key not in defined or not operator.takes(key):
            # An attribute that another opset defines is a sign that the model names the wrong one.
            misplaced = operator.takes(key)
            yield f"the attribute {protos.text(key)} of {name}" + f" in opset {opset}" * misplaced
        elif attribute.ref_attr_name:
            continue
        elif attribute.type != defined[key].type.value:
            yield f"the attribute {key} of {name} with a type other than {defined[key].type.name.lower()}"
        elif (choices := operator.choices(key)) and (value := protos.attribute_value(attribute)) not in choices:
            yield f"{name} with {key}={value!r}"
        elif (name, key) == ("Cast", "to") and attribute.i not in ELEMENT_TYPES:
            yield f"Cast to {element_type_name(attribute.i)}"


def _type_name(code: int) -> str:
    return str(ELEMENT_TYPES[code]) if code in ELEMENT_TYPES else element_type_name(code)


def _declared(type: onnx.TypeProto) -> str:
    if type.HasField("optional_type"):
        return f"optional {_declared(type.optional_type.elem_type)}"
    if not type.HasField("tensor_type"):
        return str(type.WhichOneof("value") or "unknown").removesuffix("_type")
    tensor = type.tensor_type
    shape = protos.declared_shape(tensor)
    return _type_name(tensor.elem_type) + shape_text(
        ["..."] if shape is None else ["?" if n is None else n for n in shape]
    )
