"""Modules from their text form: a string, standard input, or a `.lir` file with its weights."""

from __future__ import annotations

import codecs
import os
from collections.abc import Sequence
from pathlib import Path

from lstmc.errors import Error
from lstmc.ir.module import Module, as_module
from lstmc.ir.text.printer import printed_weights
from lstmc.ir.text.reader import ModuleReader
from lstmc.ir.text.storage import WEIGHTS_SUFFIX, read_safetensors
from lstmc.ir.text.syntax import SourceText, WeightsFile
from lstmc.ir.types import Array
from lstmc.support.arguments import explained
from lstmc.support.files import PathLike, as_path, note_reading, read_bytes

_MISSING_REMEDY = "copy it along with the .lir file, or write both with `lstmc dump -o`"


@explained
def parse(text: str) -> Module:
    """The module that `text` describes: `parse(str(module)) == module`.

    Large constants print by reference, so such a text parses only in the process that printed it.
    `Module.save` and `lstmc.load` keep them in a file.
    """
    if not isinstance(text, str):
        raise Error(f"parse takes the text of a module, not {type(text).__name__}; lstmc.load reads a file")
    own: dict[str, Array] = getattr(text, "weights", {})

    def printed(key: str) -> Array:
        if (array := own.get(key, printed_weights.get(key))) is None:
            remedy = "write the module with .save and read it with lstmc.load"
            raise Error(f"the weights {key!r} are not in the text; {remedy}")
        return array

    source = SourceText(text, "<text>")
    return as_module(ModuleReader(source, source.items(), printed).module())


def load(path: PathLike) -> Module:
    """Read a `.lir` file, and such weights as it refers to from its own folder."""
    path = as_path(path, "a .lir file")
    source = _source(read_bytes(path, "lstmc's text IR"), path)
    items = source.items()
    names = []
    for token in (item.name for item in items if isinstance(item, WeightsFile)):
        names.append(source.unquoted(token))
        if not names[-1] or set(names[-1]) & set("/\\\0"):
            raise source.error(token, "the weights must be in the same folder as this file; give only their file name")
    return as_module(ModuleReader(source, items, _Weights(path, names).array).module())


def load_piped(content: bytes) -> Module:
    """Read the text from standard input. It has no folder, so it must hold its own weights."""

    def missing(key: str) -> Array:
        raise Error(f"standard input has only the digest {key!r} of a constant; pipe from `lstmc dump --format lir`")

    if not content.strip():
        raise Error("standard input is empty, but a SOURCE of - should hold lstmc's text IR")
    source = _source(content, Path("<stdin>"))
    return as_module(ModuleReader(source, source.items(), missing).module())


def _source(content: bytes, path: Path) -> SourceText:
    source = SourceText(_decoded(content, path), str(path))
    if not source.stated_version:
        raise Error(f"'{path}' does not start with the line `lir 1`; add it, if this is lstmc's text IR")
    return source


class _Weights:
    """The files that may hold a module's weights, each read when it is first needed.

    A saved key is a digest of the array, so it is safe to look in several: under the module's present name, for
    a pair of files renamed together, and under the name in the text, for a module that was renamed alone.
    """

    def __init__(self, module_path: Path, stated_names: Sequence[str]) -> None:
        homes = [module_path, *([_real(module_path)] if module_path.is_symlink() else [])]
        self._folders = [_real(home.parent) for home in homes]
        self._candidates = list(
            dict.fromkeys(
                home.parent / name
                for home in homes
                for name in (home.name + WEIGHTS_SUFFIX, *stated_names, home.stem + WEIGHTS_SUFFIX)
            )
        )
        self._read: dict[Path, dict[str, Array]] = {}

    def array(self, key: str) -> Array:
        for path in self._candidates:
            note_reading(path)  # even an absent one, which would take precedence if it appeared
            if path not in self._read and os.path.isfile(path):
                if not any(map(_real(path).is_relative_to, self._folders)):
                    raise Error(f"'{path}' is a link to a file outside the module's folder; copy the file in")
                self._read[path] = read_safetensors(path)
            if key in self._read.get(path, ()):
                return self._read[path][key]
        if not self._read:
            raise Error(f"the weights file '{self._candidates[0]}' is missing; {_MISSING_REMEDY}")
        searched = " or ".join(f"'{path}'" for path in self._read)
        raise Error(f"there are no weights {key!r} in {searched}; use the file that was saved with this module")


def _decoded(content: bytes, path: Path) -> str:
    """UTF-8, or the UTF-16 that redirecting a command's output gives in Windows PowerShell."""
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    if "\0" in (readable := content.decode(encoding, "replace")):
        raise Error(f"'{path}' is a binary file, not lstmc's text IR; an ONNX model's name should end in .onnx")
    try:
        return content.decode(encoding)
    except UnicodeDecodeError:
        line = readable.count("\n", 0, readable.find("\ufffd")) + 1
        raise Error(f"{path}:{line}: this is not UTF-8 text; if it is lstmc's text IR, save it as UTF-8") from None


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
