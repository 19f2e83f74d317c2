"""The worker threads that share large kernels, one pool for the process.

The calling thread runs the whole program. At a large kernel or loop it posts part w to worker w, so each core keeps
the same weights from step to step, does part 0, and then takes back any part that no worker has started. A
worker that is asleep, or has no core, therefore delays nothing. Workers start on first use, never touch
Python, and sleep when no work has come for about a tenth of a millisecond.
"""

from __future__ import annotations

import ctypes
import functools
import os

import numpy as np

from lstmc.backend.llvm.host.calling import keep_for_ever
from lstmc.backend.target import aligned_bytes
from lstmc.ir.types import Array
from lstmc.support.limits import MOST_THREADS

LOCK, MAILBOX_WORDS = 6, 16


def make_team(dispatch: int, threads: int) -> Array:
    return np.array([dispatch, _pool(), min(threads, MOST_THREADS)], np.uint64)


@functools.cache
def _pool() -> int:
    """The address of the mailboxes."""
    mailboxes = aligned_bytes(8 * MAILBOX_WORDS * MOST_THREADS, 128).view(np.uint64).reshape(MOST_THREADS, -1)
    keep_for_ever(mailboxes)
    allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))

    def empty_pool() -> None:
        mailboxes[:] = 0
        for mailbox in mailboxes[1:]:
            # Python's own lock is a portable semaphore that needs no GIL. It starts out held.
            lock = allocate_lock()
            ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)
            mailbox[LOCK] = lock

    empty_pool()
    os.register_at_fork(after_in_child=empty_pool)  # a child inherits no threads
    return mailboxes.ctypes.data
