"""What every kernel's function has: its views as addresses, vector loads and stores, and its formula."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace

from llvmlite import ir

from lstmc.backend.llvm.code import I1, POINTER, Code, Int, Number
from lstmc.backend.llvm.elementwise import emit_elementwise
from lstmc.backend.llvm.narrow import from_storage, to_storage
from lstmc.backend.llvm.vector import I32, I64, Vector, call, constant_vector, mangled, storage_dtype, storage_type
from lstmc.backend.plan.formula import Formula
from lstmc.backend.plan.kernels import Kernel
from lstmc.backend.plan.views import Space, View
from lstmc.backend.target import Target
from lstmc.ir.shapes import dims
from lstmc.ir.types import INT32, INT64, Array, DType, computation_dtype

_MOST_UNROLLED = 3


def symbols_of(kernel: Kernel) -> list[str]:
    """The integers that a kernel's function takes after its views."""
    used = [*kernel.scalars, *(dim for view in kernel.views for dim in view.shape + view.strides)]
    return sorted({name for dim in used for name in dims.symbols(dim)})


@dataclass(frozen=True)
class Cursor:
    """A position in a view: an address, or for the counter the number itself."""

    code: Code
    position: ir.Value
    dtype: DType
    strides: tuple[Int, ...]

    def moved(self, elements: Number) -> Cursor:
        if self.position.type == I64:
            position = (self.code.integer(self.position) + elements).value
        else:
            position = self.code.element(self.position, elements, storage_type(self.dtype))
        return Cursor(self.code, position, self.dtype, self.strides)

    def along(self, axis: int, steps: Number) -> Cursor:
        return self.moved(self.strides[axis] * steps)

    @property
    def dense(self) -> Cursor:
        """The same place, with one axis that runs through neighbouring elements."""
        return replace(self, strides=(self.code.integer(1),))


