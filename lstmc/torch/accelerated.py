"""`lstmc.torch.accelerate`, `explain` and `restore`.

Each module that could gain gets a `Part` in the place of its `forward`. The outermost part that is called is tried
first. Where it is refused, or does not gain, it runs in PyTorch, and so the parts within it are called and tried.
"""

from __future__ import annotations

import copyreg
import functools
import time
import weakref
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from lstmc import pickles
from lstmc.errors import Error
from lstmc.torch.autograd import hidden_from_dynamo, is_being_transformed
from lstmc.torch.budget import Budget, NoGain, Race, race
from lstmc.torch.calls import Call, Replacement
from lstmc.torch.compiled import Compiled
from lstmc.torch.dispatch import MISSED, Dispatcher, Kind
from lstmc.torch.exclusion import alone, calling
from lstmc.torch.execution import GuardFailure
from lstmc.torch.reads import Reads

M = TypeVar("M", bound=torch.nn.Module)

# The first call may fill caches, and the second shows what every call changes.
_WARM_UP_CALLS = 2
# Finding and calling native code takes about this long, so an inner part that is quicker in PyTorch cannot gain.
_LEAST_SECONDS = 100e-6
_GUARD_SECONDS = 0.15e-6
_MOST_SKIPPED, _MOST_REASONS = 64, 4
_SHORT = "its calls are too short to gain"
_OVER_BUDGET = "its sizes, paths or attributes keep changing, and compiling has cost more time than it has saved"

# They do not compile while the part around them may yet do so, or has shown that they have nothing to gain.
_are_inner_parts_held = ContextVar("are_inner_parts_held", default=False)


def accelerate(model: M, *, methods: Iterable[str] = (), precision: str | None = None, threads: int | None = None) -> M:
    """Make the model run native code wherever it can and gains by it, forward and backward. It is changed in place.

    methods: the names of the model's methods to cover besides `forward`.
    precision: as for `lstmc.compile`, but not "int8". Inputs, outputs and parameters keep their types.
    threads: at most this many. None means `torch.get_num_threads()`.
    """
    names = ["forward", *([methods] if isinstance(methods, str) else methods)]
    Dispatcher(precision, threads)  # a wrong option is refused before anything changes
    for name in names:
        method = getattr(_checked(model), name, None) if isinstance(name, str) else None
        if not callable(method) or isinstance(method, torch.nn.Module):
            raise Error(f"{type(model).__name__} has no method {name!r}; methods takes names, as in methods=['loss']")
    with alone():
        for module in restore(model).modules():
            if not isinstance(module, torch.jit.ScriptModule | Compiled) and (module is model or _may_gain(module)):
                parts = dict.fromkeys(names if module is model else names[:1], (precision, threads, module is model))
                _install(module, parts)
    return model


def restore(model: M) -> M:
    """Undo `accelerate`."""
    with alone():
        for module in _checked(model).modules():
            for part in _parts(module):
                part.remove()
                vars(module).pop("__reduce_ex__", None)
    return model


def explain(model: torch.nn.Module) -> str:
    """Which parts of an accelerated model have run natively so far, and why the others have run in PyTorch."""
    parts = [(name, part) for name, module in _checked(model).named_modules() for part in _parts(module)]
    lines = [line for name, part in parts if part.history.calls for line in part.describe(name)]
    if not parts:
        return f"{type(model).__name__} runs in PyTorch: it is not accelerated, or it is all TorchScript"
    return "\n".join(lines) or f"{type(model).__name__} has not been called since it was accelerated"


@dataclass
class _Trial:
    """What is known about one kind of call."""

    calls: int = 0
    refusal: str = ""
    races: dict[tuple[int, bool], Race] = field(default_factory=dict)  # by the magnitude of the arguments, and autograd


@dataclass
class _Streak:
    """The calls since the last native one."""

    misses: int = 0
    skipped: int = 0  # how many more go straight to PyTorch
    holds: bool = False  # whether the inner parts are held meanwhile


