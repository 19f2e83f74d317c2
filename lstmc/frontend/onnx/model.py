"""From an ONNX model to a module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from lstmc.errors import Error
from lstmc.frontend.onnx import protos
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.graph import Frame
from lstmc.frontend.onnx.inputs import bind_inputs
from lstmc.frontend.onnx.ops.recurrent import name_carried_outputs
from lstmc.frontend.onnx.reading import ModelFile, Source
from lstmc.frontend.onnx.survey import Survey
from lstmc.ir import Module, Value
from lstmc.ir.dims import Dim
from lstmc.passes.dce import dce


def import_model(
    source: Source,
    *,
    constants: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Iterable[Dim | str]] | None = None,
    trainable: Iterable[str] = (),
) -> Module:
    """The model at a path, or an `onnx.ModelProto`, which is left as it was.

    An unsupported node is no obstacle if nothing needs it, as in the branch that an If does not take.
    """
    file = ModelFile.read(source)
    survey, graph, b = Survey(file.proto), file.proto.graph, OnnxBuilder()
    if not survey.knows_opset:
        survey.refuse_unsupported()
    try:
        arguments = bind_inputs(b, file, constants, shapes, trainable)
        results = Frame(file, protos.local_functions(file.proto), survey.opset).run_graph(b, graph, arguments)
    except Error:
        survey.refuse_unsupported()
        raise
    outputs: dict[str, Value] = {}
    for output, result in zip(graph.output, results, strict=True):
        if not isinstance(result, Value):
            raise Error(f"the output {output.name!r} is a sequence, but must be a tensor; stack it before export")
        outputs[protos.text(output.name)] = result
    if not outputs:
        raise Error("the model has no outputs")
    # What only served to work out shapes is dead by now.
    return dce(name_carried_outputs(b.module(outputs)))
