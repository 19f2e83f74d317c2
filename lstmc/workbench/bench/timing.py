"""Timing calls, and writing times down."""

from __future__ import annotations

import math
import time
import timeit
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")
_ROUND_SECONDS = 0.005


def timed(call: Callable[[], _T]) -> tuple[_T, float]:
    start = time.perf_counter()
    result = call()
    return result, time.perf_counter() - start


def best_seconds(call: Callable[[], object], seconds: float) -> float:
    """The time of one call, in the best of the short rounds that fit in `seconds`.

    Other work on the machine can only slow a round down, so the best is the most repeatable.
    """
    best, calls, deadline, timer = math.inf, 1, time.perf_counter() + seconds, timeit.Timer(call)
    while True:
        best = min(best, max(timer.timeit(calls), 1e-9) / calls)
        if time.perf_counter() >= deadline:
            return best
        calls = math.ceil(min(_ROUND_SECONDS, seconds) / best)


def duration_text(seconds: float) -> str:
    """Three figures, in the largest unit that leaves one before the point."""
    rounded = float(f"{seconds:.3g}")
    unit, scale = ("s", 1.0) if rounded >= 1 else ("ms", 1e-3) if rounded >= 1e-3 else ("µs", 1e-6)
    number = rounded / scale
    return f"{number:.{0 if number >= 99.95 else 1 if number >= 9.995 else 2}f} {unit}"
