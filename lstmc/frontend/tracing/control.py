"""`scan`: a Python loop on arrays, and one loop node under a trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.tracing import trees
from lstmc.frontend.tracing.closures import drawing_nothing
from lstmc.frontend.tracing.frames import TraceFrame, active, builder, current, entered
from lstmc.frontend.tracing.promotion import common_dtype, converted
from lstmc.frontend.tracing.staging import dimension, is_number, lift, numeric_array, operation
from lstmc.frontend.tracing.tracer import Tracer, traced_like
from lstmc.frontend.tracing.trees import Template
from lstmc.frontend.tracing.updates import EagerArray
from lstmc.ir import Builder, TensorType, Value
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import BFLOAT16, FLOAT32, INT64, Array, DType
from lstmc.support.arguments import explained, require_functions

Step: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]


@explained
def scan(step: Step, init: Any, xs: Any = None, *, length: Any = None, reverse: bool = False) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` over the leading axis of `xs`. Gives the last carry, and every y stacked.

    The carry, `xs` and y are any nesting of arrays and None. The carry must keep its structure, shapes and types,
    though a Python number in `init` takes the type that the step gives it. Without `xs`, give `length`. With
    `reverse` the steps run from last to first, and `ys[t]` still belongs to `xs[t]`.
    """
    require_functions(step=step)
    if active.frame is None:
        leaves, template = trees.partition(xs)
        arrays = [numeric_array(x, "a leaf of xs") for x in leaves]
        steps = _step_count(Builder(), list(map(TensorType.of, arrays)), length)
        # Without a step to run, only tracing can tell the types of the results.
        if isinstance(steps, int) and steps > 0:
            return _loop(step, init, template, arrays, range(steps)[:: -1 if reverse else 1])
    with drawing_nothing("step", step):
        return staged_loop(step, init, xs, length, bool(reverse), False)  # type: ignore[no-any-return]


def _step_count(b: Builder, xs: Sequence[TensorType], length: Any) -> Dim:
    if any(x.rank == 0 for x in xs):
        raise Error(
            "scan runs over the leading axis of each leaf of xs, but one is a scalar; pass an array, not a list"
        )
    counts = [*([] if length is None else [dimension(length, "the length of a scan")]), *(x.shape[0] for x in xs)]
    if not counts:
        raise Error("scan needs `xs` to run over, or a `length`")
    if not all(b.sizes.match(counts[0], count) for count in counts):
        raise Error(f"scan is given different numbers of steps: {', '.join(map(str, counts))}")
    return counts[0]


def _take_step(step: Step, template: Template, carries: Sequence[Any], x: Any) -> tuple[list[Any], Any]:
    result = step(template.filled(carries), x)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise Error("the step of a scan must return a pair (carry, y); y may be None")
    following = trees.leaves_like(template.structure, result[0], "the carry that the step of a scan returns")
    if [place for place, leaf in enumerate(following) if leaf is not None] != template.places:
        raise Error("the carry of a scan must be None in the same places before and after a step")
    return template.at_holes(following), result[1]


def _is_rounded_back(before: DType, after: DType) -> bool:
    """`@` turns bfloat16 into float32, so a cell in bfloat16 could otherwise not be written with it."""
    return before == BFLOAT16 and after == FLOAT32


def _carry_error(before: TensorType, after: TensorType) -> Error:
    return Error(
        f"a carry of a scan starts as {before}, but the step returns {after}; "
        "give the initial carry the shape and dtype that the step returns"
    )


def owned(leaf: Any) -> Any:
    """A step may write to what it is given, as `h += x` does."""
    return leaf if leaf is None or is_number(leaf) else numeric_array(leaf, "a carry").copy().view(EagerArray)


