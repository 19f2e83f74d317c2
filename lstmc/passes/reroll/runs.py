"""Finding runs: stretches of a work sequence that are one step, repeated.

First the actions alone are searched for periods, which NumPy does quickly. Each periodic stretch is then cut
wherever the wiring changes, because a scan's step can read only itself, the step before, and what precedes the loop.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lstmc.ir import Function, Node, Value
from lstmc.ir.types import Array
from lstmc.passes.reroll.ordering import MOST_REORDERED
from lstmc.passes.reroll.sequence import WorkSequence

FEWEST_STEPS = 3

# A step is found if one of its actions occurs in it at most this often, as when it holds that many equal layers.
_MOST_OCCURRENCES = 16

# Each period that is tried costs one sweep, so a bound keeps the search linear.
_MOST_PERIODS = 64


@dataclass(frozen=True)
class Run:
    sequence: WorkSequence
    start: int
    period: int
    steps: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.steps

    @property
    def saving(self) -> int:
        return self.period * (self.steps - 1)

    @property
    def first_step(self) -> list[Node]:
        return self.sequence.nodes[self.start : self.start + self.period]

    @property
    def has_carry(self) -> bool:
        columns = (column for offset in range(self.period) for column in self.columns(offset))
        return any(not self.is_local(column) and not self.is_outer(column) for column in columns)

    def part(self, first: int, stop: int) -> Run:
        return Run(self.sequence, self.start + first * self.period, self.period, stop - first)

    def copies(self, offset: int) -> list[Node]:
        """The node at one place in the step, from each step."""
        return self.sequence.nodes[self.start + offset : self.stop : self.period]

    def columns(self, offset: int) -> list[tuple[Value, ...]]:
        """Each operand of the node at one place in the step, from each step."""
        return list(zip(*(node.operands for node in self.copies(offset)), strict=True))

    def is_local(self, column: tuple[Value, ...]) -> bool:
        """Whether each step makes this operand itself."""
        return self.sequence.traces[column[0]].position >= self.start

    def is_outer(self, column: tuple[Value, ...]) -> bool:
        """Whether this operand exists before the run. One that is neither local nor outer is carried."""
        return self.sequence.traces[column[1]].position < self.start

    def distinct(self, column: tuple[Value, ...]) -> int:
        return len({self.sequence.traces[value].content for value in column})


def best_runs(function: Function, is_wanted: Callable[[Run], bool]) -> tuple[WorkSequence, list[Run]]:
    """The runs in the order in which the nodes are written, or in that of their wiring if it saves more."""
    written = WorkSequence(function)
    runs = find_runs(written, is_wanted)
    left = written.actions.copy()
    for run in runs:
        left[run.start + run.period : run.stop] = -1
    # A size that the data decides orders nodes that no operand connects.
    if function.found or len(left) > MOST_REORDERED or np.bincount(left[left >= 0], minlength=1).max() < FEWEST_STEPS:
        return written, runs
    wired = written.reordered()
    choices = (written, runs), (wired, find_runs(wired, is_wanted))
    return max(choices, key=lambda choice: _savings(choice[1]))


def _savings(runs: list[Run]) -> tuple[int, int]:
    """Recurrences count first. Like nodes that only happen to be neighbours can take as many nodes to stack."""
    return sum(run.saving for run in runs if run.has_carry), sum(run.saving for run in runs)


def find_runs(sequence: WorkSequence, is_wanted: Callable[[Run], bool]) -> list[Run]:
    """The wanted runs that save most nodes without overlapping, by weighted interval scheduling."""
    candidates = sorted(_candidates(sequence, is_wanted), key=lambda run: run.stop)
    stops = [run.stop for run in candidates]
    savings = [0]  # the best that the first n candidates can do
    for run in candidates:
        savings.append(max(savings[-1], savings[bisect_right(stops, run.start)] + run.saving))
    chosen, left = [], len(candidates)
    while left:
        if savings[left] == savings[left - 1]:
            left -= 1
        else:
            chosen.append(candidates[left - 1])
            left = bisect_right(stops, chosen[-1].start)
    return chosen


def _candidates(sequence: WorkSequence, is_wanted: Callable[[Run], bool]) -> Iterator[Run]:
    best_saving = np.zeros(len(sequence.nodes), np.int64)
    for period in _likely_periods(sequence.actions):
        for start, stop in _periodic_stretches(sequence.actions, period):
            steps, slack = divmod(stop - start, period)
            # The end first: what makes a stretch ragged is mostly the tail of a first step that differs.
            for first in dict.fromkeys([start + slack, start]):
                stretch = Run(sequence, first, period, steps)
                if best_saving[(start + stop) // 2] >= stretch.saving:
                    break
                for run in _evenly_wired(stretch):
                    # Its first step may be what makes a run unwanted, or may belong to the loop before it too.
                    for part in (run, run.part(1, run.steps)):
                        if part.steps >= FEWEST_STEPS and is_wanted(part):
                            span = best_saving[part.start : part.stop]
                            np.maximum(span, part.saving, out=span)
                            yield part


def _likely_periods(actions: Array) -> list[int]:
    """The commonest distances between equal actions, shortest first."""
    by_action = np.argsort(actions, kind="stable")
    votes = np.zeros(len(actions) + 1, np.int64)
    for lag in range(1, _MOST_OCCURRENCES + 1):
        earlier, later = by_action[:-lag], by_action[lag:]
        votes += np.bincount((later - earlier)[actions[earlier] == actions[later]], minlength=len(votes))
    votes[len(actions) // FEWEST_STEPS + 1 :] = 0
    commonest = np.argsort(-votes, kind="stable")[:_MOST_PERIODS]
    return sorted(commonest[votes[commonest] >= FEWEST_STEPS - 1].tolist())


def _periodic_stretches(actions: Array, period: int) -> list[tuple[int, int]]:
    repeats = np.concatenate([[False], actions[period:] == actions[:-period], [False]])
    starts, stops = np.flatnonzero(repeats[1:] != repeats[:-1]).reshape(-1, 2).T
    long_enough = stops - starts >= (FEWEST_STEPS - 1) * period
    return list(zip(starts[long_enough].tolist(), (stops[long_enough] + period).tolist(), strict=True))


class _Wiring(NamedTuple):
    """How one step's operands are connected, with positions counted from the start of that step."""

    local: list[tuple[int, int, int]]  # (which operand, position, path), for those that the step makes itself
    carried: list[tuple[int, int, int]]  # the same, for those that the step before makes
    latest_other: int  # the last position in the sequence that any other operand comes from


