"""Code and its weights, loaded into this process. Only code that the disk cache lacks needs LLVM."""

from __future__ import annotations

import contextlib
import functools
import mmap
import pickle

import llvmlite
import numpy as np

from lstmc.backend.host_cpu import cache_bytes, cpu_identity
from lstmc.backend.llvm.host import interrupts
from lstmc.backend.llvm.host.calling import LoadedCode, keep_for_ever
from lstmc.backend.llvm.host.images import Image, MappedImage
from lstmc.backend.llvm.host.team import make_team
from lstmc.backend.target import Target, aligned_bytes
from lstmc.ir.types import Array
from lstmc.support import disk_cache
from lstmc.support.lazy import imported

_HUGE_PAGE = 2 << 20


def host_identity() -> str:
    """All that decides what code this process makes of a plan."""
    return f"{llvmlite.__version__} {cpu_identity()}"


class NativeCode(LoadedCode):
    """Code that stays in this process for as long as this object lives. Its weights must lie in `weights_memory`."""

    def __init__(self, image: Image, weights: Array, derived_sizes: int) -> None:
        self.image, self.weights = image, weights
        self._mapped = MappedImage(image, {"model.interrupts": interrupts.table_address()})
        entry, measure = self._mapped.address("model.entry"), self._mapped.address("model.measure")
        super().__init__(entry, measure, weights.ctypes.data, process_function("shortcut"), derived_sizes)

    def team(self, threads: int) -> Array:
        return make_team(process_function("dispatch"), threads)


@functools.cache
def process_function(name: str) -> int:
    """The address of one of `jit.PROCESS_FUNCTIONS`, which serve every model and are kept in the disk cache."""
    key = disk_cache.key_of(name, host_identity())
    if stored := disk_cache.read(key):
        image = pickle.loads(stored[0])
    else:
        image = imported("lstmc.backend.llvm.host.jit").process_image(name)
        disk_cache.write(key, [pickle.dumps(image)])
    keep_for_ever(mapped := MappedImage(image))
    return mapped.address(name)


def weights_memory(size: int) -> Array:
    """L2 is indexed by physical address, so only on huge pages do weights of about its size fill it evenly."""
    if size < (cache_bytes(2) or Target.l2_bytes) // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned_bytes(size)
    try:
        memory = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError:
        return aligned_bytes(size)
    with contextlib.suppress(OSError):  # a kernel built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(memory, np.uint8)
    return block[-block.ctypes.data % _HUGE_PAGE :][:size]
