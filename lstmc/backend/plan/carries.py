"""Hands each carry on to a loop's next step, in place where the order of the kernels allows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lstmc.backend.plan.block import Block
from lstmc.backend.plan.kernels import Map, Product, Step, copy, kernels_in, map_views
from lstmc.backend.plan.views import Buffer, View
from lstmc.ir.shapes.dims import product


def close_carries(body: Block, carries: Sequence[View], updated: Sequence[View], origin: str) -> None:
    """`body` reads `carries` and writes `updated`. Afterwards it leaves the new values in `carries`."""
    last_read: dict[Buffer, int] = {}
    first_write: dict[Buffer, int] = {}
    last_write: dict[Buffer, int] = {}
    for position, step in enumerate(body.steps):
        for kernel in kernels_in([step]):
            last_read.update((view.buffer, position) for view in kernel.reads)
            for view in kernel.writes:
                first_write.setdefault(view.buffer, position)
                last_write[view.buffer] = position

    merged: dict[Buffer, Buffer] = {}
    copies, spare = [], body.temporaries - {view.buffer for view in updated}
    for old, new in zip(carries, updated, strict=True):
        # A scatter or an inner loop begins with a copy. Where that is the last use of its source, they share a buffer.
        chain = [new.buffer]
        while (write := first_write.get(chain[-1], len(body.steps))) < len(body.steps):
            source = _copied_whole(body.steps[write], chain[-1])
            if source is None or source not in spare or not last_write.get(source, write) < write == last_read[source]:
                break
            chain.append(source)
        read = last_read.get(old.buffer, -1)
        if read < write or (read == write and _can_overwrite(body.steps[write], old.buffer, chain[-1])):
            merged |= dict.fromkeys(chain, old.buffer)
        elif read < first_write.get(new.buffer, -1):
            merged[new.buffer] = old.buffer
        else:
            copies.append(copy(new, old, origin))
    body.steps[:] = map_views(body.steps, lambda view: replace(view, buffer=merged.get(view.buffer, view.buffer)))
    # Such copies now have nothing to do.
    body.steps[:] = [x for x in body.steps if not (type(x) is Map and x == copy(x.writes[0], x.writes[0], ""))]
    for kernel in copies:
        body.add(kernel)


def _copied_whole(step: Step, destination: Buffer) -> Buffer | None:
    """The buffer that `step` copies into `destination`, if it takes all of that and keeps the layout."""
    if type(step) is not Map or not step.reads:
        return None
    source, shape = step.reads[0].buffer, step.shape
    is_alike = (source.dtype, source.size) == (destination.dtype, destination.size) and source.size == product(shape)
    return source if is_alike and step == copy(source.whole(shape), destination.whole(shape), "") else None


def _can_overwrite(step: Step, old: Buffer, new: Buffer) -> bool:
    """Whether the step reads each element of `old` only to compute the same element of `new`."""
    if type(step) is not Map and not (isinstance(step, Product) and all(x.buffer is not old for x in step.reads[:2])):
        return False
    touched = [view for view in step.views if view.buffer in (old, new)]
    return len({(view.offset, view.broadcast(view.shape).strides) for view in touched}) == 1
