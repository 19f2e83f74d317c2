"""Reads the interface that a model declares, and declares it anew to suit a call."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping

import onnx
from onnx.external_data_helper import _get_all_tensors, uses_external_data

from lstmc.frontend.onnx import protos
from lstmc.frontend.onnx.reading import ELEMENT_TYPES, element_type_name
from lstmc.ir.calling.declaration import Declaration, Declared, ModelMetadata


def declaration(model: onnx.ModelProto) -> Declaration:
    graph, outputs = model.graph, model.graph.output
    if any(_declared(x.type).shape is None for x in outputs):
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            outputs = onnx.shape_inference.infer_shapes(model).graph.output
    weights = {tensor.name for tensor in graph.initializer}
    texts = model.producer_name, graph.name, graph.doc_string, model.domain, model.doc_string
    producer, name, graph_description, domain, description = map(protos.text, texts)
    properties = {protos.text(entry.key): protos.text(entry.value) for entry in model.metadata_props}
    return Declaration(
        {x.name: _declared(x.type) for x in graph.input if x.name not in weights},
        # Before version 4, every initializer had to be listed as an input, so that says nothing.
        {x.name: _declared(x.type) for x in graph.input if x.name in weights and model.ir_version >= 4},
        [(protos.text(x.name), _declared(x.type)) for x in outputs],
        ModelMetadata(producer, name, graph_description, domain, description, model.model_version, properties),
        tuple(dict.fromkeys(map(_location, filter(uses_external_data, _get_all_tensors(model))))),
    )


def _location(tensor: onnx.TensorProto) -> str:
    return protos.text({entry.key: entry.value for entry in tensor.external_data}.get("location", ""))


def _declared(type: onnx.TypeProto) -> Declared:
    tensor = protos.tensor_type(type) or type.tensor_type
    text = f"tensor({element_type_name(tensor.elem_type)})"
    text = f"optional({text})" if type.HasField("optional_type") else text
    return Declared(text, ELEMENT_TYPES.get(tensor.elem_type), protos.declared_shape(tensor))


def redeclare(graph: onnx.GraphProto, shapes: Mapping[str, protos.Sizes], overridden: Collection[str]) -> None:
    """Gives inputs new shapes, and takes the initializers from those that are `overridden`. It changes `graph`."""
    for value in graph.input:
        if value.name in shapes and (tensor := protos.tensor_type(value.type)):
            tensor.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.elem_type, shapes[value.name]).tensor_type)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in overridden:
            del graph.initializer[index]
