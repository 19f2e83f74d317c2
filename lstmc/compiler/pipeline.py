"""The stages from a module to native code, which the JIT and export share.

    module --optimize--> optimised module --lower--> module of one variant --native_modules, make_plan--> plans

The JIT then loads each plan's code into this process, and export links it into a file.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lstmc.backend.llvm.host.jit import native_code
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


@compiling()
def native_executable(lowered: Lowered, options: Options) -> NativeExecutable:
    # The plans are not kept, as they hold a second copy of the packed weights.
    plans = [plan_for(each, options) for each in native_modules(lowered)]
    routine, codes = routine_of(lowered.module, iter(plans)), list(map(native_code, plans))
    return NativeExecutable(Outline.of(lowered.module), routine, codes, options.threads)
