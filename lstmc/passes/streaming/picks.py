"""Gathers and scatters along time, whose indices move on by a fixed distance with each step.

Such indices are an unfolding, a transposed convolution, or flat indices that pick within each step, as for the values
of a `top_k`. They are never followed as signals, since flat ones use the length of the sequence. They are worked
out again for each block, as if that were a whole sequence.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lstmc.ir import Function, Node, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.types import INT64, Array
from lstmc.passes.streaming import steps
from lstmc.passes.streaming.lengths import Lengths
from lstmc.passes.streaming.signals import Signal, SignalBuilder, Timing, Tracked, unmerged
from lstmc.passes.streaming.state import Unstreamable
from lstmc.passes.subgraphs import needed_nodes

COMPUTED_PICK = (
    "picks steps by computed indices, which may look ahead; along time, use slices and windows, "
    "or repeat each step a whole number of times"
)


@dataclass(frozen=True)
class Ramp:
    """Indices that `nodes` compute from `leaves`, the step's number and the length. Each step adds `slope`."""

    slope: Dim
    nodes: Sequence[Node]
    leaves: Sequence[Value]

    @property
    def result(self) -> Value:
        return self.nodes[-1].result


def find_ramps(function: Function, lengths: Lengths) -> dict[Node, Ramp]:
    """Finds the gathers and scatters along time whose indices are ramps."""
    slopes: dict[Value, Dim] = {}
    ramps = {}
    for node in function.nodes:
        if node.op in (ops.GATHER, ops.SCATTER):
            x, indices = node.operands[:2]
            if slopes.get(indices, 0) != 0 and lengths.grows(x.shape[node.attrs["axis"]]):
                others = set(function.users) - slopes.keys()
                nodes = needed_nodes(function, [indices], others)
                leaves = dict.fromkeys(operand for each in nodes for operand in each.operands if operand in others)
                ramps[node] = Ramp(slopes[indices], nodes, list(leaves))
        elif (slope := _slope(node, slopes, lengths)) is not None:
            slopes[node.result] = slope
    return ramps


def only_for_ramps(function: Function, ramps: Mapping[Node, Ramp]) -> set[Node]:
    """The nodes of the ramps whose results nothing else reads."""
    members, found = {node for ramp in ramps.values() for node in ramp.nodes}, set[Node]()
    for node in reversed(function.nodes):
        if node in members and (x := node.result) not in function.results:
            users = function.users[x]
            if all(user in found or (user in ramps and x not in user.operands[::2]) for user in users):
                found.add(node)
    return found


def _slope(node: Node, slopes: Mapping[Value, Dim], lengths: Lengths) -> Dim | None:
    """What a step adds to a result that is linear in the step's number and in the length, and otherwise None."""
    if node.op in (ops.IOTA, ops.DIM):
        size = node.result.shape[0] if node.op is ops.IOTA else node.attrs["size"]
        return int(node.op is ops.IOTA) if lengths.grows(size) else None
    known = [slopes[x] for x in node.operands if x in slopes]
    if not known:
        return None
    if node.op in (ops.ADD, ops.SUB):
        left, right = (slopes.get(x, 0) for x in node.operands)
        return left + right if node.op is ops.ADD else left - right
    if node.op is ops.MUL and len(known) == 1:
        factor = _scalar(next(x for x in node.operands if x not in slopes))
        return 0 if known[0] == 0 else None if factor is None else known[0] * factor
    if node.op is ops.RESHAPE:
        old, new = ([size for size in x.shape if size != 1] for x in (*node.operands, node.result))
        return known[0] if old == new else None
    return known[0] if node.op in (ops.TRANSPOSE, ops.BROADCAST) else None


def _scalar(x: Value) -> Dim | None:
    if dim := x.made_by(ops.DIM):
        return dims.as_dim(dim.attrs["size"])
    return x.constant.item() if x.constant is not None and x.constant.size == 1 else None


def pick(blocks: SignalBuilder, node: Node, ramp: Ramp, tracked: Callable[[Value], Tracked]) -> Signal:
    """Emits a gather or a scatter whose indices are `ramp`."""
    x, *updates = map(tracked, node.operands[::2])
    axes = [axis for axis, size in enumerate(ramp.result.shape) if blocks.lengths.grows(size)]
    if not isinstance(x, Signal) or len(axes) != 1:
        raise Unstreamable(COMPUTED_PICK)
    (axis,), offsets = axes, _offsets(ramp, blocks.lengths)
    if offsets is None or not isinstance(ramp.slope, int) or (x.timing.outer, x.timing.inner) != (1, 1):
        return _within_steps(blocks, node, ramp, axis, [x, *updates, *map(tracked, ramp.leaves)])
    if node.op is ops.GATHER:
        return _unfold(blocks, node, x, ramp.slope, offsets, axis)
    return _fold(blocks, node, x, steps.signal(updates[0]), ramp.slope, offsets, axis)


def _offsets(ramp: Ramp, lengths: Lengths) -> Array | None:
    """The indices of the first step, if they are constants. Their time axis has a size of 1."""
    values = {x: x.constant for x in ramp.leaves if x.constant is not None}
    for node in ramp.nodes:
        shape = tuple(1 if lengths.grows(size) else size for size in node.result.shape)
        if node.op is ops.DIM or not (values.keys() >= set(node.operands) and all(isinstance(n, int) for n in shape)):
            return None
        attrs = dict(node.attrs) | {"shape": shape} if "shape" in node.attrs else node.attrs
        operands = [values[x] for x in node.operands]
        assert node.op.evaluate
        values[node.result] = np.zeros(1, INT64) if node.op is ops.IOTA else node.op.evaluate(*operands, **attrs)
    return values[ramp.result] if values[ramp.result].size else None


