"""Calls to native code, wherever it came from. Nothing here needs LLVM."""

from __future__ import annotations

import array
import ctypes
from collections.abc import Callable, Sequence

from lstmc.backend.target import ALIGNMENT
from lstmc.ir.types import Array

_MEASURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 5)

# `(inputs and then outputs, workspace)` to the status. The workspace is used from its first aligned byte.
Runner = Callable[[Sequence[Array], Array], int]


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

    def runner(self, sizes: Sequence[int], team: Array | None = None) -> Runner:
        """What calls the entry. It is valid while this object and `team` live."""
        entry, parameters, weights = self._entry, _words([*sizes, *self.flags]), self.weights_address
        workers = None if team is None else _address(team)

        def run(arrays: Sequence[Array], workspace: Array) -> int:
            table, aligned = array.array("q", map(_address, arrays)), _address(workspace) + ALIGNMENT - 1 & -ALIGNMENT
            return int(entry(table.buffer_info()[0], parameters, weights, aligned, workers))

        return run


def _address(block: Array) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(block))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # it is read-only, empty or bfloat16, and takes three times as long
        return block.ctypes.data


def _words(numbers: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(numbers))(*numbers)
