"""The LLVM backend in the role of an executor."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.host.jit import NativeCode, jit_module
from lstmc.backend.llvm.host.shortcut import make_shortcut
from lstmc.backend.llvm.host.team import MOST_THREADS, make_team
from lstmc.backend.llvm.targets import host_target
from lstmc.backend.plan.kernels import uses_threads
from lstmc.backend.plan.memory import aligned_bytes
from lstmc.backend.plan.planner import Plan, make_plan
from lstmc.backend.plan.printer import print_plan
from lstmc.errors import CheckError, Error
from lstmc.ir import Module
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.types import Array
from lstmc.runtime.cores import usable_cores
from lstmc.runtime.executor import Shortcut
from lstmc.support.limits import MAX_TENSOR_BYTES


def thread_count(threads: int | None) -> int:
    return min(usable_cores(), threads or MOST_THREADS, MOST_THREADS)


def host_plan(module: Module, threads: int | None) -> Plan:
    return make_plan(module, host_target(), threads=thread_count(threads))


def listing(module: Module, threads: int | None, stage: str) -> str:
    plan = host_plan(module, threads)
    if stage == "plan":
        return print_plan(plan)
    return (machine.optimized_text if stage == "llvm" else machine.assembly)(jit_module(plan), plan.target)


class NativeExecutor:
    """`counters`, if given, makes the code count its own time there; see `program.COUNTERS`."""

    def __init__(self, plan: Plan, threads: int | None, counters: Array | None = None) -> None:
        # The plan is not kept, as it holds a second copy of the packed weights.
        self._module, self._failures, self._flags = plan.module, plan.failures, list(plan.flags)
        self._code = NativeCode(plan, profiled=counters is not None)
        self._counters = [] if counters is None else [counters]
        self._profiled_workspace = aligned_bytes(0)
        self._team = make_team(thread_count(threads)) if uses_threads(plan.steps) else None

    def execute(
        self, inputs: Mapping[str, Array], sizes: Mapping[str, int], calls: int, carry: Mapping[str, str]
    ) -> dict[str, Array]:
        module, carried = self._module, set(carry.values())
        parameters = [sizes[symbol] for symbol in module.symbols] + self._flag_values(carried)
        if (workspace_size := self._code.workspace_size(parameters)) is None:
            raise Error(
                f"at {', '.join(f'{name} = {size}' for name, size in sizes.items())} the model needs a tensor over "
                f"the limit of {MAX_TENSOR_BYTES >> 30} GiB; pass the inputs in smaller pieces"
            )
        try:
            workspace, shape = self._workspace(workspace_size), Evaluator(sizes).shape
            # A carried pair takes turns as input and output, so the caller's state is copied.
            arguments = {name: inputs[name].copy() if name in carry else inputs[name] for name in module.inputs}
            outputs = {
                name: np.empty(shape(tensor) if name in carried else (calls, *shape(tensor)), tensor.dtype)
                for name, tensor in module.outputs.items()
            }
        except ValueError as error:  # how NumPy refuses a size beyond any address
            raise MemoryError(str(error)) from None

        arrays = [*arguments.values(), *outputs.values(), *self._counters]
        stays = [name in carry for name in arguments] + [name in carried for name in outputs] + [True]
        advances = [0 if stay else array.nbytes // calls for array, stay in zip(arrays, stays, strict=False)]
        swaps = [
            (list(arguments).index(name), len(arguments) + module.output_names.index(source))
            for name, source in carry.items()
        ]
        pointers, team = [array.ctypes.data for array in arrays], 0 if self._team is None else self._team.ctypes.data
        if status := self._code.repeat(calls, pointers, advances, swaps, parameters, workspace, team):
            raise CheckError(self._failures[status - 1].message)
        if calls % 2 == 0:
            outputs.update((source, arguments[name]) for name, source in carry.items())
        return outputs

    def shortcut(self, carried: Collection[str] = ()) -> Shortcut:
        return make_shortcut(self._module, self._code, self._flag_values(carried), self._team)

    def _workspace(self, size: int) -> Array:
        if not self._counters:
            return aligned_bytes(size)
        # A profile would charge the page faults of a new workspace to whichever kernel touches it first.
        if self._profiled_workspace.size < size:
            self._profiled_workspace = aligned_bytes(size)
        return self._profiled_workspace

    def _flag_values(self, carried: Collection[str]) -> list[int]:
        return [int(any(name in carried for name in outputs)) for outputs in self._flags]
