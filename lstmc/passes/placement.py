"""Placing a user's passes within the compiler's own, as in `first,after=inline,second,before=fuse,third`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from lstmc.errors import Error, IRError, suggestion
from lstmc.ir.building.verifier import verify_module
from lstmc.ir.module import Module
from lstmc.passes.cleanup.fold import fold
from lstmc.passes.loops.unstack import unstack_weights
from lstmc.passes.registry import NamedPass, Pass, PassList, is_place, listed, resolve
from lstmc.passes.reroll import reroll

_PLACE = re.compile(r"(before|after)\s*=\s*([^:\s]+)\s*(?::\s*([1-9][0-9]{0,3}))?")

# What the planner takes for granted, and a pass that comes late may undo.
_TIDYING = ("inline", "release-stops", "dce")


def split(passes: PassList | None) -> tuple[list[str | Pass], tuple[str | Pass, ...]]:
    """Those that come before any place is named, and the rest with their places."""
    items = [] if passes is None else listed(passes)
    first = next((index for index, item in enumerate(items) if is_place(item)), len(items))
    return items[:first], tuple(items[first:])


def arranged(own: Sequence[str], passes: PassList) -> list[str | NamedPass]:
    """The compiler's `own` pipeline with `passes` in their places. Those that have none come first."""
    inserted: dict[int, list[NamedPass]] = defaultdict(list)
    position = 0
    items = listed(passes)
    for index, item in enumerate(items):
        if is_place(item):
            position = _position(str(item), own)
            if all(map(is_place, items[index + 1 : index + 2])):
                raise Error(f"no pass follows {item!r}; a place comes first, as in '{item},my-pass'")
        else:
            steps = resolve(item)
            inserted[position] += map(
                _keeping_the_interface, map(_seeing_weights, steps) if "reroll" in own[:position] else steps
            )
    merged = [step for index, name in enumerate(own) for step in (*inserted.get(index, ()), name)]
    return [*merged[:-1], *_TIDYING, merged[-1]] if any(inserted) else list(merged)


def _position(place: str, own: Sequence[str]) -> int:
    if not (parts := _PLACE.fullmatch(place)):
        raise Error(f"{place!r} is no place; write before=fuse, after=inline, or after=simplify:2 for its second run")
    side, name, run = parts[1], parts[2], int(parts[3] or 1)
    names = [step.partition("=")[0] for step in own]
    runs = [index for index, other in enumerate(names) if other == name]
    if run > len(runs):
        hint = "" if runs else suggestion(name, names)
        raise Error(f"the pipeline has no place {place!r}{hint}; it runs {', '.join(names)}")
    if (position := runs[run - 1] + (side == "after")) == len(own):
        raise Error(f"{name} makes the kernels, so no pass can follow it; write before={name}")
    return position


def _seeing_weights(step: NamedPass) -> NamedPass:
    """`reroll` stacks the weights of steps that have their own. The pass gets those steps written out again."""

    def on_written_out(before: Module) -> Module:
        written_out = unstack_weights(before)
        after = step.function(written_out)
        if written_out is before or not isinstance(after, Module):
            return after
        verify_module(after)
        return before if after == written_out else fold(reroll(after))

    return replace(step, function=on_written_out)


def _keeping_the_interface(step: NamedPass) -> NamedPass:
    """By then the caller has the model's inputs and outputs, and native code trusts their types."""

    def checked(before: Module) -> Module:
        after = step.function(before)
        if isinstance(after, Module):
            verify_module(after)
            if _interface(after) != _interface(before):
                raise IRError("within the pipeline, a pass must keep the inputs, the outputs and the size constraints")
        return after

    return replace(step, function=checked)


def _interface(module: Module) -> object:
    return list(module.inputs.items()), list(module.outputs.items()), set(module.entry_constraints)
