"""Dead code elimination."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, TypeAlias

from lstmc.ir import Builder, Function, Module, Node, Value, ops
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.emitting.scope import parameters_like
from lstmc.ir.graph import reachable
from lstmc.ir.structure import function_key
from lstmc.passes.registry import register
from lstmc.support.concurrency import cached_property

Mask: TypeAlias = tuple[bool, ...]


@register("dce")
def dce(module: Module) -> Module:
    """Drop what no output depends on: nodes, and the operands and results of calls, groups and scans.

    A carry goes too if it feeds only itself or other dead carries. A node that can fail always stays, and so
    does the module's interface. It needs nothing, and changes no rounding.
    """
    return prune(module)


def prune(module: Module, *, keep_call_results: bool = False) -> Module:
    """Remove dead code.

    With `keep_call_results`, a function does not get a second version for a caller that ignores a result.
    """
    pruner = _Pruner(keep_call_results)
    live = pruner.liveness(module.main, module.main.results, {})
    if live.is_complete:
        return module
    if all(use.is_whole for use in live.bodies.values()):
        # The nodes that stay need no change, and are immutable, so the two modules can share them.
        nodes = tuple(node for node in module.main.nodes if node in live.nodes)
        return replace(module, main=replace(module.main, nodes=nodes))
    b = builder_for(module)
    values = dict(zip(module.main.params, parameters_like(b, module.main), strict=True))
    pruner.emit(b, live, values)
    return b.module(module.named(values[x] for x in module.main.results))


def live_values(module: Module) -> set[Value]:
    """The values that `prune` with `keep_call_results` finds a use for, in every function."""
    live = _Pruner(keep_call_results=True).liveness(module.main, module.main.results, {})
    uses = reachable(live.bodies.values(), lambda use: use.live.bodies.values())
    return live.values.union(*(use.live.values for use in uses))


@dataclass(frozen=True)
class _Liveness:
    """The needed part of a function. `bodies` has an entry for each needed node that runs a body."""

    function: Function
    values: set[Value]
    nodes: set[Node]
    bodies: dict[Node, _BodyLiveness]

    @cached_property
    def is_complete(self) -> bool:
        return len(self.nodes) == len(self.function.nodes) and all(use.is_whole for use in self.bodies.values())


@dataclass(frozen=True, eq=False)
class _BodyLiveness:
    """What a node needs of its body. The masks line up with the node's operands and results too."""

    live: _Liveness
    params: Mask
    results: Mask

    @cached_property
    def is_whole(self) -> bool:
        return all(self.params) and all(self.results) and self.live.is_complete


class _Pruner:
    """Remembers each body by what is wanted of it, so that callers that shared a function still do."""

    def __init__(self, keep_call_results: bool) -> None:
        self._keep_call_results = keep_call_results
        self._callees: dict[Hashable, Function] = {}
        self._uses: dict[tuple[Function, Mask, int, int, bool], _BodyLiveness] = {}
        self._pruned: dict[_BodyLiveness, Function] = {}

    def liveness(self, function: Function, wanted: Iterable[Value], feedback: dict[Value, Value]) -> _Liveness:
        """`feedback` maps each carry's parameter to the result that feeds it in the next step."""
        live = _Liveness(function, set(), set(), {})
        reached = [node for node in function.nodes if node.can_fail]
        pending = list(wanted)
        while pending or reached:
            # A body waits until the plain nodes are exhausted, so that it is seldom analysed twice.
            waiting: dict[Node, None] = {}
            while pending or reached:
                if reached:
                    node = reached.pop()
                    if node.body:
                        waiting[node] = None
                    else:
                        pending += node.operands
                    live.nodes.add(node)
                elif (value := pending.pop()) not in live.values:
                    live.values.add(value)
                    if value.producer:
                        reached.append(value.producer)
                    elif value in feedback:
                        pending.append(feedback[value])
            for node in waiting:
                keep = self._keep_call_results and node.op is ops.CALL
                live.bodies[node] = self._use(node, tuple(keep or result in live.values for result in node.results))
                pending += compress(node.operands, live.bodies[node].params)
        return live

    def _use(self, node: Node, wanted: Mask) -> _BodyLiveness:
        body: Function = node.attrs["body"]
        first, count = node.attrs.get("consts", 0), node.attrs.get("carries", 0)
        wanted = (True, *wanted[1:]) if node.op is ops.WHILE else wanted  # the loop itself reads its first carry
        is_rule = node.op is ops.CUSTOM_VJP  # whose operands and results have their meaning by position
        wanted = (True,) * len(wanted) if is_rule else wanted
        key = body, wanted, first, count, is_rule
        if key not in self._uses:
            carries = body.params[first : first + count]
            # A wanted carry needs its initial value even if the body ignores it, for there may be no steps.
            roots = [*(body.params if is_rule else compress(carries, wanted)), *compress(body.results, wanted)]
            live = self.liveness(body, roots, dict(zip(carries, body.results, strict=False)))
            params = tuple(param in live.values for param in body.params)
            self._uses[key] = _BodyLiveness(live, params, params[first : first + count] + wanted[count:])
        return self._uses[key]

    def emit(self, b: Builder, live: _Liveness, values: dict[Value, Value]) -> None:
        """Add the live nodes to `b`. `values` maps the live parameters, and gains the live results."""
        for node in live.function.nodes:
            if node not in live.nodes:
                continue
            operands: Iterable[Value] = node.operands
            results: Iterable[Value] = node.results
            changed: dict[str, Any] = {}
            if (use := live.bodies.get(node)) and not use.is_whole:
                operands, results = compress(operands, use.params), compress(results, use.results)
                body = self._body(b, use)
                if node.op is ops.CALL:
                    body = self._callees.setdefault((body.name, function_key(body)), body)
                changed["body"] = body
                if node.op in ops.LOOPS:
                    changed["consts"], changed["carries"], _ = map(sum, ops.split_scan_inputs(node, use.params))
            values.update(zip(results, b.copy(node, [values[x] for x in operands], **changed), strict=True))

    def _body(self, outer: Builder, use: _BodyLiveness) -> Function:
        if use not in self._pruned:
            b, body = outer.detached(), use.live.function
            values = {param: b.input(param.name, param.type) for param in compress(body.params, use.params)}
            self.emit(b, use.live, values)
            self._pruned[use] = b.function([values[x] for x in compress(body.results, use.results)], body.name)
        return self._pruned[use]
