"""The method: check every contender, then time them in alternating short rounds and keep each one's best."""

import contextlib
import gc
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lstmc.ir.types import Array

ROUND_SECONDS = 0.005
LEAST_ROUNDS = 3
LONGEST_SPIN_SECONDS = 2.0


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    seconds: float  # spent on the rounds of one row
    peers: Sequence[str]


@dataclass(frozen=True)
class Contender:
    """Only `call` is timed. `arrays` lists its result in the expected order, and `context` surrounds a round."""

    call: Callable[[], object]
    arrays: Callable[[object], Sequence[np.ndarray]] = list
    context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext

    def check(self, expected: Sequence[Array], tolerance: float) -> float:
        """The first output's rms error."""
        with self.context():
            found = self.arrays(self.call())
        for index, (array, wanted) in enumerate(zip(found, expected, strict=True)):
            error = np.abs(np.reshape(array, wanted.shape) - wanted).max() / max(1.0, np.abs(wanted).max())
            if not error <= tolerance:
                raise WrongResult(f"output {index} is off by {error:.2g}, over the tolerance of {tolerance:g}")
        return float(np.sqrt(np.mean(np.square(np.reshape(found[0], expected[0].shape) - expected[0]))))

    def round(self, calls: int) -> float:
        """Seconds per call. An untimed call comes first, to refill the caches and wake the workers."""
        call = self.call
        with self.context():
            call()
            start = time.perf_counter()
            for _ in itertools.repeat(None, calls):
                call()
            return (time.perf_counter() - start) / calls


Maker = Callable[[], Contender]


@dataclass
class Measurement:
    """`figure` is what a row's target bounds. `limit` is the least time that the machine allows."""

    figure: float | None
    seconds: dict[str, float] = field(default_factory=dict)
    limit: float | None = None
    notes: list[str] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)


def race(
    settings: Settings,
    ours: Contender,
    rivals: Mapping[str, Maker],
    expected: Sequence[Array],
    *,
    tolerance: float = 1e-4,
    threads: int = 1,
    lossy: bool = False,
) -> Measurement:
    """The fastest rival's time over ours. `rivals` maps names to functions that make contenders.

    A rival that cannot run the model, or gets it wrong, is left out with a note. Our own failure is raised.
    With `lossy`, the rivals share the tolerance, and each contender's error is recorded.
    """
    errors = {"lstmc": ours.check(expected, tolerance)}
    contenders, notes = {"lstmc": ours}, []
    for name, make in rivals.items():
        try:
            rival = make()
            errors[name] = rival.check(expected, tolerance if lossy else min(tolerance, 1e-4))
            contenders[name] = rival
        except Exception as error:
            reason = " ".join(str(error).split())[:160]
            notes.append(f"{name} is left out: {type(error).__name__}: {reason}")
    seconds = best_rounds(contenders, settings.seconds, settle=threads > 1)
    others = [taken for name, taken in seconds.items() if name != "lstmc"]
    figure = min(others) / seconds["lstmc"] if others else None
    return Measurement(figure, seconds, notes=notes, errors=errors if lossy else {})


def best_rounds(contenders: Mapping[str, Contender], seconds: float, *, settle: bool) -> dict[str, float]:
    calls, best = dict.fromkeys(contenders, 1), dict.fromkeys(contenders, math.inf)
    deadline = time.perf_counter() + seconds
    wait_until_idle()
    gc.disable()
    try:
        for finished in itertools.count():
            if finished >= LEAST_ROUNDS and time.perf_counter() > deadline:
                return best
            for name, contender in contenders.items():
                taken = contender.round(calls[name])
                if finished:  # the first round only sizes the others
                    best[name] = min(best[name], taken)
                calls[name] = math.ceil(ROUND_SECONDS / min(taken, best[name]))
                if settle:
                    wait_until_idle()
    finally:
        gc.enable()


def wait_until_idle() -> None:
    """The peers are fastest with workers that spin after a call, which would take a core from the next round."""
    deadline = time.perf_counter() + LONGEST_SPIN_SECONDS
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(0.012)  # longer than a scheduler tick, at which a running thread's time is counted
        if time.process_time() - before < 0.001:
            return
