"""Reading and writing users' files, with failures that name the cause."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

from lstmc.errors import Error

PathLike = str | os.PathLike[str]

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")
WEIGHTS_SUFFIXES = (".safetensors", ".npz", *TORCH_SUFFIXES)
KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
AMPLIFIER_SUFFIXES = (".nam", ".json", ".aidax")

_LFS_POINTER = b"version https://git-lfs"

_files_read: ContextVar[dict[Path, str] | None] = ContextVar("files_read", default=None)


@contextlib.contextmanager
def files_read() -> Iterator[dict[Path, str]]:
    """Collects each file that is read meanwhile, with its digest just before."""
    files: dict[Path, str] = {}
    token = _files_read.set(files)
    try:
        yield files
    finally:
        _files_read.reset(token)


def note_reading(path: Path) -> None:
    """Whatever reads part of a model other than by `read_bytes` must call this first, or the cache may go stale."""
    if (files := _files_read.get()) is not None and path not in files:
        files[path] = file_digest(path)


def file_digest(path: Path) -> str:
    """Empty for what is missing, and for a pipe or a device, which can be read only once."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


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


def write_atomically(contents: Mapping[Path, bytes]) -> None:
    """Write files that belong together. None appears until all are complete, and each keeps its permissions."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            if path.is_dir():
                raise Error(f"cannot write '{path}': it is a folder; give a file name")
            if path.exists() and not path.is_file():
                # Renaming over a device or a pipe, such as /dev/stdout, would replace it.
                path.write_bytes(content)
                continue
            target = Path(os.path.realpath(path))
            drafts[target] = target.with_name(f".{os.urandom(8).hex()}.part")
            with drafts[target].open("xb") as file:
                with contextlib.suppress(OSError):  # there may be no earlier file, or no permissions on this disk
                    shutil.copymode(target, drafts[target])
                file.write(content)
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


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).lower()
