"""From a command's options, by the names that `options.py` gives them, to the source that they describe."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import lstmc
from lstmc.cli.literals import parse_constant, parse_shape
from lstmc.cli.options import COMPILER_OPTIONS
from lstmc.compiler.loading import Shapes
from lstmc.compiler.options import Options
from lstmc.compiler.selection import with_passes
from lstmc.errors import Error
from lstmc.frontend.weights.checkpoints import module_from_weights
from lstmc.ir import Module
from lstmc.ir.reading import load_piped
from lstmc.passes.pipeline import INT8_PRECISION
from lstmc.runtime.carry import checked_carry
from lstmc.support.files import KERAS_SUFFIXES, WEIGHTS_SUFFIXES
from lstmc.workbench.source import Source

_STANDARD_INPUT = Path("-")
_LAYER_OPTIONS = ("prefix", "batch_first", "nonlinearity")
_WORKLOAD_OPTIONS = ("iterations", "hidden", "batch", "shared_weights", "weights")


def source_from(given: Mapping[str, Any]) -> Source:
    """`given` holds the options that the user gave, and the `layers` of the plugins, which have run."""
    settings = {name: given.get(name) for name in COMPILER_OPTIONS} | {"keep_denormals": "keep_denormals" in given}
    path = given.get("path")
    return Source(
        title="standard input" if path == _STANDARD_INPUT else str(path or "the unrolled LSTM workload"),
        load=_loader(path, given),
        options=with_passes(Options.checked(**settings, backend="llvm"), None),
        passes=given.get("passes"),
        seed=given["seed"],
        shapes={name: parse_shape(name, text) for name, text in given.get("shapes", {}).items()},
        given_carry=given.get("carry", {}),
        along=given.get("along"),
        stateful=given.get("stateful"),
    )


def _loader(path: Path | None, given: Mapping[str, Any]) -> Callable[[Shapes], Module]:
    origin = functools.cache(lambda: _origin(path, given))  # standard input can be read only once

    def load(shapes: Shapes) -> Module:
        source, weights = origin()
        module = lstmc.load(
            source,
            constants=weights | {name: parse_constant(name, text) for name, text in given.get("constants", {}).items()},
            shapes=shapes,
            trainable=given.get("trainable", ()),
            max_steps=given.get("max_steps"),
            signature=given.get("signature"),
            # The same plugins may serve a `.lir` file that was made from the Keras file.
            layers=given["layers"] if path and path.suffix.lower() in KERAS_SUFFIXES else None,
        )
        if "grad" in given and given.get("precision") == INT8_PRECISION:
            raise Error("a quantised product has no gradient; leave out --grad or --precision int8")
        if "grad" in given:
            module = lstmc.passes.gradient(module)
        if "carry" in given:
            checked_carry(module, given["carry"])
        return module

    return load


def _origin(path: Path | None, given: Mapping[str, Any]) -> tuple[Module | Path, dict[str, Any]]:
    """What to load, and the weights to bind in it."""
    is_weights_file = path is not None and path.suffix.lower() in WEIGHTS_SUFFIXES
    layer, workload = ({x: given[x] for x in names if x in given} for names in (_LAYER_OPTIONS, _WORKLOAD_OPTIONS))
    if layer and not is_weights_file:
        raise Error(f"{_flag(layer)} applies to weights files only ({', '.join(WEIGHTS_SUFFIXES)}); leave it out")
    if path is None:
        binds = workload.pop("weights", "constants") == "constants"
        module, weights = lstmc.workloads.unrolled_lstm(**workload, seed=given["seed"])
        return module, weights if binds else {}
    if "weights" in workload:
        raise Error("--weights applies to the built-in workload only; for an ONNX file's weights use --trainable")
    if workload:
        raise Error(f"{_flag(workload)} applies to the built-in workload only; for a file's sizes use --shape")
    if is_weights_file:
        return module_from_weights(path, **layer), {}
    return load_piped(sys.stdin.buffer.read() if sys.stdin else b"") if path == _STANDARD_INPUT else path, {}


def _flag(options: Mapping[str, Any]) -> str:
    return f"--{next(iter(options)).replace('_', '-')}"
