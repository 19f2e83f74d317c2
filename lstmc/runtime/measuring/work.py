"""How much arithmetic one call of a module does, and how many weights it reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lstmc.ir import Function, Kind, Module, Value, ops
from lstmc.ir.calling.signature import Signature
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import INT8, UINT8, Array, DType, is_float


@dataclass(frozen=True)
class Work:
    """`reads` has a pair for each function with products: the bytes of weights that it reads, and their working set."""

    product_flops: int
    reads: list[tuple[int, int]]


def count_work(module: Module, inputs: Mapping[str, Any]) -> Work:
    """The weights of a product are its right operand. Those of one loop body share a cache."""
    _, sizes = Signature.of(module).bind(inputs)
    groups, reads = {node.body for node in module.walk() if node.op is ops.FUSED}, []
    stacked = {
        param: node.attrs["length"]
        for node in module.walk()
        if node.op is ops.SCAN and node.body
        for param in ops.split_scan_inputs(node, node.body.params)[2]
    }
    for function, runs in run_counts(module).items():
        if function not in groups:
            rights = {right: right.type.size * right.dtype.itemsize for right in _right_operands(function)}
            held = dims.total(size * stacked.get(right, 1) for right, size in rights.items())
            if rights:
                reads.append((dims.evaluate(runs * dims.total(rights.values()), sizes), dims.evaluate(held, sizes)))
    return Work(dims.evaluate(product_flops(module), sizes), reads)


def _right_operands(function: Function) -> Iterator[Value]:
    """A fused group's product counts as one of the function that holds the group."""
    for node in function.nodes:
        if node.op.kind is Kind.CONTRACTION:
            yield node.operands[1]
        elif node.op is ops.FUSED and node.body:
            outside = dict(zip(node.body.params, node.operands, strict=True))
            yield from (outside.get(right, right) for right in _right_operands(node.body))


def product_flops(module: Module) -> Dim:
    """Two for each multiply-add of a matrix product. Elementwise work is left out, as is the custom."""
    return dims.total(
        2 * runs * node.result.type.size * node.operands[0].shape[-1]
        for function, runs in run_counts(module).items()
        for node in function.nodes
        if node.op.kind is Kind.CONTRACTION
    )


def run_counts(module: Module) -> dict[Function, Dim]:
    """How often each function runs in one call of the module."""
    bodies = dict.fromkeys(node.body for node in module.walk() if node.body)
    runs: dict[Function, Dim] = {module.main: 1}
    runs.update((body, 0) for body in sorted(bodies, key=lambda body: -body.depth))
    for function in runs:  # callers come before their callees
        for node in function.nodes:
            if node.body:
                runs[node.body] += runs[function] * (node.attrs["length"] if node.op is ops.SCAN else 1)
    return runs


def node_counts(module: Module) -> dict[str, int]:
    """The nodes of each op, most frequent first. A body counts once, however often it runs."""
    return dict(Counter(node.op.name for node in module.walk()).most_common())


def weights(module: Module) -> list[tuple[str, Array]]:
    """The float and 8-bit constants other than single numbers, each once, with a name or an origin."""
    found: dict[int, tuple[str, Array]] = {}
    for node in module.walk():
        if node.op is ops.CONSTANT and (array := node.attrs["value"]).size > 1 and _is_weight_type(array.dtype):
            found.setdefault(id(array), (node.result.name or node.origin, array))
    return list(found.values())


def _is_weight_type(dtype: DType) -> bool:
    return is_float(dtype) or dtype in (INT8, UINT8)
