"""The files of a reduced example: a small module, and its inputs beside it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from lstmc.frontend.weights.array_files import npz_content
from lstmc.ir import Module
from lstmc.ir.reading import load
from lstmc.ir.text.storage import serialized
from lstmc.ir.types import Array
from lstmc.support.files import SideFile, write_atomically

# Each file ends with this, as a comment. Without it, a model that the user saved would look the same.
_MARK = b"# An example that lstmc reduced.\n"


def inputs_beside(path: Path) -> Path:
    return path.with_suffix(".inputs.npz")


def write_example(path: Path, module: Module, inputs: Mapping[str, Array], *, is_named: bool) -> None:
    """Write all the files or none. `is_named` says whether the user chose `path`."""
    text, weights = serialized(module, path)
    write_atomically(
        {
            **weights,
            path: text + _MARK if is_named else SideFile(text + _MARK, _is_our_module),
            inputs_beside(path): SideFile(npz_content(inputs, _MARK), lambda there: there.read_bytes().endswith(_MARK)),
        }
    )


def _is_our_module(path: Path) -> bool:
    """Whether nobody has edited the text. Releases differ in the version that they state, on the first line."""
    return path.read_bytes().splitlines()[1:] == (serialized(load(path), path)[0] + _MARK).splitlines()[1:]
