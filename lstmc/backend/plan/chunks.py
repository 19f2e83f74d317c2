"""Runs loops and the work around them in chunks of steps, so that their buffers stay in cache and do not grow with T.

p[0:T] = f(x[0:T])                 for s in range(0, T, steps):
for t in range(T):         ->          p[0:n] = f(x[s:s+n])
    q[t] = g(p[t])                     for t in range(s, s+n):
y[0:T] = h(q[0:T])                         q[t-s] = g(p[t-s])
                                       y[s:s+n] = h(q[0:n])
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from lstmc.backend.plan.block import Block
from lstmc.backend.plan.costs import costs_of
from lstmc.backend.plan.kernels import Kernel, LoopStep, Map, Product, Reduce, Scatter, Step, kernels_in, map_views
from lstmc.backend.plan.row_groups import RowGroup, row_count, row_groups
from lstmc.backend.plan.views import Buffer, Space, View, is_at_most, local_symbol, merge_axes
from lstmc.backend.target import Target
from lstmc.ir.shapes import bounds, dims
from lstmc.ir.shapes.dims import Dim

# The longest sum, and the most bytes of weights, whose product fits in the latency of a recurrent step's gates.
_DEEPEST_HIDDEN, _MOST_HIDDEN_BYTES = 24, 8192


def run_in_chunks(block: Block, target: Target) -> None:
    """Kernels with no loop among them are chunked too, but not within a loop's step, which is small already."""
    if block.parent and not any(isinstance(step, LoopStep) for step in block.steps):
        return
    steps: list[Step] = []
    whole: Sequence[Step] = block.steps if block.parent else list(map(_by_longer_rows, block.steps))
    whole = _hiding_products(whole, block.temporaries, target)
    least = costs_of(target).least_chunked
    large = {buffer for buffer in block.temporaries if not is_at_most(buffer.size * buffer.dtype.itemsize, least)}
    for group in row_groups(_row_by_row(whole, block.temporaries, target), block.temporaries, large):
        may_pay = len(group.steps) > 1 and (group.loops or not block.parent)
        chunked = _chunked(group, target, str(len(block.lineage))) if may_pay else None
        steps += [chunked] if chunked else group.steps
    block.steps[:] = steps


def _row_by_row(steps: Sequence[Step], temporaries: Collection[Buffer], target: Target) -> list[Step]:
    """Join loops, and the kernels between them, where even one row of a buffer is too large for a chunk.

    The joined loop's body is treated in the same way. So attention's scores exist for one head of one sequence.
    """

    def has_large_rows(buffer: Buffer, count: Dim) -> bool:
        row = dims.exact_quotient(buffer.size, count) or 0
        if isinstance(row, int):
            return row * buffer.dtype.itemsize > costs_of(target).kernel_chunk
        return any(len(monomial) > 1 for monomial, _ in row.terms)

    counts = {step.count for step in steps if isinstance(step, LoopStep)}
    large = {buffer for buffer in temporaries if any(has_large_rows(buffer, count) for count in counts)}
    if not large:
        return list(steps)
    result: list[Step] = []
    for group in row_groups(list(map(_by_longer_rows, steps)), temporaries, large):
        loops = [loop for loop, _ in group.loops]
        # A product that lost its other rows would read its weights again for each.
        is_free = not any(isinstance(step, Product) for step in group.steps) and not any(loop.lets for loop in loops)
        if len(loops) < 2 or not is_free or not any(has_large_rows(x, loops[0].count) for x in group.private):
            result += group.steps
            continue
        loop, buffers = _one_loop(group)
        result.append(replace(loop, body=tuple(_row_by_row(loop.body, buffers, target))))
    return result if len(result) < len(steps) else list(steps)


