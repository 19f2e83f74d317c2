"""Ragged batches: products spend no time on the rows that a mask leaves out, such as a short sequence's padding.

select(mask, f(h @ R), h)   becomes   select(mask, f(select(mask, h @ R, 0)), h)

The inner select changes no result. It stays with its product wherever the loop passes move that, and a kernel skips
the rows that it discards.
"""

from __future__ import annotations

from collections.abc import Sequence

from lstmc.ir import Builder, Function, Kind, Module, Node, Value, ops
from lstmc.ir.building.rewriting import rewrite_where
from lstmc.ir.shapes import dims
from lstmc.ir.types import INT64, WIDE_FLOATS
from lstmc.passes.loops.loop import Loop, rewrite_loops
from lstmc.passes.registry import register
from lstmc.passes.remarks import remark
from lstmc.passes.subgraphs import source_of

# A smaller matrix takes no longer to multiply than its rows take to find.
_FEWEST_WEIGHTS = 2048

# The rows that a weight's gradient gathers at a time, which stay in cache while they are multiplied.
_SLAB = 256


@register("mask-products")
def mask_products(module: Module) -> Module:
    """In loops, put a `select` after each product whose rows matter only where a mask holds.

    It should follow `merge-products` and precede `fission`. It changes no result.
    """
    has_masks = any(node.op is ops.SELECT for node in module.walk())
    return rewrite_loops(module, masked, stopping=True) if has_masks else module


