"""Native code in the role of an executor. Running it needs neither LLVM nor the passes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from lstmc.backend.llvm.host.calling import LoadedCode, Runner
from lstmc.backend.llvm.host.interrupts import raise_if_interrupted
from lstmc.backend.llvm.host.shortcut import make_shortcut
from lstmc.backend.routine import Routine
from lstmc.backend.target import ALIGNMENT
from lstmc.errors import CheckError, Error
from lstmc.ir.calling.signature import shape_at
from lstmc.ir.types import Array, DType
from lstmc.runtime.cores import usable_cores
from lstmc.runtime.executor import Executor, Shortcut
from lstmc.runtime.found_sizes import with_found_sizes
from lstmc.support.limits import MAX_TENSOR_BYTES, MOST_THREADS


def thread_count(threads: int | None) -> int:
    """Counting the cores reads several files, which one thread has no need of."""
    return 1 if threads == 1 else min(usable_cores(), threads or MOST_THREADS, MOST_THREADS)


def native_executor(routine: Routine, codes: Iterable[LoadedCode], threads: int | None) -> Executor:
    """`codes` are those of `routine.walk()`."""
    remaining = iter(codes)
    return with_found_sizes(routine, lambda each: NativeExecutor(each, next(remaining), threads))


class _Layout(NamedTuple):
    """All that follows from a call's sizes. Most callers repeat theirs, so the latest is kept."""

    sizes: Mapping[str, int]
    workspace_size: int
    outputs: list[tuple[str, tuple[int, ...], DType]]
    run: Runner


class NativeExecutor:
    """`counters`, if given, makes the code count its own time there; see `program.COUNTERS`."""

    def __init__(self, routine: Routine, code: LoadedCode, threads: int | None, counters: Array | None = None) -> None:
        self._routine, self._code = routine, code
        self._counters = [] if counters is None else [counters]
        self._inputs, self._profiled_workspace = list(routine.outline.inputs), np.empty(0, np.uint8)
        self._latest: _Layout | None = None
        self._team = code.team(thread_count(threads)) if routine.uses_threads else None

    def execute(self, inputs: Mapping[str, Array], sizes: Mapping[str, int]) -> dict[str, Array]:
        raise_if_interrupted()  # the shortcut may have just given up for that reason
        layout = self._latest
        if layout is None or layout.sizes != sizes:
            layout = self._latest = self._layout(dict(sizes))
        try:
            workspace = self._workspace(layout.workspace_size)
            outputs = {name: np.empty(shape, dtype) for name, shape, dtype in layout.outputs}
        except ValueError as error:  # how NumPy refuses a size beyond any address
            raise MemoryError(str(error)) from None
        if status := layout.run(
            [*(inputs[name] for name in self._inputs), *outputs.values(), *self._counters], workspace
        ):
            raise_if_interrupted()
            raise CheckError(self._routine.failures[status - 1])
        return outputs

    def workspace_bytes(self, sizes: Mapping[str, int]) -> int:
        return self._layout(sizes).workspace_size - ALIGNMENT

    def _layout(self, sizes: Mapping[str, int]) -> _Layout:
        module = self._routine.outline
        parameters = [sizes[symbol] for symbol in module.symbols]
        if (workspace_size := self._code.workspace_size(parameters)) is None:
            raise Error(
                f"at {', '.join(f'{name} = {size}' for name, size in sizes.items())} the model needs a tensor over "
                f"the limit of {MAX_TENSOR_BYTES >> 30} GiB; pass the inputs in smaller pieces"
            )
        outputs = [(name, shape_at(tensor, sizes), tensor.dtype) for name, tensor in module.outputs.items()]
        return _Layout(sizes, workspace_size + ALIGNMENT, outputs, self._code.runner(parameters, self._team))

    def shortcut(self) -> Shortcut:
        return make_shortcut(self._routine, self._code, self._code.flags, self._team)

    def _workspace(self, size: int) -> Array:
        if not self._counters:
            return np.empty(size, np.uint8)
        # A profile would charge the page faults of a new workspace to whichever kernel touches it first.
        if self._profiled_workspace.size < size:
            self._profiled_workspace = np.empty(size, np.uint8)
        return self._profiled_workspace
