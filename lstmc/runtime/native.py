"""The LLVM backend in the role of an executor."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.host.jit import NativeCode, Runner, jit_module
from lstmc.backend.llvm.host.shortcut import make_shortcut
from lstmc.backend.llvm.host.team import MOST_THREADS, make_team
from lstmc.backend.llvm.targets import host_target
from lstmc.backend.plan.kernels import uses_threads
from lstmc.backend.plan.memory import ALIGNMENT
from lstmc.backend.plan.planner import Plan, make_plan
from lstmc.backend.plan.printer import print_plan
from lstmc.errors import CheckError, Error
from lstmc.ir import Module
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.types import Array, DType
from lstmc.passes.batching.pooling import Pooling
from lstmc.runtime.cores import usable_cores
from lstmc.runtime.executor import Shortcut
from lstmc.support.limits import MAX_TENSOR_BYTES


def thread_count(threads: int | None) -> int:
    return min(usable_cores(), threads or MOST_THREADS, MOST_THREADS)


def host_plan(module: Module, threads: int | None, pooling: Pooling | None = None) -> Plan:
    return make_plan(module, host_target(), threads=thread_count(threads), pooling=pooling)


def listing(module: Module, threads: int | None, stage: str) -> str:
    plan = host_plan(module, threads)
    if stage == "plan":
        return print_plan(plan)
    return (machine.optimized_text if stage == "llvm" else machine.assembly)(jit_module(plan), plan.target)


@dataclass(frozen=True)
class _Layout:
    """All that follows from a call's sizes. Most callers repeat theirs, so the latest is kept."""

    request: tuple[Mapping[str, int], Collection[str]]
    workspace_size: int
    outputs: list[tuple[str, tuple[int, ...], DType]]
    run: Runner


class NativeExecutor:
    """`counters`, if given, makes the code count its own time there; see `program.COUNTERS`."""

    def __init__(self, plan: Plan, threads: int | None, counters: Array | None = None) -> None:
        # The plan is not kept, as it holds a second copy of the packed weights.
        self._module, self._failures, self._flags = plan.module, plan.failures, list(plan.flags)
        self._code = NativeCode(plan, profiled=counters is not None)
        self._counters = [] if counters is None else [counters]
        self._inputs, self._profiled_workspace = list(plan.module.inputs), np.empty(0, np.uint8)
        self._latest: _Layout | None = None
        self._team = make_team(thread_count(threads)) if uses_threads(plan.steps) else None

    def execute(
        self, inputs: Mapping[str, Array], sizes: Mapping[str, int], carried: Collection[str] = ()
    ) -> dict[str, Array]:
        layout = self._latest
        if layout is None or layout.request != (sizes, carried):
            layout = self._latest = self._layout(dict(sizes), carried)
        try:
            workspace = self._workspace(layout.workspace_size)
            outputs = {name: np.empty(shape, dtype) for name, shape, dtype in layout.outputs}
        except ValueError as error:  # how NumPy refuses a size beyond any address
            raise MemoryError(str(error)) from None
        if status := layout.run(
            [*(inputs[name] for name in self._inputs), *outputs.values(), *self._counters], workspace
        ):
            raise CheckError(self._failures[status - 1].message)
        return outputs

    def _layout(self, sizes: Mapping[str, int], carried: Collection[str]) -> _Layout:
        module, shape = self._module, Evaluator(sizes).shape
        parameters = [sizes[symbol] for symbol in module.symbols] + self._flag_values(carried)
        if (workspace_size := self._code.workspace_size(parameters)) is None:
            raise Error(
                f"at {', '.join(f'{name} = {size}' for name, size in sizes.items())} the model needs a tensor over "
                f"the limit of {MAX_TENSOR_BYTES >> 30} GiB; pass the inputs in smaller pieces"
            )
        outputs = [(name, shape(tensor), tensor.dtype) for name, tensor in module.outputs.items()]
        return _Layout((sizes, carried), workspace_size + ALIGNMENT, outputs, self._code.runner(parameters, self._team))

    def shortcut(self, carried: Collection[str] = ()) -> Shortcut:
        return make_shortcut(self._module, self._code, self._flag_values(carried), self._team)

    def _workspace(self, size: int) -> Array:
        if not self._counters:
            return np.empty(size, np.uint8)
        # A profile would charge the page faults of a new workspace to whichever kernel touches it first.
        if self._profiled_workspace.size < size:
            self._profiled_workspace = np.empty(size, np.uint8)
        return self._profiled_workspace

    def _flag_values(self, carried: Collection[str]) -> list[int]:
        return [int(any(name in carried for name in outputs)) for outputs in self._flags]
