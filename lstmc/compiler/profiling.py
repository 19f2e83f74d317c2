"""Time per kernel, from a build of the model that counts for itself."""

from __future__ import annotations

import time
from collections.abc import Mapping

import numpy as np

from lstmc.backend.llvm.host.jit import native_code
from lstmc.backend.llvm.program import COUNTERS
from lstmc.backend.plan.kernels import Kernel, Map, Product, Reduce, kernels_in
from lstmc.backend.plan.planner import Plan
from lstmc.backend.plan.printer import describe
from lstmc.compiler.pipeline import routine_of
from lstmc.ir.types import Array
from lstmc.runtime.native import NativeExecutor, thread_count
from lstmc.runtime.reports import KernelTime


def profile(
    plan: Plan, threads: int | None, inputs: Mapping[str, Array], sizes: Mapping[str, int], seconds: float
) -> list[KernelTime]:
    """In the plan's order, from the quickest of the calls made. Reading the clock adds about 20 ns a kernel."""
    kernels = list(kernels_in(plan.steps))
    # The last row is the entry's own: the clock as it ends, which relates ticks to seconds.
    counters = np.zeros((len(kernels) + 1, len(COUNTERS)), np.int64)
    routine, code = routine_of(plan.module, iter([plan])), native_code(plan, profiled=True)
    # Each call uses the same memory, since the page faults of new memory would be charged to the first kernel.
    prepared = NativeExecutor(routine, code, threads).prepared(inputs, sizes, counters)

    def call() -> tuple[float, Array]:
        counters[:] = 0
        prepared()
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
            plan.name_of(kernel),
            thread_count(threads) if shared else 1,
            isinstance(kernel, Map | Product) and kernel.row_mask is not None,
        )
        for kernel, (calls, spent, flops, weight_bytes, moved_bytes, shared) in zip(
            kernels, best.tolist(), strict=False
        )
    ]


def _instructions_per_flop(kernel: Kernel) -> float:
    if not isinstance(kernel, Map):
        return 0
    fold = isinstance(kernel, Reduce)
    return (kernel.formula.cost + fold) / max(1, len(kernel.formula.operations) + fold)
