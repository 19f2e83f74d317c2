"""Operators that rearrange, cut, join and index tensors, and those that make them from sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lstmc.errors import Error
from lstmc.frontend.library import indexing, movement
from lstmc.frontend.tflite.builder import Item, Operand, Span, TfliteBuilder
from lstmc.frontend.tflite.ops.arithmetic import result_type
from lstmc.frontend.tflite.table import operator
from lstmc.ir import Value
from lstmc.ir.building.builder import normal_axis
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import INT64, is_float

_PLAIN: dict[str, Callable[..., Value]] = {
    "BROADCAST_TO": lambda b, x, sizes: b.broadcast(x, b.dims(sizes, "the shape")),
    "EXPAND_DIMS": lambda b, x, axis: b.expand_dims(x, b.axis(axis, x.rank + 1)),
    "FILL": lambda b, sizes, value: b.broadcast(b.reshape(value, ()), b.dims(sizes, "the shape")),
    "PACK": lambda b, first, *others, axis=0: b.stack([first, *others], axis),
    "REVERSE_V2": lambda b, x, axes: functools.reduce(b.flip, b.ints(axes, "the list of axes"), x),
    "TILE": lambda b, x, counts: movement.tile(b, x, b.dims(counts, "the list of multiples", x.rank)),
    "TRANSPOSE": lambda b, x, order: b.transpose(x, b.ints(order, "the permutation", x.rank)),
}
for _kind, _function in _PLAIN.items():
    operator(_kind, takes="steps")(_function)


@operator("SHAPE", takes="operands")
def shape(b: TfliteBuilder, x: Operand) -> Value:
    return b.cast(b.vector(b.shape(x.value)), result_type(b))


@operator("RANGE")
def range_(b: TfliteBuilder, start: Value, limit: Value, delta: Value) -> Value:
    (first,), (end,), (step,) = b.dims(start, "the start", 1), b.dims(limit, "the limit", 1), b.ints(delta, "delta", 1)
    if step == 0:
        raise Error("its delta is zero")
    count = dims.maximum(dims.ceil_divide(end - first if step > 0 else first - end, abs(step)), 0)
    return b.cast(b.add(b.mul(b.iota(count), step), b.dim(first)), start.dtype)


@operator("RESHAPE", takes="steps")
def reshape(b: TfliteBuilder, x: Value, sizes: Value | None = None, *, new_shape: Sequence[int] = ()) -> Value:
    if sizes and sizes.rank == 1:
        return movement.reshape(b, x, b.dims(sizes, "the shape"))
    return movement.reshape(b, x, () if new_shape == [0] else new_shape)  # old converters wrote a scalar so


@operator("SQUEEZE", takes="steps")
def squeeze(b: TfliteBuilder, x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    if not squeeze_dims and not x.type.is_static:
        raise Error(f"it names no axes, so the sizes of {x.type} would decide its rank; give `tf.squeeze` an axis")
    return b.squeeze(x, *(squeeze_dims or [axis for axis, size in enumerate(x.shape) if size == 1]))


@operator("REVERSE_SEQUENCE", takes="steps")
def reverse_sequence(b: TfliteBuilder, x: Value, lengths: Value, *, seq_dim: int = 0, batch_dim: int = 0) -> Value:
    order = [batch_dim, seq_dim, *(axis for axis in range(x.rank) if axis not in (batch_dim, seq_dim))]
    y = indexing.reversed_prefixes(b, b.transpose(x, order), lengths, 0, 1, "seq_lengths")
    return b.transpose(y, map(order.index, range(x.rank)))


def _padded(b: TfliteBuilder, x: Value, paddings: Value, mode: str, fill: Value | float = 0) -> Value:
    amounts = b.dims(paddings, "the list of paddings", 2 * x.rank)
    for axis in range(x.rank):
        x = movement.pad(b, x, axis, amounts[2 * axis], amounts[2 * axis + 1], mode, fill)
    return x


@operator("PAD", "PADV2")
def pad(b: TfliteBuilder, x: Value, paddings: Value, fill: Value | None = None) -> Value:
    return _padded(b, x, paddings, "constant", b.reshape(fill, ()) if fill else 0)


@operator("MIRROR_PAD", takes="steps")
def mirror_pad(b: TfliteBuilder, x: Value, paddings: Value, *, mode: int = 0) -> Value:
    return _padded(b, x, paddings, "symmetric" if mode else "reflect")


def _blocks(b: TfliteBuilder, x: Value, blocks: Value, amounts: Value) -> list[tuple[int, int, Dim, Dim]]:
    """Return each spatial axis with its block size, and what is padded or cropped at its ends."""
    sizes = b.ints(blocks, "the block's shape")
    if not 0 < len(sizes) < x.rank or min(sizes) < 1:
        raise Error(f"blocks of {sizes} do not fit {x.type}")
    ends = b.dims(amounts, "the list of paddings", 2 * len(sizes))
    return [(axis + 1, size, ends[2 * axis], ends[2 * axis + 1]) for axis, size in enumerate(sizes)]


@operator("SPACE_TO_BATCH_ND")
def space_to_batch(b: TfliteBuilder, x: Value, blocks: Value, paddings: Value) -> Value:
    """TensorFlow writes a dilated convolution between this and BATCH_TO_SPACE_ND."""
    for axis, size, before, after in reversed(_blocks(b, x, blocks, paddings)):
        x = b.pad(x, axis, before, after)
        x = b.move_axis(b.reshape(x, dims.splice(x.shape, axis, x.shape[axis] // size, size)), axis + 1, 0)
        x = b.reshape(x, (size * x.shape[1], *x.shape[2:]))
    return x


@operator("BATCH_TO_SPACE_ND", takes="steps")
def batch_to_space(b: TfliteBuilder, x: Value, blocks: Value, crops: Value) -> Value:
    for axis, size, before, after in _blocks(b, x, blocks, crops):
        shape = (x.shape[0] // size, *x.shape[1:])
        x = b.move_axis(b.reshape(x, (size, *shape)), 0, axis + 1)
        x = b.reshape(x, dims.splice(shape, axis, length := shape[axis] * size))
        x = b.slice(x, axis, before, length - before - after)
    return x


@operator("CONCATENATION", takes="items")
def concatenation(b: TfliteBuilder, first: Item, *others: Item, axis: int = 0) -> Value:
    """A tensor list's write is `concat(list[:i], row, list[i + 1:])`, which becomes a scatter."""
    tensors, result = [x for x in b.operator.inputs if x], b.operator.outputs[:1]
    is_alike = all(repr(x.quantisation) == repr(y.quantisation) for x in tensors for y in result)
    match first, *others:
        case Span(x=x) as head, Value() as rows, Span() as tail if is_alike and axis in (head.axis, head.axis - x.rank):
            if places := head.gap(b, rows, tail):
                return b.scatter(x, places, rows, axis)
    parts = [Operand(b.tensor_of(x), tensor) for x, tensor in zip((first, *others), tensors, strict=True)]
    return b.concat([part.value if is_alike else part.real(b) for part in parts], axis)


