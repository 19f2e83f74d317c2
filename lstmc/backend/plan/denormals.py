"""Decides which kernels flush denormals to zero, on which many CPUs are a hundred times slower.

A recurrence, a quotient or a comparison can make anything of a denormal, so as a rule they are kept. The exception is a
layer with constant weights and a constant bias: what it would lose is far below the bias's last bit, whatever its
input. That is also where a fading signal stops being tiny, so the kernels after it meet no denormals.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lstmc.backend.plan.formula import Formula
from lstmc.backend.plan.kernels import LoopStep, Product, Step
from lstmc.backend.plan.views import is_at_most
from lstmc.ir import ops
from lstmc.ir.types import BOOL, WIDE_FLOATS

# Changing the mode and changing it back take about 100 cycles, which is too much for a small product at every step.
_LEAST_REPEATED_WORK = 2**17

# These only choose among their operands, as ReLU does, and so make no denormal of their own.
_CHOICES = {ops.LT, ops.LE, ops.SELECT, ops.MAXIMUM, ops.MINIMUM}


def flushing_where_harmless(steps: Sequence[Step], least_work: int = 1) -> tuple[Step, ...]:
    """Mark the products of at least `least_work` whose bias absorbs whatever flushing loses."""

    def marked(step: Step) -> Step:
        if isinstance(step, LoopStep):
            least = least_work if step.lets else _LEAST_REPEATED_WORK  # a loop with `lets` runs once for each chunk
            return replace(step, body=flushing_where_harmless(step.body, least))
        if isinstance(step, Product) and not is_at_most(step.work, least_work - 1) and _is_absorbed(step):
            return replace(step, flushes=True)
        return step

    return tuple(map(marked, steps))


def _is_absorbed(kernel: Product) -> bool:
    """Each term loses at most the smallest normal number times its weight, and as much again in each of two steps."""
    weights = kernel.reads[1].buffer.data
    if kernel.blocks or weights is None or not isinstance(kernel.depth, int):
        return False
    if ((sizes := np.abs(weights)) < np.finfo(np.float32).smallest_normal)[sizes > 0].any():
        return False  # a huge input would make something of a weight that is denormal
    for argument, view in enumerate(kernel.reads[2:], 1):
        bias = view.buffer.data
        if bias is not None and bias.dtype in WIDE_FLOATS and _only_adds_bias(kernel.epilogue, argument):
            limits = np.finfo(bias.dtype)
            loss = float(limits.smallest_normal) * (kernel.depth + len(kernel.reads))
            if loss * (float(sizes.max()) + 2) < float(np.abs(bias).min()) * float(limits.eps) ** 2:
                return True
    return False


def _only_adds_bias(epilogue: Formula, bias: int) -> bool:
    """Whether the other floats are only masked and added up, the bias is added next, and what follows is a choice."""
    if any(dtype not in (*WIDE_FLOATS, BOOL) for dtype in epilogue.arguments):
        return False
    masks = {n for n, dtype in enumerate(epilogue.arguments) if dtype == BOOL}
    terms = set(range(len(epilogue.arguments))) - masks - {bias}  # the values that flushing may change
    exact = set(masks)
    for value, step in enumerate(epilogue.instructions, len(epilogue.arguments)):
        operands = set(step.operands)
        adds_bias = step.op is ops.ADD and bias in operands and operands - {bias} <= terms
        if step.op is ops.CONSTANT:
            is_normal = not 0 < abs(float(step.literal)) < np.finfo(np.float32).smallest_normal
            (exact if is_normal else terms).add(value)
        elif adds_bias or (step.op in _CHOICES and operands <= exact):
            exact.add(value)
        elif (step.op is ops.ADD and operands <= terms) or (step.op is ops.SELECT and step.operands[0] in masks):
            terms.add(value)
        else:
            return False
    return exact.issuperset(epilogue.results)
