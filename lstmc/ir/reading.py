"""Modules from their text form."""

from __future__ import annotations

from lstmc.errors import Error
from lstmc.ir.module import Module, as_module
from lstmc.ir.text import storage
from lstmc.ir.text.reader import read_text
from lstmc.support.arguments import explained
from lstmc.support.files import PathLike


@explained
def parse(text: str) -> Module:
    """The module that `text` describes: `parse(str(module)) == module`.

    Large constants print by reference, so such a text parses only in the process that printed it.
    `Module.save` and `lstmc.load` keep them in a file.
    """
    if not isinstance(text, str):
        raise Error(f"parse takes the text of a module, not {type(text).__name__}; lstmc.load reads a file")
    return as_module(read_text(text))


def load_piped(content: bytes) -> Module:
    return as_module(storage.read_piped(content))


def load(path: PathLike) -> Module:
    return as_module(storage.read(path))
