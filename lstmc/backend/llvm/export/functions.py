"""The C functions, which wrap the program's entry, and the weights that go with them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from llvmlite import binding, ir

from lstmc.backend.library_note import Address, Note
from lstmc.backend.llvm import machine
from lstmc.backend.llvm.code import I8, NULL, POINTER, VOID, Code, Int
from lstmc.backend.llvm.export.calls import MOST_NARROW_BYTES, Entries, aligned
from lstmc.backend.llvm.export.cpu_features import baseline_code, can_ask, emit_choice
from lstmc.backend.llvm.export.interface import CPU_STATUS, STATUSES, Interface
from lstmc.backend.llvm.export.streams import Layout, emit_stream
from lstmc.backend.llvm.export.wide_product import supply_wide_product
from lstmc.backend.llvm.host.shortcut_code import emit_shortcut
from lstmc.backend.llvm.measure import WorkspaceLayout, slot_offsets
from lstmc.backend.llvm.program import LLVMProgram, emit_program
from lstmc.backend.llvm.vector import I32, I64
from lstmc.backend.plan.memory import Slot
from lstmc.backend.plan.planner import Plan
from lstmc.backend.target import ALIGNMENT
from lstmc.errors import Error
from lstmc.ir.shapes import bounds
from lstmc.support.concurrency import COMPILER_LOCK
from lstmc.support.limits import MAX_EXPORTED_WEIGHT_BYTES

# LLVM is given only room for the weights, starting with this, and they are written over it in the finished object.
_MARKER = b"lstmc writes the weights here".ljust(ALIGNMENT, b"\xa5")

_CONSTANTS = (b".rodata", b".rdata", b"__const", b"__literal", b"DATA", b".ARM.exidx", b".pdata", b".xdata")


def exported_object(interface: Interface, note: Note | None = None, finders: Sequence[Plan] = ()) -> bytes:
    """A shared library that Python can load has a `note`, and the plans that find its entry sizes."""
    plan, prefix = interface.plan, interface.prefix
    if plan.weights.size > MAX_EXPORTED_WEIGHT_BYTES:
        raise Error(
            f"the weights take {plan.weights.size >> 20} MiB, but an object file can hold at most "
            f"{MAX_EXPORTED_WEIGHT_BYTES >> 20} MiB; use a narrower precision, or make some of them inputs"
        )
    if (
        plan.target.pointer_bytes < 8
        and (fixed_workspace_size(interface.for_run) or 0) + plan.weights.size > MOST_NARROW_BYTES
    ):
        raise Error(f"the model needs over 2 GiB, which is too much for {plan.target.triple}; use smaller sizes")
    module = machine.new_module(plan.target, prefix)
    # The bare prefix will not do for internal names, as LLVM reserves those that start with "llvm.".
    programs = _emit_variants(module, interface, f"{prefix}_run")
    weights = _room_for_weights(module, interface) if plan.weights.size else NULL
    choice = emit_choice(module, f"{prefix}_run.choose", [variant.target for variant in interface.variants])
    entries = Entries(interface, programs, weights, choice)
    if interface.streams:
        emit_stream(module, entries)
    if plain := interface.whole_strides:
        entries = Entries(plain, _emit_variants(module, plain, f"{prefix}_run.whole"), weights, choice)
    _emit_run(module, entries)
    if can_ask(plan.target):
        code = baseline_code(module, plan.target, f"{prefix}_check_cpu", I32, [])
        code.function.linkage = ""
        code.b.ret(code.b.select(code.integer(code.b.call(choice, [])) < 0, I32(CPU_STATUS), I32(0)))
    if note:
        others = [emit_program(module, finder, f"{prefix}_run.finder{n}") for n, finder in enumerate(finders)]
        _emit_addresses(module, interface, note, programs, others, weights, choice)
    if "windows" in plan.target.triple:
        for function in (function for function in module.functions if function.blocks):
            if not any("naked" in attribute for attribute in function.attributes):
                function.attributes.add("uwtable")  # the system walks through every frame by its table
            if note and not function.linkage:
                function.linkage = "dllexport"
    if plan.target.architecture == "wasm32":
        supply_wide_product(module)
    content = bytearray(machine.object_code(module, plan.target))
    if plan.weights.size:
        assert content.count(_MARKER) == 1
        plan.weights.fill(np.frombuffer(content, np.uint8, plan.weights.size, content.index(_MARKER)))
    if note:
        at = content.index(text := note.to_bytes())
        content[at : at + len(text)] = replace(note, digest=hashlib.sha256(content).hexdigest()).to_bytes()
    return bytes(content)


def loaded_bytes(content: bytes) -> int:
    """The bytes of code and constants in an object, which are what it adds to a program."""
    with COMPILER_LOCK, binding.ObjectFileRef.from_data(content) as file:
        return sum(x.size() for x in file.sections() if x.is_text() or (x.name() or b"").startswith(_CONSTANTS))


def fixed_workspace_size(interface: Interface) -> int | None:
    """What `workspace_size` returns, for a model without symbolic sizes."""
    return _fixed_size(interface, partial(_workspace_size, interface))


def fixed_state_size(interface: Interface) -> int | None:
    """What `state_size` returns, for a stream without symbolic sizes."""
    if not interface.streams:
        return None
    return _fixed_size(interface, lambda code, size: Layout.of(code, interface).total(size))


def _fixed_size(interface: Interface, total: Callable[[Code, Int], Int]) -> int | None:
    if interface.plan.module.symbols:
        return None
    code = Code(machine.new_module(interface.plan.target, "unused"), "unused", I64, [])
    return max(total(code, WorkspaceLayout(plan.slots).emit(code)[1]).known or 0 for plan in interface.variants)


def _emit_variants(module: ir.Module, interface: Interface, prefix: str) -> list[LLVMProgram]:
    """Each `measure` stays code for the module's own CPU, as every variant's is called."""
    programs: list[LLVMProgram] = []
    for number, plan in enumerate(interface.variants):
        earlier = len(module.functions)
        programs.append(emit_program(module, plan, f"{prefix}.{number}" if number else prefix))
        for function in module.functions[earlier:] if number else ():
            if function.blocks and function is not programs[-1].measure:
                machine.set_target(function, plan.target)
    return programs


def _workspace_size(interface: Interface, code: Code, for_entry: Int) -> Int:
    return slot_offsets(code, _own_slots(interface))[-1] + for_entry + (ALIGNMENT - 1)


def _own_slots(interface: Interface) -> list[Slot]:
    """The start of the workspace: the table of pointers, too long at times for a stack, then each new state."""
    module = interface.plan.module
    inputs = module.inputs
    states = (bounds.increasing_bound(inputs[name].size) * inputs[name].dtype.itemsize for name in interface.carry)
    return [Slot([size]) for size in (8 * (len(inputs) + len(module.outputs)), *states)]


def _emit_run(module: ir.Module, entries: Entries) -> None:
    interface, plan = entries.interface, entries.interface.plan

    def size(code: Code, refusal: ir.Value) -> Int:
        return _workspace_size(interface, code, entries.measure(code, code.args, refusal))

    workspace_size = entries.emit_size(module, "workspace_size", size)
    tensors, count = plan.module.outputs, len(plan.module.symbols)
    params = [I64] * count + [POINTER] * (len(interface.inputs) + len(tensors) + 1)
    code = Code(module, f"{interface.prefix}_run", I32, params, exported=True)
    b, dimensions, pointers, unaligned = code.b, code.args[:count], iter(code.args[count:]), code.args[-1]
    inputs, outputs = ({name: next(pointers) for name in names} for names in (interface.inputs, tensors))
    needed = b.call(workspace_size, dimensions)
    code.return_if(b.icmp_signed("<", needed, needed.type(0)), I32(STATUSES["size"]))
    code.return_if(b.icmp_unsigned("==", unaligned, NULL), I32(STATUSES["workspace"]))

    sizes, start = entries.bind_sizes(code, dimensions), aligned(code, unaligned)
    table, *stages, workspace = (code.element(start, at, I8) for at in slot_offsets(code, _own_slots(interface)))
    # A new state goes to the caller's buffer, which may hold the old one, only once the call has succeeded.
    staged = dict(zip(interface.carry.values(), stages, strict=True))
    entries.call(code, (inputs, outputs | staged), sizes, table, workspace)
    for name, stage in staged.items():
        length = code.dim(tensors[name].size) * tensors[name].dtype.itemsize
        _copy(code, stage, outputs[name], length, plan.target.vector_bytes)
    b.ret(I32(0))


def _emit_addresses(
    module: ir.Module,
    interface: Interface,
    note: Note,
    programs: Sequence[LLVMProgram],
    finders: Sequence[LLVMProgram],
    weights: ir.Value,
    choice: ir.Function,
) -> None:
    """See `library_note`."""
    content = bytearray(note.to_bytes())
    text = ir.GlobalVariable(module, ir.ArrayType(I8, len(content)), f"{interface.prefix}_run.note")
    text.linkage, text.initializer, text.global_constant = "internal", text.value_type(content), True
    shortcut = (
        emit_shortcut(module, f"{interface.prefix}_run.shortcut") if interface.plan.target.pointer_bytes == 8 else NULL
    )
    code = baseline_code(module, interface.plan.target, f"{interface.prefix}_addresses", VOID, [POINTER])
    code.function.linkage, (words,) = "", code.args
    chosen = code.integer(code.b.call(choice, []))
    head = {Address.NOTE: text, Address.WEIGHTS: weights, Address.SHORTCUT: shortcut, Address.VARIANT: chosen}
    for number in code.cases([chosen.equals(number) for number in range(len(programs) - 1)]):
        functions = (function for x in (programs[number], *finders) for function in (x.entry, x.measure))
        for index, word in (*head.items(), *enumerate(functions, len(Address))):
            code.store(words, int(index), word)
    code.b.ret_void()


def _copy(code: Code, source: ir.Value, destination: ir.Value, size: Int, vector_bytes: int) -> None:
    whole = size & -vector_bytes
    for start, stop, step in ((code.integer(0), whole, vector_bytes), (whole, size, 1)):
        with code.loop(stop, start, step) as offset:
            piece = code.b.load(code.element(source, offset, I8), typ=ir.VectorType(I8, step), align=1)
            code.b.store(piece, code.element(destination, offset, I8), align=1)


def _room_for_weights(module: ir.Module, interface: Interface) -> ir.Value:
    marker = ir.ArrayType(I8, len(_MARKER))(bytearray(_MARKER))
    room = ir.Constant.literal_struct([marker, ir.ArrayType(I8, interface.plan.weights.size - len(_MARKER))(None)])
    weights = ir.GlobalVariable(module, room.type, f"{interface.prefix}_run.weights")
    # The second word keeps LLVM from folding loads of the content that it sees.
    weights.linkage = "internal externally_initialized"
    weights.initializer, weights.global_constant, weights.align, weights.type = room, True, ALIGNMENT, POINTER
    return weights
