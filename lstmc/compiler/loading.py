"""`lstmc.load`: any supported source as a module."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.ir.module import Stateful, as_module, in_both_forms
from lstmc.ir.shapes import dims
from lstmc.passes.specialize import specialize
from lstmc.passes.streaming import Block, derive_stream
from lstmc.support.arguments import explained
from lstmc.support.concurrency import compiling
from lstmc.support.files import AMPLIFIER_SUFFIXES, KERAS_SUFFIXES, TFLITE_SUFFIXES, WEIGHTS_SUFFIXES, read_bytes
from lstmc.support.limits import checked_steps

Shapes = Mapping[str, Sequence[dims.Dim]]


@explained
@compiling()
def load(
    source: Any,
    *,
    constants: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    trainable: Iterable[str] = (),
    max_steps: int | None = None,
    signature: str | None = None,
    layers: Mapping[str, Callable[..., Any]] | None = None,
) -> Module:
    """Read an ONNX, Keras, TFLite, `.nam`, RTNeural, GuitarML, `.lir` or weights file, or an `onnx.ModelProto`.

    constants: values for inputs, which are then inputs no longer.
    shapes: shapes for inputs, of integers and symbols, as in `("B", 576)`.
    trainable: ONNX initializers to turn into inputs.
    max_steps: the bound for ONNX and TFLite loops that show none. A call that would pass it fails.
    signature: the signature of a TFLite file to read. Inputs and outputs then have its names, and not the tensors'.
    layers: functions over `lstmc.ops` for a Keras file's own code, by the name of a layer, a class or an activation.
    """
    max_steps = checked_steps(max_steps)
    for option, given in (("constants", constants), ("shapes", shapes)):
        if given is not None and not isinstance(given, Mapping):
            raise Error(f"{option} must be a dict keyed by input name, not {type(given).__name__}")
    if not isinstance(trainable, Iterable):
        raise Error(f"trainable must list the names of initializers, but it is {trainable!r}")
    trainable = (trainable,) if isinstance(trainable, str) else tuple(trainable)
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if layers is not None and not (
        isinstance(layers, Mapping) and all(isinstance(name, str) and callable(f) for name, f in layers.items())
    ):
        raise Error(f"layers must be a dict from names to functions, but it is {layers!r}")
    if layers and not (path and path.suffix.lower() in KERAS_SUFFIXES):
        raise Error("layers stands in for the code of a Keras file, but this source is not one; leave it out")
    if signature is not None and not (isinstance(signature, str) and path and path.suffix.lower() in TFLITE_SUFFIXES):
        raise Error(f"signature is {signature!r}, but must name a signature of a TFLite file; else leave it out")

    if type(source).__name__ == "ModelProto" or (path and path.suffix.lower() == ".onnx"):
        from lstmc.frontend.onnx import import_model

        return import_model(source, constants=constants, shapes=shapes, trainable=trainable, max_steps=max_steps)

    if trainable:
        raise Error("trainable names ONNX initializers, but this source is not an ONNX model; leave it out")
    if not path and not isinstance(source, Module):
        raise Error(
            f"a model must be a Module, a path or an onnx.ModelProto, not {type(source).__name__}; "
            "for a Python function use lstmc.jit or lstmc.trace"
        )
    module = _read(path, shapes or {}, layers or {}, signature, max_steps) if path else source
    return (
        in_both_forms(module, partial(specialize, constants=constants, shapes=shapes))
        if constants or shapes
        else module
    )


def with_variables(module: Module, carry: Mapping[str, str], *, stateful: bool | None) -> Stateful:
    """Returns a module with all that it carries. By default, that takes in its variables only beside other state."""
    if module.stateful and stateful is False:
        return Stateful(as_module(module), carry)
    if module.stateful and (stateful or carry):
        return Stateful(module.stateful.module, {**module.stateful.carry, **carry})
    if stateful:
        raise Error("stateful carries a TFLite model's variables, but this model has none; use carry, or leave it out")
    return Stateful(module, carry)


def load_block(load_with: Callable[[Shapes], Module], shapes: Shapes, along: str, carry: Mapping[str, str]) -> Block:
    """Loads the module for one block of the size `along`.

    In `shapes`, a number in the place of that size is the size of a block, and not of the whole sequence.
    """
    growing = growing_shapes(load_with, shapes, along)
    block = derive_stream(load_with(growing), along, carry)
    if growing is shapes:
        return block
    if block.whole_strides:
        with contextlib.suppress(Error):  # the blocks are not whole strides
            return block.whole_strides.map(partial(specialize, shapes=shapes))
    fixed, (name, axis) = specialize(block.module, shapes=shapes), next(iter(block.pacing.inputs.items()))
    least = dims.evaluate(block.module.inputs[name].shape[axis], {along: block.pacing.flush_steps})
    if isinstance(size := fixed.inputs[name].shape[axis], int) and size < least:
        raise Error(
            f"a block of {size} has no room for the last results of this stream; "
            f"make axis {axis} of {name!r} at least {least}, or leave it as {along}"
        )
    return Block(fixed, block.carry, block.pacing)


def growing_shapes(load_with: Callable[[Shapes], Module], shapes: Shapes, along: str) -> Shapes:
    """Gives the size `along` back to the axes for which `shapes` has the size of a block."""
    if not shapes or along in load_with(shapes).symbols:
        return shapes
    declared = load_with({}).inputs
    return {
        name: [
            old if along in dims.symbols(old) else new for old, new in zip(declared[name].shape, shape, strict=False)
        ]
        for name, shape in shapes.items()
    }


def _read(
    path: Path,
    shapes: Mapping[str, Any],
    layers: Mapping[str, Callable[..., Any]],
    signature: str | None,
    max_steps: int | None,
) -> Module:
    suffix = path.suffix.lower()
    if suffix == ".lir":
        from lstmc.ir import reading

        return reading.load(path)
    if suffix in KERAS_SUFFIXES:
        from lstmc.frontend.keras import import_keras

        return import_keras(path, shapes, layers)
    if suffix in TFLITE_SUFFIXES:
        from lstmc.frontend.tflite import import_tflite

        return import_tflite(path, signature, max_steps)
    if suffix in AMPLIFIER_SUFFIXES:
        from lstmc.frontend.amplifiers import import_amplifier

        return import_amplifier(path)
    if suffix in WEIGHTS_SUFFIXES:
        from lstmc.frontend.weights.checkpoints import module_from_weights

        return module_from_weights(path)
    read_bytes(path, "a model")  # a missing file is the likelier mistake, so it is reported first
    raise Error(
        f"cannot tell what '{path}' holds; the name of a model ends in .onnx or .lir, or in one of "
        f"{', '.join((*KERAS_SUFFIXES, *TFLITE_SUFFIXES, *AMPLIFIER_SUFFIXES))}, "
        f"and that of a weights file in one of {', '.join(WEIGHTS_SUFFIXES)}"
    )