def _unfold(blocks: SignalBuilder, node: Node, x: Signal, slope: int, offsets: Array, axis: int) -> Signal:
    """Each step reads a few places of its own window."""
    b, count, low, high = blocks.b, node.operands[1].shape[axis], int(offsets.min()), int(offsets.max())
    last = slope * (count - 1) + high
    if slope < 0 or low < 0 or not blocks.lengths.sizes.at_least(node.operands[0].shape[x.axis] - 1, last):
        raise Unstreamable(COMPUTED_PICK)
    windows = steps.windows(blocks, x, low, count, (high - low + 1, slope, 1))
    if np.array_equal(offsets.ravel(), np.arange(low, high + 1)):
        picked = b.reshape(windows.data, splice(windows.data.shape, x.axis + 1, *splice(offsets.shape, axis)))
    else:
        picked = b.gather(windows.data, b.constant(offsets.squeeze(axis) - low), x.axis + 1)
    return Signal(b.move_axis(picked, x.axis, x.axis + axis), x.axis + axis, windows.timing)


def _fold(
    blocks: SignalBuilder, node: Node, x: Signal, updates: Signal, slope: int, offsets: Array, axis: int
) -> Signal:
    """Each step goes to a few places of its own, as in a transposed convolution."""
    b, memory, source = blocks.b, blocks.memory, unmerged(updates.timing)
    if slope * source.rate != x.timing.rate:
        raise Unstreamable(steps.DEPENDS_ON_LENGTH)
    timing = replace(x.timing, lead=min(source.lead * slope + int(offsets.min()), x.timing.lead))
    first = min(-((int(offsets.max()) - timing.first) // slope), source.first)
    numbers = blocks.indices(source.rate, first, source.lead)
    numbers = b.reshape(numbers, splice((1,) * offsets.ndim, axis, *numbers.shape))
    exists = b.ge(numbers, 0)
    if memory.waits:
        exists = b.and_(exists, b.lt(numbers, memory.limit(node.operands[1].shape[axis])))
    local = b.mul(b.sub(numbers, b.mul(memory.position, source.rate)), slope)
    targets = b.select(exists, b.add(local, b.constant(offsets - timing.first)), -1)
    spanned = blocks.span(updates, first, source.lead)
    return Signal(b.copy(node, [blocks.retimed(x, timing), targets, spanned])[0], x.axis, timing)


def _within_steps(blocks: SignalBuilder, node: Node, ramp: Ramp, axis: int, operands: list[Tracked]) -> Signal:
    """Each step picks among its own elements. `operands` are the node's data, and then the ramp's leaves."""
    b, lengths, x, count = blocks.b, blocks.lengths, operands[0], ramp.result.shape[axis]
    assert isinstance(x, Signal)
    outer, (rate, end) = x.timing.outer, steps.line(blocks, count)
    strides = [each.attrs["size"] for each in ramp.nodes if each.op is ops.DIM]
    spans = (size for each in ramp.nodes for size in each.result.shape if lengths.grows(size))
    if (
        outer * count * ramp.slope != node.operands[0].shape[x.axis]
        or any(size != count for size in spans)
        or any((n := dims.exact_quotient(size, count * ramp.slope)) is None or lengths.grows(n) for size in strides)
        or x.timing.lead * rate % x.timing.rate
    ):
        raise Unstreamable(COMPUTED_PICK)
    own = Timing(rate, x.timing.lead * rate // x.timing.rate, end)
    split = b.reshape(x.data, splice(x.data.shape, x.axis, outer, blocks.size(own), ramp.slope))
    (data, *others), timing = blocks.aligned([Signal(split, x.axis + 1, own), *operands[1:]])
    size, updates = blocks.size(timing), others[: len(node.operands) - 2]
    leaves = dict(zip(ramp.leaves, others[len(updates) :], strict=True))

    def indices(numbers: Value, length: Dim) -> Value:
        values = dict(leaves)
        for each in ramp.nodes:
            if each.op is ops.IOTA:
                values[each.result] = numbers
            elif each.op is ops.DIM:
                values[each.result] = b.dim((dims.exact_quotient(each.attrs["size"], count) or 0) * length)
            else:
                shape = tuple(size if n == count else lengths.steady(n) for n in each.result.shape)
                changed = {"shape": shape} if "shape" in each.attrs else {}
                values[each.result] = b.copy(each, [values[operand] for operand in each.operands], **changed)[0]
        return values[ramp.result]

    offsets = indices(b.full([size], 0, INT64), 0)
    stays = blocks.excused(Signal(b.and_(b.ge(offsets, 0), b.lt(offsets, b.dim(ramp.slope))), axis, timing), count)
    local = b.check(stays, indices(b.iota(size), size), "index", f"a stream's {node.op} {COMPUTED_PICK}")
    flat = b.reshape(data, splice(x.data.shape, x.axis, outer * size * ramp.slope))
    (result,) = b.copy(node, [flat, local, *updates])
    if node.op is ops.GATHER:
        return Signal(result, x.axis + axis, timing)
    return Signal(result, x.axis, replace(x.timing, lead=timing.lead * x.timing.rate // rate))
