"""Bytes kept between processes. An entry is a file named by its key: a checksum, a line of lengths, and the parts.

Entries hold code that will be run, so one counts only if it is whole, is under its own key, and is a file that nobody
but this user can have written. Any failure to read is a miss, and any failure to write is ignored.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import re
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import platformdirs

from lstmc.errors import Error

MOST_BYTES = 1 << 30
LARGEST_ENTRY = MOST_BYTES // 2

_OWN_FILE = re.compile(r"[0-9a-f]{64}\.lstmc(\.[0-9a-f]+)?")  # an entry, or the draft of one
_DIGEST_BYTES = 32


def folder() -> Path | None:
    setting = os.environ.get("LSTMC_CACHE", "")
    if setting.lower() == "off":
        return None
    # A container's user may have no home. Then platformdirs raises, or in older versions leaves "~" for pathlib to.
    with contextlib.suppress(RuntimeError):
        return Path(setting or platformdirs.user_cache_dir("lstmc", appauthor=False)).expanduser()
    return None


def key_of(*parts: object) -> str | None:
    """A key that also covers lstmc itself. None if the cache is off, or if pickle cannot spell out the parts."""
    if folder() is None:
        return None
    digest = hashlib.sha256()
    try:
        pickle.dump((_installation(), parts), SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL)
    except Exception:  # a user's object may raise anything, and compiling will say what is wrong with it
        return None
    return digest.hexdigest()


def read(key: str | None, allocate: Callable[[int], Any] = bytearray) -> list[Any] | None:
    """The parts of an entry, each in the memory that `allocate` gives for its number of bytes."""
    if key is None or (home := folder()) is None:
        return None
    path = home / f"{key}.lstmc"
    try:
        with open(path, "rb", opener=_open_without_waiting) as file:
            if not _is_trusted(status := os.fstat(file.fileno())) or status.st_size > MOST_BYTES:
                return None
            digest, lengths = file.read(_DIGEST_BYTES), file.readline()
            if sum(sizes := [abs(int(length)) for length in lengths.split()]) > status.st_size:
                return None
            for part in (parts := list(map(allocate, sizes))):
                file.readinto(part)
    except (OSError, ValueError, OverflowError, MemoryError):
        return None
    if digest != _checksum(key, [lengths, *parts]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used goes first
    return parts


def write(key: str | None, parts: Sequence[bytes | memoryview]) -> None:
    pieces = [b" ".join(b"%d" % len(part) for part in parts) + b"\n", *parts]
    if key is None or (home := folder()) is None or sum(map(len, pieces)) > LARGEST_ENTRY:
        return
    draft = home / f"{key}.lstmc.{os.urandom(8).hex()}"
    try:
        with contextlib.suppress(OSError, ValueError):
            home.mkdir(0o700, parents=True, exist_ok=True)
            with open(draft, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                file.writelines([_checksum(key, pieces), *pieces])
            draft.replace(home / f"{key}.lstmc")
            _trim(home)
    finally:
        with contextlib.suppress(OSError, ValueError):
            draft.unlink()


def entries(home: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Only lstmc's own files, since the folder may be one that holds others."""
    with contextlib.suppress(OSError, ValueError):
        for name in filter(_OWN_FILE.fullmatch, os.listdir(home)):
            with contextlib.suppress(OSError):  # another process has just removed it
                yield home / name, (home / name).lstat()


def clear(home: Path) -> None:
    for path, _ in entries(home):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise Error(f"cannot remove '{path}': {error.strerror}; check who owns the cache's folder") from None


def _trim(home: Path) -> None:
    total = 0
    for path, status in sorted(entries(home), key=lambda entry: -entry[1].st_mtime_ns):
        if (total := total + status.st_size) > MOST_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags if sys.platform == "win32" else flags | os.O_NONBLOCK)


def _is_trusted(status: os.stat_result) -> bool:
    is_private = sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
    return is_private and stat.S_ISREG(status.st_mode)


def _checksum(key: str, pieces: Sequence[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256(key.encode())
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


@functools.cache
def _installation() -> bytes:
    """A checkout changes without a new version, so each source file's size and time count too."""
    package = sys.modules["lstmc"]
    stamps = sorted(_source_stamps(package.__path__[0]))
    return repr((package.__version__, sys.version_info[:2], stamps)).encode()


def _source_stamps(home: str) -> Iterator[tuple[str, int, int]]:
    for entry in list(os.scandir(home)):
        if entry.name.endswith((".py", ".lark")):
            yield entry.name, entry.stat().st_size, entry.stat().st_mtime_ns
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _source_stamps(entry.path)
