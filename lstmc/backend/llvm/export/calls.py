"""What each exported function that runs the model does: it judges the sizes, and calls the entry that suits the CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from llvmlite import ir

from lstmc.backend.llvm.code import I8, NULL, Code, Int
from lstmc.backend.llvm.export.interface import STATUSES, Interface
from lstmc.backend.llvm.program import LLVMProgram
from lstmc.backend.llvm.vector import I32, I64
from lstmc.backend.target import ALIGNMENT

MOST_NARROW_BYTES = 2**31 - 1  # where pointers have 32 bits


@dataclass(frozen=True)
class Entries:
    """The code of each of an interface's variants. `choice` gives the number of the one for this CPU."""

    interface: Interface
    programs: Sequence[LLVMProgram]
    weights: ir.Value
    choice: ir.Function

    @property
    def size_t(self) -> ir.IntType:
        return ir.IntType(8 * self.interface.plan.target.pointer_bytes)

    def bind_sizes(self, code: Code, dimensions: Sequence[ir.Value]) -> ir.Value:
        """Names the dimensions in `code`, and gives them as an array."""
        code.symbols = dict(zip(self.interface.plan.module.symbols, map(code.integer, dimensions), strict=True))
        sizes = code.local(I64, len(dimensions))
        for index, value in enumerate(dimensions):
            code.store(sizes, index, value)
        return sizes

    def measure(self, code: Code, dimensions: Sequence[ir.Value], refusal: ir.Value) -> Int:
        """Gives the most workspace that any variant needs, whatever the CPU. For wrong sizes, `code` returns."""
        sizes, derived = self.bind_sizes(code, dimensions), code.local(I64, len(self.interface.plan.derived_sizes))
        most = code.integer(0)
        for program in self.programs:
            measured = code.integer(code.b.call(program.measure, [sizes, derived]))
            code.return_if(measured < 0, refusal)
            most = most.at_least(measured)
        for old, new in self.interface.carried_sizes:
            code.return_if(code.dim(old).differs(code.dim(new)), refusal)
        return most

    def emit_size(self, module: ir.Module, name: str, size: Callable[[Code, ir.Value], Int]) -> ir.Function:
        """A function from the dimensions to bytes. `size` emits that number, given what to return for wrong sizes."""
        params, refusal = [I64] * len(self.interface.plan.module.symbols), self.size_t(-1)
        code = Code(module, f"{self.interface.prefix}_{name}", self.size_t, params, exported=True)
        total = size(code, refusal)
        if self.size_t != I64:
            code.return_if(total > MOST_NARROW_BYTES, refusal)
        code.b.ret(code.b.trunc(total.value, self.size_t))
        # A caller must reach this very function, and not another library's of the same name through the dynamic linker.
        code.function.attributes.add("alwaysinline")
        return code.function

    def call(
        self,
        code: Code,
        arrays: tuple[Mapping[str, ir.Value], Mapping[str, ir.Value]],
        sizes: ir.Value,
        table: ir.Value,
        workspace: ir.Value,
    ) -> None:
        """Calls the entry on the inputs and outputs in `arrays`. If that fails, `code` returns its status."""
        b, interface, module = code.b, self.interface, self.interface.plan.module
        supplied = {name: code.constant_words([int(value)], name) for name, value in interface.constants.items()}
        inputs, outputs = {**supplied, **arrays[0]}, arrays[1]
        pointers = [*(inputs.get(name, NULL) for name in module.inputs), *(outputs[name] for name in module.outputs)]
        for slot, pointer in enumerate(pointers):
            code.store(table, slot, pointer)
        chosen = _remembered(code, self.choice) if len(self.programs) > 1 else code.integer(0)
        for number in code.cases([chosen.equals(number) for number in range(len(self.programs) - 1)]):
            failure = code.integer(b.call(self.programs[number].entry, [table, sizes, self.weights, workspace, NULL]))
            if failures := interface.variants[number].failures:
                with b.if_then(failure > 0, likely=False):
                    statuses = code.constant_words([STATUSES[known.code] for known in failures], "statuses")
                    b.ret(b.trunc(code.load_int(statuses, failure - 1).value, I32))


def aligned(code: Code, pointer: ir.Value) -> ir.Value:
    return code.element(pointer, (0 - code.integer(code.b.ptrtoint(pointer, I64))) & (ALIGNMENT - 1), I8)


def _remembered(code: Code, choice: ir.Function) -> Int:
    """`cpuid` traps in a virtual machine, so only the first call asks. Threads that race store the same answer."""
    b, module, name = code.b, code.function.module, f"{choice.name}.answer"
    if (kept := module.globals.get(name)) is None:
        kept = ir.GlobalVariable(module, I64, name)
        kept.linkage, kept.initializer, kept.align = "internal", I64(0), 8
    with b.if_then(code.integer(b.load_atomic(kept, "monotonic", 8)).equals(0), likely=False):
        b.store_atomic(b.add(b.call(choice, []), I64(1)), kept, "monotonic", 8)
    return code.integer(b.load_atomic(kept, "monotonic", 8)) - 1
