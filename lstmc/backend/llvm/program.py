"""A plan as LLVM functions: one for each distinct kernel, and the entry that calls them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from lstmc.backend.llvm.code import I1, I8, NULL, POINTER, VOID, Code, Int
from lstmc.backend.llvm.float_mode import restoring_float_mode, set_float_mode
from lstmc.backend.llvm.kernels.frame import Frame, symbols_of
from lstmc.backend.llvm.kernels.indexing import emit_check, emit_gather, emit_scatter
from lstmc.backend.llvm.kernels.maps import emit_map, emit_reduce
from lstmc.backend.llvm.kernels.product import emit_product
from lstmc.backend.llvm.kernels.ranking import emit_rank
from lstmc.backend.llvm.kernels.transpose import emit_transpose
from lstmc.backend.llvm.measure import WorkspaceLayout, emit_measure
from lstmc.backend.llvm.vector import I32, I64, call, storage_type
from lstmc.backend.plan import kernels
from lstmc.backend.plan.costs import costs_of
from lstmc.backend.plan.kernels import THREADS, Bind, Check, Kernel, LoopStep, Product, Step, kernels_in, walk
from lstmc.backend.plan.planner import Plan, with_long_sizes
from lstmc.backend.plan.schedule import is_one_function
from lstmc.backend.plan.views import Space, View, local_symbol
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.support.limits import MAX_SIZE

_EMITTERS: dict[type[Kernel], Callable[[Frame, Any], None]] = {
    kernels.Map: emit_map,
    kernels.Reduce: emit_reduce,
    kernels.Product: emit_product,
    kernels.Transpose: emit_transpose,
    kernels.Gather: emit_gather,
    kernels.Scatter: emit_scatter,
    kernels.Check: emit_check,
    kernels.Rank: emit_rank,
}

# LLVM's time grows faster than a function's length, so a long list of steps is cut into functions of this many.
_STEPS_PER_FUNCTION = 64

_FIRST_OF_LAYOUT = 2  # see `_Section`

WORK_BETWEEN_POLLS = 2**30
_WORK_OF_A_STEP = 200  # what the latency of the smallest step is worth

# What a profiled entry adds up for each kernel, in the plan's order, in an array after the outputs in its table.
# One more row follows the kernels', whose ticks are the clock's reading at the end of the call.
COUNTERS = ("calls", "ticks", "flops", "weight_bytes", "moved_bytes", "shared_calls")


@dataclass(frozen=True)
class LLVMProgram:
    """Both functions are internal until the caller gives them another linkage.

    entry: `i32 (ptr* table, i64* sizes, ptr weights, ptr workspace, ptr team)`. The table holds the inputs and
        then the outputs, and `sizes` holds the module's symbols. Weights and workspace are aligned to 64 bytes.
        `team` may be null. It returns 0, or the number of one of `plan.failures`, counting from 1.
    measure: see `emit_measure`. The entry may be called only with sizes that it accepts.
    """

    entry: ir.Function
    measure: ir.Function


@with_long_sizes
def emit_program(
    module: ir.Module, plan: Plan, prefix: str = "model", *, profiled: bool = False, poll: ir.Function | None = None
) -> LLVMProgram:
    """Long loops call `poll` now and then; see `host/interrupts.py`. If that is true, the entry returns -1."""
    library = _KernelLibrary(module, plan, prefix, poll, profiled)
    steps = _Section(library, f"{prefix}.steps").emit(plan.steps)
    code = Code(module, f"{prefix}.entry", I32, [POINTER] * 5)
    with restoring_float_mode(code.b, plan.target):
        status = code.b.call(steps, code.args)
    if profiled:
        code.store(_counters(code, plan), library.calls_emitted * len(COUNTERS) + 1, _clock(code, plan))
    code.b.ret(status)
    return LLVMProgram(code.function, emit_measure(module, plan, f"{prefix}.measure"))


def _clock(code: Code, plan: Plan) -> Int:
    # The cycle counter is privileged on Arm.
    return code.integer(call(code.b, f"llvm.read{'cycle' if plan.target.is_x86 else 'steady'}counter", I64, []))


def _counters(code: Code, plan: Plan) -> ir.Value:
    return code.load_pointer(code.args[0], len(plan.module.main.params) + len(plan.module.main.results))


def _length(steps: Sequence[Step]) -> int:
    return len(list(walk(steps)))


def _pieces(steps: Sequence[Step]) -> list[list[Step]]:
    """Runs of steps for functions of their own. Where they would be too many, they are longer, and are cut again."""
    most, length = _STEPS_PER_FUNCTION, _length(steps)
    while most * _STEPS_PER_FUNCTION < length:
        most *= _STEPS_PER_FUNCTION
    pieces: list[list[Step]] = []
    room = 0
    for step in steps:
        if (needed := _length([step])) > room:
            pieces.append([])
            room = most
        pieces[-1].append(step)
        room -= needed
    return pieces


class _KernelLibrary:
    """The kernels' functions, each emitted once however many steps use it."""

    def __init__(self, module: ir.Module, plan: Plan, prefix: str, poll: ir.Function | None, profiled: bool) -> None:
        self.module, self.plan, self.prefix, self.poll, self.profiled = module, plan, prefix, poll, profiled
        self.layout = WorkspaceLayout(plan.slots)
        self.calls_emitted = 0
        self._functions: dict[tuple[Kernel, bool], ir.Function] = {}
        self._tasks: dict[tuple[ir.Function, bool | None], ir.Function] = {}

    def function(self, kernel: Kernel, *, inlined: bool) -> ir.Function:
        if (key := (detached := kernel.detached(), inlined)) not in self._functions:
            name = f"{self.prefix}.{self.plan.name_of(kernel)}" + ".inlined" * inlined
            frame = Frame(self.module, name, detached, self.plan.target, inlined=inlined)
            _EMITTERS[type(kernel)](frame, detached)
            frame.b.ret(I1(False))
            frame.b.finish()
            self._functions[key] = frame.function
        return self._functions[key]

    def task(self, function: ir.Function, flushes: bool | None) -> ir.Function:
        """`void (word* arguments, i64 part, i64 parts)`, the form in which a team of threads runs a kernel."""
        if (function, flushes) not in self._tasks:
            code = Code(self.module, self.module.get_unique_name(f"{function.name}.task"), VOID, [POINTER, I64, I64])
            words, *share = code.args
            params = enumerate(function.args[:-2])
            args = [code.b.load(code.element(words, i, I64), typ=p.type) for i, p in params]
            if flushes is not None:
                set_float_mode(code.b, self.plan.target, flushes=flushes)
            code.b.call(function, [*args, *share])
            code.b.ret_void()
            self._tasks[function, flushes] = code.function
        return self._tasks[function, flushes]


