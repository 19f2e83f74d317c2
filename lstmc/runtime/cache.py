"""Executables in the disk cache.

A stored entry holds a description, the source module, and then the weights of each routine.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from lstmc.backend.llvm.host.loading import NativeCode, host_identity, weights_memory
from lstmc.backend.routine import Routine
from lstmc.ir.calling.outline import Outline
from lstmc.ir.calling.pacing import Pacing
from lstmc.runtime.executable import Executable, NativeExecutable
from lstmc.runtime.native import thread_count
from lstmc.support import disk_cache
from lstmc.support.files import file_digest, files_read


class Entry(NamedTuple):
    """An executable, with what is needed to compile more of its model.

    module: the source. In an entry that was read it is still pickled, since most processes never need it.
    carry: all the state that the model was made to carry, if it is that of one block.
    pacing: how such a model takes time.
    watched: the outputs whose feeding back needs another executable; see `passes.carried`.
    has_variables: whether the source has a stateful form.
    key: it also covers the other files that the source named, so that the keys of variants can follow from it.
    """

    executable: Executable
    module: object = None
    carry: Mapping[str, str] | None = None
    pacing: Pacing | None = None
    watched: frozenset[str] = frozenset()
    has_variables: bool = False
    key: str | None = None


def key_of(description: object, threads: int | None) -> str | None:
    """The key of what `description` names, when it is compiled for this process."""
    return disk_cache.key_of(description, thread_count(threads), host_identity(), np.__version__)


def cached(
    key: str | None, threads: int | None, make: Callable[[], Entry], folder: Path, known: Mapping[Path, str]
) -> Entry:
    """Reads an entry, or makes and stores it. `key` covers the digests in `known`, of files in `folder`."""
    if key is None or not all(known.values()):
        return make()
    if entry := _read(key, threads, folder):
        return entry
    with files_read() as files:
        entry = make()
    files.update(known)
    # A file that changed while it was compiled may have been read in either state.
    if all(path.is_relative_to(folder) and file_digest(path) == digest for path, digest in files.items()):
        others = {str(path.relative_to(folder)): digest for path, digest in files.items() if path not in known}
        entry = entry._replace(key=disk_cache.key_of(key, sorted(others.items())))
        _write(key, entry, others)
    return entry


def _read(key: str, threads: int | None, folder: Path) -> Entry | None:
    if not (parts := disk_cache.read(key, weights_memory)):
        return None
    files, outline, routine, images, *rest = pickle.loads(parts[0])
    if any(file_digest(folder / name) != digest for name, digest in files.items()):
        return None
    routine = Routine.from_json(routine)
    stored = zip(images, parts[2:], routine.walk(), strict=True)
    codes = [NativeCode(image, weights, len(each.derived_sizes)) for image, weights, each in stored]
    return Entry(NativeExecutable(Outline.from_json(outline), routine, codes, threads), parts[1], *rest)


def _write(key: str, entry: Entry, files: Mapping[str, str]) -> None:
    executable = cast(NativeExecutable, entry.executable)
    codes = cast(list[NativeCode], executable.codes)
    copies = 1 if entry.module is None else 2
    if copies * sum(code.weights.size for code in codes) <= disk_cache.LARGEST_ENTRY:
        images = [code.image for code in codes]
        about = files, executable.outline.to_json(), executable.routine.to_json(), images, *entry[2:]
        disk_cache.write(key, [pickle.dumps(about), pickle.dumps(entry.module), *(code.weights.data for code in codes)])
