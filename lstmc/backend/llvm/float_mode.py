"""The floating-point mode that generated code runs in."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from lstmc.backend.llvm.code import VOID, stack_space
from lstmc.backend.llvm.vector import I32, I64, call
from lstmc.backend.target import Target

# Each also selects rounding to nearest and masks every trap, which the math relies on.
_MXCSR = 0x9FC0  # flush to zero, denormals are zero
_MXCSR_WITH_DENORMALS = 0x1F80
_FPCR = 1 << 24  # flush to zero
_CONTROL_REGISTERS = {
    "aarch64": ("llvm.aarch64.{}.fpcr", I64),
    **dict.fromkeys(["armv7", "thumbv7em"], ("llvm.arm.{}.fpscr", I32)),
}


def set_float_mode(builder: ir.IRBuilder, target: Target, *, flushes: bool) -> None:
    """WebAssembly has one mode, which keeps denormals."""
    if target.architecture == "x86_64":
        builder.store(I32(_MXCSR if flushes else _MXCSR_WITH_DENORMALS), word := stack_space(builder, I32))
        call(builder, "llvm.x86.sse.ldmxcsr", VOID, [word])
    elif target.architecture in _CONTROL_REGISTERS:
        name, word = _CONTROL_REGISTERS[target.architecture]
        call(builder, name.format("set"), VOID, [word(_FPCR if flushes else 0)])


@contextmanager
def restoring_float_mode(builder: ir.IRBuilder, target: Target) -> Iterator[None]:
    """Code emitted inside may set the mode. It must leave by its end, where the caller's mode is restored."""
    if target.architecture == "x86_64":
        call(builder, "llvm.x86.sse.stmxcsr", VOID, [saved := stack_space(builder, I32)])
        yield
        call(builder, "llvm.x86.sse.ldmxcsr", VOID, [saved])
    elif target.architecture in _CONTROL_REGISTERS:
        name, word = _CONTROL_REGISTERS[target.architecture]
        saved = call(builder, name.format("get"), word, [])
        yield
        call(builder, name.format("set"), VOID, [saved])
    else:
        yield
