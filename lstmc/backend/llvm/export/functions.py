"""The C functions, which wrap the program's entry, and the weights that go with them."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from llvmlite import ir

from lstmc.backend.library_note import Address, Note
from lstmc.backend.llvm import machine
from lstmc.backend.llvm.code import I8, NULL, POINTER, VOID, Code, Int
from lstmc.backend.llvm.export.cpu_features import baseline_code, can_ask, emit_choice
from lstmc.backend.llvm.export.interface import CPU_STATUS, STATUSES, Interface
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
from lstmc.support.limits import MAX_EXPORTED_WEIGHT_BYTES

# LLVM is given only room for the weights, starting with this, and they are written over it in the finished object.
_MARKER = b"lstmc writes the weights here".ljust(ALIGNMENT, b"\xa5")
_MOST_NARROW_BYTES = 2**31 - 1  # where pointers have 32 bits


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
        and (fixed_workspace_size(interface) or 0) + plan.weights.size > _MOST_NARROW_BYTES
    ):
        raise Error(f"the model needs over 2 GiB, which is too much for {plan.target.triple}; use smaller sizes")
    module = machine.new_module(plan.target, prefix)
    # The bare prefix will not do for internal names, as LLVM reserves those that start with "llvm.".
    programs = [_emit_variant(module, x, f"{prefix}_run{f'.{n}' * bool(n)}") for n, x in enumerate(interface.variants)]
    weights = _room_for_weights(module, interface) if plan.weights.size else NULL
    choice = emit_choice(module, f"{prefix}_run.choose", [variant.target for variant in interface.variants])
    workspace_size = _emit_workspace_size(module, interface, programs)
    _emit_run(module, interface, programs, workspace_size, weights, choice)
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


def fixed_workspace_size(interface: Interface) -> int | None:
    """What `workspace_size` returns, for a model without symbolic sizes."""
    if interface.plan.module.symbols:
        return None
    code = Code(machine.new_module(interface.plan.target, "unused"), "unused", I64, [])
    own = slot_offsets(code, _own_slots(interface))[-1]
    ends = ((own + WorkspaceLayout(plan.slots).emit(code)[1]).known for plan in interface.variants)
    return max(end or 0 for end in ends) + ALIGNMENT - 1


def _emit_variant(module: ir.Module, plan: Plan, prefix: str) -> LLVMProgram:
    """Its `measure` stays code for the module's own CPU, as every variant's is called."""
    earlier = len(module.functions)
    program = emit_program(module, plan, prefix)
    for function in module.functions[earlier:] if earlier else ():
        if function.blocks and function is not program.measure:
            machine.set_target(function, plan.target)
    return program


def _own_slots(interface: Interface) -> list[Slot]:
    """The start of the workspace: the table of pointers, too long at times for a stack, then each new state."""
    module = interface.plan.module
    inputs = module.inputs
    states = (bounds.increasing_bound(inputs[name].size) * inputs[name].dtype.itemsize for name in interface.carry)
    return [Slot([size]) for size in (8 * (len(inputs) + len(module.outputs)), *states)]


def _emit_workspace_size(module: ir.Module, interface: Interface, programs: Sequence[LLVMProgram]) -> ir.Function:
    """The most that any variant needs, so that it is the same on every CPU."""
    plan, size_t = interface.plan, ir.IntType(8 * interface.plan.target.pointer_bytes)
    code = Code(module, f"{interface.prefix}_workspace_size", size_t, [I64] * len(plan.module.symbols), exported=True)
    sizes, derived, most = (
        _bind_sizes(code, interface, code.args),
        code.local(I64, len(plan.derived_sizes)),
        code.integer(0),
    )
    for program in programs:
        measured = code.integer(code.b.call(program.measure, [sizes, derived]))
        code.return_if(measured < 0, size_t(-1))
        most = most.at_least(measured)
    for old, new in interface.carried_sizes:
        code.return_if(code.dim(old).differs(code.dim(new)), size_t(-1))
    total = slot_offsets(code, _own_slots(interface))[-1] + most + (ALIGNMENT - 1)
    if size_t != I64:
        code.return_if(total > _MOST_NARROW_BYTES, size_t(-1))
    code.b.ret(code.b.trunc(total.value, size_t))
    # `run` must reach this very function, and not another library's of the same name through the dynamic linker.
    code.function.attributes.add("alwaysinline")
    return code.function


def _emit_run(
    module: ir.Module,
    interface: Interface,
    programs: Sequence[LLVMProgram],
    workspace_size: ir.Function,
    weights: ir.Value,
    choice: ir.Function,
) -> None:
    plan = interface.plan
    inputs, outputs, count = plan.module.inputs, plan.module.outputs, len(plan.module.symbols)
    params = [I64] * count + [POINTER] * (len(interface.inputs) + len(outputs) + 1)
    code = Code(module, f"{interface.prefix}_run", I32, params, exported=True)
    b, dimensions, (*pointers, unaligned) = code.b, code.args[:count], code.args[count:]
    supplied = {name: code.constant_words([int(value)], name) for name, value in interface.constants.items()}
    hidden = [supplied.get(name, NULL) for name in inputs if name not in interface.inputs]
    pointers[len(interface.inputs) : len(interface.inputs)] = hidden
    needed = b.call(workspace_size, dimensions)
    code.return_if(b.icmp_signed("<", needed, needed.type(0)), I32(STATUSES["size"]))
    code.return_if(b.icmp_unsigned("==", unaligned, NULL), I32(STATUSES["workspace"]))

    sizes = _bind_sizes(code, interface, dimensions)
    start = code.element(unaligned, (0 - code.integer(b.ptrtoint(unaligned, I64))) & (ALIGNMENT - 1), I8)
    table, *stages, workspace = (code.element(start, at, I8) for at in slot_offsets(code, _own_slots(interface)))
    # A new state goes to the caller's buffer, which may hold the old one, only once the call has succeeded.
    slots = {name: slot for slot, name in enumerate(outputs, len(inputs))}
    staged = {slots[source]: stage for source, stage in zip(interface.carry.values(), stages, strict=True)}
    for slot, pointer in enumerate(pointers):
        code.store(table, slot, staged.get(slot, pointer))

    chosen = _remembered(code, choice) if len(programs) > 1 else code.integer(0)
    for number in code.cases([chosen.equals(number) for number in range(len(programs) - 1)]):
        failure = code.integer(b.call(programs[number].entry, [table, sizes, weights, workspace, NULL]))
        if failures := interface.variants[number].failures:
            with b.if_then(failure > 0, likely=False):
                statuses = code.constant_words([STATUSES[known.code] for known in failures], "statuses")
                b.ret(b.trunc(code.load_int(statuses, failure - 1).value, I32))
    for source in interface.carry.values():
        size = code.dim(outputs[source].size) * outputs[source].dtype.itemsize
        _copy(code, staged[slots[source]], pointers[slots[source]], size, plan.target.vector_bytes)
    b.ret(I32(0))


def _remembered(code: Code, choice: ir.Function) -> Int:
    """`cpuid` traps in a virtual machine, so only the first call asks. Threads that race store the same answer."""
    b, kept = code.b, ir.GlobalVariable(code.function.module, I64, f"{choice.name}.answer")
    kept.linkage, kept.initializer, kept.align = "internal", I64(0), 8
    with b.if_then(code.integer(b.load_atomic(kept, "monotonic", 8)).equals(0), likely=False):
        b.store_atomic(b.add(b.call(choice, []), I64(1)), kept, "monotonic", 8)
    return code.integer(b.load_atomic(kept, "monotonic", 8)) - 1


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


def _bind_sizes(code: Code, interface: Interface, dimensions: Sequence[ir.Value]) -> ir.Value:
    """Name the dimensions in `code`, and give them as an array."""
    code.symbols = dict(zip(interface.plan.module.symbols, map(code.integer, dimensions), strict=True))
    sizes = code.local(I64, len(dimensions))
    for index, value in enumerate(dimensions):
        code.store(sizes, index, value)
    return sizes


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
