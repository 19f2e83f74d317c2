"""From a file to a module, with the inputs and outputs of its model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lstmc.errors import Error, suggestion, within
from lstmc.frontend.keras.calls import ModelContext, Tensor, check_built_in, exporting
from lstmc.frontend.keras.description import MODELS, Functions, Layer, described, function_name
from lstmc.frontend.keras.files import read_keras
from lstmc.frontend.keras.weights import attach_weights
from lstmc.frontend.keras.wiring import ends_of, inputs_of, run_model, shape_and_dtype
from lstmc.frontend.library.settings import Settings, integer
from lstmc.ir import Builder, Module, TensorType
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.support.files import read_bytes
from lstmc.support.names import distinct, numbered


def import_keras(path: Path, shapes: Mapping[str, Any], functions: Functions) -> Module:
    """An input that `shapes` gives another batch size or length than the file's gets a symbol there."""
    content = read_bytes(path, "a Keras model")
    with within(f"'{path}'"):
        file = read_keras(content)
        model = described(file.model.content, functions)
        if model.kind not in MODELS or model.is_custom:
            raise Error(f"{model} is not a Sequential or Functional model; {exporting(file.version)}")
        _check_used(functions, model)
        for layer in model.walk():
            check_built_in(layer, file.version)
        attach_weights(model, file)

        context = ModelContext(b := Builder(), file, functions)
        lengths = numbered("T")
        types = [(name, _input_type(b, config, shapes.get(name), lengths)) for name, config in inputs_of(model)]
        inputs = [Tensor(b.input(*typed)) for typed in types]
        outputs = run_model(context, model, inputs)
        names = distinct([*_output_names(model, len(outputs)), *context.next_states])
        return b.module(dict(zip(names, [*(y.value for y in outputs), *context.next_states.values()], strict=True)))


def _check_used(functions: Functions, model: Layer) -> None:
    layers = [layer for layer in model.walk() if layer.kind not in ("InputLayer", *MODELS)]
    names = {name for layer in layers for name in (layer.name, layer.kind)}
    names |= {function_name(x) for layer in layers for key, x in layer.config.items() if key.endswith("activation")}
    for name in sorted(functions.keys() - names):
        raise Error(
            f"`layers` names {name!r}, but no layer, class or activation has that name{suggestion(name, names)}"
        )


def _input_type(b: Builder, config: Settings, wanted: Any, lengths: Iterator[str]) -> TensorType:
    declared, dtype = shape_and_dtype(config)
    config.skip("name", "trainable")
    config.only(sparse=False, ragged=False, optional=False)
    config.finish()
    wanted = wanted if isinstance(wanted, Sequence) and len(wanted) == len(declared) else declared
    shape: list[Dim] = []
    for axis, size in enumerate(declared):
        if size is None or (axis < 2 and wanted[axis] != size):
            b.sizes.declare(name := next(lengths) if axis else "B")
            shape.append(dims.symbol(name))
        else:
            shape.append(integer(size, "batch_shape", 1))
    return TensorType(tuple(shape), dtype)


def _output_names(model: Layer, count: int) -> list[str]:
    if model.kind == "Sequential":
        return [model.inner[-1].name] * count
    return [name for name, _ in ends_of(model, "output_layers")]
