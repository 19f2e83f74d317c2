"""`lstmc.load_library`. It imports neither LLVM nor the passes."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import struct
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from lstmc.backend.library_note import START, Address, Note, checksum, note_span
from lstmc.backend.llvm.host.calling import LoadedCode
from lstmc.backend.llvm.host.shortcut import TABLE_VERSION
from lstmc.errors import Error
from lstmc.ir.types import Array
from lstmc.pickles import restore
from lstmc.runtime.executable import Executable, Variant
from lstmc.runtime.executor import Executor, Shortcut
from lstmc.runtime.model import Model
from lstmc.runtime.native import native_executor
from lstmc.support.arguments import explained
from lstmc.support.files import PathLike, as_path, read_bytes
from lstmc.support.names import calls_symbol

LibraryModel = partial(restore, "library")  # the name in pickles of release 0.1

_copies = itertools.count(1)
_loaded: dict[tuple[str, str], list[int]] = {}  # the addresses in each library, by its digest and checksum


@explained
def load_library(path: PathLike) -> Model:
    """A shared library that `Model.export` wrote, as a model that runs and streams. Loading it runs its code."""
    return Model(LoadedLibrary(as_path(path, "a library").absolute()))


def unpickle(path: str, digest: str) -> Model:
    return Model(LoadedLibrary(Path(path), digest))


class LoadedLibrary:
    """A program with native code and no graph. Like any that ctypes loads, its code stays until the process ends."""

    def __init__(self, path: Path, digest: str | None = None) -> None:
        content = read_bytes(path, "a library")
        note, found = _read_note(content, path)
        if digest not in (None, note.digest):
            raise Error(f"'{path}' is no longer the library that was pickled; load it again with lstmc.load_library")
        if note.is_pool:
            raise Error(f"'{path}' was exported with pool, which only C can call; export it again without")
        key = note.digest, found  # threads that race may each load a copy, and then all use the first
        words = _loaded.get(key) or _loaded.setdefault(key, _addresses(content, path, note))
        if words[Address.VARIANT] < 0:
            raise Error(f"'{path}' needs {note.needs}, which this is not; export it again with cpu='portable'")
        self._path, self._note, self._words = path, note, words
        self._executables: dict[Variant, Executable] = {}
        self.carry = note.carry if note.carry or note.along else None
        self.pacing = note.pacing

    @property
    def compiler(self) -> NoReturn:
        raise Error(
            f"'{self._path}' holds native code but no graph, so it can only run and stream as it was exported; "
            "for anything else, give the source model to lstmc.compile"
        )

    def executable(self, variant: Variant) -> Executable:
        if variant.calls == "pooled":
            return self.compiler
        if variant not in self._executables:
            outline, carry = self._note.outline, dict(variant.carry)
            executor = self._executor(set(carry.values()))
            if variant.calls == "repeated":
                if any(not set(outline.found).isdisjoint(x.symbols) for x in outline.outputs.values()):
                    raise Error(
                        "the data decides this model's sizes, so its calls cannot be stacked; make each with `run`"
                    )
                executor = _Repeating(executor, carry, calls_symbol(outline.symbols))
            self._executables[variant] = Executable(outline, executor)
        return self._executables[variant]

    def _executor(self, fed_back: set[str]) -> Executor:
        note, words = self._note, self._words
        routine, codes = note.variants[words[Address.VARIANT]], []
        shortcut = words[Address.SHORTCUT] if note.table_version == TABLE_VERSION else 0
        for at, each in zip(range(len(Address), len(words), 2), routine.walk(), strict=True):
            flags = [int(not fed_back.isdisjoint(outputs)) for outputs in each.flags]
            addresses = words[at], words[at + 1], words[Address.WEIGHTS], shortcut
            codes.append(LoadedCode(*addresses, len(each.derived_sizes), flags))
        executor = native_executor(routine, codes, 1)
        answers = {name: np.array(not fed_back.isdisjoint(outputs)) for name, outputs in note.questions.items()}
        return _WithInputs(executor, answers) if answers else executor

    def for_blocks(self, along: str, carry: Mapping[str, str]) -> LoadedLibrary:
        if along != self._note.along:
            raise Error(f"'{self._path}' was not exported with along={along!r}; export it again with that")
        return self

    def stateful(self) -> None:
        """Any variables that it was exported with are among its `carry`."""

    def pickled(self, model: Model) -> tuple[Any, ...]:
        return restore, ("library", str(self._path), self._note.digest)

    def __str__(self) -> str:
        return f"from {self._path}"


class _WithInputs(Executor):
    """Supplies some of another executor's inputs itself."""

    def __init__(self, inner: Executor, supplied: dict[str, Array]) -> None:
        self._inner, self._supplied = inner, supplied

    def execute(self, inputs: Mapping[str, Array], sizes: Mapping[str, int]) -> dict[str, Array]:
        return self._inner.execute({**inputs, **self._supplied}, sizes)

    def shortcut(self) -> Shortcut:
        inner, supplied = self._inner.shortcut(), self._supplied
        return lambda inputs: (
            inner(inputs | supplied) if type(inputs) is dict and supplied.keys().isdisjoint(inputs) else None
        )


class _Repeating(Executor):
    """Makes successive calls from Python, where there is no graph to put in a loop. The size `calls` counts them."""

    def __init__(self, inner: Executor, carry: Mapping[str, str], calls: str) -> None:
        self._inner, self._carry, self._calls = inner, carry, calls

    def execute(self, inputs: Mapping[str, Array], sizes: Mapping[str, int]) -> dict[str, Array]:
        shortcut, carry, results = self._inner.shortcut(), self._carry, []
        state = {name: inputs[name] for name in carry}
        for call in range(sizes[self._calls]):
            arrays = {name: x[call, ...] for name, x in inputs.items() if name not in carry} | state
            results.append(shortcut(arrays) or self._inner.execute(arrays, sizes))
            state = {name: results[-1].pop(source) for name, source in carry.items()}
        stacked = {name: np.stack([each[name] for each in results]) for name in results[0]}
        return stacked | {source: state[name] for name, source in carry.items()}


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
    if sys.platform == "linux" and hasattr(os, "memfd_create"):  # which conda's Python lacks
        # The loader answers a name that it knows with the old library, so the path spells a new number in binary.
        detour = f"{next(_copies):b}".replace("0", "/").replace("1", "./")
        with open(os.memfd_create("lstmc library"), "wb") as file:  # which needs no folder that can be written to
            file.write(content)
            file.flush()
            return ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")
    import tempfile

    with tempfile.TemporaryDirectory(prefix="lstmc library ", ignore_cleanup_errors=True) as folder:
        (copy := Path(folder, name)).write_bytes(content)
        return ctypes.CDLL(str(copy))