def _wiring(sequence: WorkSequence, start: int, period: int) -> _Wiring:
    local, carried, latest_other = [], [], -1
    operands = (operand for node in sequence.nodes[start : start + period] for operand in node.operands)
    for index, (_, position, path, _) in enumerate(map(sequence.traces.__getitem__, operands)):
        if position >= start:
            local.append((index, position - start, path))
        elif position >= max(start - period, 0):
            carried.append((index, position - start, path))
        elif position > latest_other:
            latest_other = position
    return _Wiring(local, carried, latest_other)


def _evenly_wired(stretch: Run) -> Iterator[Run]:
    """The parts of a stretch that a scan can express. A first step may take its carries from anywhere."""
    sequence, period = stretch.sequence, stretch.period
    steps = [_wiring(sequence, start, period) for start in range(stretch.start, stretch.stop, period)]
    first = 0
    while first + FEWEST_STEPS <= len(steps):
        start, stop = stretch.start + first * period, first + 1
        while (
            stop < len(steps)
            and steps[stop].local == steps[first].local
            and steps[stop].carried == steps[first + 1].carried
            and steps[stop].latest_other < start
        ):
            stop += 1
        if stop - first >= FEWEST_STEPS:
            yield stretch.part(first, stop)
        # The last step that fitted may be the first of a longer run.
        first = max(stop - 1, first + 1)
