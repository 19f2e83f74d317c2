"""The compiler of one model. Importing this loads all that compiles, which a cached model does without."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.host.jit import jit_module, native_code
from lstmc.backend.llvm.targets import host_target, resolve_variants
from lstmc.backend.plan.costs import print_costs
from lstmc.backend.plan.planner import Plan
from lstmc.backend.plan.printer import print_plan
from lstmc.backend.target import Target
from lstmc.compiler import export, loading, pipeline, profiling
from lstmc.compiler.interpreting import InterpretingExecutor
from lstmc.compiler.options import Options
from lstmc.compiler.selection import with_passes
from lstmc.errors import Error, suggestion
from lstmc.ir import Module
from lstmc.ir.calling.outline import Outline
from lstmc.ir.calling.pacing import Pacing
from lstmc.ir.calling.signature import Signature
from lstmc.ir.module import as_module
from lstmc.ir.types import Array
from lstmc.passes import run
from lstmc.passes.bounded import bounded
from lstmc.passes.carried import resolve_carried, watched_outputs
from lstmc.passes.pipeline import conversion
from lstmc.passes.placement import name_of, split
from lstmc.passes.registry import BUILT_IN, PassList
from lstmc.passes.streaming import Block, derive_stream, with_full_blocks
from lstmc.runtime.cache import Entry
from lstmc.runtime.executable import Executable, Variant
from lstmc.runtime.executor import within_memory
from lstmc.runtime.found_sizes import with_entry_sizes
from lstmc.runtime.native import NativeExecutor
from lstmc.runtime.reports import Export, KernelTime
from lstmc.support.concurrency import cached_property, compiling
from lstmc.support.memory import collecting_only_new_objects, release_garbage, release_heap

STAGES = ("graph", "optimized", "costs", "plan", "llvm", "asm")


def named_target(triple: str | None, cpu: str | None) -> Target | None:
    """The target that a user names, or None for this process. Of portable code's variants, it is the ablest."""
    return None if triple is None and cpu is None else resolve_variants(triple, cpu)[-1]


