"""Which traced values would share memory as NumPy arrays, so that `a += x` is refused where NumPy would differ.

In a trace, `a += x` gives `a` a new value and changes nothing else. NumPy also changes every other name for those
elements. The two agree as long as none of the others is read again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lstmc.errors import Error
from lstmc.ir.shapes.dims import Shape
from lstmc.ir.types import Array

_ANY_SIZE = 1024  # stands for a dynamic one


@dataclass(eq=False)
class Memory:
    """That of one array, and of all its views. `updates` holds the place of each value that was written into it."""

    shape: Shape
    updates: list[Place] = field(default_factory=list)

    def stand_in(self) -> Array:
        """Its pages are never touched."""
        return np.empty([size if isinstance(size, int) else _ANY_SIZE for size in self.shape], np.uint8)


@dataclass(eq=False)
class Place:
    """Where a traced value would lie. NumPy is asked what `views` share only after an update."""

    memory: Memory
    views: tuple[Callable[[Array], Array], ...] = ()
    age: int = 0  # how many of the updates the value has taken in
    is_read: bool = False

    def viewed(self, view: Callable[[Array], Array]) -> Place:
        self.is_read = True
        return Place(self.memory, (*self.views, view), self.age)

    def updated(self) -> Place:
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
        try:
            whole = self.memory.stand_in()
            return np.shares_memory(self._within(whole), other._within(whole))
        except (Error, ValueError, IndexError, MemoryError):  # a view depends on a dynamic size
            return True

    def _within(self, array: Array) -> Array:
        for view in self.views:
            array = view(array)
        return array
