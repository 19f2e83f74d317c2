"""Guards on files. A file's times show most changes to it, and where they would not, its contents are compared."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import stat
import time
from collections.abc import Callable
from operator import attrgetter

from lstmc.support.guards.checks import Guard, equal_to_now

_CHANGED_BY_WRITING = attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
_TICK_SECONDS = 0.01  # the longest for which the clock that stamps files stands still


def file_guard(path: str | bytes | int) -> Guard:
    """It waits for the clock where the file is so new that another write would leave its times as they are."""
    with contextlib.suppress(OSError, ValueError):
        if 0 <= (age := time.time() - os.stat(path).st_ctime) < _TICK_SECONDS:
            time.sleep(_TICK_SECONDS - age)
    return equal_to_now(_status, _CHANGED_BY_WRITING, path)


def existence_guard(path: str) -> Guard:
    """It still holds after a write to the file, or to what a folder contains."""
    return equal_to_now(_status, lambda status: stat.S_IFMT(status.st_mode), path)


def unstamped_write_guard(path: str | bytes) -> Guard | None:
    """What a file needs besides `file_guard`, if a write to it may leave its times as they are.

    It is only for a file that the function opens too, since to close one drops the process's locks on it.
    """
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            if status.st_ctime.is_integer() or _is_in_memory(status.st_dev):
                return equal_to_now(_digest, path)
            # A write through a mapping sets the times only if its page has been saved since the last one.
            with io.FileIO(path) as file:
                os.fsync(file)
    return None


def _is_in_memory(device: int) -> bool:
    with contextlib.suppress(OSError), io.FileIO("/proc/self/mountinfo") as mounts:
        number = b"%d:%d" % (os.major(device), os.minor(device))
        return any(line.split()[2] == number and b" - tmpfs " in line for line in mounts.readall().splitlines())
    return False


def _digest(path: str | bytes) -> bytes:
    with io.FileIO(path) as file:
        return hashlib.file_digest(file, "sha256").digest()


def _status(part: Callable[[os.stat_result], object], path: str | bytes | int) -> object:
    try:
        return part(os.stat(path))
    except (OSError, ValueError):
        return None
