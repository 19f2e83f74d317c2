"""Which of the user's code has run, and which line of it an operator or an error comes from."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from lstmc.support.guards import Recording

# The functions that have been seen to run within any module. One record serves all, as it may well hold too many.
RECORDING = Recording()

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<")
PACKERS = ("torch.nn.modules.rnn", "torch.nn.utils.rnn")  # the modules that may look inside a packed sequence


def current_line() -> str:
    own = (frame for frame in _frames() if not frame.f_code.co_filename.startswith(_LIBRARIES))
    return user_line((frame.f_code.co_filename, frame.f_lineno) for frame in itertools.islice(own, 1))


def calling_module() -> str:
    """The name of the Python module whose call of PyTorch one of our modes is handling."""
    return str(calling_frame().f_globals.get("__name__"))


def calling_frame() -> FrameType:
    return next(frame for frame in _frames() if not str(frame.f_globals.get("__name__")).startswith("lstmc."))


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        yield frame


def user_line(frames: Iterable[tuple[str, Any]]) -> str:
    """The innermost of these (file, line) pairs that is neither PyTorch's nor ours."""
    own = [f"{os.path.basename(file)}:{line}" for file, line in frames if not file.startswith(_LIBRARIES)]
    return own[-1] if own else "forward"
