"""The choice of the code for a call, among the traces of its kind."""

from __future__ import annotations

import contextlib
import warnings
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch
from cachetools import FIFOCache

from lstmc.errors import Error
from lstmc.support.guards import Guards
from lstmc.torch.assumptions import Answers, ReadSize
from lstmc.torch.calls import Call, Fold
from lstmc.torch.courses import Axis, Course
from lstmc.torch.escapes import refuse_changes, refuse_escapes
from lstmc.torch.execution import MOST_SHAPES, Checked, CompiledTrace, GuardFailure
from lstmc.torch.origins import RECORDING
from lstmc.torch.reads import Reads
from lstmc.torch.reference import depends_on_strides, record_code
from lstmc.torch.sizes import Trace, compares_alike, find_fold, free_sizes, general_trace, trial_sizes

# A guess from an example with a batch of one, or with two equal sizes, may be too narrow. Later calls get their own.
_MOST_GUESSES = 3

_TRACES_BEFORE_WARNING, _CHANGES_BEFORE_WARNING = 8, 64
_CHANGING = "a global or an object that it reads keeps changing; hold that value in a tensor of the module"
MOST_KINDS, _MOST_STATES = 64, 4


@dataclass
class _State:
    """What has been traced and checked while the state outside the call was as the guards describe it."""

    guards: Guards
    recorded: Hashable = None  # the extent of the recording that the guards cover
    guesses: list[CompiledTrace | None] = field(default_factory=list)
    exact: FIFOCache[Hashable, CompiledTrace] = field(default_factory=lambda: FIFOCache(MOST_KINDS))
    # Checks that hold for other sizes too: those of the results, and for a trace with no guess, those of the course.
    compared: dict[Hashable, Checked] = field(default_factory=dict)
    general: dict[Hashable, list[tuple[Checked, Course]]] = field(default_factory=dict)
    chosen: FIFOCache[Hashable, Checked] = field(default_factory=lambda: FIFOCache(MOST_SHAPES))


