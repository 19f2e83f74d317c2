"""Gives every buffer its place: constants in one block of weights, and temporaries in slots of one workspace."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lstmc.backend.plan.kernels import LoopStep, Step, kernels_in
from lstmc.backend.plan.views import Buffer, Space
from lstmc.backend.target import ALIGNMENT
from lstmc.ir.shapes import bounds, dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.shapes.estimates import STAND_INS
from lstmc.ir.types import Array

# Bytes between buffers that different threads write. Any nearer, and one core's prefetcher takes the other's lines.
THREAD_GAP = 2048

# Packing takes time that grows as the square of the buffers, so they are packed in lots of this many.
_PACKED_TOGETHER = 1024

# A slot of symbolic size can be divided into this many equal parts, which are the bits of one byte.
PARTS = 8


@dataclass(frozen=True)
class Weights:
    offsets: dict[Buffer, int]
    size: int

    @classmethod
    def of(cls, steps: Sequence[Step]) -> Weights:
        """In order of use, so that a call reads through memory from start to end."""
        buffers = (view.buffer for kernel in kernels_in(steps) for view in kernel.reads)
        sizes = {buffer: _rounded(buffer.data.nbytes) for buffer in buffers if buffer.data is not None}
        *offsets, size = itertools.accumulate(sizes.values(), initial=0)
        return cls(dict(zip(sizes, offsets, strict=True)), size)

    @classmethod
    def shared(cls, parts: Sequence[Weights]) -> Weights:
        """One block for several plans, in the first one's order, which holds equal contents once."""
        offsets, places, size = {}, dict[bytes, int](), 0
        for buffer in (buffer for part in parts for buffer in part.offsets):
            assert buffer.data is not None
            if (digest := hashlib.sha256(buffer.data.tobytes()).digest()) not in places:
                places[digest] = size
                size += _rounded(buffer.data.nbytes)
            offsets[buffer] = places[digest]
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
    """Holds buffers that are live at different times. It is as large as the largest of `sizes`, in bytes.

    One of fixed size has an `offset`, and may overlap others whose buffers are live at other times. In one of symbolic
    size, small buffers may lie side by side. `parts` then gives the part at which each starts, unless it is the first.
    """

    sizes: list[Dim]
    buffers: list[Buffer] = field(default_factory=list)
    offset: int = 0
    parts: dict[Buffer, int] = field(default_factory=dict)


def assign_slots(steps: Sequence[Step], limits: Mapping[str, Dim]) -> list[Slot]:
    """Slots of fixed size come first, so that their offsets are constants. `limits` bound the sizes from data."""
    intervals = _live_intervals(steps)
    shared_loops = [step for step in steps if isinstance(step, LoopStep) and step.threads != 1]
    kept_apart = {view.buffer for kernel in kernels_in(shared_loops) for view in kernel.writes}
    fixed, symbolic = dict[Buffer, int](), dict[Buffer, Dim]()
    for buffer in intervals:
        # An increasing bound, so that a workspace for the largest sizes serves all smaller ones.
        size = bounds.increasing_bound(bounds.upper_bound(buffer.size, limits)) * buffer.dtype.itemsize
        size += THREAD_GAP * (buffer in kept_apart)
        if isinstance(size, int):
            fixed[buffer] = _rounded(size)
        else:
            symbolic[buffer] = size
    return [*_packed(fixed, intervals), *_reused(symbolic, intervals)]


def _packed(sizes: Mapping[Buffer, int], intervals: Mapping[Buffer, tuple[int, int]]) -> list[Slot]:
    """The largest first, each in the lowest gap that is free for all of its life."""
    ordered, floor = sorted(sizes, key=lambda buffer: -sizes[buffer]), 0
    slots: dict[tuple[int, int], Slot] = {}
    for first in range(0, len(ordered), _PACKED_TOGETHER):
        lot = ordered[first : first + _PACKED_TOGETHER]
        born, dies = np.array([intervals[buffer] for buffer in lot]).T
        low, high = np.zeros((2, len(lot)), object)  # Python's integers, as a refused size may be of any length
        for at, buffer in enumerate(lot):
            offset, size = floor, sizes[buffer]
            rivals = np.flatnonzero((born[:at] <= dies[at]) & (dies[:at] >= born[at]))
            for start, end in sorted(zip(low[rivals], high[rivals], strict=True)):
                if start >= offset + size:
                    break
                offset = max(offset, end)
            low[at], high[at] = offset, offset + size
            slots.setdefault((offset, size), Slot([size], offset=offset)).buffers.append(buffer)
        floor = high.max()
    return [slots[place] for place in sorted(slots)]


