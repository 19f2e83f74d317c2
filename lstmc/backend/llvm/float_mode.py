"""The floating-point mode that generated code runs in."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from lstmc.backend.llvm.vector import I32, I64, call
from lstmc.backend.target import Target

# Both also select rounding to nearest and mask every trap, which the math relies on.
_MXCSR = 0x9FC0  # flush to zero, denormals are zero
_FPCR = 1 << 24  # flush to zero

_VOID = ir.VoidType()


@contextmanager
def flushing_denormals(builder: ir.IRBuilder, target: Target) -> Iterator[None]:
    """Code emitted inside treats denormals as zero. It must leave by its end, where the caller's mode is restored."""
    if target.is_x86:
        block = builder.block
        builder.position_at_start(builder.function.entry_basic_block)
        saved, wanted = builder.alloca(I32), builder.alloca(I32)
        builder.position_at_end(block)
        builder.store(I32(_MXCSR), wanted)
        call(builder, "llvm.x86.sse.stmxcsr", _VOID, [saved])
        call(builder, "llvm.x86.sse.ldmxcsr", _VOID, [wanted])
        yield
        call(builder, "llvm.x86.sse.ldmxcsr", _VOID, [saved])
    else:
        saved = call(builder, "llvm.aarch64.get.fpcr", I64, [])
        call(builder, "llvm.aarch64.set.fpcr", _VOID, [I64(_FPCR)])
        yield
        call(builder, "llvm.aarch64.set.fpcr", _VOID, [saved])
