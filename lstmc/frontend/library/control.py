"""Conditionals, and tensors whose size the data decides."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lstmc.frontend.library.reductions import cumulative
from lstmc.ir import Builder, Function, Kind, Node, Value, ops
from lstmc.ir.ops.buffers import versions
from lstmc.ir.shapes import bounds
from lstmc.ir.shapes.dims import Dim, Shape, splice
from lstmc.ir.types import INT64, is_float

_MOST_FREE_ELEMENTS = 16


class Branch(NamedTuple):
    function: Function
    captured: Sequence[Value]


def conditional(b: Builder, condition: Value, if_true: Branch, if_false: Branch) -> list[Value]:
    """The results of one branch. The other does not run."""
    # A tensor that both branches update, or leave alone, passes through one and then the other, and is not copied.
    pairs = enumerate(zip(_updated(if_true), _updated(if_false), strict=True))
    places = {first: place for place, (first, second) in pairs if first and first is second}
    buffers = {place: buffer for buffer, place in places.items()}
    chosen = _only_if(b, condition, if_true, buffers)
    latest = {buffer: chosen[place] for buffer, place in places.items()}
    if_false = Branch(if_false.function, [latest.get(x, x) for x in if_false.captured])
    other = _only_if(b, b.not_(condition), if_false, {place: chosen[place] for place in buffers})
    pairs_of_results = enumerate(zip(chosen, other, strict=True))
    return [pair[1] if place in buffers else b.select(condition, *pair) for place, pair in pairs_of_results]


def _updated(branch: Branch) -> list[Value | None]:
    """For each result, the captured value that it is a version of."""
    captured = dict(zip(branch.function.params, branch.captured, strict=True))
    found = [captured.get(versions(result)[-1]) for result in branch.function.results]
    return [x if x and x.type == y.type else None for x, y in zip(found, branch.function.results, strict=True)]


def _only_if(b: Builder, condition: Value, branch: Branch, buffers: Mapping[int, Value]) -> list[Value]:
    """Where `condition` is false, the results at the places of the `buffers` are those, and the rest mean nothing."""
    if all(map(_is_free, branch.function.nodes)):
        return b.inline(*branch)

    def step(b: Builder, carries: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        carried = dict(zip(buffers.values(), carries[1:], strict=True))
        results = b.inline(branch.function, [carried.get(x, x) for x in branch.captured])
        ys = [y for place, y in enumerate(results) if place not in buffers]
        return [carries[0], *(results[place] for place in buffers)], ys

    (_, *finals), ys = b.scan(step, [condition, *buffers.values()], length=1, stops=True)
    updated, rows = dict(zip(buffers, finals, strict=True)), iter(ys)
    return [updated.get(place) or b.squeeze(next(rows), 0) for place in range(len(branch.function.results))]


def selected(b: Builder, condition: Value, if_true: Value, if_false: Value) -> Value:
    """`select`. Between versions of one tensor it selects among their updates, and leaves the rest untouched."""
    chains = [list(_direct_versions(x)) for x in (if_true, if_false)]
    shared = next((x for x in chains[0] if x in chains[1] and x.type == if_true.type == if_false.type), None)
    if not shared or condition.rank > shared.rank:
        return b.select(condition, if_true, if_false)
    shape = (1,) * (shared.rank - condition.rank) + condition.shape
    sides = [[x.producer for x in reversed(chain[: chain.index(shared)]) if x.producer] for chain in chains]
    # One flag serves any update. Several must not vary along the axis that an update indexes.
    is_even = all(node.op is ops.SCATTER and shape[node.attrs["axis"]] == 1 for side in sides for node in side)
    fits = all(size in (1, whole) for size, whole in zip(shape, shared.shape, strict=True))
    if condition.type.size != 1 and not (is_even and fits):
        return b.select(condition, if_true, if_false)
    flags = b.reshape(condition, () if condition.type.size == 1 else shape)
    for mask, side in zip((flags, b.not_(flags)), sides, strict=True):
        for node in side:
            shared = _masked_update(b, node, shared, mask) if node.op is ops.SCATTER else b.copy(node, [shared])[0]
    return shared


def _direct_versions(x: Value) -> Iterator[Value]:
    yield x
    while x.producer and x.producer.op in (ops.SCATTER, ops.RESHAPE):
        yield (x := x.producer.operands[0])


def _masked_update(b: Builder, scatter: Node, table: Value, mask: Value) -> Value:
    (_, indices, updates), axis = scatter.operands, scatter.attrs["axis"]
    if not mask.rank:
        return b.copy(scatter, [table, b.select(mask, indices, -1), updates])[0]
    idle = b.constant(0, table.dtype) if scatter.attrs["add"] else b.gather(table, indices, axis)
    mask = b.reshape(mask, splice(mask.shape, axis, *[1] * indices.rank))
    return b.copy(scatter, [table, indices, b.select(mask, updates, idle)])[0]


def _is_free(node: Node) -> bool:
    """Whether it costs less than a branch would, cannot fail, and has no NaN to give to a gradient."""
    if node.op.kind is not Kind.ELEMENTWISE:
        return node.op.kind in (Kind.SOURCE, Kind.VIEW)
    size = node.result.type.size
    return not is_float(node.result.dtype) and isinstance(size, int) and size <= _MOST_FREE_ELEMENTS


def upper_shape(b: Builder, x: Value, limits: Mapping[str, Dim]) -> Shape:
    return tuple(b.sizes.simplify(bounds.upper_bound(size, limits)) for size in b.shape(x))


def padded(b: Builder, x: Value, shape: Shape) -> Value:
    """A size from data is known only within its function, so a result leaves that in a larger shape."""
    for axis, size in enumerate(shape):
        x = b.pad(x, axis, 0, b.sizes.simplify(size - x.shape[axis]))
    return x


def trimmed(b: Builder, x: Value, axis: int, count: Value) -> Value:
    return b.slice(x, axis, 0, b.size_from(count, b.shape(x)[axis]))


def true_positions(b: Builder, mask: Value) -> Value:
    """The indices at which a vector is true."""
    ones, everywhere = b.cast(mask, INT64), b.iota(mask.shape[0])
    places = b.select(mask, b.sub(cumulative(b, Builder.add, 0, ones, 0), 1), -1)
    return trimmed(b, b.scatter(everywhere, places, everywhere), 0, b.reduce_sum(ones))
