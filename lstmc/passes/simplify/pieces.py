"""Moves slices toward the inputs, so that what is read only in pieces is computed only in pieces."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from lstmc.ir import Function, Kind, Node, Value, ops
from lstmc.ir.shapes import dims
from lstmc.passes.simplify.engine import Simplifier
from lstmc.passes.simplify.products import is_product
from lstmc.passes.simplify.views import Span, aligned_span, part_offsets

_MAX_PIECES = 8


class Pieces:
    """Finds, from the results back, the nodes of one function to compute in pieces, and then emits those."""

    def __init__(self, function: Function) -> None:
        self._spans: dict[Node, Collection[Span]] = {}
        self._emitted: dict[tuple[Value, Span], Value] = {}
        whole = set(function.results)
        wanted: dict[Value, dict[Span, None]] = {}
        for node in reversed(function.nodes):
            reads: list[list[Span | None]] = [[None] * len(node.operands)]
            if node.op is ops.SLICE:
                reads = [[Span.of(node)]]
            elif len(node.results) == 1 and node.result not in whole:
                spans = wanted.get(node.result, ())
                # A size that the data decides may not be known yet where this node stands.
                sizes = (size for span in spans for size in (span.start, span.size))
                is_early = any(name in function.found for size in sizes for name in dims.symbols(size))
                if not is_early and _splits(node, spans):
                    self._spans[node] = spans
                    reads = [_operand_spans(node, span) for span in spans]
            for read in reads:
                for operand, span in zip(node.operands, read, strict=True):
                    if span:
                        wanted.setdefault(operand, {})[span] = None
                    else:
                        whole.add(operand)

    def emit(self, b: Simplifier, node: Node, values: dict[Value, Value]) -> bool:
        """Emit `node` if it is computed in pieces, or takes one. `values` maps the values that stay whole."""

        def piece(x: Value, span: Span | None) -> Value:
            return values[x] if span is None else self._emitted.get((x, span)) or b.slice(values[x], *span)

        if node.op is ops.SLICE and node.operands[0].producer in self._spans:
            values[node.result] = piece(node.operands[0], Span.of(node))
            return True
        for span in self._spans.get(node, ()):
            operands = list(map(piece, node.operands, _operand_spans(node, span)))
            if _cuts_across_parts(node, span):
                self._emitted[node.result, span] = _trimmed(b, operands, span)
            else:
                (self._emitted[node.result, span],) = b.copy(node, operands)
        return node in self._spans


def _splits(node: Node, spans: Collection[Span]) -> bool:
    if len(spans) != 1:
        return node.op.kind is Kind.ELEMENTWISE and _are_disjoint_columns(node, spans) and not _ends_product(node)
    ((axis, start, size, step),) = spans
    is_last = axis == node.result.rank - 1
    if size == node.result.shape[axis] or node.result.shape[axis] == 1 or (is_last and step != 1 and size != 1):
        return False
    if node.op is ops.CONCAT:
        lengths = [start, size, *(part.shape[axis] for part in node.operands)]
        return axis != node.attrs["axis"] or (step == 1 and all(isinstance(length, int) for length in lengths))
    return node.op.kind in (Kind.ELEMENTWISE, Kind.CONTRACTION, Kind.CHECK)


def _operand_spans(node: Node, span: Span) -> list[Span | None]:
    """What each operand contributes to a span of the result, with None for all of it."""
    rank = node.result.rank
    if _cuts_across_parts(node, span):
        return [None] * len(node.operands)
    if node.op is ops.CHECK:
        return [None, span]
    if node.op is ops.MATMUL:
        right = node.operands[1]
        if span.axis == rank - 1:
            return [None, span._replace(axis=right.rank - 1)]
        return [span, span if span.axis < right.rank - 2 else None]
    return [aligned_span(operand, rank, span) for operand in node.operands]


def _cuts_across_parts(node: Node, span: Span) -> bool:
    return node.op is ops.CONCAT and node.attrs["axis"] == span.axis


def _trimmed(b: Simplifier, parts: Sequence[Value], span: Span) -> Value:
    """A span of the parts' concatenation, as a concatenation of what it takes from each."""
    taken = []
    for part, offset in zip(parts, part_offsets(parts, span.axis), strict=False):
        start, stop = (dims.maximum(position - offset, 0) for position in (span.start, span.start + span.size))
        taken.append(b.slice_range(part, span.axis, start, stop))
    return b.concat(taken, span.axis)


def _are_disjoint_columns(node: Node, spans: Collection[Span]) -> bool:
    ranges = [
        (start, start + size)
        for axis, start, size, step in (spans if len(spans) <= _MAX_PIECES else ())
        if axis == node.result.rank - 1 and step == 1 and isinstance(start, int) and isinstance(size, int)
    ]
    return 0 < len(ranges) == len(spans) and all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(ranges)))


def _ends_product(node: Node) -> bool:
    """A sum with a product among its terms is done best as that product stores its result, in one piece."""
    sums = [node]
    for term in itertools.islice(sums, _MAX_PIECES):
        if is_product(term):
            return True
        if term.op in (ops.ADD, ops.SUB):
            sums += [operand.producer for operand in term.operands if operand.producer]
    return False
