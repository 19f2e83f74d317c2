"""Translations that serve other sizes than the example's.

Trial runs show which axes of the arguments can change, and which must change together. The module is then traced
with those axes small, so the time that it takes does not grow with the example. The length of a Python loop cannot stay
symbolic in a trace, and `lengths.py` makes it symbolic from one more.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from lstmc.torch.calls import Call, Fold, Layout
from lstmc.torch.courses import Axis, Pattern
from lstmc.torch.lengths import for_any_length
from lstmc.torch.reads import Reads
from lstmc.torch.reference import copies, undisturbed
from lstmc.torch.stand_ins import rebound
from lstmc.torch.translation import Translation, translate
from lstmc.torch.watching import AfterEachCall

# A loop this long is still found after a few first and last steps that differ.
_TRIAL_SIZE, _FEWEST_STEPS = 11, 7

# Each axis gets a size of its own, so that none is taken for another.
_TRIAL_SPACING = 2

_MOST_TRIALS = 64


@dataclass(frozen=True)
class FreeSize:
    axes: tuple[Axis, ...]
    size: Any  # at which the module ran
    stride: int  # how far it is to another size at which it ran
    is_length: bool  # whether it ran more operators there, as a Python loop does


class Trace(NamedTuple):
    translation: Translation
    pattern: Pattern  # the course for which the translation is right

    @classmethod
    def exact(cls, call: Call) -> Trace:
        """For the call's own sizes only. It involves no guess."""
        has_autograd = torch.is_grad_enabled()
        with tracing(), torch.set_grad_enabled(has_autograd):
            translation = translate(call, copies(call.tensors)[1], {})
        rolled = replace(translation, module=dce(reroll(translation.module)))
        return cls(rolled, Pattern(translation.layout.course, [], {}))


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), undisturbed(), warnings.catch_warnings(action="ignore"):
        yield


def general_trace(call: Call, free: Mapping[str, FreeSize]) -> Trace | None:
    """A guess at one for any of the `free` sizes. Where the loops follow no pattern, there is none."""
    # A loop would fix its length anyway, and tracing is quicker with no symbols. A variable's comparisons need them.
    loops = [name for name, x in free.items() if x.is_length and x.axes[0][0] not in call.variable_places]
    symbols = {axis: name for name, size in free.items() if name not in loops for axis in size.axes}

    def rolled(longer: str = "") -> Translation:
        sizes = {axis: size.size + (name == longer) for name, size in free.items() for axis in size.axes}
        with tracing(), replaced_len(call, _symbolic_len) if symbols else contextlib.nullcontext():
            translation = translate(call, resized(call.tensors, sizes), symbols)
        return replace(translation, module=dce(rerolled(translation.module, _is_loop)))

    try:
        base = rolled()
        # A size that can only change in strides has been traced as it is in the call, and stays so.
        fixed = [name for name in (*loops, *_fixed_symbols(base.module, symbols)) if free[name].stride == 1]
        longer = [rolled(name) for name in fixed]
        if any(replace(other, module=base.module) != base for other in longer):
            return None
        lengths = {name: free[name].size for name in fixed}
        module = for_any_length(base.module, [other.module for other in longer], lengths)
    except Error:
        return None
    axes = {free[name].axes[0]: length for name, length in lengths.items()}
    return Trace(replace(base, module=module), Pattern(base.layout.course, [x.layout.course for x in longer], axes))


def _symbolic_len(x: Any) -> Any:
    """Python's `len` must give a plain integer, which would fix the size and take one more trace to free it again."""
    return x.shape[0] if isinstance(x, Tensor) and x.dim() else len(x)


