"""Ctrl-C during a long native call.

Long loops call `poll` about ten times a second. On the main thread it takes the GIL and runs Python's signal
handlers. If one raises, the exception is put aside, and every thread of that call, which its workspace identifies,
leaves at its next poll. The general path of a call then raises it.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import os
import threading

from lstmc.backend.llvm.host.calling import keep_for_ever

FUNCTIONS = (
    "PyThread_get_thread_ident",
    "PyGILState_Ensure",
    "PyErr_CheckSignals",
    "PyErr_Fetch",
    "PyGILState_Release",
)


class TableWord(enum.IntEnum):
    """The index of a word in the process's table, after the `FUNCTIONS`."""

    MAIN_THREAD = len(FUNCTIONS)
    STOPPED_WORKSPACE = enum.auto()
    TYPE = enum.auto()
    EXCEPTION = enum.auto()
    TRACEBACK = enum.auto()


_table = (ctypes.c_uint64 * (TableWord.TRACEBACK + 1))()


@functools.cache
def table_address() -> int:
    def note_main_thread() -> None:
        _table[TableWord.MAIN_THREAD] = threading.main_thread().ident or 0

    for index, name in enumerate(FUNCTIONS):
        _table[index] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    note_main_thread()
    os.register_at_fork(after_in_child=note_main_thread)
    keep_for_ever(_table)
    return ctypes.addressof(_table)


def raise_if_interrupted() -> None:
    if _table[TableWord.STOPPED_WORKSPACE] and threading.get_ident() == _table[TableWord.MAIN_THREAD]:
        _table[TableWord.STOPPED_WORKSPACE] = 0
        restore = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))
        restore(*_table[TableWord.TYPE :])
