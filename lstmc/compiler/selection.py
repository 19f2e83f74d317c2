"""Which passes a compilation runs, given a user's `skip`, `pipeline` and placed passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from lstmc.compiler.options import Options
from lstmc.errors import Error, suggestion
from lstmc.passes.pipeline import EXACT_PIPELINE, conversion, default_pipeline
from lstmc.passes.placement import LAST, Step, name_of, placed, users_step
from lstmc.passes.registry import NamedPass, PassList, is_place, resolve
from lstmc.support.arguments import comma_separated

S = TypeVar("S", bound=Step)

# The planner has no form for a call or for `custom_vjp`.
REQUIRED = ("inline", "release-stops")


def with_passes(options: Options, passes: PassList | None) -> Options:
    """Adds a user's placed passes. A mistake in the selection is found now, and not when something is compiled."""
    options = options if passes is None else replace(options, passes=tuple(comma_separated(passes)))
    selected_steps(options)
    return options


def selected_steps(options: Options) -> list[Step]:
    """Returns the passes in order. A name is one of the compiler's own, and a `NamedPass` is the user's."""
    converting, chosen = _parts(options)
    names = [name_of(step) for step in chosen if isinstance(step, str)]
    for name in options.skip:
        if name in REQUIRED:
            raise Error(f"native code cannot be made without the pass {name!r}; leave it out of skip")
        if name in map(name_of, converting):
            raise Error(f"the pass {name!r} is part of precision={options.precision!r}; leave out one or the other")
        if name not in names:
            allowed = ", ".join(x for x in dict.fromkeys(names) if x not in REQUIRED) or "none"
            raise Error(f"the pipeline has no pass {name!r} to skip{suggestion(name, names)}; it has {allowed}")
    steps = placed([*converting, *chosen], options.passes)
    steps = [step for step in steps if isinstance(step, NamedPass) or name_of(step) not in options.skip]
    return steps if steps == default_pipeline(options.precision, options.accumulate) else _with_required(steps)


def exact_steps(options: Options) -> list[str]:
    """Returns those of `EXACT_PIPELINE` that are selected, so that a pass is left out of every kind of call."""
    names = {*optional_passes(options), *REQUIRED}
    steps = [step for step in EXACT_PIPELINE if name_of(step) in names]
    return steps if len(steps) == len(EXACT_PIPELINE) else _with_required(steps)


def optional_passes(options: Options) -> list[str]:
    """Returns the names of the compiler's passes that run, and that `skip` could leave out."""
    converting, chosen = _parts(options)
    names = dict.fromkeys(name_of(step) for step in chosen if isinstance(step, str))
    return [name for name in names if name not in (*REQUIRED, *options.skip, *map(name_of, converting))]


def _parts(options: Options) -> tuple[list[str], list[Step]]:
    """Returns the conversion, which is part of the model's meaning and always runs, and the passes after it."""
    converting = conversion(options.precision, options.accumulate)
    if options.pipeline is None:
        return converting, [*default_pipeline(options.precision, options.accumulate)[len(converting) :]]
    if place := next(filter(is_place, options.pipeline), None):
        raise Error(f"pipeline lists passes in their order, so it has no use for the place {place!r}")
    own, steps = set(default_pipeline()), list[Step]()
    for item, step in zip(options.pipeline, resolve(options.pipeline), strict=True):
        is_own = isinstance(item, str) and name_of(item) in own
        steps.append(step.name if is_own else users_step(step, steps.copy()))
    if LAST in steps[:-1]:
        raise Error(f"{LAST} makes the kernels, so no pass can follow it; put it last in the pipeline")
    return converting, steps


def _with_required(steps: Sequence[S]) -> list[S | str]:
    """Adds what the planner takes for granted. A user's pass may undo any of it, and any pass may leave dead nodes."""
    body, last = (steps[:-1], steps[-1:]) if steps and steps[-1] == LAST else (steps, [])
    since = max((index for index, step in enumerate(body) if isinstance(step, NamedPass)), default=0)
    return [*body, *(name for name in REQUIRED if name not in body[since:]), "dce", *last]
