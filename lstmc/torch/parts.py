"""One method of an accelerated model, and the choice between native code and PyTorch for each of its calls."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch

from lstmc.errors import Error
from lstmc.torch.autograd import hidden_from_dynamo, is_being_transformed
from lstmc.torch.budget import Budget, CountedBudget, NoGain, Race, race
from lstmc.torch.calls import Call, Replacement
from lstmc.torch.dispatch import MISSED, Dispatcher, Kind
from lstmc.torch.exclusion import alone, calling
from lstmc.torch.execution import GuardFailure
from lstmc.torch.origins import RECORDING
from lstmc.torch.reads import DRAWS, Reads

# The first call may fill caches, and the second shows what every call changes.
_WARM_UP_CALLS = 2
_GUARD_SECONDS = 0.15e-6
_MOST_SKIPPED, _MOST_REASONS = 256, 4
_REPEATED = "as under checkpointing, whose two runs of a call must be alike; lstmc.torch.compile makes both native"

# They do not compile while the part around them may yet do so, or has shown that they have nothing to gain.
_are_inner_parts_held = ContextVar("are_inner_parts_held", default=False)


@dataclass
class _Trial:
    """What is known about one kind of call."""

    calls: int = 0
    shapes: dict[bool, Any] = field(default_factory=dict)  # of the arguments, by autograd, or None once they change
    refusal: str = ""
    is_random: bool = False
    races: dict[tuple[int, bool], Race] = field(default_factory=dict)  # by the magnitude of the arguments, and autograd

    def count(self, call: Call) -> None:
        self.calls += 1
        shapes = [x.shape for x in call.tensors[: call.argument_count]]
        if self.shapes.setdefault(torch.is_grad_enabled(), shapes) != shapes:
            self.shapes[torch.is_grad_enabled()] = None


@dataclass
class _Phase:
    """What is known about all the calls with autograd, or about all those without."""

    budget: Budget = field(default_factory=Budget)
    calls: int = 0
    native_calls: int = 0
    misses: int = 0  # the calls since the last native one
    skipped: int = 0  # how many more go straight to PyTorch
    holds: bool = False  # whether the inner parts are held meanwhile


class Part(Replacement):
    """A method that runs natively where that is possible and quicker, and in PyTorch otherwise."""

    def __init__(
        self, module: torch.nn.Module, name: str, precision: str | None, threads: int | None, is_outermost: bool
    ) -> None:
        super().__init__(module, name)
        self.settings = precision, threads, is_outermost
        self._dispatcher = Dispatcher(precision, threads, warns=False)
        self._trials: weakref.WeakKeyDictionary[Kind, _Trial] = weakref.WeakKeyDictionary()
        self._is_outermost, self._phases = is_outermost, (_Phase(), _Phase())
        self._reasons: dict[str, None] = {}  # for the calls in PyTorch

    def __reduce__(self) -> tuple[Any, ...]:
        return Part, (self.module, self.name, *self.settings), {"previous": self.previous}

    @hidden_from_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with calling as is_admitted:
            is_held, phase = _are_inner_parts_held.get(), self._phases[torch.is_grad_enabled()]
            if not is_admitted or (is_held and phase.misses >= _WARM_UP_CALLS):
                return self.original(*args, **kwargs)
            if phase.skipped:
                phase.skipped, phase.calls = phase.skipped - 1, phase.calls + 1
                return self._in_pytorch(args, kwargs, holds=phase.holds)
            if is_being_transformed(args):
                return self.original(*args, **kwargs)
            phase.calls += not is_held
            if not (phase.misses or phase.native_calls):  # the first call shows which code the module runs
                phase.misses = 1
                with contextlib.nullcontext() if is_held else RECORDING.active():
                    return self._in_pytorch(args, kwargs, holds=True)
            return self._dispatch(args, kwargs, phase, may_compile=not is_held)

    def _in_pytorch(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, holds: bool) -> Any:
        token = _are_inner_parts_held.set(holds)
        try:
            return self.original(*args, **kwargs)
        finally:
            _are_inner_parts_held.reset(token)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], phase: _Phase, *, may_compile: bool) -> Any:
        trial, watched, reason = None, None, ""
        entered, spent, occasion = perf_counter(), phase.budget.spent, None
        phase.holds = phase.misses < 2 * _WARM_UP_CALLS
        try:
            call, kind = self._sorted(args, kwargs)
            trial = self._trials.setdefault(kind, _Trial(calls=int(phase.misses == 1 and not phase.native_calls)))
            trial.count(call)
            occasion = None if trial.refusal else (id(kind), call.shapes)
            result = self._native(call, kind, trial, phase, may_compile=may_compile)
            if result is not MISSED:
                phase.native_calls, phase.misses = phase.native_calls + 1, 0
                phase.calls += not may_compile  # a call that is held counts only if it is native
                return result
            watched = Reads(call) if trial.calls == _WARM_UP_CALLS and phase.misses < 4 * _WARM_UP_CALLS else None
        except Exception as error:  # whatever went wrong, PyTorch gives the result or its own error
            reason, phase.holds = _text(error), isinstance(error, NoGain) and error.covers_inner_parts
            if not phase.native_calls:  # the next call is unlikely to do better
                phase.misses += _MOST_SKIPPED if isinstance(error, NoGain) else _MOST_SKIPPED // 8
        phase.misses += 1
        start = perf_counter()
        overhead = start - entered - (phase.budget.spent - spent)
        phase.skipped = min(phase.budget.calls_to_skip(overhead, phase.misses), _MOST_SKIPPED) if may_compile else 0
        try:
            result = self._in_pytorch(args, kwargs, holds=phase.holds or not may_compile)
        except Exception:
            if trial:  # the fault was in this call's arguments
                trial.refusal, phase.skipped = "", 0
            raise
        seconds = perf_counter() - start
        phase.budget.ran_in_pytorch(seconds, 1 + phase.skipped, overhead=overhead, occasion=occasion)
        if trial and watched:
            reason = trial.refusal = _objection(watched, seconds)
        if reason and len(self._reasons) < _MOST_REASONS:
            self._reasons[reason] = None
        return result

    def _sorted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Kind]:
        if torch.is_autocast_enabled("cpu"):
            raise Error("autocast is on; pass precision='bfloat16' to accelerate in its place")
        if torch._C._autograd._top_saved_tensors_default_hooks(False):
            raise Error(f"saved tensors have hooks, {_REPEATED}")
        return self._dispatcher.sorted(self.module, args, kwargs, self.original)

    def _native(self, call: Call, kind: Kind, trial: _Trial, phase: _Phase, *, may_compile: bool) -> Any:
        """The result, or `MISSED` while it is too early to tell. The reason for staying in PyTorch is raised."""
        magnitude = sum(x.numel() for x in call.tensors[: call.argument_count]).bit_length() // 2
        key = magnitude, torch.is_grad_enabled()
        _refuse_repeated_draws(trial)
        if known := trial.races.get(key):
            known.require_gain()
            if (result := kind.run(call)) is not MISSED:
                phase.budget.ran_natively(known)
                return result
        if trial.refusal:
            raise Error(trial.refusal)
        if not may_compile or trial.calls <= _WARM_UP_CALLS:
            return MISSED
        needs_trace, is_steady = not kind.fits(call), trial.shapes[key[1]] is not None
        phase.budget.require_funds(
            needs_trace=needs_trace,
            is_steady=is_steady,
            is_wanted=self._is_outermost or _is_recurrence(call),
            is_mostly_native=phase.native_calls > phase.calls / 2,
        )

        def look_up() -> None:
            call, kind = self._sorted(*prepared.arguments)
            next(iter(kind.paths.values())).known(call)

        with alone() as is_alone:
            if not is_alone:
                return MISSED
            try:
                with phase.budget.spending(needs_trace=needs_trace):
                    prepared, checked = self._dispatcher.prepare(call, is_steady=is_steady)
                    assert checked
                    call, kind = self._sorted(*call.arguments)
                    trial = self._trials.setdefault(kind, trial)
                    if key not in trial.races:
                        trial.races[key] = race(call, prepared, checked, look_up)
            except Exception as error:
                trial.refusal = _text(error)
                raise
        trial.is_random |= checked.executable.translation.is_random
        if (trial.is_random or torch.are_deterministic_algorithms_enabled()) and type(phase.budget) is Budget:
            phase.budget = CountedBudget(self._dispatcher.trace_count)
        _refuse_repeated_draws(trial)
        trial.races[key].require_gain()
        phase.budget.ran_natively(trial.races[key])
        try:
            return checked(prepared)
        except GuardFailure:  # rounding has decided a tie the other way
            return MISSED

    def describe(self, path: str) -> Iterator[str]:
        owner = type(self.module).__name__
        title = f"{path}.{self.name} ({owner})" if path else f"{owner}.{self.name}"
        calls, native_calls = sum(x.calls for x in self._phases), sum(x.native_calls for x in self._phases)
        if not calls:
            return
        if native_calls:
            gains = [x.eager / x.native for trial in self._trials.values() for x in trial.races.values()]
            pace = f", up to {max(gains):.1f} times as fast" if gains else ""
            yield f"{title}: native in {native_calls} of {calls} calls{pace}"
        else:
            yield f"{title}: PyTorch" + ("" if self._reasons else ", as no kind of call has come three times yet")
        yield from (f"    in PyTorch: {reason}" for reason in self._reasons)


def _is_recurrence(call: Call) -> bool:
    """Whether it is one of a recurrent layer over several steps, which is all but sure to gain."""
    if not isinstance(call.module, torch.nn.RNNBase) or not (shape := call.shapes[0]):
        return False
    return bool(shape[call.module.batch_first and len(shape) == 3] > 1)


def _refuse_repeated_draws(trial: _Trial) -> None:
    if not trial.is_random:
        return
    # Only the forward of a `torch.autograd.Function` and inference mode turn forward-mode differentiation off.
    is_in_forward = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    if is_in_forward or torch._C._current_graph_task_id() >= 0:
        raise Error(f"it draws random numbers within a torch.autograd.Function, {_REPEATED}")


def _text(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _objection(watched: Reads, seconds: float) -> str:
    """What one call in PyTorch shows against compiling, at no cost in runs or traces."""
    if watched.has_drawn():  # a check would move that generator on
        return DRAWS
    if changed := watched.changed() + watched.grown():
        return f"each call changes {changed[0]!r} outside the module's own attributes"
    if (count := len(watched.guards())) * _GUARD_SECONDS > max(seconds, 1e-3):
        return f"its code can reach {count:,} values outside it, and checking them would take longer than a call"
    return ""
