"""The two C functions, which wrap the program's entry, and the weights that go with them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.code import I8, NULL, POINTER, Code, Int
from lstmc.backend.llvm.export.interface import STATUSES, Interface
from lstmc.backend.llvm.measure import slot_offsets
from lstmc.backend.llvm.program import Program, emit_program
from lstmc.backend.llvm.vector import I32, I64
from lstmc.backend.plan.memory import ALIGNMENT, Slot
from lstmc.errors import Error
from lstmc.ir.shapes import bounds
from lstmc.support.limits import MAX_EXPORTED_WEIGHT_BYTES

# LLVM is given only room for the weights, starting with this, and they are written over it in the finished object.
_MARKER = b"lstmc writes the weights here".ljust(ALIGNMENT, b"\xa5")


def exported_object(interface: Interface, *, shared: bool) -> bytes:
    plan = interface.plan
    if plan.weights.size > MAX_EXPORTED_WEIGHT_BYTES:
        raise Error(
            f"the weights take {plan.weights.size >> 20} MiB, but an object file can hold at most "
            f"{MAX_EXPORTED_WEIGHT_BYTES >> 20} MiB; use a narrower precision, or make some of them inputs"
        )
    module = machine.new_module(plan.target, interface.prefix)
    # The bare prefix will not do for internal names, as LLVM reserves those that start with "llvm.".
    program = emit_program(module, plan, f"{interface.prefix}_run")
    workspace_size = _emit_workspace_size(module, interface, program)
    run = _emit_run(module, interface, program, workspace_size)
    if shared and "windows" in plan.target.triple:
        workspace_size.linkage = run.linkage = "dllexport"
    content = bytearray(machine.object_code(module, plan.target))
    if plan.weights.size:
        assert content.count(_MARKER) == 1
        plan.weights.fill(np.frombuffer(content, np.uint8, plan.weights.size, content.index(_MARKER)))
    return bytes(content)


def fixed_workspace_size(interface: Interface) -> int | None:
    """What `workspace_size` returns, for a model without symbolic sizes."""
    plan = interface.plan
    if plan.module.symbols:
        return None
    code = Code(machine.new_module(plan.target, "unused"), "unused", I64, [])
    return (slot_offsets(code, [*_own_slots(interface), *plan.slots])[-1] + (ALIGNMENT - 1)).known


def _own_slots(interface: Interface) -> list[Slot]:
    """The start of the workspace: the table of pointers, too long at times for a stack, then each new state."""
    module = interface.plan.module
    inputs = module.inputs
    states = (bounds.increasing_bound(inputs[name].size) * inputs[name].dtype.itemsize for name in interface.carry)
    return [Slot([size]) for size in (8 * (len(inputs) + len(module.outputs)), *states)]


def _emit_workspace_size(module: ir.Module, interface: Interface, program: Program) -> ir.Function:
    plan = interface.plan
    code = Code(module, f"{interface.prefix}_workspace_size", I64, [I64] * len(plan.module.symbols), exported=True)
    sizes = _bind_sizes(code, interface, code.args)
    measured = code.integer(code.b.call(program.measure, [sizes, code.local(I64, len(plan.derived_sizes))]))
    code.return_if(measured < 0, I64(-1))
    for old, new in interface.carried_sizes:
        code.return_if(code.dim(old).differs(code.dim(new)), I64(-1))
    code.b.ret((slot_offsets(code, _own_slots(interface))[-1] + measured + (ALIGNMENT - 1)).value)
    # `run` must reach this very function, and not another library's of the same name through the dynamic linker.
    code.function.attributes.add("alwaysinline")
    return code.function


def _emit_run(module: ir.Module, interface: Interface, program: Program, workspace_size: ir.Function) -> ir.Function:
    plan = interface.plan
    inputs, outputs, count = plan.module.inputs, plan.module.outputs, len(plan.module.symbols)
    params = [I64] * count + [POINTER] * (len(interface.inputs) + len(outputs) + 1)
    code = Code(module, f"{interface.prefix}_run", I32, params, exported=True)
    b, dimensions, (*pointers, unaligned) = code.b, code.args[:count], code.args[count:]
    pointers[len(interface.inputs) : len(interface.inputs)] = [NULL] * (len(inputs) - len(interface.inputs))
    code.return_if(code.integer(b.call(workspace_size, dimensions)) < 0, I32(STATUSES["size"]))
    code.return_if(b.icmp_unsigned("==", unaligned, NULL), I32(STATUSES["workspace"]))

    sizes = _bind_sizes(code, interface, dimensions)
    start = code.element(unaligned, (0 - code.integer(b.ptrtoint(unaligned, I64))) & (ALIGNMENT - 1), I8)
    table, *stages, workspace = (code.element(start, at, I8) for at in slot_offsets(code, _own_slots(interface)))
    # A new state goes to the caller's buffer, which may hold the old one, only once the call has succeeded.
    slots = {name: slot for slot, name in enumerate(outputs, len(inputs))}
    staged = {slots[source]: stage for source, stage in zip(interface.carry.values(), stages, strict=True)}
    for slot, pointer in enumerate(pointers):
        code.store(table, slot, staged.get(slot, pointer))

    weights = _room_for_weights(module, interface) if plan.weights.size else NULL
    failure = code.integer(b.call(program.entry, [table, sizes, weights, workspace, NULL]))
    if plan.failures:
        with b.if_then(failure > 0, likely=False):
            statuses = code.constant_words([STATUSES[known.code] for known in plan.failures], "statuses")
            b.ret(b.trunc(code.load_int(statuses, failure - 1).value, I32))
    for source in interface.carry.values():
        size = code.dim(outputs[source].size) * outputs[source].dtype.itemsize
        _copy(code, staged[slots[source]], pointers[slots[source]], size, plan.target.vector_bytes)
    b.ret(I32(0))
    return code.function


def _bind_sizes(code: Code, interface: Interface, dimensions: Sequence[ir.Value]) -> ir.Value:
    """Name the dimensions in `code`, and give the array of the plan's parameters."""
    plan, carried = interface.plan, set(interface.carry.values())
    code.symbols = dict(zip(plan.module.symbols, map(code.integer, dimensions), strict=True))
    flags = [int(not carried.isdisjoint(outputs)) for outputs in plan.flags]
    sizes = code.local(I64, len(plan.parameters))
    for index, value in enumerate([*dimensions, *flags]):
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
