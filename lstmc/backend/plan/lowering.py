"""Graph to steps. Each value becomes a view, and each node that computes becomes a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from lstmc.backend.plan.block import Block
from lstmc.backend.plan.carries import close_carries
from lstmc.backend.plan.chunks import run_in_chunks
from lstmc.backend.plan.destinations import Destinations, StoreRequest
from lstmc.backend.plan.formula import Formula, no_native_form
from lstmc.backend.plan.kernels import Bind, Check, Map, Product, Rank, Stop, copy, gather, reduction, scatter
from lstmc.backend.plan.products import ProductPlanner, stored
from lstmc.backend.plan.views import Buffer, Space, View, is_at_most
from lstmc.backend.target import Target
from lstmc.ir import Function, Kind, Module, Node, Op, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.types import FLOAT64, INT64, computation_dtype, is_float
from lstmc.support.limits import MAX_SIZE

# A float32 sum of more terms than this loses digits that users would miss, so it is kept in float64.
_LONGEST_FLOAT32_SUM = 4096

# A kernel stores a result in this many of the places where it is wanted. Copies fill the rest.
_MOST_STORES = 3

# Sorting a whole row is quicker than a heap, unless the row has more than this many elements for each that is kept.
_MOST_DISCARDED = 50


@dataclass(frozen=True)
class CheckFailure:
    """What a failed check reports. `code` is a key of `ops.ERROR_CODES`."""

    code: str
    message: str


class Lowering:
    """The state that the lowerings of all the functions of one module share."""

    def __init__(self, target: Target, module: Module) -> None:
        self.target, self.module, self.products = target, module, ProductPlanner(target)
        self.failures: list[CheckFailure] = []

    def function(
        self, function: Function, inputs: Sequence[View], outputs: Sequence[View], block: Block, origin: str = "outputs"
    ) -> None:
        """Add to `block` the steps that leave the function's results in `outputs`. Copies there have the `origin`."""
        _FunctionLowering(self, function, outputs, block).run(inputs, origin)
        run_in_chunks(block, self.target)

    def failure(self, code: str, message: str) -> int:
        """Gives the number that a call returns if it fails so."""
        self.failures.append(CheckFailure(code, message))
        return len(self.failures)