@operator("UNPACK", takes="steps")
def unpack(b: TfliteBuilder, x: Value, *, axis: int = 0) -> list[Value]:
    return [b.squeeze(part, axis) for part in b.split(x, axis, [1] * len(b.operator.outputs))]


@operator("SPLIT", takes="steps")
def split(b: TfliteBuilder, axis: Value, x: Value) -> list[Value]:
    return b.split(x, b.axis(axis, x.rank), len(b.operator.outputs))


@operator("SPLIT_V", takes="steps")
def split_v(b: TfliteBuilder, x: Value, sizes: Value, axis: Value) -> list[Value]:
    along, parts = b.axis(axis, x.rank), b.dims(sizes, "the list of sizes")
    rest = x.shape[along] - dims.total(size for size in parts if size != -1)
    return b.split(x, along, [rest if size == -1 else size for size in parts])


@operator("SLICE", takes="steps")
def slice_(b: TfliteBuilder, x: Value, begin: Value, size: Value) -> Value | Span:
    starts, counts = b.elements(begin, "the start"), b.elements(size, "the size")
    if not len(starts) == len(counts) == x.rank:
        raise Error(f"its start and its size need an element for each axis of {x.type}")
    open_ended = []
    for axis, (start, count) in enumerate(zip(starts, counts, strict=True)):
        if not isinstance(start, Value) and not isinstance(count, Value):
            x = b.slice(x, axis, start, x.shape[axis] - start if count == -1 else count)
        elif isinstance(start, Value) and not isinstance(count, Value) and count != -1:
            x = b.gather(x, b.positions(b.add(b.iota(count), start), x.shape[axis]), axis)
        else:
            first = start if isinstance(start, Value) else None if start == 0 else b.dim(start)
            stop = (b.add(first, count) if first else count) if isinstance(count, Value) else None
            open_ended.append((axis, first, stop))
    for ends in open_ended[1:]:
        x = Span(x, *ends).emit(b)
    if not open_ended:
        return x
    span = Span(x, *open_ended[0])
    return span if x.dtype == result_type(b) else span.emit(b)