class Variants:
    """The code for one kind and path. A trace serves a size and a state only once it has agreed with PyTorch there."""

    def __init__(self, answers: Answers, precision: str | None, threads: int, *, warns: bool) -> None:
        self._answers, self._options, self._warns = answers, (precision, threads), warns
        self._size_count = len({x for _, found in answers for x in found if isinstance(x, ReadSize)})
        self._fold: Fold | None = None
        self._states: deque[_State] = deque(maxlen=_MOST_STATES)  # the newest first, as in `_proven`
        self._proven: deque[CompiledTrace] = deque(maxlen=_MOST_STATES)
        self.trace_count = self._change_count = self._search_count = 0

    def assumed(self, call: Call, sizes: Sequence[int], *, may_search: bool = False) -> Call:
        """The call as the traces take it."""
        if may_search and not self._fold and self._search_count < _MOST_GUESSES:
            self._fold, self._search_count = find_fold(call.assuming(self._answers, sizes)), self._search_count + 1
        return call.assuming(self._answers, sizes, self._fold)

    def known(self, call: Call) -> tuple[Call, Checked] | None:
        """The call as the traces take it, and its code, if that needs no run in PyTorch."""
        if not (state := self._current()):
            return None
        call = self.assumed(call, self._read_sizes(call))
        with contextlib.suppress(KeyError):
            return call, state.chosen[key := _occasion(call, with_strides=True)]
        family = _family(call)
        for checked, course in (*state.general.get(family, ()), *state.general.get((family, _fixed(call)), ())):
            if checked.executable.fits(call) and course.holds(call.shapes):
                if not call.variable_places:  # such a call may never come again
                    state.chosen[key] = checked
                return call, checked
        return None

    def extended(self, call: Call) -> tuple[Call, Checked] | None:
        """As `known`, after a check in PyTorch that shows nothing new. A loop needs one for each new shape."""
        state = self._current()
        if not state or state.recorded != RECORDING.extent or not all(x.is_contiguous() for x in call.tensors):
            return None
        with contextlib.suppress(Error, GuardFailure):
            call = self.assumed(call, self._read_sizes(call))
            if guess := next((x for x in state.guesses if x and x in self._proven and x.fits(call)), None):
                record_code(call)
                is_known = state.recorded == RECORDING.extent and state.guards.hold()
                if is_known and guess.check_course(call, call.tensors):
                    checked = state.chosen[_occasion(call, with_strides=True)] = self._compared(guess, call, state)
                    return call, checked
        return None

    def fits(self, call: Call) -> bool:
        """Whether a trace that has agreed with PyTorch takes the call's shapes."""
        return any(executable.fits(self.assumed(call, ())) for executable in list(self._proven))

    def _read_sizes(self, call: Call) -> list[int]:
        """Any trace may compute them, since the guard of the one that then runs has the last word."""
        if not self._size_count:
            return []
        for executable in list(self._proven):
            sizes: list[int] = []
            with contextlib.suppress(Error):
                for slot in range(self._size_count):
                    sizes.append(max(executable.read_size(slot, self.assumed(call, sizes).tensors), 0))
                return sizes
        raise GuardFailure

    def prepare(self, call: Call) -> None:
        """Trace, so that what is not supported is refused now."""
        state = self._state(call)
        if not self._guess(call, state):
            self._exactly(call, state, _occasion(call, with_strides=depends_on_strides(call)))
        state.guards = Reads(call).guards()

    def executable(self, call: Call, *, is_doubted: bool, is_steady: bool) -> Checked:
        """With `is_doubted`, the results are compared at these very sizes."""
        state, key = self._state(call), _occasion(call, with_strides=True)
        if is_doubted:
            state.compared.clear()
        if is_doubted or key not in state.chosen:
            state.chosen[key] = self._choose(call, state, is_steady=is_steady)
            state.guards = Reads(call).guards()  # the runs may have filled a cache, or counted themselves
            state.recorded = RECORDING.extent
        return state.chosen[key]

    def _current(self) -> _State | None:
        return next((state for state in self._states if state.guards.hold()), None)

    def _state(self, call: Call) -> _State:
        if state := self._current():
            return state
        if self._states:  # a flag that leaves the course as it was may have turned on a recording
            for key in RECORDING.changed_files():  # a module that still reads one will note it again
                RECORDING.files.pop(key, None)
            refuse_escapes(call, {})
            refuse_changes(call, {})
            self._change_count += 1
            if self._warns and self._change_count == _CHANGES_BEFORE_WARNING:
                message = f"{type(call.module).__name__} is checked against PyTorch again and again, as {_CHANGING}"
                warnings.warn(message, stacklevel=2)
        self._states.appendleft(_State(Reads(call).guards()))
        return self._states[0]

    def _choose(self, call: Call, state: _State, *, is_steady: bool) -> Checked:
        key = _occasion(call, with_strides=(is_strided := depends_on_strides(call)))
        if is_strided:  # which no other trace serves, and whose own serves no other call
            return (state.exact.get(key) or self._exactly(call, state, key)).checked(call, call.tensors)
        if exact := state.exact.get(key):
            return self._checked(exact, call, state)
        guesses = [guess for guess in state.guesses if guess and guess.fits(call)]
        # What has changed may have no bearing on the course, so the traces of other states are tried too.
        for known in dict.fromkeys([*guesses, *(other for other in self._proven if other.fits(call))]):
            with contextlib.suppress(Error):
                return self._checked(known, call, state)
        while None not in state.guesses and len(state.guesses) < _MOST_GUESSES:
            # Where the code compares a size with a number between the trial's and the call's, another guess may serve.
            if any(
                x.pattern.base.holds(call.shapes) or (x.pattern.lengths and not call.variable_places) for x in guesses
            ):
                break
            if not (guess := self._guess(call, state, at_own_sizes=bool(guesses), is_steady=is_steady)):
                break
            with contextlib.suppress(Error):
                return self._checked(guess, call, state)
            guesses.append(guess)
        return self._checked(self._exactly(call, state, key), call, state)

    def _checked(self, executable: CompiledTrace, call: Call, state: _State) -> Checked:
        executable.check_course(call, call.tensors)
        return self._compared(executable, call, state)

    def _compared(self, executable: CompiledTrace, call: Call, state: _State) -> Checked:
        family, pattern = _family(call), executable.pattern
        # The lengths that the guess was made from say nothing about it, and a shorter loop may leave weights unread.
        lengths = [min(call.shapes[i][axis], n + 2) for (i, axis), n in pattern.lengths.items()]
        # A course does not show a branch within an operator, or in a backward pass.
        key = executable, family, pattern.base.truths(call.shapes), *lengths
        if not (checked := state.compared.get(key)):
            checked = executable.compared(call, call.tensors)
            if (pattern.base.symbols or pattern.lengths) and not checked.sharing and len(state.compared) < MOST_SHAPES:
                state.compared[key] = checked
                if not pattern.lengths and pattern.base.holds(call.shapes):
                    state.general.setdefault(family, []).append((checked, pattern.base))
        if pattern.lengths and call.variable_places and key in state.compared:
            # A loop is a guess at other lengths, but at these its course holds for other values of the variables.
            course = pattern.at_any(call.variable_places)
            if course and course.holds(call.shapes) and compares_alike(call, pattern.lengths):
                state.general.setdefault((family, _fixed(call)), []).append((checked, course))
        if executable not in self._proven:
            self._proven.appendleft(executable)
        return checked

    def _guess(
        self, call: Call, state: _State, *, at_own_sizes: bool = False, is_steady: bool = False
    ) -> CompiledTrace | None:
        free = free_sizes(call, is_hasty=True, only_long=is_steady)
        refuse_escapes(call, trial_sizes(free))
        refuse_changes(call, trial_sizes(free))
        own = {name: call.shapes[x.axes[0][0]][x.axes[0][1]] for name, x in free.items()}
        if is_steady:  # a long loop is still traced at short lengths
            long = {name for name, x in free.items() if x.is_length and own[name] > 2 * x.size}
            changing = _changing_numbers(call, is_first=not (state.exact or state.guesses))
            free = {name: x for name, x in free.items() if name in long or not changing.isdisjoint(x.axes)}
        if at_own_sizes:
            free = {name: x if x.is_length else replace(x, size=own[name]) for name, x in free.items()}
        if not free:
            return None
        trace = general_trace(call, free)
        state.guesses.append(self._executable(call, trace) if trace else None)
        return state.guesses[-1]

    def _exactly(self, call: Call, state: _State, key: Hashable) -> CompiledTrace:
        executable = state.exact[key] = self._executable(call, Trace.exact(call))
        return executable

    def _executable(self, call: Call, trace: Trace) -> CompiledTrace:
        self.trace_count += 1
        cause = "its code differs from size to size; pad the inputs to a few sizes"
        if self._warns:
            warn_at(self.trace_count, call, _CHANGING if len(self._states) == _MOST_STATES else cause)
        return CompiledTrace(trace, *self._options)


