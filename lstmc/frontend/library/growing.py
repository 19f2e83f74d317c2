"""Tensors that grow from one step of a loop to the next, which a scan's fixed types cannot carry as they are.

`b` is the builder around the loop, and `inner` is that of its body.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lstmc.errors import Error
from lstmc.frontend.library.control import padded, trimmed, true_positions, upper_shape
from lstmc.ir import Builder, Function, Node, TensorType, Value, ops
from lstmc.ir.shapes import bounds, dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.sizes import found_number, is_found
from lstmc.ir.types import INT64
from lstmc.support.limits import MAX_SIZE


class Appended:
    """The rows that each step adds at one end of something that no step reads. They become the scan outputs `ys`."""

    def __init__(self, inner: Builder, blocks: Sequence[Value], *, at_front: bool) -> None:
        rows = inner.concat(blocks)
        room = upper_shape(inner, rows, inner.found)[:1]
        self.at_front, self.ys = at_front, [padded(inner, rows, room)]
        if room != inner.shape(rows)[:1]:
            self.ys.append(inner.dim(rows.shape[0]))

    def joined(self, b: Builder, stacked: Iterator[Value]) -> Value:
        """Take its own `ys`, stacked over the steps that ran, and return all the rows in order."""
        blocks, *counts = (b.flip(next(stacked), 0) if self.at_front else next(stacked) for _ in self.ys)
        steps, room, *shape = b.shape(blocks)
        rows = b.reshape(blocks, (steps * room, *shape))
        if not counts:
            return rows
        is_row = b.lt(b.iota(room), b.expand_dims(counts[0], 1))
        return b.gather(rows, true_positions(b, b.reshape(is_row, [steps * room])))


def resized_axis(inner: Builder, before: Value, after: Value) -> int | None:
    """Return the one axis along which a step changes a carry. Sizes that may well be equal are left to be made so."""
    is_joined = bool(after.made_by(ops.CONCAT))

    def changes(old: Dim, new: Dim) -> bool:
        own = dims.symbols(new - old)
        is_longer = inner.sizes.at_least(new, old) and (is_joined or bounds.is_increasing(new - old))
        is_shorter = inner.sizes.at_least(old, new) and set(own) <= set(dims.symbols(old))
        return not inner.sizes.equal(old, new) and (is_longer or is_shorter or any(map(is_found, own)))

    changed = list(map(changes, inner.shape(before), inner.shape(after)))
    return changed.index(True) if sum(changed) == 1 and before.rank == after.rank else None


class GrowingBuffer:
    """A carry whose length changes, held as a buffer of its greatest length and a count. A step sees `before`."""

    def __init__(self, b: Builder, inner: Builder, name: str, start: Value, axis: int) -> None:
        self._b, self._inner, self._name, self._start, self._axis = b, inner, name, start, axis
        self._room = b.sizes.new_found()  # it is solved once the body shows how much a step adds
        buffer = inner.input(name, start.type.with_shape(splice(start.shape, axis, self._room)))
        self.params = buffer, inner.input("count", TensorType((), INT64))
        self.before = trimmed(inner, buffer, axis, self.params[1])

    def appending_nodes(self, body: Function, after: Value) -> list[Node]:
        """Return the nodes that touch the carry if a step only concatenates to it, and else none."""
        join, length = after.made_by(ops.CONCAT), self.before.shape[self._axis]
        if not join or join.attrs["axis"] != self._axis:
            return []
        is_read = body.users[self.before] != [join] or self.before in body.results
        is_read |= bool(body.users[after]) or body.results.count(after) > 1
        sized = [node for node in body.nodes if str(length) in (node.binds, *node.symbols)]
        return sized if not is_read and str(length) in body.found and sized[1:] == [self.before.producer, join] else []

    def carries(self, after: Value, steps: Dim) -> dict[Value, tuple[Value, Value]]:
        """Return the first value, which is yet to be padded, and the next value of each of `params`."""
        b, inner, axis = self._b, self._inner, self._axis
        length, first = inner.shape(self.before)[axis], b.shape(self._start)[axis]
        others = {name: most for name, most in inner.found.items() if name != str(length)}
        longest = b.sizes.simplify(bounds.upper_bound(inner.shape(after)[axis], others))
        added = b.sizes.simplify(dims.substitute(longest, {str(length): 0}))
        if not b.sizes.at_least(length + added, longest):
            # What a step makes of `x[-1:]` is empty only if the carry is. Its limit must not follow the length's.
            near, far = (bounds.upper_bound(longest - length, {str(length): n}) for n in (MAX_SIZE // 2, MAX_SIZE))
            added = b.sizes.simplify(far) if near == far else added
        room = first + steps * dims.maximum(added, 0)
        is_known = all(found_number(name) < found_number(str(self._room)) for name in dims.symbols(added))
        if not (is_known and b.sizes.at_least(length + added, longest) and b.sizes.match(self._room, room)):
            raise Error(f"the carried value {self._name!r} grows faster as it gets longer, so its size has no bound")
        buffer, count = self.params
        following = padded(inner, after, splice(inner.shape(after), axis, b.sizes.simplify(room)))
        return {buffer: (self._start, following), count: (b.dim(first), inner.dim(after.shape[axis]))}