@operator("STRIDED_SLICE", takes="steps")
def strided_slice(
    b: TfliteBuilder,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    """With `offset`, each end counts from its start."""
    steps, starts, stops = b.ints(strides, "the list of strides"), b.elements(begin, "begin"), b.elements(end, "end")
    if not len(steps) == len(starts) == len(stops):
        raise Error("its begin, end and strides differ in length")
    axis = 0
    for place, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        bit = 1 << place
        if ellipsis_mask & bit:
            axis = x.rank - sum(not new_axis_mask >> later & 1 for later in range(place + 1, len(steps)))
            continue
        if new_axis_mask & bit:
            x, axis = b.expand_dims(x, axis), axis + 1
            continue
        first, last = None if begin_mask & bit else start, None if end_mask & bit else stop
        if shrink_axis_mask & bit and isinstance(first, Value):
            length, message = x.shape[normal_axis(axis, x.rank)], f"{b.origin}: an index is out of range"
            x = b.gather(x, b.checked_indices(first, length, message), axis)
        elif isinstance(first, Value) or (isinstance(last, Value) and not shrink_axis_mask & bit):
            raise Error("the ends of a range must follow from constants and shapes; use `tf.slice` or `tf.gather`")
        elif shrink_axis_mask & bit:
            x = b.index(x, axis, (0 if step > 0 else -1) if first is None else first)
        else:
            assert not isinstance(last, Value)
            if offset and last is not None:
                last += first or 0
            x, axis = b.slice_range(x, axis, first, last, step), axis + 1
    return x


@operator("GATHER", takes="steps")
def gather(b: TfliteBuilder, x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    axis, shared = normal_axis(axis, x.rank), batch_dims + indices.rank if batch_dims < 0 else batch_dims
    places = b.positions(indices, x.shape[axis])
    if not shared:
        return b.gather(x, places, axis)
    if shared != axis or shared > indices.rank or not b.sizes.match_shapes(x.shape[:axis], indices.shape[:axis]):
        raise Error(f"batch_dims is {batch_dims}, but must be 0, or count axes that both share up to the axis {axis}")
    rows, leading = x.shape[axis], b.reshape(b.iota(dims.product(x.shape[:axis])), x.shape[:axis])
    firsts = b.mul(b.expand_dims(leading, *range(axis, indices.rank)), b.dim(rows))
    return b.gather(b.reshape(x, (leading.type.size * rows, *x.shape[axis + 1 :])), b.add(firsts, places))


@operator("EMBEDDING_LOOKUP", takes="operands")
def embedding_lookup(b: TfliteBuilder, indices: Operand, table: Operand) -> Value:
    return gather(b, table.widened(b) if is_float(result_type(b)) else table.value, indices.value)


@operator("DYNAMIC_UPDATE_SLICE", takes="steps")
def dynamic_update_slice(b: TfliteBuilder, x: Value, update: Value, begin: Value) -> Value:
    """Each start is moved as far as the update needs to fit."""
    starts, shape = b.elements(begin, "the start"), b.shape(b.ranked(update, x.rank, "the update"))
    axes = [axis for axis, size in enumerate(b.shape(x)) if size != shape[axis]]
    if len(starts) != x.rank or len(axes) > 1:
        raise Error(f"it updates {x.type} with {update.type}, but only one axis may be updated in part")
    if not axes:
        return update
    start, room = starts[axes[0]], x.shape[axes[0]] - shape[axes[0]]
    if not b.sizes.assume_at_least(room, 0):
        raise Error(f"the update, {update.type}, is larger than {x.type}")
    first = b.maximum(b.minimum(start if isinstance(start, Value) else b.dim(start), b.dim(room)), 0)
    return b.scatter(x, b.add(b.iota(shape[axes[0]]), first), update, axes[0])


@operator("ONE_HOT")
def one_hot(b: TfliteBuilder, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = 0) -> Value:
    hot = movement.one_hot(b, b.cast(indices, INT64), b.dims(depth, "the depth", 1)[0], axis)
    return b.select(hot, b.reshape(on, ()), b.reshape(off, ()))
