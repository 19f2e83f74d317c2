"""The course of a run: the operators that its results depend on, with their operands and their other arguments.

Two runs that take the same course compute the same function, so comparing courses needs neither telling data nor a
tolerance for rounding. A course is a flat sequence of tokens. Each has a kind, such as an operator or "an earlier
result", and a number, such as an index or the place of that result. A loop repeats its kinds, and its numbers advance
evenly, which is how `Pattern` predicts the course at other lengths.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lstmc.errors import Error
from lstmc.support.limits import MAX_SIZE
from lstmc.torch.origins import PACKERS, calling_module, current_line, is_traced

Axis = tuple[int, int]  # which of a call's tensors, and which of its axes

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_AUGMENTED = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
# They matter though nothing uses their results. `__set__` is an assignment to an attribute such as `data`.
_WRITERS = {"__setitem__", "__set__", "register_hook", "retain_grad", "backward", *(f"__i{x}__" for x in _AUGMENTED)}
_CONVERSIONS = {f"__{name}__" for name in ("bool", "int", "index", "float", "array")}
_READERS = {*_CONVERSIONS, "item", "tolist", "numpy", "is_nonzero", "equal", "allclose"}
_LARGEST_NUMBER = 2**40  # what is larger stands for "no limit", and would swamp the differences between steps
_FEWEST_STEPS = 5
UNINITIALISED = "uninitialised"  # as from `torch.FloatTensor(2, 3)`, which no mode sees. It matches any kind.
_ANY, _NO_NUMBER = math.nan, 1e30  # one differs from no number of a course, and the other from all
_NUMBERS = (int, float)
_FACTS = {int, bool, torch.Size, torch.dtype, torch.device}  # results that hold no tensor

_Token = tuple[int, Any, int]  # the hash of its kind, its number, and the event whose result it is, or -1
_NUMBER, _END = hash("number"), (hash("end"), 0, -1)


class _Event(NamedTuple):
    end: int  # of its tokens
    name: str
    result_count: int
    writes: bool
    line: str


@dataclass(frozen=True, eq=False)
class Course:
    kinds: NDArray[np.int64]  # hashes
    numbers: NDArray[np.float64]
    lines: NDArray[Any]
    formulas: Mapping[int, Any]  # by token, for the numbers that a trace knows in terms of its symbolic sizes
    symbols: Mapping[Any, Axis]
    conditions: Sequence[Any]  # on the symbolic sizes, under which a trace has seen this course taken
    requirements: Container[Any]  # those of the conditions without which the trace is wrong, whatever the course

    @property
    def thresholds(self) -> set[int]:
        """The sizes at and beside the numbers that a symbolic size was compared with."""
        compared = {abs(int(x)) for condition in self.conditions for x in condition.atoms() if x.is_Integer}
        return {n + offset for n in compared if n <= MAX_SIZE for offset in (-1, 0, 1)}

    def holds(self, shapes: Sequence[torch.Size]) -> bool:
        """Whether these sizes meet the conditions."""
        return all(self.truths(shapes))

    def truths(self, shapes: Sequence[torch.Size]) -> tuple[bool, ...]:
        """Whether these sizes meet each of the conditions."""
        if not self.conditions:
            return ()
        try:
            return tuple(self._conditions(*[shapes[place][axis] for place, axis in self.symbols.values()]))
        except (ArithmeticError, NameError):  # a divisor is zero, or a condition is not on the sizes alone
            return (False,) * len(self.conditions)

    def breaks_requirement(self, shapes: Sequence[torch.Size]) -> bool:
        pairs = zip(self.conditions, self.truths(shapes), strict=True) if self.requirements else ()
        return any(condition in self.requirements and not is_met for condition, is_met in pairs)

    @cached_property
    def _conditions(self) -> Any:
        # SymPy is slow to load, and only a trace has conditions.
        from sympy import lambdify  # type: ignore[import-untyped]
        from torch.utils._sympy.printers import PythonPrinter

        modules = [{"math": math, "torch": torch}]
        return lambdify(list(self.symbols), list(self.conditions), modules, printer=PythonPrinter())

    def numbers_at(self, shapes: Sequence[torch.Size]) -> NDArray[np.float64]:
        sizes = {symbol: shapes[place][axis] for symbol, (place, axis) in self.symbols.items()}
        values = {formula: _evaluated(formula, sizes) for formula in set(self.formulas.values())}
        numbers = self.numbers.copy()
        numbers[list(self.formulas)] = [values[formula] for formula in self.formulas.values()]
        return numbers


class Recorder(torch.overrides.TorchFunctionMode):
    """Notes each call of PyTorch's functions, on real tensors or on a trace's."""

    def __init__(self, inputs: Sequence[Tensor], shapes: Sequence[Any]) -> None:
        super().__init__()
        self._events: list[_Event] = []
        self._tokens: list[_Token] = []
        # Tensors and their storages, by id. No mode sees `Variable(x)` or `torch.FloatTensor(x)`, so their results
        # are known only by their storage.
        self._known: dict[int, tuple[weakref.ref[Any], _Token]] = {}
        self._has_autograd = torch.is_grad_enabled()
        self._symbols: dict[Any, Axis] = {}
        self._environment: Any = None
        self.is_paused = False
        for place, x in enumerate(inputs):
            self._name(x, (hash(f"input {place}"), 0, -1))
            for axis, size in enumerate(shapes[place]):
                if isinstance(size, SYMBOLIC):
                    self._symbols[size.node.expr], self._environment = (place, axis), size.node.shape_env

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Every new shape of a loop takes a recorded run, so this has to be quick."""
        result = func(*args, **(kwargs := kwargs or {}))
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        writes = name in _WRITERS or (name[-1] == "_" != name[0]) or kwargs.get("inplace") or "out" in kwargs
        # Python may branch on what it reads, so a read that no `Assumer` has answered counts like a write.
        reads = name in _READERS and is_traced()
        if self.is_paused or (type(result) in _FACTS and not (writes or reads)):
            return result
        if not writes:
            result = self._distinct(result)
        made = [y for y in result if isinstance(y, Tensor)] if isinstance(result, tuple | list) else []
        if (made := [result] if isinstance(result, Tensor) else made) or writes or reads:
            if torch.is_grad_enabled() > self._has_autograd:
                raise Error(
                    f"{current_line()}: forward turns autograd on within no_grad, but the results of a compiled call "
                    "would have no gradient; turn it on around the call"
                )
            # Where a slice or a stride makes a size uneven in the length, only the shape shows it.
            shapes = [y.shape for y in made[:1] + made[-1:]]
            if calling_module() in PACKERS:  # a trace has only stand-ins for the sizes of a packed sequence
                shapes, args = [], () if name == "zeros" else args[:-1] if name == "_pad_packed_sequence" else args
            has_autograd = torch.is_grad_enabled() if self._has_autograd else _ANY
            self._tokens.append((hash((name, made[0].dtype if made else None)), has_autograd, -1))
            self._note([*args, *sorted(kwargs.items()), *shapes])
            for place, y in enumerate(made):
                self._name(y, (hash(name), place, len(self._events)))
            self._events.append(_Event(len(self._tokens), name, len(made), bool(writes or reads), current_line()))
        return result

    def stand_for(self, new: Tensor, old: Tensor) -> None:
        self._name(new, self._tensor_token(old))

    def _name(self, x: Tensor, token: _Token) -> None:
        for holder in (x, x.untyped_storage()) if x.layout is torch.strided else (x,):
            self._known[id(holder)] = weakref.ref(holder), token

    def _distinct(self, result: Any) -> Any:
        """Whether a call that changes nothing gives back its own operand depends on the sizes, and on tracing."""
        if type(result) in (tuple, list):
            return type(result)(map(self._distinct, result))
        return torch.ops.aten.alias(result) if isinstance(result, Tensor) and self._token_of(result) else result

    def _token_of(self, holder: Any) -> _Token | None:
        reference, token = self._known.get(id(holder), (None, None))
        return token if reference and reference() is holder else None

    def _tensor_token(self, x: Tensor) -> _Token:
        if token := self._token_of(x):
            return token
        with torch._C.DisableTorchFunction():
            return self._token_of(x.untyped_storage()) or (hash(_contents(x)), 0, -1)

    def _note(self, values: Iterable[Any]) -> None:
        """Add the tokens of these values, and one that ends them."""
        add = self._tokens.append
        for x in values:
            if (isinstance(x, _NUMBERS) and abs(x) < _LARGEST_NUMBER) or type(x) in SYMBOLIC:
                add((_NUMBER, x, -1))
            elif isinstance(x, Tensor):
                add(self._tensor_token(x))
            elif isinstance(x, tuple | list | range):
                self._note(x)
            elif isinstance(x, slice):
                self._note(("slice", x.start, x.stop, x.step))
            elif isinstance(x, np.ndarray | np.generic):
                self._note([x.tolist()])
            else:
                add((hash(repr(x).partition(" at 0x")[0]), 0, -1))
        add(_END)

    def course(self, outputs: Sequence[Tensor]) -> Course:
        """Without the operators that neither the outputs nor a write depend on, such as those of an assertion."""
        self._note(outputs)
        events = [*self._events, _Event(len(self._tokens), "return", 0, True, "forward")]
        starts, (kinds, given, sources) = [0, *(event.end for event in events)], zip(*self._tokens, strict=True)
        live = {index for index, event in enumerate(events) if event.writes}
        for index in reversed(range(len(events))):
            if index in live:
                live.update(sources[starts[index] : starts[index + 1]])
        firsts = np.zeros(len(events) + 1)  # the number of each event's first result, and last 0 for other tokens
        counts: Counter[str] = Counter()  # of each operator's own results, so that an odd first step shifts no others
        for index in sorted(live - {-1}):
            firsts[index] = counts[events[index].name]
            counts[events[index].name] += events[index].result_count
        owners = np.repeat(np.arange(len(events)), np.diff(starts))
        kept = np.flatnonzero(np.isin(owners, list(live)))
        found = [given[place] for place in kept.tolist()]
        formulas = {place: x.node.expr for place, x in enumerate(found) if type(x) in SYMBOLIC}
        for place in formulas:
            found[place] = found[place].node.hint or 0
        numbers = np.array(found, np.float64) + firsts[np.array(sources)[kept]]
        lines = np.array([event.line for event in events], object)[owners[kept]]
        conditions = list(dict.fromkeys(guard.expr for guard in self._environment.guards)) if self._symbols else []
        # An operator that takes only plain numbers fixes a formula such as `T // 2`, which its token does not show.
        equations = {x for x in conditions if self._environment.replace(x).is_Equality}
        limits = {abs(x) < 2**62 for formula in set(formulas.values()) for x in formula.find(_may_overflow)}
        facts = formulas, self._symbols, [*conditions, *limits], equations | limits
        return Course(np.array(kinds, np.int64)[kept], numbers, lines, *facts)


