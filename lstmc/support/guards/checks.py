"""One guard, the guards for an array, and the quick check of many."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from lstmc.errors import Error
from lstmc.support.guards.pages import Pages, page_faults
from lstmc.support.limits import MAX_COMPARED_BYTES

# To compare 32 KiB takes about as long as to ask the kernel whether they were written.
_LEAST_WATCHED_BYTES = max(32 * 1024, 4 * mmap.PAGESIZE)
_FEWEST_COMPARED_AT_ONCE = 6

SCALARS = (int, float, complex, str, bytes, np.generic, type(None))
MISSING: Any = object()
_CODE = (ModuleType, FunctionType, BuiltinFunctionType, type, np.ufunc, type(np.sum))


@dataclass(frozen=True, eq=False)
class Guard:
    """It holds while `read()` gives `expected`: the same object, or with `by_value` an equal one."""

    read: Callable[[], Any]
    expected: Any
    by_value: bool = False
    needs_fault: bool = False  # whether it is sure to go on holding until the next page fault

    def code_lookup(self) -> tuple[Any, ...]:
        """The arguments of `dict.get`, if that is the read, and it gives code or nothing, for which `==` is `is`."""
        is_code = self.expected is MISSING or issubclass(type(self.expected), _CODE)
        return self.read.args if is_code and isinstance(self.read, partial) and self.read.func is dict.get else ()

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


# For what lies outside the process, such as a database. Only to trace again shows whether that has changed.
NEVER_HOLDS = Guard(bool, True)


class Guards:
    """Many guards."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        listed = list(guards)
        # Most guards are on the names of functions and modules, and one comparison of two lists checks them all.
        names = {guard: lookup for guard in listed if (lookup := guard.code_lookup())}
        names = names if len(names) >= _FEWEST_COMPARED_AT_ONCE else {}
        self._lookups, self._found = list(names.values()), [guard.expected for guard in names]
        self._checks = [(x.read, x.expected, x) for x in listed if not x.needs_fault and x not in names]
        self._after_faults = [guard for guard in listed if guard.needs_fault]
        self._faults: object = None  # the count at which those last held

    def __len__(self) -> int:
        return len(self._checks) + len(self._lookups) + len(self._after_faults)

    def hold(self) -> bool:
        """Whether nothing has changed. The usual case calls only built-in functions."""
        try:
            if self._lookups and [*starmap(dict.get, self._lookups)] != self._found:
                return False
            for read, expected, guard in self._checks:
                if (found := read()) is not expected and not (found == expected if guard.by_value else guard.holds()):
                    return False
        except Exception:  # as in `Guard.holds`
            return False
        if self._after_faults and (faults := page_faults()) != self._faults:
            if not all(guard.holds() for guard in self._after_faults):
                return False
            self._faults = faults
        return True


def equal_to_now(read: Callable[..., Any], *args: Any) -> Guard:
    return Guard(partial(read, *args), read(*args), by_value=True)


def content_guard(array: NDArray[Any]) -> Guard:
    """Compares the whole of an array with a copy."""
    if array.flags.forc and array.size and not array.dtype.hasobject:
        memory = array.ravel("K").view(np.uint8).data
        return Guard(partial(bytes(memory).startswith, memory), True)  # a memcmp with no copy
    return equal_to_now(array.tobytes)


def content_guards(array: NDArray[Any]) -> list[Guard]:
    """Of a large array, only the ends are compared, since they share their pages with other objects."""
    if array.nbytes > _LEAST_WATCHED_BYTES and (memory := _memory_of(array)).size > _LEAST_WATCHED_BYTES:
        first, last = -memory.ctypes.data % mmap.PAGESIZE, (memory.ctypes.data + memory.size) % mmap.PAGESIZE
        head, middle, tail = np.split(memory, [first, memory.size - last])
        if pages := Pages.watching(middle):
            watch = Guard(pages.digest, pages.digest(), by_value=True, needs_fault=True)
            return [content_guard(head), watch, content_guard(tail)]
    if 0 in array.strides and array.size:  # a broadcast repeats a few elements
        array = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    _check_size(array.nbytes, f"an array of shape {array.shape}")
    return [content_guard(array)]


def buffer_guard(buffer: Any) -> Guard:
    """It keeps no view of the buffer, which would stop a memory map from being closed."""
    with memoryview(buffer) as view:
        _check_size(view.nbytes, f"a buffer of {view.nbytes} bytes")
        return Guard(partial(view.tobytes().startswith, buffer), True)


def _check_size(size: int, what: str) -> None:
    if size > MAX_COMPARED_BYTES:
        raise Error(
            f"the function closes over {what}, which is too large to compare before each call, and the system cannot "
            "report writes to it; pass it as an argument, or close over a copy of the part that is needed"
        )


def _memory_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    """The bytes from the array's lowest address to its highest."""
    low, high = byte_bounds(array)
    interface = {"version": 3, "typestr": "|u1", "shape": (high - low,), "data": (low, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
