"""Buffers, and strided views of them. Offsets and strides count elements, and may be symbolic."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, Shape, splice
from lstmc.ir.types import Array, DType


class Space(enum.Enum):
    INPUT = "in"
    OUTPUT = "out"
    WEIGHTS = "w"
    WORKSPACE = "tmp"
    # Not memory: element k is the number k. Sizes and iota are views of it, so they are never stored.
    COUNTER = "counter"
    # One of several inputs or outputs, chosen by a loop's index.
    CHOICE = "choice"


@dataclass(frozen=True, eq=False)
class Buffer:
    space: Space
    dtype: DType
    size: Dim = 0
    slot: int = -1  # of an input or output, in the entry's table of pointers
    data: Array | None = None  # of weights: flat
    choices: tuple[Buffer, ...] = ()
    chooser: Dim = 0
    is_carry: bool = False  # filled before a loop, which then writes over it

    def whole(self, shape: Shape) -> View:
        return View(self, 0, shape, row_major_strides(shape))


def local_symbol(name: str) -> Dim:
    """A symbol of the plan's own, such as a loop's index. No size in a module can have such a name."""
    return dims.from_atom(f"${name}")


def is_at_most(size: Dim, limit: int) -> bool:
    """A symbolic size is taken to be large."""
    return isinstance(size, int) and size <= limit


def row_major_strides(shape: Shape) -> Shape:
    return tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    buffer: Buffer
    offset: Dim
    shape: Shape
    strides: Shape

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def symbols(self) -> set[str]:
        return {name for size in (self.offset, *self.shape, *self.strides) for name in dims.symbols(size)}

    @property
    def has_dense_rows(self) -> bool:
        """Whether a vector of neighbouring elements is one load, or as with complex numbers two."""
        runs = merge_axes([self])[0]
        return not runs.shape or (runs.strides[-1] in (1, 2) and (runs.shape[-1] != 2 or len(runs.shape) == 1))

    def transpose(self, perm: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[a] for a in perm), strides=tuple(self.strides[a] for a in perm))

    def broadcast(self, shape: Shape) -> View:
        own = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *own))

    def slice(self, axis: int, start: Dim, size: Dim, step: int = 1) -> View:
        return self.replace_axis(axis, start, (size,), (step,))

    def window(self, axis: int, count: Dim, size: Dim, stride: int, dilation: int) -> View:
        return self.replace_axis(axis, 0, (count, size), (stride, dilation))

    def index(self, position: Dim, axis: int = 0) -> View:
        return self.replace_axis(axis, position, (), ())

    def replace_axis(self, axis: int, start: Dim, sizes: Shape, steps: Shape) -> View:
        """Walk one axis from `start` with any number of new axes, each taking `steps` along the old one."""
        stride = self.strides[axis]
        strides = splice(self.strides, axis, *(stride * step for step in steps))
        return View(self.buffer, self.offset + start * stride, splice(self.shape, axis, *sizes), strides)

    def reshape(self, shape: Shape) -> View | None:
        """Return the same elements in another shape, or None if strides cannot express that."""
        if 0 in shape or 0 in self.shape:
            return View(self.buffer, 0, shape, row_major_strides(shape))
        runs = merge_axes([self])[0]
        if len(runs.shape) <= 1:
            step = runs.strides[0] if runs.shape else 0
            return replace(self, shape=shape, strides=tuple(step * stride for stride in row_major_strides(shape)))
        # Each run of evenly spaced elements must be divided among whole axes of the new shape.
        pending = list(zip(runs.shape, runs.strides, strict=True))
        strides: list[Dim] = []
        covered: Dim = 1
        for size in reversed(shape):
            if size != 1 and not pending:
                return None
            strides.append(pending[-1][1] * covered if size != 1 else 0)
            covered *= size
            if pending and covered == pending[-1][0]:
                pending.pop()
                covered = 1
        return None if pending else replace(self, shape=shape, strides=tuple(reversed(strides)))


def merge_axes(views: Sequence[View], start: int = 0, stop: int | None = None) -> list[View]:
    """Views of one shape along the axes `start:stop`, with as few of those axes as all their strides allow."""
    stop = len(views[0].shape) if stop is None else stop
    sizes: list[Dim] = []
    columns: list[list[Dim]] = []
    for axis in range(start, stop):
        size, column = views[0].shape[axis], [view.strides[axis] for view in views]
        if size == 1:
            continue
        if columns and columns[-1] == [stride * size for stride in column]:
            size *= sizes.pop()
            columns.pop()
        sizes.append(size)
        columns.append(column)
    return [
        replace(
            view,
            shape=(*view.shape[:start], *sizes, *view.shape[stop:]),
            strides=(*view.strides[:start], *(column[index] for column in columns), *view.strides[stop:]),
        )
        for index, view in enumerate(views)
    ]
