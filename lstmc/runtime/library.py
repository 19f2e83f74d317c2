"""`lstmc.load_library`. It imports neither LLVM nor the passes."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from lstmc.backend.library_note import START, Address, Note
from lstmc.backend.llvm.host.calling import LoadedCode
from lstmc.backend.llvm.host.shortcut import TABLE_VERSION
from lstmc.errors import Error
from lstmc.ir.types import Array
from lstmc.runtime.model import ManyCallsRunner, Model
from lstmc.runtime.native import native_executor
from lstmc.runtime.options import Options
from lstmc.support.concurrency import COMPILER_LOCK
from lstmc.support.files import PathLike, read_bytes

_ELF_64 = b"\x7fELF\x02"

_loaded: dict[Path, str] = {}  # the digest of the first library from each path


def load_library(path: PathLike) -> Model:
    """A shared library that `Model.export` wrote, as a model that runs and streams. Loading it runs its code."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a library is given by its path, not as {type(path).__name__}")
    return LibraryModel(Path(path).absolute())


class LibraryModel(Model):
    """It has native code and no graph. As with any library that ctypes loads, the code stays until the process ends."""

    def __init__(self, path: Path, digest: str | None = None) -> None:
        content = read_bytes(path, "a library")
        note, text = _read_note(content, path)
        if digest not in (None, note.digest):
            raise Error(f"'{path}' is no longer the library that was pickled; load it again with lstmc.load_library")
        if note.is_pool:
            raise Error(f"'{path}' was exported with pool, which only C can call; export it again without")
        # The system answers a name that it has loaded before with the old library, even if the file has been replaced.
        is_replaced = _loaded.setdefault(path, note.digest) != note.digest
        words = _addresses_of_copy(content, path, note) if is_replaced else _addresses(path, note)
        if ctypes.string_at(words[Address.NOTE] + len(START)) != text[len(START) : -1]:
            words = _addresses_of_copy(content, path, note)
        if words[Address.VARIANT] < 0:
            raise Error(f"'{path}' needs {note.needs}, which this is not; export it again with cpu='portable'")
        routine = note.variants[words[Address.VARIANT]]
        shortcut = words[Address.SHORTCUT] if note.table_version == TABLE_VERSION else 0
        codes = [
            LoadedCode(words[at], words[at + 1], words[Address.WEIGHTS], shortcut, len(each.derived_sizes))
            for at, each in zip(range(len(Address), len(words), 2), routine.walk(), strict=True)
        ]
        self._path, self._note, self._options = path, note, Options(threads=1)
        self._start(note.outline, native_executor(routine, codes, 1))

    @property
    def _module(self) -> NoReturn:
        raise Error(
            f"'{self._path}' holds native code but no graph, so it can only run and stream as it was exported; "
            "for anything else, give the source model to lstmc.compile"
        )

    def _with_state(
        self, user: str, carry: Mapping[str, str] | None, along: str | None
    ) -> tuple[Model, dict[str, str]]:
        note = self._note
        if along is not None and along != note.along:
            raise Error(f"'{self._path}' was not exported with along={along!r}; export it again with that")
        if carry is None and (note.carry or note.along):
            return self, dict(note.carry)
        model, checked = super()._with_state(user, carry, None)
        return model, checked if along is None else note.carry | checked

    def _repeating(self, carry: Mapping[str, str]) -> ManyCallsRunner:
        carried = frozenset(carry.values())

        def run_calls(arrays: dict[str, Array], sizes: dict[str, int], calls: int) -> dict[str, Array]:
            shortcut, results = self._executor.shortcut(carried), []
            state = {name: arrays[name] for name in carry}
            for call in range(calls):
                inputs = {name: x[call, ...] for name, x in arrays.items() if name not in carry} | state
                results.append(shortcut(inputs) or self._executor.execute(inputs, sizes, carried))
                state = {name: results[-1].pop(source) for name, source in carry.items()}
            stacked = {name: np.stack([each[name] for each in results]) for name in results[0]}
            return stacked | {source: state[name] for name, source in carry.items()}

        if any(not set(self._outline.found).isdisjoint(x.symbols) for x in self._outline.outputs.values()):
            raise Error("the data decides this model's sizes, so its calls cannot be stacked; make each with `run`")
        return run_calls

    def __reduce__(self) -> tuple[Any, ...]:
        return LibraryModel, (self._path, self._note.digest)

    def __repr__(self) -> str:
        return f"<Model of {len(self.inputs)} inputs and {len(self.outputs)} outputs, from {self._path}>"


def _read_note(content: bytes, path: Path) -> tuple[Note, bytes]:
    if (start := content.find(START)) < 0:
        raise Error(
            f"'{path}' is not a shared library that this version of lstmc can load; "
            "write one with `lstmc compile MODEL -o NAME.so`, or give a model to lstmc.compile"
        )
    try:
        # The loader would map the missing pages, and the first use of one would end the process.
        if content.startswith(_ELF_64) and _stated_length(content) > len(content):
            raise ValueError
        text = content[start : content.index(b"\0", start + len(START)) + 1]
        return Note.from_bytes(text), text
    except (ValueError, KeyError, TypeError, struct.error):
        raise Error(f"'{path}' is truncated or damaged; copy or export it again") from None


def _stated_length(elf: bytes) -> int:
    """The end of the segments, and of the table of sections unless that was stripped."""
    segments, sections, stride, count, section_size, section_count = struct.unpack_from("<2Q6x4H", elf, 32)
    spans = [struct.unpack_from("<8xQ16xQ", elf, segments + stride * index) for index in range(count)]
    return max(map(sum, [*spans, (sections, section_size * section_count)]))


def _addresses(path: Path, note: Note) -> list[int]:
    try:
        function = ctypes.CDLL(str(path))[f"{note.prefix}_addresses"]
    except (OSError, AttributeError) as error:
        raise Error(f"cannot load '{path}', which is for {note.triple}: {error}; export it for this machine") from None
    words = (ctypes.c_int64 * (len(Address) + 2 * len(list(note.variants[0].walk()))))()
    function(words)
    return list(words)


def _addresses_of_copy(content: bytes, path: Path, note: Note) -> list[int]:
    with COMPILER_LOCK:
        import tempfile

    try:
        with tempfile.TemporaryDirectory(prefix="lstmc-", ignore_cleanup_errors=True) as folder:
            (copy := Path(folder, path.name)).write_bytes(content)
            return _addresses(copy, note)
    except OSError as error:
        raise Error(f"'{path}' has changed since it was loaded, and no copy of it can be made: {error}") from None