def _changing_numbers(call: Call, *, is_first: bool) -> set[Axis]:
    """Those that may change while the arguments' shapes stay as they are.

    A size that Python reads, such as `lengths.max()`, is at first taken to follow an axis that has just that length.
    """
    lengths = {size for (place, _), size in call.axes().items() if place < call.argument_count and is_first}
    numbers = {axis: size for axis, size in call.axes().items() if axis[0] >= call.held_count}
    return {axis for axis, size in numbers.items() if axis[0] in call.variable_places or size not in lengths}


def _occasion(call: Call, *, with_strides: bool) -> Hashable:
    """A module may take another course without autograd."""
    strides = tuple(map(torch.Tensor.stride, call.tensors)) if with_strides else ()
    return call.shapes, strides, torch.is_grad_enabled(), torch.is_inference_mode_enabled()


def _family(call: Call) -> Hashable:
    """Calls that a trace's conditions do not tell apart. They take every size to be at least 2."""
    small = tuple([tuple([min(size, 2) for size in x.shape]) for x in call.tensors])
    strides = tuple([() if x.is_contiguous() else (x.shape, x.stride()) for x in call.tensors])
    return small, strides, torch.is_grad_enabled(), torch.is_inference_mode_enabled()


def _fixed(call: Call) -> Hashable:
    """The shapes of all but the variables."""
    return (shapes := call.shapes)[: call.held_count], shapes[call.variable_places.stop :]


def warn_at(count: int, call: Call, cause: str) -> None:
    if count == _TRACES_BEFORE_WARNING:
        warnings.warn(f"{type(call.module).__name__} has been compiled {count} times, as {cause}", stacklevel=2)
