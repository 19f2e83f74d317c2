"""Finds the steps that a function writes out again and again, so that a picture can draw them once.

Unlike `reroll`, this asks only that the steps look alike. They need not be able to become a loop.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

_MOST_PERIODS_TRIED = 64
# A few like nodes, such as the four slices of an LSTM's gates, are clearer side by side.
_FEWEST_SHORT_STEPS, _FEWEST_LONG_STEPS, _LONG_STEP = 5, 3, 8


def repeats(keys: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Cuts `keys` into runs, each as its start, its period and its count. A lone key has a count of 1."""
    following, latest = [len(keys)] * len(keys), dict[Hashable, int]()
    for position in reversed(range(len(keys))):
        following[position], latest[keys[position]] = latest.get(keys[position], len(keys)), position
    start = 0
    while start < len(keys):
        period, count = _longest_run(keys, following, start)
        yield start, period, count
        start += period * count


def _longest_run(keys: Sequence[Hashable], following: Sequence[int], start: int) -> tuple[int, int]:
    best, covered, position = (1, 1), 1, start
    for _ in range(_MOST_PERIODS_TRIED):
        position = following[position]
        period, end = position - start, position
        if start + _FEWEST_LONG_STEPS * period > len(keys):
            break
        if 2 * period <= covered:  # it would find the same run again
            continue
        while end < len(keys) and keys[end] == keys[end - period]:
            end += 1
        count = (end - start) // period
        if count >= (_FEWEST_LONG_STEPS if period >= _LONG_STEP else _FEWEST_SHORT_STEPS) and period * count > covered:
            best, covered = (period, count), period * count
    return best
