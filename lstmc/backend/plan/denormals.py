"""Decides which kernels may flush denormals to zero, on which many CPUs are a hundred times slower.

A backward analysis gives every value a tolerance: the absolute error that it can take without moving an output. A
divisor that may be zero has none, a factor has its product's divided by the other factor, and `x + 1` has plenty.
A kernel may flush if all its values tolerate the smallest normal number.

A recurrent layer could flush nothing without two suppositions. In a matrix product, and in a loop around one, factors
that come from the caller are of ordinary size. And a recurrence through tanh does not raise a denormal to significance.
A plan with no tanh and no loop around a product holds no such layer, and nothing is supposed of its inputs.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from lstmc.backend.plan.dots import BFLOAT_DOT, BFLOAT_PAIRS
from lstmc.backend.plan.formula import Formula, Instruction
from lstmc.backend.plan.kernels import (
    Kernel,
    LoopStep,
    Map,
    Product,
    Rank,
    Reduce,
    Scatter,
    Step,
    kernels_in,
    map_kernels,
)
from lstmc.backend.plan.ranges import Range, ranges_of
from lstmc.backend.plan.views import Space, View
from lstmc.ir.ops import REDUCE_PROD
from lstmc.ir.ops import elementwise as ops
from lstmc.ir.types import BOOL, DType, computation_dtype, is_float

# An error that nobody can see: absolute in an output, and relative in a value that stays away from zero.
_NEGLIGIBLE = 1e-16

# A kernel whose tolerance has shrunk this often is in a loop that amplifies without bound.
_MOST_VISITS = 12

_ARITHMETIC = (Product, Reduce, Rank, Scatter)

# Near zero these have a slope of about one at most.
_PASSING = {ops.NEG, ops.ABS, ops.MAXIMUM, ops.MINIMUM, ops.SELECT, ops.CAST, ops.BARRIER, ops.STOP_GRADIENT}
_PASSING |= {ops.SIN, ops.ATAN, ops.ERF, ops.EXPM1, ops.LOG1P}
# These cannot tell a tiny argument from zero.
_ABSORBING = {ops.EXP, ops.SIGMOID, ops.COS, ops.ROUND}


def keeping_denormals(steps: Sequence[Step]) -> tuple[Step, ...]:
    return map_kernels(steps, lambda kernel: replace(_exact(kernel), flushes=False))


def flushing_where_harmless(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Loops and products flush if they may. Other kernels that may do so go on in the mode that they find."""
    sensitive, flushes = _sensitive_kernels(steps), False

    def marked(step: Step) -> Step:
        nonlocal flushes
        if isinstance(step, LoopStep) and any(isinstance(inner, LoopStep) for inner in step.body):
            return replace(step, body=tuple(map(marked, step.body)))
        # Changing the mode costs as much as a small kernel, so an innermost loop has one mode.
        if any(id(kernel) in sensitive for kernel in kernels_in([step])):
            flushes = False
        elif isinstance(step, LoopStep | Product):
            flushes = True
        return map_kernels([step], in_mode)[0]

    def in_mode(kernel: Kernel) -> Kernel:
        kernel = _exact(kernel) if id(kernel) in sensitive else kernel
        return replace(kernel, flushes=flushes) if _computes(kernel) else kernel

    return tuple(map(marked, steps))


def _exact(kernel: Kernel) -> Kernel:
    """Without the one instruction that flushes whatever the mode."""
    return replace(kernel, dot=BFLOAT_PAIRS) if isinstance(kernel, Product) and kernel.dot is BFLOAT_DOT else kernel


def _computes(kernel: Kernel) -> bool:
    return bool(kernel.formula.instructions) if type(kernel) is Map else isinstance(kernel, _ARITHMETIC)


def _with_context(steps: Sequence[Step], near_product: bool = False) -> Iterator[tuple[Kernel, bool]]:
    """Each kernel, and whether a product is in the same loop."""
    for step in steps:
        if isinstance(step, LoopStep):
            yield from _with_context(step.body, not step.lets and any(isinstance(x, Product) for x in step.body))
        else:
            yield step, near_product


def _place(view: View) -> Hashable:
    """A stream feeds outputs back as inputs, so those of one type and size share a tolerance."""
    buffer = view.buffer
    return (buffer.dtype, buffer.size) if buffer.space in (Space.INPUT, Space.OUTPUT) else buffer


def _sensitive_kernels(steps: Sequence[Step]) -> set[int]:
    """The identities of the kernels that must keep denormals."""
    kernels = list(_with_context(steps))
    ranges = ranges_of([kernel for kernel, _ in kernels])
    is_recurrent = any(near_product or _has_tanh(kernel) for kernel, near_product in kernels)
    writers: dict[Hashable, list[int]] = defaultdict(list)
    for position, (kernel, _) in enumerate(kernels):
        for view in kernel.writes:
            writers[_place(view)].append(position)

    tolerances: dict[Hashable, float] = defaultdict(lambda: _NEGLIGIBLE)
    sensitive: set[int] = set()
    visits: Counter[int] = Counter()
    waiting, queue = set(range(len(kernels))), list(range(1 - len(kernels), 1))
    while queue:
        waiting.remove(position := -heapq.heappop(queue))
        kernel, near_product = kernels[position]
        visits[position] += 1
        written = [tolerances[_place(view)] * (visits[position] <= _MOST_VISITS) for view in kernel.writes]
        read, inner = _through_kernel(kernel, written, ranges[position], near_product, is_recurrent)
        if _computes(kernel) and any(tolerance < _smallest_normal(dtype) for tolerance, dtype in inner):
            sensitive.add(id(kernel))
        for view, tolerance in zip(kernel.reads, read, strict=True):
            if is_float(view.dtype) and tolerance < tolerances[_place(view)]:
                tolerances[_place(view)] = tolerance
                for writer in set(writers[_place(view)]) - waiting:
                    waiting.add(writer)
                    heapq.heappush(queue, -writer)
    return sensitive


