"""Linked code, and its mapping into this process. No page is ever writable and executable at once."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lstmc.errors import Error


class Image(NamedTuple):
    """Code and constants that run at any page boundary.

    exports: the offset of each public function and variable.
    imports: for each function that it calls outside itself, the offset of the word for its address.
    """

    content: bytes
    exports: Mapping[str, int]
    imports: Mapping[str, int]


class MappedImage:
    """Its addresses are valid for as long as it is referenced. `values` are for variables, which are then constant."""

    def __init__(self, image: Image, values: Mapping[str, int] = {}) -> None:
        self.image, size = image, len(image.content)
        self._start = _allocate(size)
        # At exit a daemon thread may still be running the code, so it is left in place.
        weakref.finalize(self, _free, self._start, size).atexit = False
        ctypes.memmove(self._start, image.content, size)
        for name, offset in image.imports.items():
            ctypes.c_void_p.from_address(self._start + offset).value = ctypes.cast(_SYSTEM[name], ctypes.c_void_p).value
        for name, value in values.items():
            ctypes.c_uint64.from_address(self.address(name)).value = value
        if not _make_executable(self._start, size):
            raise Error("the system forbids this process to run code that it made; use backend='interpreter'")

    def address(self, symbol: str) -> int:
        return self._start + self.image.exports[symbol]


def _function(library: ctypes.CDLL, name: str, result: Any) -> Callable[..., Any]:
    """Every argument is passed as a whole word."""
    function = library[name]
    function.restype = result
    return lambda *words: function(*map(ctypes.c_ssize_t, words))


if sys.platform == "win32":
    _SYSTEM, _KERNEL = ctypes.WinDLL("ntdll"), ctypes.WinDLL("kernel32")  # the first has `__chkstk`
    _MEM_COMMIT_AND_RESERVE, _MEM_RELEASE, _PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x3000, 0x8000, 0x04, 0x20
    _THIS_PROCESS = -1

    def _allocate(size: int) -> int:
        start = _function(_KERNEL, "VirtualAlloc", ctypes.c_ssize_t)(0, size, _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)
        if not start:
            raise MemoryError
        return int(start)

    def _free(start: int, size: int) -> None:
        _function(_KERNEL, "VirtualFree", None)(start, 0, _MEM_RELEASE)

    def _make_executable(start: int, size: int) -> bool:
        protect, before = _function(_KERNEL, "VirtualProtect", ctypes.c_int), ctypes.c_uint32()
        is_done = protect(start, size, _PAGE_EXECUTE_READ, ctypes.addressof(before))
        return bool(is_done and _function(_KERNEL, "FlushInstructionCache", ctypes.c_int)(_THIS_PROCESS, start, size))

else:
    _SYSTEM = ctypes.CDLL(None)

    def _allocate(size: int) -> int:
        rights, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        if (start := _function(_SYSTEM, "mmap", ctypes.c_ssize_t)(0, size, rights, flags, -1, 0)) == -1:
            raise MemoryError
        return int(start)

    def _free(start: int, size: int) -> None:
        _function(_SYSTEM, "munmap", None)(start, size)

    def _make_executable(start: int, size: int) -> bool:
        if _function(_SYSTEM, "mprotect", ctypes.c_int)(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
            return False
        # An Arm core's instruction cache does not see what was written as data.
        if sys.platform == "darwin":
            _function(_SYSTEM, "sys_icache_invalidate", None)(start, size)
        elif os.uname().machine == "aarch64":
            _function(ctypes.CDLL("libgcc_s.so.1"), "__clear_cache", None)(start, start + size)
        return True
