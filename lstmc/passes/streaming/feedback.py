"""Finds the scans whose state the caller carries already, so that a stream need not keep a second copy of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lstmc.ir import Builder, Function, Kind, Module, Value, ops
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.emitting.scope import parameters_like
from lstmc.passes.simplify import simplify
from lstmc.passes.subgraphs import copy_nodes


def fed_back(module: Module, carry: Mapping[str, str]) -> tuple[set[str], set[Value]]:
    """The carried inputs that do nothing but restart scans where they stopped, and the final carries of those.

    The proof is to call the module twice in a row, and see a start in the second call simplify to the first's final.
    """
    main = module.main
    started = {param.name: _started_by(main, param) for param in main.params if param.name in carry}
    pairs = [pair for found in started.values() for pair in found]
    if not pairs:
        return set(), set()
    b = builder_for(module)
    params = parameters_like(b, main)
    first = _copied(b, main, params)
    outputs = module.named(first[x] for x in main.results)
    second = _copied(b, main, [outputs[carry[x.name]] if x.name in carry else x for x in params])
    probes = [x for start, final in pairs for x in (second[start], first[final])]
    results = simplify(b.module({str(index): x for index, x in enumerate(probes)})).main.results
    proved = {pair for pair, start, final in zip(pairs, results[::2], results[1::2], strict=True) if start is final}
    names = {name for name, found in started.items() if found and proved.issuperset(found)}
    return names, {final for name in names for _, final in started[name]}


def _started_by(function: Function, param: Value) -> list[tuple[Value, Value]]:
    """Each carry that starts as a view of `param`, as (start, final). There are none if anything else reads it."""
    pairs, views = [], [param]
    for view in views:
        if view in function.results:
            return []
        for node in dict.fromkeys(function.users[view]):
            if node.op.kind is Kind.VIEW:
                views.append(node.result)
                continue
            if node.op is not ops.SCAN:
                return []
            consts, starts, xs = ops.split_scan_inputs(node, node.operands)
            if view in consts + xs:
                return []
            pairs += [(start, final) for start, final in zip(starts, node.results, strict=False) if start is view]
    return pairs


def _copied(b: Builder, function: Function, arguments: Sequence[Value]) -> dict[Value, Value]:
    values = dict(zip(function.params, arguments, strict=True))
    copy_nodes(b, function.nodes, values)
    return values