@contextlib.contextmanager
def unrecorded() -> Iterator[Callable[[Tensor, Tensor], None]]:
    """For operators that only a trace runs. It gives a function by which a new tensor takes an old one's place."""
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    # Within one of PyTorch's functions, nothing is being recorded anyway.
    recorder = next((mode for mode in modes if isinstance(mode, Recorder)), None) or Recorder([], [])
    with mock.patch.object(recorder, "is_paused", True):
        yield recorder.stand_for


class _Segment(NamedTuple):
    """Tokens from `start` on, as `steps` repetitions of `period` of them."""

    start: int
    period: int
    steps: int


@dataclass(frozen=True, eq=False)
class Pattern:
    """The course that a trace stands for, at any sizes. It makes the same guess about loops as `lengths.py` does.

    `base` was recorded with the `lengths`, and each of `longer` with one of them, in order, larger by one.
    """

    base: Course
    longer: Sequence[Course]
    lengths: Mapping[Axis, int]

    def departure(self, course: Course, shapes: Sequence[torch.Size]) -> str | None:
        """The line at which a course on tensors of these shapes first differs from the pattern, if it does."""
        kinds, numbers, slack = self._predicted(shapes)
        common = min(len(kinds), len(course.kinds))
        wrong = (kinds[:common] != course.kinds[:common]) & (kinds[:common] != hash(UNINITIALISED))
        wrong |= abs(numbers[:common] - course.numbers[:common]) > slack[:common]
        if wrong.any():
            return str(course.lines[wrong.argmax()])
        is_broken = any(own.breaks_requirement(shapes) for own in (self.base, *self.longer))
        return "forward" if is_broken or len(kinds) != len(course.kinds) else None

    def at_any(self, places: Container[int]) -> Course | None:
        """The base with only its conditions on the sizes of these tensors, if they are the same at every length."""
        symbols = {symbol for symbol, (place, _) in self.base.symbols.items() if place in places}
        own = [{x for x in course.conditions if x.free_symbols & symbols} for course in (self.base, *self.longer)]
        is_fixed = any(place in places for place, _ in self.lengths)
        return None if is_fixed or any(x != own[0] for x in own) else replace(self.base, conditions=list(own[0]))

    def is_too_short(self, shapes: Sequence[torch.Size]) -> bool:
        """Whether a length is less than the steps that stand outside its loop, so that no course is predicted."""
        return any(self._steps(segments, shapes) < 0 for segments in zip(*self._segments, strict=True))

    def _steps(self, segments: Sequence[_Segment], shapes: Sequence[torch.Size]) -> int:
        return int(_extrapolated(np.array([segment.steps for segment in segments]), self._excesses(shapes)))

    def _excesses(self, shapes: Sequence[torch.Size]) -> NDArray[Any]:
        return np.array([shapes[place][axis] - length for (place, axis), length in self.lengths.items()])

    @cached_property
    def _segments(self) -> list[list[_Segment]]:
        """For each course. There are none if the courses differ in more than their numbers and their trip counts."""
        courses = [self.base, *self.longer]
        growth = max(len(course.kinds) for course in courses) - len(self.base.kinds)
        found = [_segments(course, growth) for course in courses]
        bodies = {
            tuple(course.kinds[start : start + period].tobytes() for start, period, _ in segments)
            for course, segments in zip(courses, found, strict=True)
        }
        return found if len(bodies) == 1 else []

    def _predicted(self, shapes: Sequence[torch.Size]) -> list[NDArray[Any]]:
        """The kinds, the numbers, and how far rounding may have moved each number."""
        excesses = self._excesses(shapes)
        known = [course.numbers_at(shapes) for course in (self.base, *self.longer)]
        parts = [(self.base.kinds[:0], np.zeros(0), np.zeros(0))]
        for segments in zip(*self._segments, strict=True):
            start, period, _ = segments[0]
            steps = max(self._steps(segments, shapes), 0)
            rows = [x[at : at + period * n].reshape(n, period) for x, (at, _, n) in zip(known, segments, strict=True)]
            first = _extrapolated(np.array([x[0] for x in rows]), excesses)
            stride = _extrapolated(np.array([(x[-1] - x[0]) / max(len(x) - 1, 1) for x in rows]), excesses)
            numbers = (first + np.arange(steps)[:, None] * stride).ravel()
            slack = 1e-10 * (abs(first) + steps * abs(stride))
            parts.append((np.tile(self.base.kinds[start : start + period], steps), numbers, np.tile(slack, steps)))
        return [np.concatenate(column) for column in zip(*parts, strict=True)]


