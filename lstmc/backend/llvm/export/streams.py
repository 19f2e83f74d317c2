"""The C functions of a stream, which keep all that they need in one block of the caller's memory.

    header | states | states | table of pointers | zeros for a flush | workspace

The header's words are the offset of the current states, the dimensions of the latest call, and the largest ones.
A step reads one set of states and writes the other, so that it copies nothing, and a failure changes nothing.
Only what follows the states is aligned by its address, so a copy of the block anywhere is a stream of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from lstmc.backend.llvm.code import I8, NULL, POINTER, Code, Int
from lstmc.backend.llvm.export.calls import Entries, aligned
from lstmc.backend.llvm.export.interface import STATUSES, Interface
from lstmc.backend.llvm.measure import slot_offsets
from lstmc.backend.llvm.vector import I32, I64
from lstmc.backend.plan.memory import Slot
from lstmc.backend.target import ALIGNMENT
from lstmc.ir.shapes import bounds
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import TensorType

_WRONG_SIZE = I32(STATUSES["size"])


class Layout(NamedTuple):
    """Offsets in bytes. Those of `states` are within a set, and `zeros` and `workspace` count from the table."""

    header: Int
    states: list[Int]
    set_size: Int
    zeros: Int
    workspace: Int

    @classmethod
    def of(cls, code: Code, interface: Interface) -> Layout:
        """It is for the dimensions that `code` names, which are the largest."""
        module, pacing = interface.plan.module, interface.pacing

        def room(tensor: TensorType) -> Dim:
            return bounds.increasing_bound(tensor.size) * tensor.dtype.itemsize

        header = slot_offsets(code, [Slot([8 * (1 + 2 * len(module.symbols))])])[-1]
        *states, set_size = slot_offsets(code, [Slot([room(module.inputs[name])]) for name in interface.carry])
        flushed: list[Dim] = [room(module.inputs[name]) for name in pacing.inputs] if pacing and pacing.end else [0]
        table = Slot([8 * (len(module.inputs) + len(module.outputs))])
        _, zeros, workspace = slot_offsets(code, [table, Slot(flushed)])
        return cls(header, states, set_size, zeros, workspace)

    def total(self, workspace: Int) -> Int:
        return self.header + self.set_size * 2 + (ALIGNMENT - 1) + self.workspace + workspace


def emit_stream(module: ir.Module, entries: Entries) -> None:
    def state_size(code: Code, refusal: ir.Value) -> Int:
        workspace = entries.measure(code, _largest(code, entries.interface, code.args), refusal)
        return Layout.of(code, entries.interface).total(workspace)

    _emit_reset(module, entries, entries.emit_size(module, "state_size", state_size))
    _emit_step(module, entries, flushes=False)
    _emit_step(module, entries, flushes=True)


def _largest(code: Code, interface: Interface, dimensions: Sequence[ir.Value]) -> list[ir.Value]:
    """A stream also has room for the block that flushes it. A negative length stays, to be refused."""
    named, pacing = dict(zip(interface.plan.module.symbols, dimensions, strict=True)), interface.pacing
    if pacing and pacing.along in named:
        steps = code.integer(named[pacing.along])
        named[pacing.along] = code.select(steps < 0, steps, steps.at_least(pacing.flush_steps)).value
    return list(named.values())


def _emit_reset(module: ir.Module, entries: Entries, state_size: ir.Function) -> None:
    interface = entries.interface
    code = Code(module, f"{interface.prefix}_reset", I32, [POINTER, *state_size.function_type.args], exported=True)
    b, (state, *dimensions) = code.b, code.args
    code.return_if(b.icmp_signed("<", b.call(state_size, dimensions), entries.size_t(0)), _WRONG_SIZE)
    _check_pointer(code, state)
    entries.bind_sizes(code, largest := _largest(code, interface, dimensions))
    for index, word in enumerate((0, *largest, *largest)):
        code.store(state, index, word)
    layout = Layout.of(code, interface)
    _clear(code, code.element(state, layout.header, I8), layout.set_size)
    b.ret(I32(0))


def _emit_step(module: ir.Module, entries: Entries, *, flushes: bool) -> None:
    """A flush is a step on zeros that is marked as the end, and then a reset. With no delay, it is only the reset."""
    interface, pacing, symbols = entries.interface, entries.interface.pacing, entries.interface.plan.module.symbols
    varying, fed, given = interface.flush_parameters if flushes else interface.step_parameters
    params = [POINTER, *[I64] * len(varying), *[POINTER] * (len(fed) + len(given))]
    code = Code(module, f"{interface.prefix}_{'flush' if flushes else 'step'}", I32, params, exported=True)
    b, state, args = code.b, code.args[0], iter(code.args[1:])
    dimensions, inputs, outputs = ({name: next(args) for name in names} for names in (varying, fed, given))
    _check_pointer(code, state)
    largest = {name: code.load_int(state, index) for index, name in enumerate(symbols, 1 + len(symbols))}
    code.symbols = dict(largest)
    layout, current = Layout.of(code, interface), code.load_int(state)
    sets, following = code.element(state, layout.header, I8), layout.set_size - current
    if interface.waits or not flushes:
        table = aligned(code, code.element(sets, layout.set_size * 2, I8))
        if pacing and pacing.end:
            inputs[pacing.end] = code.constant_words([int(flushes)], "end")
        if pacing and flushes:
            if pacing.along in dimensions:
                code.return_if(code.integer(dimensions[pacing.along]) < pacing.flush_steps, _WRONG_SIZE)
            _clear(code, zeros := code.element(table, layout.zeros, I8), layout.workspace - layout.zeros)
            inputs |= dict.fromkeys(pacing.inputs, zeros)
        for (name, source), offset in zip(interface.carry.items(), layout.states, strict=True):
            inputs[name], outputs[source] = (code.element(sets, at + offset, I8) for at in (current, following))
        sizes = code.element(state, 1, I64)
        _accept_sizes(code, entries, sizes, dimensions, largest)
        entries.call(code, (inputs, outputs), sizes, table, code.element(table, layout.workspace, I8))
    if flushes:
        _clear(code, code.element(sets, following, I8), layout.set_size)
    code.store(state, 0, following)
    b.ret(I32(0))


def _accept_sizes(
    code: Code, entries: Entries, sizes: ir.Value, dimensions: dict[str, ir.Value], largest: dict[str, Int]
) -> None:
    """Stores a call's dimensions in `sizes`. They are judged only if they differ from those that are there."""
    b, places = code.b, {name: index for index, name in enumerate(largest) if name in dimensions}
    changes = [code.load_int(sizes, index).differs(code.integer(dimensions[name])) for name, index in places.items()]
    if not changes:
        return
    with b.if_then(functools.reduce(b.or_, changes), likely=False), code.scope():
        for name, size in dimensions.items():
            code.return_if(code.integer(size) > largest[name], _WRONG_SIZE)
        entries.measure(code, [dimensions.get(name, size.value) for name, size in largest.items()], _WRONG_SIZE)
        for name, index in places.items():
            code.store(sizes, index, dimensions[name])


def _check_pointer(code: Code, state: ir.Value) -> None:
    is_misaligned = (code.integer(code.b.ptrtoint(state, I64)) & 7).differs(0)
    code.return_if(code.b.or_(code.b.icmp_unsigned("==", state, NULL), is_misaligned), I32(STATUSES["workspace"]))


def _clear(code: Code, start: ir.Value, size: Int) -> None:
    with code.loop(size // 8) as index:
        code.store(start, index, 0)