class _FunctionLowering:
    def __init__(self, shared: Lowering, function: Function, outputs: Sequence[View], block: Block) -> None:
        self.shared, self.function, self.block = shared, function, block
        self.destinations = Destinations(function, outputs, block)
        self.views: dict[Value, View] = {}

    def run(self, inputs: Sequence[View], origin: str) -> None:
        self.views.update(zip(self.function.params, inputs, strict=True))
        if self.block.parent:
            # A carry that is also a result is saved now, so that the step may go on to update it in place.
            for param in self.function.params:
                for view in self.destinations.claim(param):
                    self.block.add(copy(self.views[param], view, origin))
        for node in self.function.nodes:
            self.views.update(zip(node.results, self._node(node, [self.views[x] for x in node.operands]), strict=True))
        self._copy_unfulfilled(self.destinations.results, origin)

    def _node(self, node: Node, operands: list[View]) -> Sequence[View]:
        if (lower := lowering_of(node.op)) is None:
            raise no_native_form(node.op)
        root = self.block.root
        outer, root.node = root.node, node
        views = lower(self, node, *operands)
        root.node = outer
        return [views] if isinstance(views, View) else views

    def _copy_unfulfilled(self, requests: Sequence[StoreRequest], origin: str) -> None:
        """Copy whatever no kernel stored in place. Copies from one buffer go together, so they can be rolled."""
        by_source: dict[Buffer | None, list[Map]] = {}
        for request in requests:
            if not request.fulfilled:
                source = self.views[request.value]
                key = source.buffer if source.buffer.space is Space.WORKSPACE else None
                by_source.setdefault(key, []).append(copy(source, request.view, origin))
        for kernel in itertools.chain(*by_source.values()):
            self.block.add(kernel)

    def _reshape(self, node: Node, operand: View) -> View:
        shape = node.result.shape
        if view := operand.reshape(shape):
            return view
        home = self.destinations.home(node.result)
        if place := home.reshape(operand.shape):
            self.block.add(copy(operand, place, node.origin))
        else:
            self.block.add(copy(self.block.dense_copy(operand, node.origin).buffer.whole(shape), home, node.origin))
        return home

    def _window(self, node: Node, x: View) -> View:
        """A transposed operand is made dense first, or that would be done once for each window that overlaps."""
        overlaps = not is_at_most(node.attrs["size"], node.attrs["stride"])
        is_transposed = overlaps and node.attrs["axis"] < len(x.shape) - 1 and _lies_across(x, 2)
        return (self.block.dense_copy(x, node.origin) if is_transposed else x).window(**node.attrs)

    def _concat(self, node: Node, *_: View) -> View:
        home, requests = self.destinations.assembled[node]
        self._copy_unfulfilled(requests, node.origin)
        return home

    def _check(self, node: Node, condition: View, value: View) -> View:
        failure = self.shared.failure(node.attrs["code"], node.attrs["message"])
        self.block.add(Check(reads=(condition,), failure=failure, origin=node.origin))
        return value

    def _size(self, node: Node, count: View) -> View:
        self.block.found.update(filter(None, [node.binds]))
        known = {name for block in (self.block.root, *self.block.lineage) for name in block.found}
        facts = [fact for fact in self.shared.module.constraints if node.binds in fact.symbols]
        facts = [fact for fact in facts if self.shared.module.found.keys() & fact.symbols <= known]
        size, bound = node.attrs["size"], node.attrs["most"] if node.binds else MAX_SIZE
        margins = (bound - size, *(margin for fact in facts for margin in fact.margins))
        failure = self.shared.failure("length", node.attrs["message"])
        self.block.add(
            Bind(reads=(count,), symbol=node.binds, size=size, margins=margins, failure=failure, origin=node.origin)
        )
        return count

    def _rank(self, node: Node, x: View) -> View:
        *rows, size = x.shape
        count, kernel = node.result.shape[-1], Rank(reads=(x,), largest=node.attrs["largest"], origin=node.origin)
        is_most = count == size or (isinstance(count, int) and count > 1 and is_at_most(size, count * _MOST_DISCARDED))
        if is_most and x.dtype.itemsize <= 4:
            order = self.block.temporary((*rows, dims.ceil_divide(size, Rank.LANES) * Rank.LANES), INT64)
            self.block.add(replace(kernel, writes=(order,), sorts=True))
            return order.slice(len(rows), 0, count)
        home = self.destinations.home(node.result)
        self.block.add(replace(kernel, writes=(home,)))
        return home

    def _fused(self, node: Node, *operands: View) -> list[View]:
        body = node.attrs["body"]
        for inner in body.nodes:
            if inner.op is not ops.CONSTANT and lowering_of(inner.op) is not _FunctionLowering._alone:
                raise no_native_form(inner.op)
        return self._group(node, dict(zip(body.params, operands, strict=True)), body.nodes, body.results)

    def _alone(self, node: Node, *operands: View) -> list[View]:
        return self._group(node, dict(zip(node.operands, operands, strict=True)), [node], node.results)

    def _group(
        self, node: Node, inputs: dict[Value, View], nodes: Sequence[Node], results: Sequence[Value]
    ) -> list[View]:
        """One kernel, for elementwise nodes with at most one product before them or one reduction after."""
        anchor = next((inner for inner in nodes if inner.op.kind in (Kind.CONTRACTION, Kind.REDUCTION)), None)
        nodes = [inner for inner in nodes if inner is not anchor]
        if anchor and anchor.op.kind is Kind.REDUCTION:
            return [self._reduction(node, anchor, *_formula(inputs, nodes, anchor.operands))]

        homes = [self.destinations.homes(result, _MOST_STORES) for result in node.results]
        writes = tuple(view for views in homes for view in views)
        stored = [result for result, views in zip(results, homes, strict=True) for _ in views]
        formula, reads = _formula(inputs, nodes, stored, leading=anchor.results if anchor else ())
        reads = tuple(self._aligned(view, writes[0], node.origin).broadcast(writes[0].shape) for view in reads)
        if anchor:
            reads = *(inputs[operand] for operand in anchor.operands), *reads
            product = Product(reads=reads, writes=writes, epilogue=formula, origin=node.origin)
            self.shared.products.add(self.block, product)
        else:
            self.block.add(Map(reads=reads, writes=writes, formula=formula, origin=node.origin))
        return [views[0] for views in homes]

    def _aligned(self, read: View, write: View, origin: str) -> View:
        """An operand that lies across the result is transposed first, which is quicker than gathering its vectors."""
        return self.block.dense_copy(read, origin) if _lies_across(read, 8) and write.strides[-1] == 1 else read

    def _reduction(self, node: Node, anchor: Node, formula: Formula, reads: tuple[View, ...]) -> View:
        (operand,), axes, home = anchor.operands, anchor.attrs["axes"], self.destinations.home(node.result)
        reduced = tuple(operand.shape[axis] for axis in axes)
        is_long = is_float(operand.dtype) and not is_at_most(dims.product(reduced), _LONGEST_FLOAT32_SUM)
        accumulator = FLOAT64 if is_long and anchor.op is ops.REDUCE_SUM else computation_dtype(operand.dtype)
        order = [*(axis for axis in range(operand.rank) if axis not in axes), *axes]
        reads = tuple(view.broadcast(operand.shape).transpose(order) for view in reads)
        self.block.add(reduction(anchor.op, formula, reads, home, reduced, accumulator, node.origin))
        return home

    def _gather(self, node: Node, table: View, indices: View) -> View:
        home, axis = self.destinations.home(node.result), node.attrs["axis"]
        if axis == len(table.shape) - 1 and len(indices.shape) == 1 and _lies_across(table, 8):
            # Moving whole rows and transposing them is quicker than moving each element alone.
            order = [axis, *range(axis)]
            rows = self.block.temporary(home.transpose(order).shape, home.dtype)
            self.block.add(gather(table.transpose(order), indices, 0, rows, node.origin))
            self.block.add(copy(rows, home.transpose(order), node.origin))
        else:
            self.block.add(gather(table, indices, axis, home, node.origin))
        return home

    def _scatter(self, node: Node, table: View, indices: View, updates: View) -> View:
        home, requests = self.destinations.assembled[node]
        if updates.buffer is table.buffer:  # so that the copy is the table's last use, and a loop can leave it out
            updates = self.block.dense_copy(updates, node.origin)
        if not (requests and requests[0].fulfilled):
            self.block.add(copy(table, home, node.origin))
        self.block.add(scatter(home, indices, updates, node))
        return home

    def _scan(self, node: Node, *operands: View) -> list[View]:
        consts, initial, xs = ops.split_scan_inputs(node, operands)
        carries = [self.block.temporary(view.shape, view.dtype, is_carry=True) for view in initial]
        for view, carry in zip(initial, carries, strict=True):
            self.block.add(copy(view, carry, node.origin))
        updated = [self.block.temporary(view.shape, view.dtype) for view in initial]
        ys = [self.destinations.home(y) for y in ops.split_scan_outputs(node, node.results)[1]]
        for y in ys if node.op is ops.WHILE else ():
            self.block.add(copy(stored(np.zeros((), y.dtype)), y, node.origin))
        body = Block(self.block, node.attrs["length"], {view.buffer for view in consts})
        self.shared.function(
            node.attrs["body"],
            [*consts, *carries, *(x.index(body.index) for x in xs)],
            [*updated, *(y.index(body.index) for y in ys)],
            body,
            node.origin,
        )
        if node.op is ops.WHILE:
            body.steps.insert(0, Stop(reads=(carries[0],), origin=node.origin))
        close_carries(body, carries, updated, node.origin)
        self.block.add(body.as_loop(reverse=node.attrs["reverse"]))
        return [*carries, *ys]


