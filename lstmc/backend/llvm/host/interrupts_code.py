"""The function with which native code looks for a Ctrl-C. `interrupts` describes the scheme."""

from llvmlite import ir

from lstmc.backend.llvm.code import I1, POINTER, VOID, Code
from lstmc.backend.llvm.float_mode import restoring_float_mode, set_float_mode
from lstmc.backend.llvm.host.interrupts import FUNCTIONS, TableWord
from lstmc.backend.llvm.vector import I32, I64
from lstmc.backend.target import Target


def emit_poll(pointer: ir.GlobalVariable, target: Target) -> ir.Function:
    """`i1 (ptr workspace, i1 asks_python)`: whether to stop. The host stores `table_address()` in `pointer`."""
    code = Code(pointer.parent, "model.poll", I1, [POINTER, I1])
    code.function.attributes.add("noinline")
    b, table = code.b, code.address(code.load_int(pointer))
    thread, ensure, check_signals, fetch, release = (code.load_pointer(table, n) for n in range(len(FUNCTIONS)))
    workspace, stopped = b.ptrtoint(code.args[0], I64), code.element(table, TableWord.STOPPED_WORKSPACE, I64)
    is_main = code.load_int(table, TableWord.MAIN_THREAD).equals(code.integer(code.call_pointer(thread, I64, [])))
    asks = b.and_(code.args[1], b.and_(is_main, code.load_int(stopped).equals(0)))
    with b.if_then(asks), restoring_float_mode(b, target):
        set_float_mode(b, target, flushes=False)
        state = code.call_pointer(ensure, I32, [])
        with b.if_then(b.icmp_signed("!=", code.call_pointer(check_signals, I32, []), I32(0))):
            code.call_pointer(fetch, VOID, [code.element(table, TableWord.TYPE + n, I64) for n in range(3)])
            b.atomic_rmw("xchg", stopped, workspace, "seq_cst")
        code.call_pointer(release, VOID, [state])
    b.ret(b.icmp_unsigned("==", b.load_atomic(stopped, "seq_cst", 8, typ=I64), workspace))
    return code.function
