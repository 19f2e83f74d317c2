"""Wraps groups of nodes in `fused` nodes, each of which becomes one kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

from lstmc.ir import Builder, Function, Kind, Module, Node, Value, ops
from lstmc.ir.building.rewriting import NewBody, builder_for, rebuild
from lstmc.ir.ops.buffers import versions
from lstmc.passes.fusion.groups import Group, Partition, is_literal, partition
from lstmc.passes.registry import register
from lstmc.passes.remarks import is_heard, remark, tally
from lstmc.passes.subgraphs import source_of
from lstmc.support.limits import MAX_NESTING


@register("fuse")
def fuse(module: Module) -> Module:
    """Group elementwise work into kernels.

    A fused body holds elementwise ops, scalar constants and at most one other node, in one of three forms:

    - a map, whose results all have one shape, to which every node's shape broadcasts;
    - a `matmul` of two parameters, then cheap ops of its shape, with one result;
    - elementwise ops that feed a reduction, which gives the one result.

    Views stay outside, and a node that is alone stays bare. In a loop body, whatever reads a carry comes
    before the node that gives its next value, where that is possible, so that the two can share a buffer.
    It should run last, on a module without dead nodes. It does not change rounding.
    """
    if module.main.depth >= MAX_NESTING:
        return module
    loops = {node.attrs["body"]: node for node in module.walk() if node.op in ops.LOOPS}

    def fill(b: Builder, function: Function, params: list[Value], new_body: NewBody) -> list[Value]:
        groups, values = partition(function), dict(zip(function.params, params, strict=True))
        carries = ops.split_scan_inputs(loops[function], function.params)[1] if function in loops else []
        for group in groups.in_order(_readers_first(groups, dict(zip(carries, function.results, strict=False)))):
            if group.anchor.op is ops.MATMUL and is_heard():
                _explain(group, groups.obstacles[group.anchor])
            if len(group.nodes) == 1:
                node = group.anchor
                body = {"body": new_body(node.body)} if node.body and node.op is not ops.FUSED else {}
                values.update(zip(node.results, b.copy(node, _lookup(b, values, node.operands), **body), strict=True))
            elif group.outputs:
                _emit_group(b, values, group, sorted(set(group.nodes), key=groups.position.__getitem__))
        return _lookup(b, values, function.results)

    return rebuild(module, fill, builder_for(module))


def _explain(product: Group, obstacle: str) -> None:
    if others := tally(node for node in product.nodes if node is not product.anchor and node.operands):
        remark(product.anchor, f"fused with {others}: cheap ops of its shape, which alone read it")
    else:
        remark(product.anchor, f"left alone: {obstacle}")


def _emit_group(b: Builder, values: dict[Value, Value], group: Group, nodes: Sequence[Node]) -> None:
    inner = b.detached()
    made = [node.result for node in nodes]
    read = dict.fromkeys(x for node in nodes for x in node.operands if x in group.inputs and x not in made)
    local = {value: inner.input(value.name, value.type) for value in read}
    for node in nodes:
        (local[node.result],) = inner.copy(node, _lookup(inner, local, node.operands))
    outputs = [value for value in made if value in group.outputs]
    body = inner.function([local[value] for value in outputs])
    with b.at(group.anchor.origin):
        results = b.emit(ops.FUSED, [values[value] for value in read], {"body": body})
    values.update(zip(outputs, results, strict=True))


def _lookup(b: Builder, values: dict[Value, Value], originals: Sequence[Value]) -> list[Value]:
    """The copies of `originals`. A scalar constant is copied when it is first wanted."""
    for value in originals:
        if value not in values and value.producer:
            (values[value],) = b.copy(value.producer, [])
    return [values[value] for value in originals]


def _readers_first(groups: Partition, next_values: Mapping[Value, Value]) -> dict[Group, set[Group]]:
    """For each group that can overwrite a carry or a later version of it, the others that read that or its views.

    `next_values` maps each carry to its value in the next step.
    """
    soft_edges: dict[Group, set[Group]] = {}
    for carry, following in next_values.items():
        chain = [
            x
            for x in versions(source_of(following, Kind.VIEW))
            if x.producer in groups.owner and x is source_of(x, Kind.VIEW)
        ]
        # Each scatter or inner loop overwrites the version before it, and the first of them overwrites the carry.
        for new, old in pairwise([*chain, carry]):
            if not new.producer or is_literal(new):
                continue
            writer, aliases = groups.owner[new.producer], [old]
            while aliases:
                readers = groups.readers[aliases.pop()] - {writer}
                soft_edges.setdefault(writer, set()).update(readers)
                aliases += [reader.anchor.result for reader in readers if reader.anchor.op.kind is Kind.VIEW]
    return soft_edges
