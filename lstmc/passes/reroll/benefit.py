"""Whether a run is better off as a loop."""

from __future__ import annotations

import math

from lstmc.ir import Kind, Value, ops
from lstmc.passes.reroll.runs import Run
from lstmc.support.limits import MAX_RANK, MAX_TENSOR_BYTES

# A few layers with weights of their own run best as they are, each specialised to its constants.
_LARGE_WEIGHTS_BYTES = 64 * 1024
_FEWEST_STEPS_WITH_LARGE_WEIGHTS = 8

# Steps that are independent, or that hold loops already, are rolled only to keep the code small.
_MANY_STEPS = 16

# Without a product, a short chain fuses into one kernel, which no loop would beat.
_FEWEST_LIGHT_NODES = 24

# A formula of this many nodes is a few kernels, which still compile quickly.
_LONGEST_FORMULA = 200

# From this size, as in an optimiser's update of each parameter, every step is better as a fused kernel of its own.
_LARGE_OPERAND_BYTES = 1024

# A stack holds a copy for each step, even of a value that several steps shared.
_MOST_REPEATED_BYTES = 1024 * 1024


def is_worth_rolling(run: Run, *, in_loop: bool) -> bool:
    return not objection(run, in_loop=in_loop)


def objection(run: Run, *, in_loop: bool) -> str:
    """Why the run should stay as it is; empty if it should not.

    In a loop, even small layers stay as they are, since `fission` must see each one's recurrence.
    """
    bodies = [node.body for node in run.first_step if node.body]
    inner_nodes = [*run.first_step, *(node for body in bodies for node in body.walk())]
    is_light = not bodies and not any(node.op.kind is Kind.CONTRACTION for node in inner_nodes)
    if is_light and run.period * run.steps < _FEWEST_LIGHT_NODES:
        return "so few elementwise ops fuse into one kernel"

    columns = [column for offset in range(run.period) for column in run.columns(offset) if not run.is_local(column)]
    carried = [column[0] for column in columns if not run.is_outer(column)]
    varying = [(column, count) for column in columns if run.is_outer(column) and (count := run.distinct(column)) > 1]
    if run.steps < _MANY_STEPS and (not carried or (varying and any(node.op in ops.LOOPS for node in inner_nodes))):
        return f"independent steps, and layers that are loops, are rolled only from {_MANY_STEPS}"

    if is_light and any(_is_costly_to_stack(run, column) for column, _ in varying):
        return "copying these arrays into a stack would take longer than the elementwise work on them"

    if _is_one_formula(run, [column[0] for column, _ in varying]):
        return "steps that differ only in scalars fuse, where a loop would pass over their arrays in each step"

    state_bytes = max(map(_bytes, carried), default=0)
    weights = [
        column[0]
        for column, _ in varying
        if run.sequence.traces[column[0]].root.constant is not None or _bytes(column[0]) > state_bytes
    ]
    has_large_weights = sum(map(_bytes, weights)) > (0 if in_loop else _LARGE_WEIGHTS_BYTES)
    if run.steps < _FEWEST_STEPS_WITH_LARGE_WEIGHTS and has_large_weights:
        return f"steps with large weights of their own are rolled only from {_FEWEST_STEPS_WITH_LARGE_WEIGHTS}"
    if sum((run.steps - count) * _bytes(column[0]) for column, count in varying) > _MOST_REPEATED_BYTES:
        return "a loop would need many copies of values that the steps share"
    return "" if can_roll(run) else "the values of all steps together would be too large"


def _is_one_formula(run: Run, varying: list[Value]) -> bool:
    """Whether the steps are a fairly short formula on large arrays, as the terms of a polynomial are."""
    is_elementwise = all(node.op.kind is Kind.ELEMENTWISE for node in run.first_step)
    if not is_elementwise or run.period * run.steps > _LONGEST_FORMULA or any(x.rank for x in varying):
        return False
    return any(not node.result.type.is_static or _bytes(node.result) >= _LARGE_OPERAND_BYTES for node in run.first_step)


def _is_costly_to_stack(run: Run, column: tuple[Value, ...]) -> bool:
    """Constants are stacked while compiling, and the slices of one array lie in a stack already."""
    roots = {run.sequence.traces[value].root for value in column}
    return len(roots) > 1 and _bytes(column[0]) >= _LARGE_OPERAND_BYTES and any(x.constant is None for x in roots)


def can_roll(run: Run) -> bool:
    results = [result for node in run.first_step for result in node.results]
    columns = (column for offset in range(run.period) for column in run.columns(offset))
    varying = [column[0] for column in columns if run.is_outer(column) and run.distinct(column) > 1]
    return all(can_stack(value, run.steps) for value in [*results, *varying])


def can_stack(value: Value, steps: int) -> bool:
    return value.rank < MAX_RANK and steps * _bytes(value) <= MAX_TENSOR_BYTES


def _bytes(value: Value) -> int:
    """With one for each size that is symbolic or zero."""
    return math.prod(size for size in value.shape if isinstance(size, int) and size) * value.dtype.itemsize