def replaced_len(call: Call, length: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
    """Within this block, the code of the call's modules takes this function for `len`."""
    own = [(x, "len", length) for x in Reads(call).namespaces.values() if "len" not in x]
    return rebound([*own, (vars(torch.nn.modules.rnn), "int", torch.sym_int)])  # for the rows of a packed sequence


def free_sizes(call: Call, *, is_hasty: bool = False, only_long: bool = False) -> dict[str, FreeSize]:
    """The smallest groups of equally long axes that the module lets change.

    With `is_hasty`, axes in the same position are kept together if they can be. That is right for most modules, also
    where `zip` would let them differ, and serves where a later call can have a trace of its own. With `only_long`,
    the arguments' axes are not tried if they are too short for a loop over them to be worth rolling.
    """
    floats = [FreeSize((axis,), x, 1, is_length=False) for axis, x in call.axes().items() if isinstance(x, float)]
    lengths = {axis: size for axis, size in call.axes().items() if isinstance(size, int)}
    ties = call.fold.ties() if call.fold else []
    units = [*ties, *((axis,) for axis in lengths if not any(axis in tie for tie in ties))]
    layout = runs(call, {}) if is_hasty else None
    kept = _kept_axes(call, layout) if layout else {}
    found: list[FreeSize] = []
    chosen: dict[Axis, int] = {}

    @functools.cache
    def operator_count(sizes: tuple[tuple[Axis, int], ...]) -> int:
        """It is 0 if the run fails, or takes another course by assigning other attributes, as for a new batch size."""
        counter = itertools.count(1)
        with AfterEachCall(lambda function, arguments, result: next(counter) and result):
            trial = runs(call, dict(sizes))
        is_alike = trial is not None and (layout is None or trial.structure.child(1) == layout.structure.child(1))
        return next(counter) if is_alike else 0

    # The longest first, as all later trials are quicker once it is small.
    for length in sorted(set(lengths.values()), reverse=True):
        own = [unit for unit in units if lengths[unit[0]] == length]
        if only_long and length <= 2 * _TRIAL_SIZE and all(unit[0][0] < call.held_count for unit in own):
            continue
        numbers = [unit for unit in own if unit[0][0] in call.variable_places]
        sizes = [unit for unit in own if unit not in numbers]
        # A module may start its state afresh where that does not fit the batch, which is another course.
        state = tuple(axis for axis, size in kept.items() if size == length)
        whole = [(*sum(sizes, ()), *state)] if state and sizes else []
        for group in itertools.chain(numbers, whole, _groups(sizes, chosen, is_hasty=is_hasty)):
            small = _TRIAL_SIZE + _TRIAL_SPACING * len(found)
            trials = [(small, 1), (max(length, small), 1), (length, length)]
            if group[0][0] in call.variable_places:  # its value is more likely to choose a branch than to count steps
                trials = [(max(length, 2), 1), *trials[:2]]
            for size, stride in dict.fromkeys(trials):
                resizings = [(*chosen.items(), *((x, n) for x in group)) for n in (size + stride, size)]
                if size and all(map(operator_count, resizings)):
                    counts = list(map(operator_count, resizings))
                    found.append(FreeSize(group, size, stride, counts[0] != counts[1]))
                    chosen |= dict.fromkeys(group, size)
                    break
    return {f"size{number}": size for number, size in enumerate(found + floats)}


def _kept_axes(call: Call, layout: Layout) -> dict[Axis, int]:
    """The axes of the state that `forward` replaces by assignment."""
    return {(i, axis): n for i in call.successors(layout) for axis, n in enumerate(call.tensors[i].shape) if n > 1}


def _groups(
    units: Sequence[tuple[Axis, ...]], chosen: Mapping[Axis, int], *, is_hasty: bool
) -> Iterator[tuple[Axis, ...]]:
    """The unions of units to try, without those `chosen` meanwhile. Where there are many, the likely ones go first."""

    def left() -> list[tuple[Axis, ...]]:
        return [unit for unit in units if unit[0] not in chosen]

    def alike() -> Iterator[tuple[Axis, ...]]:
        for position in sorted({unit[0][1] for unit in units}):
            if group := tuple(axis for unit in left() if unit[0][1] == position for axis in unit):
                yield group

    yield from alike() if is_hasty else ()
    yield from (unit for unit in units if unit[0] not in chosen)
    if 2 ** len(left()) > _MOST_TRIALS:
        yield from alike()
        yield from filter(None, [sum(left(), ())])
    rest = left()
    groups = (sum(group, ()) for count in range(2, len(rest) + 1) for group in itertools.combinations(rest, count))
    yield from filter(chosen.keys().isdisjoint, itertools.islice(groups, _MOST_TRIALS))


def find_fold(call: Call) -> Fold | None:
    """The arguments whose first axis can only grow by the length of another axis, as steps times rows does."""
    lengths = {axis: size for axis, size in call.axes().items() if axis[0] < call.argument_count}
    for length in sorted({size for (_, axis), size in lengths.items() if not axis}, reverse=True):
        group = [axis for axis, size in lengths.items() if size == length and not axis[1]]
        others = {size: axis for axis, size in lengths.items() if (axis[0], 0) not in group and 1 < size <= length}
        divisors = sorted(size for size in others if not length % size)
        if divisors and not runs(call, dict.fromkeys(group, length + 1)):
            for rows in (rows for rows in divisors if runs(call, dict.fromkeys(group, length + rows))):
                return Fold(tuple(place for place, _ in group), others[rows])
    return None


def trial_sizes(free: Mapping[str, FreeSize]) -> dict[Axis, int]:
    return {axis: size.size for size in free.values() for axis in size.axes}


def resized(tensors: Sequence[Tensor], sizes: Mapping[Axis, int]) -> list[Tensor]:
    """Contiguous copies that are cut short or repeated, so that tokens and masks stay valid."""
    tensors = [x.contiguous() for x in tensors]
    for (place, axis), size in sizes.items():
        if not (x := tensors[place]).dim():  # a float keeps its value
            continue
        if x.numel():
            tensors[place] = x.index_select(axis, torch.arange(size) % x.shape[axis])
        else:
            tensors[place] = x.new_empty(*x.shape[:axis], size, *x.shape[axis + 1 :])
    return copies(tensors)[1]


def runs(call: Call, sizes: Mapping[Axis, int]) -> Layout | None:
    """The layout of a run at these sizes, if it succeeds."""
    try:
        with tracing():
            tensors = resized(call.tensors, sizes)
            with torch.no_grad():
                return call.run(tensors)[1]
    except Exception:  # a module may refuse a size in any way that it likes
        return None


def compares_alike(call: Call, lengths: Mapping[Axis, int]) -> bool:
    """Whether the code asks nothing about its variables that it does not ask at the `lengths` of its traces."""
    shapes = call.shapes
    sizes = {axis: n for (i, j), n in lengths.items() for axis, size in call.axes().items() if size == shapes[i][j]}
    sizes = {axis: n for axis, n in sizes.items() if axis[0] not in call.variable_places}
    with contextlib.suppress(Exception), tracing(), torch.no_grad():
        return call.comparisons(resized(call.tensors, {})) <= call.comparisons(resized(call.tensors, sizes))
    return False


def _fixed_symbols(module: Module, symbols: Mapping[Axis, str]) -> list[str]:
    params = module.main.params
    sizes = [(name, size) for (i, axis), name in symbols.items() for size in params[i].shape[axis : axis + 1]]
    return list(dict.fromkeys(name for name, size in sizes if isinstance(size, int)))


def _is_loop(run: Run, **where: Any) -> bool:
    return run.steps >= _FEWEST_STEPS and can_roll(run)
