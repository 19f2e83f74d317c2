"""Induction variables: the carries of a loop that count, and the values that follow from them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping

from lstmc.ir import Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import FLOAT32, FLOAT64, INT32, INT64
from lstmc.passes.cleanup.statics import Statics
from lstmc.passes.loops.loop import Loop

# The number of the current step, from 0. It serves proofs, and never enters a module.
STEP = dims.symbol("lstmc_loop_step")


def at_step(size: Dim, step: Dim) -> Dim:
    return dims.substitute(size, {str(STEP): step})


def stride_of(size: Dim) -> Dim | None:
    """Return what each step adds to `size`, if that is always the same."""
    stride = at_step(size, 1) - at_step(size, 0)
    return stride if size == at_step(size, 0) + stride * STEP else None


class StepValues(Statics):
    """Evaluates a body's small values as expressions in `STEP`, given those of its `counters`, for `length` steps."""

    def __init__(
        self, sizes: Sizes, captures: Mapping[Value, Value], counters: Mapping[Value, Dim], length: Dim
    ) -> None:
        super().__init__(sizes, captures, counters, assume=False)
        self._last = length - 1

    def _proves(self, larger: Dim, smaller: Dim) -> bool:
        margin = self._sizes.simplify(larger - smaller)
        shrinks = (stride := stride_of(margin)) is not None and self._sizes.at_least(0, stride)
        return self._sizes.at_least(at_step(margin, self._last) if shrinks else margin, 0)


class Counters:
    """Finds the integer carries to which each step adds a constant. `strides` gives that constant for each.

    `captures` maps the parameters of the functions around the loop to their own outer values, where those are known.
    """

    def __init__(self, loop: Loop, captures: Mapping[Value, Value]) -> None:
        self.loop, sizes = loop, loop.b.sizes
        self.outer = loop.const_params | {x: start for x, start in loop.carries.items() if loop.following[x] is x}
        self._captures = ChainMap(self.outer, dict(captures))
        # A frontend may still limit a size to what a cast keeps exact. A pass may not.
        self.statics = Statics(sizes, self._captures, assume=sizes.unify)
        updates = {carry: self.split(following) for carry, following in loop.following.items()}
        self.strides = {x: n for x, (base, n) in updates.items() if base is x and n and isinstance(n, int)}
        starts = {carry: self.statics.integer(loop.carries[carry]) for carry in self.strides}
        self.closed_forms = {x: start + self.strides[x] * STEP for x, start in starts.items() if start is not None}

    def values(self, length: Dim) -> StepValues:
        return StepValues(self.loop.b.sizes, self._captures, self.closed_forms, length)

    def split(self, value: Value) -> tuple[Value, Dim]:
        """Write one of the body's values as another plus a known offset, looking through reshapes and wide casts."""
        offset: Dim = 0
        while value.type.size == 1 and (node := value.producer) and node.operands:
            first, last = node.operands[0], node.operands[-1]
            if node.op is ops.RESHAPE:
                value = first
            elif first.dtype not in (INT32, INT64):
                break
            elif node.op is ops.CAST and value.dtype in (INT32, INT64, FLOAT32, FLOAT64):
                value = first
            elif node.op in (ops.ADD, ops.SUB) and (amount := self.fixed(last)) is not None:
                value, offset = first, offset + (amount if node.op is ops.ADD else -amount)
            elif node.op is ops.ADD and (amount := self.fixed(first)) is not None:
                value, offset = last, offset + amount
            else:
                break
        return value, offset

    def fixed(self, value: Value) -> Dim | None:
        """Return the integer that `value` holds, if it is known before the loop starts."""
        known = self.statics.integer(value)
        return known if known is not None and self.is_outer(known) else None

    def is_outer(self, size: Dim) -> bool:
        return self.loop.body.found.keys().isdisjoint(dims.symbols(size))
