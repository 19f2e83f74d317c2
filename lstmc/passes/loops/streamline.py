"""Gives a step with a large state one form, however its maths was spelt."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from lstmc.ir import Builder, Kind, Module, Node, Value, ops
from lstmc.ir.shapes.dims import Shape
from lstmc.ir.types import WIDE_FLOATS
from lstmc.passes.loops.absorb import absorbed
from lstmc.passes.loops.accumulators import find_accumulator
from lstmc.passes.loops.loop import Loop, rewrite_loops
from lstmc.passes.registry import register
from lstmc.passes.subgraphs import copy_nodes

# A row this short is a vector or two, and the work at its ends takes as long as the work along it.
_SHORT_ROW = 16


@register("streamline")
def streamline(module: Module) -> Module:
    """Rewrite the steps of scans whose state is a stack of matrices, as in linear attention and state-space models.

    An input that is an elementwise function of much smaller tensors is computed in the step. Products of the state with
    vectors become elementwise work and sums, which fuse. A state with short rows and long columns is transposed.
    It needs calls inlined. It may change rounding, by reordering sums.
    """
    return rewrite_loops(module, streamlined)


def streamlined(loop: Loop, finish: Callable[[Loop], Loop] = lambda loop: loop) -> Loop | Sequence[Value]:
    """`finish` gets the new loop before it is emitted."""
    loop = _without_thin_products(absorbed(loop))
    for shape in dict.fromkeys(carry.shape for carry in loop.carries):
        if _has_short_rows(shape) and _can_turn(loop, shape):
            return _turned(loop, shape, finish)
    return finish(loop)


def _is_thin(loop: Loop, node: Node) -> bool:
    """Whether it is an outer product, or one of a vector with a matrix that depends on the state."""
    if node.op is not ops.MATMUL:
        return False
    left, right = node.operands
    if right.rank == 2 and (left.rank != 2 or not loop.invariant.isdisjoint(node.operands)):
        return False  # one with shared weights is better moved out of the loop
    if left.dtype not in WIDE_FLOATS or {left.dtype} != {right.dtype, node.result.dtype}:
        return False
    matrices = [right] * (left.shape[-2] == 1) + [left] * (right.shape[-1] == 1)
    return left.shape[-1] == 1 or any(x not in loop.invariant and x not in loop.per_step for x in matrices)


def _without_thin_products(loop: Loop) -> Loop:
    thin = {node for node in loop.body.nodes if _is_thin(loop, node)}
    if thin:  # a sum of outer products over the steps, as a weight's gradient is, will become one large product
        sums = filter(None, (find_accumulator(loop, carry) for carry in loop.carries))
        thin -= {summand.node for total in sums for summand in total.summands}

    def rule(b: Builder, node: Node, operands: list[Value]) -> Value | None:
        if node not in thin:
            return None
        left, right = operands
        if left.shape[-1] == 1:
            return b.mul(left, right)
        if left.shape[-2] == 1:
            return b.reduce_sum(b.mul(_swapped(b, left), right), -2, keepdims=True)
        return b.reduce_sum(b.mul(left, _swapped(b, right)), -1, keepdims=True)

    return loop.rewritten(rule) if thin else loop


def _swapped(b: Builder, x: Value) -> Value:
    """With its last two axes exchanged, as it would broadcast."""
    if x.rank == 0:
        return x
    *leading, rows, columns = (1, *x.shape) if x.rank == 1 else x.shape
    return b.reshape(x, (*leading, columns, rows)) if 1 in (rows, columns) else b.swap_axes(x, -1, -2)


def _has_short_rows(shape: Shape) -> bool:
    rows, columns = (0, 0, *shape)[-2:]
    return isinstance(rows, int) and isinstance(columns, int) and 1 < columns <= _SHORT_ROW and rows >= 4 * _SHORT_ROW


def _can_turn(loop: Loop, shape: Shape) -> bool:
    """Whether no step would have to transpose anything: values of this shape meet only vectors and invariants."""

    def is_free(x: Value) -> bool:
        return x.shape == shape or x in loop.invariant or x.rank < 2 or 1 in x.shape[-2:]

    def allows(node: Node) -> bool:
        if node.op.kind is Kind.REDUCTION and node.operands[0].shape == shape:
            return bool(max(node.attrs["axes"]) >= len(shape) - 2)
        if loop.invariant.issuperset((*node.operands, *node.results)):
            return True
        if all(x.shape != shape for x in (*node.operands, *node.results)):
            return True
        is_map = node.op.kind is Kind.ELEMENTWISE and [x.shape for x in node.results] == [shape]
        return is_map and all(map(is_free, node.operands))

    return all(x.shape != shape for x in (*loop.x_params, *loop.ys)) and all(map(allows, loop.body.nodes))


def _turned(loop: Loop, shape: Shape, finish: Callable[[Loop], Loop]) -> list[Value]:
    first, second = len(shape) - 2, len(shape) - 1

    def turn(b: Builder, olds: Iterable[Value], news: Iterable[Value]) -> list[Value]:
        return [_swapped(b, new) if old.shape == shape else new for old, new in zip(olds, news, strict=True)]

    b, count = loop.b.detached(), len(loop.init)
    init = turn(loop.b, loop.carries, loop.init)
    types = [x.type for x in (*loop.const_params, *init, *loop.x_params)]
    values = {x: b.input(x.name, tensor) for x, tensor in zip(loop.body.params, types, strict=True)}

    def turned(x: Value) -> Value:
        return values[x] if x.shape == shape and x not in loop.invariant else _swapped(b, values[x])

    for node in loop.body.nodes:
        if loop.invariant.issuperset(node.results) or all(x.shape != shape for x in (*node.operands, *node.results)):
            copy_nodes(b, [node], values)
            continue
        axes = [{first: second, second: first}.get(axis, axis) for axis in node.attrs.get("axes", ())]
        changed = {"axes": sorted(axes)} if axes else {}
        (values[node.result],) = b.copy(node, list(map(turned, node.operands)), **changed)
    body = b.function([turned(x) if x.shape == shape else values[x] for x in loop.body.results])
    results = finish(replace(loop, body=body, init=init)).emit()
    return [*turn(loop.b, loop.carries, results[:count]), *results[count:]]
