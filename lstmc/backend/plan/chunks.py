"""Runs the work that feeds a loop in chunks of steps, so that its buffers stay in cache and do not grow with T.

p[0:T] = f(x[0:T])                 for s in range(0, T, steps):
for t in range(T):         ->          p[0:n] = f(x[s:s+n])
    g(p[t])                            for t in range(s, s+n):
                                           g(p[t-s])
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from lstmc.backend.plan.block import Block
from lstmc.backend.plan.kernels import Kernel, Loop, Product, Step, kernels_in, map_views
from lstmc.backend.plan.views import Buffer, Space, View, local_symbol
from lstmc.backend.target import Target
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim


def chunk_loops(block: Block, target: Target) -> None:
    if not any(isinstance(step, Loop) for step in block.steps):
        return
    touches = _Touches(block)
    steps: dict[int, Step] = dict(enumerate(block.steps))
    for position, loop in enumerate(block.steps):
        if isinstance(loop, Loop) and (feeders := touches.feeders(position, loop)):
            chunked = _chunked(loop, list(feeders.values()), target, str(len(block.lineage)))
            if chunked:
                steps[position] = chunked
                for feeder in feeders:
                    del steps[feeder]
    block.steps[:] = steps.values()


class _Touches:
    """Which steps of a block read and write each of its temporaries."""

    def __init__(self, block: Block) -> None:
        self.steps = block.steps
        self.readers: dict[Buffer, set[int]] = defaultdict(set)
        self.writers: dict[Buffer, set[int]] = defaultdict(set)
        for position, step in enumerate(block.steps):
            for kernel in kernels_in([step]):
                for views, touchers in ((kernel.reads, self.readers), (kernel.writes, self.writers)):
                    for view in views:
                        if view.buffer in block.temporaries:
                            touchers[view.buffer].add(position)

    def feeders(self, position: int, loop: Loop) -> dict[int, Kernel]:
        """The kernels whose row t only step t of the loop needs, directly or through each other."""
        found: dict[int, Kernel] = {}
        row_sizes: dict[Buffer, set[Dim | None]] = defaultdict(set)
        for view in (view for kernel in kernels_in(loop.body) for view in kernel.reads):
            row_sizes[view.buffer].add(dims.substitute(view.offset, {str(loop.index): loop.index + 1}) - view.offset)
        # Latest first, so that every reader of a kernel's results is judged before the kernel is.
        pending = sorted(-writer for writer in self._sole_writers(row_sizes, position))
        judged = position
        while pending:
            if (latest := -heapq.heappop(pending)) == judged:
                continue
            judged, kernel = latest, self.steps[latest]
            if not isinstance(kernel, Kernel) or not kernel.row_views or kernel.shape[0] != loop.count:
                continue
            # A view that stays in bounds while it moves by one row a step never leaves its own row.
            if all(
                self.writers[view.buffer] == {latest}
                and all(reader == position or reader in found for reader in self.readers[view.buffer])
                and row_sizes[view.buffer] <= {view.strides[0]}
                and view.strides[0] * loop.count == view.buffer.size
                for view in kernel.writes
            ):
                found[latest] = kernel
                for index, view in enumerate(kernel.reads):
                    row_sizes[view.buffer].add(view.strides[0] if index in kernel.row_views else None)
                for writer in self._sole_writers((view.buffer for view in kernel.reads), latest):
                    heapq.heappush(pending, -writer)
        return dict(sorted(found.items()))

    def _sole_writers(self, buffers: Iterable[Buffer], before: int) -> Iterator[int]:
        alone = (self.writers[buffer] for buffer in buffers if len(self.writers[buffer]) == 1)
        return (writer for (writer,) in alone if writer < before)


def _evenest(steps: int, count: int) -> int:
    """A length of chunk near `steps` that overshoots `count` least."""
    nearby = range(-(-steps // 2), 3 * steps // 2 + 1)
    return min(nearby, key=lambda length: (-count % length, abs(length - steps)))


def _chunked(loop: Loop, feeders: list[Kernel], target: Target, suffix: str) -> Loop | None:
    row_sizes = {view.buffer: view.strides[0] for kernel in feeders for view in kernel.writes}
    step_bytes = dims.total(size * buffer.dtype.itemsize for buffer, size in row_sizes.items())
    # Each chunk reads the feeders' weights again, and they push the loop's own out of the cache.
    weight_bytes = [kernel.weight_bytes for kernel in feeders if isinstance(kernel, Product)]
    budget = max(target.l1_bytes, sum(size for size in weight_bytes if isinstance(size, int))) // 2
    steps = dims.maximum(budget // dims.maximum(step_bytes, 1), 1)
    is_fixed = isinstance(steps, int) and isinstance(loop.count, int)
    if isinstance(steps, int) and isinstance(loop.count, int):
        if loop.count <= 3 * steps // 2:
            return None
        steps = _evenest(steps, loop.count)

    def smaller(buffer: Buffer, row: Dim) -> Buffer:
        size = steps * row if isinstance(steps, int) else dims.maximum(budget // buffer.dtype.itemsize, row)
        return Buffer(Space.WORKSPACE, buffer.dtype, size)

    chunk, start, length = (local_symbol(name + suffix) for name in ("chunk", "start", "length"))
    # A feeder of fixed size needs code for one count of rows only, so the last chunk repeats a few to fill up.
    first, rows = (local_symbol(f"first{suffix}"), steps) if is_fixed else (start, length)
    buffers = {buffer: smaller(buffer, row) for buffer, row in row_sizes.items()}

    def rebased(view: View) -> View:
        if view.buffer not in buffers:
            return view
        return replace(view, buffer=buffers[view.buffer], offset=view.offset - first * row_sizes[view.buffer])

    def partial(kernel: Kernel) -> Kernel:
        views = enumerate(kernel.views)
        return kernel.with_views([view.slice(0, first, rows) if i in kernel.row_views else view for i, view in views])

    body = map_views([*map(partial, feeders), replace(loop, start=start, count=length)], rebased)
    lets = (
        (start, chunk * steps),
        (length, 1 if steps == 1 else dims.minimum(steps, loop.count - start)),
        *([(first, dims.minimum(start, loop.count - steps))] if is_fixed else []),
    )
    work = loop.work + dims.total(kernel.work for kernel in feeders)
    return Loop(chunk, dims.ceil_divide(loop.count, steps), body, loop.reverse, lets=lets, work=work)
