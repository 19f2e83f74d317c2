"""From a command's options to the module, the model and the inputs that they describe."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import lstmc
from lstmc.cli import output
from lstmc.cli.literals import parse_constant, parse_shape
from lstmc.compiler.options import Options
from lstmc.errors import Error
from lstmc.frontend.weights.array_files import read_arrays
from lstmc.ir import Module
from lstmc.ir.shapes import dims
from lstmc.ir.types import Array
from lstmc.passes.pipeline import INT8_PRECISION
from lstmc.passes.placement import split
from lstmc.passes.streaming import derive_stream
from lstmc.runtime.carry import checked_carry
from lstmc.runtime.model import Model
from lstmc.support.files import WEIGHTS_SUFFIXES, note_reading, read_bytes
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
            _run_plugin(plugin)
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
        module = self._load(shapes)
        if self.along is None:
            return module, self.given_carry
        if not shapes or self.along in module.symbols:
            return derive_stream(module, self.along, self.given_carry)
        # A number in the place of the streamed size is that of a block, and not of the whole sequence.
        declared = self._load({}).inputs
        growing = {
            name: [
                old if self.along in dims.symbols(old) else new
                for old, new in zip(declared[name].shape, shape, strict=False)
            ]
            for name, shape in shapes.items()
        }
        module, carry = derive_stream(self._load(growing), self.along, self.given_carry)
        return lstmc.load(module, shapes=shapes), carry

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
        arrays: dict[str, Array] = {}
        for text in files:
            read = self._read_input(text)
            if repeated := sorted(read.keys() & arrays.keys()):
                raise Error(f"the input {repeated[0]!r} is given twice; the second time by -i {text}")
            arrays |= read
        return arrays

    def samples(self, files: Sequence[str]) -> list[dict[str, Array]]:
        """What the `-i` options hold, where an input that is given again starts another sample."""
        samples: list[dict[str, Array]] = [{}]
        for read in map(self._read_input, files):
            if read.keys() & samples[-1].keys():
                samples.append({})
            samples[-1] |= read
        return samples

    def as_recording(self, inputs: Mapping[str, Array]) -> tuple[dict[str, Array], bool]:
        """With `--stream`, inputs that have no axis to count calls are one block. It also tells if they were."""
        fed = {name: tensor for name, tensor in self.loaded.inputs.items() if name in inputs and name not in self.carry}
        if self.along is None or not self.carry or any(inputs[name].ndim != x.rank for name, x in fed.items()):
            return dict(inputs), False
        return {name: x[None] if name in fed else x for name, x in inputs.items()}, True

    @staticmethod
    def _named_file(text: str) -> tuple[str, Path]:
        """The parts of `-i NAME=FILE`. The name may be empty."""
        name, file = text.split("=", 1) if "=" in text and not os.path.exists(text) else ("", text)
        if not file:
            raise Error(f"-i {text!r} names no file; write -i FILE.npz or -i NAME=FILE.npy")
        return name, Path(os.path.expanduser(file))

    def _read_input(self, text: str) -> dict[str, Array]:
        name, file = self._named_file(text)
        content = read_arrays(file)
        if isinstance(content, dict):
            if name and name not in content:
                raise Error(f"'{file}' has no array named {name!r}; to use all of its arrays, write -i {file}")
            return {name: content[name]} if name else content
        fed = [name for name in self.loaded.inputs if name not in self.carry]
        if not name and len(fed) != 1:
            raise Error(f"'{file}' holds one array with no name; say which input it is, as in -i NAME={file}")
        return {name or fed[0]: content}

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
            from lstmc.frontend.weights.checkpoints import module_from_weights

            return module_from_weights(self.path, **layer), {}
        return self.path, {}

    def _given(self, *options: str) -> dict[str, Any]:
        return {name: x for name in options if (x := getattr(self, name)) is not None and x is not False}


def _flag(options: Mapping[str, Any]) -> str:
    return f"--{next(iter(options)).replace('_', '-')}"


def _run_plugin(path: Path) -> None:
    """The only file that a command ever runs as code, and only because it was named as such."""
    read_bytes(path, "a Python plugin")
    if path.suffix.lower() != ".py":
        raise Error(f"a plugin is a Python file whose name ends in .py, but this is '{path}'")
    sys.path.append(str(path.resolve().parent))  # like a script, it may import the files beside it
    imported = set(sys.modules)
    try:
        runpy.run_path(str(path), run_name="lstmc_plugin")
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise Error(f"the plugin '{path}' failed{where}: {type(error).__name__}: {error}") from None
    for name in sys.modules.keys() - imported:
        if file := getattr(sys.modules[name], "__file__", None):
            note_reading(Path(file))
