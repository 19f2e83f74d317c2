"""Reading and writing users' files, with failures that name the cause."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Mapping
from contextvars import Context, ContextVar
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lstmc.errors import Error
from lstmc.support.concurrency import setting

PathLike = str | os.PathLike[str]

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")
WEIGHTS_SUFFIXES = (".safetensors", ".npz", *TORCH_SUFFIXES)
KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
TFLITE_SUFFIXES = (".tflite", ".lite")
AMPLIFIER_SUFFIXES = (".nam", ".json", ".aidax")

_LFS_POINTER = b"version https://git-lfs"

_files_read: ContextVar[dict[Path, str] | None] = ContextVar("files_read", default=None)
_protected: ContextVar[dict[tuple[int, int], Path] | None] = ContextVar("protected", default=None)


class SideFile(NamedTuple):
    """The content for a path that the user did not name. `is_ours` tells whether lstmc wrote a file that is there."""

    content: bytes
    is_ours: Callable[[Path], bool]


def protecting_files_read() -> contextlib.AbstractContextManager[object]:
    """Makes `write_atomically` refuse any file that has been read meanwhile, under whatever name."""
    return setting(_protected, {})


def files_read() -> contextlib.AbstractContextManager[dict[Path, str]]:
    """Collects each file that is read meanwhile, with its digest just before."""
    return setting(_files_read, {})


def note_reading(path: Path) -> None:
    """Call this before reading other than by `read_bytes`, or the cache may go stale and a command replace the file."""
    if (protected := _protected.get()) is not None and (identity := _identity(path)):
        protected.setdefault(identity, path)
    if (files := _files_read.get()) is not None and path not in files:
        files[path] = file_digest(path)


def file_digest(path: Path) -> str:
    """Empty for what is missing, and for a pipe or a device, which can be read only once."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def as_path(path: object, what: str) -> Path:
    """An argument that should be the path of `what`, such as "a library"."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected the path of {what}, but found {type(path).__name__}")
    return Path(os.fsdecode(path))


def read_bytes(path: PathLike, what: str) -> bytes:
    """The content of a file that should hold `what`, such as "an ONNX model"."""
    note_reading(Path(path))
    try:
        content = Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {what} from '{path}': {_reason(error)}") from None
    if not content:
        raise Error(f"'{path}' is empty, but should hold {what}; copy or download it again")
    if content.startswith(_LFS_POINTER):
        raise Error(f"'{path}' is a Git LFS pointer, not {what}; run `git lfs pull` to fetch the real file")
    return content


def refuse_files_read(*paths: Path | None) -> None:
    """Raises if any of these is protected. A command calls it before long work, as writing would fail only after."""
    protected = _protected.get() or {}
    for path in filter(None, paths):
        if (identity := _identity(path)) and identity in protected:
            raise Error(
                f"'{path}' would overwrite the model or an input: '{protected[identity]}', which this command reads; "
                "give the output another name"
            )


def write_atomically(contents: Mapping[Path, bytes | SideFile | Callable[[BinaryIO], None]]) -> None:
    """Write files that belong together. None appears until all are complete, and each keeps its permissions.

    A function in place of a file's content writes it, in as many pieces as it likes.
    """
    refuse_files_read(*contents)
    drafts: dict[Path, Path] = {}
    try:
        for path, given in contents.items():
            if path.is_dir():
                raise Error(f"cannot write '{path}': it is a folder; give a file name")
            if isinstance(given, SideFile) and path.exists():
                _refuse_users_file(path, given)
            content = given.content if isinstance(given, SideFile) else given
            if path.exists() and not path.is_file():
                # Renaming over a device or a pipe, such as /dev/stdout, would replace it.
                with path.open("wb") as file:
                    content(file) if callable(content) else file.write(content)
                continue
            target = Path(os.path.realpath(path))
            if target in drafts:
                raise Error(f"cannot write '{path}': a link makes it one file with another output; remove the link")
            drafts[target] = target.with_name(f".{os.urandom(8).hex()}.part")
            with drafts[target].open("xb") as file:
                with contextlib.suppress(OSError):  # there may be no earlier file, or no permissions on this disk
                    shutil.copymode(target, drafts[target])
                content(file) if callable(content) else file.write(content)
        try:
            for path, draft in drafts.items():
                draft.replace(path)
        except KeyboardInterrupt:
            # To stop between two renames would pair new code with an old header, or a graph with other weights.
            for path, draft in drafts.items():
                if draft.exists():
                    draft.replace(path)
            raise
    except (OSError, ValueError) as error:
        raise Error(f"cannot write '{path}': {_reason(error)}") from None
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError, ValueError):
                draft.unlink()


def _refuse_users_file(path: Path, new: SideFile) -> None:
    with contextlib.suppress(Error):
        # In an empty context, what is read to recognise the file does not count as an input.
        if path.is_file() and Context().run(new.is_ours, path):
            return
    raise Error(
        f"the output would overwrite '{path}', which is not a file that lstmc wrote there; "
        "move that file away, or give the output another name"
    )


def _identity(path: Path) -> tuple[int, int] | None:
    """The device and the inode of a regular file, which all its names and links share."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            status = path.stat()
            return status.st_dev, status.st_ino
    return None


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).lower()
