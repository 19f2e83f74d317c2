"""What can be read off a finished object file."""

from __future__ import annotations

from llvmlite import binding

from lstmc.support.concurrency import COMPILER_LOCK

_CONSTANTS = (b".rodata", b".rdata", b"__const", b"__literal", b"DATA", b".ARM.exidx", b".pdata", b".xdata")


def loaded_bytes(content: bytes) -> int:
    """Of code and constants, which is what the object adds to a program."""
    with COMPILER_LOCK, binding.ObjectFileRef.from_data(content) as file:
        return sum(x.size() for x in file.sections() if x.is_text() or (x.name() or b"").startswith(_CONSTANTS))
