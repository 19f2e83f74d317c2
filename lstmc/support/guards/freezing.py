"""An array that is too large to compare before each call is made read-only, for as long as a trace needs it."""

from __future__ import annotations

import contextlib
import gc
import inspect
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Freeze:
    """Keeps an array and its views read-only, until the last reference to this object goes."""

    def __init__(self, owner: NDArray[Any]) -> None:
        self._owner = owner  # so that its id stays its own
        self._frozen: list[weakref.ref[NDArray[Any]]] = []
        weakref.finalize(self, _thaw, self._frozen)

    def add(self, array: NDArray[Any]) -> None:
        if array.flags.writeable:
            array.flags.writeable = False
            self._frozen.append(weakref.ref(array))


_freezes: weakref.WeakValueDictionary[int, Freeze] = weakref.WeakValueDictionary()  # by the id of the owner


def freeze(arrays: Iterable[NDArray[Any]]) -> list[Freeze]:
    """Make `arrays` read-only, with their bases and every other view of those."""
    freezes: dict[int, Freeze] = {}
    writable = []
    for array in arrays:
        owner = owner_of(array)
        freezes[id(owner)] = _freezes.setdefault(id(owner), Freeze(owner))
        writable += [x for x in (owner, array) if x.flags.writeable]
    if writable:
        # A view keeps the flag that it was made with, and an array has no list of its views.
        for array in (*writable, *_live_arrays()):
            if found := freezes.get(id(owner_of(array))):
                found.add(array)
    return list(freezes.values())


def owner_of(array: NDArray[Any]) -> NDArray[Any]:
    """The last array in the chain of bases. `as_strided` puts an object that is no array into the chain."""
    owner, base = array, array.base
    while base is not None:
        owner = base if isinstance(base, np.ndarray) else owner
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    return owner


def tensors_over(arrays: Sequence[NDArray[Any]]) -> list[Any]:
    """The PyTorch tensors that start in the memory of `arrays`, as after `from_numpy`. They ignore NumPy's flag."""
    if not arrays or (torch := sys.modules.get("torch")) is None:
        return []
    owners, kinds = list(map(owner_of, arrays)), {torch.Tensor, torch.nn.Parameter}
    spans, objects, found = [(x.ctypes.data, x.nbytes) for x in owners], gc.get_objects(), []
    for tensor in compress(objects, map(kinds.__contains__, map(type, objects))):
        with contextlib.suppress(RuntimeError):  # it has no memory of its own
            if not tensor.is_inference() and any(0 <= tensor.data_ptr() - start < size for start, size in spans):
                found.append(tensor)
    return found


def _thaw(frozen: list[weakref.ref[NDArray[Any]]]) -> None:
    """The owner comes first, since a view of a read-only array cannot be made writable."""
    for reference in frozen:
        if (array := reference()) is not None:
            with contextlib.suppress(ValueError):  # NumPy refuses where it cannot tell that the memory is writable
                array.flags.writeable = True


def _live_arrays() -> Iterator[NDArray[Any]]:
    """The collector tracks no arrays, no running frames, and no dicts or tuples that hold only untracked objects."""
    found = gc.get_referents(*gc.get_objects())
    for top in sys._current_frames().values():
        frame: FrameType | None = top
        while frame:
            found += _local_values(frame)
            frame = frame.f_back
    while found:
        kinds = list(map(type, found))
        arrays = {kind for kind in set(kinds) if issubclass(kind, np.ndarray)}
        yield from compress(found, map(arrays.__contains__, kinds))
        containers = compress(found, map({dict, tuple}.__contains__, kinds))
        found = gc.get_referents(*[x for x in containers if not gc.is_tracked(x)])


def _local_values(frame: FrameType) -> list[Any]:
    if frame.f_globals is globals():
        return []
    variables = frame.f_locals
    values = list(variables.values())
    # Before Python 3.13 a function's frame keeps this copy, which would keep deleted variables alive. It is emptied,
    # unless a debugger or a caller of `locals()` has it too.
    is_copy = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and frame.f_trace is None and sys.getrefcount(variables) <= 3:
        variables.clear()
    return values
