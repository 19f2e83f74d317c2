"""A module as native code for this process: freshly compiled, or from the bytes that were kept of that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.host.jit import NativeCode, jit_module
from lstmc.backend.llvm.targets import host_target
from lstmc.backend.routine import Routine, native_modules
from lstmc.ir import Module
from lstmc.runtime.native import thread_count

if TYPE_CHECKING:
    from lstmc.backend.plan.planner import Plan
    from lstmc.passes.batching.pooling import Pooling


@dataclass(frozen=True)
class Hosted:
    routine: Routine
    codes: list[NativeCode]

    @classmethod
    def compiled(cls, module: Module, threads: int | None, pooling: Pooling | None) -> Hosted:
        # The plans are not kept, as they hold a second copy of the packed weights.
        plans = [host_plan(each, threads, pooling) for each in native_modules(module)]
        return cls(Routine.nested(module, iter(plans)), list(map(NativeCode.compiled, plans)))

    @classmethod
    def restored(cls, routine: Routine, parts: Sequence[memoryview]) -> Hosted:
        triples = zip(parts[::2], parts[1::2], routine.walk(), strict=True)
        return cls(routine, [NativeCode.restored(code, weights, len(x.derived_sizes)) for code, weights, x in triples])

    def parts(self) -> Iterator[bytes | memoryview]:
        for code in self.codes:
            yield from (code.library.code, code.weights.data)


def host_plan(module: Module, threads: int | None, pooling: Pooling | None = None) -> Plan:
    from lstmc.backend.plan.planner import make_plan

    return make_plan(module, host_target(), threads=thread_count(threads), pooling=pooling)


def listing(module: Module, threads: int | None, stage: str) -> str:
    from lstmc.backend.plan.printer import print_plan

    plan = host_plan(module, threads)
    if stage == "plan":
        return print_plan(plan)
    return (machine.optimized_text if stage == "llvm" else machine.assembly)(jit_module(plan), plan.target)
