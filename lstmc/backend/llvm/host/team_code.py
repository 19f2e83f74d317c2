"""The code of the workers and of the dispatch that `team` describes."""

from __future__ import annotations

from llvmlite import ir

from lstmc.backend.llvm.code import NULL, POINTER, VOID, Code, Int, Number
from lstmc.backend.llvm.host.team import LOCK, MAILBOX_WORDS
from lstmc.backend.llvm.targets import host_target
from lstmc.backend.llvm.vector import I32, I64, call

# A team is three words. The entry calls the first as `void (team, task, arguments, most parts)`.
_DISPATCH, _POOL, _THREADS = range(3)

# The pool is one mailbox for each thread, two cache lines apart. The caller's says whether the pool is taken.
_STATE, _TASK, _ARGUMENTS, _PART, _PARTS, _HANDLE = range(6)  # and then `LOCK`
_UNSTARTED, _IDLE, _POSTED, _RUNNING, _ASLEEP = range(5)
_FREE, _TAKEN = 0, 1

_SPINS_PER_YIELD = 256
_SPINS_BEFORE_SLEEP = 24 * _SPINS_PER_YIELD


class _ThreadCode(Code):
    def system(self, name: str, *args: Number | ir.Value) -> None:
        call(self.b, name, VOID, [self.integer(x).value if isinstance(x, Int | int) else x for x in args])

    def state(self, mailbox: ir.Value) -> Int:
        return self.integer(self.b.load_atomic(mailbox, "acquire", 8, typ=I64))

    def set_state(self, mailbox: ir.Value, new: int) -> Int:
        """Gives the state that it replaces."""
        return self.integer(self.b.atomic_rmw("xchg", mailbox, I64(new), "acq_rel"))

    def change_state(self, mailbox: ir.Value, old: int, new: int) -> ir.Value:
        """Whether the state was `old`."""
        return self.b.extract_value(self.b.cmpxchg(mailbox, I64(old), I64(new), "acq_rel", "acquire"), 1)

    def wait_a_little(self, spins: ir.Value) -> Int:
        """Counts in `spins`. Now and then it offers the core to others, in case there are too few."""
        self.store(spins, 0, count := self.load_int(spins) + 1)
        if host_target().is_x86:
            call(self.b, "llvm.x86.sse2.pause", VOID, [])
        else:
            call(self.b, "llvm.aarch64.hint", VOID, [I32(1)])
        with self.b.if_then((count % _SPINS_PER_YIELD).equals(0)):
            self.system("sched_yield")
        return count


def _emit_worker(module: ir.Module) -> ir.Function:
    code = _ThreadCode(module, "worker", POINTER, [POINTER])
    (mailbox,), b, spins = code.args, code.b, code.local()
    code.store(spins, 0, 0)
    with code.forever():
        with b.if_then(code.state(mailbox).equals(_POSTED)), b.if_then(code.change_state(mailbox, _POSTED, _RUNNING)):
            share = code.load_int(mailbox, _PART), code.load_int(mailbox, _PARTS)
            code.call_pointer(code.load_pointer(mailbox, _TASK), VOID, [code.load_pointer(mailbox, _ARGUMENTS), *share])
            code.set_state(mailbox, _IDLE)
            code.store(spins, 0, 0)
        with b.if_then(code.wait_a_little(spins) > _SPINS_BEFORE_SLEEP):
            code.store(spins, 0, 0)
            with b.if_then(code.change_state(mailbox, _IDLE, _ASLEEP)):
                code.system("PyThread_acquire_lock", code.load_pointer(mailbox, LOCK), I32(1))
    b.ret(NULL)
    return code.function


def emit_dispatch(module: ir.Module, name: str) -> ir.Function:
    worker = _emit_worker(module)
    code = _ThreadCode(module, name, VOID, [POINTER, POINTER, POINTER, I64])
    (team, task, arguments, most_parts), b, spins = code.args, code.b, code.local()
    pool = code.load_pointer(team, _POOL)
    with b.if_then(b.not_(code.change_state(pool, _FREE, _TAKEN))):
        code.call_pointer(task, VOID, [arguments, 0, 1])
        b.ret_void()

    parts = code.load_int(team, _THREADS).at_most(code.integer(most_parts))
    with code.loop(parts, 1) as part:
        mailbox = code.element(pool, part * MAILBOX_WORDS, I64)
        for word, value in ((_TASK, task), (_ARGUMENTS, arguments), (_PART, part), (_PARTS, parts)):
            code.store(mailbox, word, value)
        before = code.set_state(mailbox, _POSTED)
        with b.if_then(before.equals(_ASLEEP)):
            code.system("PyThread_release_lock", code.load_pointer(mailbox, LOCK))
        with b.if_then(before.equals(_UNSTARTED)):
            # If this fails, the part is never claimed, and is taken back like any other.
            code.system("pthread_create", code.element(mailbox, _HANDLE, I64), NULL, worker, mailbox)
    code.call_pointer(task, VOID, [arguments, 0, parts])

    with code.loop(parts, 1) as part:
        mailbox = code.element(pool, part * MAILBOX_WORDS, I64)
        with b.if_then(code.state(mailbox).equals(_POSTED)), b.if_then(code.change_state(mailbox, _POSTED, _IDLE)):
            code.call_pointer(task, VOID, [arguments, part, parts])
        code.store(spins, 0, 0)
        with code.forever() as break_if:
            break_if(code.state(mailbox).differs(_RUNNING))
            code.wait_a_little(spins)
    code.set_state(pool, _FREE)
    b.ret_void()
    return code.function
