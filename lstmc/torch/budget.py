"""Whether native code is worth its time: a race against PyTorch, and an account of what compiling has cost."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lstmc.errors import Error
from lstmc.torch.calls import Call
from lstmc.torch.execution import Checked
from lstmc.torch.reference import copies, undisturbed

# The first traces, as for training and for evaluation, are what the user has asked for.
_FREE_TRACES = 6
_CREDIT_SECONDS, _SHARE = 2.0, 0.03
_MARGIN, _BRIEF_SECONDS = 1.1, 300e-6  # a race has warm caches, and leaves out a part's own bookkeeping
_MOST_HEATS, _CLEAR_LEAD = 5, 1.5


class NoGain(Error):
    """Native code would not pay, and perhaps not for the parts within this one either."""

    def __init__(self, message: str, *, covers_inner_parts: bool) -> None:
        super().__init__(message)
        self.covers_inner_parts = covers_inner_parts


class Budget:
    """Later compiling and checking may take what native code has saved, and a small share of PyTorch's time."""

    def __init__(self) -> None:
        self._seconds = _CREDIT_SECONDS

    def earn(self, seconds: float, *, saved: float = 0.0) -> None:
        self._seconds += _SHARE * seconds + saved

    def is_spent(self) -> bool:
        return self._seconds <= 0

    @contextlib.contextmanager
    def spending(self, count_traces: Callable[[], int]) -> Iterator[None]:
        start, before = perf_counter(), count_traces()
        try:
            yield
        finally:
            if not before < count_traces() <= _FREE_TRACES:
                self._seconds -= perf_counter() - start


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

    def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = perf_counter()
        result = function(*args, **kwargs)
        seconds.append(perf_counter() - start)
        return result

    def total(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> float:
        if outputs := [y for y in outputs if y.requires_grad]:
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
            if heat and max(best) > _CLEAR_LEAD * min(best):
                break
    return best