class Compiler:
    """A module with its options. One that was derived for a block of a stream has all its `carry`, and its `pacing`."""

    def __init__(
        self, module: Module, options: Options, carry: Mapping[str, str] | None = None, pacing: Pacing | None = None
    ) -> None:
        self.module, self.options, self.carry, self.pacing = module, options, carry, pacing

    @classmethod
    def loaded(cls, source: Any, options: Options, passes: PassList | None = None, **settings: Any) -> Compiler:
        """Loads a source with the `settings` of `lstmc.load`, and runs those of `passes` that come first."""
        leading, placed = split(passes)
        options, module = with_passes(options, placed or None), loading.load(source, **settings)
        return cls(module if passes is None else run(module, leading), options)

    @staticmethod
    def has_key(options: Options) -> bool:
        """Whether the disk cache can hold what a `pipeline` gives. No key can stand for the code of a user's pass."""
        return all(isinstance(x, str) and name_of(x) in BUILT_IN for x in options.pipeline or ())

    @cached_property
    def optimized(self) -> Module:
        """The optimised module, with its stateful form if it has one."""
        stateful = self.module.stateful and self.module.stateful._replace(module=self.stateful().optimized)
        return replace(self._optimized_call, stateful=stateful) if stateful else self._optimized_call

    @cached_property
    def _optimized_call(self) -> Module:
        return pipeline.optimize(as_module(self.module), self.options)

    def entry(self) -> Entry:
        """The executable for single calls, with all that the cache keeps beside it."""
        watched, has_variables = watched_outputs(self.module), bool(self.module.stateful)
        return Entry(self.executable(Variant()), self.module, self.carry, self.pacing, watched, has_variables)

    @staticmethod
    @collecting_only_new_objects()
    def frugal_entry(read: Callable[[], Compiler], options: Options) -> Entry:
        """As `entry` for native code, but it keeps no module for later variants, as each has a copy of the weights.

        Each stage lets go of the one before, so at most two copies exist at once, and the first call finds only one.
        """

        def release_memory() -> None:
            release_garbage()
            machine.release_llvm()

        machine.release_llvm()
        module = read().module
        watched = watched_outputs(module)
        release_garbage()
        module = pipeline.optimize(module, options)
        release_garbage()
        build = pipeline.NativeBuild(pipeline.lower(module, Variant(), options), options)
        del module
        release_memory()
        executable = build.finish(release_memory)
        release_heap()
        return Entry(executable, watched=watched)

    def executable(self, variant: Variant) -> Executable:
        options = self.options

        def prepare(module: Module) -> Module:
            return with_full_blocks(module) if self.pacing and variant.calls != "single" else module

        if options.backend == "llvm":
            return pipeline.NativeBuild(
                pipeline.lower(prepare(self._optimized_call), variant, options), options
            ).finish()
        stages = conversion(options.precision, options.accumulate)
        # A user's passes, placed or in a pipeline, may change the results, so the interpreter runs them too.
        converted = self._optimized_call if options.passes or options.pipeline else run(as_module(self.module), stages)
        lowered = pipeline.lower(prepare(converted), variant, options, is_native=False)
        return Executable(Outline.of(lowered.module), InterpretingExecutor(*lowered))

    def for_blocks(self, along: str, carry: Mapping[str, str]) -> Compiler:
        block = self._block(along, carry)
        return Compiler(block.module, self.options, block.carry, block.pacing)

    def stateful(self) -> Compiler:
        module, carry = loading.with_variables(self.module, {}, stateful=True)
        return Compiler(module, self.options, carry)

    def export(self, path: Any, carry: Mapping[str, str], along: str | None, **settings: Any) -> Export:
        stateful = settings.pop("stateful")
        if along is None:
            stateful = bool(self.module.stateful) if stateful is None else stateful
            module, carry = loading.with_variables(self.module, carry, stateful=stateful)
            optimized = (self if module is self.module else Compiler(module, self.options)).optimized
            return export.export(optimized, path, self.options, carry=carry, **settings)
        block = self._block(along, carry).map(lambda module: Compiler(module, self.options).optimized)
        return export.export(block, path, self.options, **settings)

    def _block(self, along: str, carry: Mapping[str, str]) -> Block:
        return derive_stream(self.module, along, carry).map(lambda module: resolve_carried(module, carry.values()))

    def dump(self, stage: str, triple: str | None = None, cpu: str | None = None) -> str:
        """With a triple or a CPU, the later stages are for that target."""
        if stage not in STAGES:
            raise Error(f"there is no stage {stage!r}{suggestion(stage, STAGES)}; use one of {', '.join(STAGES)}")
        if stage in ("graph", "optimized"):
            return str(self.module if stage == "graph" else self._optimized_call)
        target = named_target(triple, cpu)
        if stage == "costs":
            return print_costs(target or host_target())
        plan = self.plan(target)
        if stage == "plan":
            return print_plan(plan)
        return (machine.optimized_text if stage == "llvm" else machine.assembly)(jit_module(plan), plan.target)

    @within_memory()
    def profile(self, inputs: Mapping[str, Any], seconds: float) -> list[KernelTime]:
        if not isinstance(seconds, Real) or not math.isfinite(seconds):
            raise Error(f"seconds must be a finite number, not {seconds!r}")
        arrays, sizes = self._native_call(inputs)
        return profiling.profile(self.plan(), self.options.threads, arrays, sizes, seconds)

    def workspace_bytes(self, inputs: Mapping[str, Any]) -> int:
        sizes, plan = self._native_call(inputs)[1], self.plan()
        routine = pipeline.routine_of(plan.module, iter([plan]))
        return NativeExecutor(routine, native_code(plan), self.options.threads).workspace_bytes(sizes)

    @compiling()
    def plan(self, target: Target | None = None) -> Plan:
        return pipeline.plan_for(pipeline.Lowered(bounded(self._optimized_call).module), self.options, target)

    def _native_call(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, int]]:
        """The inputs and sizes of the native entry, which has more of both where the data decides sizes."""
        interface, (arrays, sizes) = bounded(self._optimized_call), Signature.of(self.module).bind(inputs)
        found = {entry.name: (int(entry.finder(arrays)), entry.message) for entry in interface.entry_sizes}
        return with_entry_sizes(interface.module.entry_constraints, found, arrays, sizes)
