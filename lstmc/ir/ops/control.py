"""Ops that run a body, and run-time checks."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypeVar

from lstmc.errors import CheckError
from lstmc.ir.emitting.emitter import E
from lstmc.ir.graph import Function, Node, Value, reachable
from lstmc.ir.op import Kind
from lstmc.ir.ops.attributes import primitive
from lstmc.ir.ops.rules import Batch, expect
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import BOOL, Array, TensorType

T = TypeVar("T")

# Exported C code returns these numbers, so they never change. Sizes are checked on entry, not by a node.
ERROR_CODES = {"size": 1, "length": 2, "index": 3, "condition": 4}


def _call_type(sizes: Sizes, *operands: TensorType, body: Function) -> list[TensorType]:
    _expect_plain(body)
    return _body_type(sizes, *operands, body=body)


def _expect_plain(body: Function) -> None:
    """Passes inline these bodies and move their nodes, which would take such a size out of its scope."""
    expect(not body.found, "a size that the data decides can be found only in the main function or in a `while`")


def _body_type(sizes: Sizes, *operands: TensorType, body: Function) -> list[TensorType]:
    expect(len(operands) == len(body.params), f"the body takes {len(body.params)} operands")
    for index, (operand, param) in enumerate(zip(operands, body.params, strict=True)):
        if not sizes.match_types(operand, param.type):
            expect(False, f"the body's parameter {index} is {param.type}, but it is given {operand}")
    return [result.type for result in body.results]


def _batch_call(batch: Batch) -> Sequence[Value]:
    """A fused group becomes a plain call, as its stacked nodes need not make one kernel."""
    op = CALL if batch.node.op is FUSED else batch.node.op
    return batch.b.emit(op, batch.operands, {"body": batch.body(batch.node.attrs["body"], batch.stacked)})


CALL = primitive("call", Kind.STRUCTURE, _call_type, batch=_batch_call)

# It means what a call means, and tells the planner that the body is one kernel.
FUSED = primitive("fused", Kind.STRUCTURE, _call_type, batch=_batch_call)


def loop_type(
    sizes: Sizes, *operands: TensorType, consts: int, carries: int, length: Dim, reverse: bool, body: Function
) -> list[TensorType]:
    fixed = consts + carries
    expect(min(consts, carries) >= 0 and fixed <= len(operands), "consts and carries exceed the operands")
    expect(carries <= len(body.results), f"the body must return the {carries} carries first")
    expect(sizes.assume_at_least(length, 0), f"the length {length} is negative")
    for x in operands[fixed:]:
        expect(x.rank > 0 and sizes.match(x.shape[0], length), f"{x} has no leading axis of {length} steps")
    steps = [x.with_shape(x.shape[1:]) for x in operands[fixed:]]
    results = _body_type(sizes, *operands[:fixed], *steps, body=body)
    for index, (before, after) in enumerate(zip(operands[consts:fixed], results, strict=False)):
        expect(sizes.match_types(before, after), f"carry {index} starts as {before}, but becomes {after}")
    return [*operands[consts:fixed], *(y.with_shape((length, *y.shape)) for y in results[carries:])]


@functools.wraps(loop_type)  # whose signature declares the attributes
def _scan_type(sizes: Sizes, *operands: TensorType, **attrs: Any) -> list[TensorType]:
    _expect_plain(attrs["body"])
    return loop_type(sizes, *operands, **attrs)


def stacked_in_loop(loop: Node, stacked: Sequence[bool]) -> list[bool]:
    """Which parameters of a loop's body the `stacked` ones reach, in this step or a later one."""
    body, fed = loop.attrs["body"], defaultdict(list)
    for result, carry in zip(body.results, split_scan_inputs(loop, body.params)[1], strict=False):
        fed[result].append(carry)
    found = reachable(
        compress(body.params, stacked), lambda x: [*fed[x], *(y for user in body.users[x] for y in user.results)]
    )
    return [param in found for param in body.params]


def loop_operands(batch: Batch, stacked: Sequence[bool]) -> tuple[list[Value], list[Value], list[Value]]:
    """The consts, carries and xs of a loop whose `stacked` parameters have the rows inside the steps."""
    triples = zip(batch.operands, batch.node.operands, stacked, strict=True)
    consts, init, xs = split_scan_inputs(batch.node, [batch.spread(new, old) if s else new for new, old, s in triples])
    stacked_xs = split_scan_inputs(batch.node, stacked)[2]
    return consts, init, [batch.b.swap_axes(x, 0, 1) if s else x for x, s in zip(xs, stacked_xs, strict=True)]


def batch_loop(batch: Batch) -> list[Value]:
    """The rows go inside the steps. A carry is stacked only if a stacked value reaches it, so a counter stays one."""
    b, node, body = batch.b, batch.node, batch.node.attrs["body"]
    stacked = stacked_in_loop(node, batch.stacked)
    (consts, init, xs), stacked_carries = loop_operands(batch, stacked), split_scan_inputs(node, stacked)[1]
    results = b.copy(node, [*consts, *init, *xs], body=batch.body(body, stacked, stacked_carries))
    last, ys = split_scan_outputs(node, list(zip(results, node.results, strict=True)))
    return [*(new for new, _ in last), *(b.swap_axes(new, 0, 1) if new.rank > old.rank else new for new, old in ys)]


# (consts, carries, xs) -> (carries, ys), with a body of (consts, carries, x) -> (carries, y).
# With `reverse` the steps run from last to first; ys[t] still belongs to xs[t].
SCAN = primitive("scan", Kind.STRUCTURE, _scan_type, batch=batch_loop)


def split_scan_inputs(scan: Node, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """Anything that lines up with a scan's operands, or its body's parameters, as (consts, carries, xs)."""
    consts, fixed = scan.attrs["consts"], scan.attrs["consts"] + scan.attrs["carries"]
    return list(items[:consts]), list(items[consts:fixed]), list(items[fixed:])


def split_scan_outputs(scan: Node, items: Sequence[T]) -> tuple[list[T], list[T]]:
    """Anything that lines up with a scan's results, or its body's, as (carries, ys)."""
    return list(items[: scan.attrs["carries"]]), list(items[scan.attrs["carries"] :])


def rebuild_loop(
    b: E, loop: Node, operands: Sequence[Value], fill: Callable[[E, Function, list[Value]], Sequence[Value]]
) -> list[Value]:
    """Emit a loop like `loop`, whose step is `fill(builder, body, arguments)`. The consts reach it as they are."""
    consts, init, xs = split_scan_inputs(loop, operands)

    def step(inner: E, carries: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        return split_scan_outputs(loop, fill(inner, loop.attrs["body"], [*consts, *carries, *rows]))

    finals, ys = b.scan_like(loop, step, init, xs)
    return [*finals, *ys]


def _check_type(sizes: Sizes, condition: TensorType, value: TensorType, code: str, message: str) -> TensorType:
    expect(condition.dtype == BOOL, "the condition must be bool")
    expect(code in ERROR_CODES, f"the code must be one of {', '.join(ERROR_CODES)}")
    return value


def _check(condition: Array, value: Array, code: str, message: str) -> Array:
    if not condition.all():
        raise CheckError(message)
    return value


# Gives its second operand if every element of the first is true.
CHECK = primitive(
    "check",
    Kind.CHECK,
    _check_type,
    _check,
    derivative=lambda back, _: back.cotangent,
    batch=Batch.copied,
    can_fail=True,
)
