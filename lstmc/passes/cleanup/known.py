"""Tensors that are known at compile time: evaluating them within a budget, and writing them back as IR."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from lstmc.errors import CheckError
from lstmc.ir import Builder, Function, Kind, Node, Value, ops
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.ops import attributes
from lstmc.ir.ops.elementwise import convert
from lstmc.ir.shapes.dims import SymbolicDim
from lstmc.ir.structure import attrs_key
from lstmc.ir.types import Array, DType, computation_dtype, is_integer

# A result may have this many elements, or this multiple of its operands' elements, whichever is more.
SMALL_RESULT = 1 << 16
MAX_GROWTH = 4

# Each budget of a module is a fixed number of elements, and more for each element of its constants. Growth is what
# results hold beyond what their operands held, and work is all that is read or written on the way.
_FIXED_GROWTH, _GROWTH_PER_ELEMENT = 1 << 21, 2
_FIXED_WORK, _WORK_PER_ELEMENT = 1 << 24, 16
_WORK_PER_INTERPRETED_NODE = 4096
_MULTIPLY_ADDS_PER_ELEMENT = 16

_MOVES_DATA = (Kind.VIEW, Kind.CONCATENATION)
_SAMPLED_ELEMENTS = 64


@dataclass(frozen=True, eq=False)
class Known:
    """A tensor of `dtype`. Its array may be a strided view, and may be of a narrower type that widens exactly."""

    array: Array
    dtype: DType
    name: str = ""

    @property
    def value(self) -> Array:
        return np.broadcast_to(convert(compact(self.array), self.dtype), self.array.shape)


class Folder:
    """Evaluates the nodes of one module. It declines whatever would cost far more than the module's own size."""

    def __init__(self) -> None:
        self._growth_left: float = _FIXED_GROWTH
        self._work_left: float = _FIXED_WORK
        self._unclaimed: dict[Known, int] = {}  # the elements of each that no result has taken the place of
        self._results: dict[Hashable, list[Known]] = {}
        self._body_work: dict[Function, float] = {}

    def evaluate(self, node: Node, operands: Sequence[Known]) -> list[Known] | None:
        """The results, or None if the node has to run. A repeated expression gives the very same results."""
        if not is_static(node):
            return None
        key = id(node.attrs["value"]) if node.op is ops.CONSTANT else (node.op, tuple(operands), attrs_key(node.attrs))
        if key not in self._results:
            if (arrays := self._arrays(node, operands)) is None:
                return None
            self._results[key] = [
                Known(array, result.dtype, result.name or _inherited_name(operands))
                for array, result in zip(arrays, node.results, strict=True)
            ]
            self._unclaimed.update((known, compact(known.array).size) for known in self._results[key])
        return self._results[key]

    def _arrays(self, node: Node, operands: Sequence[Known]) -> list[Array] | None:
        if node.op is ops.CONSTANT:
            self._growth_left += _GROWTH_PER_ELEMENT * _size(node.result)
            self._work_left += _WORK_PER_ELEMENT * _size(node.result)
            return [node.attrs["value"]]
        stored = [compact(x.array) for x in operands]
        if node.op.kind is Kind.VIEW and stored[0].size == 1:
            return [np.broadcast_to(stored[0].reshape(()), static_shape(node.result))]
        if node.op is ops.CAST and _is_byte_matrix(stored[0]) and node.result.dtype.itemsize > 1:
            return None
        is_compact = node.op.kind is Kind.ELEMENTWISE or node.op is ops.BROADCAST
        if is_compact:
            made = math.prod(np.broadcast_shapes(*(array.shape for array in stored)))
        else:
            made = sum(map(_size, node.results))
        if not self._affords(operands, made, made if is_compact else self._work(node)):
            return None

        if node.op is ops.CAST and node.result.dtype == computation_dtype(operands[0].dtype):
            return [operands[0].array]
        if node.op.kind in _MOVES_DATA and len({x.array.dtype for x in operands}) == 1:
            return [_moved(node, [x.array for x in operands])]
        try:
            results = Evaluator().node(node, [compact(x.value) if is_compact else x.value for x in operands])
        except CheckError:
            return None
        return [
            np.broadcast_to(array, static_shape(result)) for array, result in zip(results, node.results, strict=True)
        ]

    def _affords(self, operands: Sequence[Known], made: int, work: float) -> bool:
        """Whether a result of `made` elements is within the limits. If so, it is charged to the budgets."""
        distinct = dict.fromkeys(operands)
        if made > max(SMALL_RESULT, MAX_GROWTH * sum(compact(x.array).size for x in distinct)):
            return False
        if work > self._work_left or made - sum(self._unclaimed.get(x, 0) for x in distinct) > self._growth_left:
            return False
        for operand in distinct:
            claimed = min(made, self._unclaimed.setdefault(operand, 0))
            self._unclaimed[operand] -= claimed
            made -= claimed
        self._growth_left -= made
        self._work_left -= work
        return True

    def _work(self, node: Node) -> float:
        work: float = sum(map(_size, node.results))
        if node.op is not ops.SLICE:
            work = max(work, sum(map(_size, node.operands)))
        if node.op is ops.MATMUL:
            work += _size(node.result) * static_shape(node.operands[0])[-1] / _MULTIPLY_ADDS_PER_ELEMENT
        if node.op is ops.SCATTER:
            work += _size(node.operands[1]) * _WORK_PER_INTERPRETED_NODE
        if body := node.body:
            if body not in self._body_work:
                each = (self._work(inner) if is_static(inner) else math.inf for inner in body.nodes)
                self._body_work[body] = sum(each) + (len(body.nodes) + 1) * _WORK_PER_INTERPRETED_NODE
            work += self._body_work[body] * max(node.attrs.get("length", 1), 1)
        return work


