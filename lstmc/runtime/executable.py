"""Compiled code that is ready to be called: what a model, a stream and a pool each run."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from lstmc.backend.llvm.host.calling import LoadedCode
from lstmc.backend.routine import Routine
from lstmc.ir.calling.outline import Outline
from lstmc.ir.calling.signature import Signature
from lstmc.ir.types import Array
from lstmc.runtime.executor import Executor, Shortcut, within_memory
from lstmc.runtime.native import native_executor, thread_count


class Variant(NamedTuple):
    """Says how an executable calls its model. `carry` pairs each state input with the output that feeds it.

    A "single" one makes one call. A "repeated" one makes successive calls, which a leading axis counts. A "pooled" one
    steps some rows of tables of states, in place.
    """

    calls: Literal["single", "repeated", "pooled"] = "single"
    carry: tuple[tuple[str, str], ...] = ()


class Executable:
    """A signature, and the code and weights behind it. Any number of threads may call one at once."""

    threads = 1  # the most that it may use

    def __init__(self, outline: Outline, executor: Executor) -> None:
        self.outline, self.signature = outline, Signature.of(outline)
        self.executor, self.shortcut = executor, executor.shortcut()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        outputs = self.shortcut(inputs)
        return self.run_checked(inputs) if outputs is None else outputs

    def serial_shortcut(self) -> Shortcut:
        """Returns a shortcut that keeps to its caller's thread, for callers that fill the cores themselves."""
        return self.shortcut

    @within_memory()
    def run_checked(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Makes a call that the shortcut does not take, converting its inputs and explaining any error."""
        arrays = self.signature.arrays(inputs)
        is_converted = not all(map(operator.is_, arrays.values(), map(inputs.get, arrays)))
        if is_converted and (outputs := self.shortcut(arrays)) is not None:
            return outputs
        return self.executor.execute(arrays, self.signature.bind_shapes({name: x.shape for name, x in arrays.items()}))


class NativeExecutable(Executable):
    """An executable of native code, with one of `codes` for each routine of `routine.walk()`."""

    def __init__(self, outline: Outline, routine: Routine, codes: Sequence[LoadedCode], threads: int | None) -> None:
        super().__init__(outline, native_executor(routine, codes, threads))
        self.routine, self.codes, self.threads = routine, codes, thread_count(threads)

    def serial_shortcut(self) -> Shortcut:
        return native_executor(self.routine, self.codes, 1).shortcut()
