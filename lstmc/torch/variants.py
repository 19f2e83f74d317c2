"""The choice of the code for a call, among the traces of its kind."""

from __future__ import annotations

import contextlib
import warnings
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from cachetools import FIFOCache

from lstmc.errors import Error
from lstmc.support.guards import Guards
from lstmc.torch.calls import Call
from lstmc.torch.escapes import refuse_changes, refuse_escapes
from lstmc.torch.execution import MOST_SHAPES, Checked, CompiledTrace
from lstmc.torch.reads import Reads
from lstmc.torch.reference import depends_on_strides
from lstmc.torch.sizes import Trace, free_sizes, general_trace, trial_sizes

# A guess from an example with a batch of one, or with two equal sizes, may be too narrow. Later calls get their own.
_MOST_GUESSES = 3

_TRACES_BEFORE_WARNING, _CHANGES_BEFORE_WARNING = 8, 64
_CHANGING = "a global or an object that it reads keeps changing; hold that value in a tensor of the module"
MOST_KINDS, _MOST_STATES = 64, 4


@dataclass
class _State:
    """What has been traced and checked while the state outside the call was as the guards describe it."""

    guards: Guards
    guesses: list[CompiledTrace | None] = field(default_factory=list)
    exact: FIFOCache[Hashable, CompiledTrace] = field(default_factory=lambda: FIFOCache(MOST_KINDS))
    chosen: FIFOCache[Hashable, Checked] = field(default_factory=lambda: FIFOCache(MOST_SHAPES))


class Variants:
    """The code for calls of one kind. A trace serves a size and a state only once it has agreed with PyTorch there."""

    def __init__(self, precision: str | None, threads: int) -> None:
        self._options = precision, threads
        self._states: deque[_State] = deque(maxlen=_MOST_STATES)  # the newest first, as in `_proven`
        self._proven: deque[CompiledTrace] = deque(maxlen=_MOST_STATES)
        self._trace_count = self._change_count = 0

    def prepare(self, call: Call) -> None:
        """Trace, so that what is not supported is refused now."""
        state = self._state(call)
        if not self._guess(call, state):
            self._exactly(call, state, _occasion(call, with_strides=depends_on_strides(call)))
        state.guards = Reads(call).guards()

    def executable(self, call: Call) -> Checked:
        state, key = self._state(call), _occasion(call, with_strides=True)
        if key not in state.chosen:
            state.chosen[key] = self._choose(call, state)
            state.guards = Reads(call).guards()  # the runs may have filled a cache, or counted themselves
        return state.chosen[key]

    def _state(self, call: Call) -> _State:
        for state in self._states:
            if state.guards.hold():
                return state
        if self._states:  # a flag that leaves the course as it was may have turned on a recording
            refuse_escapes(call, {})
            refuse_changes(call, {})
            self._change_count += 1
            if self._change_count == _CHANGES_BEFORE_WARNING:
                message = f"{type(call.module).__name__} is checked against PyTorch again and again, as {_CHANGING}"
                warnings.warn(message, stacklevel=2)
        self._states.appendleft(_State(Reads(call).guards()))
        return self._states[0]

    def _choose(self, call: Call, state: _State) -> Checked:
        key = _occasion(call, with_strides=(is_strided := depends_on_strides(call)))
        if is_strided:  # which no other trace serves, and whose own serves no other call
            return (state.exact.get(key) or self._exactly(call, state, key)).checked(call, call.tensors)
        if exact := state.exact.get(key):
            return self._checked(exact, call)
        guesses = [guess for guess in state.guesses if guess and guess.fits(call)]
        # What has changed may have no bearing on the course, so the traces of other states are tried too.
        for known in dict.fromkeys([*guesses, *(other for other in self._proven if other.fits(call))]):
            with contextlib.suppress(Error):
                return self._checked(known, call)
        may_guess = not guesses and None not in state.guesses and len(state.guesses) < _MOST_GUESSES
        if may_guess and (guess := self._guess(call, state)):
            with contextlib.suppress(Error):
                return self._checked(guess, call)
        return self._checked(self._exactly(call, state, key), call)

    def _checked(self, executable: CompiledTrace, call: Call) -> Checked:
        checked = executable.checked(call, call.tensors)
        if executable not in self._proven:
            self._proven.appendleft(executable)
        return checked

    def _guess(self, call: Call, state: _State) -> CompiledTrace | None:
        free = free_sizes(call)
        refuse_escapes(call, trial_sizes(free))
        refuse_changes(call, trial_sizes(free))
        if not free:
            return None
        trace = general_trace(call, free)
        state.guesses.append(self._executable(call, trace) if trace else None)
        return state.guesses[-1]

    def _exactly(self, call: Call, state: _State, key: Hashable) -> CompiledTrace:
        executable = state.exact[key] = self._executable(call, Trace.exact(call))
        return executable

    def _executable(self, call: Call, trace: Trace) -> CompiledTrace:
        self._trace_count += 1
        cause = "its code differs from size to size; pad the inputs to a few sizes"
        warn_at(self._trace_count, call, _CHANGING if len(self._states) == _MOST_STATES else cause)
        return CompiledTrace(trace, *self._options)


def _occasion(call: Call, *, with_strides: bool) -> Hashable:
    """A module may take another course without autograd."""
    strides = tuple(map(torch.Tensor.stride, call.tensors)) if with_strides else ()
    return call.shapes, strides, torch.is_grad_enabled(), torch.is_inference_mode_enabled()


def warn_at(count: int, call: Call, cause: str) -> None:
    if count == _TRACES_BEFORE_WARNING:
        warnings.warn(f"{type(call.module).__name__} has been compiled {count} times, as {cause}", stacklevel=2)
