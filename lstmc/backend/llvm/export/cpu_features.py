"""Code that asks the CPU what it can run. It uses only the baseline's instructions, and is too slow for every call."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.code import POINTER, VOID, Code, Int
from lstmc.backend.llvm.targets import resolve_target
from lstmc.backend.llvm.vector import I32, I64
from lstmc.backend.target import Target

# LLVM has no intrinsic for these, and llvmlite can assemble only for the machine that it runs on.
_CPUID = bytes.fromhex(
    "4989d8 4989d1 89f8 89f1 0fa2"  # mov r8, rbx; mov r9, rdx; mov eax, edi; mov ecx, esi; cpuid
    "418901 41895904 41894908 4c89c3 c3"  # mov [r9], eax; mov [r9+4], ebx; mov [r9+8], ecx; mov rbx, r8; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 8907 c3")  # xor ecx, ecx; xgetbv; mov [rdi], eax; ret
_ISAR0 = bytes.fromhex("010638d5 010000f9 c0035fd6")  # mrs x1, id_aa64isar0_el1; str x1, [x0]; ret

_EAX, _EBX, _ECX = range(3)
_EXTENDED = 0x80000001  # every x86-64 CPU has this leaf
_BITS = {
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}
    | {"avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8}
    | {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vnni": 11},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
    (_EXTENDED, 0, _ECX): {"lzcnt": 5},
}
_OSXSAVE = 1 << 27
_SAVED_REGISTERS = {"avx": 0x06, "avx512f": 0xE6}  # the bits of XCR0, by which the system promises to preserve them
_DOT_PRODUCT = 0xF << 44


def can_ask(target: Target) -> bool:
    """On aarch64 the register is privileged, and only Linux answers in the CPU's place."""
    return target.is_x86 or ("dotprod" in target.features and "linux" in target.triple)


def baseline_code(module: ir.Module, target: Target, name: str, result: ir.Type, params: Sequence[ir.Type]) -> Code:
    code = Code(module, name, result, params)
    machine.set_target(code.function, resolve_target(target.triple, None))
    return code


def emit_choice(module: ir.Module, name: str, targets: Sequence[Target]) -> ir.Function:
    """`i64 ()`: the number of the last of `targets` that this CPU can run, or -1."""
    code = baseline_code(module, targets[0], name, I64, [])
    chosen = code.integer(-1)
    if targets[0].is_x86:
        words = _x86_words(code)
        for number, target in enumerate(targets):
            masks = [sum(1 << bit for name, bit in x.items() if name in target.features) for x in _BITS.values()]
            masks.append(max(mask * (name in target.features) for name, mask in _SAVED_REGISTERS.items()))
            lacking = sum((mask - (word & mask) for word, mask in zip(words, masks, strict=True)), code.integer(0))
            chosen = code.select(lacking.equals(0), number, chosen)
    elif can_ask(targets[0]):
        code.b.call(_raw(module, f"{name}.isar0", _ISAR0, [POINTER]), [word := code.local()])
        chosen = code.select((code.load_int(word) & _DOT_PRODUCT).equals(0), -1, 0)
    else:
        chosen = code.integer(0)
    code.b.ret(chosen.value)
    return code.function


def _x86_words(code: Code) -> list[Int]:
    """One for each entry of `_BITS`, and then XCR0."""
    module, name, registers = code.function.module, code.function.name, code.local(I32, 3)
    cpuid = _raw(module, f"{name}.cpuid", _CPUID, [I32, I32, POINTER], "x86_64_sysvcc")

    def ask(leaf: int, subleaf: int, register: int) -> Int:
        code.b.call(cpuid, [I32(leaf), I32(subleaf), registers])
        return code.integer(code.b.load(code.element(registers, register, I32), typ=I32))

    last_leaf = ask(0, 0, _EAX)
    words = [code.select(last_leaf >= leaf * (leaf != _EXTENDED), ask(leaf, *rest), 0) for leaf, *rest in _BITS]
    code.b.store(I32(0), registers)
    with code.b.if_then((words[0] & _OSXSAVE).differs(0)):
        code.b.call(_raw(module, f"{name}.xgetbv", _XGETBV, [POINTER], "x86_64_sysvcc"), [registers])
    return [*words, code.integer(code.b.load(registers, typ=I32))]


def _raw(module: ir.Module, name: str, content: bytes, params: Sequence[ir.Type], convention: str = "") -> ir.Function:
    code = Code(module, name, VOID, params)
    code.b.ret_void()
    code.function.calling_convention = convention
    machine.set_machine_code(code.function, content)
    return code.function
