"""Turns a long run of like kernels into a loop, so that 10,000 inputs take no more code than ten."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from lstmc.backend.plan.kernels import Kernel, Loop, Map, Step
from lstmc.backend.plan.views import Buffer, Space, View, local_symbol

_SHORTEST_RUN = 8
_INDEX = local_symbol("copy")


def roll(steps: Sequence[Step]) -> tuple[Step, ...]:
    rolled: list[Step] = []
    for _, group in itertools.groupby(steps, _likeness):
        like = list(group)
        if isinstance(like[0], Loop):
            rolled.append(replace(like[0], body=roll(like[0].body)))
            continue
        for run in _evenly_spaced([step for step in like if isinstance(step, Kernel)]):
            rolled += [_as_loop(run)] if len(run) >= _SHORTEST_RUN else run
    return tuple(rolled)


def _likeness(step: Step) -> Hashable:
    if not isinstance(step, Map):
        return object()
    return step.detached(), tuple(None if view.buffer.slot >= 0 else view.buffer for view in step.views)


def _evenly_spaced(kernels: list[Kernel]) -> Iterator[list[Kernel]]:
    def gaps(first: Kernel, second: Kernel) -> list[object]:
        return [b.offset - a.offset for a, b in zip(first.views, second.views, strict=True)]

    run = kernels[:1]
    for kernel in kernels[1:]:
        if len(run) > 1 and gaps(run[-1], kernel) != gaps(run[0], run[1]):
            yield run
            run = []
        run.append(kernel)
    yield run


def _as_loop(run: list[Kernel]) -> Loop:
    def varying(views: tuple[View, ...]) -> View:
        first, buffers = views[0], tuple(view.buffer for view in views)
        choice = Buffer(Space.CHOICE, first.dtype, choices=buffers, chooser=_INDEX)
        offset = first.offset + _INDEX * (views[1].offset - first.offset)
        return replace(first, buffer=choice if len(set(buffers)) > 1 else first.buffer, offset=offset)

    views = [varying(column) for column in zip(*(kernel.views for kernel in run), strict=True)]
    return Loop(_INDEX, len(run), (run[0].with_views(views),))
