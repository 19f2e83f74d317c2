"""From an ONNX model to a module."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lstmc.errors import Error
from lstmc.frontend.library.onnx_recurrent import name_carried_outputs
from lstmc.frontend.onnx import protos
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.graph import UNSUPPORTED, Namespace
from lstmc.frontend.onnx.inputs import bind_inputs
from lstmc.frontend.onnx.items import Absent
from lstmc.frontend.onnx.reading import ModelFile, Source
from lstmc.frontend.onnx.survey import Survey
from lstmc.ir import Module, TensorType, Value
from lstmc.ir.calling.declaration import STEPS_OF_THE_CALL
from lstmc.ir.module import as_module
from lstmc.ir.onnx.metadata import stored_module
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import BOOL
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.precision.keep_bytes import keep_bytes
from lstmc.passes.specialize import specialize


def import_model(
    source: Source | ModelFile,
    *,
    constants: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Iterable[Dim | str]] | None = None,
    trainable: Collection[str] = (),
    max_steps: int | str | None = None,
) -> Module:
    """The model at a path, or an `onnx.ModelProto`, which is left as it was.

    An unsupported node is no obstacle if nothing needs it, as in the branch that an If does not take.
    """
    file = source if isinstance(source, ModelFile) else ModelFile.read(source)
    if not trainable and (stored := stored_module(file.proto, file.array)):
        return specialize(as_module(stored), constants=constants, shapes=shapes)
    survey, read = Survey(file), partial(_import, file, max_steps, constants=constants, trainable=trainable)
    if not survey.knows_opset:
        survey.refuse_unsupported()
    try:
        module = read(shapes=shapes)
    except Error:
        survey.refuse_unsupported()
        raise
    if shapes and _may_have_broadcast(module, shapes):
        with contextlib.suppress(Error):
            return specialize(read(), shapes=shapes)
    return module


def obstacles(source: Source, max_steps: int | None = None) -> list[str]:
    """Everything that keeps a model from compiling, short of what hides behind a node that fails."""
    file, b = ModelFile.read(source), OnnxBuilder(max_steps=max_steps)
    survey, b.problems = Survey(file), []
    with contextlib.suppress(Error):
        Namespace(file, file.opset).run_graph(b, file.proto.graph, bind_inputs(b, file))
    unbounded = [str(refusal) for size, refusal in b.open_sizes.items() if b.sizes.simplify(size) == size]
    return [*survey.problems, *(x for x in b.problems if UNSUPPORTED not in x), *unbounded]


def _may_have_broadcast(module: Module, shaped: Collection[str]) -> bool:
    """Whether a size of 1 from the caller may have stretched to a symbol of another input, and left it free.

    Someone who fixes a batch at 1 means the state's batch too. Fixing it after the import has that effect.
    """
    inputs = {name: type for name, type in module.inputs.items() if name != STEPS_OF_THE_CALL}
    has_one = any(1 in inputs[name].shape for name in shaped if name in inputs)
    return has_one and not all(type.is_static for name, type in inputs.items() if name not in shaped)


def _import(file: ModelFile, max_steps: int | str | None, **inputs: Any) -> Module:
    """The `inputs` are the options of `bind_inputs`."""
    graph, b = file.proto.graph, OnnxBuilder(max_steps=None if max_steps is None else dims.as_dim(max_steps))
    b.wrong_guesses = file.wrong_guesses
    arguments = bind_inputs(b, file, **inputs)
    if max_steps == STEPS_OF_THE_CALL:
        b.input(STEPS_OF_THE_CALL, TensorType((STEPS_OF_THE_CALL, 0), BOOL))
    try:
        results = list(map(b.read, Namespace(file, file.opset).run_graph(b, graph, arguments)))
    except Error:
        if b.guesses and not file.wrong_guesses:  # the rest of the model may fit only the other ranks
            with contextlib.suppress(Error):
                return _import(replace(file, wrong_guesses=tuple(b.guesses)), max_steps, **inputs)
        b.refuse_open_sizes()  # the likelier cause, as the node that failed may have needed one of them
        raise
    b.refuse_open_sizes()
    outputs: dict[str, Value] = {}
    for output, result in zip(graph.output, results, strict=True):
        if not isinstance(result, Value):
            kind, remedy = ("an empty optional", "drop") if isinstance(result, Absent) else ("a sequence", "stack")
            raise Error(f"the output {output.name!r} is {kind}, but must be a tensor; {remedy} it before export")
        outputs[protos.text(output.name)] = result
    if not outputs:
        raise Error("the model has no outputs")
    # What only served to work out shapes is dead by now.
    module = dce(name_carried_outputs(b.module(outputs)))
    # Done here, it gives both backends the same sums, and so the same steps when those are quantised again.
    return keep_bytes(module)
