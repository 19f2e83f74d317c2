"""Interval analysis: the range of every number that a plan's kernels compute."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lstmc.backend.plan.formula import Formula, Instruction
from lstmc.backend.plan.kernels import Kernel, Map, Product, Reduce
from lstmc.backend.plan.views import Buffer
from lstmc.ir import Op
from lstmc.ir.ops import elementwise as ops
from lstmc.ir.types import BOOL, Array, computation_dtype

_LARGE = 2.0**20


class Range(NamedTuple):
    """The interval in which a value's elements lie.

    `is_explosive` marks a value that can be huge on ordinary data, as an exponential or a quotient can.
    `gap` is the least magnitude in a constant, which the bounds of one with both signs do not show.
    `is_whole` marks an integer, cast or not. A quotient by one, as in a mean over a dynamic size, is taken not to grow.
    """

    low: float = -math.inf
    high: float = math.inf
    is_explosive: bool = False
    gap: float = 0
    is_whole: bool = False

    @classmethod
    def of(cls, array: Array) -> Range:
        values = array.astype(computation_dtype(array.dtype), copy=False)
        low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
        gap = float(np.abs(values).min()) if values.size else 0
        return cls(low, high, max(-low, high) > _LARGE, gap) if low <= high else cls()

    @property
    def least(self) -> float:
        """The least magnitude."""
        return max(self.low, -self.high, 0)

    @property
    def most(self) -> float:
        """The largest magnitude."""
        return max(-self.low, self.high)

    def union(self, other: Range) -> Range:
        return Range(min(self.low, other.low), max(self.high, other.high), self.is_explosive or other.is_explosive)


def ranges_of(kernels: Sequence[Kernel]) -> list[list[Range]]:
    """For each kernel, in the order in which they run, the ranges of its reads and then of its formula's values."""
    known: dict[Buffer, Range] = {}
    found = []
    for kernel in kernels:
        for view in kernel.reads:
            if view.buffer not in known:
                known[view.buffer] = Range() if view.buffer.data is None else Range.of(view.buffer.data)
        reads = [known[view.buffer]._replace(is_whole=view.dtype.kind in "iu") for view in kernel.reads]
        values, results = [], [_unbounded(reads)] * len(kernel.writes)
        if isinstance(kernel, Map | Product):
            formula = kernel.formula if isinstance(kernel, Map) else kernel.epilogue
            values = _evaluate(formula, reads if isinstance(kernel, Map) else [_unbounded(reads[:2]), *reads[2:]])
            results = [values[result] for result in formula.results]
        if isinstance(kernel, Reduce):
            results = [results[0]._replace(low=0 if results[0].low >= 0 else -math.inf, high=math.inf)]
        for view, result in zip(kernel.writes, results, strict=True):
            # A loop may take these anywhere, and one pass sees only its first step.
            is_carried = view.buffer.is_carry or any(view.buffer is read.buffer for read in kernel.reads)
            result = result._replace(is_explosive=False)  # a stored exponential is as a rule a softmax's, and below 1
            known[view.buffer] = Range() if is_carried else result.union(known.get(view.buffer, result))
        found.append([*reads, *values])
    return found


def _evaluate(formula: Formula, arguments: Sequence[Range]) -> list[Range]:
    values = list(arguments[: len(formula.arguments)])
    for step in formula.instructions:
        values.append(_apply(step, [values[operand] for operand in step.operands]))
    return values


def _apply(step: Instruction, operands: Sequence[Range]) -> Range:
    if step.bits:
        return Range.of(step.literal)
    if step.dtype == BOOL:
        return Range(0, 1)
    if step.dtype.kind in "iu" or step.op not in _BOUNDS:
        return Range(is_explosive=step.op is ops.POW or _unbounded(operands).is_explosive)
    is_square = step.op is ops.MUL and step.operands[0] == step.operands[1]
    low, high = _BOUNDS[step.op](*(map(_magnitude, operands) if is_square else operands))
    if not low <= high:
        low, high = -math.inf, math.inf
    has_tiny_divisor = step.op is ops.DIV and operands[1].least < 1 / _LARGE
    if has_tiny_divisor and operands[1].is_whole:
        return Range(-operands[0].most, operands[0].most, operands[0].is_explosive)
    explodes = step.op is ops.EXP or has_tiny_divisor or _unbounded(operands).is_explosive
    is_whole = step.op is ops.CAST and operands[0].is_whole
    return Range(low, high, max(-low, high) > _LARGE and explodes, is_whole=is_whole)


def _unbounded(operands: Sequence[Range]) -> Range:
    return Range(is_explosive=any(operand.is_explosive for operand in operands))


def _magnitude(x: Range) -> Range:
    return Range(x.least, x.most)


def _product(x: Range, y: Range) -> tuple[float, float]:
    corners = [a * b if a and b else 0 for a in x[:2] for b in y[:2]]
    return min(corners), max(corners)


def _quotient(x: Range, y: Range) -> tuple[float, float]:
    return _product(x, Range(1 / y.high, 1 / y.low) if y.least else Range(0 if y.low >= 0 else -math.inf))


def _increasing(function: Callable[[Array], Array]) -> Callable[[Range], tuple[float, float]]:
    def bounds(x: Range) -> tuple[float, float]:
        with np.errstate(all="ignore"):
            low, high = function(np.array(x[:2], float)).tolist()
        return low, high

    return bounds


_BOUNDS: dict[Op, Callable[..., tuple[float, float]]] = {
    ops.ADD: lambda x, y: (x.low + y.low, x.high + y.high),
    ops.SUB: lambda x, y: (x.low - y.high, x.high - y.low),
    ops.MUL: _product,
    ops.DIV: _quotient,
    ops.NEG: lambda x: (-x.high, -x.low),
    ops.ABS: lambda x: (x.least, x.most),
    ops.MAXIMUM: lambda x, y: (max(x.low, y.low), max(x.high, y.high)),
    ops.MINIMUM: lambda x, y: (min(x.low, y.low), min(x.high, y.high)),
    ops.SELECT: lambda _, x, y: x.union(y)[:2],
    ops.SQRT: lambda x: (math.sqrt(max(x.low, 0)), math.sqrt(max(x.high, 0))),
    ops.EXP: _increasing(np.exp),
    ops.SIGMOID: lambda _: (0, 1),
    **dict.fromkeys([ops.TANH, ops.SIN, ops.COS, ops.ERF], lambda _: (-1, 1)),
    **dict.fromkeys([ops.CAST, ops.BARRIER, ops.STOP_GRADIENT], lambda x: x[:2]),
}
