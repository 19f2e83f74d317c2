"""Copying values on demand, and stacking them without moving data where that can be avoided."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from lstmc.ir import Builder, Node, Value, ops
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.passes.reroll.benefit import can_stack
from lstmc.passes.reroll.sequence import WorkSequence, action, viewed

# How many views, one upon another, are looked through.
_DEEPEST_VIEW = 8


class Row(NamedTuple):
    """One step's part of a scan's stacked output."""

    ys: Value
    step: int


class Copies:
    """Gives the new value for an old one. Sources, views and rows are emitted only if they are asked for."""

    def __init__(self, b: Builder, sequence: WorkSequence) -> None:
        self.b, self._traces = b, sequence.traces
        self.values: dict[Value, Value] = {}
        self.rows: dict[Value, Row] = {}

    def get(self, value: Value) -> Value:
        pending = [value]
        while pending:
            old = pending.pop()
            if old in self.values:
                continue
            if old in self.rows:
                self.values[old] = self.b.index(self.rows[old].ys, 0, self.rows[old].step)
            elif (base := viewed(old)) and base not in self.values:
                pending += [old, base]
            else:
                assert old.producer
                (self.values[old],) = self.b.copy(old.producer, [self.values[base]] if base else [])
        return self.values[value]

    def stack(self, values: Sequence[Value], depth: int = _DEEPEST_VIEW) -> Value:
        """Old values of one type, along a new leading axis."""
        parts: list[Value] = []
        for kinship, group in groupby(values, self._kinship):
            members = list(group)
            whole = self._at_once(members, depth) if kinship and depth and len(members) > 1 else None
            parts.append(whole or self._one_by_one(members))
        return self.b.concat(parts)

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        """Old values joined along an axis; rows of one scan's output become a view of it."""
        parts: list[Value] = []
        for tensor, group in groupby(values, lambda value: value.type):
            members = list(group)
            if len(members) > 1 and can_stack(members[0], len(members)):
                joined = splice(tensor.shape, axis, len(members) * tensor.shape[axis])
                parts.append(self.b.reshape(self.b.move_axis(self.stack(members), 0, axis), joined))
            else:
                parts += map(self.get, members)
        return self.b.concat(parts, axis)

    def _one_by_one(self, values: list[Value]) -> Value:
        """Joined along the axis that they have, as a node for each of thousands would slow every later pass."""
        b, shape = self.b, values[0].shape
        joined = b.concat([b.reshape(self.get(value), shape or (1,)) for value in values])
        return b.reshape(joined, (len(values), *shape))

    def _kinship(self, value: Value) -> Hashable:
        """Equal for neighbours that might be stacked in one go, and None for a value that cannot be."""
        if value in self.rows:
            return self.rows[value].ys
        if value.constant is not None:
            return ops.CONSTANT.name
        if not (node := value.producer) or not viewed(value):
            return None
        return (node.attrs["axis"], node.attrs["step"], node.operands[0].type) if node.op is ops.SLICE else action(node)

    def _at_once(self, values: list[Value], depth: int) -> Value | None:
        first, count = values[0], len(values)
        if first in self.rows:
            ys, start = self.rows[first]
            stride = _stride([self.rows[value].step for value in values])
            return self.b.slice(ys, 0, start, count, stride) if stride else None
        if first.constant is not None:
            return self.b.constant(np.array([value.constant for value in values], first.dtype), name=first.name)
        nodes = [value.producer for value in values if value.producer]
        node, bases = nodes[0], [node.operands[0] for node in nodes]
        if node.op is ops.SLICE and (stride := _stride([node.attrs["start"] for node in nodes])) != 0:
            is_one_tensor = len({self._traces[base].content for base in bases}) == 1
            return self._slices(node, count, stride) if stride and is_one_tensor else None
        # Stacking whole tensors to take a part of each would copy more than stacking the parts.
        if node.op is ops.SLICE and not all(base in self.rows or viewed(base) for base in bases):
            return None
        return stacked_view(self.b, node, self.stack(bases, depth - 1)) if can_stack(bases[0], count) else None

    def _slices(self, first: Node, count: int, stride: int) -> Value | None:
        """Slices like `first`, each starting `stride` elements after the one before."""
        b, x = self.b, self.get(first.operands[0])
        axis, start, size, step = (first.attrs[name] for name in ("axis", "start", "size", "step"))
        if size == 1:
            return b.expand_dims(b.move_axis(b.slice(x, axis, start, count, stride), axis, 0), axis + 1)
        if step < 0 or not b.sizes.at_least(size, 1):
            return None
        reach = (count - 1) * abs(stride)
        covered = b.slice(x, axis, start - reach if stride < 0 else start, reach + (size - 1) * step + 1)
        windows = b.apply(ops.WINDOW, covered, axis=axis, count=count, size=size, stride=abs(stride), dilation=step)
        return b.move_axis(b.flip(windows, axis) if stride < 0 else windows, axis, 0)


def stacked_view(b: Builder, view: Node, stack: Value) -> Value:
    """What `view` gives for each row of `stack`."""
    return ops.Batch(b, view, [stack], [True], stack.shape[0]).run()[0]


def _stride(positions: Sequence[Dim]) -> int | None:
    """The distance from each position to the next, if that is always the same number."""
    distance, *others = {later - earlier for earlier, later in pairwise(positions)}
    return distance if isinstance(distance, int) and not others else None
