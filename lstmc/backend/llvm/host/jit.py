"""A plan as code in this process."""

from __future__ import annotations

from llvmlite import ir

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.host.images import Image
from lstmc.backend.llvm.host.interrupts_code import emit_poll
from lstmc.backend.llvm.host.linker import link
from lstmc.backend.llvm.host.loading import NativeCode, weights_memory
from lstmc.backend.llvm.host.shortcut_code import emit_shortcut
from lstmc.backend.llvm.host.team_code import emit_dispatch
from lstmc.backend.llvm.program import WORK_BETWEEN_POLLS, emit_program
from lstmc.backend.llvm.targets import host_target
from lstmc.backend.plan.planner import Plan, with_long_sizes
from lstmc.backend.plan.views import is_at_most
from lstmc.ir.shapes import dims

PROCESS_FUNCTIONS = {"shortcut": emit_shortcut, "dispatch": emit_dispatch}


def native_code(plan: Plan, *, profiled: bool = False) -> NativeCode:
    image = link(jit_module(plan, profiled=profiled), plan.target)
    return NativeCode(image, plan.weights.fill(weights_memory(plan.weights.size)), len(plan.derived_sizes))


def process_image(name: str) -> Image:
    module = machine.new_module(host_target(), name)
    PROCESS_FUNCTIONS[name](module, name).linkage = ""
    return link(module, host_target())


def jit_module(plan: Plan, *, profiled: bool = False) -> ir.Module:
    module = machine.new_module(plan.target, "model")
    table = ir.GlobalVariable(module, ir.IntType(64), "model.interrupts")
    table.linkage, table.initializer = "dso_local", table.value_type(0)
    work = with_long_sizes(dims.total)(step.work for step in plan.steps)
    is_long = not with_long_sizes(is_at_most)(work, WORK_BETWEEN_POLLS)
    # A pool's call writes states in place, so it has to finish.
    poll = emit_poll(table, plan.target) if is_long and not plan.writes_inputs else None
    program = emit_program(module, plan, profiled=profiled, poll=poll)
    program.entry.linkage = program.measure.linkage = ""
    return module
