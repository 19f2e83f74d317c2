"""The range of a size in which a trace may be used with no PyTorch at hand to check each call.

A check is a run in PyTorch, so checking every length would take time in proportion to the square of the largest.
Instead, a run shows each question that Python asks about the size, with the answer for every other size. Sizes whose
answers are all the same take one path, so one check serves them all. What a loop does at some late step shows in the
longest run, and a count of its steps may be compared with any number that the code names, so those are checked too.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from lstmc.errors import Error
from lstmc.ir.shapes import dims
from lstmc.ir.sizes import Constraint
from lstmc.torch.calls import Call
from lstmc.torch.execution import CompiledTrace, TraceMismatch
from lstmc.torch.questions import questions
from lstmc.torch.reads import Reads
from lstmc.torch.sizes import FreeSize, resized
from lstmc.torch.watching import ESCAPE

_DEFAULT_MAX_LENGTH = 4096
_ALL_CHECKED_UP_TO = 32
_FIRST_WATCHED = 37
_MOST_LONGEST_RUNS = 8  # by default, the checks of a loop together take no more steps than these would

_OTHER_COURSE = "lstmc.torch.trace, which saw forward take another course beyond that"
_UNCHECKED = "lstmc.torch.trace, which checks no further without a larger max_length"


def size_limits(
    call: Call, executable: CompiledTrace, free: Mapping[str, FreeSize], name: str, max_length: int | None
) -> list[Constraint]:
    """The bounds of the range around the example's size in which the module has taken only the traced course.

    It raises `TraceMismatch` if they depend on the other `free` sizes, or need every size tried and no `max_length`
    asks for that.
    """
    (place, axis), stride = free[name].axes[0], free[name].stride
    example, is_length = call.tensors[place].shape[axis], (place, axis) in executable.pattern.lengths
    longest = max(example, max_length or max(_DEFAULT_MAX_LENGTH, 4 * example)) // stride * stride
    sizes = np.arange(stride, longest + 1, stride)
    # The trace has followed a size that no loop runs over, and has noted the numbers that it was compared with.
    named = {n + i for n in Reads(call).integers() for i in (0, 1)} if is_length else executable.pattern.base.thresholds
    paths = _paths(call, free, name, sizes, example, is_length=is_length)
    if paths is None and not max_length:
        raise TraceMismatch("forward hands a length to code that cannot be followed")
    trials = {*range(_ALL_CHECKED_UP_TO + 1), *named, *(sizes.tolist() if paths is None else paths)}
    trials = trials.union([longest] if is_length else []).intersection(sizes.tolist())
    unchecked = [longest + 1] if is_length else [n for n in named if n > longest]
    if is_length and not max_length:
        above = sorted(n for n in trials if n > example)
        unchecked += above[np.searchsorted(np.cumsum(above), _MOST_LONGEST_RUNS * longest) :]
        trials = {n for n in trials if n < min(unchecked)} | {min(unchecked) - 1}

    takes = functools.cache(functools.partial(_takes_course, call, executable, free, name))
    low = _last_taken(takes, example, sorted((n for n in trials if n < example), reverse=True), -stride)
    high = _last_taken(takes, example, sorted(n for n in trials if n > example), stride)
    for beyond in filter(None, (low and low - stride, high and high + stride)):
        if takes(beyond, shift=1) or takes(beyond, shift=-1):
            raise TraceMismatch("forward compares two of its sizes")
    limits = [Constraint(dims.symbol(name), ">=", low, _OTHER_COURSE)] if low else []
    if high or unchecked:
        limit, origin = (high, _OTHER_COURSE) if high else (min(unchecked) - 1, _UNCHECKED)
        limits.append(Constraint(dims.symbol(name), "<=", limit, origin))
    return limits


def _paths(
    call: Call, free: Mapping[str, FreeSize], name: str, sizes: Any, example: int, *, is_length: bool
) -> set[int] | None:
    """For each set of `sizes` that Python's questions do not tell apart, its nearest on either side of the example.

    The result is None if C code computes with a loop's length, as any length may then take a path of its own.
    """
    answers: dict[Hashable, Any] = {}
    found, pending = set[int](), [int(sizes[abs(sizes - _FIRST_WATCHED).argmin()])]
    while pending:
        # Code that has been seen asks the same again, or as in `t == length - 1` the same of each further step.
        places = {question[0] for question in answers}  # type: ignore[index]
        asked = questions(call, free, name, sizes, pending.pop())
        if is_length and any(question[1] == ESCAPE for question in asked):
            return None
        answers |= {question: x for question, x in asked.items() if question[0] not in places and np.ndim(x)}
        paths = np.unique([sizes * 0, *answers.values()], axis=1, return_inverse=True)[1].ravel()
        for side in (np.flatnonzero(sizes > example), np.flatnonzero(sizes < example)[::-1]):
            nearest = set(sizes[side[np.unique(paths[side], return_index=True)[1]]].tolist())
            pending += [n for n in nearest - found if answers and n > _ALL_CHECKED_UP_TO][: 2 * _FIRST_WATCHED]
            found |= nearest
    return found


def _takes_course(
    call: Call, executable: CompiledTrace, free: Mapping[str, FreeSize], name: str, size: int, shift: int = 0
) -> bool | None:
    """Whether the module takes the traced course at this size, or None if it refuses the size.

    The other sizes are those of the trace, moved by `shift` strides.
    """
    # A mask or a table may have to be at least as long as the loop that indexes it.
    related = (x.symbols for x in executable.translation.module.constraints if name in x.symbols)
    tied = [axis for other in {name}.union(*related) & free.keys() for axis in free[other].axes]
    trial = {axis: other.size + shift * other.stride for other in free.values() for axis in other.axes}
    for axes in (free[name].axes, tied):
        tensors = resized(call.tensors, trial | dict.fromkeys(axes, size))
        try:
            if executable.pattern.is_too_short([x.shape for x in tensors]):  # the results are all there is to compare
                executable.compared(call, [x * torch.rand_like(x) if x.is_floating_point() else x for x in tensors])
            else:
                executable.check_course(call, tensors)
        except TraceMismatch:
            return False
        except Error:
            continue
        return True
    return None


def _last_taken(takes: Callable[[int], bool | None], example: int, trials: Iterable[int], step: int) -> int | None:
    """The furthest size that is allowed on one side of the example, or None if no trial has failed there."""
    last, failed = example, None
    for size in trials:
        if takes(size):
            last, failed = size, None
        elif takes(size) is False:
            failed = size
            break
        elif step > 0:  # a size that PyTorch refuses sets no limit, unless it refuses all that are longer too
            failed = failed or size
    if failed is None:
        return None
    return last + step * bisect.bisect_left(range(last + step, failed, step), True, key=lambda n: not takes(n))
