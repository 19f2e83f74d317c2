"""llvmlite's builder, made quicker for the instructions that kernels have by the thousand.

llvmlite keeps each instruction as an object that checks its operands, points back at its block and is printed later.
That and collecting those cycles took longer than LLVM itself. These become their line of text at once, and LLVM's
parser checks them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence

from llvmlite import ir

_RELATIONS = {"==": "eq", "!=": "ne", "<": "slt", "<=": "sle", ">": "sgt", ">=": "sge"}
_BINARY = ("add", "sub", "mul", "udiv", "and_", "or_", "xor", "shl", "lshr", "ashr", "fadd", "fsub", "fmul", "fdiv")


class _Register(ir.Value):  # type: ignore[misc]
    def __init__(self, type: ir.Type, name: str) -> None:
        self.type, self._name = type, name

    def get_reference(self) -> str:
        return self._name


def _typed(*operands: ir.Value) -> str:
    return ", ".join([f"{x.type} {x.get_reference()}" for x in operands])


def _aligned(align: int | None) -> str:
    return f", align {align}" if align else ""


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """There is one for each function. Its pointers are opaque."""

    def __init__(self, block: ir.Block) -> None:
        super().__init__(block)
        self._emitted: dict[Hashable, ir.Value] = {}
        self._numbers = itertools.count()

    def once(self, key: Hashable, emit: Callable[[], ir.Value], *, or_at_entry: bool = False) -> ir.Value:
        """Emits an expression once in a block. LLVM would merge the copies too, but only after a slow round trip."""
        if or_at_entry and (value := self._emitted.get((self.function.entry_basic_block, key))) is not None:
            return value
        if (value := self._emitted.get(key := (self.block, key))) is None:
            value = self._emitted[key] = emit()
        return value

    def finish(self) -> None:
        """Joins the lines of each block of a finished function. As objects, they take several times the memory."""
        for block in self.function.blocks:
            block.instructions, block.terminator = ["\n  ".join(map(str, block.instructions))], None

    def _line(self, type: ir.Type, text: str) -> ir.Value:
        result = _Register(type, f"%v{next(self._numbers)}")
        self._insert(text if isinstance(type, ir.VoidType) else f"{result.get_reference()} = {text}")
        return result

    def icmp_signed(self, relation: str, x: ir.Value, y: ir.Value) -> ir.Value:
        result = ir.VectorType(ir.IntType(1), x.type.count) if isinstance(x.type, ir.VectorType) else ir.IntType(1)
        return self._line(result, f"icmp {_RELATIONS[relation]} {_typed(x)}, {y.get_reference()}")

    def select(self, condition: ir.Value, chosen: ir.Value, other: ir.Value) -> ir.Value:
        return self._line(chosen.type, f"select {_typed(condition, chosen, other)}")

    def gep(self, pointer: ir.Value, indices: Sequence[ir.Value], source_etype: ir.Type) -> ir.Value:
        return self._line(pointer.type, f"getelementptr {source_etype}, {_typed(pointer, *indices)}")

    def load(self, pointer: ir.Value, *, typ: ir.Type, align: int | None = None) -> ir.Value:
        return self._line(typ, f"load {typ}, {_typed(pointer)}{_aligned(align)}")

    def store(self, value: ir.Value, pointer: ir.Value, align: int | None = None) -> None:
        self._insert(f"store {_typed(value, pointer)}{_aligned(align)}")

    def call(self, function: ir.Value, args: Sequence[ir.Value], name: str = "") -> ir.Value:
        result, convention = function.function_type.return_type, getattr(function, "calling_convention", "")
        return self._line(result, f"call {convention} {result} {function.get_reference()}({_typed(*args)})")

    def call_pointer(self, pointer: ir.Value, result: ir.Type, args: Sequence[ir.Value]) -> ir.Value:
        return self._line(result, f"call {result} {pointer.get_reference()}({_typed(*args)})")

    def shuffle_vector(self, first: ir.Value, second: ir.Value, mask: ir.Value) -> ir.Value:
        result = ir.VectorType(first.type.element, mask.type.count)
        return self._line(result, f"shufflevector {_typed(first, second, mask)}")

    def insert_element(self, vector: ir.Value, element: ir.Value, lane: ir.Value) -> ir.Value:
        return self._line(vector.type, f"insertelement {_typed(vector, element, lane)}")


def _binary(opcode: str) -> Callable[..., ir.Value]:
    def emit(b: Builder, x: ir.Value, y: ir.Value, name: str = "", flags: Sequence[str] = ()) -> ir.Value:
        return b._line(x.type, f"{' '.join([opcode, *flags])} {_typed(x)}, {y.get_reference()}")

    return emit


for _name in _BINARY:
    setattr(Builder, _name, _binary(_name.rstrip("_")))