def _reused(sizes: Mapping[Buffer, Dim], intervals: Mapping[Buffer, tuple[int, int]]) -> list[Slot]:
    """Symbolic sizes cannot be added up to offsets, so each buffer takes a slot, or a half, quarter or eighth of one.

    Those that may be largest go first, and so share the fewest slots. A slot that has the size already is preferred.
    """
    estimates = {size: _with_one_long_axis(size) for size in set(sizes.values())}
    ordered = sorted(sizes, key=lambda buffer: -estimates[sizes[buffer]])
    born, dies = np.array([intervals[buffer] for buffer in ordered]).reshape(-1, 2).T
    slots: list[Slot] = []
    homes, masks = np.zeros(len(ordered), int), np.zeros(len(ordered), np.uint8)
    holders = defaultdict[Dim, dict[int, None]](dict)
    for at, buffer in enumerate(ordered):
        size, taken = sizes[buffer], np.zeros(len(slots) + 1, np.uint8)
        rivals = np.flatnonzero((born[:at] <= dies[at]) & (dies[:at] >= born[at]))
        np.bitwise_or.at(taken, homes[rivals], masks[rivals])
        alike = np.fromiter(holders[size], int)
        has_room = taken != 2**PARTS - 1
        for home in map(int, itertools.chain(alike[has_room[alike]], np.flatnonzero(has_room))):
            if home == len(slots):
                slots.append(Slot([size]))
            slot = slots[home]
            width = _parts_needed(size, sizes[slot.buffers[0]]) if slot.buffers else PARTS
            if free := [part for part in range(0, PARTS, width) if not taken[home] >> part & 2**width - 1]:
                break
        homes[at], masks[at] = home, 2**width - 1 << free[0]
        slot.buffers.append(buffer)
        slot.parts.update({buffer: free[0]} if free[0] else {})
        if home not in holders[size]:
            holders[size][home], whole = None, size * (PARTS // width)
            # Native code works out the largest of a slot's sizes, so one that cannot be the largest is left out.
            if not any(_covers(other, whole) for other in slot.sizes):
                slot.sizes = [*(other for other in slot.sizes if not _covers(whole, other)), whole]
    return slots


@functools.lru_cache(maxsize=4096)
def _parts_needed(size: Dim, room: Dim) -> int:
    """The parts of `room` that hold `size`, as a power of two, whichever of the symbols are long.

    A slot grows to fit its buffers in any case, so this overlooks some padding, which counts most where all are short.
    """

    def share(lengths: Mapping[str, int]) -> float:
        return dims.evaluate(size, lengths) / max(dims.evaluate(room, lengths), 1)

    names, width = {*dims.symbols(size), *dims.symbols(room)}, PARTS
    short, long = (dict.fromkeys(names, length) for length in (STAND_INS.batch, STAND_INS.buffer_axis**2))
    most = max(share(short) / 1.25, share(long), *(share(short | {name: long[name]}) for name in names))
    while width > 1 and most * PARTS <= 1.01 * width / 2:
        width //= 2
    return width


@functools.lru_cache(maxsize=4096)
def _covers(larger: Dim, smaller: Dim) -> bool:
    return bounds.is_non_negative(larger - smaller, {})


def _with_one_long_axis(size: Dim) -> int:
    """Estimate a size for a call in which one symbol is long. Taking all as long would rank B*T with T*T."""
    short = dict.fromkeys(dims.symbols(size), STAND_INS.batch)
    return max(dims.evaluate(size, short | {name: STAND_INS.buffer_axis}) for name in short)


def most_live_bytes(steps: Sequence[Step]) -> int:
    """The most that the buffers of fixed size hold at one time, which no layout of the workspace can go below."""
    changes: dict[int, int] = defaultdict(int)
    for buffer, (start, end) in _live_intervals(steps).items():
        if isinstance(buffer.size, int):
            changes[start] += buffer.size * buffer.dtype.itemsize
            changes[end] -= buffer.size * buffer.dtype.itemsize
    return max(itertools.accumulate(changes[time] for time in sorted(changes)), default=0)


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
            if isinstance(step, LoopStep) and step.threads == 1:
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
