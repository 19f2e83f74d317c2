"""`while_loop` and `cond`: Python's own on arrays, and loops that stop under a trace."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from lstmc.errors import Error
from lstmc.frontend.library.control import Branch, conditional
from lstmc.frontend.tracing import trees
from lstmc.frontend.tracing.closures import drawing_nothing
from lstmc.frontend.tracing.control import owned, staged_loop
from lstmc.frontend.tracing.frames import TraceFrame, active, builder, current, entered
from lstmc.frontend.tracing.promotion import common_dtype, converted
from lstmc.frontend.tracing.staging import lift, numeric_array, operation
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Value
from lstmc.ir.types import BOOL
from lstmc.support.arguments import explained, require_functions
from lstmc.support.limits import MAX_SIZE, checked_steps


@explained
def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, *, max_steps: Any = None) -> Any:
    """Run `state = body(state)` as long as `cond(state)`, and give the last state.

    The state is any nesting of arrays, and keeps its structure, shapes and types. If it would take more than
    `max_steps` steps, the call fails. It has no gradient.
    """
    require_functions(cond=cond, body=body)
    limit = max_steps if isinstance(max_steps, Tracer) else checked_steps(max_steps)
    message = f"while_loop has not stopped after max_steps={MAX_SIZE - 1 if limit is None else limit}"
    limit = MAX_SIZE - 1 if limit is None else limit
    if active.frame is None:
        state, structure = trees.map_leaves(owned, init), trees.flatten(init)[1]
        for count in itertools.count():
            if not _is_true(cond(state), "the cond of a while_loop"):
                return state
            if count == limit:
                raise Error(message)
            state = structure.unflatten(map(owned, trees.leaves_like(structure, body(state), "the next state")))

    def with_flags(count: Any, state: Any) -> tuple[Any, ...]:
        wanted = Tracer(_flag(cond(state), "the cond of a while_loop"))
        return wanted & (count < limit), wanted, count, state

    def step(carry: tuple[Any, ...], _: None) -> tuple[Any, None]:
        return with_flags(carry[2] + 1, body(carry[3])), None

    with drawing_nothing("step", body, cond):
        first = with_flags(Tracer(builder().dim(0)), init)
        (_, unfinished, _, state), _ = staged_loop(step, first, None, MAX_SIZE, False, True)
    builder().check((~unfinished).value, unfinished.value, "condition", message)
    return state


@explained
def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands) if predicate else if_false(*operands)`. Only that branch runs.

    Under a trace, the two must give the same structure, shapes and types.
    """
    require_functions(if_true=if_true, if_false=if_false)
    if not isinstance(predicate, Tracer):
        return (if_true if _is_true(predicate, "the predicate of a cond") else if_false)(*operands)
    return _staged(predicate, (if_true, if_false), operands)


@operation
def _staged(predicate: Tracer, functions: tuple[Callable[..., Any], ...], operands: tuple[Any, ...]) -> Any:
    home = current()
    frames, leaves, structure = [TraceFrame(home.builder.nested(), home) for _ in functions], [], None
    for frame, function in zip(frames, functions, strict=True):
        with entered(frame):
            result = function(*trees.map_leaves(lambda x: x.copy() if isinstance(x, Tracer) else x, operands))
            structure = trees.flatten(result)[1] if structure is None else structure
            own = trees.leaves_like(structure, result, "the result of a cond's second branch, like the first's,")
            leaves.append([None if x is None else lift(x, "the result of a branch") for x in own])
    pairs = [pair for pair in zip(*leaves, strict=True) if any(x is not None for x in pair)]
    for first, second in pairs:
        is_alike = None not in (first, second) and home.builder.sizes.match_shapes(first.type.shape, second.type.shape)
        if not is_alike or not (first.weak or second.weak or first.dtype == second.dtype):
            raise Error(f"the branches of a cond give {first} and {second}, but must give the same shape and dtype")
    branches = []
    for side, frame in enumerate(frames):
        with entered(frame) as inner:
            values = [converted(pair[side], common_dtype(pair)) for pair in pairs]
            branches.append(Branch(inner.function(values), inner.captured))
    chosen = conditional(home.builder, _flag(predicate, "the predicate of a cond"), *branches)
    results = (Tracer(value, weak=all(x.weak for x in pair)) for value, pair in zip(chosen, pairs, strict=True))
    assert structure is not None
    return structure.unflatten(None if x is None else next(results) for x in leaves[0])


def _flag(x: Any, what: str) -> Value:
    b, value = builder(), lift(x, what).value
    if not b.sizes.match(value.type.size, 1):
        raise _not_single(what, value.type)
    return b.reshape(b.cast(value, BOOL), ())


def _is_true(x: Any, what: str) -> bool:
    if (array := numeric_array(x, what)).size != 1:
        raise _not_single(what, f"an array of shape {array.shape}")
    return bool(array.item())


def _not_single(what: str, found: object) -> Error:
    return Error(f"{what} must be a single value, but is {found}; reduce it with any or all")
