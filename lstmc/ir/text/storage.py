"""`.lir` files: the text form, with the large constants in a safetensors file beside it."""

from __future__ import annotations

import codecs
import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from lstmc.errors import Error
from lstmc.ir.graph import Graph
from lstmc.ir.text.printer import Printer, weights_key
from lstmc.ir.text.reader import build_module, read_items, stated_version
from lstmc.ir.text.syntax import SourceText, WeightsFile
from lstmc.ir.types import BFLOAT16, BOOL, NUMBERS, Array
from lstmc.support.files import PathLike, SideFile, as_path, note_reading, read_bytes, write_atomically

_WEIGHTS_SUFFIX = ".safetensors"
_MISSING_REMEDY = "copy it along with the .lir file, or write both with `lstmc dump -o`"

_STORED_DTYPES = {
    "BOOL": BOOL,
    **{"BF16" if dtype == BFLOAT16 else f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype for dtype in NUMBERS},
}


def save(module: Graph, path: PathLike) -> None:
    """Write `model.lir` and, if the module has large constants, `model.lir.safetensors`."""
    path = as_path(path, "a .lir file")
    if path.suffix.lower() != ".lir":
        raise Error(f"cannot save a module as '{path}'; give a file name that ends in .lir or .onnx")
    text, beside = serialized(module, path)
    write_atomically({**beside, path: text})


def serialized(module: Graph, path: Path) -> tuple[bytes, dict[Path, SideFile]]:
    """The text to write at `path`, and the weights file that goes beside it, if one does."""
    printer = Printer(module)
    lines = list(printer.lines())
    beside = {}
    if printer.weights:
        weights_path = path.with_name(path.name + _WEIGHTS_SUFFIX)
        beside[weights_path] = SideFile(safetensors.numpy.save(printer.weights), _is_saved_weights)
        lines.insert(1, f"weights {json.dumps(weights_path.name)}")
    return "".join(f"{line}\n" for line in lines).encode(), beside


def _is_saved_weights(path: Path) -> bool:
    arrays = read_safetensors(path)
    return bool(arrays) and all(key == weights_key(array) for key, array in arrays.items())


def read(path: PathLike) -> Graph:
    """Read a `.lir` file, and such weights as it refers to from its own folder."""
    path = as_path(path, "a .lir file")
    source = _source(read_bytes(path, "lstmc's text IR"), path)
    items = read_items(source)
    names = []
    for token in (item.name for item in items if isinstance(item, WeightsFile)):
        names.append(source.unquoted(token))
        if not names[-1] or set(names[-1]) & set("/\\\0"):
            raise source.error(token, "the weights must be in the same folder as this file; give only their file name")
    return build_module(source, items, _Weights(path, names).array)


def read_piped(content: bytes) -> Graph:
    """Read the text from standard input. It has no folder, so it must hold its own weights."""

    def missing(key: str) -> Array:
        raise Error(f"standard input has only the digest {key!r} of a constant; pipe from `lstmc dump --format lir`")

    if not content.strip():
        raise Error("standard input is empty, but a SOURCE of - should hold lstmc's text IR")
    source = _source(content, Path("<stdin>"))
    return build_module(source, read_items(source), missing)


def _source(content: bytes, path: Path) -> SourceText:
    source = SourceText(_decoded(content, path), str(path))
    if not stated_version(source):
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
                for name in (home.name + _WEIGHTS_SUFFIX, *stated_names, home.stem + _WEIGHTS_SUFFIX)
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


def read_safetensors(path: Path) -> dict[str, Array]:
    arrays = {}
    for key, array in read_safetensors_or_errors(path).items():
        if isinstance(array, Error):
            raise array
        arrays[key] = array
    return arrays


def read_safetensors_or_errors(path: Path) -> dict[str, Array | Error]:
    """A tensor of an unknown type matters only to whoever needs it."""
    content = read_bytes(path, "weights in the safetensors format")
    try:
        return {
            key: np.frombuffer(entry["data"], _STORED_DTYPES[entry["dtype"]]).reshape(entry["shape"])
            if entry["dtype"] in _STORED_DTYPES
            else Error(f"'{path}' holds weights of type {entry['dtype']!r}, which lstmc does not support")
            for key, entry in safetensors.deserialize(content)  # type: ignore[no-untyped-call]
        }
    except (safetensors.SafetensorError, ValueError) as error:
        raise Error(f"'{path}' is truncated or is not a safetensors file ({error}); copy it again") from None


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
