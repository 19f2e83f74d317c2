"""What a shared library says about itself, so that Python can call it as it calls a model that it has compiled.

The note is JSON between `START` and a zero byte, and can be read from the file without loading it. The function
`void NAME_addresses(int64_t *)` writes the words of `Address`, and then each routine's entry and measure.
"""

from __future__ import annotations

import enum
import json
import struct
import zlib
from dataclasses import dataclass, field

from lstmc.backend.routine import Routine
from lstmc.ir.calling.outline import Outline
from lstmc.ir.calling.pacing import Pacing

START = b"\0lstmc library note 1\0"
_ELF_64 = b"\x7fELF\x02"
_LOADED_SEGMENT = 1  # PT_LOAD
_NO_CHECKSUM = "-" * 8


class Address(enum.IntEnum):
    NOTE = 0
    WEIGHTS = 1
    SHORTCUT = 2
    VARIANT = 3  # the number of the one that suits this CPU, or -1


@dataclass(frozen=True)
class Note:
    prefix: str
    triple: str
    needs: str
    outline: Outline
    carry: dict[str, str]
    along: str | None
    is_pool: bool
    variants: list[Routine]
    table_version: int  # of the shortcut
    questions: dict[str, list[str]] = field(default_factory=dict)  # see `passes.carried.carried_as_inputs`
    pacing: Pacing | None = None
    digest: str = "0" * 64  # of the code and the weights, so that no two libraries have the same note
    checksum: str = _NO_CHECKSUM  # of the linked file. It must stay the last field

    def to_bytes(self) -> bytes:
        nested = {"outline": self.outline.to_json(), "variants": [routine.to_json() for routine in self.variants]}
        return START + json.dumps(vars(self) | nested, default=vars).encode() + b"\0"

    @classmethod
    def from_bytes(cls, content: bytes) -> Note:
        data = json.loads(content[len(START) : -1])
        variants = list(map(Routine.from_json, data["variants"]))
        pacing = Pacing(**data["pacing"]) if data.get("pacing") else None
        return cls(**data | {"outline": Outline.from_json(data["outline"]), "variants": variants, "pacing": pacing})

    def accepts(self, found: str) -> bool:
        """Whether a file with the checksum `found` is intact, as far as this note can tell."""
        return self.checksum in (_NO_CHECKSUM, found)


def note_span(library: bytes) -> slice:
    start = library.index(START)
    return slice(start, library.index(b"\0", start + len(START)) + 1)


def with_checksum(library: bytes) -> bytes:
    """The library with its checksum in its note. Formats other than ELF are left alone, as a linker may sign them."""
    if not library.startswith(_ELF_64):
        return library
    span = _checksum_span(library)
    return library[: span.start] + checksum(library).encode() + library[span.stop :]


def checksum(library: bytes) -> str:
    """The CRC-32 of all that a loader maps, less the checksum itself and the headers, which `strip` rewrites."""
    content, total = bytearray(library), 0
    content[_checksum_span(library)] = _NO_CHECKSUM.encode()
    for start, end in _mapped_spans(library):
        total = zlib.crc32(memoryview(content)[start:end], total)
    return f"{total:08x}"


def _checksum_span(library: bytes) -> slice:
    end = note_span(library).stop - len(b'"}\0')
    return slice(end - len(_NO_CHECKSUM), end)


def _mapped_spans(library: bytes) -> list[tuple[int, int]]:
    """Raises ValueError for a truncated file, whose missing pages the loader would map, and crash on."""
    if not library.startswith(_ELF_64):
        return [(0, len(library))]
    table, sections, stride, count, section_size, section_count = struct.unpack_from("<2Q6x4H", library, 32)
    segments = [struct.unpack_from("<I4xQ16xQ", library, table + stride * index) for index in range(count)]
    if max([sections + section_size * section_count, *(start + size for _, start, size in segments)]) > len(library):
        raise ValueError
    headers_end = table + stride * count
    return [(max(start, headers_end), start + size) for kind, start, size in segments if kind == _LOADED_SEGMENT]
