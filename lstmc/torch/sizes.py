"""Translations that serve other sizes than the example's.

Trial runs show which axes of the arguments can change, and which must change together. The module is then exported
with those axes small, so the time that it takes does not grow with the example. An axis that the exporter cannot keep
symbolic is the length of a Python loop, and `lengths.py` makes it symbolic from one more trace.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.reroll import reroll, rerolled
from lstmc.passes.reroll.benefit import can_roll
from lstmc.passes.reroll.runs import Run
from lstmc.torch.calls import Call
from lstmc.torch.courses import Axis, Pattern
from lstmc.torch.lengths import for_any_length
from lstmc.torch.reference import copies, undisturbed
from lstmc.torch.translation import Translation, translate

# A loop this long is still found after a few first and last steps that differ.
_TRIAL_SIZE, _FEWEST_STEPS = 11, 7

# Each axis gets a size of its own, so that none is taken for another.
_TRIAL_SPACING = 2

_MOST_TRIALS = 64


@dataclass(frozen=True)
class FreeSize:
    axes: tuple[Axis, ...]
    size: int  # at which the module ran
    stride: int  # how far it is to another size at which it ran


class Trace(NamedTuple):
    translation: Translation
    pattern: Pattern  # the course for which the translation is right

    @classmethod
    def exact(cls, call: Call) -> Trace:
        translation = exact_translation(call, with_autograd=torch.is_grad_enabled())
        return cls(translation, Pattern(translation.layout.course, [], {}))


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), undisturbed(), warnings.catch_warnings(action="ignore"):
        yield


def exact_translation(call: Call, *, with_autograd: bool = True) -> Translation:
    """For the call's own sizes only. It involves no guess."""
    with tracing(), torch.set_grad_enabled(with_autograd):
        translation = translate(call, copies(call.tensors)[1], {})
    return replace(translation, module=dce(reroll(translation.module)))


def general_trace(call: Call, free: Mapping[str, FreeSize]) -> Trace | None:
    """A guess at one for any of the `free` sizes. Where the loops follow no pattern, there is none."""
    symbols = {axis: name for name, size in free.items() for axis in size.axes}

    def rolled(longer: str = "") -> Translation:
        sizes = {axis: free[name].size + (name == longer) for axis, name in symbols.items()}
        with tracing():
            translation = translate(call, resized(call.tensors, sizes), symbols)
        return replace(translation, module=dce(rerolled(translation.module, _is_loop)))

    try:
        base = rolled()
        fixed = _fixed_symbols(base.module, symbols)
        longer = [rolled(name) for name in fixed]
        if any(replace(other, module=base.module) != base for other in longer):
            return None
        lengths = {name: free[name].size for name in fixed}
        module = for_any_length(base.module, [other.module for other in longer], lengths)
    except Error:
        return None
    axes = {free[name].axes[0]: length for name, length in lengths.items()}
    return Trace(replace(base, module=module), Pattern(base.layout.course, [x.layout.course for x in longer], axes))


def free_sizes(call: Call) -> dict[str, FreeSize]:
    """The smallest groups of equally long axes that the module lets change."""
    arguments = call.tensors[: call.argument_count]
    lengths = {(place, axis): size for place, x in enumerate(arguments) for axis, size in enumerate(x.shape) if size}
    found: list[FreeSize] = []
    chosen: dict[Axis, int] = {}
    # The longest first, as all later trials are quicker once it is small.
    for length in sorted(set(lengths.values()), reverse=True):
        axes = [axis for axis, size in lengths.items() if size == length]
        groups = (group for count in range(1, len(axes) + 1) for group in itertools.combinations(axes, count))
        for group in [*itertools.islice(groups, _MOST_TRIALS), *[tuple(axes)] * (2 ** len(axes) > _MOST_TRIALS)]:
            if chosen.keys().isdisjoint(group):
                small = _TRIAL_SIZE + _TRIAL_SPACING * len(found)
                for size, stride in ((small, 1), (max(length, small), 1), (length, length)):
                    if all(runs(call, chosen | dict.fromkeys(group, n)) for n in (size + stride, size)):
                        found.append(FreeSize(group, size, stride))
                        chosen |= dict.fromkeys(group, size)
                        break
    return {f"size{number}": size for number, size in enumerate(found)}


def trial_sizes(free: Mapping[str, FreeSize]) -> dict[Axis, int]:
    return {axis: size.size for size in free.values() for axis in size.axes}


def resized(tensors: Sequence[Tensor], sizes: Mapping[Axis, int]) -> list[Tensor]:
    """Contiguous copies that are cut short or repeated, so that tokens and masks stay valid."""
    tensors = [x.contiguous() for x in tensors]
    for (place, axis), size in sizes.items():
        tensors[place] = tensors[place].index_select(axis, torch.arange(size) % tensors[place].shape[axis])
    return copies(tensors)[1]


def runs(call: Call, sizes: Mapping[Axis, int]) -> bool:
    try:
        with tracing():
            tensors = resized(call.tensors, sizes)
            with torch.no_grad():
                call.run(tensors)
    except Exception:  # a module may refuse a size in any way that it likes
        return False
    return True


def _fixed_symbols(module: Module, symbols: Mapping[Axis, str]) -> list[str]:
    params = module.main.params
    return list(dict.fromkeys(name for (i, axis), name in symbols.items() if isinstance(params[i].shape[axis], int)))


def _is_loop(run: Run, **where: Any) -> bool:
    return run.steps >= _FEWEST_STEPS and can_roll(run)
