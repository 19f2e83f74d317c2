"""Hands each carry on to a loop's next step, in place where the order of the kernels allows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lstmc.backend.plan.block import Block
from lstmc.backend.plan.kernels import Map, Product, Step, copy, kernels_in, map_views
from lstmc.backend.plan.views import Buffer, View


def close_carries(body: Block, carries: Sequence[View], updated: Sequence[View], origin: str) -> None:
    """`body` reads `carries` and writes `updated`. Afterwards it leaves the new values in `carries`."""
    last_read: dict[Buffer, int] = {}
    first_write: dict[Buffer, int] = {}
    for position, step in enumerate(body.steps):
        for kernel in kernels_in([step]):
            last_read.update((view.buffer, position) for view in kernel.reads)
            for view in kernel.writes:
                first_write.setdefault(view.buffer, position)

    merged: dict[Buffer, Buffer] = {}
    copies = []
    for old, new in zip(carries, updated, strict=True):
        read, write = last_read.get(old.buffer, -1), first_write.get(new.buffer, len(body.steps))
        if read < write or (read == write and _can_overwrite(body.steps[write], old.buffer, new.buffer)):
            merged[new.buffer] = old.buffer
        else:
            copies.append(copy(new, old, origin))
    body.steps[:] = map_views(body.steps, lambda view: replace(view, buffer=merged.get(view.buffer, view.buffer)))
    # A scatter into a carry begins with a copy, which now has nothing to do.
    body.steps[:] = [x for x in body.steps if not (type(x) is Map and x == copy(x.writes[0], x.writes[0], ""))]
    for kernel in copies:
        body.add(kernel)


def _can_overwrite(step: Step, old: Buffer, new: Buffer) -> bool:
    """Whether the step reads each element of `old` only to compute the same element of `new`."""
    if type(step) not in (Map, Product):
        return False
    assert isinstance(step, Map | Product)
    if isinstance(step, Product) and any(view.buffer is old for view in step.reads[:2]):
        return False
    touched = [view for view in step.views if view.buffer in (old, new)]
    layouts = {(view.offset, view.broadcast(view.shape).strides) for view in touched}
    return len(layouts) == 1