class _Section(Code):
    """Some consecutive steps of the plan, as a function with the entry's arguments and then `indices`.

    An `inner` section continues its caller, and takes last the address of the caller's `work_met`, which is
    followed by its work since the last poll, and then by the table of the workspace's layout.
    """

    def __init__(self, library: _KernelLibrary, name: str, indices: Sequence[str] = (), *, inner: bool = False) -> None:
        params = [POINTER] * 5 + [I64] * len(indices) + [POINTER] * inner
        super().__init__(library.module, library.module.get_unique_name(name), I32, params)
        self.function.attributes.add("noinline")
        self.library, self.plan, self.costs = library, library.plan, costs_of(library.plan.target)
        self.table, sizes, self.weights, self.workspace, self.team = self.args[:5]
        self.symbols = {name: self.load_int(sizes, index) for index, name in enumerate(self.plan.module.symbols)}
        self.symbols.update((name, self.integer(self.args[at])) for at, name in enumerate(indices, 5))
        self.flushes: bool | None = None  # the floating-point mode at this point, where it is known
        self.inlines = False
        self._layout = {} if inner else dict(enumerate(library.layout.emit(self)[0]))
        self.work_met = self.args[-1] if inner else self.local(count=_FIRST_OF_LAYOUT + len(self._layout))
        for word, value in enumerate(() if inner else (0, 0, *self._layout.values())):
            self.store(self.work_met, word, value)

    def emit(self, steps: Sequence[Step]) -> ir.Function:
        self._steps(steps)
        self.b.ret(I32(0))
        return self.function

    def _steps(self, steps: Sequence[Step]) -> None:
        """Each size is bound in this function, so that all the sections after it can be given it."""
        for binds, run in itertools.groupby(steps, lambda step: isinstance(step, Bind)):
            if not binds:
                self._run(list(run))
            for step in run if binds else ():
                assert isinstance(step, Bind)
                self._bind(step)

    def _bind(self, step: Bind) -> None:
        count = self.integer(self._scalar(step))
        self.return_if(self.b.icmp_unsigned(">", count.value, I64(MAX_SIZE)), I32(step.failure))
        if step.symbol:
            self.symbols[step.symbol] = count
        for is_wrong in (count.differs(self.dim(step.size)), *(self.dim(margin) < 0 for margin in step.margins)):
            self.return_if(is_wrong, I32(step.failure))

    def _scalar(self, step: Step) -> ir.Value:
        """What a step reads that steers the others, and so has no function of its own."""
        assert isinstance(step, Check)
        (view,), position = step.reads, self._position(step.reads[0])
        self.library.calls_emitted += 1
        return position if position.type == I64 else self.b.load(position, typ=storage_type(view.dtype))

    def _run(self, steps: Sequence[Step]) -> None:
        if len(pieces := _pieces(steps)) > 1:
            for piece in pieces:
                self._continue_in_section(piece)
            return
        for step in steps:
            self._enter_float_mode(step)
            if isinstance(step, Kernel):
                with self._counting(step) if self.library.profiled else nullcontext():
                    self._call(step)
                self.library.calls_emitted += 1
            elif not self.inlines and is_one_function(step):
                names = "_".join(map(self.plan.name_of, kernels_in([step])))
                self._continue_in_section([step], f"{names}.loop", inlines=True)
            else:
                before = self.flushes
                (self._loop if step.threads == 1 else self._shared_loop)(step)
                self.flushes = before if self.flushes == before else None  # it may have taken no step

    def _enter_float_mode(self, step: Step) -> None:
        """A loop whose kernels agree on the mode sets it once, before it starts."""
        modes = {kernel.flushes for kernel in kernels_in([step])}
        if len(modes) > 1:
            self.flushes = None
        elif modes and modes != {self.flushes}:
            self.flushes = modes.pop()
            set_float_mode(self.b, self.plan.target, flushes=self.flushes)

    def _continue_in_section(self, steps: Sequence[Step], name: str = "steps", *, inlines: bool = False) -> None:
        bound = self._bound()
        section = _Section(self.library, f"{self.library.prefix}.{name}", list(bound), inner=True)
        section.flushes, section.inlines = self.flushes, inlines
        status = self.b.call(section.emit(steps), [*self.args[:5], *bound.values(), self.work_met])
        self.flushes = section.flushes
        self.return_if(self.b.icmp_signed("!=", status, I32(0)), status)

    def _bound(self) -> dict[str, ir.Value]:
        return {name: x.value for name, x in self.symbols.items() if name not in self.plan.module.symbols}

    def _loop(self, loop: LoopStep) -> None:
        start, count = self.dim(loop.start), self.dim(loop.count)
        stopped = self.b.append_basic_block("stopped") if loop.stops else None
        with self.loop(count) as done, self.scope():
            self.symbols[str(loop.index)] = start + (count - 1 - done if loop.reverse else done)
            for name, value in loop.lets:
                self.symbols[str(name)] = self.dim(value)
            if stopped:
                running = self._scalar(loop.body[0])
                with self.b.if_then(self.b.icmp_unsigned("==", running, running.type(0))):
                    self.b.branch(stopped)
            self._steps(loop.body[loop.stops :])
            if self.library.poll:
                self._poll_after(dims.total(step.work for step in loop.body if isinstance(step, Kernel)))
        if stopped:
            self.b.branch(stopped)
            self.b.position_at_end(stopped)

    def _poll_after(self, work: Dim) -> None:
        self.store(self.work_met, 1, since := self.load_int(self.work_met, 1) + self.dim(work + _WORK_OF_A_STEP))
        with self.b.if_then(since >= WORK_BETWEEN_POLLS, likely=False):
            self.store(self.work_met, 1, 0)
            self.return_if(self.b.call(self.library.poll, [self.workspace, I1(True)]), I32(-1))

    def _shared_loop(self, loop: LoopStep) -> None:
        """It is in the main function and cannot fail, so each thread runs a section of its own."""
        part = local_symbol("thread")
        start, stop = loop.count * part // THREADS, loop.count * (part + 1) // THREADS
        bound = self._bound()
        indices = [*bound, str(part), str(THREADS)]
        section = _Section(self.library, f"{self.function.name}.shared", indices)
        function = section.emit([replace(loop, start=start, count=stop - start, threads=1)])
        threads = self.dim(loop.threads)
        is_worthwhile = self.b.and_(threads > 1, self.dim(loop.work) > self.costs.least_work_to_wake)
        self._share(is_worthwhile, threads, function, [*self.args[:5], *bound.values()])
        if self.library.poll:
            self.return_if(self.b.call(self.library.poll, [self.workspace, I1(False)]), I32(-1))

    def _share(self, worthwhile: ir.Value, parts: Int, function: ir.Function, args: Sequence[ir.Value]) -> None:
        """Call `function(*args, part, parts)` on the team if there is one, and otherwise as one part."""
        b = self.b
        with b.if_else(b.and_(worthwhile, b.icmp_unsigned("!=", self.team, NULL))) as (together, alone):
            with together:
                words = self.local(I64, len(args))
                for index, arg in enumerate(args):
                    self.store(words, index, NULL if arg is self.team else arg)  # a busy team can take no more
                dispatch = self.load_pointer(self.team)
                self.call_pointer(dispatch, VOID, [self.team, self.library.task(function, self.flushes), words, parts])
            with alone:
                b.call(function, [*args, I64(0), I64(1)])

    def _call(self, kernel: Kernel) -> None:
        b, function = self.b, self.library.function(kernel, inlined=self.inlines)
        args = [*map(self._position, kernel.views), *(self.symbols[name].value for name in symbols_of(kernel))]
        if not kernel.shared:
            failed = b.call(function, args)
            if isinstance(kernel, Check):
                self.return_if(failed, I32(kernel.failure))
            return
        work = self.dim(kernel.work)
        self.store(self.work_met, 0, work_met := self.load_int(self.work_met) + work)
        is_worthwhile = b.and_(work >= self.costs.least_shared_work, work_met >= self.costs.least_work_to_wake)
        if self.library.profiled:
            self._count("shared_calls", self.integer(is_worthwhile))
        self._share(is_worthwhile, work // (self.costs.least_shared_work // 2), function, args)

    def _layout_entry(self, index: int) -> Int:
        """An inner section loads what it needs, once. To work it all out again would take quadratic time to compile."""
        if index not in self._layout:
            with self.b.goto_entry_block():
                self._layout[index] = self.load_int(self.work_met, _FIRST_OF_LAYOUT + index)
        return self._layout[index]

    def _position(self, view: View) -> ir.Value:
        buffer, offset = view.buffer, self.dim(view.offset)
        match buffer.space:
            case Space.COUNTER:
                return offset.value
            case Space.WEIGHTS:
                base = self.element(self.weights, self.plan.weights.offsets[buffer], I8)
            case Space.WORKSPACE:
                base = self.element(self.workspace, self.library.layout.offset(buffer, self._layout_entry), I8)
            case Space.CHOICE:
                slots = self.constant_words([choice.slot for choice in buffer.choices], "slots")
                base = self.load_pointer(self.table, self.load_int(slots, self.dim(buffer.chooser)))
            case _:
                base = self.load_pointer(self.table, buffer.slot)
        return self.element(base, offset, storage_type(buffer.dtype))

    @contextmanager
    def _counting(self, kernel: Kernel) -> Iterator[None]:
        began = _clock(self, self.plan)
        yield
        self._count("ticks", _clock(self, self.plan) - began)
        self._count("calls", self.integer(1))
        self._count("flops", self.dim(kernel.flops))
        self._count("weight_bytes", self.dim(kernel.weight_bytes if isinstance(kernel, Product) else 0))
        self._count("moved_bytes", self.dim(kernel.moved_bytes))

    def _count(self, name: str, amount: Int) -> None:
        index = self.library.calls_emitted * len(COUNTERS) + COUNTERS.index(name)
        self.b.atomic_rmw("add", self.element(_counters(self, self.plan), index, I64), amount.value, "monotonic")
