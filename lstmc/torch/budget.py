"""Whether native code is worth its time: a race against PyTorch, and an account of what compiling has cost."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
from cachetools import FIFOCache
from torch import Tensor

from lstmc.errors import Error
from lstmc.torch.calls import Call
from lstmc.torch.execution import MOST_SHAPES, Checked
from lstmc.torch.reference import copies, undisturbed

# Finding and calling native code takes about this long, so a part that is quicker in PyTorch cannot gain.
_LEAST_SECONDS = 100e-6
# A part that is quicker than this may save a fifth of its time, so it first has to take five compilations' time in all.
_SHORT_SECONDS, _PATIENCE_SECONDS = 500e-6, 5.0
_SURE_SECONDS = 5e-3  # in less time than this, a short call on cold caches can pass for a long one
# A part may owe the time of this many of its calls in PyTorch, up to a limit.
_CREDIT_CALLS, _MOST_CREDIT_SECONDS = 300, 1.0
_SHARE, _REINVESTED = 0.03, 0.5  # of PyTorch's time, and of the savings, whose rest is the user's gain
_TRACE_GROWTH = 2  # a general trace costs about this many times as much as one for fixed sizes
_MARGIN, _BRIEF_SECONDS = 1.1, 300e-6  # a race has warm caches
_BOOKKEEPING_SECONDS = 30e-6  # a part's own, which a race leaves out
_MOST_HEATS, _CLEAR_LEAD = 7, 1.5
# The seconds that these take in a typical recurrent model. A later trace may well be of an unrolled loop.
_TYPICAL_EAGER, _TYPICAL_NATIVE, _TYPICAL_MISS, _TYPICAL_CHECK, _TYPICAL_TRACE = 10e-3, 2e-3, 0.3e-3, 20e-3, 3.0

_TOO_SHORT = "its calls are too short to gain"
_TOO_EARLY = "its calls are short, and have not yet taken long enough to pay for compiling"
_OVER_BUDGET = "its sizes, paths or attributes keep changing, and it has not yet saved enough time to pay for more code"


class NoGain(Error):
    """Native code would not pay, and perhaps not for the parts within this one either."""

    def __init__(self, message: str, *, covers_inner_parts: bool) -> None:
        super().__init__(message)
        self.covers_inner_parts = covers_inner_parts


class Budget:
    """The account from which one part pays for its traces, checks and misses, either for training or for inference.

    Its first code is free. Anything later may take a little credit, a part of what native code has saved, and a small
    share of PyTorch's time. A trace may also take what has been forgone: the time that code for the missed calls would
    have saved, less a check for each new one.
    """

    def __init__(self) -> None:
        self._is_first = True
        self._funds = self._forgone = 0.0
        self._last = self._usual = self._total = 0.0  # seconds in PyTorch: of the last call, of a usual one, of all
        self._saving = 0.0  # of the last native call
        self._trace_cost = self._last_cost = 0.0  # of the dearest trace, and of the last trace or check after the first
        self.spent = 0.0  # on all traces and checks
        self._missed: FIFOCache[Hashable, None] = FIFOCache(MOST_SHAPES)

    @property
    def _available(self) -> float:
        return self._funds + min(_CREDIT_CALLS * self._usual, _MOST_CREDIT_SECONDS)

    def calls_to_skip(self, overhead: float, misses: int) -> int:
        """How many calls go straight to PyTorch after a miss that took `overhead` seconds, the last of `misses`.

        None do if a hit would pay for that many misses. Otherwise a part that keeps missing looks less and less often,
        and one without funds only as often as PyTorch's time pays for.
        """
        if overhead * misses <= self._saving:
            return 0
        is_paid = self._available >= 0 or overhead <= self._saving or not self._usual
        return max(misses // 4, 0 if is_paid else int(overhead / (_SHARE * self._usual)))

    def ran_in_pytorch(self, seconds: float, count: int, *, overhead: float, occasion: Hashable) -> None:
        """One miss stands for `count` calls. Calls with the same `occasion` need one check, and None means no code."""
        # A call may have been interrupted, so the one before it has a say.
        self._usual, self._last = min(seconds, self._last or seconds), seconds
        self._total += self._usual * count
        self._funds += _SHARE * self._usual * count - overhead
        if occasion is not None:
            gain = self._saving if occasion in self._missed else self._saving - self._last_cost
            self._forgone, self._missed[occasion] = max(self._forgone + gain * count, 0), None

    def ran_natively(self, race: Race) -> None:
        self._saving = race.saving
        self._funds += _SHARE * race.eager + _REINVESTED * race.saving

    def require_funds(self, *, needs_trace: bool, is_steady: bool, is_wanted: bool, is_mostly_native: bool) -> None:
        """A trace for changing sizes is dear and may serve few calls, so its likely cost must be there beforehand.

        With `is_wanted`, the first code does not wait, however short the calls are.
        """
        if is_wanted and self._is_first:
            return
        if self._usual < _LEAST_SECONDS:
            raise NoGain(_TOO_SHORT, covers_inner_parts=True)
        if self._total < (_PATIENCE_SECONDS if self._usual < _SHORT_SECONDS else _SURE_SECONDS):
            raise NoGain(_TOO_EARLY, covers_inner_parts=True)
        price = _TRACE_GROWTH * self._trace_cost - self._forgone if needs_trace and not is_steady else 0
        if not self._is_first and self._available < price:
            # A loop that lacks checks would lack them in an inner part too, so the others wait until that has lasted.
            waits = not needs_trace and self._total < _PATIENCE_SECONDS
            raise NoGain(_OVER_BUDGET, covers_inner_parts=is_mostly_native or waits)

    @contextlib.contextmanager
    def spending(self, *, needs_trace: bool) -> Iterator[None]:
        elapsed = self._stopwatch()
        try:
            yield
        finally:
            cost = elapsed()
            self.spent += cost
            self._trace_cost = max(self._trace_cost, cost)
            if not self._is_first:
                covered = min(cost, self._forgone) if needs_trace else 0
                self._funds, self._forgone = self._funds - (cost - covered), self._forgone - covered
                self._last_cost = cost
            self._is_first = False

    def _stopwatch(self) -> Callable[[], float]:
        start = perf_counter()
        return lambda: perf_counter() - start


class CountedBudget(Budget):
    """It follows a part's first code, and counts calls, checks and traces at their typical times.

    Native code draws other random numbers than PyTorch, so a seeded run repeats only if no clock chooses between them.
    """

    def __init__(self, trace_count: Callable[[], int]) -> None:
        super().__init__()
        self._is_first, self._trace_count, self._trace_cost = False, trace_count, _MOST_CREDIT_SECONDS
        self._usual = self._total = _TYPICAL_EAGER

    def calls_to_skip(self, overhead: float, misses: int) -> int:
        return super().calls_to_skip(_TYPICAL_MISS, misses)

    def ran_in_pytorch(self, seconds: float, count: int, *, overhead: float, occasion: Hashable) -> None:
        super().ran_in_pytorch(_TYPICAL_EAGER, count, overhead=_TYPICAL_MISS, occasion=occasion)

    def ran_natively(self, race: Race) -> None:
        super().ran_natively(Race(_TYPICAL_EAGER, _TYPICAL_NATIVE))

    def _stopwatch(self) -> Callable[[], float]:
        start = self._trace_count()
        return lambda: max(_TYPICAL_TRACE * (self._trace_count() - start), _TYPICAL_CHECK)


class Race(NamedTuple):
    """Seconds for one call, with its backward pass where autograd is on."""

    eager: float
    native: float

    @property
    def saving(self) -> float:
        """What a call can be trusted to save."""
        return self.eager - _MARGIN * self.native

    def require_gain(self) -> None:
        if self.saving <= 0:
            message = f"native code took {self.native * 1e3:.3g} ms, and PyTorch {self.eager * 1e3:.3g} ms"
            raise NoGain(message, covers_inner_parts=self.eager < _BRIEF_SECONDS)


def race(call: Call, prepared: Call, checked: Checked, dispatch: Callable[[], object]) -> Race:
    """The best of a few runs on copies of the tensors. Native code is also charged for the `dispatch` of its call."""
    seconds: list[float] = []
    seeded = checked.executable.translation.layout.differentiable if torch.is_grad_enabled() else ()

    def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = perf_counter()
        result = function(*args, **kwargs)
        seconds.append(perf_counter() - start)
        return result

    def total(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> float:
        if outputs := list(itertools.compress(outputs, seeded)):
            leaves, seeds = [x for x in leaves if x.requires_grad], list(map(torch.ones_like, outputs))
            timed(torch.autograd.grad, outputs, leaves, seeds, allow_unused=True)
        return sum(seconds.pop() for _ in range(len(seconds)))

    plain, best = copy.copy(call), Race(torch.inf, torch.inf)
    plain.function = lambda *args, **kwargs: timed(call.function, *args, **kwargs)
    with undisturbed():
        for heat in range(_MOST_HEATS):
            leaves, given = copies(call.tensors)
            eager = total(plain.run(given)[0], leaves)
            leaves, given = copies(prepared.tensors)
            timed(dispatch)
            native = total(timed(checked.executable.outputs, given, checked.sources), leaves) + _BOOKKEEPING_SECONDS
            best = Race(min(eager, best.eager), min(native, best.native))
            # A loss is final, so on a busy machine it takes every heat to show one. So does a short call's win.
            if (heat or best.eager > _SURE_SECONDS) and best.eager > _CLEAR_LEAD * best.native + _SHORT_SECONDS:
                break
    return best
