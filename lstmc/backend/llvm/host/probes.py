"""Two small kernels that do nothing but saturate one core: its multiply-adders, and its loads."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.host.images import MappedImage
from lstmc.backend.llvm.host.linker import link
from lstmc.backend.llvm.targets import host_target
from lstmc.backend.target import Target
from lstmc.ir.types import FLOAT32, Array

_LOADS_PER_STEP = 8
_ALIGNMENT = 64
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def arithmetic_probe() -> tuple[Callable[[], None], int]:
    """A call, and the float32 operations that it does."""
    target, steps = host_target(), 200_000
    flops = 2 * target.lanes(FLOAT32) * _accumulators(target) * steps
    return _bound("multiply_add", _ones(target.vector_registers * target.vector_bytes), steps, 0), flops


def read_probe(size: int) -> tuple[Callable[[], None], int]:
    """A call that reads the same `size` bytes over and over, and the bytes that it reads in all."""
    stride = _LOADS_PER_STEP * host_target().vector_bytes
    size = max(stride, size - size % stride)
    sweeps = max(1, (32 << 20) // size)
    return _bound("read", _ones(size), sweeps, size), sweeps * size


def _bound(kernel: str, buffer: Array, repeats: int, size: int) -> Callable[[], None]:
    function = _KERNEL(_library().address(kernel))
    return lambda: function(buffer.ctypes.data, repeats, size)


def _ones(size: int) -> Array:
    """Written, because pages that were only allocated all map to one page of zeros."""
    memory = np.ones((size + _ALIGNMENT) // FLOAT32.itemsize, FLOAT32)
    return memory[-memory.ctypes.data % _ALIGNMENT // FLOAT32.itemsize :]


def _accumulators(target: Target) -> int:
    """Enough independent chains to hide the latency, with registers left for the operands."""
    return target.vector_registers - 4


@functools.cache
def _library() -> MappedImage:
    target = host_target()
    text = "\n".join([str(machine.new_module(target, "probes")), *_multiply_add(target), *_read(target)])
    return MappedImage(link(text, target))


def _multiply_add(target: Target) -> list[str]:
    """The accesses are volatile, so that LLVM can neither merge the chains nor drop them."""
    lanes, chains = target.lanes(FLOAT32), range(_accumulators(target))
    vector = f"<{lanes} x float>"
    fmuladd = f"{vector} @llvm.fmuladd.v{lanes}f32"
    return [
        f"declare {fmuladd}({vector}, {vector}, {vector})",
        "define void @multiply_add(ptr %data, i64 %steps, i64 %unused) {",
        "entry:",
        *(f"%start{n} = load volatile {vector}, ptr %data" for n in chains),
        "br label %loop",
        "loop:",
        "%step = phi i64 [0, %entry], [%next, %loop]",
        *(f"%sum{n} = phi {vector} [%start{n}, %entry], [%new{n}, %loop]" for n in chains),
        f"%factor = load volatile {vector}, ptr %data",
        *(f"%new{n} = call {fmuladd}({vector} %factor, {vector} %start{n % 2}, {vector} %sum{n})" for n in chains),
        "%next = add i64 %step, 1",
        "%more = icmp ult i64 %next, %steps",
        "br i1 %more, label %loop, label %done",
        "done:",
        f"%spare = getelementptr {vector}, ptr %data, i64 1",
        *(f"store volatile {vector} %new{n}, ptr %spare" for n in chains),
        "ret void",
        "}",
    ]


def _read(target: Target) -> list[str]:
    vector, loads = f"<{target.lanes(FLOAT32)} x float>", range(_LOADS_PER_STEP)
    return [
        "define void @read(ptr %data, i64 %sweeps, i64 %size) {",
        "entry:",
        "br label %outer",
        "outer:",
        "%sweep = phi i64 [0, %entry], [%next_sweep, %swept]",
        "br label %inner",
        "inner:",
        "%offset = phi i64 [0, %outer], [%next_offset, %inner]",
        "%base = getelementptr i8, ptr %data, i64 %offset",
        *(f"%at{n} = getelementptr {vector}, ptr %base, i64 {n}" for n in loads),
        *(f"%loaded{n} = load volatile {vector}, ptr %at{n}" for n in loads),
        f"%next_offset = add i64 %offset, {_LOADS_PER_STEP * target.vector_bytes}",
        "%within = icmp ult i64 %next_offset, %size",
        "br i1 %within, label %inner, label %swept",
        "swept:",
        "%next_sweep = add i64 %sweep, 1",
        "%again = icmp ult i64 %next_sweep, %sweeps",
        "br i1 %again, label %outer, label %done",
        "done:",
        "ret void",
        "}",
    ]
