"""`x.at[index]`, and the arrays that have it outside a trace."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

# Every operation, under NumPy's name for it. They are written in terms of traced values, so those find them late.
OPERATIONS: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class At:
    _array: Any

    def __getitem__(self, key: Any) -> Selection:
        return Selection(self._array, key)


@dataclass(frozen=True)
class Selection:
    """The elements that `x.at[index]` selects.

    Each method gives a new array. Compiled code updates the old one in place where nothing else reads it.
    """

    _array: Any
    _key: Any

    def set(self, values: Any) -> Any:
        """Of two values for one element, the later wins."""
        return OPERATIONS["updated"](self._array, self._key, values, add=False)

    def add(self, values: Any) -> Any:
        """An element that is selected twice gains twice."""
        return OPERATIONS["updated"](self._array, self._key, values, add=True)


class EagerArray(np.ndarray):
    """What operations give outside a trace: NumPy's array in all but `at`, so that one function runs both ways."""

    at = property(At)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar or array.ndim == 0 else array.view(EagerArray)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))
