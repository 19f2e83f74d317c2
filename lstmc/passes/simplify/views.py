"""Rules that shorten chains of views, concatenations and gathers."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lstmc.ir import Node, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.passes.simplify.engine import Simplifier
from lstmc.passes.subgraphs import operand_of

# Flattening a chain of concatenations without bound would take quadratic time.
_MAX_FLATTENED_PARTS = 16

_LONGEST_MERGED_START = 200  # characters


class Span(NamedTuple):
    """The elements that a slice takes."""

    axis: int
    start: Dim
    size: Dim
    step: int = 1

    @classmethod
    def of(cls, node: Node) -> Span:
        return cls(**node.attrs)


def proved_slice(b: Simplifier, x: Value, span: Span) -> Value | None:
    """The slice, if it provably fits. The builder would otherwise make that a condition on the inputs."""
    axis, start, size, step = span
    low, high = (start, start + (size - 1) * step)[:: 1 if step > 0 else -1]
    fits = b.sizes.at_least(low, 0) and b.sizes.at_least(x.shape[axis] - 1, high)
    return b.slice(x, *span) if fits else None


def view_of_uniform(b: Simplifier, node: Node) -> Value | None:
    (x,) = node.operands
    source = operand_of(x, ops.BROADCAST)
    return b.broadcast(source, node.result.shape) if source and source.rank == 0 else None


def merge_reshapes(b: Simplifier, node: Node) -> Value | None:
    (x,), shape = node.operands, node.result.shape
    if x.shape == shape:
        return x
    source = operand_of(x, ops.RESHAPE)
    return b.reshape(source, shape) if source and source.type.size == node.result.type.size else None


def merge_slices(b: Simplifier, node: Node) -> Value | None:
    (x,), (axis, start, size, step) = node.operands, Span.of(node)
    if (start, size, step) == (0, x.shape[axis], 1):
        return x
    if size == 1 and step != 1:
        return b.slice(x, axis, start, 1)
    if not (earlier := x.made_by(ops.SLICE)):
        return None
    (source,), first = earlier.operands, Span.of(earlier)
    if first.axis == axis:
        # The start of a chain sums those of its slices. Each use of it would take longer, up to the limit on sizes.
        if len(f"{first.start}{start}") > _LONGEST_MERGED_START:
            return None
        return proved_slice(b, source, Span(axis, first.start + start * first.step, size, first.step * step))
    # Slices of different axes take one order, in which those of the same axis meet.
    return b.slice(b.slice(source, axis, start, size, step), *first) if axis < first.axis else None


def slice_of_concat(b: Simplifier, node: Node) -> Value | None:
    """A slice that lies within one part reads that part, even through slices of other axes."""
    concat, span = node.operands[0].producer, Span.of(node)
    others: list[Span] = []
    while concat and concat.op is ops.SLICE and concat.attrs["axis"] != span.axis and len(others) < node.result.rank:
        others.append(Span.of(concat))
        concat = concat.operands[0].producer
    if not concat or concat.op is not ops.CONCAT or concat.attrs["axis"] != span.axis:
        return None
    if concat not in b.offsets:
        b.offsets[concat] = part_offsets(concat.operands, span.axis)
    offsets = b.offsets[concat]
    index = bisect.bisect(offsets, False, hi=len(offsets) - 1, key=lambda x: not b.sizes.at_least(span.start, x)) - 1
    part = proved_slice(b, concat.operands[index], span._replace(start=span.start - offsets[index]))
    return part and functools.reduce(lambda x, other: b.slice(x, *other), reversed(others), part)


def part_offsets(parts: Sequence[Value], axis: int) -> list[Dim]:
    """Where each part starts, and last where they all end."""
    return list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))


def slice_of_broadcast(b: Simplifier, node: Node) -> Value | None:
    if not (source := operand_of(node.operands[0], ops.BROADCAST)):
        return None
    span = aligned_span(source, node.result.rank, Span.of(node))
    return b.broadcast(b.slice(source, *span) if span else source, node.result.shape)


def slice_of_reshape(b: Simplifier, node: Node) -> Value | None:
    """Along an axis that the reshape leaves as it is, and everything before it too."""
    (x,), span = node.operands, Span.of(node)
    source = operand_of(x, ops.RESHAPE)
    if not source or source.shape[: span.axis + 1] != x.shape[: span.axis + 1]:
        return None
    if dims.product(source.shape[span.axis + 1 :]) != dims.product(x.shape[span.axis + 1 :]):
        return None
    return b.reshape(b.slice(source, *span), node.result.shape)


def slice_of_window(b: Simplifier, node: Node) -> Value | None:
    """Some of the windows are all the windows of a slice."""
    window, (axis, start, count, step) = node.operands[0].made_by(ops.WINDOW), Span.of(node)
    if not window or window.attrs["axis"] != axis or step < 0:
        return None
    size, stride, dilation = (window.attrs[key] for key in ("size", "stride", "dilation"))
    covered = (count - 1) * stride * step + (size - 1) * dilation + 1
    if not b.sizes.at_least(covered, 0):
        return None
    part = proved_slice(b, window.operands[0], Span(axis, start * stride, covered))
    return part and b.apply(ops.WINDOW, part, **{**window.attrs, "count": count, "stride": stride * step})


def aligned_span(x: Value, rank: int, span: Span) -> Span | None:
    """The part of `x` that broadcasts to a span of `rank` axes, or None if that is all of it."""
    axis = span.axis - (rank - x.rank)
    return None if axis < 0 or x.shape[axis] == 1 else span._replace(axis=axis)


def single_window(b: Simplifier, node: Node) -> Value | None:
    """One window, or windows of one element, are a slice."""
    axis, count, size, stride, dilation = (node.attrs[key] for key in ("axis", "count", "size", "stride", "dilation"))
    if 1 not in (count, size):
        return None
    part = proved_slice(b, node.operands[0], Span(axis, 0, count * size, dilation if count == 1 else stride))
    return part and b.reshape(part, node.result.shape)


def gather_as_slice(b: Simplifier, node: Node) -> Value | None:
    """Indices that are constants at even intervals."""
    if (array := b.array(node.operands[1])) is None or array.min() < 0:
        return None
    steps = np.unique(np.diff(array.ravel())).tolist() or [1]
    if len(steps) > 1 or steps == [0]:
        return None
    part = proved_slice(b, node.operands[0], Span(node.attrs["axis"], int(array.flat[0]), array.size, steps[0]))
    return part and b.reshape(part, node.result.shape)


def merge_parts(b: Simplifier, node: Node) -> Value | None:
    """Empty parts go, nested concatenations open, and neighbours that continue each other join."""
    axis = node.attrs["axis"]
    parts = [part for part in node.operands if part.shape[axis] != 0]
    opened = [piece for part in parts for piece in _parts(part, axis)]
    merged: list[Value] = []
    for part in opened if len(opened) <= _MAX_FLATTENED_PARTS else parts:
        if merged and (joined := _joined(b, merged[-1], part, axis)):
            merged[-1] = joined
        else:
            merged.append(part)
    return b.concat(merged, axis) if len(merged) == 1 or tuple(merged) != node.operands else None


def _parts(value: Value, axis: int) -> Sequence[Value]:
    parts = concat.operands if (concat := value.made_by(ops.CONCAT)) and concat.attrs["axis"] == axis else [value]
    return parts if len(parts) <= _MAX_FLATTENED_PARTS else [value]


def _joined(b: Simplifier, left: Value, right: Value, axis: int) -> Value | None:
    size = left.shape[axis] + right.shape[axis]
    if (scalar := operand_of(left, ops.BROADCAST)) and scalar.rank == 0 and scalar is operand_of(right, ops.BROADCAST):
        return b.broadcast(scalar, splice(left.shape, axis, size))
    source = operand_of(left, ops.SLICE)
    if not (source and left.producer and right.producer) or source is not operand_of(right, ops.SLICE):
        return None
    first, second = Span.of(left.producer), Span.of(right.producer)
    if first.axis != axis or second != Span(axis, first.start + first.size * first.step, second.size, first.step):
        return None
    return proved_slice(b, source, first._replace(size=size))
