"""Sequences of tensors, which exporters use for `split`, `unbind` and `stack`, and optionals. They end at import."""

from __future__ import annotations

import functools

import onnx

from lstmc.errors import Error
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.items import Absent, Growing, Item, Ragged, StackedSequence, Tensors, TensorSequence
from lstmc.frontend.onnx.ops.indexing import gather
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value
from lstmc.ir.building.builder import normal_axis
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import splice
from lstmc.support.limits import MAX_UNROLL

_sequence_operator = functools.partial(operator, sequences=True, limits="a sequence is not a model's input or output")
_editing_operator = functools.partial(_sequence_operator, limits="the position is known at compile time")


def contents(b: OnnxBuilder, sequence: TensorSequence) -> Tensors | StackedSequence | Ragged:
    """Return a sequence in a form that can be read. A Loop that carries it takes note."""
    if not isinstance(sequence, Growing):
        return sequence
    old = sequence.read()
    blocks = [*sequence.front, *([old.stacked] if isinstance(old, StackedSequence) else []), *sequence.back]
    return StackedSequence(b.concat(blocks)) if blocks else ()


def _listed(b: OnnxBuilder, sequence: TensorSequence) -> Tensors:
    if isinstance(sequence := contents(b, sequence), tuple):
        return sequence
    count = _limited(b.static(sequence.stacked.shape[0], "the length of the sequence"))
    return tuple(b.index(sequence.stacked, 0, index) for index in range(count))


def _stacked(b: OnnxBuilder, sequence: Tensors | StackedSequence | Ragged) -> Value:
    return b.stack(sequence) if isinstance(sequence, tuple) else sequence.stacked


def extended(b: OnnxBuilder, sequence: TensorSequence, rows: Value, *, at_front: bool) -> TensorSequence:
    """A sequence of tensors of one type, with more of them at one end."""
    if isinstance(sequence, Growing):
        ends = ((rows, *sequence.front), sequence.back) if at_front else (sequence.front, (*sequence.back, rows))
        return Growing(sequence.read, *ends)
    old = [_stacked(b, sequence)] if sequence else []
    return StackedSequence(b.concat([rows, *old] if at_front else [*old, rows]))


def extended_raggedly(b: OnnxBuilder, sequence: TensorSequence, part: Value, axis: int, *, at_front: bool) -> Ragged:
    """`part` is a concatenation of more tensors along `axis`."""
    old = [concat_from_sequence(b, sequence, axis=axis)] if contents(b, sequence) else []
    return Ragged(b.concat([part, *old] if at_front else [*old, part], axis), axis)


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
def sequence_length(b: OnnxBuilder, sequence: TensorSequence) -> Value:
    sequence = contents(b, sequence)
    return b.dim(len(sequence) if isinstance(sequence, tuple) else sequence.stacked.shape[0])


@_sequence_operator("SequenceAt")
def sequence_at(b: OnnxBuilder, sequence: TensorSequence, position: Value) -> Value:
    if (sequence := contents(b, sequence)) == ():
        raise Error("it reads an empty sequence, or one that a loop starts empty; start that with a tensor")
    if isinstance(sequence, tuple) and (b.known_numbers(position) is not None or len(set(map(b.shape, sequence))) > 1):
        return sequence[_position(b, sequence, position, len(sequence) - 1)]
    return gather(b, _stacked(b, sequence), b.scalar(position, "the position"))


@_editing_operator("SequenceInsert")
def sequence_insert(
    b: OnnxBuilder, sequence: TensorSequence, tensor: Value, position: Value | None = None
) -> TensorSequence:
    if isinstance(sequence, Ragged) and not position:
        return extended_raggedly(b, sequence, tensor, sequence.axis, at_front=False)
    alike = isinstance(sequence, Growing) or (
        isinstance(sequence, StackedSequence) and b.shape(tensor) == b.shape(sequence.stacked)[1:]
    )
    if alike and (not position or b.number(position, "the position") == 0):
        return extended(b, sequence, b.expand_dims(tensor, 0), at_front=bool(position))
    items = _listed(b, sequence)
    index = _position(b, items, position, len(items))
    return (*items[:index], tensor, *items[index:])


@_editing_operator("SequenceErase")
def sequence_erase(b: OnnxBuilder, sequence: TensorSequence, position: Value | None = None) -> Tensors:
    items = _listed(b, sequence)
    index = _position(b, items, position, len(items) - 1)
    return (*items[:index], *items[index + 1 :])


@_sequence_operator("ConcatFromSequence")
def concat_from_sequence(b: OnnxBuilder, sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Value:
    sequence = contents(b, sequence)
    if isinstance(sequence, Ragged) and not new_axis and normal_axis(axis, sequence.joined.rank) == sequence.axis:
        return sequence.joined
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
) -> TensorSequence:
    if split and split.rank:
        return tuple(b.split(x, axis, b.dims(split, "the list of sizes")))
    axis = normal_axis(axis, x.rank)
    length, part = b.shape(x)[axis], b.size(split, "the size of a part") if split else 1
    if not b.sizes.assume_at_least(part, 1):
        raise Error(f"the size of a part is {part}, but must be positive")
    # ONNX says that `split` overrides `keepdims`, but PyTorch writes `unbind` so, and ONNX Runtime drops the axis.
    drops_axis = not keepdims and part == 1
    exact = dims.exact_quotient(length, part)
    if isinstance(exact, dims.SymbolicDim):
        sizes = (exact,) if drops_axis else (exact, part)
        return StackedSequence(b.move_axis(b.reshape(x, splice(x.shape, axis, *sizes)), axis, 0))
    count = _limited(b.static(dims.ceil_divide(length, part) if exact is None else exact, "the number of parts"))
    parts = b.split(x, axis, [*[part] * (count - 1), length - part * (count - 1)]) if count else []
    return tuple((b.squeeze(piece, axis) for piece in parts) if drops_axis else parts)


_optional_operator = functools.partial(operator, sequences=True, limits="presence is known at compile time")


@_optional_operator("Optional")
def optional(b: OnnxBuilder, element: Item | None = None, *, type: onnx.TypeProto | None = None) -> Item:
    return Absent() if element is None else element


@_optional_operator("OptionalHasElement")
def optional_has_element(b: OnnxBuilder, element: Item | None = None) -> Value:
    return b.constant(not isinstance(element, Absent | None))


@_optional_operator("OptionalGetElement")
def optional_get_element(b: OnnxBuilder, element: Item) -> Item:
    if isinstance(element, Absent):
        raise Error("the optional has no element; the model needs one here")
    return element
