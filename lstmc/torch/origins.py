"""Which of the user's code has run, and which line of it an operator or an error comes from."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from types import FrameType
from typing import Any

import torch

from lstmc.support.guards import Recording

# The functions that have been seen to run within any module. One record serves all, as it may well hold too many.
RECORDING = Recording()

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_OURS, os.path.dirname(torch.__file__) + os.sep, "<")
PACKERS = ("torch.nn.modules.rnn", "torch.nn.utils.rnn")  # the modules that may look inside a packed sequence


def current_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return _line(frame.f_code.co_filename, frame.f_lineno) if frame else "forward"


def calling_module() -> str:
    """The name of the Python module whose call of PyTorch one of our modes is handling."""
    return str(calling_frame().f_globals.get("__name__"))


def is_traced() -> bool:
    """A trace skips the reads in `torch.distributions`, those of packed sequences, and those that format a log."""
    return (name := calling_module()) != "logging" and not name.startswith(("torch.distributions", *PACKERS))


def calling_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame


def line_of(error: Exception) -> str:
    """The innermost line in the error's traceback that is neither PyTorch's nor ours."""
    own = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(_LIBRARIES)]
    return _line(own[-1].filename, own[-1].lineno) if own else "forward"


@functools.lru_cache(maxsize=4096)
def _line(file: str, number: Any) -> str:
    return f"{os.path.basename(file)}:{number}"
