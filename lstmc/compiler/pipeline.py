"""The stages from a module to native code, which the JIT and export share.

    module --optimize--> optimised module --lower--> module of one variant --native_modules, make_plan--> plans

The JIT then loads each plan's code into this process, and export links it into a file.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from lstmc.backend.llvm.host.jit import jit_module
from lstmc.backend.llvm.host.linker import link
from lstmc.backend.llvm.host.loading import NativeCode, weights_memory
from lstmc.backend.llvm.targets import host_target
from lstmc.backend.plan.kernels import uses_threads
from lstmc.backend.plan.planner import Plan, make_plan
from lstmc.backend.routine import Routine
from lstmc.backend.target import Target
from lstmc.compiler.options import Options
from lstmc.compiler.selection import exact_steps, selected_steps
from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.ir.calling.outline import Outline
from lstmc.passes import run
from lstmc.passes.batching.pooling import pooled
from lstmc.passes.batching.repeat import repeated
from lstmc.passes.bounded import bounded
from lstmc.passes.carried import resolve_carried
from lstmc.runtime.executable import NativeExecutable, Variant
from lstmc.runtime.native import thread_count
from lstmc.support.concurrency import compiling


class Lowered(NamedTuple):
    """The module of one variant. `aliases` maps inputs to the outputs that overwrite them."""

    module: Module
    aliases: Mapping[str, str] = {}


@compiling()
def optimize(module: Module, options: Options) -> Module:
    return run(module, selected_steps(options)) if options.optimizes else module


@compiling()
def lower(
    module: Module, variant: Variant, options: Options, *, is_native: bool = True, checks_rows: bool = False
) -> Lowered:
    """Makes a variant of the module that single calls run, so that each of its calls gives the same bits."""
    carry = dict(variant.carry)
    module = resolve_carried(module, carry.values())
    if variant.calls == "single":
        return Lowered(module)
    if (interface := bounded(module)).entry_sizes or interface.shapes:
        raise Error(
            "the data decides this model's sizes, so its calls cannot be stacked; make each with `run`, "
            "and export it without pool"
        )
    is_pool = variant.calls == "pooled"
    module = pooled(module, carry, checks_rows=checks_rows) if is_pool else repeated(module, carry)
    return Lowered(run(module, exact_steps(options)) if is_native else module, carry if is_pool else {})


def native_modules(lowered: Lowered) -> Iterator[Lowered]:
    """Those that become native code: the module with bounded sizes, and then what finds each of its entry sizes."""
    sized = bounded(lowered.module)
    yield Lowered(sized.module, lowered.aliases)
    for entry in sized.entry_sizes:
        yield from native_modules(Lowered(entry.finder))


def plan_for(lowered: Lowered, options: Options, target: Target | None = None) -> Plan:
    """Without a target, it is for this process. Exported code has one thread."""
    return make_plan(
        lowered.module,
        target or host_target(),
        threads=1 if target else thread_count(options.threads),
        aliases=lowered.aliases,
        keep_denormals=options.keep_denormals,
        keep_bfloat16_denormals=options.precision != "bfloat16",
    )


def routine_of(module: Module, plans: Iterator[Plan]) -> Routine:
    """Describes the native code of a module, given the plans of its `native_modules`."""
    plan, sized = next(plans), bounded(module)
    return Routine(
        Outline.of(plan.module),
        tuple(failure.message for failure in plan.failures),
        tuple(plan.derived_sizes),
        uses_threads(plan.steps),
        tuple((entry.name, entry.message, routine_of(entry.finder, plans)) for entry in sized.entry_sizes),
        sized.shapes,
    )


class NativeBuild:
    """The LLVM IR and the weights of a module, for this process. It keeps neither the module nor its plans."""

    def __init__(self, lowered: Lowered, options: Options) -> None:
        plans = [plan_for(each, options) for each in native_modules(lowered)]
        self._outline, self._routine = Outline.of(lowered.module), routine_of(lowered.module, iter(plans))
        self._texts = [(str(jit_module(plan)), plan.target) for plan in plans]
        self._weights, self._threads = [plan.weights for plan in plans], options.threads

    def finish(self, release_memory: Callable[[], None] = lambda: None) -> NativeExecutable:
        """Uses up the build. It calls `release_memory` between its stages."""
        images = [link(*each) for each in self._texts]
        del self._texts
        release_memory()
        # A block of weights takes no memory until it is filled, and making the executable may need LLVM once more.
        codes = [
            NativeCode(image, weights_memory(packed.size), len(each.derived_sizes))
            for image, packed, each in zip(images, self._weights, self._routine.walk(), strict=True)
        ]
        executable = NativeExecutable(self._outline, self._routine, codes, self._threads)
        release_memory()
        for code in codes:
            self._weights.pop(0).fill(code.weights)
        return executable
