"""Runs two independent loops, such as a layer's two directions, on a thread each."""

from __future__ import annotations

from collections.abc import Sequence

from lstmc.backend.plan.kernels import Loop, Step, kernels_in
from lstmc.backend.plan.parallel.footprint import Footprint, unchunked
from lstmc.backend.plan.schedule import LEAST_SHARED_WORK
from lstmc.backend.plan.views import is_at_most, local_symbol


def side_by_side(earlier: Sequence[Step], second: Loop, threads: int) -> list[Step] | None:
    """`earlier` is a loop and the steps after it. Those that do not depend on it move ahead of both loops."""
    is_small = all(is_at_most(kernel.work, LEAST_SHARED_WORK) for kernel in kernels_in(unchunked(second).body))
    if threads >= 4 and not is_small:
        return None  # two loops would leave most of the threads idle
    first, *between = earlier
    ahead, branch, footprint = [], [first], Footprint(first)
    for step in between:
        if footprint.meets(own := Footprint(step)):
            branch.append(step)
            footprint.absorb(own)
        else:
            ahead.append(step)
    other = Footprint(second)
    if footprint.meets(other) or footprint.can_fail or other.can_fail:
        return None
    part, once = local_symbol("part"), local_symbol("once")
    branches = Loop(once, 1 - part, tuple(branch)), Loop(once, part, (second,))
    return [*ahead, Loop(part, 2, branches, threads=2, work=second.work, may_share_kernels=False)]
