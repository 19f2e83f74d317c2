"""Links a module into an image: code that runs wherever it is mapped, so that loading it needs no LLVM.

On every system LLVM is asked for an ELF object, with that system's calling convention. Its code refers to everything
by distance, so linking only lays the sections end to end and fills in those distances. The relocations are those of
the System V ABI for x86-64, and of Arm's "ELF for the Arm 64-bit Architecture".
"""

from __future__ import annotations

import dataclasses
import struct

from llvmlite import ir

from lstmc.backend.llvm import elf, machine
from lstmc.backend.llvm.host.images import Image
from lstmc.backend.target import ALIGNMENT, Target

# A call to a function outside the image goes to a stub, which jumps to the address in the word after it.
_STUBS = {
    "x86_64": bytes.fromhex("ff2502000000 cccc"),  # jmp [rip + 2]
    "aarch64": bytes.fromhex("50000058 00021fd6"),  # ldr x16, . + 8; br x16
}

_DISTANCES = (2, 4, 261)  # R_X86_64_PC32, R_X86_64_PLT32, R_AARCH64_PREL32
_BRANCHES = (282, 283)  # R_AARCH64_JUMP26, R_AARCH64_CALL26
_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
# R_AARCH64_ADD_ABS_LO12_NC and R_AARCH64_LDSTn_ABS_LO12_NC, with the logarithm of the unit that each counts in.
_OFFSETS_IN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


def link(module: ir.Module | str, target: Target) -> Image:
    file = elf.Object(machine.object_code(module, dataclasses.replace(target, triple=f"{target.triple}-elf")))
    content, starts = bytearray(), {}
    for index, section in enumerate(file.sections):
        if section.is_loaded:
            starts[index] = _append(content, file.content_of(section), max(section.alignment, ALIGNMENT))
    places, exports, imports = {}, {}, {}
    for index, symbol in enumerate(file.symbols):
        if symbol.is_undefined:
            places[index] = _append(content, _STUBS[target.architecture], 8)
            imports[symbol.name] = _append(content, bytes(8), 8)
        elif symbol.section in starts:
            places[index] = starts[symbol.section] + symbol.offset
            if symbol.is_global:
                exports[symbol.name] = places[index]
    for home, offset, kind, index, addend in file.relocations():
        _relocate(content, kind, starts[home] + offset, places[index] + addend)
    return Image(bytes(content), exports, imports)


def _append(content: bytearray, piece: bytes, alignment: int) -> int:
    content += bytes(-len(content) % alignment) + piece
    return len(content) - len(piece)


def _relocate(content: bytearray, kind: int, place: int, destination: int) -> None:
    """The bits that it fills are zero in the object. An image is mapped at a multiple of 4 KiB, which `adrp` needs."""
    if kind in _DISTANCES:
        bits = (destination - place) % 2**32
    elif kind in _BRANCHES:
        assert abs(destination - place) < 2**27, "the code is too large for a branch"
        bits = (destination - place) // 4 % 2**26
    elif kind == _PAGE:
        high, low = divmod((destination // 4096 - place // 4096) % 2**21, 4)
        bits = low << 29 | high << 5
    elif kind in _OFFSETS_IN_PAGE:
        bits = destination % 4096 >> _OFFSETS_IN_PAGE[kind] << 10
    else:
        raise NotImplementedError(f"a relocation of type {kind} would tie the code to one address")
    (word,) = struct.unpack_from("<I", content, place)
    struct.pack_into("<I", content, place, word | bits)
