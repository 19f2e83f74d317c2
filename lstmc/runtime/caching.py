"""Compiled models in the disk cache.

An entry holds a description, the source module, and then the object code and the weights of each routine.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lstmc.backend.llvm.targets import host_identity
from lstmc.backend.routine import Routine
from lstmc.ir.calling.outline import Outline
from lstmc.runtime.hosted import Hosted
from lstmc.runtime.native import thread_count
from lstmc.runtime.options import Options
from lstmc.support import disk_cache
from lstmc.support.files import file_digest

if TYPE_CHECKING:
    from lstmc.ir import Module


class Entry(NamedTuple):
    """`key` also covers the other files that the source named, so that the keys of variants can follow from it."""

    key: str | None
    outline: Outline
    carry: dict[str, str]
    hosted: Hosted
    pickled_module: bytes


def model_key(source: object, options: Options) -> str | None:
    return disk_cache.key_of(source, options, thread_count(options.threads), host_identity(), np.__version__)


def fetch(key: str | None, folder: Path) -> Entry | None:
    """`folder` is that of the source, where the other files that it names must be as they were."""
    if not (parts := disk_cache.read(key)):
        return None
    about = pickle.loads(parts[0])
    if any(file_digest(folder / name) != digest for name, digest in about["files"].items()):
        return None
    hosted = Hosted.restored(Routine.from_json(about["routine"]), parts[2:])
    return Entry(about["key"], Outline.from_json(about["outline"]), about["carry"], hosted, parts[1])


def store(key: str, module: Module, carry: Mapping[str, str], hosted: Hosted, files: Mapping[str, str]) -> str | None:
    """It gives the entry's own key."""
    own_key = disk_cache.key_of(key, sorted(files.items()))
    if 2 * sum(code.weights.size for code in hosted.codes) <= disk_cache.LARGEST_ENTRY:
        outline, routine = Outline.of(module).to_json(), hosted.routine.to_json()
        about = {"key": own_key, "files": files, "outline": outline, "carry": carry, "routine": routine}
        disk_cache.write(key, [pickle.dumps(about), pickle.dumps(module), *hosted.parts()])
    return own_key
