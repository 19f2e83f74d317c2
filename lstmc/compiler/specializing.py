"""Compiles an ONNX model for the calls that it gets, where no one program can serve them all.

The general program is compiled from the options that the user gave. Where there is none, or it cannot take a call
that the file allows, that call supplies what is missing, and the result is a specialisation. A few are kept. Each
checks its own inputs, so a call goes to the first that accepts it. What only running can show, such as that a loop
needs more steps, fails a check, and the call starts again in a program that is corrected.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from lstmc.compiler.onnx_source import DataChanged, OnnxSource
from lstmc.errors import CheckError, Error, NotStatic
from lstmc.ir.calling.declaration import STEPS_OF_THE_CALL, WRONG_GUESS, Declaration, Declared
from lstmc.ir.calling.outline import Outline
from lstmc.ir.calling.signature import Signature, as_array, to_numpy
from lstmc.ir.shapes import dims
from lstmc.ir.types import Array, TensorType
from lstmc.runtime.executable import Executable, Variant
from lstmc.runtime.executor import Shortcut, within_memory
from lstmc.runtime.program import Program
from lstmc.support.concurrency import COMPILER_LOCK, cached_property

KEPT = 16
FIRST_STEPS, MOST_STEPS = 2**8, 2**20

_Shapes = Mapping[str, tuple[int | str | None, ...]]


class Settings(NamedTuple):
    """The options of `lstmc.load` that a call can stand in for."""

    constants: Mapping[str, Any] | None = None
    shapes: Mapping[str, Any] | None = None
    max_steps: int | str | None = None


class _Specialization(NamedTuple):
    """`bound` has the fingerprint of each input that became a constant. `steps` counts with `STEPS_OF_THE_CALL`."""

    executable: Executable
    bound: tuple[tuple[str, object], ...]
    source: OnnxSource
    settings: Settings
    steps: int = FIRST_STEPS

    def feed(self, inputs: dict[str, Any]) -> dict[str, Any] | None:
        """The inputs that the executable takes, or None if a bound one has another value."""
        rest = inputs.copy()
        for name, fingerprint in self.bound:
            if _fingerprint(rest.pop(name, ...)) != fingerprint:
                return None
        if self.settings.max_steps == STEPS_OF_THE_CALL:
            rest[STEPS_OF_THE_CALL] = np.empty((self.steps, 0), bool)
        return rest

    def covers(self, other: _Specialization) -> bool:
        """Whether it is the same program, with room for at least as many steps."""
        own, others = ((each.bound, each.source, each.settings.max_steps) for each in (self, other))
        return own == others and self.steps >= other.steps


def _refusal(executable: Executable, inputs: Any) -> Error | None:
    try:
        executable.signature.bind(inputs)
    except Error as error:
        return error
    return None


def _fingerprint(value: Any) -> object:
    """What is equal for equal arrays. It is False for a value that has to be converted first."""
    if type(value) is not np.ndarray:
        if not isinstance(value, int | float | np.generic):
            return value is None
        value = np.asarray(value)
    return value.tobytes(), value.dtype, value.shape


class Specializer(Executable):
    """Makes the single calls of an ONNX model.

    `compile` gives the program for a source and settings, and is told whether single calls are all that it will serve.
    """

    def __init__(
        self,
        source: OnnxSource,
        settings: Settings,
        compile: Callable[[OnnxSource, Settings, bool], Program],
        threads: int,
    ) -> None:
        self.source, self._compile, self.threads = source, compile, threads
        self._kept: tuple[_Specialization, ...] = ()
        self._general: Program | NotStatic
        self.shortcut = self._specialized = self._shortcut_over(lambda executable: executable.shortcut)
        try:
            self._general = compile(source, settings, source.follows_runtime)
        except NotStatic as refusal:
            self._general = copy.copy(refusal)  # without the traceback, which would hold the weights
        else:
            self.shortcut = self._general.executable(Variant()).shortcut
        source.release_memory()
        # The caller is free to change its arrays before a specialisation reads them.
        constants = {name: _private(x, name) for name, x in (settings.constants or {}).items()}
        self.settings = Settings(constants, copy.deepcopy(dict(settings.shapes or {})), settings.max_steps)

    @property
    def general(self) -> Program:
        """The program that needs no call. If there is none, the error names the option that would give one."""
        if isinstance(self._general, NotStatic):
            raise copy.copy(self._general)
        return self._general

    def __getattr__(self, name: str) -> Any:
        """In all that is not a call, this is the general executable."""
        return getattr(self.general.executable(Variant()), name)

    @cached_property
    def declaration(self) -> Declaration:
        return self.source.declaration()

    @cached_property
    def outline(self) -> Outline:
        """Without a general program, this is what the file declares, provided that it declares every shape."""
        inputs, outputs = self._inputs, dict(self.declaration.outputs) if self._is_unsettled else {}
        if outputs and all(x.dtype and x.shape is not None for x in (*inputs.values(), *outputs.values())):
            return Outline(_types(inputs, "input"), _types(outputs, "output"))
        return self.general.executable(Variant()).outline

    @property
    def _is_unsettled(self) -> bool:
        return isinstance(self._general, NotStatic)

    @cached_property
    def _inputs(self) -> dict[str, Declared]:
        return {
            name: x._replace(shape=self.source.shapes.get(name, x.shape))
            for name, x in self.declaration.inputs.items()
            if name not in (self.settings.constants or ())
        }

    def serial_shortcut(self) -> Shortcut:
        if not self._is_unsettled:
            return self.general.executable(Variant()).serial_shortcut()
        return self._shortcut_over(functools.lru_cache(KEPT)(lambda executable: executable.serial_shortcut()))

    def _shortcut_over(self, shortcut_of: Callable[[Executable], Shortcut]) -> Shortcut:
        def call(inputs: Any) -> dict[str, Array] | None:
            for each in self._kept if type(inputs) is dict else ():
                feed = each.feed(inputs)
                if feed is not None and (outputs := shortcut_of(each.executable)(feed)) is not None:
                    return outputs
            return None

        return call

    @within_memory()
    def run_checked(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        if self._is_unsettled:
            return self._run(self._choose(arrays := self._arrays(inputs)), arrays)
        if (outputs := self._specialized(inputs)) is not None:
            return outputs
        general = self.general.executable(Variant())
        try:
            return general.run_checked(inputs)
        except CheckError as error:
            chosen = self._corrected(_Specialization(general, (), self.source, self.settings), error)
            arrays = self._arrays(inputs)
        except Error as error:
            if not _refusal(general, inputs):
                raise
            try:
                chosen = self._choose(arrays := self._arrays(inputs))
            except DataChanged:
                raise
            except Error:
                raise error from None
        return self._run(chosen, arrays)

    def _arrays(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs as clean arrays, or None for an absent optional. It raises unless the file allows the call."""
        declared = self._inputs
        if self.source.follows_runtime:
            declared = declared | {name: x for name, x in self.declaration.overridable.items() if name in inputs}
        Signature(cast(Any, declared)).check_names(inputs)
        arrays = {
            name: as_array(inputs[name], x.dtype, f"input {name!r}")
            for name, x in declared.items()
            if x.dtype and not (x.is_optional and inputs[name] is None)
        }
        # ONNX Runtime checks neither the rank of a scalar, nor that sizes of one name are equal.
        checked = {name: declared[name] for name in arrays if declared[name].shape is not None}
        if self.source.follows_runtime:
            checked = {name: x for name, x in checked.items() if x.shape and not x.admits(arrays[name].shape)}
        Signature(_types(checked, "input")).sizes_given_by({name: arrays[name].shape for name in checked})
        return dict.fromkeys(declared) | arrays

    def _choose(self, arrays: dict[str, Any]) -> _Specialization:
        if chosen := self._accepting(arrays):
            return chosen
        with COMPILER_LOCK:
            if chosen := self._accepting(arrays):
                return chosen
            with self.source.with_its_own_data():
                chosen = self._specialize(arrays)
            return self._keep(chosen)

    def _run(self, chosen: _Specialization, arrays: dict[str, Any]) -> dict[str, Array]:
        failed: list[_Specialization] = []
        while True:
            try:
                outputs = chosen.executable.run(chosen.feed(arrays) or {})
            except CheckError as error:
                failed.append(chosen)
                chosen = self._corrected(chosen, error)
                if any(each.covers(chosen) for each in failed):  # as where the steps of a loop need different guesses
                    raise
            else:
                if not any(each is chosen for each in self._kept):
                    self._keep(chosen)  # only now, so that a loop that never ends leaves no large workspace
                return outputs

    def _accepting(self, arrays: dict[str, Any]) -> _Specialization | None:
        feeds = ((each, each.feed(arrays)) for each in self._kept)
        return next((each for each, feed in feeds if feed is not None and not _refusal(each.executable, feed)), None)

    def _keep(self, new: _Specialization) -> _Specialization:
        with COMPILER_LOCK:
            self._kept = (new, *(each for each in self._kept if not new.covers(each)))[:KEPT]
        return new

    def _corrected(self, old: _Specialization, error: CheckError) -> _Specialization:
        """A program that may pass the check that failed, if that was of a guess or of a bound of our own choosing."""
        message = str(error)
        if f"max_steps={STEPS_OF_THE_CALL}" in message:
            if old.steps < MOST_STEPS:
                return old._replace(steps=2 * old.steps)
            message = message.replace(STEPS_OF_THE_CALL, str(old.steps))
            raise CheckError(f"{message}, the most that is allowed unasked; if it does end, pass a larger max_steps")
        if WRONG_GUESS in message:
            guesses = tuple(sorted({message}.symmetric_difference(old.source.wrong_guesses)))
            new = old._replace(source=old.source._replace(wrong_guesses=guesses))
        elif "max_steps=N" in message:
            new = old._replace(settings=old.settings._replace(max_steps=STEPS_OF_THE_CALL))
        else:
            raise error
        if kept := next((each for each in self._kept if each.covers(new)), None):
            return kept
        with self.source.with_its_own_data():
            return new._replace(executable=self._executable(new.source, new.settings))

    def _executable(self, source: OnnxSource, settings: Settings) -> Executable:
        is_as_given = (settings.constants or {}).keys() == (self.settings.constants or {}).keys()
        is_general = is_as_given and (source, settings.max_steps) == (self.source, self.settings.max_steps)
        source.release_memory()  # of a reading that ended in a refusal
        return (self.general if is_general else self._compile(source, settings, True)).executable(Variant())

    def _specialize(self, arrays: dict[str, Any]) -> _Specialization:
        """The most general specialisation that accepts a call. If none does, it raises the first one's error."""
        errors = []
        for shapes in self._narrowings(arrays):
            try:
                made = self._settled(arrays, shapes)
            except DataChanged:
                raise
            except Error as error:
                errors.append(error)
            else:
                if not (refusal := _refusal(made.executable, made.feed(arrays))):
                    return made
                errors.append(refusal)
        raise next(iter(errors), Error("the model cannot take these inputs"))

    def _narrowings(self, arrays: dict[str, Any]) -> list[_Shapes]:
        """Shapes to declare, each narrower than the last: the file's, with the call's sizes of 1, and the call's."""
        declared = self._inputs | self.declaration.overridable
        given = {name: x.shape for name, x in arrays.items() if x is not None}
        given = {name: shape for name, shape in given.items() if name not in (self.settings.shapes or ())}
        own = {name: declared[name].shape for name in given}
        loose = {name: x if x is not None and len(x) == len(given[name]) else given[name] for name, x in own.items()}
        named = {pair for name, x in loose.items() for pair in zip(x, given[name], strict=True) if type(pair[0]) is str}
        torn = {name for name, size in named if size != dict(named)[name]}
        loose = {name: tuple(None if size in torn else size for size in shape) for name, shape in loose.items()}
        ones = {name: _pinned(loose[name], shape, [size == 1 for size in shape]) for name, shape in given.items()}
        candidates = [loose, ones, given]
        return [shapes for index, shapes in enumerate(candidates) if shapes not in candidates[:index]]

    def _settled(self, arrays: dict[str, Any], shapes: _Shapes) -> _Specialization:
        """Compiles the model, and answers from the call each time that the reader asks for something."""
        bound = {name: None for name, x in arrays.items() if x is None}
        overridden, steps = tuple(name for name in arrays if name not in self._inputs), self.settings.max_steps
        while True:
            changed = {name: x for name, x in shapes.items() if name in overridden or x != self._inputs[name].shape}
            source = self.source._replace(shapes={**self.source.shapes, **changed}, overridden=overridden)
            settings = Settings({**(self.settings.constants or {}), **bound}, self.settings.shapes, steps)
            try:
                executable = self._executable(source, settings)
            except NotStatic as need:
                before = bound, shapes, steps
                bound = bound | {name: arrays[name].copy() for name in need.constants}
                shapes = {
                    name: _pinned(shape, arrays[name].shape, need.shapes[name]) if name in need.shapes else shape
                    for name, shape in shapes.items()
                }
                steps = STEPS_OF_THE_CALL if need.max_steps and not need.constants else steps
                if not need.constants and before[1:] == (shapes, steps):
                    raise
            else:
                fingerprints = tuple((name, _fingerprint(x)) for name, x in bound.items())
                return _Specialization(executable, fingerprints, source, settings)


def _private(value: Any, name: str) -> Any:
    return copy.deepcopy(value) if isinstance(value, list | tuple | int | None) else to_numpy(value, name).copy()


def _pinned(declared: Any, shape: tuple[int, ...], chosen: Any) -> tuple[int | str | None, ...]:
    """The declared shape, with a call's sizes on the `chosen` axes."""
    return tuple(size if is_chosen else own for own, size, is_chosen in zip(declared, shape, chosen, strict=True))


def _types(declared: Mapping[str, Declared], role: str) -> dict[str, TensorType]:
    """A size whose name cannot be a symbol's is named by its place."""

    def dim(size: int | str | None, tensor: int, axis: int) -> int | str:
        return size if isinstance(size, int) or (size and dims.is_symbol_name(size)) else f"{role}{tensor}_{axis}"

    return {
        name: TensorType([dim(size, index, axis) for axis, size in enumerate(x.shape or ())], x.dtype)
        for index, (name, x) in enumerate(declared.items())
    }
