"""A loop that can stop, and a size that the data decides."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

from lstmc.errors import CheckError, IRError
from lstmc.ir.emitting.emitter import Emitter
from lstmc.ir.graph import Function, Node, Value, carry_through
from lstmc.ir.op import Kind
from lstmc.ir.ops.attributes import primitive
from lstmc.ir.ops.buffers import indexed_reads, versions
from lstmc.ir.ops.control import (
    CHECK,
    SCAN,
    batch_loop,
    loop_operands,
    loop_type,
    rebuild_loop,
    split_scan_inputs,
    stacked_in_loop,
)
from lstmc.ir.ops.differentiation import CHECKPOINT, CUSTOM_VJP
from lstmc.ir.ops.elementwise import STOP_GRADIENT
from lstmc.ir.ops.indexing import SCATTER
from lstmc.ir.ops.rules import Batch, expect
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import Sizes, is_found
from lstmc.ir.types import BOOL, INT64, Array, TensorType, is_float

_VARYING_SIZE = "a size that the data decides would differ from row to row; call the model once for each"


@functools.wraps(loop_type)  # whose signature declares the attributes
def _while_type(sizes: Sizes, *operands: TensorType, **attrs: Any) -> list[TensorType]:
    types = loop_type(sizes, *operands, **attrs)
    expect(attrs["carries"] > 0 and types[0] == TensorType((), BOOL), "the first carry must be a bool scalar")
    escaping = {name for tensor in types for name in tensor.symbols} & attrs["body"].found.keys()
    expect(not escaping, f"the size {min(escaping, default='')} is known only within a step; pad the result")
    return types


def _batch_while(batch: Batch) -> Sequence[Value]:
    """Where the rows may stop at different steps, the loop goes on until the last of them has stopped."""
    b, node, body = batch.b, batch.node, batch.node.attrs["body"]
    stacked, first, count = stacked_in_loop(node, batch.stacked), node.attrs["consts"], node.attrs["carries"]
    if not stacked[first]:
        return batch_loop(batch)
    stacked[first : first + count] = [True] * count
    masked = masked_body(b, node, set(compress(body.params, stacked)))
    step = batch.body(masked, stacked, [True] * len(masked.results))
    consts, init, xs = loop_operands(batch, stacked)

    def any_of(b: Emitter, flags: Value) -> Value:
        return b.gt(b.reduce_sum(b.cast(flags, INT64)), 0)

    def run(b: Emitter, state: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        results = b.inline(step, [*consts, *state[1:], *rows])
        return [any_of(b, results[0]), *results[: len(init)]], results[len(init) :]

    (_, *finals), ys = b.scan_like(node, run, [any_of(b, init[0]), *init], xs)
    return [*finals, *(b.swap_axes(y, 0, 1) for y in ys)]


# A scan whose first carry is tested before each step. Once that is false no more steps run, and their ys are zero.
# So `length` is only a bound, and with a length of 1 it is a conditional.
WHILE = primitive("while", Kind.STRUCTURE, _while_type, batch=_batch_while)

LOOPS = (SCAN, WHILE)


def masked_body(b: Emitter, loop: Node, differentiable: Container[Value]) -> Function:
    """The body of a `while`, for a loop that runs on. A step after the stop changes nothing, and cannot fail."""
    body, inner = loop.attrs["body"], b.detached()
    if body.found:
        raise IRError(f"{loop!r} has sizes that the data decides, so it can be neither mapped nor differentiated")
    params = [inner.input(x.name, x.type) for x in body.params]
    olds, carries = (split_scan_inputs(loop, x)[1] for x in (body.params, params))
    # A buffer is masked where it is read or written, as a select of the whole would make each step as slow as a copy.
    buffers = {old: found for old, new in zip(olds, body.results, strict=False) if old in (found := versions(new))}
    floats = [x for x in body.params if is_float(x.dtype) and x in differentiable]
    reads = {x: read for x in floats if (read := indexed_reads(body, x)) is not None}
    mask = _Mask(carries[0], set(chain(*buffers.values())), set(chain(*reads.values())))
    guarded = [
        mask.guarded(inner, x) if old in floats and old not in reads else x
        for x, old in zip(params, body.params, strict=True)
    ]
    results = _inline_where(inner, mask, body, guarded)
    idle = [*carries, *(inner.constant(0, y.dtype) for y in results[len(carries) :])]
    is_kept = [old in buffers and (old in reads or old not in floats) for old in olds] + [False] * len(results)
    rows = zip(results, idle, is_kept, strict=False)
    return inner.function([new if kept else inner.select(mask.active, new, old) for new, old, kept in rows])


@dataclass(frozen=True)
class _Mask:
    """Unless it is `active`, the scatters that give `writes` do nothing, and `reads` pass no gradient on."""

    active: Value
    writes: set[Value]
    reads: set[Value]

    def changes(self, node: Node) -> bool:
        return any(x in self.writes or x in self.reads for x in node.results)

    def guarded(self, b: Emitter, x: Value) -> Value:
        """An idle step gets a cotangent of zero, but zero times its NaN would be NaN."""
        return b.select(self.active, x, b.apply(STOP_GRADIENT, x))


def _inline_where(b: Emitter, mask: _Mask, function: Function, arguments: Sequence[Value]) -> list[Value]:
    active = mask.active

    def copy(node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op is CHECK:
            return b.copy(node, [b.or_(operands[0], b.not_(active)), operands[1]])
        if node.op is SCATTER and node.result in mask.writes:
            return b.copy(node, [operands[0], b.select(active, operands[1], -1), operands[2]])
        if not mask.reads.isdisjoint(node.results):
            return [mask.guarded(b, x) for x in b.copy(node, operands)]
        if node.op is SIZE:
            return b.copy(node, [b.select(active, operands[0], b.dim(node.attrs["size"]))])
        if node.op is CUSTOM_VJP:
            return b.copy(node, operands)
        if node.op is CHECKPOINT:
            inner = b.nested()
            masked = inner.function(_inline_where(inner, mask, node.attrs["body"], operands))
            return b.copy(node, inner.captured, body=masked)
        if node.op is WHILE:
            operands[node.attrs["consts"]] = b.and_(operands[node.attrs["consts"]], active)
        elif node.body and node.op is not SCAN:
            return _inline_where(b, mask, node.body, operands)
        elif (body := node.body) and (body.can_fail or body.depth or any(map(mask.changes, body.nodes))):
            return rebuild_loop(b, node, operands, lambda inner, _, xs: _inline_where(inner, mask, body, xs))
        return b.copy(node, operands)

    return carry_through(function, arguments, copy)


def _size_type(sizes: Sizes, count: TensorType, name: str, size: Dim, most: Dim, message: str) -> TensorType:
    expect(count == TensorType((), INT64), "the operand must be an int64 scalar")
    expect(is_found(name), "the name must be found_0, found_1 or the like")
    sizes.declare(name)
    return count


def _check_size(count: Array, name: str, size: int, most: int, message: str) -> Array:
    if count != size or size < 0:
        raise CheckError(message)
    return count


def _batch_size(batch: Batch) -> Value:
    if batch.node.binds:
        raise IRError(f"{batch.node.origin or batch.node}: {_VARYING_SIZE}")
    (counts,), attrs = batch.operands, batch.node.attrs
    return batch.b.check(batch.b.eq(counts, batch.b.dim(attrs["size"])), counts, "length", attrs["message"])


# Gives its operand. Where `size` is the symbol `name`, that has the operand's value for the rest of this function,
# and the module's constraints on it are checked here. `most` bounds it, for the layout of buffers.
# Where the size has turned out to equal some other, the node only checks that.
SIZE = primitive("size", Kind.CHECK, _size_type, _check_size, batch=_batch_size, can_fail=True)
