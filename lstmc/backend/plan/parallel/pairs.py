"""Runs two independent loops, such as a layer's two directions, on a thread each."""

from __future__ import annotations

from collections.abc import Sequence

from lstmc.backend.plan.chunks import stepwise_kernels
from lstmc.backend.plan.costs import Costs
from lstmc.backend.plan.footprint import Footprint
from lstmc.backend.plan.kernels import Kernel, LoopStep, Product, Step
from lstmc.backend.plan.views import is_at_most, local_symbol
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim


def side_by_side(earlier: Sequence[Step], second: LoopStep, costs: Costs, threads: int) -> list[Step] | None:
    """`earlier` is a loop and the steps after it. Those that do not depend on it move ahead of both loops."""
    first, *between = earlier
    assert isinstance(first, LoopStep)
    # Large kernels can be shared instead, which is better if two loops would leave threads idle.
    ours, theirs = stepwise_kernels(first), stepwise_kernels(second)
    is_small = all(is_at_most(kernel.work, costs.least_shared_work) for kernel in ours + theirs)
    if not is_small and (threads >= 4 or _product_flops(ours) != _product_flops(theirs)):
        return None
    ahead: list[Step] = []
    branch, footprint = [earlier[0]], Footprint(first)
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
    branches = LoopStep(once, 1 - part, tuple(branch)), LoopStep(once, part, (second,))
    return [*ahead, LoopStep(part, 2, branches, threads=2, work=second.work, may_share_kernels=False)]


def _product_flops(kernels: Sequence[Kernel]) -> Dim:
    return dims.total(kernel.flops for kernel in kernels if isinstance(kernel, Product))
