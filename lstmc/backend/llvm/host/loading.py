"""Object code and its weights, loaded into this process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Callable, Mapping

import numpy as np
from llvmlite import ir

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.host import interrupts
from lstmc.backend.llvm.host.calling import LoadedCode, keep_for_ever
from lstmc.backend.llvm.targets import host_identity, host_target
from lstmc.backend.target import Target, aligned_bytes
from lstmc.ir.types import Array
from lstmc.support import disk_cache

_HUGE_PAGE = 2 << 20


class NativeCode(LoadedCode):
    """Machine code loaded into this process. It lives as long as this object does."""

    def __init__(self, library: machine.Library, weights: Array, derived_sizes: int) -> None:
        self.library, self.weights = library, weights
        ctypes.c_uint64.from_address(library.address("model.interrupts")).value = interrupts.table_address()
        entry, measure = library.address("model.entry"), library.address("model.measure")
        super().__init__(entry, measure, weights.ctypes.data, _shortcut(), derived_sizes)

    @classmethod
    def restored(cls, code: Array, weights: Array, derived_sizes: int) -> NativeCode:
        """`weights` must lie in `weights_memory`."""
        return cls(machine.Library(code.tobytes(), host_target()), weights, derived_sizes)


def process_code(name: str, emit: Callable[[ir.Module], None], imports: Mapping[str, int]) -> machine.Library:
    """Code that serves every model, and is kept in the disk cache. It may hold no address but those of `imports`."""
    key = disk_cache.key_of(name, host_identity())
    if stored := disk_cache.read(key):
        library = machine.Library(bytes(stored[0]), host_target(), imports)
    else:
        emit(module := machine.new_module(host_target(), name))
        library = machine.Library(module, host_target(), imports)
        disk_cache.write(key, [library.code])
    keep_for_ever(library)
    return library


@functools.cache
def _shortcut() -> int:
    def emit(module: ir.Module) -> None:
        from lstmc.backend.llvm.host.shortcut_code import emit_shortcut

        emit_shortcut(module, "call").linkage = ""

    return process_code("shortcut", emit, {}).address("call")


def weights_memory(size: int, target: Target) -> Array:
    """L2 is indexed by physical address, so only on huge pages do weights of about its size fill it evenly."""
    if size < target.l2_bytes // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned_bytes(size)
    try:
        memory = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError:
        return aligned_bytes(size)
    with contextlib.suppress(OSError):  # a kernel built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(memory, np.uint8)
    return block[-block.ctypes.data % _HUGE_PAGE :][:size]
