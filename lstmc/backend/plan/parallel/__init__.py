"""Gives whole loops to threads where they never need to meet: two independent loops, or the rows of a batch.

That beats sharing each kernel, where every step waits for all threads and moves its state between their caches.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TypeGuard

from lstmc.backend.plan.chunks import stepwise_kernels
from lstmc.backend.plan.costs import Costs, costs_of
from lstmc.backend.plan.kernels import LoopStep, Step, kernels_in
from lstmc.backend.plan.parallel.pairs import side_by_side
from lstmc.backend.plan.parallel.rows import by_rows
from lstmc.backend.plan.views import is_at_most
from lstmc.backend.target import Target


def parallelize(steps: Sequence[Step], target: Target, threads: int) -> list[Step]:
    """For the steps of the main function."""
    costs = costs_of(target)
    runs: list[list[Step]] = [[]]  # after the first, each is a large loop and the steps that follow it
    for step in steps:
        if not _is_unshared_loop(step, costs):
            runs[-1].append(step)
        elif (
            len(runs) > 1
            and _is_unshared_loop(runs[-1][0], costs)
            and (paired := side_by_side(runs[-1], step, costs, threads))
        ):
            *runs[-1], both = paired
            runs.append([both])
        else:
            runs.append([step])
    ordered = [step for run in runs for step in run]
    touches = Counter(buffer for step in ordered for buffer in {v.buffer for k in kernels_in([step]) for v in k.views})
    outside = {buffer for buffer, count in touches.items() if count > 1}
    return [by_rows(step, outside, target, threads) if _is_unshared_loop(step, costs) else step for step in ordered]


def _is_unshared_loop(step: Step, costs: Costs) -> TypeGuard[LoopStep]:
    if not isinstance(step, LoopStep) or step.threads != 1:
        return False
    return not is_at_most(step.work, costs.least_work_to_wake) and bool(stepwise_kernels(step))
