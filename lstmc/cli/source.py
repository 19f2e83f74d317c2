"""From a command's options to the module, the model and the inputs that they describe."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import click

import lstmc
from lstmc.cli import output
from lstmc.cli.input_files import read_inputs, read_samples
from lstmc.cli.literals import parse_constant, parse_shape
from lstmc.cli.plugins import run_plugin
from lstmc.compiler.loading import growing_shapes, load_block, with_variables
from lstmc.compiler.options import Options
from lstmc.compiler.pipeline import with_passes
from lstmc.errors import Error
from lstmc.frontend.weights.checkpoints import module_from_weights
from lstmc.ir import Module
from lstmc.ir.module import Stateful, require_one_form
from lstmc.ir.reading import load_piped
from lstmc.ir.shapes import dims
from lstmc.ir.types import Array
from lstmc.passes.pipeline import INT8_PRECISION
from lstmc.passes.placement import split
from lstmc.passes.specialize import specialize
from lstmc.passes.streaming import Block
from lstmc.runtime.carry import checked_carry
from lstmc.runtime.model import Model
from lstmc.support.files import KERAS_SUFFIXES, WEIGHTS_SUFFIXES
from lstmc.workbench.recordings import as_recording
from lstmc.workbench.verify.random_inputs import random_inputs

_STANDARD_INPUT = Path("-")
_LAYER_OPTIONS = ("prefix", "batch_first", "nonlinearity")
_WORKLOAD_OPTIONS = ("iterations", "hidden", "batch", "shared_weights", "weights")


@dataclass(frozen=True)
class Compiling:
    precision: str | None
    accumulate: str | None
    threads: int | None
    keep_denormals: bool
    seed: int
    passes: str | None
    skip: str | None
    pipeline: str | None
    plugins: Sequence[Path]
    layers: dict[str, Any] = field(default_factory=dict, kw_only=True)  # the plugins' `LAYERS`, once they have run

    @property
    def options(self) -> Options:
        return Options.checked(**self._settings, backend="llvm")

    @property
    def placed_options(self) -> Options:
        """With such `--passes` as have a place in the pipeline. The plugins must have run."""
        return with_passes(self.options, split(self.passes)[1])

    @property
    def chooses_passes(self) -> bool:
        return self.skip is not None or self.pipeline is not None

    @property
    def _settings(self) -> dict[str, Any]:
        names = ("precision", "accumulate", "threads", "keep_denormals", "skip", "pipeline")
        return {name: getattr(self, name) for name in names}

    def run_plugins(self) -> None:
        for plugin in self.plugins:
            self.layers.update(run_plugin(plugin))
        if self.plugins and not self.layers and not self.passes and not self.pipeline:
            output.warn("a plugin's passes run only if --passes names them")
        with_passes(self.options, None)  # so that every command refuses a wrong --skip or --pipeline


@dataclass(frozen=True)
class Source(Compiling):
    path: Path | None
    constants: Mapping[str, str]
    shapes: Mapping[str, str]
    given_carry: Mapping[str, str]
    along: str | None
    stateful: bool | None
    signature: str | None
    max_steps: int | None
    trainable: Sequence[str]
    grad: bool
    prefix: str | None
    batch_first: bool
    nonlinearity: str | None
    iterations: int | None
    hidden: int | None
    batch: int | None
    shared_weights: bool
    weights: str | None

    @property
    def title(self) -> str:
        if self.path == _STANDARD_INPUT:
            return "standard input"
        return str(self.path) if self.path else "the unrolled LSTM workload"

    @property
    def is_plain(self) -> bool:
        """Whether no option changes what is loaded."""
        changes = (self.constants, self.shapes, self.given_carry, self.trainable, self.grad, self.passes, self.plugins)
        return not any(changes) and not self._given(
            "along", "stateful", "signature", *_LAYER_OPTIONS, *_WORKLOAD_OPTIONS
        )

    @cached_property
    def loaded(self) -> Module:
        """The module before `--passes`. With `--stream`, it is that of one block of a sequence that goes on."""
        if not self.block:
            return self._unblocked.module
        block = self.block.whole_strides or self.block
        return specialize(block.module, constants={block.pacing.end: False} if block.pacing.end else {})

    @property
    def carry(self) -> Mapping[str, str]:
        """`--carry`, the variables of `--stateful`, and the state that `--stream` derives."""
        return (self.block.whole_strides or self.block).carry if self.block else self._unblocked.carry

    @cached_property
    def _unblocked(self) -> Stateful:
        return with_variables(self._load(self._shapes), self.given_carry, stateful=self.stateful)

    @cached_property
    def block(self) -> Block | None:
        return None if self.along is None else load_block(self._load, self._shapes, self.along, self.given_carry)

    @cached_property
    def whole(self) -> Source:
        """The same source for whole sequences, without `--stream`. It does not run the plugins a second time."""
        shapes = growing_shapes(self._load, self._shapes, self.along or "")
        texts = {name: ",".join(map(str, shape)) for name, shape in shapes.items()}
        return replace(self, along=None, plugins=(), shapes=texts)

    @cached_property
    def _shapes(self) -> dict[str, Sequence[dims.Dim]]:
        """Every load begins here, so the plugins run here too."""
        self.run_plugins()
        return {name: parse_shape(name, text) for name, text in self.shapes.items()}

    def _load(self, shapes: Mapping[str, Sequence[dims.Dim]]) -> Module:
        source, weights = self._origin()
        module = lstmc.load(
            source,
            constants=weights | {name: parse_constant(name, text) for name, text in self.constants.items()},
            shapes=shapes,
            trainable=self.trainable,
            max_steps=self.max_steps,
            signature=self.signature,
            # The same plugins may serve a `.lir` file that was made from the Keras file.
            layers=self.layers if self.path and self.path.suffix.lower() in KERAS_SUFFIXES else None,
        )
        if self.grad and self.precision == INT8_PRECISION:
            raise Error("a quantised product has no gradient; leave out --grad or --precision int8")
        if self.grad:
            module = lstmc.passes.gradient(module)
        if self.given_carry:
            checked_carry(module, self.given_carry)
        return module

    @cached_property
    def module(self) -> Module:
        """After such `--passes` as come before the compiler's own."""
        return lstmc.passes.run(self.loaded, split(self.passes)[0])

    def require_one_form(self) -> None:
        """For a command that saves the module."""
        require_one_form(self.loaded, "add --stateful or --stateless")

    def compile(self, backend: str = "llvm") -> Model:
        return self._compiled(self.module, backend)

    def optimized(self) -> Module | Block:
        """What an export takes. That makes code for its own target, so none is made for this process."""
        if not self.block:
            return self.compile("interpreter").optimized
        leading = split(self.passes)[0]
        return self.block.map(lambda module: self._compiled(lstmc.passes.run(module, leading), "interpreter").optimized)

    def _compiled(self, module: Module, backend: str) -> Model:
        return lstmc.compile(module, **self._settings, backend=backend, passes=split(self.passes)[1] or None)

    def inputs(self, files: Sequence[str], *, recording: bool = True) -> dict[str, Array]:
        """What the `-i` options hold, or random inputs. With `--carry`, those are a recording if one is wanted."""
        if not files:
            return random_inputs(self.loaded, self.seed, self.carry if recording else None)
        return read_inputs(files, self._fed)

    def samples(self, files: Sequence[str]) -> list[dict[str, Array]]:
        return read_samples(files, self._fed)

    def as_recording(self, inputs: dict[str, Array]) -> tuple[dict[str, Array], bool]:
        """With `--stream`, inputs may be one block. It also tells if they were."""
        return as_recording(self.loaded, inputs, self.carry) if self.along and self.carry else (inputs, False)

    @property
    def _fed(self) -> list[str]:
        return [name for name in self.loaded.inputs if name not in self.carry]

    def _origin(self) -> tuple[Module | Path, dict[str, Any]]:
        """What to load, and the weights to bind in it."""
        is_weights_file = self.path is not None and self.path.suffix.lower() in WEIGHTS_SUFFIXES
        layer, workload = self._given(*_LAYER_OPTIONS), self._given(*_WORKLOAD_OPTIONS)
        if layer and not is_weights_file:
            raise Error(f"{_flag(layer)} applies to weights files only ({', '.join(WEIGHTS_SUFFIXES)}); leave it out")
        if self.path is None:
            binds = workload.pop("weights", "constants") == "constants"
            module, weights = lstmc.workloads.unrolled_lstm(**workload, seed=self.seed)
            return module, weights if binds else {}
        if self.weights:
            raise Error("--weights applies to the built-in workload only; for an ONNX file's weights use --trainable")
        if workload:
            raise Error(f"{_flag(workload)} applies to the built-in workload only; for a file's sizes use --shape")
        if is_weights_file:
            return module_from_weights(self.path, **layer), {}
        return _standard_input() if self.path == _STANDARD_INPUT else self.path, {}

    def _given(self, *options: str) -> dict[str, Any]:
        return {name: x for name in options if (x := getattr(self, name)) is not None and x is not False}


def _standard_input() -> Module:
    """Reads it once for each command, which may load its source several times."""
    modules = click.get_current_context().meta
    if __name__ not in modules:
        modules[__name__] = load_piped(sys.stdin.buffer.read() if sys.stdin else b"")
    return cast(Module, modules[__name__])


def _flag(options: Mapping[str, Any]) -> str:
    return f"--{next(iter(options)).replace('_', '-')}"