_Lower: TypeAlias = Callable[..., View | Sequence[View]]  # `(lowering, node, *operands)` to the results

_LOWERINGS: dict[Op, _Lower] = {
    ops.CONSTANT: lambda _, node: stored(node.attrs["value"]),
    ops.DIM: lambda _, node: View(Buffer(Space.COUNTER, INT64), node.attrs["size"], (), ()),
    ops.IOTA: lambda _, node: Buffer(Space.COUNTER, INT64).whole(node.result.shape),
    ops.BROADCAST: lambda _, node, x: x.broadcast(**node.attrs),
    ops.SLICE: lambda _, node, x: x.slice(**node.attrs),
    ops.TRANSPOSE: lambda _, node, x: x.transpose(**node.attrs),
    ops.WINDOW: _FunctionLowering._window,
    ops.RESHAPE: _FunctionLowering._reshape,
    ops.CONCAT: _FunctionLowering._concat,
    ops.GATHER: _FunctionLowering._gather,
    ops.SCATTER: _FunctionLowering._scatter,
    ops.CHECK: _FunctionLowering._check,
    ops.SIZE: _FunctionLowering._size,
    ops.RANK: _FunctionLowering._rank,
    **dict.fromkeys(ops.LOOPS, _FunctionLowering._scan),
    ops.FUSED: _FunctionLowering._fused,
    ops.MATMUL: _FunctionLowering._alone,
    **dict.fromkeys(ops.FOLDS, _FunctionLowering._alone),
}


def lowering_of(op: Op) -> _Lower | None:
    """A formula names its elementwise ops and assumes nothing of them, so their table is the emitter's."""
    return _FunctionLowering._alone if op.kind is Kind.ELEMENTWISE else _LOWERINGS.get(op)


def _lies_across(view: View, shortest_row: int) -> bool:
    """Whether it is dense along an axis other than its last, which is long enough for vectors."""
    if len(view.shape) < 2 or is_at_most(view.shape[-1], shortest_row - 1) or view.buffer.space is Space.COUNTER:
        return False
    is_dense = any(s == 1 and not is_at_most(n, 3) for n, s in zip(view.shape[:-1], view.strides, strict=False))
    return is_dense and view.strides[-1] not in (0, 1, -1, 2)


def _formula(
    inputs: dict[Value, View], nodes: Sequence[Node], results: Sequence[Value], leading: Sequence[Value] = ()
) -> tuple[Formula, tuple[View, ...]]:
    """The formula, and the views to load for its arguments after the `leading` ones."""
    used = {*results, *(operand for node in nodes for operand in node.operands)}
    buffers = {value: view.buffer for value, view in inputs.items() if value in used}
    literals = {value: buffer.data for value, buffer in buffers.items() if buffer.data is not None and buffer.size == 1}
    loaded = {value: inputs[value] for value in buffers if value not in literals}
    return Formula.of([*leading, *loaded], literals, nodes, results), tuple(loaded.values())