def is_static(node: Node) -> bool:
    """Whether the node itself, its body aside, depends on nothing that only a call can tell."""
    return (
        node.op is not ops.CARRIED
        and all(value.type.is_static for value in (*node.operands, *node.results))
        and not any(isinstance(attribute, SymbolicDim) for attribute in node.attrs.values())
    )


def compact(array: Array) -> Array:
    """`array` with each axis that only repeats cut to size one."""
    if 0 not in array.strides or array.size == 0:
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def common_element(array: Array) -> Array | None:
    """The one scalar, if all the elements have the same bits."""
    bits = compact(array).view(f"u{array.itemsize}")
    if bits.size == 0:
        return None
    first = bits.flat[0]
    if bits.size > 1 and ((bits.flat[:: bits.size // _SAMPLED_ELEMENTS | 1] != first).any() or (bits != first).any()):
        return None
    return np.asarray(first).view(array.dtype)


@cache
def normal_range(dtype: DType) -> tuple[float, float]:
    """The smallest and the largest magnitude of a float type's normal numbers."""
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return float(limits.smallest_normal), float(limits.max)


def dense_constant(b: Builder, array: Array, name: str = "") -> Value:
    """A `constant` node. NumPy's own copy of a large transposed array misses the cache, so this one goes in strips."""
    if array.size > SMALL_RESULT and abs(array.strides[-1]) > array.itemsize:
        ordered, width = np.empty(array.shape, array.dtype), max(16, SMALL_RESULT * array.shape[-1] // array.size)
        for start in range(0, array.shape[-1], width):
            ordered[..., start : start + width] = array[..., start : start + width]
        array = ordered
    return b.constant(array, name=name)


def _is_byte_matrix(array: Array) -> bool:
    """Such as quantised weights, which are worth keeping small."""
    return is_integer(array.dtype) and array.itemsize == 1 and sum(size > 1 for size in array.shape) > 1


def _moved(node: Node, arrays: Sequence[Array]) -> Array:
    """A view or a concatenation, in the arrays' own type, and without a copy where strides will do."""
    if node.op is ops.SLICE:
        axis, start, size, step = (node.attrs[name] for name in ("axis", "start", "size", "step"))
        before = (slice(None),) * axis
        return arrays[0][(*before, slice(start, None, step))][(*before, slice(size))]
    assert node.op.evaluate
    result = np.asarray(node.op.evaluate(*arrays, **node.attrs))
    # A copy takes the form of a constant now, or the folder would hold it beside the constant that is made of it.
    return result if np.may_share_memory(result, arrays[0]) else attributes.array(result)


def _inherited_name(operands: Sequence[Known]) -> str:
    """What a reader would call the result: after the operands that it mostly comes from."""
    largest = max((x.array.size for x in operands), default=0)
    names = list(dict.fromkeys(x.name for x in operands if x.name and MAX_GROWTH * x.array.size >= largest))
    if len(names) < 2:
        return "".join(names)
    return f"{names[0].partition('..')[0]}..{names[-1].rpartition('..')[2]}"


def static_shape(value: Value) -> tuple[int, ...]:
    """The shape of a value that is known to have no symbolic size."""
    return tuple(size for size in value.shape if isinstance(size, int))


def _size(value: Value) -> int:
    return math.prod(static_shape(value))
