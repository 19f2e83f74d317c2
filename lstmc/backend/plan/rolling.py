"""Reaches many inputs through the table of their addresses, so that 10,000 take no more code or copying than ten."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from lstmc.backend.plan.kernels import Indexed, Kernel, LoopStep, Map, Step, copy, kernels_in, map_views
from lstmc.backend.plan.views import Buffer, Space, View, is_at_most, local_symbol
from lstmc.ir.shapes import dims

_SHORTEST_RUN = 8
_INDEX = local_symbol("copy")


def without_stacked_inputs(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Where inputs are copied into a stack of which each kernel reads one layer, it reads that input instead."""
    writers: dict[Buffer, list[Kernel]] = defaultdict(list)
    readers: dict[Buffer, list[View]] = defaultdict(list)
    indexed: set[Buffer] = set()
    for kernel in kernels_in(steps):
        for view in kernel.writes:
            writers[view.buffer].append(kernel)
        for view in kernel.reads:
            readers[view.buffer].append(view)
        if isinstance(kernel, Indexed):  # an index moves a view anywhere in its buffer
            indexed.update(view.buffer for view in kernel.views)
    replaced: dict[View, View] = {}
    copies: set[int] = set()
    for stack, kernels in writers.items():
        if stack not in indexed and (layers := _layers(stack, kernels)) and writers.keys().isdisjoint(layers):
            direct = {view: found for view in readers[stack] if (found := _in_one_layer(view, layers))}
            if direct.keys() >= set(readers[stack]):
                replaced |= direct
                copies.update(map(id, kernels))
    return map_views([step for step in steps if id(step) not in copies], lambda view: replaced.get(view, view))


def _layers(stack: Buffer, writers: Sequence[Kernel]) -> tuple[Buffer, ...]:
    """The inputs, if `writers` only copy whole ones into `stack`, end to end and in order."""
    if not all(kernel.reads for kernel in writers):
        return ()
    size = writers[0].reads[0].buffer.size
    if stack.space is not Space.WORKSPACE or not isinstance(size, int) or stack.size != size * len(writers):
        return ()
    for number, kernel in enumerate(writers):
        source = kernel.reads[0].buffer
        whole = source.whole(kernel.shape)
        is_copy = kernel == copy(whole, replace(whole, buffer=stack, offset=number * size), "")
        if not is_copy or source.space is not Space.INPUT or source.dtype != stack.dtype or source.size != size:
            return ()
    return tuple(kernel.reads[0].buffer for kernel in writers)


def _in_one_layer(view: View, layers: tuple[Buffer, ...]) -> View | None:
    size = layers[0].size
    layer = view.offset // size
    start = view.offset - layer * size
    spans = [(count - 1) * stride for count, stride in zip(view.shape, view.strides, strict=True)]
    low, high = (start + dims.total(limit(span, 0) for span in spans) for limit in (dims.minimum, dims.maximum))
    if not is_at_most(-low, 0) or not is_at_most(high - size, -1):
        return None
    return replace(view, buffer=Buffer(Space.CHOICE, view.dtype, choices=layers, chooser=layer), offset=start)


def roll(steps: Sequence[Step]) -> tuple[Step, ...]:
    """A long run of like maps becomes a loop."""
    rolled: list[Step] = []
    for _, group in itertools.groupby(steps, _likeness):
        like = list(group)
        if isinstance(like[0], LoopStep):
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


def _as_loop(run: list[Kernel]) -> LoopStep:
    def varying(views: tuple[View, ...]) -> View:
        first, buffers = views[0], tuple(view.buffer for view in views)
        choice = Buffer(Space.CHOICE, first.dtype, choices=buffers, chooser=_INDEX)
        offset = first.offset + _INDEX * (views[1].offset - first.offset)
        return replace(first, buffer=choice if len(set(buffers)) > 1 else first.buffer, offset=offset)

    views = [varying(column) for column in zip(*(kernel.views for kernel in run), strict=True)]
    return LoopStep(_INDEX, len(run), (run[0].with_views(views),))
