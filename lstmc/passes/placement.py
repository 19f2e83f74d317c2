"""Placing a user's passes within the compiler's own, as in `first,after=inline,second,before=fuse,third`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from lstmc.errors import Error, IRError, suggestion
from lstmc.ir.building.verifier import verify_module
from lstmc.ir.module import Module
from lstmc.passes.cleanup.fold import fold
from lstmc.passes.loops.unstack import unstack_weights
from lstmc.passes.registry import NamedPass, Pass, PassList, is_place, resolve
from lstmc.passes.reroll import reroll
from lstmc.support.arguments import comma_separated

_PLACE = re.compile(r"(before|after)\s*=\s*([^:\s]+)\s*(?::\s*([1-9][0-9]{0,3}))?")

Step: TypeAlias = str | NamedPass

LAST = "fuse"


def split(passes: PassList | None) -> tuple[list[str | Pass], tuple[str | Pass, ...]]:
    """Those that come before any place is named, and the rest with their places."""
    items = [] if passes is None else comma_separated(passes)
    first = next((index for index, item in enumerate(items) if is_place(item)), len(items))
    return items[:first], tuple(items[first:])


def name_of(step: Step) -> str:
    """Returns the name of a pass without its arguments."""
    return re.split("[=:]", step if isinstance(step, str) else step.name)[0].strip()


def users_step(step: NamedPass, earlier: Sequence[Step]) -> NamedPass:
    """Prepares a user's pass to run within the pipeline, after the steps `earlier`."""

    def checked(before: Module) -> Module:
        # `reroll` stacks the weights of steps that have their own. The pass gets those steps written out again.
        given = unstack_weights(before) if "reroll" in earlier else before
        if not isinstance(after := step.function(given), Module):
            return after  # which the runner reports
        verify_module(after)
        # By now the caller has the model's inputs and outputs, and native code trusts their types.
        if _interface(after) != _interface(before):
            raise IRError("within the pipeline, a pass must keep the inputs, the outputs and the size constraints")
        return after if given is before else before if after == given else fold(reroll(after))

    return replace(step, function=checked)


def placed(own: Sequence[Step], passes: PassList) -> list[Step]:
    """The compiler's `own` pipeline with `passes` in their places. Those that have none come first."""
    inserted: dict[int, list[NamedPass]] = defaultdict(list)
    position = 0
    items = comma_separated(passes)
    for index, item in enumerate(items):
        if is_place(item):
            position = _position(str(item), own)
            if all(map(is_place, items[index + 1 : index + 2])):
                raise Error(f"no pass follows {item!r}; a place comes first, as in '{item},my-pass'")
        else:
            inserted[position] += (users_step(step, own[:position]) for step in resolve(item))
    return [step for index in range(len(own) + 1) for step in (*inserted[index], *own[index : index + 1])]


def _position(place: str, own: Sequence[Step]) -> int:
    if not (parts := _PLACE.fullmatch(place)):
        raise Error(f"{place!r} is no place; write before=fuse, after=inline, or after=simplify:2 for its second run")
    side, name, run = parts[1], parts[2], int(parts[3] or 1)
    names = list(map(name_of, own))
    runs = [index for index, other in enumerate(names) if other == name]
    if run > len(runs):
        hint = "" if runs else suggestion(name, names)
        raise Error(f"the pipeline has no place {place!r}{hint}; it runs {', '.join(names)}")
    if (side, name) == ("after", LAST):
        raise Error(f"{name} makes the kernels, so no pass can follow it; write before={name}")
    return runs[run - 1] + (side == "after")


def _interface(module: Module) -> object:
    return list(module.inputs.items()), list(module.outputs.items()), set(module.entry_constraints)
