"""The builder's views, reductions and loops. They take negative axes, and add no node where nothing would change."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeAlias, TypeVar

import numpy as np

from lstmc.errors import IRError
from lstmc.ir.emitting.arithmetic import Arithmetic, Operand
from lstmc.ir.emitting.scope import suggest_name
from lstmc.ir.graph import Function, Node, Value
from lstmc.ir.op import Op
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.types import INT64, TensorType, is_integer, product_dtype
from lstmc.support.arguments import explained
from lstmc.support.limits import MAX_SIZE

Axes = int | Iterable[int] | None
E = TypeVar("E", bound="Emitter")
ScanStep: TypeAlias = Callable[[E, list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]

_MISFIT = "the data gives a size that the rest of the model cannot take"


def normal_axis(axis: int, rank: int) -> int:
    if not isinstance(axis, int | np.integer):
        raise IRError(f"an axis is an integer, not {axis!r}")
    if not -rank <= axis < rank:
        raise IRError(f"axis {axis} is out of range for a tensor of {rank} axes")
    return int(axis) % rank


def normal_axes(axes: Axes, rank: int) -> list[int]:
    """One axis or several, or all of them for None, each counted from the front."""
    given = range(rank) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    listed = [normal_axis(axis, rank) for axis in given]
    if len(set(listed)) < len(listed):
        raise IRError(f"the axes {listed} name one axis twice")
    return listed


def _reduction(op: str) -> Callable[..., Value]:
    def method(self: Emitter, x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
        return self.reduce(op, x, axes, keepdims=keepdims)

    method.__name__ = op
    return explained(method)


class Emitter(Arithmetic):
    @explained
    def full(self, shape: Iterable[Dim], value: float, dtype: object) -> Value:
        return self.broadcast(self.constant(value, dtype), shape)

    @explained
    def zeros(self, type: TensorType) -> Value:
        return self.full(type.shape, 0, type.dtype)

    @explained
    def reshape(self, x: Value, shape: Iterable[Dim]) -> Value:
        shape = dims.as_shape(shape)
        return x if shape == x.shape else self.apply("reshape", x, shape=shape)

    @explained
    def expand_dims(self, x: Value, *axes: int) -> Value:
        """Insert axes of size one, at these positions of the result."""
        shape = list(x.shape)
        for axis in sorted(normal_axis(axis, x.rank + len(axes)) for axis in axes):
            shape.insert(axis, 1)
        return self.reshape(x, shape)

    @explained
    def squeeze(self, x: Value, *axes: int) -> Value:
        dropped = {normal_axis(axis, x.rank) for axis in axes}
        for axis in dropped:
            if not self.sizes.match(x.shape[axis], 1):
                raise IRError(f"axis {axis} of {x.type} cannot be squeezed, as its size is not 1")
        return self.reshape(x, (size for axis, size in enumerate(x.shape) if axis not in dropped))

    @explained
    def transpose(self, x: Value, perm: Iterable[int] | None = None) -> Value:
        order = tuple(reversed(range(x.rank)) if perm is None else (normal_axis(a, x.rank) for a in perm))
        return x if order == tuple(range(x.rank)) else self.apply("transpose", x, perm=order)

    @explained
    def swap_axes(self, x: Value, first: int, second: int) -> Value:
        perm, first, second = list(range(x.rank)), normal_axis(first, x.rank), normal_axis(second, x.rank)
        perm[first], perm[second] = second, first
        return self.transpose(x, perm)

    @explained
    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        perm = list(range(x.rank))
        perm.insert(normal_axis(destination, x.rank), perm.pop(normal_axis(source, x.rank)))
        return self.transpose(x, perm)

    @explained
    def broadcast(self, x: Value, shape: Iterable[Dim]) -> Value:
        shape = dims.as_shape(shape)
        return x if shape == x.shape else self.apply("broadcast", x, shape=shape)

    @explained
    def slice(self, x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
        """`size` elements from `start`. That they exist becomes a size constraint if it is not proved."""
        axis = normal_axis(axis, x.rank)
        if (start, size, step) == (0, x.shape[axis], 1):
            return x
        return self.apply("slice", x, axis=axis, start=start, size=size, step=step)

    @explained
    def slice_range(self, x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Value:
        """`x[start:stop:step]` along an axis, with Python's clamping and negative positions."""
        if step == 0:
            raise IRError("a slice's step cannot be zero")
        length = self.shape(x)[normal_axis(axis, x.rank)]
        first, last = (0, length) if step > 0 else (length - 1, -1)
        low, high = (first, last) if step > 0 else (last, first)

        def position(index: Dim | None, default: Dim) -> Dim:
            if index is None:
                return default
            index = dims.as_dim(index)
            if self.sizes.at_least(0, index) and not self.sizes.at_least(index, 0):  # as in `x[-T:]`
                self.sizes.assume_at_least(-index, 1)
            if self.sizes.at_least(-1, index):
                return self.sizes.simplify(dims.maximum(index + length, low))
            self.sizes.assume_at_least(index, 0)
            return self.sizes.simplify(dims.minimum(index, high))

        begin, end = position(start, first), position(stop, last)
        distance = dims.maximum(end - begin if step > 0 else begin - end, 0)
        return self.slice(x, axis, begin, self.sizes.simplify(dims.ceil_divide(distance, abs(step))), step)

    @explained
    def index(self, x: Value, axis: int, position: Dim) -> Value:
        """One element along an axis, which is dropped. A negative integer counts from the end."""
        if isinstance(position, int) and position < 0:
            position = x.shape[normal_axis(axis, x.rank)] + position
        return self.squeeze(self.slice(x, axis, position, 1), axis)

    @explained
    def flip(self, x: Value, axis: int) -> Value:
        length = x.shape[normal_axis(axis, x.rank)]
        return self.slice(x, axis, length - 1, length, -1)

    @explained
    def split(self, x: Value, axis: int, parts: int | Sequence[Dim]) -> list[Value]:
        """Into a number of equal parts, or into parts of the given sizes."""
        length = x.shape[normal_axis(axis, x.rank)]
        sizes = [length // max(parts, 1)] * parts if isinstance(parts, int) else [*map(dims.as_dim, parts)]
        if not self.sizes.match(dims.total(sizes), length):
            raise IRError(f"axis {axis} of {x.type} does not split into {parts} parts")
        pieces: list[Value] = []
        start: Dim = 0
        for size in sizes:
            pieces.append(self.slice(x, axis, start, size))
            start += size
        return pieces

    @explained
    def window(self, x: Value, axis: int, size: Dim, stride: int = 1, dilation: int = 1) -> Value:
        """Replace an axis by (windows, size), with as many windows as fit, which must be one or more."""
        axis = normal_axis(axis, x.rank)
        if stride < 1:
            raise IRError(f"a window's stride must be at least 1, not {stride}")
        span = (dims.as_dim(size) - 1) * dilation + 1
        if not self.sizes.assume_at_least(x.shape[axis], span):
            raise IRError(f"axis {axis} of {x.type} is shorter than a window of {span} elements")
        count = (x.shape[axis] - span) // stride + 1
        return self.apply("window", x, axis=axis, count=count, size=size, stride=stride, dilation=dilation)

    @explained
    def concat(self, parts: Sequence[Value], axis: int = 0) -> Value:
        axis = normal_axis(axis, parts[0].rank) if parts else 0
        return parts[0] if len(parts) == 1 else self.apply("concat", *parts, axis=axis)

    @explained
    def stack(self, parts: Sequence[Value], axis: int = 0) -> Value:
        return self.concat([self.expand_dims(part, axis) for part in parts], axis)

    @explained
    def pad(self, x: Value, axis: int, before: Dim, after: Dim, value: Operand = 0) -> Value:
        axis = normal_axis(axis, x.rank)

        def border(size: Dim) -> list[Value]:
            if size == 0:
                return []
            return [self.broadcast(self._values((x, value))[1], splice(x.shape, axis, size))]

        return self.concat([*border(before), x, *border(after)], axis)

    @explained
    def reduce(self, op: Op | str, x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
        ordered = sorted(normal_axes(axes, x.rank))
        reduced = self.apply(op, x, axes=ordered) if ordered else x
        return self.expand_dims(reduced, *ordered) if keepdims else reduced

    reduce_sum = _reduction("reduce_sum")
    reduce_prod = _reduction("reduce_prod")
    reduce_max = _reduction("reduce_max")
    reduce_min = _reduction("reduce_min")

    @explained
    def sum_to(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Sum over the axes along which `shape` was broadcast to give `x`."""
        aligned = (*[1] * (x.rank - len(shape)), *shape)
        axes = [axis for axis, size in enumerate(aligned) if size == 1 and x.shape[axis] != 1]
        return self.reshape(self.reduce_sum(x, axes), shape)

    @explained
    def matmul(self, left: Value, right: Value, dtype: object = None) -> Value:
        """`[..., K] x [K, N]`, or `[..., M, K] x [..., K, N]` with equal leading axes."""
        return self.apply("matmul", left, right, dtype=product_dtype(left.dtype) if dtype is None else dtype)

    @explained
    def gather(self, x: Value, indices: Value, axis: int = 0) -> Value:
        """NumPy's `take`, except that an index outside `[0, size)` reads zero."""
        return self.apply("gather", x, indices, axis=normal_axis(axis, x.rank))

    @explained
    def scatter(self, x: Value, indices: Value, updates: Value, axis: int = 0, *, add: bool = False) -> Value:
        """`x` with the elements that `gather` would read replaced by `updates`, or increased by them."""
        return self.apply("scatter", x, indices, updates, axis=normal_axis(axis, x.rank), add=add)

    @explained
    def check(self, condition: Value, value: Value, code: str = "condition", message: str = "") -> Value:
        """`value`, or a run-time error unless all of `condition` is true."""
        return self.apply("check", condition, value, code=code, message=message or "a check failed")

    @explained
    def checked_indices(self, indices: Value, size: Dim, message: str) -> Value:
        """Indices in `[-size, size)` as int64 in `[0, size)`. Any other is a run-time error."""
        if not is_integer(indices.dtype):
            raise IRError(f"indices must be integers, not {indices.dtype}")
        wide, limit = self.cast(indices, INT64), self.dim(size)
        if indices.dtype.kind == "i":
            wide = self.select(self.lt(wide, 0), self.add(wide, limit), wide)
        return self.check(self.and_(self.ge(wide, 0), self.lt(wide, limit)), wide, "index", message)

    @explained
    def call(self, function: Function, operands: Sequence[Value]) -> tuple[Value, ...]:
        return self.emit("call", operands, {"body": function})

    @explained
    def scan(
        self,
        step: ScanStep[Self],
        init: Sequence[Value],
        xs: Sequence[Value] = (),
        *,
        length: Dim | None = None,
        reverse: bool = False,
        stops: bool = False,
    ) -> tuple[list[Value], list[Value]]:
        """Loop `step(builder, carries, x) -> (carries, y)`. The outer values that it uses become consts.

        If it `stops`, it is a `while`, whose steps run only as long as the first carry is true. Only a `while`
        may find sizes in its steps, so a scan that does becomes one that never stops.
        """
        if any(x.rank == 0 for x in xs) or (length is None and not xs):
            raise IRError("a scan needs a length, or inputs with a leading axis to run over")
        inner = self.nested()
        params = [inner.input(carry.name, carry.type) for carry in init]
        returned = step(inner, list(params), [inner.input(x.name, x.type.with_shape(x.shape[1:])) for x in xs])
        if not isinstance(returned, Sequence) or [isinstance(part, Sequence) for part in returned] != [True, True]:
            raise IRError(f"a scan's step returns two lists, the next carries and the outputs, not {returned!r}")
        carries, ys = returned
        if len(carries) != len(init):
            raise IRError(f"a scan starts with {len(init)} carries, but its step returns {len(carries)}")
        body = inner.function([*carries, *ys])
        for param, following in zip(params, body.results, strict=False):
            suggest_name(param, following.name)
        if body.found and not stops:

            def flagged(b: Self, old: list[Value], x: list[Value]) -> tuple[list[Value], list[Value]]:
                new = b.inline(body, [*inner.captured, *old[1:], *x])
                return [old[0], *new[: len(init)]], new[len(init) :]

            finals, ys = self.scan(
                flagged, [self.constant(True), *init], xs, length=length, reverse=reverse, stops=True
            )
            return finals[1:], ys
        attrs = {
            "body": body,
            "consts": len(inner.captured),
            "carries": len(init),
            "length": xs[0].shape[0] if length is None else length,
            "reverse": reverse,
        }
        results = self.emit("while" if stops else "scan", [*inner.captured, *init, *xs], attrs)
        return list(results[: len(init)]), list(results[len(init) :])

    @explained
    def scan_like(
        self, loop: Node, step: ScanStep[Self], init: Sequence[Value], xs: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        """`scan`, with the kind, the length and the direction of `loop`."""
        length, reverse = loop.attrs["length"], loop.attrs["reverse"]
        return self.scan(step, init, xs, length=length, reverse=reverse, stops=loop.op == "while")

    @explained
    def size_from(self, count: Value, most: Dim = MAX_SIZE, message: str = "") -> Dim:
        """A size with the value of `count`, for the rest of this function. Outside `[0, most]` that is an error."""
        size, most = self.sizes.new_found(), dims.as_dim(most)
        message = message or f"{self.origin or 'a size'}: {_MISFIT}"
        self.emit(
            "size", [self.cast(count, INT64)], {"name": str(size), "size": size, "most": most, "message": message}
        )
        self.sizes.assume_at_least(most, size)
        return self.sizes.simplify(size)