def number_in(x: Tensor) -> Any:
    """The number that a tensor stands for: an integer is its length, and a float its one element."""
    return x.shape[0] if x.dim() else x.data_in_trace if hasattr(x, "data_in_trace") else x.item()


def _contents(x: Tensor) -> Hashable:
    """All that identifies a tensor that is a global, comes from a cache, or was made from an array."""
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        if (x := getattr(x, "data_in_trace", x)) is UNINITIALISED:
            return x
        if type(x) not in (Tensor, torch.nn.Parameter) or x.layout is not torch.strided:
            return "unknown"
        return x.shape, hash(x.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes())


def _may_overflow(formula: Any) -> bool:
    """Python's integers have no limit, but native ones do. A size times a size always fits."""
    if not (getattr(formula, "is_integer", False) and formula.free_symbols):
        return False
    is_large_product = formula.is_Mul and abs(formula.as_coeff_Mul()[0]) > MAX_SIZE
    return bool(is_large_product or ("Pow" in type(formula).__name__ and formula.args[1] != 2))


def _evaluated(formula: Any, sizes: Mapping[Any, int]) -> float:
    try:
        value = formula.subs(sizes)
        return float(bool(value) if value.is_Boolean else value)
    except (TypeError, ArithmeticError):  # it has no value at these sizes, so it must equal no number
        return _NO_NUMBER


