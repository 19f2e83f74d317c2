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
from typing import TYPE_CHECKING

from lstmc.backend.llvm.host.calling import keep_for_ever
from lstmc.backend.target import Target

if TYPE_CHECKING:
    from llvmlite import ir

_FUNCTIONS = (
    "PyThread_get_thread_ident",
    "PyGILState_Ensure",
    "PyErr_CheckSignals",
    "PyErr_Fetch",
    "PyGILState_Release",
)


class _Word(enum.IntEnum):
    """Of the process's table, after `_FUNCTIONS`."""

    MAIN_THREAD = len(_FUNCTIONS)
    STOPPED_WORKSPACE = enum.auto()
    TYPE = enum.auto()
    EXCEPTION = enum.auto()
    TRACEBACK = enum.auto()


_table = (ctypes.c_uint64 * (_Word.TRACEBACK + 1))()


@functools.cache
def table_address() -> int:
    def note_main_thread() -> None:
        _table[_Word.MAIN_THREAD] = threading.main_thread().ident or 0

    for index, name in enumerate(_FUNCTIONS):
        _table[index] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    note_main_thread()
    os.register_at_fork(after_in_child=note_main_thread)
    keep_for_ever(_table)
    return ctypes.addressof(_table)


def raise_if_interrupted() -> None:
    if _table[_Word.STOPPED_WORKSPACE] and threading.get_ident() == _table[_Word.MAIN_THREAD]:
        _table[_Word.STOPPED_WORKSPACE] = 0
        restore = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))
        restore(*_table[_Word.TYPE :])


def emit_poll(pointer: ir.GlobalVariable, target: Target) -> ir.Function:
    """`i1 (ptr workspace, i1 asks_python)`: whether to stop. The host stores `table_address()` in `pointer`."""
    from lstmc.backend.llvm.code import I1, POINTER, VOID, Code
    from lstmc.backend.llvm.float_mode import restoring_float_mode, set_float_mode
    from lstmc.backend.llvm.vector import I32, I64

    code = Code(pointer.parent, "model.poll", I1, [POINTER, I1])
    code.function.attributes.add("noinline")
    b, table = code.b, code.address(code.integer(code.b.load(pointer)))
    thread, ensure, check_signals, fetch, release = (code.load_pointer(table, n) for n in range(len(_FUNCTIONS)))
    workspace, stopped = b.ptrtoint(code.args[0], I64), code.element(table, _Word.STOPPED_WORKSPACE, I64)
    is_main = code.load_int(table, _Word.MAIN_THREAD).equals(code.integer(code.call_pointer(thread, I64, [])))
    asks = b.and_(code.args[1], b.and_(is_main, code.load_int(stopped).equals(0)))
    with b.if_then(asks), restoring_float_mode(b, target):
        set_float_mode(b, target, flushes=False)
        state = code.call_pointer(ensure, I32, [])
        with b.if_then(b.icmp_signed("!=", code.call_pointer(check_signals, I32, []), I32(0))):
            code.call_pointer(fetch, VOID, [code.element(table, _Word.TYPE + n, I64) for n in range(3)])
            b.atomic_rmw("xchg", stopped, workspace, "seq_cst")
        code.call_pointer(release, VOID, [state])
    b.ret(b.icmp_unsigned("==", b.load_atomic(stopped, "seq_cst", 8, typ=I64), workspace))
    return code.function
