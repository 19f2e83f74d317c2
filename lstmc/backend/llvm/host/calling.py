"""Calls to native code, wherever it came from. Nothing here needs LLVM."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from lstmc.backend.target import ALIGNMENT
from lstmc.ir.types import Array

_MEASURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 5)


def keep_for_ever(*things: object) -> None:
    """For what native code points to, and may still use while the interpreter is shutting down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(things))


class LoadedCode:
    """The addresses of a program's two functions and its weights, and of a copy of `shortcut`'s function, or 0.

    `flags` are constant integers that the functions take after the sizes.
    """

    def __init__(
        self, entry: int, measure: int, weights: int, shortcut: int, derived_sizes: int, flags: Sequence[int] = ()
    ) -> None:
        self.flags = flags
        self.entry, self.measure, self.weights_address, self.shortcut = entry, measure, weights, shortcut
        self._measure, self._entry, self._derived_sizes = _MEASURE(measure), _ENTRY(entry), derived_sizes

    def workspace_size(self, sizes: Sequence[int]) -> int | None:
        """Return the bytes of workspace that these sizes need, or None if they are too large."""
        size: int = self._measure(_words([*sizes, *self.flags]), (ctypes.c_int64 * self._derived_sizes)())
        return size if size >= 0 else None

    def team(self, threads: int) -> Array | None:
        """What the entry needs to share its work among threads. Exported code never does."""
        return None

    def run(self, arrays: Sequence[Array], sizes: Sequence[int], workspace: Array, team: Array | None) -> int:
        """Calls the entry on the inputs and outputs, and gives its status. It skips to an aligned byte of workspace."""
        table, aligned = _words([x.ctypes.data for x in arrays]), workspace.ctypes.data + ALIGNMENT - 1 & -ALIGNMENT
        workers = None if team is None else team.ctypes.data
        return int(self._entry(table, _words([*sizes, *self.flags]), self.weights_address, aligned, workers))


def _words(numbers: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(numbers))(*numbers)
