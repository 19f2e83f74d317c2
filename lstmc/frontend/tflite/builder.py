"""What operators are given: a builder that knows the file and its variables, and operands that know their scales."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.library.indexing import in_range
from lstmc.frontend.library.quantisation import centred, quantise, shaped_like
from lstmc.frontend.library.static_values import StaticsBuilder
from lstmc.frontend.tflite.file import Operator, Quantisation, Subgraph, Tensor, TfliteFile
from lstmc.ir import Value
from lstmc.ir.building.builder import normal_axis
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import INT8, INT64, UINT8, is_float, is_integer
from lstmc.support.limits import MAX_RANK

_LONGEST_LIST = 2 * MAX_RANK  # the paddings of a tensor


class Resource(NamedTuple):
    """The handle of a resource variable."""

    container: str
    name: str


@dataclass(frozen=True)
class Span:
    """`x[start:stop]` along an axis, with an end that the data gives, or None for an end of the axis.

    It is emitted only when it is read, since a loop writes a row of its result by joining two of these around it.
    """

    x: Value
    axis: int
    start: Value | None
    stop: Value | None

    def emit(self, b: TfliteBuilder) -> Value:
        length = self.x.shape[self.axis]
        start = self.start or b.dim(0)
        count = b.size_from(b.sub(self.stop or b.dim(length), start), length)
        return b.gather(self.x, b.positions(b.add(b.iota(count), start), length), self.axis)

    def gap(self, b: TfliteBuilder, rows: Value, rest: Span) -> Value | None:
        """Return where `rows` go in `x`, if this span is all before them and `rest` could be all after them."""
        if self.start or rest.stop or not (self.stop and rest.start) or (self.x, self.axis) != (rest.x, rest.axis):
            return None
        if rows.rank != self.x.rank or splice(b.shape(rows), self.axis) != splice(b.shape(self.x), self.axis):
            return None
        count = rows.shape[self.axis]
        is_whole = b.eq(b.add(self.stop, b.dim(count)), rest.start)
        first = b.check(is_whole, self.stop, "size", f"{b.origin}: it must replace rows, and not add or remove any")
        return b.positions(b.add(b.iota(count), first), self.x.shape[self.axis])


class UnwrittenList(NamedTuple):
    """A tensor list before its first write, which shows the type of its rows. After that it is a tensor of them."""

    length: Dim


Item: TypeAlias = Value | Resource | Span | UnwrittenList


class Operand(NamedTuple):
    """A value as it is stored, with the tensor that says what it stands for."""

    value: Value
    tensor: Tensor

    @property
    def quantisation(self) -> Quantisation:
        if not self.tensor.quantisation:
            raise Error(f"the tensor {self.tensor.name!r} is {self.value.type}, but needs to be quantised here")
        return self.tensor.quantisation

    def centred(self, b: TfliteBuilder) -> Value:
        """Return the steps less the zero point, as floats."""
        zero = self.quantisation.zero
        return centred(b, self.value, b.constant(zero) if zero.any() else None)

    def signed(self, b: TfliteBuilder) -> Value:
        """Return weights for float inputs, which LiteRT reads as int8 with no zero point. Old files call them uint8."""
        if self.value.dtype not in (INT8, UINT8):
            raise Error(f"weights for float inputs must be floats or bytes, not {self.value.type}")
        return b.cast(self.value, INT8)

    def widened(self, b: TfliteBuilder) -> Value:
        """Return weights for float inputs as floats."""
        if is_float(self.value.dtype):
            return self.value
        steps = centred(b, self.signed(b), None)
        return shaped_like(b, b.mul(steps, b.constant(self.quantisation.scale)), steps)

    def real(self, b: TfliteBuilder) -> Value:
        """Return what the tensor stands for, which is the value itself unless that is quantised."""
        if not self.tensor.quantisation:
            return self.value
        return shaped_like(b, b.mul(self.centred(b), b.constant(self.quantisation.scale)), self.value)


Operands: TypeAlias = Sequence[Operand | None]


@dataclass
class Reading:
    """What all the builders of one module share.

    start: gives the first value of a variable in a call, from its key and the value that it has after a reset.
    assigned: the keys of the variables that an operator has written, as a set that keeps their order.
    """

    file: TfliteFile
    max_steps: int | None
    start: Callable[[TfliteBuilder, Hashable, Value], Value]
    assigned: dict[Hashable, None] = field(default_factory=dict)
    running: list[Subgraph] = field(default_factory=list)
    calls: itertools.count[int] = field(default_factory=itertools.count)


class TfliteBuilder(StaticsBuilder):
    """`operator` is the one in hand. `variables` has the latest value of each variable tensor and each resource."""

    reading: Reading
    operator: Operator

    def __init__(self, sizes: Sizes | None = None, parent: TfliteBuilder | None = None) -> None:
        super().__init__(sizes, parent)
        self.is_nested = parent is not None
        self.variables: dict[Hashable, Value] = dict(parent.variables) if parent else {}
        if parent:
            self.reading = parent.reading

    def assign(self, key: Hashable, value: Value) -> None:
        self.variables[key], self.reading.assigned[key] = value, None

    def tensor_of(self, item: Item) -> Value:
        if isinstance(item, Resource):
            raise Error(f"it takes a tensor, but is given the handle of the variable {item.name!r}")
        if isinstance(item, UnwrittenList):
            raise Error("it reads a tensor list that nothing has written, so the type of its rows is not known")
        return item.emit(self) if isinstance(item, Span) else item

    def stored(self, real: Value, tensor: Tensor) -> Value:
        """Quantise floats as `tensor` says."""
        scale, zero = Operand(real, tensor).quantisation
        assert tensor.dtype
        steps = shaped_like(self, self.div(real, self.constant(scale, real.dtype)), real)
        return quantise(self, steps, self.constant(zero) if zero.any() else None, tensor.dtype, most_bits=32)

    def ranked(self, x: Value, rank: int, what: str) -> Value:
        if x.rank != rank:
            raise Error(f"{what} must have {rank} axes, but is {x.type}")
        return x

    def elements(self, x: Value, what: str) -> list[Dim | Value]:
        """Return each integer of a short list as a size if it is known, and else as an int64 scalar."""
        count = self.sizes.simplify(x.type.size)
        if not is_integer(x.dtype) or not isinstance(count, int) or count > _LONGEST_LIST:
            raise Error(f"{what} must be a list of at most {_LONGEST_LIST} integers, but is {x.type}")
        if x.constant is not None:
            return list(np.ravel(x.constant).tolist())
        items = (self.cast(self.index(self.reshape(x, (count,)), 0, index), INT64) for index in range(count))
        return [x if (known := self.statics.integer(x)) is None else known for x in items]

    def dims(self, x: Value, what: str, count: int | None = None) -> list[Dim]:
        items = self.elements(x, what)
        known = [item for item in items if not isinstance(item, Value)]
        if len(known) < len(items):
            raise Error(f"{what} must follow from constants and the inputs' shapes, but depends on data")
        if count not in (None, len(known)):
            raise Error(f"{what} must have {count} elements, but has {len(known)}")
        return known

    def ints(self, x: Value, what: str, count: int | None = None) -> list[int]:
        items = self.dims(x, what, count)
        numbers = [item for item in items if isinstance(item, int)]
        if len(numbers) < len(items):
            raise Error(f"{what} must be constant, but depends on a size; convert the model with fixed shapes")
        return numbers

    def axis(self, x: Value, rank: int) -> int:
        return normal_axis(self.ints(x, "the axis", 1)[0], rank)

    def positions(self, indices: Value, length: Dim) -> Value:
        """Return indices as int64. One outside `[0, length)` fails the run, as it does in LiteRT."""
        return in_range(self, indices, length, f"{self.origin}: an index is out of range for a size of {length}")