class Frame(Code):
    """A kernel's function: `(views..., symbols..., [part, parts]) -> failed`.

    One that is `inlined` has no loops of few vectors, as LLVM forwards a store to a load only within a block.
    """

    def __init__(self, module: ir.Module, name: str, kernel: Kernel, target: Target, *, inlined: bool) -> None:
        symbols = symbols_of(kernel)
        params = [I64 if view.buffer.space is Space.COUNTER else POINTER for view in kernel.views]
        super().__init__(module, name, I1, params + [I64] * (len(symbols) + 2 * kernel.shared))
        self.function.attributes.add("alwaysinline" if inlined else "noinline")
        self.target, self.inlined, self.shape = target, inlined, kernel.shape
        integers = [self.integer(arg) for arg in self.args[len(params) :]]
        self.symbols = dict(zip(symbols, integers, strict=False))
        self.part, self.parts = integers[-2:] if kernel.shared else (self.integer(0), self.integer(1))
        self.cursors = [self._cursor(view, arg) for view, arg in zip(kernel.views, self.args, strict=False)]

    def _cursor(self, view: View, position: ir.Value) -> Cursor:
        return Cursor(self, position, view.dtype, tuple(map(self.dim, view.strides)))

    def share(self, count: Int, condition: ir.Value | None = None) -> tuple[Int, Int]:
        """This thread's range of `count` items. Where the `condition` is false, each thread has them all."""
        if self.parts.known == 1:
            return self.integer(0), count
        ends = self.local(I64, 2)
        self.store(ends, 0, 0)
        self.store(ends, 1, count)
        is_divided = self.parts > 1  # a small kernel that runs alone cannot afford two divisions
        with self.b.if_then(self.b.and_(is_divided, condition) if condition else is_divided):
            self.store(ends, 0, count * self.part // self.parts)
            self.store(ends, 1, count * (self.part + 1) // self.parts)
        return self.load_int(ends, 0), self.load_int(ends, 1)

    @contextmanager
    def nest(
        self, cursors: Sequence[Cursor], axes: Iterable[int], totals: list[Vector] | None = None, shared: bool = False
    ) -> Iterator[list[Cursor]]:
        """Loops over axes of the kernel, carrying `totals` as `folding` does, and yields the cursors moved along.

        If `shared`, threads divide the first of the axes.
        """
        with ExitStack() as loops:
            for depth, axis in enumerate(axes):
                size = self.dim(self.shape[axis])
                start, stop = self.share(size) if shared and not depth else (self.integer(0), size)
                index = loops.enter_context(self.folding(totals or [], stop, start))
                cursors = [cursor.along(axis, index) for cursor in cursors]
            yield list(cursors)

    def rows(self) -> AbstractContextManager[list[Cursor]]:
        return self.nest(self.cursors, range(len(self.shape) - 1))

    def vectors(self, size: Int, lanes: int, *, shared: bool = False) -> Iterator[tuple[Int, int]]:
        """Covers `range(size)`: the body of a `for` over this is emitted for whole vectors, then for the rest."""
        whole = size // lanes
        first, last = self.share(whole) if shared else (self.integer(0), whole)
        if self.inlined and whole.known is not None and whole.known <= _MOST_UNROLLED:
            yield from ((self.integer(number * lanes), lanes) for number in range(whole.known))
        elif whole.known != 0:
            with self.loop(last * lanes, first * lanes, lanes) as start:
                yield start, lanes
        rest_lanes = 1 if size.known is None else size.known % lanes
        if lanes > 1 and rest_lanes:
            stop = self.select(self.part.equals(0), size, 0) if shared else size
            with self.loop(stop, whole * lanes, rest_lanes) as start:
                yield start, rest_lanes

    def overlapping_vectors(self, size: Int, lanes: int) -> Iterator[tuple[Int, int]]:
        """As `vectors`, for work that may be repeated: the last vector moves back to end with the range."""
        if size.known is None:
            widths = [lanes, *([lanes // 4] if lanes > 16 else []), *([1] if lanes > 1 else [])]
            for case in self.cases([size >= width for width in widths[:-1]]):
                with self.loop(size, 0, widths[case]) as start:
                    yield start.at_most(size - widths[case]), widths[case]
        elif (rest := size.known % lanes) and (last := 1 << (rest - 1).bit_length()) <= size.known:
            yield from self.vectors(size - rest, lanes)
            yield size - last, last
        else:
            yield from self.vectors(size, lanes)

    def vector(self, value: ir.Value, dtype: DType) -> Vector:
        return Vector(self.b, self.target, value, computation_dtype(dtype))

    def constant(self, value: Array | float, dtype: DType, lanes: int) -> Vector:
        return self.vector(constant_vector(value, dtype, lanes), dtype)

    def splat(self, scalar: ir.Value, dtype: DType, lanes: int) -> Vector:
        return self.vector(self._assembled([scalar]), dtype).pick([0] * lanes)

    def _assembled(self, scalars: Sequence[ir.Value]) -> ir.Value:
        vector = ir.VectorType(scalars[0].type, len(scalars))(ir.Undefined)
        for lane, scalar in enumerate(scalars):
            vector = self.b.insert_element(vector, scalar, I32(lane))
        return vector

    def counting(self, start: ir.Value, lanes: int, step: Number = 1) -> Vector:
        numbers = self.vector(ir.VectorType(I64, lanes)(list(range(lanes))), INT64)
        steps = numbers * self.splat(self.integer(step).value, INT64, lanes)
        return self.splat(start, INT64, lanes) + steps

    def first_lanes(self, count: Int, lanes: int) -> Vector:
        """A mask for `read` and `write`."""
        limit = self.splat(self.b.trunc(count.at_least(0).at_most(lanes).value, I32), INT32, lanes)
        return limit.wrap(ir.VectorType(I32, lanes)(list(range(lanes)))) < limit

    def read(self, cursor: Cursor, lanes: int, axis: int = -1, mask: Vector | None = None) -> Vector:
        """Elements along an axis, as they are stored. No byte beyond them is touched."""
        b, step, dtype = self.b, cursor.strides[axis].known, storage_dtype(cursor.dtype)
        element, align = storage_type(dtype), dtype.itemsize
        if cursor.position.type == I64:
            return self.counting(cursor.position, lanes, cursor.strides[axis])
        if step == 0:
            return self.splat(b.load(cursor.position, typ=element, align=align), dtype, lanes)
        if mask:
            vector, (kind, address) = ir.VectorType(element, lanes), self._masked(cursor, axis, lanes, "load", "gather")
            return self.vector(call(b, f"llvm.masked.{kind}", vector, [address, mask.value, vector(None)]), dtype)
        if step == 1 or lanes == 1:
            return self.vector(b.load(cursor.position, typ=ir.VectorType(element, lanes), align=align), dtype)
        if step == -1:
            return self.read(cursor.moved(1 - lanes).dense, lanes).pick(range(lanes)[::-1])
        if step in (2, 4):
            # The two loads overlap, so that the second ends at the last element that is wanted.
            half, overlap = step * lanes // 2, step - 1
            first, second = (self.read(cursor.moved(at).dense, half) for at in (0, half - overlap))
            return first.pick((index + overlap * (index >= half) for index in range(0, step * lanes, step)), second)
        scalars = [b.load(cursor.along(axis, lane).position, typ=element, align=align) for lane in range(lanes)]
        return self.vector(self._assembled(scalars), dtype)

    def write(self, cursor: Cursor, stored: Vector, axis: int = -1, mask: Vector | None = None) -> None:
        if mask:
            kind, address = self._masked(cursor, axis, stored.lanes, "store", "scatter")
            call(self.b, f"llvm.masked.{kind}", ir.VoidType(), [stored.value, address, mask.value])
        elif cursor.strides[axis].known == 1 or stored.lanes == 1:
            self.b.store(stored.value, cursor.position, align=cursor.dtype.itemsize)
        else:
            for lane in range(stored.lanes):
                self.b.store(stored.lane(lane), cursor.along(axis, lane).position, align=cursor.dtype.itemsize)

    def prefetch(self, cursor: Cursor, level: int = 1) -> None:
        """A hint to bring a line into that level of cache, which is harmless at any address."""
        if cursor.position.type != I64:
            call(self.b, "llvm.prefetch.p0", ir.VoidType(), [cursor.position, I32(0), I32(4 - level), I32(1)])

    def _masked(self, cursor: Cursor, axis: int, lanes: int, dense: str, strided: str) -> tuple[str, ir.Value]:
        vector = mangled(ir.VectorType(storage_type(cursor.dtype), lanes))
        if cursor.strides[axis].known == 1:
            return f"{dense}.{vector}.p0", cursor.position
        addresses = self._assembled([cursor.along(axis, lane).position for lane in range(lanes)])
        return f"{strided}.{vector}.v{lanes}p0", addresses

    def load(self, cursor: Cursor, lanes: int, axis: int = -1, mask: Vector | None = None) -> Vector:
        """As `read`, in the form that arithmetic takes."""
        return from_storage(self.read(cursor, lanes, axis, mask), cursor.dtype)

    def save(self, cursor: Cursor, value: Vector, axis: int = -1, mask: Vector | None = None) -> None:
        self.write(cursor, to_storage(value, cursor.dtype), axis, mask)

    def compute(self, formula: Formula, arguments: Sequence[Vector], lanes: int) -> list[Vector]:
        values = list(arguments)
        for step in formula.instructions:
            if step.bits:
                values.append(self.constant(step.literal, step.dtype, lanes))
            else:
                values.append(emit_elementwise(step.op, [values[i] for i in step.operands], step.dtype))
        return [values[index] for index in formula.results]
