"""Turns ONNX nodes into IR, one at a time, with functions inlined."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import NodeProto, TensorProto

from lstmc.errors import Error
from lstmc.frontend.onnx import protos
from lstmc.frontend.onnx.builder import AlreadyReported, GraphAttribute, OnnxBuilder
from lstmc.frontend.onnx.items import Absent, Item, Partial
from lstmc.frontend.onnx.ops.runtime_dialect import RUNTIME_DIALECT
from lstmc.frontend.onnx.reading import ModelFile
from lstmc.frontend.onnx.registry import OPERATORS, Operator, schema_of
from lstmc.frontend.onnx.survey import node_problems
from lstmc.ir.graph import Value
from lstmc.ir.onnx.writer import type_proto
from lstmc.ir.types import FLOAT32, NARROW_FLOATS, is_float
from lstmc.support.limits import MAX_NESTING

UNSUPPORTED = "lstmc does not support"

Operands = Sequence[Item | None]
Attributes = Mapping[str, onnx.AttributeProto]
_Option = onnx.defs.OpSchema.FormalParameterOption


@dataclass(frozen=True)
class Namespace:
    """The names that a list of nodes can see. `bound` holds the attributes of the function call around them.

    With `inherited`, the nodes are ONNX's definition of an operator, and keep the origin of the user's node.
    """

    file: ModelFile
    opset: int
    values: ChainMap[str, Item | None] = field(default_factory=ChainMap)
    bound: Attributes = field(default_factory=dict)
    depth: int = 0
    inherited: bool = False

    def run_graph(self, b: OnnxBuilder, graph: onnx.GraphProto, arguments: Mapping[str, Item]) -> list[Item]:
        """The graph's outputs, which may be `Partial`. An argument takes the place of an initializer with its name."""
        frame = replace(self, values=self.values.new_child(dict(arguments)), depth=self.depth + 1)
        outputs = [output.name for output in graph.output]
        results = frame._run(b, graph.node, outputs, [x for x in graph.initializer if x.name not in arguments])
        if None in results:
            raise Error(f"the graph's output {outputs[results.index(None)]!r} has no value")
        return [result for result in results if result is not None]

    def _lookup(self, name: str) -> Item | None:
        if name and name not in self.values:
            raise Error(f"nothing gives the value {name!r}; the model is not valid ONNX")
        return self.values[name] if name else None

    def _run(
        self, b: OnnxBuilder, nodes: Sequence[NodeProto], outputs: Sequence[str], weights: Iterable[TensorProto] = ()
    ) -> list[Item | None]:
        """Emit the nodes and the weights that the outputs need, and return those outputs."""
        nodes = protos.schedule(nodes, outputs)
        used = {*outputs, *(name for node in nodes for name in protos.names_read(node))}
        for tensor in weights:
            if tensor.name in used:
                self.values[tensor.name] = b.root.constant(self.file.array(tensor), name=protos.text(tensor.name))
        if self.depth > MAX_NESTING:
            raise Error(f"the model's graphs and functions nest deeper than the limit of {MAX_NESTING}")
        failed: set[str] = set()
        for node in nodes:
            if b.problems is not None and failed.intersection(protos.names_read(node)):
                failed.update(filter(None, node.output))
                continue
            try:
                self._emit(b, node, used)
            except Error as error:
                if b.problems is None:
                    raise
                b.problems += [] if isinstance(error, AlreadyReported) else [str(error)]
                failed.update(filter(None, node.output))
        if failed:
            raise AlreadyReported
        return [self._lookup(name) for name in outputs]

    def _emit(self, b: OnnxBuilder, node: NodeProto, used: Collection[str]) -> None:
        wanted = [bool(name) and name in used for name in node.output]
        with b.at("" if self.inherited else f"{protos.text(node.op_type)} node {protos.label(node)!r}"):
            try:
                results = self._node(b, node, [self._lookup(name) for name in node.input], wanted)
                if any(wanted[len(results) :]):
                    raise Error(f"only {len(results)} of its {len(node.output)} outputs can be computed")
            except Error as error:
                raise _located(error, b.origin) from error.__cause__
            except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
                raise _located(self._malformed(node, error), b.origin) from error
        self.values.update((name, result) for name, result in zip(node.output, results, strict=False) if name)

    def _malformed(self, node: NodeProto, cause: Exception) -> Error:
        """An operator checks what users get wrong. This is for the rest of what a file can hold."""
        types = [str(x.type) for x in map(self.values.get, node.input) if isinstance(x, Value)]
        return Error(
            f"it cannot be compiled with its attributes and the inputs ({', '.join(types)}): {cause}; "
            "check the model with onnx.checker.check_model(model, full_check=True)"
        )

    def _node(
        self, b: OnnxBuilder, node: NodeProto, inputs: list[Item | None], wanted: Sequence[bool]
    ) -> Sequence[Item | None]:
        attributes = {
            attribute.name: _renamed(self.bound[attribute.ref_attr_name], attribute.name)
            if attribute.ref_attr_name
            else attribute
            for attribute in node.attribute
            if not attribute.ref_attr_name or attribute.ref_attr_name in self.bound
        }
        if function := self.file.functions.get(protos.callee(node)):
            return self._inline(b, function, node, inputs, attributes)
        for problem in node_problems(node, attributes.values(), self.opset):
            raise Error(f"{UNSUPPORTED} {problem}")
        operator, schema = OPERATORS[name := protos.operator_name(node)], schema_of(name, self.opset)
        assert schema
        if name != "Identity":
            inputs = [None if x is None else b.read(x) for x in inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        _check_operands(schema, operator, inputs, attributes)
        if not operator.function:
            defaults = {key: a.default_value for key, a in schema.attributes.items() if a.default_value.type}
            function = _definition(b, schema, self.opset, node, inputs, attributes)
            return replace(self, inherited=True)._inline(b, function, node, inputs, {**defaults, **attributes})

        narrow = next((x.dtype for x in inputs[:1] if isinstance(x, Value) and x.dtype in NARROW_FLOATS), None)
        if operator.widen:
            inputs = [b.cast(x, FLOAT32) if isinstance(x, Value) and x.dtype in NARROW_FLOATS else x for x in inputs]
        emit = RUNTIME_DIALECT.get(name, operator) if self.file.follows_runtime else operator
        with b.handling(self.opset, wanted):
            returned = emit(b, *inputs, **{key: self._attribute(a) for key, a in attributes.items()})
        results: list[Any] = returned if isinstance(returned, list) else [returned]
        if any(is_read and x is None for is_read, x in zip(wanted, results, strict=False)):
            raise Error("an output that only training needs is in use; export the model for inference")
        if operator.widen and narrow:
            results = [b.cast(x, narrow) if x and x.dtype == FLOAT32 else x for x in results]
        return results

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.type == attribute.GRAPH:
            return GraphAttribute(attribute.g, self.run_graph)
        return self.file.array(attribute.t) if attribute.type == attribute.TENSOR else protos.attribute_value(attribute)

    def _inline(
        self, b: OnnxBuilder, function: onnx.FunctionProto, call: NodeProto, inputs: Operands, attributes: Attributes
    ) -> list[Item | None]:
        bound = {**{default.name: default for default in function.attribute_proto}, **attributes}
        declared = {*function.attribute, *(default.name for default in function.attribute_proto)}
        if any(inputs[len(function.input) :]) or not (self.inherited or bound.keys() <= declared):
            raise Error("it has inputs or attributes that its function does not declare")
        values: dict[str, Item | None] = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        opset = protos.default_opset(function.opset_import, self.opset)
        frame = Namespace(self.file, opset, ChainMap(values), bound, self.depth + 1, self.inherited)
        outputs = [inner if outer else "" for inner, outer in zip(function.output, call.output, strict=False)]
        return frame._run(b, function.node, outputs)


def _located(error: Error, origin: str) -> Error:
    """`error`, with its message led by the innermost node that it came through."""
    if not getattr(error, "located", False):
        error.args = (str(error) if str(error).startswith(origin) else f"{origin}: {error}",)
        vars(error)["located"] = True
    return error


def _renamed(attribute: onnx.AttributeProto, name: str) -> onnx.AttributeProto:
    copy = onnx.AttributeProto()
    copy.CopyFrom(attribute)
    copy.name = name
    return copy


def _check_operands(schema: onnx.defs.OpSchema, operator: Operator, inputs: Operands, attributes: Attributes) -> None:
    formals = schema.inputs
    if len(inputs) > schema.max_input:
        raise Error(f"it has {len(inputs)} inputs, but takes at most {schema.max_input}")
    for index in range(max(len(inputs), schema.min_input)):
        formal, given = formals[min(index, len(formals) - 1)], inputs[index] if index < len(inputs) else None
        if given is None and formal.option != _Option.Optional and (index < len(inputs) or formal.min_arity):
            raise Error(f"its input {formal.name} is missing")
        if isinstance(given, Absent) and not any(kind.startswith("optional") for kind in formal.types):
            raise Error(f"its input {formal.name} is an optional with no element")
        takes_sequence = operator.sequences and any("seq" in kind for kind in formal.types)
        if not isinstance(given, Value | Absent | Partial | None) and not takes_sequence:
            raise Error(f"its input {formal.name} is a sequence, but must be a tensor")
        if isinstance(given, Value) and all("seq" in kind for kind in formal.types):
            raise Error(f"its input {formal.name} is a tensor, but must be a sequence")
        if isinstance(given, Value) and is_float(given.dtype) and all("int" in kind for kind in formal.types):
            raise Error(f"its input {formal.name} is {given.type}, but must hold integers")
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in attributes:
            raise Error(f"its attribute {name} is missing")


def _definition(
    b: OnnxBuilder, schema: Any, opset: int, node: NodeProto, inputs: Sequence[Any], attributes: Attributes
) -> onnx.FunctionProto:
    """The function that ONNX defines an operator by. Some depend on the node's attributes and input types."""
    fixed = [version for version in schema.function_opset_versions if version <= opset]
    dependent = [version for version in schema.context_dependent_function_opset_versions if version <= opset]
    content = schema.get_function_with_opset_version(max(fixed)) if fixed else b""
    if dependent:
        given = [f"input{index}" if x else "" for index, x in enumerate(inputs)]
        call = NodeProto(op_type=node.op_type, input=given, output=node.output, attribute=attributes.values())
        types = [type_proto(b.sizes.simplify_type(x.type)).SerializeToString() if x else b"" for x in inputs]
        content = schema.get_context_dependent_function_with_opset_version(
            max(dependent), call.SerializeToString(), types
        )
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(content)
    if not function.node:
        raise Error(f"ONNX does not define it for these inputs and attributes in opset {opset}")
    return function
