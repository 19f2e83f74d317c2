"""Which line of the user's code an operator or an error comes from."""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Iterable
from typing import Any

import torch
import torch.fx.traceback

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<")


def noting(line: str) -> Any:
    """Mark the operators traced within this block. The exporter's own record skips functions not named `forward`."""
    return torch.fx.traceback.annotate({"line": line})


def current_line() -> str:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe())]
    return user_line(reversed(frames))


def source_line(node: torch.fx.Node) -> str:
    return str(node.meta.get("custom", {}).get("line", ""))


def user_line(frames: Iterable[tuple[str, Any]]) -> str:
    """The innermost of these (file, line) pairs that is neither PyTorch's nor ours."""
    own = [f"{os.path.basename(file)}:{line}" for file, line in frames if not file.startswith(_LIBRARIES)]
    return own[-1] if own else "forward"
