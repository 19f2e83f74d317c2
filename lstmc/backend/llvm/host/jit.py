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
from lstmc.backend.llvm.program import emit_program
from lstmc.backend.plan.memory import ALIGNMENT, aligned_bytes
from lstmc.backend.plan.planner import Plan
from lstmc.ir.types import Array

_HUGE_PAGE = 2 << 20
_MEASURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 5)

# `(inputs and then outputs, workspace)` to the status. The workspace is used from its first aligned byte.
Runner = Callable[[Sequence[Array], Array], int]


def jit_module(plan: Plan, *, profiled: bool = False) -> ir.Module:
    module = machine.new_module(plan.target, "model")
    program = emit_program(module, plan, profiled=profiled)
    program.entry.linkage = program.measure.linkage = ""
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
        self._measure, self._entry = _MEASURE(self.measure), _ENTRY(self.entry)
        self.derived_sizes = plan.derived_sizes

    def workspace_size(self, sizes: Sequence[int]) -> int | None:
        """None if the sizes are too large."""
        size: int = self._measure(_words(sizes), (ctypes.c_int64 * len(self.derived_sizes))())
        return size if size >= 0 else None

    def runner(self, sizes: Sequence[int], team: Array | None = None) -> Runner:
        """What calls the entry. It is valid while this object and `team` live."""
        entry, parameters, weights = self._entry, _words(sizes), _address(self.weights)
        workers = None if team is None else _address(team)

        def run(arrays: Sequence[Array], workspace: Array) -> int:
            table, aligned = array.array("q", map(_address, arrays)), _address(workspace) + ALIGNMENT - 1 & -ALIGNMENT
            return int(entry(table.buffer_info()[0], parameters, weights, aligned, workers))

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
