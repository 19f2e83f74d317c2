"""Finds the results that depend on an argument through a quantised product, where the gradient would be lost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from lstmc.ir import Function, Kind, Node, Value, ops
from lstmc.ir.types import BOOL, INT8, INT16, UINT8
from lstmc.passes.subgraphs import body_edges, origins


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
    rounded = origins(narrow.intersection(origins(varied, followers)), followers)
    products = {node.result: node for node in function.walk() if node.op is ops.MATMUL and node.result in rounded}
    return {value: products[start] for value, start in origins(products, followers).items()}


def _flows(node: Node) -> Iterator[tuple[Value, Value]]:
    """A condition or an index is a decision, from which nobody expects a gradient."""
    if node.body:
        yield from body_edges(node, node.body)
    elif node.op is not ops.STOP_GRADIENT:
        for place, operand in enumerate(node.operands):
            if operand.dtype != BOOL and not (node.op.kind is Kind.INDEXING and place == 1):
                yield from ((operand, result) for result in node.results)
