"""Asks the kernel whether memory has been written, so that a large array need not be compared before each call.

NumPy's read-only flag cannot stand in for this, since `ufunc.at`, earlier views and other libraries all ignore it.
Since 6.7, Linux can write-protect pages such that the first write to each only lifts the protection, with a page fault
that the program never sees. The kernel's documents on `userfaultfd` and `pagemap` describe the calls.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import struct
import sys
import weakref

import numpy as np
from numpy.typing import NDArray

from lstmc.support.concurrency import COMPILER_LOCK

if sys.platform == "linux":
    import fcntl
    import resource

_USERFAULTFD = {"x86_64": 323, "aarch64": 282}  # the number of the system call
_USER_MODE_ONLY = 1  # which needs no privileges
_VERSION, _FEATURES = 0xAA, 1 << 13 | 1 << 15  # UFFD_API; UFFD_FEATURE_WP_UNPOPULATED and UFFD_FEATURE_WP_ASYNC
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_WRITEPROTECT, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0xC018AA06, 0xC0606610
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP, _SCAN_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 2, 1, 2, 2

_forks = 0
_watched: weakref.WeakValueDictionary[tuple[int, int], Pages] = weakref.WeakValueDictionary()


class Pages:
    """Whole pages of memory, whose digest is computed again only after a write to them."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory, self._digest = memory, b""
        self._start, self._end = memory.ctypes.data, memory.ctypes.data + memory.size

    @classmethod
    def watching(cls, memory: NDArray[np.uint8]) -> Pages | None:
        """The result is None where the kernel cannot report every write."""
        key = memory.ctypes.data, memory.size
        with COMPILER_LOCK, contextlib.suppress(OSError):
            if (pages := _watched.get(key)) is None and _descriptors() and (new := cls(memory))._is_private():
                new.digest()
                pages = _watched[key] = new
            return pages
        return None

    def digest(self) -> bytes:
        if not self._is_written() and (digest := self._digest):
            return digest
        with COMPILER_LOCK:
            # To protect the pages again erases the record of writes, which others that share them need too.
            for other in [self, *_watched.values()]:
                if other._start < self._end and self._start < other._end and other._is_written():
                    other._digest = b""
            for request, mode in ((_UFFDIO_REGISTER, _REGISTER_MODE_WP), (_UFFDIO_WRITEPROTECT, _WRITEPROTECT_MODE_WP)):
                fcntl.ioctl(_descriptors()[0], request, struct.pack("4Q", self._start, self._memory.size, mode, 0))
            self._digest = hashlib.sha256(self._memory.data).digest()
            return self._digest

    def _is_written(self) -> bool:
        """Pages that have never been protected count as written."""
        region = (ctypes.c_uint64 * 3)()
        query = (ctypes.c_uint64 * 12)(12 * 8, _SCAN_CHECK_WPASYNC, self._start, self._end)  # a `pm_scan_arg`
        query[5:7] = [ctypes.addressof(region), 1]
        query[9] = query[11] = _PAGE_IS_WRITTEN  # the category to find, and to report
        with contextlib.suppress(OSError):
            return bool(fcntl.ioctl(_descriptors()[1], _PAGEMAP_SCAN, query))
        return True

    def _is_private(self) -> bool:
        """A mapped file or shared memory can change without a write by this process."""
        with open("/proc/self/maps", "rb") as lines:
            for span, rights, _, _, inode, *_ in map(bytes.split, lines):
                start, end = (int(bound, 16) for bound in span.split(b"-"))
                if start < self._end and self._start < end and (inode != b"0" or not rights.endswith(b"p")):
                    return False
        return True


def page_faults() -> object:
    """While this stays the same, no `Pages` can have been written. It is quicker to ask than they are."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt, _forks


@functools.cache
def _descriptors() -> tuple[int, int]:
    """A userfaultfd and the page map of this process. It raises OSError if the system lacks or forbids either."""
    if sys.platform != "linux" or (number := _USERFAULTFD.get(os.uname().machine)) is None:
        raise OSError("this system has no userfaultfd")
    faults = ctypes.CDLL(None).syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY)
    if faults < 0:
        raise OSError("this process may not use userfaultfd")
    try:
        fcntl.ioctl(faults, _UFFDIO_API, struct.pack("3Q", _VERSION, _FEATURES, 0))
        return faults, os.open("/proc/self/pagemap", os.O_RDONLY)
    except OSError:
        os.close(faults)
        raise


def _start_afresh() -> None:
    """A child inherits no protection, counts its faults from zero, and has descriptors for its parent's memory."""
    global _forks
    _forks += 1
    for descriptor in _descriptors() if _descriptors.cache_info().currsize else ():
        with contextlib.suppress(OSError):
            os.close(descriptor)
    _descriptors.cache_clear()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_start_afresh)