@dataclass
class _History:
    budget: Budget = field(default_factory=Budget)
    trials: weakref.WeakKeyDictionary[Kind, _Trial] = field(default_factory=weakref.WeakKeyDictionary)
    reasons: dict[str, None] = field(default_factory=dict)  # for the calls in PyTorch
    calls: int = 0
    native_calls: int = 0
    streaks: tuple[_Streak, _Streak] = field(default_factory=lambda: (_Streak(), _Streak()))  # by autograd
    seconds: float = 0.0  # of the last call in PyTorch


class Part(Replacement):
    """A method that runs natively where that is possible and quicker, and in PyTorch otherwise."""

    def __init__(
        self, module: torch.nn.Module, name: str, precision: str | None, threads: int | None, is_outermost: bool
    ) -> None:
        super().__init__(module, name)
        self.settings = precision, threads, is_outermost
        self._dispatcher, self.history = Dispatcher(precision, threads, warns=False), _History()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "history"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, history=_History())

    @hidden_from_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with calling():
            history, is_held = self.history, _are_inner_parts_held.get()
            streak = history.streaks[torch.is_grad_enabled()]
            if is_held and streak.misses >= _WARM_UP_CALLS:
                return self.original(*args, **kwargs)
            if streak.skipped:
                streak.skipped, history.calls = streak.skipped - 1, history.calls + 1
                return self._in_pytorch(args, kwargs, holds=streak.holds)
            if is_being_transformed(args):
                return self.original(*args, **kwargs)
            history.calls += not is_held
            return self._dispatch(args, kwargs, streak, may_compile=not is_held)

    def _in_pytorch(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, holds: bool) -> Any:
        token = _are_inner_parts_held.set(holds)
        try:
            return self.original(*args, **kwargs)
        finally:
            _are_inner_parts_held.reset(token)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], streak: _Streak, *, may_compile: bool) -> Any:
        history, trial, watched, reason = self.history, None, None, ""
        streak.holds = streak.misses < 2 * _WARM_UP_CALLS
        try:
            call, kind = self._sorted(args, kwargs)
            trial = history.trials.setdefault(kind, _Trial())
            trial.calls += 1
            result = self._native(call, kind, trial, may_compile=may_compile)
            if result is not MISSED:
                history.native_calls, streak.misses = history.native_calls + 1, 0
                return result
            watched = Reads(call) if trial.calls == _WARM_UP_CALLS and streak.misses < 4 * _WARM_UP_CALLS else None
        except Exception as error:  # whatever went wrong, PyTorch gives the result or its own error
            reason, streak.holds = _text(error), isinstance(error, NoGain) and error.covers_inner_parts
            if isinstance(error, NoGain) and not history.native_calls:  # the next call is unlikely to do better
                streak.misses += _MOST_SKIPPED
        streak.misses += 1
        # Even finding that there is no code takes time, so a part that keeps missing looks less and less often.
        streak.skipped = min(streak.misses // 4, _MOST_SKIPPED) if may_compile else 0
        start = time.perf_counter()
        try:
            result = self._in_pytorch(args, kwargs, holds=streak.holds or not may_compile)
        except Exception:
            if trial:  # the fault was in this call's arguments
                trial.refusal = ""
            raise
        history.seconds = time.perf_counter() - start
        history.budget.earn(history.seconds * (1 + streak.skipped))
        if trial and watched:
            reason = trial.refusal = _objection(watched, history.seconds)
        if reason and len(history.reasons) < _MOST_REASONS:
            history.reasons[reason] = None
        return result

    def _sorted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Kind]:
        if torch.is_autocast_enabled("cpu"):
            raise Error("autocast is on; pass precision='bfloat16' to accelerate in its place")
        call = self._dispatcher.call(self.module, args, kwargs, self.original)
        kind = self._dispatcher.kind(call)
        return (call, kind) if kind else self._dispatcher.add_kind(call)

    def _look_up(self, call: Call) -> None:
        """Do all that a call does before its native code runs."""
        call, kind = self._sorted(*call.arguments)
        next(iter(kind.paths.values())).known(call)

    def _native(self, call: Call, kind: Kind, trial: _Trial, *, may_compile: bool) -> Any:
        """The result, or `MISSED` while it is too early to tell. The reason for staying in PyTorch is raised."""
        magnitude = sum(x.numel() for x in call.tensors[: call.argument_count]).bit_length() // 2
        history, key = self.history, (magnitude, torch.is_grad_enabled())
        if known := trial.races.get(key):
            known.require_gain()
            if (result := kind.run(call)) is not MISSED:
                history.budget.earn(known.eager, saved=known.eager - known.native)
                return result
        if trial.refusal:
            raise Error(trial.refusal)
        if not may_compile or trial.calls <= _WARM_UP_CALLS:
            return MISSED
        if history.seconds < _LEAST_SECONDS and not self.settings[2]:
            raise NoGain(_SHORT, covers_inner_parts=True)
        if history.budget.is_spent():
            raise NoGain(_OVER_BUDGET, covers_inner_parts=history.native_calls > history.calls / 100)
        with alone() as is_alone:
            if not is_alone:
                return MISSED
            try:
                with history.budget.spending(lambda: self._dispatcher.trace_count):
                    prepared, checked = self._dispatcher.prepare(call)
                    assert checked
                    trial = history.trials.setdefault(self._dispatcher.kind(call := call.renewed()) or kind, trial)
                    if key not in trial.races:
                        trial.races[key] = race(call, prepared, checked, functools.partial(self._look_up, call))
            except Exception as error:
                trial.refusal = _text(error)
                raise
        trial.races[key].require_gain()
        try:
            return checked(prepared)
        except GuardFailure:  # rounding has decided a tie the other way
            return MISSED

    def describe(self, path: str) -> Iterator[str]:
        history, owner = self.history, type(self.module).__name__
        title = f"{path}.{self.name} ({owner})" if path else f"{owner}.{self.name}"
        if history.native_calls:
            gains = [x.eager / x.native for trial in history.trials.values() for x in trial.races.values()]
            pace = f", up to {max(gains):.1f} times as fast" if gains else ""
            yield f"{title}: native in {history.native_calls} of {history.calls} calls{pace}"
        else:
            yield f"{title}: PyTorch" + ("" if history.reasons else ", as no kind of call has come three times yet")
        yield from (f"    in PyTorch: {reason}" for reason in history.reasons)


