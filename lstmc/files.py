"""Reading and writing users' files, with failures that name the cause."""

from __future__ import annotations

import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from lstmc.errors import Error

PathLike = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs"


def read_bytes(path: PathLike, what: str) -> bytes:
    """The content of a file that should hold `what`, such as "an ONNX model"."""
    try:
        content = Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {what} from '{path}': {_reason(error)}") from None
    if not content:
        raise Error(f"'{path}' is empty, but should hold {what}; copy or download it again")
    if content.startswith(_LFS_POINTER):
        raise Error(f"'{path}' is a Git LFS pointer, not {what}; run `git lfs pull` to fetch the real file")
    return content


def write_atomically(contents: Mapping[Path, bytes], *, mode: int = 0o666) -> None:
    """Write files that belong together. None appears until all are complete."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            if path.is_dir():
                raise Error(f"cannot write '{path}': it is a folder; give a file name")
            if path.exists() and not path.is_file():
                # Renaming over a device or a pipe, such as /dev/stdout, would replace it.
                path.write_bytes(content)
                continue
            target = path.resolve()
            drafts[target] = target.with_name(f".{secrets.token_hex(8)}.part")
            with open(drafts[target], "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(content)
        for path, draft in drafts.items():
            draft.replace(path)
    except (OSError, ValueError) as error:
        raise Error(f"cannot write '{path}': {_reason(error)}") from None
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).lower()
