"""Native code in the role of an executor. Running it needs neither LLVM nor the passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from lstmc.backend.llvm.host.calling import LoadedCode
from lstmc.backend.llvm.host.interrupts import raise_if_interrupted
from lstmc.backend.llvm.host.shortcut import make_shortcut
from lstmc.backend.routine import Routine
from lstmc.backend.target import ALIGNMENT
from lstmc.errors import CheckError, Error
from lstmc.ir.calling.signature import shape_at
from lstmc.ir.types import Array
from lstmc.runtime.cores import usable_cores
from lstmc.runtime.executor import Executor, Shortcut
from lstmc.runtime.found_sizes import FoundSizesExecutor
from lstmc.support.limits import MAX_TENSOR_BYTES, MOST_THREADS

# glibc gives freed memory back to the system beyond twice the largest block, of up to 32 MiB, that it has yet freed.
# A call's outputs are freed together, so the next call would fault them in again, which can take longer than its work.
# Freeing one untouched block raises that limit, and leaves alone any that the user has set. See mallopt(3).
np.empty(31 << 20, np.uint8)


def thread_count(threads: int | None) -> int:
    """Counting the cores reads several files, which one thread has no need of."""
    return 1 if threads == 1 else min(usable_cores(), threads or MOST_THREADS, MOST_THREADS)


def native_executor(routine: Routine, codes: Iterable[LoadedCode], threads: int | None) -> Executor:
    """`codes` are those of `routine.walk()`."""
    remaining = iter(codes)
    own = NativeExecutor(routine, next(remaining), threads)
    finders = {name: native_executor(finder, remaining, threads) for name, _, finder in routine.entry_sizes}
    return FoundSizesExecutor(routine, own, finders) if finders or routine.shapes else own


class NativeExecutor:
    def __init__(self, routine: Routine, code: LoadedCode, threads: int | None) -> None:
        self._routine, self._code = routine, code
        self._team = code.team(thread_count(threads)) if routine.uses_threads else None

    def execute(self, inputs: Mapping[str, Array], sizes: Mapping[str, int]) -> dict[str, Array]:
        raise_if_interrupted()  # the shortcut may have just given up for that reason
        return self.prepared(inputs, sizes)()

    def prepared(
        self, inputs: Mapping[str, Array], sizes: Mapping[str, int], *extra: Array
    ) -> Callable[[], dict[str, Array]]:
        """Allocates the memory of a call, and gives what makes it. The entry finds `extra` after its outputs."""
        outline = self._routine.outline
        try:
            workspace = np.empty(self.workspace_bytes(sizes) + ALIGNMENT, np.uint8)
            outputs = {name: np.empty(shape_at(x, sizes), x.dtype) for name, x in outline.outputs.items()}
        except ValueError as error:  # how NumPy refuses a size beyond any address
            raise MemoryError(str(error)) from None
        arrays = [*(inputs[name] for name in outline.inputs), *outputs.values(), *extra]

        def call() -> dict[str, Array]:
            if status := self._code.run(arrays, [sizes[name] for name in outline.symbols], workspace, self._team):
                raise_if_interrupted()
                raise CheckError(self._routine.failures[status - 1])
            return outputs

        return call

    def workspace_bytes(self, sizes: Mapping[str, int]) -> int:
        if (size := self._code.workspace_size([sizes[name] for name in self._routine.outline.symbols])) is None:
            raise Error(
                f"at {', '.join(f'{name} = {size}' for name, size in sizes.items())} the model needs a tensor over "
                f"the limit of {MAX_TENSOR_BYTES >> 30} GiB; pass the inputs in smaller pieces"
            )
        return size

    def shortcut(self) -> Shortcut:
        return make_shortcut(self._routine, self._code, self._team)
