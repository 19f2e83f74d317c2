"""The range of a size in which a trace may be used with no PyTorch at hand to check each call."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from lstmc.errors import Error
from lstmc.ir.shapes import dims
from lstmc.ir.sizes import Constraint
from lstmc.torch.calls import Call
from lstmc.torch.execution import CompiledTrace, TraceMismatch
from lstmc.torch.sizes import FreeSize, resized

_DEFAULT_MAX_LENGTH = 4096

# A check is a run in PyTorch, so checking every length would take time in proportion to the square of the largest.
_ALL_CHECKED_UP_TO = 32
_ROUND_LENGTHS = (50, 64, 100, 128, 256, 512, 1000)

_OTHER_COURSE = "lstmc.torch.trace, which saw forward take another course beyond that"
_UNCHECKED = "lstmc.torch.trace, which checks no further without a larger max_length"


def size_limits(
    call: Call, executable: CompiledTrace, free: Mapping[str, FreeSize], name: str, max_length: int | None
) -> list[Constraint]:
    """The bounds of the range around the example's size in which the module has taken only the traced course."""
    (place, axis), stride = free[name].axes[0], free[name].stride
    example, is_length = call.tensors[place].shape[axis], (place, axis) in executable.pattern.lengths
    longest = max(example, max_length or max(_DEFAULT_MAX_LENGTH, 4 * example))
    # The exporter has followed a size that no loop runs over, and has noted the numbers that it was compared with.
    special = (*_ROUND_LENGTHS, longest) if is_length else executable.pattern.base.thresholds
    trials = {n - n % stride for n in (*range(_ALL_CHECKED_UP_TO + 1), *special) if stride <= n <= longest}
    low, high = _range_taken(partial(_takes_course, call, executable, free, name), example, sorted(trials))
    limits = [Constraint(dims.symbol(name), ">=", low, _OTHER_COURSE)] if low else []
    if high or is_length:
        limits.append(Constraint(dims.symbol(name), "<=", high or longest, _OTHER_COURSE if high else _UNCHECKED))
    return limits


def _takes_course(
    call: Call, executable: CompiledTrace, free: Mapping[str, FreeSize], name: str, size: int
) -> bool | None:
    """Whether the module takes the traced course at this size, or None if it refuses the size."""
    taken: bool | None = None
    # A mask or a table may have to be at least as long as the loop that indexes it.
    related = (x.symbols for x in executable.translation.module.constraints if name in x.symbols)
    tied = [axis for other in {name}.union(*related) & free.keys() for axis in free[other].axes]
    # The other sizes are small if they can be, so that a long run needs little memory.
    for is_small, axes in ((True, free[name].axes), (False, free[name].axes), (True, tied)):
        trial = {axis: 2 * other.stride if is_small else other.size for other in free.values() for axis in other.axes}
        tensors = resized(call.tensors, trial | dict.fromkeys(axes, size))
        try:
            if executable.pattern.is_too_short([x.shape for x in tensors]):  # the results are all there is to compare
                executable.compared(call, [x * torch.rand_like(x) if x.is_floating_point() else x for x in tensors])
            else:
                executable.check_course(call, tensors)
        except Error as error:
            taken = False if isinstance(error, TraceMismatch) else taken
        else:
            return True
    return taken


def _range_taken(
    takes: Callable[[int], bool | None], example: int, trials: Sequence[int]
) -> tuple[int | None, int | None]:
    """The least and the greatest size that is allowed, or None on a side where no trial has failed."""
    low, has_failed, last = None, False, example
    for size in trials:
        taken = takes(size)
        if size < example and taken is False:
            low, has_failed = example, True
        elif taken:
            low, has_failed, last = min(size, example) if has_failed else low, False, max(last, size)
        elif size > example and (taken is False or size == trials[-1]):
            return low, last + bisect.bisect_left(range(last + 1, size), True, key=lambda n: not takes(n))
    return low, None