def _extrapolated(found: NDArray[Any], excesses: NDArray[Any]) -> Any:
    """Row 0 is the base's. A number is linear in the lengths, or the inverse of a whole number that is."""
    with np.errstate(all="ignore"):
        whole = np.round(1 / found)
        is_inverse = ((abs(found) < 1) & (abs(whole * found - 1) < 1e-12)).all(0)
        rows = np.where(is_inverse, whole, found)
        linear = rows[0] + excesses @ (rows[1:] - rows[0])
        return np.where(is_inverse, 1 / linear, linear).clip(-_NO_NUMBER, _NO_NUMBER)


def _segments(course: Course, longest_period: int) -> list[_Segment]:
    """Divide a course into its loops and the stretches between them, which count as loops of one step."""
    kinds, numbers, repeats = course.kinds, course.numbers, []
    for period in range(1, min(longest_period, len(kinds) // _FEWEST_STEPS) + 1):
        same = kinds[period:] == kinds[:-period]
        if np.count_nonzero(same) >= (_FEWEST_STEPS - 1) * period:
            strides = numbers[period:] - numbers[:-period]
            even = same[period:] & same[:-period] & np.isclose(strides[period:], strides[:-period], 1e-9, 0, True)
            edges = np.flatnonzero(np.diff(even, prepend=False, append=False)).reshape(-1, 2)
            long = edges[edges[:, 1] - edges[:, 0] >= (_FEWEST_STEPS - 2) * period]
            repeats += [(start, period, end + 2 * period) for start, end in long.tolist()]
    segments, position = [], 0
    for first, period, end in sorted(repeats, key=lambda repeat: (repeat[0], -repeat[2], repeat[1])):
        start = max(first, position)
        if (steps := (end - start) // period) >= _FEWEST_STEPS:
            segments += [_Segment(position, start - position, 1), _Segment(start, period, steps)]
            position = start + steps * period
    return [*segments, _Segment(position, len(kinds) - position, 1)]
