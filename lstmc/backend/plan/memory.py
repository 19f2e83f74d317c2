"""Gives every buffer its place: constants in one block of weights, and temporaries in slots of one workspace."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lstmc.backend.plan.kernels import Loop, Step, kernels_in
from lstmc.backend.plan.views import Buffer, Space
from lstmc.ir.shapes import bounds
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import Array

ALIGNMENT = 64

# Bytes between buffers that different threads write. Any nearer, and one core's prefetcher takes the other's lines.
THREAD_GAP = 2048


def aligned_bytes(size: int, alignment: int = ALIGNMENT) -> Array:
    block = np.empty(size + alignment, np.uint8)
    skip = -block.ctypes.data % alignment
    return block[skip : skip + size]


@dataclass(frozen=True)
class Weights:
    offsets: dict[Buffer, int]
    size: int

    @classmethod
    def of(cls, steps: Sequence[Step]) -> Weights:
        """In order of use, so that a call reads through memory from start to end."""
        offsets: dict[Buffer, int] = {}
        size = 0
        for buffer in (view.buffer for kernel in kernels_in(steps) for view in kernel.reads):
            if buffer.data is not None and buffer not in offsets:
                offsets[buffer] = size
                size += _rounded(buffer.data.nbytes)
        return cls(offsets, size)

    def fill(self, block: Array) -> Array:
        """Write the weights into `size` bytes."""
        for buffer, offset in self.offsets.items():
            assert buffer.data is not None
            end = offset + buffer.data.nbytes
            block[offset:end] = buffer.data.view(np.uint8)
            block[end : _rounded(end)] = 0
        return block


@dataclass(eq=False)
class Slot:
    """Holds buffers that are never live together. It is as large as the largest of `sizes`, in bytes."""

    sizes: list[Dim]
    buffers: list[Buffer] = field(default_factory=list)


def assign_slots(steps: Sequence[Step], limits: Mapping[str, Dim]) -> list[Slot]:
    """Slots of fixed size come first, so that their offsets are constants. `limits` bound the sizes from data."""
    events = sorted(
        (time, is_end, number, buffer)
        for number, (buffer, interval) in enumerate(_live_intervals(steps).items())
        for is_end, time in enumerate(interval)
    )
    slots: dict[Buffer, Slot] = {}
    free = _FreeSlots()
    shared_loops = [step for step in steps if isinstance(step, Loop) and step.threads != 1]
    kept_apart = {view.buffer for kernel in kernels_in(shared_loops) for view in kernel.writes}
    for _, is_end, _, buffer in events:
        if is_end:
            free.release(slots[buffer])
            continue
        # An increasing bound, so that a workspace for the largest sizes serves all smaller ones.
        size = bounds.increasing_bound(bounds.upper_bound(buffer.size, limits)) * buffer.dtype.itemsize
        size += THREAD_GAP * (buffer in kept_apart)
        slots[buffer] = free.take(_rounded(size) if isinstance(size, int) else size)
        slots[buffer].buffers.append(buffer)
    return sorted(dict.fromkeys(slots.values()), key=lambda slot: not isinstance(slot.sizes[0], int))


class _FreeSlots:
    def __init__(self) -> None:
        self._by_size: dict[Dim, list[Slot]] = defaultdict(list)
        self._fixed_sizes: list[int] = []

    def release(self, slot: Slot) -> None:
        self._by_size[size := slot.sizes[0]].append(slot)
        if isinstance(size, int):
            bisect.insort(self._fixed_sizes, size)

    def take(self, size: Dim) -> Slot:
        if isinstance(size, int):
            position = bisect.bisect_left(self._fixed_sizes, size)
            if position == len(self._fixed_sizes):
                return Slot([size])
            return self._by_size[self._fixed_sizes.pop(position)].pop()
        same = self._by_size[size]
        others = (slots for key, slots in self._by_size.items() if slots and not isinstance(key, int))
        slot = (same or next(others, [Slot([size])])).pop()
        if size not in slot.sizes:
            slot.sizes.append(size)
        return slot


def _live_intervals(steps: Sequence[Step]) -> dict[Buffer, tuple[int, int]]:
    """A buffer that is used both inside a loop and outside it is live for the whole of that loop.

    So is any buffer in a loop that threads share, as they may be at different steps of it.
    """
    first: dict[Buffer, list[list[int]]] = {}
    last: dict[Buffer, list[list[int]]] = {}

    def visit(steps: Sequence[Step], around: list[list[int]], clock: Iterator[int]) -> None:
        for step in steps:
            span = [next(clock)]
            path = [*around, span]
            if isinstance(step, Loop) and step.threads == 1:
                visit(step.body, path, clock)
            else:
                for view in (view for kernel in kernels_in([step]) for view in kernel.views):
                    if view.buffer.space is Space.WORKSPACE:
                        first.setdefault(view.buffer, path)
                        last[view.buffer] = path
            span.append(next(clock))

    visit(steps, [], itertools.count())
    intervals = {}
    for buffer, path in first.items():
        apart = ((a, b) for a, b in zip(path, last[buffer], strict=False) if a is not b)
        begins, ends = next(apart, (path[-1], path[-1]))
        intervals[buffer] = begins[0], ends[1]
    return intervals


def _rounded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