def _hiding_products(steps: Sequence[Step], temporaries: Collection[Buffer], target: Target) -> Sequence[Step]:
    """Move each small product into the small loop that reads it, where it runs while the CPU waits for the state.

    Such a step is a chain of dependent instructions, which leaves the multipliers idle much of the time. A product
    there cannot flush its input, so this is only for a CPU that takes denormals at full speed.
    """

    def can_hide(step: Step) -> bool:
        is_shallow = isinstance(step, Product) and is_at_most(step.depth, _DEEPEST_HIDDEN)
        return is_shallow and is_at_most(_weight_bytes([step]), _MOST_HIDDEN_BYTES)

    def hides(group: RowGroup) -> bool:
        first, last = group.steps[0], group.steps[-1]
        is_pair = len(group.steps) == 2 and can_hide(first) and isinstance(last, LoopStep) and not last.lets
        is_resident = is_at_most(_weight_bytes(group.steps), costs_of(target).resident_weights // 2)
        return is_pair and _weight_bytes([last]) != 0 and is_resident

    results = {view.buffer for kernel in kernels_in(list(filter(can_hide, steps))) for view in kernel.writes}
    groups = row_groups(steps, temporaries, results) if results and target.has_quick_denormal_fma else []
    if not any(map(hides, groups)):
        return steps
    return [step for group in groups for step in ([_one_loop(group)[0]] if hides(group) else group.steps)]


def _weight_bytes(steps: Sequence[Step]) -> Dim:
    products = (kernel for kernel in kernels_in(steps) if isinstance(kernel, Product))
    return dims.total(bounds.increasing_bound(kernel.weight_bytes) for kernel in products)


def _one_loop(group: RowGroup) -> tuple[LoopStep, Collection[Buffer]]:
    """Make the group's steps one loop over its rows. Also returns the buffers of one row that replace its own."""
    loop, work = group.loops[0][0], dims.total(step.work for step in group.steps)
    buffers = {x: Buffer(Space.WORKSPACE, x.dtype, _per_row(x.size, group)) for x in group.private}
    # The loops of one block share their index, so their bodies can stand together as they are.
    parts = _some_rows(group, buffers, loop.index, 1)
    body = (each for x in parts for each in (x.body if isinstance(x, LoopStep) else [_by_longer_rows(x)]))
    return replace(loop, body=tuple(body), work=work), buffers.values()


def _per_row(total: Dim, group: RowGroup) -> Dim:
    assert group.count is not None
    share = dims.exact_quotient(total, group.count)
    assert share is not None
    return share


def _some_rows(group: RowGroup, buffers: Mapping[Buffer, Buffer], first: Dim, rows: Dim) -> tuple[Step, ...]:
    """Cut the group's kernels down to `rows` from `first`, which the smaller `buffers` hold. Loops keep their range."""
    row_sizes = {buffer: _per_row(buffer.size, group) for buffer in buffers}

    def rebased(view: View) -> View:
        if view.buffer not in buffers:
            return view
        return replace(view, buffer=buffers[view.buffer], offset=view.offset - first * row_sizes[view.buffer])

    def partial(kernel: Kernel) -> Kernel:
        factor = _per_row(row_count(kernel), group)
        return kernel.with_rows(lambda view: view.slice(0, first * factor, rows * factor))

    return map_views([step if isinstance(step, LoopStep) else partial(step) for step in group.steps], rebased)


def _by_longer_rows(step: Step) -> Step:
    """With its leading axes merged, such as a batch's and a sequence's, since a kernel is cut along its first."""
    if not isinstance(step, Map | Product | Reduce) or len(step.shape) < 3 or not step.row_views:
        return step
    leading = step.kept if isinstance(step, Reduce) else len(step.shape) - 1
    merged = merge_axes([step.views[n] for n in step.row_views], 0, leading)
    if (fewer := len(step.shape) - len(merged[0].shape)) == leading:
        return step
    by_place = dict(zip(step.row_views, merged, strict=True))
    step = replace(step, kept=leading - fewer) if isinstance(step, Reduce) else step
    return step.with_views([by_place.get(n, view) for n, view in enumerate(step.views)])


def stepwise_kernels(loop: LoopStep) -> list[Kernel]:
    """Find the kernels that run at every step of a loop, and not just once for each chunk."""
    if not loop.lets:
        return list(kernels_in(loop.body))
    return [kernel for step in loop.body if isinstance(step, LoopStep) for kernel in stepwise_kernels(step)]


def _budget(group: RowGroup, target: Target) -> Dim:
    """The bytes of one chunk's buffers. Each chunk reads the weights again, but for those of a loop that is alone."""
    again = [step for step in group.steps if isinstance(step, Kernel) or len(group.loops) > 1]
    least = costs_of(target).loop_chunk if group.loops else costs_of(target).kernel_chunk
    return dims.maximum(_weight_bytes(again), 2 * least) // 2


def _evenest(steps: int, count: int) -> int:
    """A length of chunk near `steps` that overshoots `count` least."""
    nearby = range(-(-steps // 2), 3 * steps // 2 + 1)
    return min(nearby, key=lambda length: (-count % length, abs(length - steps)))


def _within_rows(
    kernels: Sequence[Step], buffers: Collection[Buffer], rows: Dim, budget: Dim, target: Target
) -> tuple[Step, ...]:
    """Chunks the kernels of a chunk of `rows` again, since one row of a batch may be a long sequence.

    Several rows are taken together only if they fit in `budget`, and then make one inner chunk. So wherever there are
    more chunks there is one row, and a kernel's first two axes can be cut as one whatever their strides.
    """

    def merged(kernel: Step) -> Step:
        if not isinstance(kernel, Map | Product) or not kernel.row_views or len(kernel.shape) < 3:
            return kernel
        if kernel.shape[0] != rows or isinstance(kernel.shape[1], int) or getattr(kernel, "kept", 2) < 2:
            return kernel
        kernel = kernel.with_rows(lambda v: replace(v, shape=(rows * v.shape[1], *v.shape[2:]), strides=v.strides[1:]))
        return replace(kernel, kept=kernel.kept - 1) if isinstance(kernel, Reduce) else kernel

    def unmerged(part: Step, whole: Step) -> Step:
        assert isinstance(part, Kernel) and isinstance(whole, Kernel)
        if len(part.shape) == len(whole.shape):
            return part
        views = list(part.views)
        for n in whole.row_views:
            shape = (rows, views[n].shape[0] // rows, *views[n].shape[1:])
            views[n] = replace(views[n], shape=shape, strides=whole.views[n].strides)
        return whole.with_views(views)

    steps = list(map(merged, kernels))
    originals = dict(zip(map(id, steps), kernels, strict=True))
    by_batch = [step for step in steps if isinstance(dims.exact_quotient(row_count(step), rows), int)]
    large = set(buffers).difference(view.buffer for kernel in kernels_in(by_batch) for view in kernel.views)
    result: list[Step] = []
    for group in row_groups(steps, buffers, large):
        wholes = [originals[id(step)] for step in group.steps]
        is_even = group.private and all(isinstance(_per_row(x.size, group), int) for x in group.private)
        loop = _chunked(group, target, "_inner", budget) if is_even and len(wholes) > 1 else None
        result += [replace(loop, body=tuple(map(unmerged, loop.body, wholes)))] if loop else wholes
    return tuple(result)


def _chunked(group: RowGroup, target: Target, suffix: str, outer_budget: Dim | None = None) -> LoopStep | None:
    """A group that is within a chunk already has that chunk's budget."""
    count, inner = group.count, outer_budget is not None
    budget = _budget(group, target) if outer_budget is None else outer_budget
    assert count is not None
    row_sizes = {buffer: _per_row(buffer.size, group) for buffer in group.private}
    step_bytes = dims.total(bounds.increasing_bound(size) * buffer.dtype.itemsize for buffer, size in row_sizes.items())
    steps = dims.maximum(budget // dims.maximum(step_bytes, 1), 1)
    chunk, start, length = (local_symbol(name + suffix) for name in ("chunk", "start", "length"))
    lets = {start: chunk * steps, length: 1 if steps == 1 else dims.minimum(steps, count - start)}
    first, rows = start, length
    if isinstance(steps, int) and isinstance(count, int):
        if count <= 3 * steps // 2:
            return None
        steps = _evenest(steps, count)
        lets = {start: chunk * steps, length: dims.minimum(steps, count - start)}
        # A kernel of fixed size needs code for one count of rows only, so the last chunk repeats a few to fill up.
        can_repeat = not any(isinstance(step, LoopStep | Scatter) for step in group.steps[:-1])
        if count % steps == 0 or (can_repeat and not isinstance(group.steps[-1], Scatter)):
            first, rows = local_symbol(f"first{suffix}"), steps
            lets[first] = dims.minimum(start, count - steps)

    def smaller(buffer: Buffer, row: Dim) -> Buffer:
        size = steps * row if isinstance(steps, int) else dims.maximum(budget // buffer.dtype.itemsize, row)
        is_modest = is_at_most(budget, 2 * costs_of(target).loop_chunk)  # a fixed size makes for fixed offsets
        return Buffer(Space.WORKSPACE, buffer.dtype, size if is_modest or inner else dims.minimum(size, buffer.size))

    buffers = {buffer: smaller(buffer, row) for buffer, row in row_sizes.items()}
    if isinstance(steps, int) or group.loops or inner:
        parts = _some_rows(group, buffers, first, rows)
        body = tuple(replace(x, start=start, count=length) if isinstance(x, LoopStep) else x for x in parts)
    else:
        exact = {x: Buffer(Space.WORKSPACE, x.dtype, rows * row) for x, row in row_sizes.items()}
        homes = {exact[x]: buffers[x] for x in exact}
        parts = _within_rows(_some_rows(group, exact, first, rows), homes.keys(), rows, budget, target)
        body = map_views(parts, lambda view: replace(view, buffer=homes.get(view.buffer, view.buffer)))
    work = dims.total(step.work for step in group.steps)
    reverse = any(loop.reverse for loop, _ in group.loops)
    return LoopStep(chunk, dims.ceil_divide(count, steps), body, reverse, lets=tuple(lets.items()), work=work)
