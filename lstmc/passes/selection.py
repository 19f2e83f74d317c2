"""Which passes a compilation runs, given a user's `skip`, `pipeline` and placed passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from lstmc.errors import Error, suggestion
from lstmc.passes.pipeline import EXACT_PIPELINE, conversion, default_pipeline
from lstmc.passes.placement import LAST, Step, name_of, placed, users_step
from lstmc.passes.registry import BUILT_IN, NamedPass, Pass, is_place, resolve

S = TypeVar("S", bound=Step)

# The planner has no form for a call or for `custom_vjp`.
REQUIRED = ("inline", "release-stops")


@dataclass(frozen=True)
class Selection:
    """The arguments of `lstmc.compile` that choose passes. `passes` are the placed ones, with their places."""

    precision: str | None = None
    accumulate: str | None = None
    passes: Sequence[str | Pass] = ()
    skip: Sequence[str] = ()
    pipeline: Sequence[str | Pass] | None = None

    def steps(self) -> list[Step]:
        """Returns the passes in order. A name is one of the compiler's own, and a `NamedPass` is the user's."""
        self._check_skip()
        steps = placed([*self._conversion, *self._chosen()], self.passes)
        steps = [step for step in steps if isinstance(step, NamedPass) or name_of(step) not in self.skip]
        return steps if steps == default_pipeline(self.precision, self.accumulate) else _with_required(steps)

    def exact_steps(self) -> list[str]:
        """Returns those of `EXACT_PIPELINE` that are selected, so that a pass is left out of every kind of call."""
        names = {*self.optional(), *REQUIRED}
        steps = [step for step in EXACT_PIPELINE if name_of(step) in names]
        return steps if len(steps) == len(EXACT_PIPELINE) else _with_required(steps)

    def optional(self) -> list[str]:
        """Returns the names of the compiler's passes that run, and that `skip` could leave out."""
        names = dict.fromkeys(name_of(step) for step in self._chosen() if isinstance(step, str))
        excluded = {*REQUIRED, *self.skip, *map(name_of, self._conversion)}
        return [name for name in names if name not in excluded]

    @property
    def is_built_in(self) -> bool:
        """Whether the names alone say what the passes do, as a key of the disk cache needs."""
        return not self.passes and all(isinstance(x, str) and name_of(x) in BUILT_IN for x in self.pipeline or ())

    @property
    def _conversion(self) -> list[str]:
        return conversion(self.precision, self.accumulate)

    def _chosen(self) -> list[Step]:
        """Returns the passes after the conversion, which is part of the model's meaning and always runs."""
        if self.pipeline is None:
            return [*default_pipeline(self.precision, self.accumulate)[len(self._conversion) :]]
        if place := next(filter(is_place, self.pipeline), None):
            raise Error(f"pipeline lists passes in their order, so it has no use for the place {place!r}")
        own, steps = set(default_pipeline()), list[Step]()
        for item, step in zip(self.pipeline, resolve(self.pipeline), strict=True):
            is_own = isinstance(item, str) and name_of(item) in own
            steps.append(step.name if is_own else users_step(step, steps.copy()))
        if LAST in steps[:-1]:
            raise Error(f"{LAST} makes the kernels, so no pass can follow it; put it last in the pipeline")
        return steps

    def _check_skip(self) -> None:
        names = [name_of(step) for step in self._chosen() if isinstance(step, str)]
        for name in self.skip:
            if name in REQUIRED:
                raise Error(f"native code cannot be made without the pass {name!r}; leave it out of skip")
            if name in map(name_of, self._conversion):
                raise Error(f"the pass {name!r} is part of precision={self.precision!r}; leave out one or the other")
            if name not in names:
                allowed = ", ".join(x for x in dict.fromkeys(names) if x not in REQUIRED) or "none"
                raise Error(f"the pipeline has no pass {name!r} to skip{suggestion(name, names)}; it has {allowed}")


def _with_required(steps: Sequence[S]) -> list[S | str]:
    """Adds what the planner takes for granted. A user's pass may undo any of it, and any pass may leave dead nodes."""
    body, last = (steps[:-1], steps[-1:]) if steps and steps[-1] == LAST else (steps, [])
    since = max((index for index, step in enumerate(body) if isinstance(step, NamedPass)), default=0)
    return [*body, *(name for name in REQUIRED if name not in body[since:]), "dce", *last]
