"""Shapes and constants, as people type them on a command line."""

from __future__ import annotations

import ast
import os
import re
from pathlib import Path
from typing import Any

from lstmc.errors import Error
from lstmc.frontend.weights.array_files import read_arrays
from lstmc.ir.shapes import dims

# An x separates sizes only beside a digit or between capitals, so that `max_len` stays one name.
_TIMES = re.compile(
    r"(?<=\d)\s*[xX]\s*(?=\w)|(?<=\w)\s*x\s*(?=\d)|(?<=[A-Z])x(?=[A-Z])|\s+x\s+|\N{MULTIPLICATION SIGN}"
)
_SPACE = re.compile(r"(?<=\w)\s+(?=\w)")


def parse_shape(name: str, text: str) -> tuple[dims.Dim, ...]:
    """`B,576`, `1x576`, `[1, 576]` or `(1, 576)`. A scalar's shape is `[]`."""
    bare = text[1:-1].strip() if re.fullmatch(r"\[.*\]|\([^()]*\)", text) else text
    parts = bare.removesuffix(",").split(",") if "," in bare else _SPACE.sub(",", _TIMES.sub(",", bare)).split(",")
    try:
        shape = tuple(dims.as_dim(part.strip().strip("'\"")) for part in parts) if bare else ()
        if not any(isinstance(size, int) and size < 0 for size in shape):
            return shape
    except Error:
        pass
    raise Error(f"--shape {name}={text} is not a shape; give each axis a number or a name, as in {name}=B,576")


def parse_constant(name: str, text: str) -> Any:
    """A number, a flag, None or a nested list; or the array in a .npy file, or the one of that name in a .npz file."""
    if text.lower().endswith((".npy", ".npz")):
        content = read_arrays(Path(os.path.expanduser(text)))
        if isinstance(content, dict) and name not in content:
            raise Error(f"--constant {name}={text}: that file has no array named {name!r}")
        return content[name] if isinstance(content, dict) else content
    try:
        python = re.sub(r"\b(true|false|none)\b", lambda flag: flag[0].title(), text.lower())
        # A bare 1,5 could be a list or a decimal comma.
        if not isinstance(value := ast.literal_eval(python), tuple) or text.startswith("("):
            return value
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text.lower().lstrip("+-") in ("inf", "nan") and len(text) <= len("-inf"):
            return float(text)
    raise Error(f"--constant {name}={text} is not a value; write 16000, 0.5, true, None, [1, 2] or a .npy file")
