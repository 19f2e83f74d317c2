"""A module as native code for this process: freshly compiled, or from the bytes that were kept of that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.host.jit import NativeCode, jit_module
from lstmc.backend.llvm.targets import host_target
from lstmc.backend.routine import Routine, native_modules
from lstmc.runtime.native import NativeExecutor, thread_count
from lstmc.runtime.options import Options

if TYPE_CHECKING:
    from lstmc.backend.plan.planner import Plan
    from lstmc.ir import Module
    from lstmc.passes.batching.pooling import Pooling


class Hosted(NamedTuple):
    routine: Routine
    codes: list[NativeCode]

    @classmethod
    def compiled(cls, module: Module, options: Options, pooling: Pooling | None) -> Hosted:
        # The plans are not kept, as they hold a second copy of the packed weights.
        plans = [chosen_plan(each, options, pooling) for each in native_modules(module)]
        return cls(Routine.nested(module, iter(plans)), list(map(NativeCode.compiled, plans)))

    @classmethod
    def restored(cls, routine: Routine, parts: Sequence[bytes]) -> Hosted:
        triples = zip(parts[::2], parts[1::2], routine.walk(), strict=True)
        return cls(routine, [NativeCode.restored(code, weights, len(x.derived_sizes)) for code, weights, x in triples])

    def parts(self) -> Iterator[bytes | memoryview]:
        for code in self.codes:
            yield from (code.library.code, code.weights.data)


def host_plan(
    module: Module, threads: int | None, pooling: Pooling | None = None, keep_denormals: bool = False
) -> Plan:
    from lstmc.backend.plan.planner import make_plan

    threads = thread_count(threads)
    return make_plan(module, host_target(), threads=threads, pooling=pooling, keep_denormals=keep_denormals)


def chosen_plan(module: Module, options: Options, pooling: Pooling | None = None) -> Plan:
    return host_plan(module, options.threads, pooling, options.keep_denormals)


def workspace_bytes(module: Module, options: Options, sizes: Mapping[str, int]) -> int:
    plan = chosen_plan(module, options)
    return NativeExecutor(Routine.of(plan), NativeCode.compiled(plan), options.threads).workspace_bytes(sizes)


def listing(module: Module, options: Options, stage: str) -> str:
    from lstmc.backend.plan.costs import print_costs
    from lstmc.backend.plan.printer import print_plan

    if stage == "costs":
        return print_costs(host_target())
    plan = chosen_plan(module, options)
    if stage == "plan":
        return print_plan(plan)
    return (machine.optimized_text if stage == "llvm" else machine.assembly)(jit_module(plan), plan.target)