def _has_tanh(kernel: Kernel) -> bool:
    formula = kernel.epilogue if isinstance(kernel, Product) else kernel.formula if isinstance(kernel, Map) else None
    return formula is not None and any(step.op is ops.TANH for step in formula.instructions)


def _smallest_normal(dtype: DType) -> float:
    return float(np.finfo(computation_dtype(dtype)).smallest_normal) if is_float(dtype) else 0


def _through_kernel(
    kernel: Kernel, written: Sequence[float], ranges: Sequence[Range], near_product: bool, is_recurrent: bool
) -> tuple[list[float], list[tuple[float, DType]]]:
    """The tolerances of its reads, and those of all the values that it holds, with their types."""
    operands, values = ranges[: len(kernel.reads)], ranges[len(kernel.reads) :]
    if isinstance(kernel, Product):
        inner = _through_formula(kernel.epilogue, written, values, near_product)
        depth, extras = kernel.depth if isinstance(kernel.depth, int) else 1, inner[1 : len(kernel.epilogue.arguments)]
        is_constant = [view.buffer.data is not None for view in kernel.reads]
        gains = (
            _gain(operands[n], is_ordinary=is_recurrent or is_constant[1 - n]) * (depth if is_constant[n] else 1)
            for n in (1, 0)
        )
        read = [*(inner[0] / max(gain, 1) for gain in gains), *extras]
        read += [math.inf] * (len(kernel.reads) - len(read))
        dtypes = [*(view.dtype for view in kernel.reads), *kernel.epilogue.dtypes]
        return read, list(zip([*read, *inner], dtypes, strict=True))
    if isinstance(kernel, Map):
        is_product = isinstance(kernel, Reduce) and kernel.op is REDUCE_PROD
        inner = _through_formula(kernel.formula, [0] if is_product else written, values, near_product)
        return inner[: len(kernel.reads)], list(zip(inner, kernel.formula.dtypes, strict=True))
    read = [0 if isinstance(kernel, Rank) else min(written, default=_NEGLIGIBLE)] * len(kernel.reads)
    return read, list(zip(read, (view.dtype for view in kernel.reads), strict=True))


def _through_formula(
    formula: Formula, written: Sequence[float], ranges: Sequence[Range], near_product: bool
) -> list[float]:
    """The tolerance of each numbered value."""
    tolerances, dtypes = [math.inf] * len(ranges), formula.dtypes

    def limit(value: int, tolerance: float) -> None:
        tolerances[value] = min(tolerances[value], max(tolerance, ranges[value].least * _NEGLIGIBLE))

    for result, tolerance in zip(formula.results, written, strict=True):
        limit(result, 0 if dtypes[result] == BOOL else tolerance)
    for value, step in reversed(list(enumerate(formula.instructions, len(formula.arguments)))):
        others = [ranges[operand] for operand in reversed(step.operands)]
        for place, (operand, other) in enumerate(zip(step.operands, others, strict=True)):
            tolerance = _of_operand(step, place, min(tolerances[value], _NEGLIGIBLE), other, near_product)
            is_jump = dtypes[operand] == BOOL and not (step.op is ops.SELECT and _is_continuous(step, formula, ranges))
            limit(operand, 0 if is_jump else tolerance)
    return tolerances


def _is_continuous(select: Instruction, formula: Formula, ranges: Sequence[Range]) -> bool:
    """Whether it tests the sign of a value with which both of its choices vanish, as ReLU and ELU do."""
    steps = dict(enumerate(formula.instructions, len(formula.arguments)))
    test = steps.get(select.operands[0])
    tested = [x for x in test.operands if ranges[x].most] if test and test.op in (ops.LT, ops.LE) else []

    def vanishes(value: int) -> bool:
        step = steps.get(value)
        is_kept = step is not None and step.op in (ops.MUL, ops.EXPM1) and any(map(vanishes, step.operands))
        return value in tested or ranges[value].most == 0 or is_kept

    return len(tested) == 1 and all(map(vanishes, select.operands[1:]))


def _of_operand(step: Instruction, place: int, tolerance: float, other: Range, near_product: bool) -> float:
    """What an operand tolerates, given what the result does and the range of a binary op's other operand."""
    if step.op in (ops.ADD, ops.SUB, ops.LT, ops.LE):
        return max(tolerance, max(other.least, other.gap) * _NEGLIGIBLE)
    if step.op in _ABSORBING or step.dtype.kind in "iu":
        return _NEGLIGIBLE
    if len(step.operands) == 2 and step.operands[0] == step.operands[1] and step.op in (ops.MUL, ops.EQ):
        return max(tolerance, _smallest_normal(step.dtype) * 2**24)  # the square of anything near that is zero
    if step.dtype == BOOL:
        return 0 if step.op is ops.CAST else other.least * _NEGLIGIBLE
    if step.op is ops.MUL:
        return tolerance / max(_gain(other, is_ordinary=near_product), 1)
    if step.op is ops.DIV and place == 0:
        return tolerance * min(other.least, 1)
    if step.op is ops.TANH and tolerance > _NEGLIGIBLE * 2**-24:
        return _NEGLIGIBLE
    return tolerance if step.op in _PASSING or step.op is ops.TANH else 0


def _gain(factor: Range, *, is_ordinary: bool) -> float:
    return 1 if is_ordinary and factor.most == math.inf and not factor.is_explosive else factor.most