def masked(loop: Loop, *, for_gradient: bool = False) -> Loop:
    """`for_gradient` masks the left operand too, so that each product of the backward pass is masked likewise."""
    if not any(node.op is ops.SELECT for node in loop.body.nodes):
        return loop
    masks = {node: mask for node, mask in _product_masks(loop.body).items() if _is_large(loop.b, node.operands[1])}
    if not masks:
        return loop
    values: dict[Value, Value] = {}

    def rule(b: Builder, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node not in masks:
            values.update(zip(node.results, results := b.copy(node, operands), strict=True))
            return results
        remark(node, "skips the rows that a mask leaves out: nothing reads them")
        left, right = operands
        mask = b.reshape(values[masks[node]], (left.shape[0], *[1] * (left.rank - 1)))
        if for_gradient and not left.made_by(ops.CONCAT):  # which `batch` may yet split
            left = b.select(mask, left, 0)
        return [b.select(mask, b.copy(node, [left, right])[0], 0)]

    return loop.rewritten(rule, values)


def _is_large(b: Builder, matrix: Value) -> bool:
    return matrix.rank == 2 and not b.sizes.at_least(_FEWEST_WEIGHTS - 1, matrix.type.size)


def _product_masks(body: Function) -> dict[Node, Value]:
    """For each product that is not masked yet, a mask that precedes it, outside which none of its rows is read."""
    position = {x: index for index, node in enumerate(body.nodes) for x in node.results}
    guards: dict[Value, set[Value]] = {result: set() for result in body.results}
    found = {}
    for index, node in reversed(list(enumerate(body.nodes))):
        own = guards.get(node.results[0], set()) if len(node.results) == 1 else set()
        for place, operand in enumerate(node.operands):
            masks = set(own) if _keeps_rows(node, place) else set()
            if node.op is ops.SELECT and place == 1 and _keeps_rows(node, place):
                masks.update(filter(None, [_row_mask(node, 1)]))
            guards[operand] = guards.get(operand, masks) & masks
        ready = [mask for mask in own if position.get(mask, -1) < index]
        if ready and node.op is ops.MATMUL and _keeps_rows(node, 0) and not _is_masked(body, node.result):
            found[node] = min(ready, key=lambda mask: (position.get(mask, -1), mask.name))
    return found


def _is_masked(body: Function, value: Value) -> bool:
    """Whether a mask follows at once, or after the scaling of integer sums."""
    while len(users := body.users[value]) == 1 and users[0].op in (ops.CAST, ops.MUL):
        value = users[0].result
    return len(users) == 1 and users[0].op is ops.SELECT and _zeroed_by(users[0].result) is not None


def _keeps_rows(node: Node, place: int) -> bool:
    """Whether each index of the result's first axis depends on that index alone of this operand's."""
    operand, result = node.operands[place], node.results[0] if len(node.results) == 1 else None
    if not result or not operand.rank or result.shape[:1] != operand.shape[:1]:
        return False
    if node.op is ops.MATMUL:
        return place == 0 and operand.rank > 1
    if node.op in (ops.SLICE, ops.CONCAT):
        return bool(node.attrs["axis"] > 0)
    if node.op in ops.FOLDS:
        return 0 not in node.attrs["axes"]
    return node.op is ops.RESHAPE or (node.op.kind is Kind.ELEMENTWISE and operand.rank == result.rank)


def _row_mask(select: Node, axes: int) -> Value | None:
    """What the condition is a view of, if that has one element for each index of the result's first `axes`."""
    mask, shape = source_of(select.operands[0], ops.BROADCAST), select.result.shape
    if (1,) * (len(shape) - mask.rank) + mask.shape != (*shape[:axes], *[1] * (len(shape) - axes)):
        return None
    return source_of(mask, ops.RESHAPE)


def _zeroed_by(rows: Value) -> Value | None:
    """A mask with an element for each row along the last axis, where it shows that some of those are zero."""
    node = rows.producer
    if node and node.op in (ops.RESHAPE, ops.CAST) and node.operands[0].shape[-1:] == rows.shape[-1:]:
        return _zeroed_by(node.operands[0])
    if node and node.op is ops.SELECT and rows.rank:
        other = node.operands[2].constant
        return _row_mask(node, rows.rank - 1) if other is not None and not other.any() else None
    if node and node.op is ops.SCAN and (place := node.results.index(rows)) >= node.attrs["carries"]:
        body, (_, _, xs) = node.attrs["body"], ops.split_scan_inputs(node, node.operands)
        stacks = dict(zip(body.params[len(body.params) - len(xs) :], xs, strict=True))
        stack = (mask := _zeroed_by(body.results[place])) and stacks.get(mask)
        return stack and source_of(stack, ops.RESHAPE)
    return None


@register("compact-products")
def compact_products(module: Module) -> Module:
    """Multiply `transpose(a) @ g` over the live rows alone, where one mask has zeroed the other rows of both.

    A weight's gradient over a ragged batch has that form after `fission`. It regroups the sums.
    """
    orders: dict[Value, tuple[Value, Value]] = {}

    def rule(b: Builder, node: Node, operands: list[Value]) -> Value | None:
        if not (mask := _zeroed_by(operands[1])):
            return None
        remark(node, "runs over the rows that a mask leaves in: the others are zero in both operands")
        if mask not in orders:
            orders[mask] = _live_rows(b, b.reshape(mask, (mask.type.size,)))
        return _over_rows(b, node, b.transpose(operands[0]), operands[1], *orders[mask])

    return rewrite_where(module, _depth_mask, rule)


def _depth_mask(node: Node) -> Value | None:
    """The mask by which a product's terms along K are zero in both operands."""
    if node.op is not ops.MATMUL or node.result.rank != 2 or node.result.dtype not in WIDE_FLOATS:
        return None
    (left, right), turn = node.operands, node.operands[0].made_by(ops.TRANSPOSE)
    if not turn or not (mask := _zeroed_by(right)):
        return None
    is_long = not isinstance(depth := left.shape[1], int) or depth > _SLAB
    return mask if is_long and mask is _zeroed_by(turn.operands[0]) else None


def _live_rows(b: Builder, mask: Value) -> tuple[Value, Value]:
    """How many there are, and their indices in slabs. The rest are -1, at which a gather reads zeros."""

    def step(b: Builder, count: list[Value], live: list[Value]) -> tuple[list[Value], list[Value]]:
        return [b.add(count[0], b.cast(live[0], INT64))], [b.select(live[0], count[0], -1)]

    (count,), (places,) = b.scan(step, [b.constant(0, INT64)], [mask])
    slabs = dims.ceil_divide(mask.shape[0], _SLAB)
    indices = b.scatter(b.full((slabs * _SLAB,), -1, INT64), places, b.iota(mask.shape[0]))
    return count, b.reshape(indices, (slabs, _SLAB))


def _over_rows(b: Builder, product: Node, left: Value, right: Value, count: Value, slabs: Value) -> Value:
    def step(b: Builder, state: list[Value], indices: list[Value]) -> tuple[list[Value], list[Value]]:
        rest, (a, g) = b.sub(state[1], _SLAB), (b.gather(x, indices[0]) for x in (left, right))
        return [b.gt(rest, 0), rest, b.add(b.matmul(b.transpose(a), g, product.result.dtype), state[2])], []

    (_, _, total), _ = b.scan(step, [b.gt(count, 0), count, b.zeros(product.result.type)], [slabs], stops=True)
    return total
