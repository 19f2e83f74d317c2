"""Finds the results that depend on an argument through a quantised product, where the gradient would be lost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from lstmc.ir import Function, Kind, Node, Value, ops
from lstmc.ir.graph import reachable
from lstmc.ir.types import BOOL, INT8, INT16, UINT8


def quantised_products(function: Function, varied: Iterable[Value]) -> dict[Value, Node]:
    """For each value that `varied` reaches by way of narrow integers and then of a product, one such product.

    The product may be a float one, as when a file dequantises its operands first.
    """
    narrow = {x for node in function.walk() for x in node.results if x.dtype in (INT8, UINT8, INT16)}
    if not narrow:
        return {}
    followers: dict[Value, list[Value]] = defaultdict(list)
    for node in function.walk():
        for source, follower in _flows(node):
            followers[source].append(follower)

    def spread(starts: Iterable[Value]) -> dict[Value, Value]:
        """Maps each value that is reached to the first start that reaches it."""
        found: dict[Value, Value] = {}
        for start in starts:
            reached = reachable([start], lambda value: () if value in found else followers[value])
            found.update({value: start for value in reached if value not in found})
        return found

    rounded = spread(narrow.intersection(spread(varied)))
    products = {node.result: node for node in function.walk() if node.op is ops.MATMUL and node.result in rounded}
    return {value: products[start] for value, start in spread(products).items()}


def _flows(node: Node) -> Iterator[tuple[Value, Value]]:
    """A condition or an index is a decision, from which nobody expects a gradient."""
    if body := node.body:
        yield from zip(node.operands, body.params, strict=True)
        yield from zip(body.results, node.results, strict=True)
        if node.op in ops.LOOPS:
            yield from zip(body.results, ops.split_scan_inputs(node, body.params)[1], strict=False)
    elif node.op is not ops.STOP_GRADIENT:
        for place, operand in enumerate(node.operands):
            if operand.dtype != BOOL and not (node.op.kind is Kind.INDEXING and place == 1):
                yield from ((operand, result) for result in node.results)
