"""One method of an accelerated model, and the choice between native code and PyTorch for each of its calls."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from lstmc.errors import Error
from lstmc.torch.autograd import hidden_from_dynamo, is_being_transformed
from lstmc.torch.budget import Budget, NoGain, Race, race
from lstmc.torch.calls import Call, Replacement
from lstmc.torch.dispatch import MISSED, Dispatcher, Kind
from lstmc.torch.exclusion import alone, calling
from lstmc.torch.execution import GuardFailure
from lstmc.torch.origins import RECORDING
from lstmc.torch.reads import Reads

# The first call may fill caches, and the second shows what every call changes.
_WARM_UP_CALLS = 2
_GUARD_SECONDS = 0.15e-6
_MOST_SKIPPED, _MOST_REASONS = 64, 4

# They do not compile while the part around them may yet do so, or has shown that they have nothing to gain.
_are_inner_parts_held = ContextVar("are_inner_parts_held", default=False)


@dataclass
class _Trial:
    """What is known about one kind of call."""

    calls: int = 0
    shapes: dict[bool, Any] = field(default_factory=dict)  # of the arguments, by autograd, or None once they change
    refusal: str = ""
    races: dict[tuple[int, bool], Race] = field(default_factory=dict)  # by the magnitude of the arguments, and autograd

    def count(self, call: Call) -> None:
        self.calls += 1
        shapes = [x.shape for x in call.tensors[: call.argument_count]]
        if self.shapes.setdefault(torch.is_grad_enabled(), shapes) != shapes:
            self.shapes[torch.is_grad_enabled()] = None


@dataclass
class _Streak:
    """The calls since the last native one."""

    misses: int = 0
    skipped: int = 0  # how many more go straight to PyTorch
    holds: bool = False  # whether the inner parts are held meanwhile


class Part(Replacement):
    """A method that runs natively where that is possible and quicker, and in PyTorch otherwise."""

    def __init__(
        self, module: torch.nn.Module, name: str, precision: str | None, threads: int | None, is_outermost: bool
    ) -> None:
        super().__init__(module, name)
        self.settings = precision, threads, is_outermost
        self._dispatcher, self._budget = Dispatcher(precision, threads, warns=False), Budget(is_outermost)
        self._trials: weakref.WeakKeyDictionary[Kind, _Trial] = weakref.WeakKeyDictionary()
        self._streaks: dict[bool, _Streak] = defaultdict(_Streak)  # by autograd
        self._reasons: dict[str, None] = {}  # for the calls in PyTorch
        self.calls = self._native_calls = 0

    def __getstate__(self) -> Any:
        return self.module, self.name, self.previous, self.settings

    def __setstate__(self, state: Any) -> None:
        module, name, previous, settings = state
        Part.__init__(self, module, name, *settings)
        self.previous = previous

    @hidden_from_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with calling:
            is_held, streak = _are_inner_parts_held.get(), self._streaks[torch.is_grad_enabled()]
            if is_held and streak.misses >= _WARM_UP_CALLS:
                return self.original(*args, **kwargs)
            if streak.skipped:
                streak.skipped, self.calls = streak.skipped - 1, self.calls + 1
                return self._in_pytorch(args, kwargs, holds=streak.holds)
            if is_being_transformed(args):
                return self.original(*args, **kwargs)
            self.calls += not is_held
            return self._dispatch(args, kwargs, streak, may_compile=not is_held)

    def _in_pytorch(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, holds: bool) -> Any:
        token = _are_inner_parts_held.set(holds)
        try:
            return self.original(*args, **kwargs)
        finally:
            _are_inner_parts_held.reset(token)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], streak: _Streak, *, may_compile: bool) -> Any:
        trial, watched, reason = None, None, ""
        streak.holds = streak.misses < 2 * _WARM_UP_CALLS
        try:
            call, kind = self._sorted(args, kwargs)
            (trial := self._trials.setdefault(kind, _Trial())).count(call)
            result = self._native(call, kind, trial, may_compile=may_compile)
            if result is not MISSED:
                self._native_calls, streak.misses = self._native_calls + 1, 0
                return result
            watched = Reads(call) if trial.calls == _WARM_UP_CALLS and streak.misses < 4 * _WARM_UP_CALLS else None
        except Exception as error:  # whatever went wrong, PyTorch gives the result or its own error
            reason, streak.holds = _text(error), isinstance(error, NoGain) and error.covers_inner_parts
            if isinstance(error, NoGain) and not self._native_calls:  # the next call is unlikely to do better
                streak.misses += _MOST_SKIPPED
        streak.misses += 1
        # Even finding that there is no code takes time, so a part that keeps missing looks less and less often.
        streak.skipped = min(streak.misses // 4, _MOST_SKIPPED) if may_compile else 0
        is_first = may_compile and self.calls == 1  # it shows which code the module runs
        start = time.perf_counter()
        try:
            with RECORDING.active() if is_first else contextlib.nullcontext():
                result = self._in_pytorch(args, kwargs, holds=streak.holds or not may_compile)
        except Exception:
            if trial:  # the fault was in this call's arguments
                trial.refusal = ""
            raise
        seconds = time.perf_counter() - start
        self._budget.ran_in_pytorch(seconds, 1 + streak.skipped)
        if trial and watched:
            reason = trial.refusal = _objection(watched, seconds)
        if reason and len(self._reasons) < _MOST_REASONS:
            self._reasons[reason] = None
        return result

    def _sorted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Kind]:
        if torch.is_autocast_enabled("cpu"):
            raise Error("autocast is on; pass precision='bfloat16' to accelerate in its place")
        return self._dispatcher.sorted(self.module, args, kwargs, self.original)

    def _native(self, call: Call, kind: Kind, trial: _Trial, *, may_compile: bool) -> Any:
        """The result, or `MISSED` while it is too early to tell. The reason for staying in PyTorch is raised."""
        magnitude = sum(x.numel() for x in call.tensors[: call.argument_count]).bit_length() // 2
        key = magnitude, torch.is_grad_enabled()
        if known := trial.races.get(key):
            known.require_gain()
            if (result := kind.run(call)) is not MISSED:
                self._budget.ran_natively(known)
                return result
        if trial.refusal:
            raise Error(trial.refusal)
        if not may_compile or trial.calls <= _WARM_UP_CALLS:
            return MISSED
        self._budget.require_funds(covers_inner_parts=self._native_calls > self.calls / 100)

        def look_up() -> None:
            call, kind = self._sorted(*prepared.arguments)
            next(iter(kind.paths.values())).known(call)

        with alone() as is_alone:
            if not is_alone:
                return MISSED
            try:
                with self._budget.spending():
                    prepared, checked = self._dispatcher.prepare(call, is_steady=trial.shapes[key[1]] is not None)
                    assert checked
                    call, kind = self._sorted(*call.arguments)
                    trial = self._trials.setdefault(kind, trial)
                    if key not in trial.races:
                        trial.races[key] = race(call, prepared, checked, look_up)
            except Exception as error:
                trial.refusal = _text(error)
                raise
        trial.races[key].require_gain()
        try:
            return checked(prepared)
        except GuardFailure:  # rounding has decided a tie the other way
            return MISSED

    def describe(self, path: str) -> Iterator[str]:
        owner = type(self.module).__name__
        title = f"{path}.{self.name} ({owner})" if path else f"{owner}.{self.name}"
        if self._native_calls:
            gains = [x.eager / x.native for trial in self._trials.values() for x in trial.races.values()]
            pace = f", up to {max(gains):.1f} times as fast" if gains else ""
            yield f"{title}: native in {self._native_calls} of {self.calls} calls{pace}"
        else:
            yield f"{title}: PyTorch" + ("" if self._reasons else ", as no kind of call has come three times yet")
        yield from (f"    in PyTorch: {reason}" for reason in self._reasons)


def _text(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _objection(watched: Reads, seconds: float) -> str:
    """What one call in PyTorch shows against compiling, at no cost in runs or traces."""
    if changed := watched.changed() + watched.grown():
        return f"each call changes {changed[0]!r} outside the module's own attributes"
    if (count := len(watched.guards())) * _GUARD_SECONDS > max(seconds, 1e-3):
        return f"its code can reach {count:,} values outside it, and checking them would take longer than a call"
    return ""
