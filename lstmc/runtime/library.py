"""`lstmc.load_library`. It imports neither LLVM nor the passes."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import struct
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from lstmc.backend.library_note import START, Address, Note, checksum, note_span
from lstmc.backend.llvm.host.calling import LoadedCode
from lstmc.backend.llvm.host.shortcut import TABLE_VERSION
from lstmc.errors import Error
from lstmc.ir.types import Array
from lstmc.runtime.model import ManyCallsRunner, Model
from lstmc.runtime.native import native_executor
from lstmc.runtime.options import Options
from lstmc.support.concurrency import COMPILER_LOCK
from lstmc.support.files import PathLike, read_bytes

_copies = itertools.count(1)
_loaded: dict[tuple[str, str], list[int]] = {}  # the addresses in each library, by its digest and checksum


def load_library(path: PathLike) -> Model:
    """A shared library that `Model.export` wrote, as a model that runs and streams. Loading it runs its code."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a library is given by its path, not as {type(path).__name__}")
    return LibraryModel(Path(path).absolute())


class LibraryModel(Model):
    """It has native code and no graph. As with any library that ctypes loads, the code stays until the process ends."""

    def __init__(self, path: Path, digest: str | None = None) -> None:
        content = read_bytes(path, "a library")
        note, found = _read_note(content, path)
        if digest not in (None, note.digest):
            raise Error(f"'{path}' is no longer the library that was pickled; load it again with lstmc.load_library")
        if note.is_pool:
            raise Error(f"'{path}' was exported with pool, which only C can call; export it again without")
        with COMPILER_LOCK:
            if (note.digest, found) not in _loaded:
                _loaded[note.digest, found] = _addresses(content, path, note)
        words = _loaded[note.digest, found]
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


def _read_note(content: bytes, path: Path) -> tuple[Note, str]:
    """The note of an intact library, and the checksum of its content."""
    if START not in content:
        raise Error(
            f"'{path}' is not a shared library that this version of lstmc can load; "
            "write one with `lstmc compile MODEL -o NAME.so`, or give a model to lstmc.compile"
        )
    with contextlib.suppress(ValueError, KeyError, TypeError, struct.error):
        note, found = Note.from_bytes(content[note_span(content)]), checksum(content)
        if note.accepts(found):
            return note, found
    raise Error(f"'{path}' is truncated or damaged; copy or export it again")


def _addresses(content: bytes, path: Path, note: Note) -> list[int]:
    try:
        function = _load_copy(content, path.name)[f"{note.prefix}_addresses"]
    except (OSError, AttributeError) as error:
        raise Error(f"cannot load '{path}', which is for {note.triple}: {error}; export it for this machine") from None
    words = (ctypes.c_int64 * (len(Address) + 2 * len(list(note.variants[0].walk()))))()
    function(words)
    return list(words)


def _load_copy(content: bytes, name: str) -> ctypes.CDLL:
    """Loads a private copy, since writing into a mapped file would change the code and the weights that are running."""
    if sys.platform == "linux":
        # The loader answers a name that it knows with the old library, so the path spells a new number in binary.
        detour = f"{next(_copies):b}".replace("0", "/").replace("1", "./")
        with open(os.memfd_create("lstmc library"), "wb") as file:  # which needs no folder that can be written to
            file.write(content)
            file.flush()
            return ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")
    import tempfile

    with tempfile.TemporaryDirectory(prefix="lstmc-", ignore_cleanup_errors=True) as folder:
        (copy := Path(folder, name)).write_bytes(content)
        return ctypes.CDLL(str(copy))
