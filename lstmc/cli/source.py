"""From a command's options to the module, the model and the inputs that they describe."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import lstmc
from lstmc.cli import output
from lstmc.cli.input_files import read_inputs, read_samples
from lstmc.cli.literals import parse_constant, parse_shape
from lstmc.cli.plugins import run_plugin
from lstmc.compiler.loading import load_block
from lstmc.compiler.options import Options
from lstmc.errors import Error
from lstmc.frontend.weights.checkpoints import module_from_weights
from lstmc.ir import Module
from lstmc.ir.shapes import dims
from lstmc.ir.types import Array
from lstmc.passes.pipeline import INT8_PRECISION
from lstmc.passes.placement import split
from lstmc.runtime.carry import checked_carry
from lstmc.runtime.model import Model
from lstmc.support.files import WEIGHTS_SUFFIXES
from lstmc.workbench.recordings import as_recording
from lstmc.workbench.verify.random_inputs import random_inputs

_LAYER_OPTIONS = ("prefix", "batch_first", "nonlinearity")
_WORKLOAD_OPTIONS = ("iterations", "hidden", "batch", "shared_weights")


@dataclass(frozen=True)
class Compiling:
    precision: str | None
    accumulate: str | None
    threads: int | None
    keep_denormals: bool
    seed: int
    passes: str | None
    plugins: Sequence[Path]

    @property
    def options(self) -> Options:
        given = {name: getattr(self, name) for name in ("precision", "accumulate", "threads", "keep_denormals")}
        return Options.checked(**given, backend="llvm")

    def run_plugins(self) -> None:
        for plugin in self.plugins:
            run_plugin(plugin)
        if self.plugins and not self.passes:
            output.warn("a plugin's passes run only if --passes names them")


@dataclass(frozen=True)
class Source(Compiling):
    path: Path | None
    constants: Mapping[str, str]
    shapes: Mapping[str, str]
    given_carry: Mapping[str, str]
    along: str | None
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

    @property
    def title(self) -> str:
        return str(self.path) if self.path else "the unrolled LSTM workload"

    @property
    def is_plain(self) -> bool:
        """Whether no option changes what is loaded."""
        changes = (self.constants, self.shapes, self.given_carry, self.trainable, self.grad, self.passes, self.plugins)
        return not any(changes) and not self._given("along", *_LAYER_OPTIONS, *_WORKLOAD_OPTIONS)

    @property
    def loaded(self) -> Module:
        """The module before `--passes`. With `--stream`, it is that of one block."""
        return self._loaded_with_carry[0]

    @property
    def carry(self) -> Mapping[str, str]:
        """`--carry`, and the state that `--stream` derives."""
        return self._loaded_with_carry[1]

    @cached_property
    def _loaded_with_carry(self) -> tuple[Module, Mapping[str, str]]:
        self.run_plugins()
        shapes = {name: parse_shape(name, text) for name, text in self.shapes.items()}
        if self.along is None:
            return self._load(shapes), self.given_carry
        return load_block(self._load, shapes, self.along, self.given_carry)

    def _load(self, shapes: Mapping[str, Sequence[dims.Dim]]) -> Module:
        source, weights = self._origin()
        module = lstmc.load(
            source,
            constants=weights | {name: parse_constant(name, text) for name, text in self.constants.items()},
            shapes=shapes,
            trainable=self.trainable,
            max_steps=self.max_steps,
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

    def compile(self, backend: str = "llvm") -> Model:
        return lstmc.compile(
            self.module,
            precision=self.precision,
            accumulate=self.accumulate,
            threads=self.threads,
            backend=backend,
            keep_denormals=self.keep_denormals,
            passes=split(self.passes)[1] or None,
        )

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
            return lstmc.workloads.unrolled_lstm(**workload, seed=self.seed)
        if workload:
            raise Error(f"{_flag(workload)} applies to the built-in workload only; for a file's sizes use --shape")
        if is_weights_file:
            return module_from_weights(self.path, **layer), {}
        return self.path, {}

    def _given(self, *options: str) -> dict[str, Any]:
        return {name: x for name in options if (x := getattr(self, name)) is not None and x is not False}


def _flag(options: Mapping[str, Any]) -> str:
    return f"--{next(iter(options)).replace('_', '-')}"
