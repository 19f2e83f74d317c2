"""Ways to watch a run: numbers that note what Python asks about them, and a look at each of PyTorch's results."""

from __future__ import annotations

import dis
import operator
import re
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch

from lstmc.support.guards.values import is_library, package_of
from lstmc.torch.origins import calling_frame, calling_module, current_line

_BITWISE = ("and", "or", "xor", "rshift")
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "neg", "abs", *_BITWISE)
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge")
_IS_TEST = re.compile("COMPARE_OP|CONTAINS_OP|.*JUMP.*_IF_").match
_DISPLAYS = {"logging", "rich", "tqdm"}  # what these packages compute from a number is only shown
_SHOWS = {"print", "debug", "info", "warning", "warn", "error", "set_description"}  # the functions that take a message

ESCAPE = "escape"  # in a log, in place of the name of a question


class AfterEachCall(torch.overrides.TorchFunctionMode):
    """Within this block, each of PyTorch's functions gives `change(function, arguments, result)`."""

    def __init__(self, change: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._change(func, (args, kwargs), func(*args, **(kwargs or {})))


class _Watched:
    """It can also be told from an equal number, so an assignment shows."""

    log: dict[Any, Any] | None
    alternatives: Any

    def __hash__(self) -> int:
        _note(self, "hash", [self], None)
        return hash(plain(self))

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(plain(self)), (plain(self),)


class _WatchedInt(_Watched, int):
    pass


class _WatchedFloat(_Watched, float):
    pass


def watched(number: float, log: dict[Any, Any] | None = None, alternatives: Any = None) -> Any:
    """The log gets each question, led by its place in the code, with the answers for the array of `alternatives`."""
    result = _WatchedInt(number) if isinstance(number, int) else _WatchedFloat(number)
    result.log, result.alternatives = log, alternatives
    return result


def plain(x: Any) -> Any:
    return x.real if isinstance(x, _Watched) else x  # type: ignore[attr-defined]


def _note(x: _Watched, name: str, operands: list[Any], answers: Any) -> None:
    if x.log is not None:
        x.log[(current_line(), calling_frame().f_lasti), name, *map(plain, operands)] = answers


def _method(name: str, *, is_reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")
    dtype = np.int64 if name in _BITWISE else np.float64  # NumPy's integers would overflow, and take no negative power

    def method(self: _Watched, *others: Any) -> Any:
        operands = [*others, self] if is_reflected else [self, *others]
        result = function(*map(plain, operands))
        if not all(isinstance(x, int | float) for x in operands) or not isinstance(result, int | float):
            return result
        results = None
        if self.alternatives is not None:
            with np.errstate(all="ignore"):
                results = function(*(np.asarray(getattr(x, "alternatives", x)).astype(dtype) for x in operands))
        if name in _TESTS:
            _note(self, name, operands, results)
            return result
        return watched(result, self.log, results)

    return method


def noting_escapes(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, which notes that a watched number has gone where no questions about it can be seen."""

    def escaping(*args: Any, **kwargs: Any) -> Any:
        for x in args:
            if isinstance(x, _Watched) and x.alternatives is not None and package_of(calling_module()) not in _DISPLAYS:
                _note(x, ESCAPE, [], None)
        return function(*map(plain, args), **kwargs)

    return escaping


def _conversion(kind: type) -> Callable[[Any], Any]:
    """A whole number keeps its value, and is watched again as a local variable. A test on the same line is missed."""

    def convert(x: Any) -> Any:
        is_kept = x.alternatives is None or (isinstance(x, int) and not _is_at_test(calling_frame()))
        return kind(plain(x)) if is_kept else noting_escapes(kind)(x)

    return convert


def _as_text(x: Any, specification: str = "") -> str:
    """No question about the text can be seen, so it is an escape, unless the user's line only shows it."""
    frame = calling_frame()
    is_shown = x.alternatives is None or is_library(calling_module()) or (_is_at_show(frame) and not _is_at_test(frame))
    return format(plain(x), specification) if is_shown else str(noting_escapes(format)(x, specification))


def _is_at_test(frame: FrameType) -> bool:
    return any(_IS_TEST(x.opname) for x in _line_of(frame))


def _is_at_show(frame: FrameType) -> bool:
    return any(x.opcode in dis.hasname and x.argval in _SHOWS for x in _line_of(frame))


def _line_of(frame: FrameType) -> list[dis.Instruction]:
    return [x for x in dis.get_instructions(frame.f_code) if x.positions and x.positions.lineno == frame.f_lineno]


_OTHER_METHODS = {
    "__int__": _conversion(int),
    "__float__": _conversion(float),
    "__str__": _as_text,
    "__format__": _as_text,
    "__round__": noting_escapes(round),
    "__divmod__": noting_escapes(divmod),
    "__rdivmod__": noting_escapes(lambda x, other: divmod(other, x)),
    "__array_ufunc__": noting_escapes(lambda x, ufunc, name, *args, **kwargs: getattr(ufunc, name)(*args, **kwargs)),
    "is_integer": noting_escapes(lambda x: float(x).is_integer()),
    "bit_length": noting_escapes(int.bit_length),
    "bit_count": noting_escapes(int.bit_count),
}

for _name, _function in _OTHER_METHODS.items():
    setattr(_Watched, _name, _function)
for _name in (*_ARITHMETIC, *_TESTS):
    setattr(_Watched, f"__{_name}__", _method(_name))
for _name in _ARITHMETIC:
    setattr(_Watched, f"__r{_name}__", _method(_name, is_reflected=True))
