"""The values that Python reads from tensors, as in `if mask.any()`, `lengths.max().item()` or `tolist()`.

One run observes them. Later runs, the trace among them, are given those answers whatever their data, so they follow
one path through the code. They also compute a guard, which tells whether the answers were the true ones. An integer is
answered with a size that the run is given, so one trace serves all its values.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lstmc.errors import Error
from lstmc.support.limits import MAX_SIZE
from lstmc.torch.origins import calling_frame, current_line, is_traced

_MOST_SIZES = 4
_TESTS = {"equal": "eq", "allclose": "isclose"}
_TAKE_SIZES = {"arange", "zeros", "ones", "empty", "full", "rand", "randn"}
_METHODS_THAT_TAKE_SIZES = {"new_zeros", "new_ones", "new_empty", "view", "reshape", "expand", "repeat", "narrow"}


class ReadSize(NamedTuple):
    """An answer that is one of the run's sizes."""

    slot: int


class ReadList(NamedTuple):
    shape: tuple[int, ...]
    items: tuple[int, ...]


@dataclass(frozen=True)
class Unread:
    """A list or an array that only becomes a tensor again, as the lengths for `pack_padded_sequence` do."""

    tensor: Tensor | None = None


# For each line that reads, its answers in turn. They repeat, so that a loop of any length has them.
Answers = tuple[tuple[str, tuple[Hashable, ...]], ...]


class _Reading(torch.overrides.TorchFunctionMode):
    """Finds the reads among the calls of PyTorch's functions."""

    def __init__(self, *, cuts_padding: bool) -> None:
        super().__init__()
        self._cuts_padding = cuts_padding

    def _scalar(self, x: Tensor) -> Any:
        raise NotImplementedError

    def _list(self, x: Tensor, convert: Callable[[Tensor], Any]) -> Any:
        raise NotImplementedError

    def _padded(self, *args: Any) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in ("__bool__", "is_nonzero") and is_traced():
            return self._scalar(args[0].bool())
        if name in ("item", "__int__", "__index__") and _is_discrete(args[0]) and is_traced():
            answer = self._scalar(args[0])
            return answer if name == "item" else int(answer)
        if name in ("tolist", "numpy") and _is_discrete(args[0]) and is_traced():
            if args[0].dim():
                return self._list(args[0], func)
            return self._scalar(args[0]) if name == "tolist" else func(args[0])
        if name in _TESTS and (name != "equal" or args[0].shape == args[1].shape) and is_traced():
            return self._scalar(getattr(torch, _TESTS[name])(*args, **kwargs).all())
        if name == "_pad_packed_sequence" and self._cuts_padding and calling_frame().f_locals["total_length"] is None:
            return self._padded(*args[:4])
        if name in ("__getitem__", "__setitem__"):
            args = args[0], self._in_slices(args[1]), *args[2:]
        elif name in _TAKE_SIZES or name in _METHODS_THAT_TAKE_SIZES:
            start = name in _METHODS_THAT_TAKE_SIZES
            args = *args[:start], *map(self._size, args[start:])
        return func(*args, **kwargs)

    def _in_slices(self, key: Any) -> Any:
        if isinstance(key, slice):
            return slice(*self._size((key.start, key.stop, key.step)))
        return tuple(map(self._in_slices, key)) if type(key) is tuple else key

    def _size(self, x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(self._size, x))
        is_integer = isinstance(x, Tensor) and not x.dim() and _is_discrete(x)
        return self._scalar(x) if is_integer and is_traced() else x


