"""Which traced values would share memory as NumPy arrays, so that `a += x` is refused where NumPy would differ.

In a trace, `a += x` gives `a` a new value and changes nothing else. NumPy also changes every other name for those
elements. The two agree as long as none of the others is read again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.tracing.frames import TraceFrame
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.ir.types import Array

# Views of dynamic sizes are tried at these. The first is the one that every view must allow.
_SIZES = (120, 1, 2, 3, 8)


def stand_in(dim: Dim, size: int) -> int:
    return dims.evaluate(dim, dict.fromkeys(dims.symbols(dim), size))


@dataclass(eq=False)
class Storage:
    """The memory that an array shares with its views. `updates` holds the place of each value written into it."""

    shape: Shape
    frame: TraceFrame
    updates: list[Place] = field(default_factory=list)


@dataclass(eq=False)
class Place:
    """Where a traced value would lie. NumPy is asked what `views` share only after an update."""

    memory: Storage
    views: tuple[Callable[..., Array], ...] = ()
    age: int = 0  # how many of the updates the value has taken in
    is_read: bool = False

    def viewed(self, view: Callable[..., Array]) -> Place:
        self.is_read = True
        return Place(self.memory, (*self.views, view), self.age)

    def updated(self, frame: TraceFrame) -> Place:
        if self.memory.shape and frame.repeats_within(self.memory.frame):
            raise Error("a step of a loop updates in place an array from outside it; make that array part of the carry")
        self.memory.updates.append(place := Place(self.memory, self.views, len(self.memory.updates) + 1))
        return place

    def read(self) -> None:
        if self.memory.shape and any(map(self.overlaps, self.memory.updates[self.age :])):
            raise Error(
                "this array was updated in place under another name or through a view, as by `w -= x` in a loop over "
                "a dict's values, and tracing cannot follow that; assign the result, as in `d[k] = d[k] - x`"
            )
        self.age, self.is_read = len(self.memory.updates), True

    def overlaps(self, other: Place) -> bool:
        for size in _SIZES:
            try:
                whole = np.empty([stand_in(dim, size) for dim in self.memory.shape], np.uint8)  # never touched
                if np.shares_memory(self._within(whole, size), other._within(whole, size)):
                    return True
            except (Error, ValueError, IndexError, MemoryError):  # as for a view by a traced index
                if size == _SIZES[0]:
                    return True
        return False

    def _within(self, array: Array, size: int) -> Array:
        for view in self.views:
            array = view(array, size)
        return array
