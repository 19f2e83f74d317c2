"""Reads the little-endian ELF objects that LLVM writes, as the System V ABI defines them."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

MAGIC = b"\x7fELF"

_SYMBOL_TABLE, _RELOCATIONS, _NO_BITS = 2, 4, 8  # SHT_SYMTAB, SHT_RELA, SHT_NOBITS
_ALLOCATED = 2  # SHF_ALLOC


class Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int

    @property
    def is_loaded(self) -> bool:
        return bool(self.flags & _ALLOCATED)


class Symbol(NamedTuple):
    name: str
    section: int
    offset: int
    is_global: bool

    @property
    def is_undefined(self) -> bool:
        return self.is_global and not self.section


class Object:
    def __init__(self, content: bytes) -> None:
        self._content, is_wide = content, content[len(MAGIC)] == 2
        header, section = ("<40xQ10xHH", "<4xIQ8xQQIIQ") if is_wide else ("<32xI10xHH", "<4xII4xIIIII")
        start, stride, count = struct.unpack_from(header, content)
        self.sections = [Section(*struct.unpack_from(section, content, start + stride * n)) for n in range(count)]
        table = next(section for section in self.sections if section.kind == _SYMBOL_TABLE)
        names, self.symbols = self.content_of(self.sections[table.link]), list[Symbol]()
        for name, *fields in struct.iter_unpack("<IBxHQ8x" if is_wide else "<II4xBxH", self.content_of(table)):
            info, index, offset = fields if is_wide else (*fields[1:], fields[0])
            self.symbols.append(Symbol(names[name : names.index(0, name)].decode(), index, offset, info >> 4 != 0))

    def content_of(self, section: Section) -> bytes:
        if section.kind == _NO_BITS:
            return bytes(section.size)
        return self._content[section.offset : section.offset + section.size]

    def relocations(self) -> Iterator[tuple[int, ...]]:
        """Gives the section, offset, type, symbol and addend of each. The object must be of 64 bits."""
        for table in self.sections:
            if table.kind == _RELOCATIONS and self.sections[table.info].is_loaded:
                yield from ((table.info, *fields) for fields in struct.iter_unpack("<QIIq", self.content_of(table)))
