"""A plan as code in this process."""

from __future__ import annotations

from llvmlite import ir

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.host.interrupts_code import emit_poll
from lstmc.backend.llvm.host.loading import NativeCode, weights_memory
from lstmc.backend.llvm.program import WORK_BETWEEN_POLLS, emit_program
from lstmc.backend.plan.planner import Plan, with_long_sizes
from lstmc.backend.plan.views import is_at_most
from lstmc.ir.shapes import dims


def native_code(plan: Plan, *, profiled: bool = False) -> NativeCode:
    library = machine.Library(jit_module(plan, profiled=profiled), plan.target)
    return NativeCode(
        library, plan.weights.fill(weights_memory(plan.weights.size, plan.target)), len(plan.derived_sizes)
    )


def jit_module(plan: Plan, *, profiled: bool = False) -> ir.Module:
    module = machine.new_module(plan.target, "model")
    table = ir.GlobalVariable(module, ir.IntType(64), "model.interrupts")
    table.initializer = table.value_type(0)
    work = with_long_sizes(dims.total)(step.work for step in plan.steps)
    is_long = not with_long_sizes(is_at_most)(work, WORK_BETWEEN_POLLS)
    # A pool's call writes states in place, so it has to finish.
    poll = emit_poll(table, plan.target) if is_long and not plan.writes_inputs else None
    program = emit_program(module, plan, profiled=profiled, poll=poll)
    program.entry.linkage = program.measure.linkage = ""
    return module
