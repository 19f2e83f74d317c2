"""Sequences of tensors, which exporters use for `split`, `unbind` and `stack`. They exist only at import."""

from __future__ import annotations

import functools

from lstmc.errors import Error
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value, dims
from lstmc.ir.builder import normal_axis
from lstmc.limits import MAX_UNROLL

Tensors = tuple[Value, ...]

_sequence_operator = functools.partial(
    operator, sequences=True, limits="lengths and positions are known at compile time; not a model's input or output"
)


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
def sequence_length(b: OnnxBuilder, sequence: Tensors) -> Value:
    return b.dim(len(sequence))


@_sequence_operator("SequenceAt")
def sequence_at(b: OnnxBuilder, sequence: Tensors, position: Value) -> Value:
    return sequence[_position(b, sequence, position, len(sequence) - 1)]


@_sequence_operator("SequenceInsert")
def sequence_insert(b: OnnxBuilder, sequence: Tensors, tensor: Value, position: Value | None = None) -> Tensors:
    index = _position(b, sequence, position, len(sequence))
    return (*sequence[:index], tensor, *sequence[index:])


@_sequence_operator("SequenceErase")
def sequence_erase(b: OnnxBuilder, sequence: Tensors, position: Value | None = None) -> Tensors:
    index = _position(b, sequence, position, len(sequence) - 1)
    return (*sequence[:index], *sequence[index + 1 :])


@_sequence_operator("ConcatFromSequence")
def concat_from_sequence(b: OnnxBuilder, sequence: Tensors, *, axis: int, new_axis: int = 0) -> Value:
    return b.stack(sequence, axis) if new_axis else b.concat(sequence, axis)


@_sequence_operator("SplitToSequence")
def split_to_sequence(
    b: OnnxBuilder, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors:
    if split and split.rank:
        return tuple(b.split(x, axis, b.dims(split, "the list of sizes")))
    length, part = b.shape(x)[normal_axis(axis, x.rank)], b.size(split, "the size of a part") if split else 1
    if not b.sizes.assume_at_least(part, 1):
        raise Error(f"the size of a part is {part}, but must be positive")
    exact = dims.exact_quotient(length, part)
    count = _limited(b.static(dims.ceil_divide(length, part) if exact is None else exact, "the number of parts"))
    parts = b.split(x, axis, [*[part] * (count - 1), length - part * (count - 1)]) if count else []
    return tuple(parts if split or keepdims else (b.squeeze(piece, axis) for piece in parts))
