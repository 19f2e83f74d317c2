"""Graph to steps. Each value becomes a view, and each node that computes becomes a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lstmc.backend.plan.block import Block
from lstmc.backend.plan.carries import close_carries
from lstmc.backend.plan.chunks import chunk_loops
from lstmc.backend.plan.destinations import Destinations, Wish
from lstmc.backend.plan.formula import Formula
from lstmc.backend.plan.kernels import Check, Gather, Map, Reduce, Scatter, copy
from lstmc.backend.plan.products import Ending, ProductPlanner
from lstmc.backend.plan.views import Buffer, Space, View, local_symbol
from lstmc.backend.target import Target
from lstmc.ir import Function, Kind, Node, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.types import BOOL, FLOAT64, INT64, Array, computation_dtype, is_float

# A float32 sum of more terms than this loses digits that users would miss, so it is kept in float64.
_LONGEST_FLOAT32_SUM = 4096

# A kernel stores a result in this many of the places where it is wanted. Copies fill the rest.
_MOST_STORES = 3


@dataclass(frozen=True)
class Failure:
    """What a failed check reports. `code` is a key of `ops.ERROR_CODES`."""

    code: str
    message: str


@dataclass
class Lowering:
    """What all the functions of one module share."""

    target: Target
    failures: list[Failure] = field(default_factory=list)
    flags: dict[tuple[str, ...], dims.Dim] = field(default_factory=dict)  # the symbol for each `carried` node

    def __post_init__(self) -> None:
        self.products = ProductPlanner(self.target)

    def function(self, function: Function, inputs: Sequence[View], outputs: Sequence[View], block: Block) -> None:
        """Add to `block` the steps that leave the function's results in `outputs`."""
        _FunctionLowering(self, function, outputs, block).run(inputs)
        chunk_loops(block, self.target)


