"""The steps of a plan: kernels, and loops over them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import ClassVar, Self, TypeAlias

from lstmc.backend.plan.dots import MULTIPLY_ADD, Dot
from lstmc.backend.plan.formula import Formula
from lstmc.backend.plan.views import Buffer, Space, View, local_symbol
from lstmc.ir import Node, Op
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.ir.types import DType


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One loop nest. Unless a subclass says otherwise, all its views have the shape of that nest."""

    reads: tuple[View, ...]
    writes: tuple[View, ...] = ()
    origin: str = field(default="", compare=False)
    node: Node | None = field(default=None, compare=False)  # the node of the plan's module that it was made for
    shared: bool = False  # whether threads may divide it, when `work` is large enough
    flushes: bool = field(default=False, compare=False)  # denormals to zero

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    @property
    def views(self) -> tuple[View, ...]:
        return self.reads + self.writes

    @property
    def shape(self) -> Shape:
        return self.views[-1].shape

    @property
    def work(self) -> Dim:
        """Roughly, arithmetic and memory operations on single elements."""
        return dims.product(self.shape) * len(self.views)

    @property
    def flops(self) -> Dim:
        return 0

    @property
    def moved_bytes(self) -> Dim:
        """What it reads and writes. An axis along which a view repeats its elements counts once."""
        sizes = (dims.product(n for n, step in zip(x.shape, x.strides, strict=True) if step != 0) for x in self.views)
        return dims.total(size * view.dtype.itemsize for size, view in zip(sizes, self.views, strict=True))

    @property
    def row_views(self) -> Sequence[int]:
        """Which views to slice along axis 0 to do part of the work. Empty if it cannot be divided so."""
        return ()

    @property
    def scalars(self) -> Shape:
        """The dimensions that its code needs, other than the shapes and strides of its views."""
        return ()

    def with_views(self, views: Sequence[View]) -> Self:
        return replace(self, reads=tuple(views[: len(self.reads)]), writes=tuple(views[len(self.reads) :]))

    def with_rows(self, change: Callable[[View], View]) -> Self:
        """Apply `change` to each of the `row_views`."""
        return self.with_views([change(view) if n in self.row_views else view for n, view in enumerate(self.views)])

    def detached(self) -> Self:
        """Return the kernel without its buffers and offsets. Kernels that are equal in this form share their code."""
        return self.with_views([View(_stand_in(v.buffer.space, v.dtype), 0, v.shape, v.strides) for v in self.views])


@dataclass(frozen=True, kw_only=True)
class Map(Kernel):
    """writes = formula(reads), element by element. It may write a view that it reads."""

    formula: Formula
    lanes: int = 1
    interleaved: tuple[tuple[int, int], ...] = ()  # pairs of writes whose elements alternate, and are stored together
    in_place: bool = False  # whether it writes a buffer that it reads, and so must compute each element only once
    row_mask: int | None = None  # the read, constant along each row, that leaves little to compute where it is false

    @property
    def kind(self) -> str:
        return "copy" if type(self) is Map and not self.formula.operations else super().kind

    @property
    def work(self) -> Dim:
        return dims.product(self.shape) * (len(self.views) + self.formula.cost)

    @property
    def flops(self) -> Dim:
        return dims.product(self.shape) * len(self.formula.operations)

    @property
    def row_views(self) -> Sequence[int]:
        return range(len(self.views)) if self.shape else ()


@dataclass(frozen=True, kw_only=True)
class Reduce(Map):
    """Folds formula(reads) over the axes after the first `kept`. The one write has stride zero along those."""

    op: Op
    kept: int
    accumulator: DType
    vector_axis: int = -1
    tile: tuple[int, int] | None = None  # a kept axis, and how many of its results share each vector that is loaded

    @property
    def flops(self) -> Dim:
        return dims.product(self.shape) * (len(self.formula.operations) + 1)

    @property
    def row_views(self) -> Sequence[int]:
        return range(len(self.views)) if self.kept else ()


@dataclass(frozen=True, kw_only=True)
class Transpose(Kernel):
    """A copy whose source is dense along the last axis but one, and whose destination is dense along the last."""

    BAND: ClassVar[int] = 16  # elements of each source row taken at a time: a cache line of float32

    paired: bool = False  # whether a further axis of 2, as of complex numbers, is dense in both and moves as a whole

    @property
    def work(self) -> Dim:
        return 8 * dims.product(self.shape)


