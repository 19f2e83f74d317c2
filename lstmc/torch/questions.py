"""The questions that a run of a module asks about one of its sizes, each with its answers at all other sizes.

The numbers that follow the size are replaced by watched ones: in shapes, in the results of `len`, and in the local
variables of the user's code, where a loop leaves its index or its count.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import BuiltinFunctionType, FrameType
from typing import Any

import torch
from torch import Tensor

from lstmc.support.guards.values import is_library
from lstmc.torch.calls import Call
from lstmc.torch.origins import current_line
from lstmc.torch.reads import Reads
from lstmc.torch.sizes import FreeSize, replaced_len, resized, tracing, trial_sizes
from lstmc.torch.stand_ins import rebound
from lstmc.torch.watching import AfterEachCall, noting_escapes, watched

_LARGEST_OFFSET = 8

# Gives what stands for a number that was found at some place in the code.
Marker = Callable[[Hashable, Any], Any]


def questions(call: Call, free: Mapping[str, FreeSize], name: str, sizes: Any, size: int) -> dict[Any, Any]:
    """Those that a run at this size asks about it, each with its answers at all the `sizes`."""
    asked: dict[Any, Any] = {}
    stride, at_next_size = free[name].stride, defaultdict[Hashable, set[Any]](set)

    def noted(place: Hashable, n: Any) -> Any:
        at_next_size[place].add(n)
        return n

    def marked(place: Hashable, n: Any) -> Any:
        """A number near a multiple of the size follows it, unless a run at the next size shows that it does not."""
        slope = round(n / size)
        is_near = slope and abs(n - slope * size) <= _LARGEST_OFFSET
        follows = is_near and (place not in at_next_size or n + slope * stride in at_next_size[place])
        return watched(n, asked, n + slope * (sizes - size)) if follows else n

    reads = Reads(call)
    for own, marker in ((size + stride, noted), (size, marked)):
        _run(call, reads, trial_sizes(free) | dict.fromkeys(free[name].axes, own), marker)
    return asked


def _run(call: Call, reads: Reads, sizes: Mapping[Any, int], mark: Marker) -> None:
    def marked(n: int) -> Any:
        return mark(current_line(), n)

    def with_marks(function: Any, arguments: Any, result: Any) -> Any:
        if isinstance(result, torch.Size):
            return torch.Size(list(map(marked, result)))
        return marked(result) if function in (Tensor.size, Tensor.numel, torch.numel) else result

    # A run that fails has shown the questions that led there.
    with contextlib.suppress(Exception), tracing(), torch.no_grad(), replaced_len(call, lambda x: marked(len(x))):
        tensors = resized(call.tensors, sizes)
        with _watching_math(reads), _marking_locals(reads, mark):
            call.run_within(tensors, AfterEachCall(with_marks))


def _watching_math(reads: Reads) -> contextlib.AbstractContextManager[None]:
    """Most of these functions read a number without a call of any of its methods."""
    namespaces = vars(math), *reads.namespaces.values()
    entries = ((own, name, x) for own in namespaces for name, x in own.items() if type(x) is BuiltinFunctionType)
    return rebound([(own, name, noting_escapes(x)) for own, name, x in entries if x.__self__ is math])


@contextlib.contextmanager
def _marking_locals(reads: Reads, mark: Marker) -> Iterator[None]:
    """Python lets a debugger's hook assign to the variables of a frame, before each of its lines."""

    def at_line(frame: FrameType, event: str, _: object) -> Any:
        variables = frame.f_locals
        for name, x in list(variables.items()):
            if (type(x) is int and abs(x) < 2**62) or (type(x) is float and x.is_integer()):
                variables[name] = mark((frame.f_code, frame.f_lineno, name), x)
        return at_line

    def at_call(frame: FrameType, event: str, _: object) -> Any:
        # Another package, such as that of a progress bar, may compute anything from a count.
        is_foreign = is_library(frame.f_globals.get("__name__")) or reads.is_dependency(frame.f_globals)
        return at_line if frame.f_code.co_flags & inspect.CO_OPTIMIZED and not is_foreign else None

    before = sys.gettrace()
    sys.settrace(at_call)
    try:
        yield
    finally:
        sys.settrace(before)
