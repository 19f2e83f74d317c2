"""Sequences of tensors, which exporters use for `split`, `unbind` and `stack`. They exist only at import."""

from __future__ import annotations

import functools

from lstmc.errors import Error
from lstmc.frontend.onnx.builder import OnnxBuilder, Rows
from lstmc.frontend.onnx.ops.indexing import gather
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value
from lstmc.ir.building.builder import normal_axis
from lstmc.ir.ops.views import splice
from lstmc.ir.shapes import dims
from lstmc.support.limits import MAX_UNROLL

Tensors = tuple[Value, ...]

_sequence_operator = functools.partial(operator, sequences=True, limits="a sequence is not a model's input or output")
_editing_operator = functools.partial(_sequence_operator, limits="the position is known at compile time")


def _listed(b: OnnxBuilder, sequence: Tensors | Rows) -> Tensors:
    if isinstance(sequence, tuple):
        return sequence
    count = _limited(b.static(sequence.stacked.shape[0], "the length of the sequence"))
    return tuple(b.index(sequence.stacked, 0, index) for index in range(count))


def extended(b: OnnxBuilder, *sequences: Tensors | Rows) -> Rows:
    """Sequences of tensors of one type, end to end."""
    parts = [
        part
        for items in sequences
        for part in ([items.stacked] if isinstance(items, Rows) else (b.expand_dims(x, 0) for x in items))
    ]
    return Rows(b.concat(parts))


def _position(b: OnnxBuilder, sequence: Tensors, position: Value | None, last: int) -> int:
    index = int(b.number(position, "the position")) if position else last
    index += len(sequence) * (index < 0)
    if not 0 <= index <= last:
        raise Error(f"the position is out of range for a sequence of {len(sequence)} tensors")
    return index


def _limited(count: int) -> int:
    if count > MAX_UNROLL:
        raise Error(f"a sequence has {count:,} tensors, but the limit is {MAX_UNROLL:,}")
    return count


@_sequence_operator("SequenceEmpty")
def sequence_empty(b: OnnxBuilder, *, dtype: int = 1) -> Tensors:
    """The element type is that of the tensors that are inserted."""
    return ()


@_sequence_operator("SequenceConstruct")
def sequence_construct(b: OnnxBuilder, *tensors: Value) -> Tensors:
    return tensors


@_sequence_operator("SequenceLength")
def sequence_length(b: OnnxBuilder, sequence: Tensors | Rows) -> Value:
    return b.dim(sequence.stacked.shape[0] if isinstance(sequence, Rows) else len(sequence))


@_sequence_operator("SequenceAt")
def sequence_at(b: OnnxBuilder, sequence: Tensors | Rows, position: Value) -> Value:
    if isinstance(sequence, tuple) and (b.known_numbers(position) is not None or len(set(map(b.shape, sequence))) > 1):
        return sequence[_position(b, sequence, position, len(sequence) - 1)]
    return gather(b, extended(b, sequence).stacked, b.scalar(position, "the position"))


@_editing_operator("SequenceInsert")
def sequence_insert(
    b: OnnxBuilder, sequence: Tensors | Rows, tensor: Value, position: Value | None = None
) -> Tensors | Rows:
    if isinstance(sequence, Rows) and not position and b.shape(tensor) == b.shape(sequence.stacked)[1:]:
        return extended(b, sequence, (tensor,))
    items = _listed(b, sequence)
    index = _position(b, items, position, len(items))
    return (*items[:index], tensor, *items[index:])


@_editing_operator("SequenceErase")
def sequence_erase(b: OnnxBuilder, sequence: Tensors | Rows, position: Value | None = None) -> Tensors:
    items = _listed(b, sequence)
    index = _position(b, items, position, len(items) - 1)
    return (*items[:index], *items[index + 1 :])


@_sequence_operator("ConcatFromSequence")
def concat_from_sequence(b: OnnxBuilder, sequence: Tensors | Rows, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(sequence, tuple):
        return b.stack(sequence, axis) if new_axis else b.concat(sequence, axis)
    if new_axis:
        return b.move_axis(sequence.stacked, 0, axis)
    count, *shape = sequence.stacked.shape
    axis = normal_axis(axis, len(shape))
    return b.reshape(b.move_axis(sequence.stacked, 0, axis), splice(tuple(shape), axis, count * shape[axis]))


@_sequence_operator("SplitToSequence")
def split_to_sequence(
    b: OnnxBuilder, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors | Rows:
    if split and split.rank:
        return tuple(b.split(x, axis, b.dims(split, "the list of sizes")))
    axis = normal_axis(axis, x.rank)
    length, part = b.shape(x)[axis], b.size(split, "the size of a part") if split else 1
    if not b.sizes.assume_at_least(part, 1):
        raise Error(f"the size of a part is {part}, but must be positive")
    exact = dims.exact_quotient(length, part)
    if isinstance(exact, dims.SymbolicDim):
        sizes = (exact, part) if split or keepdims else (exact,)
        return Rows(b.move_axis(b.reshape(x, splice(x.shape, axis, *sizes)), axis, 0))
    count = _limited(b.static(dims.ceil_divide(length, part) if exact is None else exact, "the number of parts"))
    parts = b.split(x, axis, [*[part] * (count - 1), length - part * (count - 1)]) if count else []
    return tuple(parts if split or keepdims else (b.squeeze(piece, axis) for piece in parts))