@dataclass(frozen=True)
class Tiling:
    """Register tiles of `vectors` by any of `heights` rows, for a product of at most `most_rows` rows."""

    heights: tuple[int, ...]
    vectors: int
    most_rows: int | None = None


@dataclass(frozen=True)
class Blocks:
    """The grain of pruned weights, in columns and values of k, and the share of the matrix that is stored."""

    width: int
    depth: int
    kept: float = field(compare=False)


@dataclass(frozen=True, kw_only=True)
class Product(Kernel):
    """writes = epilogue(left x right, *extras), where reads = (left, right, *extras).

    left is [*rows, K]. `products.py` turns right from [K, N] into panels that are read in order: [panels, K, width], or
    one of the forms in `packing.py`. The other views are [*rows, N]. Each sum runs through K in order whatever the
    tile, in blocks that K alone decides, so no bit of the result depends on the number of rows or of threads.

    With pruned floats, the last read counts the NaNs and infinities in each row of left.
    """

    epilogue: Formula
    lanes: int = 1
    dot: Dot = MULTIPLY_ADD
    blocks: Blocks | None = None
    interleaved: bool = False  # whether each two vectors of a bfloat16 panel alternate, so that one load gives both
    tilings: tuple[Tiling, ...] = ()  # the first that admits the number of rows is used
    block_rows: Dim = 0  # how many rows of `left` stay in cache while the panels pass over them
    sweep: Dim = 0  # when odd, panels go last to first, starting with those that the last step left in cache
    prefetch: bool = False  # whether a tile asks for its own weights a few steps of k ahead
    prefetch_strips: bool = False  # whether the tiles of one strip of columns ask for the weights of the next
    row_mask: int | None = None  # the epilogue's argument, constant along each row, that discards its sums if false
    share_rows: bool = False  # threads divide the rows if there are enough, and otherwise the columns

    @property
    def rows(self) -> Dim:
        return dims.product(self.shape[:-1])

    @property
    def depth(self) -> Dim:
        return self.reads[0].shape[-1]

    @property
    def panel_vectors(self) -> int:
        elements = self.reads[1].shape[-1]
        assert isinstance(elements, int)
        return elements // self.dot.depth // self.lanes

    @property
    def weight_count(self) -> Dim:
        return self.reads[1].size if self.blocks else self.depth * self.shape[-1]

    @property
    def weight_bytes(self) -> Dim:
        return self.weight_count * self.reads[1].dtype.itemsize

    @property
    def work(self) -> Dim:
        # Loading a weight from beyond L1 takes about as long as using it on two more rows.
        return (self.rows + 2) * (self.weight_count // self.dot.depth)

    @property
    def flops(self) -> Dim:
        return 2 * self.rows * self.weight_count

    @property
    def row_views(self) -> Sequence[int]:
        return [0, *range(2, len(self.views))] if len(self.shape) > 1 else ()

    @property
    def scalars(self) -> Shape:
        return self.block_rows, self.sweep


@dataclass(frozen=True, kw_only=True)
class Indexed(Kernel):
    """reads[0] holds indices, each of which moves one view by `stride` elements if it is below `extent`."""

    extent: Dim
    stride: Dim
    lanes: int = 1

    @property
    def scalars(self) -> Shape:
        return self.extent, self.stride

    @property
    def row_views(self) -> Sequence[int]:
        return range(len(self.views)) if self.shape else ()


@dataclass(frozen=True, kw_only=True)
class Gather(Indexed):
    """writes[0] = reads[1], moved; or zero."""


@dataclass(frozen=True, kw_only=True)
class Scatter(Indexed):
    """writes[0], moved, is set to reads[1] or increased by it."""

    add: bool


@dataclass(frozen=True, kw_only=True)
class Check(Kernel):
    """Ends the call unless all of reads[0] is true."""

    failure: int = field(compare=False)  # what the entry then returns


@dataclass(frozen=True, kw_only=True)
class Stop(Check):
    """The first step of a loop's body. It ends the loop, and not the call."""

    failure: int = field(default=0, compare=False)


@dataclass(frozen=True, kw_only=True)
class Bind(Check):
    """Gives `symbol`, if any, the value of reads[0] in the steps that follow. No margin may then be negative."""

    symbol: str | None
    size: Dim  # what that value must be
    margins: Shape


@dataclass(frozen=True, kw_only=True)
class Rank(Kernel):
    """writes[0] = the indices of the first elements of each row of reads[0], in sorted order.

    If it `sorts`, it orders the whole row, and the rows of writes[0] are dense and padded to a multiple of `LANES`.
    """

    LANES: ClassVar[int] = 8

    largest: bool
    sorts: bool = False

    @property
    def work(self) -> Dim:
        return 8 * dims.product(self.reads[0].shape)

    @property
    def row_views(self) -> Sequence[int]:
        return (0, 1) if len(self.shape) > 1 else ()


@dataclass(frozen=True)
class LoopStep:
    """Runs `body` with `index` at each of `count` values from `start`, and each of `lets` bound to its value.

    Where `threads` is not 1, the passes are independent, and that many threads share them if `work` is enough
    to wake them for. Such a loop may use the symbol `THREADS`, the number that do.
    """

    index: Dim
    count: Dim
    body: tuple[Step, ...]
    reverse: bool = False
    start: Dim = 0
    lets: tuple[tuple[Dim, Dim], ...] = ()
    threads: Dim = 1
    work: Dim = 0
    may_share_kernels: bool = True  # False where threads gain only by sharing the loop itself

    @property
    def stops(self) -> bool:
        return any(isinstance(step, Stop) for step in self.body[:1])


Step: TypeAlias = Kernel | LoopStep

THREADS = local_symbol("threads")


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Yield the steps at every depth, each loop before its body."""
    for step in steps:
        yield step
        if isinstance(step, LoopStep):
            yield from walk(step.body)


def kernels_in(steps: Sequence[Step]) -> Iterator[Kernel]:
    return (step for step in walk(steps) if isinstance(step, Kernel))


def uses_threads(steps: Sequence[Step]) -> bool:
    return any(step.threads != 1 if isinstance(step, LoopStep) else step.shared for step in walk(steps))


def map_kernels(steps: Sequence[Step], change: Callable[[Kernel], Kernel]) -> tuple[Step, ...]:
    return tuple(
        replace(step, body=map_kernels(step.body, change)) if isinstance(step, LoopStep) else change(step)
        for step in steps
    )


def map_views(steps: Sequence[Step], change: Callable[[View], View]) -> tuple[Step, ...]:
    return map_kernels(steps, lambda kernel: kernel.with_views([change(view) for view in kernel.views]))


def copy(source: View, destination: View, origin: str) -> Map:
    formula = Formula.conversion(source.dtype, destination.dtype)
    source = source.broadcast(destination.shape) if source.shape != destination.shape else source
    return Map(reads=(source,), writes=(destination,), formula=formula, origin=origin)


def reduction(
    op: Op, formula: Formula, reads: tuple[View, ...], result: View, terms: Shape, dtype: DType, origin: str
) -> Reduce:
    """The reads have the axes of `result`, and then those of the `terms` that are folded in the type `dtype`."""
    writes = (replace(result, shape=result.shape + terms, strides=result.strides + (0,) * len(terms)),)
    kept = len(result.shape)
    return Reduce(reads=reads, writes=writes, formula=formula, op=op, kept=kept, accumulator=dtype, origin=origin)


def gather(table: View, indices: View, axis: int, result: View, origin: str) -> Gather:
    extent, stride = table.shape[axis], table.strides[axis]
    return Gather(reads=_indexed(table, indices, axis), writes=(result,), extent=extent, stride=stride, origin=origin)


def scatter(table: View, indices: View, updates: View, node: Node) -> Scatter:
    indices, moved = _indexed(table, indices, axis := node.attrs["axis"])
    extent, stride, add = table.shape[axis], table.strides[axis], node.attrs["add"]
    return Scatter(reads=(indices, updates), writes=(moved,), extent=extent, stride=stride, add=add, origin=node.origin)


def _indexed(table: View, indices: View, axis: int) -> tuple[View, View]:
    """The indices, and the table at index zero, in the shape of what is selected."""
    moved = table.replace_axis(axis, 0, indices.shape, (0,) * len(indices.shape))
    strides = (0,) * axis + indices.strides + (0,) * (len(table.shape) - axis - 1)
    return replace(indices, shape=moved.shape, strides=strides), moved


@cache
def _stand_in(space: Space, dtype: DType) -> Buffer:
    return Buffer(space, dtype) if space in (Space.COUNTER, Space.WORKSPACE) else _stand_in(Space.WORKSPACE, dtype)
