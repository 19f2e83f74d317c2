"""A plan as code in this process."""

from __future__ import annotations

import array
import contextlib
import ctypes
import mmap
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.code import I8, POINTER, Code
from lstmc.backend.llvm.program import emit_program
from lstmc.backend.llvm.vector import I32, I64
from lstmc.backend.plan.memory import ALIGNMENT, aligned_bytes
from lstmc.backend.plan.planner import Plan
from lstmc.ir.types import Array

_HUGE_PAGE = 2 << 20
_MEASURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_REPEAT = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 7, *[ctypes.c_int64] * 3)

# `(inputs and then outputs, workspace)` to the status. The workspace is used from its first aligned byte.
Runner = Callable[[Sequence[Array], Array], int]


def jit_module(plan: Plan, *, profiled: bool = False) -> ir.Module:
    module = machine.new_module(plan.target, "model")
    program = emit_program(module, plan, profiled=profiled)
    program.entry.linkage = program.measure.linkage = ""
    program.entry.attributes.add("noinline")
    _emit_repeat(module, program.entry)
    return module


def keep_for_ever(*things: object) -> None:
    """For what native code points to, and may still use while the interpreter is shutting down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(things))


class NativeCode:
    """The code lives as long as this object does."""

    def __init__(self, plan: Plan, *, profiled: bool = False) -> None:
        self._library = machine.Library(jit_module(plan, profiled=profiled), plan.target)
        self.entry, self.measure = self._library.address("model.entry"), self._library.address("model.measure")
        self.weights = plan.weights.fill(_weights_memory(plan))
        self._measure, self._repeat = _MEASURE(self.measure), _REPEAT(self._library.address("model.repeat"))
        self.derived_sizes = plan.derived_sizes

    def workspace_size(self, sizes: Sequence[int]) -> int | None:
        """None if the sizes are too large."""
        size: int = self._measure(_words(sizes), (ctypes.c_int64 * len(self.derived_sizes))())
        return size if size >= 0 else None

    def runner(
        self,
        sizes: Sequence[int],
        calls: int = 1,
        advances: Sequence[int] = (),
        swaps: Sequence[tuple[int, int]] = (),
        team: Array | None = None,
    ) -> Runner:
        """What calls the entry `calls` times or until it fails. It is valid while this object and `team` live.

        After each call the pointers advance by their bytes in `advances`, and the pairs in `swaps` change places.
        """
        repeat, parameters, weights = self._repeat, _words(sizes), _address(self.weights)
        pairs, counts = _words([slot for pair in swaps for slot in pair]), (calls, len(advances), len(swaps))
        rest = None if team is None else _address(team), _words(advances), pairs, *map(ctypes.c_int64, counts)

        def run(arrays: Sequence[Array], workspace: Array) -> int:
            table, aligned = array.array("q", map(_address, arrays)), _address(workspace) + ALIGNMENT - 1 & -ALIGNMENT
            return int(repeat(table.buffer_info()[0], parameters, weights, aligned, *rest))

        return run


def _address(block: Array) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(block))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # it is read-only, empty or bfloat16, and takes three times as long
        return block.ctypes.data


def _weights_memory(plan: Plan) -> Array:
    """L2 is indexed by physical address, so only on huge pages do weights of about its size fill it evenly."""
    size = plan.weights.size
    if size < plan.target.l2_bytes // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned_bytes(size)
    try:
        memory = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError:
        return aligned_bytes(size)
    with contextlib.suppress(OSError):  # a kernel built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(memory, np.uint8)
    return block[-block.ctypes.data % _HUGE_PAGE :][:size]


def _words(numbers: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(numbers))(*numbers)


def _emit_repeat(module: ir.Module, entry: ir.Function) -> None:
    code = Code(module, "model.repeat", I32, [POINTER] * 7 + [I64] * 3, exported=True)
    *entry_args, advances, swaps, calls, slots, pairs = code.args
    table = entry_args[0]
    with code.loop(code.integer(calls)):
        status = code.b.call(entry, entry_args)
        code.return_if(code.b.icmp_signed("!=", status, I32(0)), status)
        with code.loop(code.integer(slots)) as slot:
            code.store(table, slot, code.element(code.load_pointer(table, slot), code.load_int(advances, slot), I8))
        with code.loop(code.integer(pairs)) as pair:
            first, second = code.load_int(swaps, 2 * pair), code.load_int(swaps, 2 * pair + 1)
            was_first = code.load_pointer(table, first)
            code.store(table, first, code.load_pointer(table, second))
            code.store(table, second, was_first)
    code.b.ret(I32(0))
