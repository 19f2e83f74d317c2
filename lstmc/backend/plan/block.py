"""The steps of one function while they are being planned."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from lstmc.backend.plan.kernels import LoopStep, Reduce, Step, copy
from lstmc.backend.plan.views import Buffer, Space, View, local_symbol
from lstmc.ir import Node
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.ir.types import DType


@dataclass
class Block:
    """The main function, or the body of a loop of `count` steps within `parent`."""

    parent: Block | None = None
    count: Dim = 1
    invariants: set[Buffer] = field(default_factory=set)  # filled before the loop starts
    steps: list[Step] = field(default_factory=list)
    temporaries: set[Buffer] = field(default_factory=set)  # seen by no step outside this block
    found: set[str] = field(default_factory=set)  # the symbols that its own steps bind
    packed: dict[Hashable, View] = field(default_factory=dict)
    node: Node | None = None  # in the root block, the node that is being lowered, at whatever depth

    @property
    def lineage(self) -> list[Block]:
        """The loops that this block is in, outermost first, ending with itself."""
        return [*self.parent.lineage, self] if self.parent else []

    @property
    def root(self) -> Block:
        return self.parent.root if self.parent else self

    @property
    def index(self) -> Dim:
        return local_symbol(f"t{len(self.lineage)}") if self.parent else 0

    def add(self, step: Step) -> None:
        """Adds a step unless it has nothing to store. A reduction over no elements still has a result."""
        if isinstance(step, LoopStep):
            self.steps += [step] if step.count != 0 and step.body else []
        elif 0 not in step.shape[: step.kept if isinstance(step, Reduce) else None]:
            self.steps.append(replace(step, node=self.root.node))

    def as_loop(self, *, reverse: bool = False) -> LoopStep:
        work = self.count * dims.total(step.work for step in self.steps)
        return LoopStep(self.index, self.count, tuple(self.steps), reverse, work=work)

    def temporary(self, shape: Shape, dtype: DType, *, is_carry: bool = False) -> View:
        buffer = Buffer(Space.WORKSPACE, dtype, dims.product(shape), is_carry=is_carry)
        self.temporaries.add(buffer)
        return buffer.whole(shape)

    def dense_copy(self, view: View, origin: str, dtype: DType | None = None) -> View:
        result = self.temporary(view.shape, view.dtype if dtype is None else dtype)
        self.add(copy(view, result, origin))
        return result

    def outermost_for(self, view: View) -> Block:
        """The outermost block in which `view` already has the value that it has here."""
        block, used = self, view.symbols
        while block.parent and view.buffer in block.invariants and used.isdisjoint([str(block.index), *block.found]):
            block = block.parent
        return block
