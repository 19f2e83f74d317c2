"""The dependence analysis for loop fusion: finds the steps whose outermost loops can run together, chunk by chunk.

A row is one iteration of a step's outermost loop: a kernel's first axis, or a loop's index. A step *tiles* a buffer if
each of its views crosses the whole buffer with a constant stride per row. As the view stays in bounds, each row then
touches only its own part of the buffer, and steps that all tile a buffer agree on those parts.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from lstmc.backend.plan.footprint import Footprint
from lstmc.backend.plan.kernels import LoopStep, Scatter, Step, kernels_in
from lstmc.backend.plan.views import Buffer, View
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.shapes.estimates import STAND_INS, estimated

# Users of a buffer with more groups between them stay apart, so that a long gradient does not take quadratic time.
_FARTHEST = 256


@dataclass(eq=False)
class RowGroup:
    """Steps that can be fused, because each row of one reads only the same rows of the others."""

    steps: list[Step]
    count: Dim | None  # each step has a multiple of this many rows. None for one step that cannot be cut
    footprint: Footprint
    untiled: set[Buffer]
    # Bit sets of the loops in the block: those that each loop here is or depends on, and the same for all its steps.
    loops: list[tuple[LoopStep, int]] = field(default_factory=list)
    upstream: int = 0
    private: set[Buffer] = field(default_factory=set)  # temporaries that it tiles, and that no other step touches

    @property
    def touched(self) -> set[Buffer]:
        return self.footprint.reads | self.footprint.writes


def row_count(step: Step) -> Dim:
    return step.count if isinstance(step, LoopStep) else step.shape[0]


def row_groups(steps: Sequence[Step], temporaries: Collection[Buffer], large: Collection[Buffer]) -> list[RowGroup]:
    """Partition the steps, in topological order, fusing the users of each `large` temporary where that is legal."""
    groups = _single_steps(steps)
    users: dict[Buffer, set[RowGroup]] = defaultdict(set)
    for group in groups:
        for view in (view for kernel in kernels_in(group.steps) for view in kernel.views):
            if view.buffer in temporaries:
                users[view.buffer].add(group)
    untiled = {buffer for group in groups for buffer in group.untiled}
    # A kernel between a forward and a reverse loop can join only one, so the largest buffers go first.
    for buffer in sorted((b for b in users if b in large and b not in untiled), key=_estimated_bytes, reverse=True):
        if len(users[buffer]) > 1:
            _fuse(groups, users, users[buffer])
    for buffer, (group, *others) in users.items():
        if not others and buffer not in untiled:
            group.private.add(buffer)
    return groups


def _estimated_bytes(buffer: Buffer) -> int:
    return estimated(buffer.size, STAND_INS.buffer_axis) * buffer.dtype.itemsize


def _single_steps(steps: Sequence[Step]) -> list[RowGroup]:
    groups = []
    written_after: dict[Buffer, int] = defaultdict(int)
    loop_bit = 1
    for step in steps:
        strides = list(_row_strides(step))
        can_cut = any(stride is not None for _, stride in strides) and row_count(step) != 1
        can_cut &= not (isinstance(step, LoopStep) and step.stops)  # chunks would run on after the stop
        count = row_count(step) if can_cut else None
        untiled = {
            v.buffer for v, stride in strides if stride is None or count is None or stride * count != v.buffer.size
        }
        if isinstance(step, Scatter) and step.writes[0].buffer in untiled:
            count = None  # its rows may collide, and then their order matters
        group = RowGroup([step], count, Footprint(step), untiled)
        for buffer in group.footprint.reads:
            group.upstream |= written_after[buffer]
        if isinstance(step, LoopStep):
            group.upstream |= (loop_bit := loop_bit << 1)
            group.loops.append((step, group.upstream))
        for buffer in group.footprint.writes:
            written_after[buffer] |= group.upstream
        groups.append(group)
    return groups


def _row_strides(step: Step) -> Iterator[tuple[View, Dim | None]]:
    """Yield each view with its stride per row, or with None if every row may use all of it."""
    if isinstance(step, LoopStep):
        following = {str(step.index): step.index + 1}
        for view in (view for kernel in kernels_in(step.body) for view in kernel.views):
            yield view, dims.substitute(view.offset, following) - view.offset
    else:
        yield from ((view, view.strides[0] if n in step.row_views else None) for n, view in enumerate(step.views))


def _fuse(groups: list[RowGroup], users: dict[Buffer, set[RowGroup]], wanted: Collection[RowGroup]) -> None:
    """Fuse the `wanted` groups and all those on a path between them, if that is legal."""
    positions = [groups.index(group) for group in wanted]
    span = slice(min(positions), max(positions) + 1)
    if span.stop - span.start > _FARTHEST:
        return
    later, earlier = _dependents(groups[span], wanted), _dependents(reversed(groups[span]), wanted)
    members = [group for group in later if group in earlier]
    if fused := _fused(members):
        before = [group for group in groups[span] if group not in later]
        groups[span] = [*before, fused, *(group for group in later if group not in earlier)]
        for buffer in fused.touched & users.keys():
            users[buffer] = {*users[buffer].difference(members), fused}


def _dependents(groups: Iterable[RowGroup], starts: Collection[RowGroup]) -> dict[RowGroup, None]:
    found: dict[RowGroup, None] = {}
    footprint = Footprint()
    for group in groups:
        if group in starts or footprint.meets(group.footprint):
            found[group] = None
            footprint.absorb(group.footprint)
    return found


def _fused(members: Sequence[RowGroup]) -> RowGroup | None:
    """Return the fusion of `members`, or None if a dependence forbids it or it would cost parallelism."""
    whole = RowGroup([], members[0].count, Footprint(), set())
    for part in members:
        shared = whole.footprint.writes & part.touched | part.footprint.writes & whole.touched
        if whole.count is None or part.count is None or shared & whole.untiled or shared & part.untiled:
            return None
        whole.count = _common_factor(whole.count, part.count)
        whole.steps += part.steps
        whole.loops += part.loops
        whole.upstream |= part.upstream
        whole.untiled |= part.untiled
        whole.footprint.absorb(part.footprint)
    if whole.count is None or not whole.loops:
        return None if whole.count is None else whole
    # Loops that are independent stay apart, from each other and from what joins them, so that two threads can run them.
    first, previous = whole.loops[0]
    for loop, upstream in whole.loops:
        if (loop.count, loop.reverse) != (whole.count, first.reverse) or (upstream ^ previous).bit_count() > 1:
            return None
        previous = upstream
    return whole if whole.upstream == previous else None


def _common_factor(a: Dim, b: Dim) -> Dim | None:
    """A count of rows that divides both, as `T` divides `2*T` and `3*B*T`. None if that is 1."""
    factor = math.gcd(*(coefficient for count in (a, b) for _, coefficient in dims.terms(count)))
    for count, other in ((a, b), (b, a)):
        common = count // math.gcd(*(coefficient for _, coefficient in dims.terms(count))) * factor
        if common != 1 and dims.exact_quotient(other, common) is not None:
            return common
    return None