def _text(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _objection(watched: Reads, seconds: float) -> str:
    """What one call in PyTorch shows against compiling, at no cost in runs or traces."""
    if changed := watched.changed() + watched.grown():
        return f"each call changes {changed[0]!r} outside the module's own attributes"
    if (count := len(watched.guards())) * _GUARD_SECONDS > max(seconds, 1e-3):
        return f"its code can reach {count:,} values outside it, and checking them would take longer than a call"
    return ""


def _checked(model: M) -> M:
    if not isinstance(model, torch.nn.Module):
        raise Error(f"expected a torch.nn.Module, not {type(model).__name__}")
    return model


def _may_gain(module: torch.nn.Module) -> bool:
    """One of PyTorch's own layers is a single operator, unless it is recurrent or holds other layers."""
    home = type(module).forward.__module__ or ""
    if not home.startswith("torch.") or isinstance(module, torch.nn.RNNBase):
        return not home.startswith("lstmc.")
    return type(module).forward is not torch.nn.Module.forward and next(module.children(), None) is not None


def _parts(module: torch.nn.Module) -> list[Part]:
    return [x for x in vars(module).values() if isinstance(x, Part)]


def _install(module: torch.nn.Module, settings: dict[str, Any]) -> None:
    vars(module).update({name: Part(module, name, *own) for name, own in settings.items()})
    vars(module)["__reduce_ex__"] = functools.partial(_reduced, module)


def _reduced(module: torch.nn.Module, protocol: int) -> Any:
    """A copy gets parts of its own. Those of a shallow one would otherwise run the original module."""
    reduced: Any = type(module).__reduce_ex__(module, max(protocol, 2))
    if reduced[0] is not copyreg.__newobj__ or not isinstance(reduced[2], dict):  # type: ignore[attr-defined]
        return reduced
    parts = {part.name: part.settings for part in _parts(module) if part.previous is None}
    state = {name: value for name, value in reduced[2].items() if name not in (*parts, "__reduce_ex__")}
    return pickles.restore, ("accelerated", type(module), parts), state


def unpickle(kind: Any, settings: dict[str, Any]) -> torch.nn.Module:
    """An empty module, which is then given its state."""
    module: torch.nn.Module = kind.__new__(kind)
    _install(module, settings)
    return module
