"""Adds a term that is zero in most places by a scatter, so that a step's work does not grow with the whole tensor.

x + scatter_add(zeros, i, u)   becomes   scatter_add(x, i, u)

The gradient of every read by index has the first form.
"""

from __future__ import annotations

from lstmc.ir import Builder, Module, Node, Value, ops
from lstmc.passes.loops.hoist import hoisted
from lstmc.passes.loops.loop import Loop, rewrite_loops
from lstmc.passes.subgraphs import is_zero, unarranged

# Scattering an element takes about this many times as long as adding it in a vector.
_SCATTER_COST = 16


def sparse_sums(module: Module) -> Module:
    has_any = any(map(_has_sparse_term, module.walk()))
    return rewrite_loops(module, with_sparse_sums, stopping=True) if has_any else module


def with_sparse_sums(loop: Loop) -> Loop:
    """It may reorder the terms of a sum."""
    sums = set(filter(_has_sparse_term, loop.body.nodes))
    if not sums:
        return loop

    def rule(b: Builder, node: Node, operands: list[Value]) -> Value | None:
        if node not in sums:
            return None
        total, term = operands if _is_sparse(operands[1]) else operands[::-1]
        return _added(b, total, term) if _is_sparse(term) else None

    return hoisted(loop.rewritten(rule))


def _has_sparse_term(node: Node) -> bool:
    is_sum = node.op is ops.ADD and node.operands[0].type == node.operands[1].type
    return is_sum and any(map(_is_sparse, node.operands))


def _is_sparse(term: Value) -> bool:
    if (node := term.producer) is None:
        return False
    if node.op in (ops.RESHAPE, ops.TRANSPOSE) or (node.op is ops.SCATTER and node.attrs["add"]):
        return (node.op is ops.SCATTER and is_zero(node.operands[0])) or _is_sparse(node.operands[0])
    if node.op is ops.CONCAT:
        return all(is_zero(x) or _is_sparse(x) or _is_sliver(x, node) for x in node.operands)
    return node.op is ops.ADD and all(x.type == term.type and _is_sparse(x) for x in node.operands)


def _is_sliver(part: Value, join: Node) -> bool:
    """A dynamic size is taken to be large."""
    size, whole = (x.shape[join.attrs["axis"]] for x in (part, join.result))
    is_padded = any(map(is_zero, join.operands))
    return is_padded and isinstance(size, int) and (not isinstance(whole, int) or whole >= _SCATTER_COST * size)


def _added(b: Builder, total: Value, term: Value) -> Value:
    """`total + term`. It scatters whole rows where it can, and else single elements."""
    if is_zero(term):
        return total
    node = term.producer
    assert node
    if node.op is ops.RESHAPE:
        return b.reshape(_added(b, b.reshape(total, node.operands[0].shape), node.operands[0]), total.shape)
    if node.op is ops.SCATTER:
        return b.copy(node, [_added(b, total, node.operands[0]), *node.operands[1:]])[0]
    if node.op is ops.ADD:
        return _added(b, _added(b, total, node.operands[0]), node.operands[1])
    # They count from 1, since a gather finds 0 where a scatter does nothing.
    size = total.type.size
    places = b.reshape(b.slice(b.iota(size + 1), 0, 1, size), total.shape)
    return b.reshape(_added_at(b, b.reshape(total, [size]), places, term), total.shape)


def _added_at(b: Builder, flat: Value, places: Value, term: Value) -> Value:
    """`flat`, with each element of `term` added where `places` says."""
    if is_zero(term):
        return flat
    if (node := term.producer) is None or not _is_sparse(term):
        return b.scatter(flat, b.sub(places, 1), term, add=True)
    if node.op is ops.SCATTER:
        table, indices, updates = node.operands
        return _added_at(b, _added_at(b, flat, places, table), b.gather(places, indices, node.attrs["axis"]), updates)
    parts = [places, places] if node.op is ops.ADD else unarranged(b, node, places)
    for own_places, operand in zip(parts, node.operands, strict=True):
        flat = _added_at(b, flat, own_places, operand)
    return flat
