"""Whether native code is worth its time: a race against PyTorch, and an account of what compiling has cost."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lstmc.errors import Error
from lstmc.torch.calls import Call
from lstmc.torch.execution import Checked
from lstmc.torch.reference import copies, undisturbed

# Finding and calling native code takes about this long, so a part that is quicker in PyTorch cannot gain.
_LEAST_SECONDS = 100e-6
# A part that is quicker than this gains little with each call, so it first has to take this long in all.
_SHORT_SECONDS, _PATIENCE_SECONDS = 500e-6, 2.0
_CREDIT_SECONDS, _SHARE = 1.0, 0.03
_MARGIN, _BRIEF_SECONDS = 1.1, 300e-6  # a race has warm caches, and leaves out a part's own bookkeeping
_MOST_HEATS, _CLEAR_LEAD = 7, 1.5

_TOO_SHORT = "its calls are too short to gain"
_TOO_EARLY = "its calls are short, and have not yet taken long enough to pay for compiling"
_OVER_BUDGET = "its sizes, paths or attributes keep changing, and compiling has cost more time than it has saved"


class NoGain(Error):
    """Native code would not pay, and perhaps not for the parts within this one either."""

    def __init__(self, message: str, *, covers_inner_parts: bool) -> None:
        super().__init__(message)
        self.covers_inner_parts = covers_inner_parts


class Budget:
    """What one part may spend on compiling and checking, either for training or for inference.

    Its first code is free, and with `is_wanted` it does not wait, however short the calls are. Anything later may take
    a little credit, what native code has saved, and a small share of PyTorch's time.
    """

    def __init__(self, is_wanted: bool) -> None:
        self._is_wanted, self._is_first, self._funds = is_wanted, True, _CREDIT_SECONDS
        self._last = self._total = 0.0  # seconds in PyTorch, of one call and of all

    def ran_in_pytorch(self, seconds: float, count: int) -> None:
        """One call stands for `count`. It may have been interrupted, so the one before it has a say."""
        usual, self._last = min(seconds, self._last or seconds), seconds
        self._total += usual * count
        self._funds += _SHARE * usual * count

    def ran_natively(self, race: Race) -> None:
        self._funds += _SHARE * race.eager + race.eager - race.native

    def require_funds(self, *, covers_inner_parts: bool) -> None:
        if self._is_wanted and self._is_first:
            return
        if self._last < _LEAST_SECONDS:
            raise NoGain(_TOO_SHORT, covers_inner_parts=True)
        if self._last < _SHORT_SECONDS and self._total < _PATIENCE_SECONDS:
            raise NoGain(_TOO_EARLY, covers_inner_parts=True)
        if self._funds <= 0:
            raise NoGain(_OVER_BUDGET, covers_inner_parts=covers_inner_parts)

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self._funds -= 0 if self._is_first else perf_counter() - start
            self._is_first = False


class Race(NamedTuple):
    """Seconds for one call, with its backward pass where autograd is on."""

    eager: float
    native: float

    def require_gain(self) -> None:
        if _MARGIN * self.native >= self.eager:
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
            native = total(timed(checked.executable.outputs, given, checked), leaves)
            best = Race(min(eager, best.eager), min(native, best.native))
            # A loss is final, so on a busy machine it takes every heat to show one.
            if heat and best.eager > _CLEAR_LEAD * best.native:
                break
    return best
