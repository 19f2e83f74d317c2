"""What grows from one step of a Loop to the next: a sequence, or a tensor that is concatenated to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lstmc.errors import Error
from lstmc.frontend.library.control import padded, trimmed, true_positions, upper_shape
from lstmc.frontend.onnx.builder import Growing, Item, OnnxBuilder, Ragged, Rows
from lstmc.ir import TensorType, Value
from lstmc.ir.shapes import bounds, dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.sizes import found_number, is_found
from lstmc.ir.types import INT64
from lstmc.support.limits import MAX_SIZE


class Additions:
    """The rows that each step adds at one end of something that the body never reads. They become scan outputs."""

    def __init__(self, inner: OnnxBuilder, rows: Value, *, at_front: bool) -> None:
        room = upper_shape(inner, rows, inner.found)[:1]
        self.at_front, self.ys = at_front, [padded(inner, rows, room)]
        if room != inner.shape(rows)[:1]:
            self.ys.append(inner.dim(rows.shape[0]))

    def joined(self, b: OnnxBuilder, ys: Sequence[Value]) -> Value:
        """From `ys`, stacked over the steps that ran."""
        blocks, *counts = (b.flip(y, 0) if self.at_front else y for y in ys)
        steps, room, *shape = b.shape(blocks)
        rows = b.reshape(blocks, (steps * room, *shape))
        if not counts:
            return rows
        is_row = b.lt(b.iota(room), b.expand_dims(counts[0], 1))
        return b.gather(rows, true_positions(b, b.reshape(is_row, [steps * room])))


def ragged_axis(inner: OnnxBuilder, blocks: Sequence[Value]) -> int | None:
    """Of the tensors that are the rows of `blocks`, the first axis whose size the step finds."""
    sizes = (pair for x in blocks for pair in enumerate(inner.shape(x)[1:]))
    return next((axis for axis, size in sizes if any(name in inner.found for name in dims.symbols(size))), None)


def pieces_of(b: OnnxBuilder, block: Value, axis: int) -> Value:
    """The rows of `block`, concatenated along their `axis`, which then comes first."""
    moved = b.move_axis(block, axis + 1, 1)
    return b.reshape(moved, (dims.product(moved.shape[:2]), *moved.shape[2:]))


class ReadSequences:
    """The sequences that a body reads or edits. The loop carries each as the rows of a tensor, which is in `initial`.

    One that starts empty is `untyped` until a trial of the body shows what goes into it.
    """

    def __init__(self, b: OnnxBuilder, initial: dict[int, Item]) -> None:
        self._b, self.initial = b, initial
        self._typed: set[int] = set()
        self.untyped: set[int] = set()

    def add(self, index: int) -> None:
        if self.initial[index] == ():
            self.untyped.add(index)
        else:
            self.initial[index] = _rows(self._b, self.initial[index])
            self._typed.add(index)

    def learn_types(self, inner: OnnxBuilder, results: Sequence[Item]) -> bool:
        """Whether there were any to learn."""
        learnt, self.untyped = self.untyped, set()
        for index in learnt:
            rows = _rows(inner, results[index])
            self.initial[index] = self._b.full((0, *upper_shape(inner, rows, inner.found)[1:]), 0, rows.dtype)
        self._typed |= learnt
        return bool(learnt)

    def as_sequences(self, items: Mapping[int, Item]) -> list[Item]:
        return [
            () if index in self.untyped else Rows(x) if index in self._typed and isinstance(x, Value) else x
            for index, x in items.items()
        ]

    def as_tensors(self, inner: OnnxBuilder, items: Sequence[Item]) -> list[Item]:
        return [_rows(inner, x) if index in self._typed else x for index, x in enumerate(items)]


def _rows(b: OnnxBuilder, sequence: Item) -> Value:
    if isinstance(sequence, Rows | Ragged | Growing):
        return sequence.stacked
    items = sequence if isinstance(sequence, tuple) else ()
    if items and all(b.sizes.match_shapes(x.shape, items[0].shape) for x in items):
        return b.stack(items)
    raise Error(
        "its body reads a carried sequence, which must then hold tensors of one shape after the first step; "
        "carry them one by one, or start the sequence with a tensor"
    )


def resized_axis(inner: OnnxBuilder, before: Item, after: Item) -> int | None:
    """The one axis along which a step changes a carry. Sizes that may well be equal are left to be made so."""
    if not (isinstance(before, Value) and isinstance(after, Value)) or (before.dtype, before.rank) != (
        after.dtype,
        after.rank,
    ):
        return None

    def changes(old: Dim, new: Dim) -> bool:
        own = dims.symbols(new - old)
        is_longer = inner.sizes.at_least(new, old) and bounds.is_increasing(new - old)
        is_shorter = inner.sizes.at_least(old, new) and set(own) <= set(dims.symbols(old))
        return not inner.sizes.equal(old, new) and (is_longer or is_shorter or any(map(is_found, own)))

    axes = [
        axis for axis, sizes in enumerate(zip(inner.shape(before), inner.shape(after), strict=True)) if changes(*sizes)
    ]
    return axes[0] if len(axes) == 1 else None


class GrowingTensor:
    """A carry that the body reads and resizes. The loop carries a buffer of its greatest length, and a count."""

    def __init__(self, b: OnnxBuilder, inner: OnnxBuilder, name: str, start: Value, axis: int) -> None:
        self._b, self._inner, self._name, self._start, self._axis = b, inner, name, start, axis
        self._room = b.sizes.new_found()  # it is solved once the body shows how much a step adds
        buffer = inner.input(name, start.type.with_shape(splice(start.shape, axis, self._room)))
        self.before = trimmed(inner, buffer, axis, inner.input("count", TensorType((), INT64)))

    def carries(self, after: Value, steps: Dim) -> list[tuple[Value, Value]]:
        """Each with its first value and its next."""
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
        shape = splice(b.shape(self._start), axis, b.sizes.simplify(room))
        return [
            (padded(b, self._start, shape), padded(inner, after, splice(inner.shape(after), axis, shape[axis]))),
            (b.dim(first), inner.dim(after.shape[axis])),
        ]

    def final(self, buffer: Value, count: Value) -> Value:
        return trimmed(self._b, buffer, self._axis, count)
