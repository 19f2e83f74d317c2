"""One guard, the guards for an array, and the quick check of many."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lstmc.support.guards.freezing import freeze, tensors_over

# Comparing this many bytes takes about a microsecond.
MAX_COMPARED_BYTES = 32 * 1024
_SAMPLES = 16

SCALARS = (int, float, complex, str, bytes, np.generic, type(None))


@dataclass(frozen=True, eq=False)
class Guard:
    """It holds while `read()` gives `expected`: the same object, or with `by_value` an equal one."""

    read: Callable[[], Any]
    expected: Any
    by_value: bool = False
    frozen: NDArray[Any] | None = None  # an array that must be read-only, as `read` sees only a part of it

    def holds(self) -> bool:
        try:
            found = self.read()
            if self.by_value:
                return bool(found == self.expected)
        except Exception:  # what was read is gone, or has become something that cannot be compared
            return False
        # The text tells 0.0 from -0.0, and finds a NaN equal to itself.
        is_scalar = type(found) is type(self.expected) and isinstance(found, SCALARS)
        return found is self.expected or (is_scalar and repr(found) == repr(self.expected))


class Guards:
    """Many guards. While this object lives, the large arrays among them are read-only."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = list(guards)
        frozen = [x.frozen for x in self._guards if x.frozen is not None]
        self._freezes = freeze(frozen)
        self._guards += [Guard(partial(attrgetter("flags.writeable"), array), False) for array in frozen]
        self._guards += [equal_to_now(getattr, tensor, "_version") for tensor in tensors_over(frozen)]
        self._checks = [(guard.read, guard.expected, guard) for guard in self._guards]

    def __len__(self) -> int:
        return len(self._guards)

    def hold(self) -> bool:
        """Whether nothing has changed. The usual case calls only built-in functions."""
        try:
            for read, expected, guard in self._checks:
                if (found := read()) is not expected and not (found == expected if guard.by_value else guard.holds()):
                    return False
        except Exception:  # as in `Guard.holds`
            return False
        return True


def equal_to_now(read: Callable[..., Any], *args: Any) -> Guard:
    return Guard(partial(read, *args), read(*args), by_value=True)


def content_guard(array: NDArray[Any], *, may_freeze: bool = True, max_bytes: float = MAX_COMPARED_BYTES) -> Guard:
    """A small array is compared with a copy. A large one is frozen, which stops NumPy from writing to it.

    Another library that shares its memory ignores the flag, so a few elements are compared as well.
    """
    plain = np.asarray(array)
    if plain.nbytes > max_bytes:
        sample = plain.ravel("K") if plain.flags.forc else plain
        # An odd step meets different columns of a matrix whose width is a power of two.
        sample = sample[tuple(slice(None, None, n // _SAMPLES | 1) for n in sample.shape)]
        return Guard(sample.tobytes, sample.tobytes(), by_value=True, frozen=array if may_freeze else None)
    if plain.flags.forc and plain.size and not plain.dtype.hasobject:
        memory = plain.ravel("K").view(np.uint8).data
        return Guard(partial(bytes(memory).startswith, memory), True)  # a memcmp with no copy
    return equal_to_now(plain.tobytes)