class Observer(_Reading):
    """Notes the true answers of a run. Without `has_sizes`, integers are constants."""

    def __init__(self, *, has_sizes: bool = True) -> None:
        super().__init__(cuts_padding=has_sizes)
        self.sizes: list[int] = []
        self._has_sizes = has_sizes
        self._found: dict[str, list[Hashable]] = defaultdict(list)
        self._lists: dict[int, tuple[Any, list[Hashable], int]] = {}  # each with the place of its answer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.as_tensor and args and id(args[0]) in self._lists:
            _, answers, place = self._lists[id(args[0])]
            answers[place] = Unread()
        return super().__torch_function__(func, types, args, kwargs)

    def answers(self) -> Answers:
        return tuple((line, _period(found)) for line, found in self._found.items())

    def _scalar(self, x: Tensor) -> Any:
        value = x.item()
        answer: Hashable = value
        if self._has_sizes and type(value) is int and 0 <= value <= MAX_SIZE:
            self.sizes += [] if value in self.sizes else [value]
            answer = ReadSize(self.sizes.index(value))
            if len(self.sizes) > _MOST_SIZES:
                raise Error(f"{current_line()}: Python reads many integers from tensors; use a mask or torch.gather")
        self._found[current_line()].append(answer)
        return value

    def _list(self, x: Tensor, convert: Callable[[Tensor], Any]) -> Any:
        answers, value = self._found[current_line()], convert(x)
        self._lists[id(value)] = value, answers, len(answers)
        answers.append(ReadList(tuple(x.shape), tuple(x.flatten().tolist())))
        return value

    def _padded(self, *args: Any) -> Any:
        padded, lengths = torch._pad_packed_sequence(*args, len(args[1]))  # type: ignore[call-arg]
        self._scalar(lengths.max())
        return padded, lengths


class Assumer(_Reading):
    """Gives a run the answers of another."""

    def __init__(self, answers: Answers, sizes: Sequence[Any]) -> None:
        super().__init__(cuts_padding=bool(sizes))
        self._answers, self._sizes = {line: itertools.cycle(found) for line, found in answers}, sizes
        self._guard: Tensor | None = None
        self._read: dict[int, Tensor] = {}

    def outcome(self) -> list[Tensor]:
        """The guard, and then the true value of each size."""
        if len(self._read) < len(self._sizes):
            raise Error("forward reads other values from its tensors at each run")
        guard = torch.ones((), dtype=torch.bool) if self._guard is None else self._guard
        return [guard, *(self._read[slot] for slot in range(len(self._sizes)))]

    def _next(self, *kinds: type) -> Any:
        answers = self._answers.get(line := current_line())
        if answers is None or not isinstance(answer := next(answers), kinds):
            raise Error(f"{line}: Python reads a tensor here in some runs only; use torch.where or a mask")
        return answer

    def _scalar(self, x: Tensor) -> Any:
        return self._assume(x, self._next(bool) if x.dtype is torch.bool else self._next(int, ReadSize))

    def _assume(self, x: Tensor, answer: Any) -> Any:
        x = x.reshape(())
        if isinstance(answer, ReadSize):
            x = x.long()  # a size may not fit a narrower type
            self._read.setdefault(answer.slot, x)
            answer = self._sizes[answer.slot]
        self._require(x == answer)
        return answer

    def _list(self, x: Tensor, convert: Callable[[Tensor], Any]) -> Any:
        if isinstance(answer := self._next(ReadList, Unread), Unread):
            return Unread(x.clone())
        if convert is not Tensor.tolist or x.shape != answer.shape:
            raise Error(f"{current_line()}: Python reads an array from a tensor here; compute with the tensor")
        self._require((x.flatten() == torch.tensor(answer.items, dtype=x.dtype)).all())
        return np.reshape(answer.items, answer.shape).tolist()

    def _padded(self, *args: Any) -> Any:
        answer = self._next(ReadSize)
        padded, lengths = torch._pad_packed_sequence(*args, self._sizes[answer.slot])  # type: ignore[call-arg]
        self._assume(lengths.max(), answer)
        return padded, lengths

    def _require(self, condition: Tensor) -> None:
        self._guard = condition if self._guard is None else self._guard & condition

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.as_tensor and args and isinstance(args[0], Unread):
            return args[0].tensor.to((kwargs or {}).get("dtype") or args[0].tensor.dtype)  # type: ignore[union-attr]
        return super().__torch_function__(func, types, args, kwargs)


def _is_discrete(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def _period(answers: list[Hashable]) -> tuple[Hashable, ...]:
    """The shortest start of the list that gives all of it when it is repeated."""
    return next(tuple(answers[:n]) for n in itertools.count(1) if answers[n:] == answers[:-n])
