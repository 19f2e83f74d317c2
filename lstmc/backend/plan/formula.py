"""The arithmetic that a kernel does on each element, free of shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lstmc.errors import Error
from lstmc.ir import Node, Op, Value, ops
from lstmc.ir.types import Array, DType


def no_native_form(op: Op) -> Error:
    return Error(f"the op {op} has no native form; rewrite it in other ops, or use backend='interpreter'")


@dataclass(frozen=True)
class Instruction:
    """One elementwise op of a formula. `operands` number the formula's arguments first, then its instructions."""

    op: Op
    operands: tuple[int, ...]
    dtype: DType
    bits: bytes = b""  # of a constant

    @property
    def literal(self) -> Array:
        return np.frombuffer(self.bits, self.dtype).reshape(())


@dataclass(frozen=True)
class Formula:
    arguments: tuple[DType, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]

    @classmethod
    def conversion(cls, source: DType, destination: DType) -> Formula:
        if source == destination:
            return cls((source,), (), (0,))
        return cls((source,), (Instruction(ops.CAST, (0,), destination),), (1,))

    def with_converted(self, result: int, dtype: DType, *, raised: bool = False) -> Formula:
        """Add a result that is a conversion of another. If `raised`, an int8 becomes a uint8 that is 128 more."""
        count = len(self.dtypes)
        steps = [Instruction(ops.CAST, (self.results[result],), dtype)]
        if raised:
            steps += [Instruction(ops.CONSTANT, (), dtype, b"\x80"), Instruction(ops.XOR, (count, count + 1), dtype)]
        return Formula(self.arguments, (*self.instructions, *steps), (*self.results, count + len(steps) - 1))

    @classmethod
    def addition(cls, dtype: DType) -> Formula:
        return cls((dtype, dtype), (Instruction(ops.ADD, (0, 1), dtype),), (2,))

    @classmethod
    def of(
        cls, arguments: Sequence[Value], literals: dict[Value, Array], nodes: Sequence[Node], results: Sequence[Value]
    ) -> Formula:
        """From elementwise nodes and scalar constants over `arguments` and values known to be `literals`."""
        number = {value: index for index, value in enumerate([*arguments, *literals])}
        instructions = [Instruction(ops.CONSTANT, (), x.dtype, x.tobytes()) for x in literals.values()]
        for node in nodes:
            if len(node.results) != 1 or (node.attrs and node.op not in (ops.CAST, ops.CONSTANT)):
                raise no_native_form(node.op)  # an instruction has no room for more
            bits = b"" if node.result.constant is None else node.result.constant.tobytes()
            instructions.append(Instruction(node.op, tuple(number[x] for x in node.operands), node.result.dtype, bits))
            number[node.result] = len(number)
        return cls(tuple(x.dtype for x in arguments), tuple(instructions), tuple(number[x] for x in results))

    def where_false(self, condition: int) -> Formula:
        """What is left to compute where the argument numbered `condition` is false. The arguments stay as they are."""
        count, source = len(self.arguments), list(range(len(self.dtypes)))
        for value, step in enumerate(self.instructions, count):
            if step.op is ops.SELECT and step.operands[0] == condition:
                source[value] = source[step.operands[2]]
        needed = {source[result] for result in self.results}
        for value, step in reversed(list(enumerate(self.instructions, count))):
            needed.update(source[operand] for operand in step.operands if value in needed)
        number = {value: new for new, value in enumerate(sorted(needed | set(range(count))))}
        kept = (step for value, step in enumerate(self.instructions, count) if value in needed)
        steps = tuple(replace(step, operands=tuple(number[source[x]] for x in step.operands)) for step in kept)
        return Formula(self.arguments, steps, tuple(number[source[result]] for result in self.results))

    def reads(self, argument: int) -> bool:
        return argument in self.results or any(argument in step.operands for step in self.instructions)

    @property
    def dtypes(self) -> list[DType]:
        """The type of each numbered value."""
        return [*self.arguments, *(instruction.dtype for instruction in self.instructions)]

    @property
    def operations(self) -> list[Op]:
        return [instruction.op for instruction in self.instructions if not instruction.bits]

    @property
    def cost(self) -> int:
        return sum(op.cost for op in self.operations)
