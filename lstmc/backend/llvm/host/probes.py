"""Two small kernels that do nothing but saturate one core: its multiply-adders, and its loads."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from llvmlite import ir

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.code import POINTER, VOID, Code, Number
from lstmc.backend.llvm.host.images import MappedImage
from lstmc.backend.llvm.host.linker import link
from lstmc.backend.llvm.targets import host_target
from lstmc.backend.llvm.vector import I64, Vector, register_type
from lstmc.backend.target import aligned_bytes
from lstmc.ir.types import FLOAT32, INT32, DType

_LOADS_PER_STEP = 8
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def arithmetic_probe() -> tuple[Callable[[], None], int]:
    """A call, and the float32 operations that it does."""
    target, steps = host_target(), 200_000
    flops = 2 * target.lanes(FLOAT32) * _chains() * steps
    return _bound("multiply_add", target.vector_registers * target.vector_bytes, steps), flops


def read_probe(size: int) -> tuple[Callable[[], None], int]:
    """A call that reads the same `size` bytes over and over, and the bytes that it reads in all."""
    stride = _LOADS_PER_STEP * host_target().vector_bytes
    size = max(stride, size - size % stride)
    sweeps = max(1, (32 << 20) // size)
    return _bound("read", size, sweeps), sweeps * size


def _bound(kernel: str, size: int, repeats: int) -> Callable[[], None]:
    function, memory = _KERNEL(_kernels().address(kernel)), aligned_bytes(size).view(FLOAT32)
    memory[:] = 1  # since pages that were only allocated all map to one page of zeros
    return lambda: function(memory.ctypes.data, repeats, size // host_target().vector_bytes)


def _chains() -> int:
    """Enough independent sums to hide the latency, with registers left for the operands."""
    return host_target().vector_registers - 4


@functools.cache
def _kernels() -> MappedImage:
    module = machine.new_module(host_target(), "probes")
    for name, emit in (("multiply_add", _emit_multiply_add), ("read", _emit_read)):
        code = Code(module, name, VOID, [POINTER, I64, I64], exported=True)
        for place, result in enumerate(emit(code, *code.args)):  # so that LLVM cannot drop the work
            code.b.store(result.value, code.element(code.args[0], place, result.value.type))
        code.b.ret_void()
    return MappedImage(link(module, host_target()))


def _loaded(code: Code, data: ir.Value, place: Number, dtype: DType) -> Vector:
    vector = ir.VectorType(register_type(dtype), host_target().lanes(dtype))
    return Vector(code.b, host_target(), code.b.load(code.element(data, place, vector), typ=vector), dtype)


def _emit_multiply_add(code: Code, data: ir.Value, steps: ir.Value, _: ir.Value) -> list[Vector]:
    *sums, one = (_loaded(code, data, place, FLOAT32) for place in range(_chains() + 1))
    with code.folding(sums, code.integer(steps)):
        sums[:] = [total.intrinsic("fmuladd", one, one) for total in sums]
    return sums


def _emit_read(code: Code, data: ir.Value, sweeps: ir.Value, count: ir.Value) -> list[Vector]:
    totals = [_loaded(code, data, 0, INT32)] * _LOADS_PER_STEP
    with code.folding(totals, code.integer(sweeps)), code.folding(totals, code.integer(count), 0, len(totals)) as start:
        totals[:] = [total ^ _loaded(code, data, start + n, INT32) for n, total in enumerate(totals)]
    return totals
