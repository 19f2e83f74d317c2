"""Time per kernel, from a build of the model that counts for itself."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lstmc.backend.llvm.host.jit import NativeCode
from lstmc.backend.llvm.program import COUNTERS
from lstmc.backend.plan.kernels import Kernel, Map, Product, Reduce, kernels_in
from lstmc.backend.plan.printer import describe
from lstmc.backend.routine import Routine
from lstmc.ir import Module
from lstmc.ir.types import Array
from lstmc.runtime.hosted import chosen_plan
from lstmc.runtime.native import NativeExecutor
from lstmc.runtime.options import Options


@dataclass(frozen=True)
class KernelTime:
    """One kernel's totals for one call of the model.

    `weight_bytes` counts each reading of a right operand, and neither it nor `flops` counts zeros that are skipped.
    `terms_per_lane` is how many multiply-adds one instruction does in each lane: more than 1 for int8.
    `moved_bytes` counts all that it reads and writes. `instructions_per_flop` is a rough figure for the mix of ops in
    a map or a reduction, where a tanh counts as one operation.
    """

    origin: str
    description: str
    calls: int
    seconds: float
    flops: int
    weight_bytes: int
    terms_per_lane: int = 1
    moved_bytes: int = 0
    instructions_per_flop: float = 0


def profile(
    module: Module, options: Options, inputs: Mapping[str, Array], sizes: Mapping[str, int], seconds: float
) -> list[KernelTime]:
    """In the plan's order, from the quickest of the calls made. Reading the clock adds about 20 ns a kernel."""
    plan = chosen_plan(module, options)
    kernels = list(kernels_in(plan.steps))
    # The last row is the entry's own: the clock as it ends, which relates ticks to seconds.
    counters = np.zeros((len(kernels) + 1, len(COUNTERS)), np.int64)
    executor = NativeExecutor(Routine.of(plan), NativeCode.compiled(plan, profiled=True), options.threads, counters)

    def call() -> tuple[float, Array]:
        counters[:] = 0
        executor.execute(inputs, sizes)
        return time.perf_counter(), counters.copy()

    call()
    (began, first), (ended, last) = call(), call()
    best, ticks = last, COUNTERS.index("ticks")
    while ended - began < seconds:
        ended, last = call()
        best = min(best, last, key=lambda counted: int(counted[:-1, ticks].sum()))
    seconds_per_tick = (ended - began) / max(1, int(last[-1, ticks] - first[-1, ticks]))
    return [
        KernelTime(
            kernel.origin,
            describe(kernel),
            calls,
            spent * seconds_per_tick,
            flops,
            weight_bytes,
            kernel.dot.depth if isinstance(kernel, Product) else 1,
            moved_bytes,
            _instructions_per_flop(kernel),
        )
        for kernel, (calls, spent, flops, weight_bytes, moved_bytes) in zip(kernels, best.tolist(), strict=False)
    ]


def _instructions_per_flop(kernel: Kernel) -> float:
    if not isinstance(kernel, Map):
        return 0
    fold = isinstance(kernel, Reduce)
    return (kernel.formula.cost + fold) / max(1, len(kernel.formula.operations) + fold)