def _loop(step: Step, init: Any, x_template: Template, xs: Sequence[Array], order: range) -> tuple[Any, Any]:
    def settled(before: Any, after: Any) -> Any:
        old, new = TensorType.of(np.asarray(before)), TensorType.of(numeric_array(after, "a carry"))
        adapts = is_number(before) or is_number(after) or _is_rounded_back(old.dtype, new.dtype)
        if old.shape != new.shape or (old.dtype != new.dtype and not adapts):
            raise _carry_error(old, new)
        return owned(after if is_number(before) else np.asarray(after, old.dtype))

    leaves, template = trees.partition(init)
    carries = [owned(leaf) for leaf in leaves]
    outputs = []
    for index in order:
        following, y = _take_step(step, template, carries, x_template.filled(x[index, ...].copy() for x in xs))
        carries = list(map(settled, carries, following))
        outputs.append(trees.map_leaves(owned, y))
    y_structure = trees.flatten(outputs[0])[1]
    rows = [trees.leaves_like(y_structure, y, "the y of every step") for y in outputs[:: order.step]]
    return template.filled(carries), y_structure.unflatten(map(_stacked, zip(*rows, strict=True)))


def _stacked(rows: Sequence[Any]) -> Array | None:
    if len({None if row is None else np.shape(row) for row in rows}) > 1:
        raise Error("the y of a scan must have the same shape at every step")
    # A y that echoes a carry is a Python number until the carry has met an array.
    return None if rows[0] is None else np.array(rows, np.result_type(*{type(r): r for r in rows}.values()))


class _Retrace(Exception):
    """A Python number in the carry has taken another type, or is no counter, so the step must be traced again."""


@operation
def staged_loop(step: Step, init: Any, xs: Any, length: Any, reverse: bool, stops: bool) -> tuple[Any, Any]:
    (leaves, template), (x_leaves, x_template) = trees.partition(init), trees.partition(xs)
    carries, sequences = [lift(x, "a carry") for x in leaves], [lift(x, "a leaf of xs") for x in x_leaves]
    steps = _step_count(builder(), [x.type for x in sequences], length)
    outer, y_tree = current(), None
    counters = {place for place, x in enumerate(carries) if x.weak and x.dtype == INT64 and outer.is_count(x.value)}

    def body(b: Builder, state: list[Value], inputs: list[Value]) -> tuple[list[Value], list[Value]]:
        nonlocal y_tree
        with entered(TraceFrame(b, outer, repeats=True)):
            outer.root.counts.update(state[place] for place in counters)
            x = x_template.filled(map(Tracer, inputs))
            following, y_tree = _take_step(step, template, traced_like(state, carries), x)
            results = [lift(leaf, "a carry") for leaf in following]
            ys = [lift(leaf, "the y of a scan").value for leaf in trees.partition(y_tree)[0]]
            others = {place for place in counters if not (results[place].weak and outer.is_count(results[place].value))}
            counters.difference_update(others)
            if others or any(map(_changes_type, carries, results)):
                raise _Retrace(results)
            return list(map(_matched, carries, results)), ys

    while True:
        try:
            start, rows = ([x.value for x in tracers] for tracers in (carries, sequences))
            last, ys = builder().scan(body, start, rows, length=steps, reverse=reverse, stops=stops)
            break
        except _Retrace as retrace:
            # Each round moves a carry from bool to integer to float, from weak to strong, or out of the counters.
            carries = list(map(_widened, carries, retrace.args[0]))
    return template.filled(traced_like(last, carries)), trees.partition(y_tree)[1].filled(ys)


def _changes_type(before: Tracer, after: Tracer) -> bool:
    return before.weak and (not after.weak or common_dtype([before, after]) != before.dtype)


def _widened(before: Tracer, after: Tracer) -> Tracer:
    if not _changes_type(before, after):
        return before
    return Tracer(converted(before, common_dtype([before, after]) if after.weak else after.dtype), weak=after.weak)


def _matched(before: Tracer, after: Tracer) -> Value:
    value = converted(after, before.dtype) if after.weak or _is_rounded_back(before.dtype, after.dtype) else after.value
    if not builder().sizes.match_types(before.type, value.type):
        raise _carry_error(before.type, after.type)
    return value
