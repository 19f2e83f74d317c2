"""Gives the memory that compiling has finished with back to the system, before a model's first call needs more."""

from __future__ import annotations

import ctypes
import gc
import mmap
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_LINK_MAP = 2  # RTLD_DI_LINKMAP
_LOADED, _WRITABLE = 1, 2  # PT_LOAD, PF_W
_FROZEN_BY_PYTHON = 1000  # at most: 3.12 freezes a few hundred objects unasked, and a program thousands


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """Spares the collector a walk through all that the program has imported, unless the program manages that itself."""
    with ExitStack() as stack:
        if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            stack.callback(gc.unfreeze)
            gc.freeze()
        yield


def release_garbage() -> None:
    """A graph has cycles, so its weights wait for the collector."""
    gc.collect()
    release_heap()


def release_heap() -> None:
    """Makes glibc give up the freed memory that lies below some in use. Other C libraries lack this function."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def release_library(handle: int) -> None:
    """Unmaps the read-only pages of a loaded library. Linux maps them again from its file when they are next used."""
    if sys.platform != "linux":
        return
    libc, link_map = ctypes.CDLL(None), ctypes.POINTER(ctypes.c_size_t)()
    libc.dlinfo(ctypes.c_void_p(handle), _LINK_MAP, ctypes.byref(link_map))
    base = link_map[0]
    table, stride, count = struct.unpack("32xQ14xHH", ctypes.string_at(base, 58))
    for header in range(base + table, base + table + stride * count, stride):
        kind, flags, address, size = struct.unpack("II8xQ8xQ", ctypes.string_at(header, 40))
        first, last = -(-(base + address) // mmap.PAGESIZE), (base + address + size) // mmap.PAGESIZE
        if kind == _LOADED and not flags & _WRITABLE and first < last:
            start, length = first * mmap.PAGESIZE, (last - first) * mmap.PAGESIZE
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
