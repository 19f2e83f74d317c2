"""What can be read off a finished object file."""

from __future__ import annotations

import struct

from llvmlite import binding

from lstmc.support.concurrency import COMPILER_LOCK

_CONSTANTS = (b".rodata", b".rdata", b"__const", b"__literal", b"DATA", b".ARM.exidx", b".pdata", b".xdata")
_SYMBOL_TABLE = 2


def loaded_bytes(content: bytes) -> int:
    """Of code and constants, which is what the object adds to a program."""
    with COMPILER_LOCK, binding.ObjectFileRef.from_data(content) as file:
        return sum(x.size() for x in file.sections() if x.is_text() or (x.name() or b"").startswith(_CONSTANTS))


def undefined_symbols(content: bytes) -> list[str]:
    """Of a 32-bit ELF object."""
    start, size, count = struct.unpack_from("<I10xHH", content, 32)
    sections = [struct.unpack_from("<4xI8xIII", content, start + size * index) for index in range(count)]
    _, offset, length, strings = next(section for section in sections if section[0] == _SYMBOL_TABLE)
    symbols = struct.iter_unpack("<I10xH", content[offset : offset + length])
    starts = [sections[strings][1] + name for name, section in symbols if name and not section]
    return [content[at : content.index(0, at)].decode() for at in starts]