class _FunctionLowering:
    def __init__(self, shared: Lowering, function: Function, outputs: Sequence[View], block: Block) -> None:
        self.shared, self.function, self.block = shared, function, block
        self.destinations = Destinations(function, outputs, block)
        self.views: dict[Value, View] = {}

    def run(self, inputs: Sequence[View]) -> None:
        self.views.update(zip(self.function.params, inputs, strict=True))
        if self.block.parent:
            # A carry that is also a result is saved now, so that the step may go on to update it in place.
            for param in self.function.params:
                for view in self.destinations.claim(param):
                    self.block.add(copy(self.views[param], view, ""))
        for node in self.function.nodes:
            self.views.update(zip(node.results, self._node(node, [self.views[x] for x in node.operands]), strict=True))
        self._grant(self.destinations.results, "outputs")

    def _node(self, node: Node, operands: list[View]) -> list[View]:
        match node.op.kind:
            case Kind.SOURCE:
                return [self._source(node)]
            case Kind.VIEW:
                return [self._view(node, *operands)]
            case Kind.CONCATENATION:
                home, wishes = self.destinations.concatenations[node]
                self._grant(wishes, node.origin)
                return [home]
            case Kind.INDEXING:
                return [self._indexing(node, *operands)]
            case Kind.CHECK:
                self.shared.failures.append(Failure(node.attrs["code"], node.attrs["message"]))
                self.block.add(Check(reads=(operands[0],), failure=len(self.shared.failures), origin=node.origin))
                return [operands[1]]
            case Kind.STRUCTURE if node.op is ops.SCAN:
                return self._scan(node, operands)
            case Kind.STRUCTURE:
                body = node.attrs["body"]
                return self._group(node, dict(zip(body.params, operands, strict=True)), body.nodes, body.results)
            case _:
                return self._group(node, dict(zip(node.operands, operands, strict=True)), [node], node.results)

    def _grant(self, wishes: Sequence[Wish], origin: str) -> None:
        """Copy whatever no kernel stored in place. Copies from one buffer go together, so they can be rolled."""
        by_source: dict[Buffer | None, list[Map]] = {}
        for wish in wishes:
            if not wish.granted:
                source = self.views[wish.value]
                key = source.buffer if source.buffer.space is Space.WORKSPACE else None
                by_source.setdefault(key, []).append(copy(source, wish.view, origin))
        for copies in by_source.values():
            for kernel in copies:
                self.block.add(kernel)

    def _source(self, node: Node) -> View:
        if (array := node.result.constant) is not None:
            return Buffer(Space.WEIGHTS, array.dtype, array.size, data=array.reshape(-1)).whole(array.shape)
        if node.op is ops.CARRIED:
            flags = self.shared.flags
            flag = flags.setdefault(node.attrs["outputs"], local_symbol(f"carried{len(flags)}"))
            return View(Buffer(Space.COUNTER, BOOL), flag, (), ())
        counter = Buffer(Space.COUNTER, INT64)
        return View(counter, node.attrs["size"], (), ()) if node.op is ops.DIM else counter.whole(node.result.shape)

    def _view(self, node: Node, operand: View) -> View:
        if node.op is not ops.RESHAPE:
            # The other view ops are the methods of the same names.
            view: View = getattr(operand, node.op.name)(**node.attrs)
            return view
        shape = node.result.shape
        return operand.reshape(shape) or self.block.dense_copy(operand, node.origin).buffer.whole(shape)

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
        reads = tuple(view.broadcast(writes[0].shape) for view in reads)
        if anchor:
            left, right = (inputs[operand] for operand in anchor.operands)
            self.shared.products.add(self.block, left, right, Ending(formula, reads, writes), node.origin)
        else:
            self.block.add(Map(reads=reads, writes=writes, formula=formula, origin=node.origin))
        return [views[0] for views in homes]

    def _reduction(self, node: Node, anchor: Node, formula: Formula, reads: tuple[View, ...]) -> View:
        (operand,), axes, home = anchor.operands, anchor.attrs["axes"], self.destinations.home(node.result)
        reduced = tuple(operand.shape[axis] for axis in axes)
        count = dims.product(reduced)
        is_long = is_float(operand.dtype) and not (isinstance(count, int) and count <= _LONGEST_FLOAT32_SUM)
        order = [*(axis for axis in range(operand.rank) if axis not in axes), *axes]
        kernel = Reduce(
            reads=tuple(view.broadcast(operand.shape).transpose(order) for view in reads),
            writes=(replace(home, shape=home.shape + reduced, strides=home.strides + (0,) * len(axes)),),
            formula=formula,
            op=anchor.op,
            kept=len(home.shape),
            accumulator=FLOAT64 if is_long and anchor.op is ops.REDUCE_SUM else computation_dtype(operand.dtype),
            origin=node.origin,
        )
        if 0 not in home.shape:
            self.block.steps.append(kernel)  # even over no elements it has a result to store
        return home

    def _indexing(self, node: Node, table: View, indices: View, updates: View | None = None) -> View:
        axis, home = node.attrs["axis"], self.destinations.home(node.result)
        indexed = table if updates is None else home
        extent, stride = indexed.shape[axis], indexed.strides[axis]
        moved = indexed.replace_axis(axis, 0, indices.shape, (0,) * len(indices.shape))
        after = len(table.shape) - axis - 1
        indices = replace(indices, shape=moved.shape, strides=(0,) * axis + indices.strides + (0,) * after)
        if updates is None:
            self.block.add(
                Gather(reads=(indices, moved), writes=(home,), extent=extent, stride=stride, origin=node.origin)
            )
        else:
            self.block.add(copy(table, home, node.origin))
            reads, add = (indices, updates), node.attrs["add"]
            self.block.add(
                Scatter(reads=reads, writes=(moved,), extent=extent, stride=stride, add=add, origin=node.origin)
            )
        return home

    def _scan(self, node: Node, operands: list[View]) -> list[View]:
        consts, initial, xs = ops.split_scan_inputs(node, operands)
        carries = [self.block.temporary(view.shape, view.dtype, is_carry=True) for view in initial]
        for view, carry in zip(initial, carries, strict=True):
            self.block.add(copy(view, carry, node.origin))
        updated = [self.block.temporary(view.shape, view.dtype) for view in initial]
        ys = [self.destinations.home(y) for y in ops.split_scan_outputs(node, node.results)[1]]
        body = Block(self.block, node.attrs["length"], {view.buffer for view in consts})
        self.shared.function(
            node.attrs["body"],
            [*consts, *carries, *(x.index(body.index) for x in xs)],
            [*updated, *(y.index(body.index) for y in ys)],
            body,
        )
        close_carries(body, carries, updated, node.origin)
        self.block.add(body.as_loop(reverse=node.attrs["reverse"]))
        return [*carries, *ys]


def _formula(
    inputs: dict[Value, View], nodes: Sequence[Node], results: Sequence[Value], leading: Sequence[Value] = ()
) -> tuple[Formula, tuple[View, ...]]:
    """The formula, and the views to load for its arguments after the `leading` ones."""
    used = {*results, *(operand for node in nodes for operand in node.operands)}
    loaded: dict[Value, View] = {}
    literals: dict[Value, Array] = {}
    for value, view in inputs.items():
        if value in used and view.buffer.data is not None and view.buffer.size == 1:
            literals[value] = view.buffer.data
        elif value in used:
            loaded[value] = view
    return Formula.of([*leading, *loaded], literals, nodes, results), tuple(loaded.values())
