"""How much arithmetic one call of a module does, and how many weights it reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lstmc.backend.llvm.targets import host_target
from lstmc.backend.plan.dots import fastest_dot
from lstmc.backend.plan.packing import find_pruning
from lstmc.ir import Function, Kind, Module, Node, Value, ops
from lstmc.ir.calling.signature import Signature
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import FLOATS, INT8, INT16, UINT8, Array, DType
from lstmc.passes.subgraphs import written_out

_WEIGHT_TYPES = (*FLOATS, INT8, UINT8, INT16)


@dataclass(frozen=True)
class Work:
    """One call's products, as this machine runs them.

    product_flops: as the model is written, with any zeros that are skipped.
    float_equivalent: the float operations that would take as many instructions as the products do.
    reads: a pair for each function with products: the bytes of weights that it reads, and their working set.
    """

    product_flops: int
    float_equivalent: float
    reads: list[tuple[int, int]]


@dataclass(frozen=True)
class PrunedWeights:
    """`block` is in outputs by inputs. `kept` is the share that is stored, with the zeros that even out a panel."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    block: tuple[int, int]
    kept: float
    bytes: int


def count_work(module: Module, inputs: Mapping[str, Any]) -> Work:
    """The weights of a product are its right operand. Those of one loop body share a cache."""
    _, sizes = Signature.of(module).bind(inputs)
    groups, reads, equivalent = {node.body for node in module.walk() if node.op is ops.FUSED}, [], 0.0
    pruned, runs = pruned_weights(module), dict(_runs(module))
    stacked = {
        param: node.attrs["length"]
        for node in module.walk()
        if node.op in ops.LOOPS and node.body
        for param in ops.split_scan_inputs(node, node.body.params)[2]
    }
    for function in (function for function in module.bodies if function not in groups):
        rights: dict[Value, int] = {}
        for product, right in _products(function):
            kept, depth = pruned[right].kept if right in pruned else 1, dims.evaluate(right.shape[-2], sizes)
            rights[right] = round(kept * dims.evaluate(right.type.size, sizes) * right.dtype.itemsize)
            flops = dims.evaluate(runs[product] * _flops(product), sizes)
            equivalent += kept * flops / fastest_dot(host_target(), right.dtype, depth).depth
        if rights:
            held = sum(size * dims.evaluate(stacked.get(right, 1), sizes) for right, size in rights.items())
            reads.append((dims.evaluate(runs[function.nodes[0]], sizes) * sum(rights.values()), held))
    return Work(dims.evaluate(product_flops(module), sizes), equivalent, reads)


def pruned_weights(module: Module) -> dict[Value, PrunedWeights]:
    """The right operands whose zeros this machine's code skips. `module` is optimized."""
    target, found = host_target(), {}

    def visit(function: Function, constants: dict[Value, Value]) -> None:
        for _, right in _products(function):
            matrix = (source := constants.get(right, right)).constant
            if matrix is not None and matrix.ndim == 2 and right not in found:
                dot = fastest_dot(target, matrix.dtype, len(matrix))
                if blocks := (pruning := find_pruning(matrix, dot, target.lanes(matrix.dtype))) and pruning.blocks:
                    block, size = (blocks.width, blocks.depth), round(blocks.kept * matrix.nbytes)
                    found[right] = PrunedWeights(source.name, matrix.shape, matrix.dtype, block, blocks.kept, size)
        for node in function.nodes:
            if node.op in ops.LOOPS and node.body:
                pairs = zip(node.body.params, ops.split_scan_inputs(node, node.operands)[0], strict=False)
                visit(node.body, {param: constants.get(operand, operand) for param, operand in pairs})

    visit(module.main, {})
    return found


def _products(function: Function) -> Iterator[tuple[Node, Value]]:
    """With their right operands. A fused group's product counts as one of the function that holds the group."""
    for node in function.nodes:
        if node.op.kind is Kind.CONTRACTION:
            yield node, node.operands[1]
        elif node.op is ops.FUSED and node.body:
            outside = dict(zip(node.body.params, node.operands, strict=True))
            yield from ((product, outside.get(right, right)) for product, right in _products(node.body))


def _flops(product: Node) -> Dim:
    return 2 * product.result.type.size * product.operands[0].shape[-1]


def product_flops(module: Module) -> Dim:
    """Two for each multiply-add of a matrix product. Elementwise work is left out, as is the custom."""
    return dims.total(runs * _flops(node) for node, runs in _runs(module) if node.op.kind is Kind.CONTRACTION)


def _runs(module: Module) -> Iterator[tuple[Node, Dim]]:
    """Each node, with how often it runs in one call of the module."""
    return written_out(module, lambda node: node.attrs["length"] if node.op in ops.LOOPS else 1)


def node_counts(module: Module) -> dict[str, int]:
    """The nodes of each op, most frequent first. A body counts once, however often it runs."""
    return dict(Counter(node.op.name for node in module.walk()).most_common())


def weights(module: Module) -> list[tuple[str, Array]]:
    """The float and narrow integer constants other than single numbers, each once, with a name or an origin."""
    found: dict[int, tuple[str, Array]] = {}
    for node in module.walk():
        if node.op is ops.CONSTANT and (array := node.attrs["value"]).size > 1 and array.dtype in _WEIGHT_TYPES:
            found.setdefault(id(array), (node.result.name or node.origin, array))
    return list(found.values())
