"""The function that judges a call's sizes before any buffer is touched, and the layout of the workspace."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence

from llvmlite import ir

from lstmc.backend.llvm.code import I1, POINTER, Code, Int
from lstmc.backend.llvm.vector import I64, call
from lstmc.backend.plan.kernels import LoopStep, walk
from lstmc.backend.plan.memory import PARTS, Slot
from lstmc.backend.plan.planner import Plan
from lstmc.backend.plan.views import Buffer
from lstmc.backend.target import ALIGNMENT
from lstmc.ir.shapes import bounds, dims
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.support.limits import MAX_SIZE, MAX_TENSOR_BYTES

_WITH_OVERFLOW = ir.LiteralStructType([I64, I1])

# A bank is named by the sizes that its slots must hold, and the units of one slot.
_Bank = tuple[Shape, int]
_FIXED: _Bank = (ALIGNMENT,), 1


def slot_offsets(code: Code, slots: Sequence[Slot]) -> list[Int]:
    """Where each slot starts if they stand in a row, and last the size of them all."""
    return list(itertools.accumulate((_room_for(code, x.sizes) for x in slots), code.add, initial=code.integer(0)))


def _room_for(code: Code, sizes: Sequence[Dim], parts: int = 1) -> Int:
    """The bytes of each of `parts` aligned parts that together hold the largest size."""
    largest = functools.reduce(Int.at_least, map(code.dim, sizes))
    return (code.add(largest, code.integer(parts * ALIGNMENT - 1)) & -parts * ALIGNMENT) // parts


class WorkspaceLayout:
    """Slots stand in banks of equal units, so that a function can find any of them from a few sums."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._units: Counter[_Bank] = Counter()
        self._places: dict[Buffer, tuple[_Bank, int]] = {}
        for slot in slots:
            if isinstance(size := slot.sizes[0], int):
                bank, first, units = _FIXED, slot.offset // ALIGNMENT, size // ALIGNMENT
            else:
                bank = tuple(slot.sizes), (units := PARTS if slot.parts else 1)
                first = self._units[bank]
            self._places.update({buffer: (bank, first + slot.parts.get(buffer, 0)) for buffer in slot.buffers})
            self._units[bank] = max(self._units[bank], first + units)
        self._numbers = {bank: number for number, bank in enumerate(self._units)}

    def emit(self, code: Code) -> tuple[list[Int], Int]:
        """A table of each bank's start and then its unit, in bytes, and the bytes of the whole."""
        table, start = list[Int](), code.integer(0)
        for bank, units in self._units.items():
            table += start, (unit := _room_for(code, *bank))
            start = code.add(start, code.multiply(unit, code.integer(units)))
        return table, start

    def offset(self, buffer: Buffer, entry: Callable[[int], Int]) -> Int | int:
        """In bytes. `entry` gives an entry of the table, which the first bank, that of fixed sizes, does without."""
        bank, index = self._places[buffer]
        if bank == _FIXED:
            return ALIGNMENT * index
        start = entry(2 * self._numbers[bank])
        return start + entry(2 * self._numbers[bank] + 1) * index if index else start


def emit_measure(module: ir.Module, plan: Plan, name: str) -> ir.Function:
    """`i64 (i64* sizes, i64* derived)`: the bytes of workspace, or -1 if the model does not take these sizes.

    It fills `derived` with `plan.derived_sizes`. Once it has accepted the sizes, no arithmetic on them in the
    entry can overflow, as each stride and offset is bounded by the size of some buffer.
    """
    code = _CheckedCode(module, name, I64, [POINTER, POINTER])
    sizes, derived = code.args
    code.symbols = {symbol: code.load_int(sizes, index) for index, symbol in enumerate(plan.module.symbols)}
    for size in code.symbols.values():
        code.refuse(code.b.icmp_unsigned(">", size.value, I64(MAX_SIZE)))
    for margin in (margin for constraint in plan.module.entry_constraints for margin in constraint.margins):
        code.refuse(code.dim(margin) < 0)

    tensors = {*plan.module.inputs.values(), *plan.module.outputs.values()}
    for tensor in sorted((tensor for tensor in tensors if not tensor.is_static), key=str):
        # An empty tensor counts as if it had one element along each empty axis, as it does in NumPy.
        size = code.integer(tensor.dtype.itemsize)
        for dim in tensor.shape:
            size = code.multiply(size, code.dim(dim).at_least(1))
        code.refuse(size > MAX_TENSOR_BYTES)
    buffers = (buffer for slot in plan.slots for buffer in slot.buffers)
    # A broadcast can make these larger than any buffer.
    trip_counts = (x.count if isinstance(x, LoopStep) else dims.product(x.shape) for x in walk(plan.steps))
    for limited in dict.fromkeys([*(b.size * b.dtype.itemsize for b in buffers), *trip_counts]):
        limited = bounds.upper_bound(limited, plan.module.found)
        if not isinstance(limited, int) and code.symbols.keys() >= set(dims.symbols(limited)):
            code.refuse(code.dim(limited) > MAX_TENSOR_BYTES)

    for index, dim in enumerate(plan.derived_sizes):
        code.store(derived, index, code.dim(dim))
    _, workspace = WorkspaceLayout(plan.slots).emit(code)
    code.b.ret(code.select(code.refused, -1, workspace).value)
    return code.function


class _CheckedCode(Code):
    """Code in which an overflow while evaluating a dimension sets `refused`."""

    refused: ir.Value = I1(False)

    def refuse(self, condition: ir.Value) -> None:
        self.refused = self.b.or_(self.refused, condition)

    def add(self, a: Int, b: Int) -> Int:
        return a + b if 0 in (a.known, b.known) or None not in (a.known, b.known) else self._checked("sadd", a, b)

    def multiply(self, a: Int, b: Int) -> Int:
        return a * b if 1 in (a.known, b.known) else self._checked("smul", a, b)

    def _checked(self, operation: str, a: Int, b: Int) -> Int:
        def emit() -> ir.Value:
            pair = call(self.b, f"llvm.{operation}.with.overflow.i64", _WITH_OVERFLOW, [a.value, b.value])
            self.refuse(self.b.extract_value(pair, 1))
            return self.b.extract_value(pair, 0)

        return self.integer(self.b.once((operation, a.source, b.source), emit))
