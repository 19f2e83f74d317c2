"""Moves work that no later step depends on after its loop, where one op serves all the steps."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from lstmc.ir import Kind, Module, Node, Value, ops
from lstmc.passes.loops.accumulators import Accumulator, Summand, find_accumulator
from lstmc.passes.loops.loop import Hoister, Loop, rewrite_loops
from lstmc.passes.registry import register
from lstmc.passes.remarks import remark
from lstmc.passes.subgraphs import source_of

# These views lose no element, so stacking the operand in their place costs no more, and copies in order.
_WHOLE_VIEWS = (ops.RESHAPE, ops.TRANSPOSE, ops.BROADCAST, ops.WINDOW)


@register("sink")
def sink(module: Module) -> Module:
    """Run after a scan the products that only its ys need, and the sums that its carries only accumulate.

    So a weight's gradient becomes one product over all steps and rows. Elementwise ys that depend on no carry
    leave too. The scan stacks what they read, each value once, and nothing that cheap ops give from its xs and
    other stacks. It needs calls inlined and dead nodes gone. It may change rounding: sums are reordered,
    and a product or a reduction that is accumulated in a wider type is no longer rounded on its own.
    """
    return rewrite_loops(module, sunk)


def sunk(loop: Loop, *, exact: bool = False) -> Loop | list[Value]:
    accumulators = {} if exact else _accumulators(loop)
    carries = [carry for carry in loop.carries if carry not in accumulators]
    late = _late_nodes(loop, carries, {node for found in accumulators.values() for node in found.nodes})
    if not accumulators and not late:
        return loop

    def sources(values: Sequence[Value]) -> dict[Value, None]:
        roots = (source_of(value, *_WHOLE_VIEWS) for value in values if value.producer not in late)
        return dict.fromkeys(root for root in roots if root not in loop.invariant and root not in loop.x_params)

    parts = [part for found in accumulators.values() for summand in found.summands for part in summand.parts]
    ys = sources(loop.ys)
    wanted = sources([*parts, *(operand for node in late for operand in node.operands)])
    stacked = [value for value in (*ys, *loop.worth_stacking(wanted, ys)) if value.producer not in late]
    if not all(map(loop.can_stack, [*stacked, *wanted, *parts])):
        return loop

    for node in loop.body.nodes:
        if node.op is ops.MATMUL and node in late:
            remark(node, "moved after its loop, for all steps at once: no later step needs it")
        elif node.op is ops.MATMUL and any(node in found.nodes for found in accumulators.values()):
            remark(node, "moved after its loop, for all steps at once: the steps only add it up")
    results = loop.part(carries, stacked, {}, must_run=set(loop.body.nodes)).emit()
    outside = Hoister(loop, dict(zip(stacked, results[len(carries) :], strict=True)))
    outside.compute([*loop.ys, *parts])
    final = dict(zip(carries, results, strict=False))
    final |= {carry: found.total(loop, outside) for carry, found in accumulators.items()}
    return [*(final[carry] for carry in loop.carries), *map(outside.stacked, loop.ys)]


def _accumulators(loop: Loop) -> dict[Value, Accumulator]:
    """Those worth moving. A plain sum is cheap in the loop, so it must not be what makes memory grow with steps."""
    found = [accumulator for carry in loop.carries if (accumulator := find_accumulator(loop, carry))]
    summands = [summand for accumulator in found for summand in accumulator.summands]
    product_sizes = {part.type.size for summand in summands if summand.is_product for part in summand.parts}
    stacked = {*loop.x_params, *(source_of(y, *_WHOLE_VIEWS) for y in loop.ys)}

    def pays(summand: Summand) -> bool:
        if summand.node and summand.node.op is not ops.REDUCE_SUM:
            return True
        part = source_of(summand.parts[0], *_WHOLE_VIEWS)
        return part in stacked or any(loop.b.sizes.at_least(size, part.type.size) for size in product_sizes)

    return {accumulator.carry: accumulator for accumulator in found if all(map(pays, accumulator.summands))}


def _late_nodes(loop: Loop, carries: Sequence[Value], summed: Collection[Node]) -> set[Node]:
    """Of what `carries` do not need: products with a shared matrix, their followers, and ys made from xs alone."""
    fed_back = {loop.following[carry] for carry in carries}
    movable: dict[Node, None] = {}
    independent: set[Node] = set()
    for node in reversed(loop.body.nodes):
        users = {user for result in node.results for user in loop.body.users[result] if user not in summed}
        is_free = fed_back.isdisjoint(node.results) and all(user in movable for user in users)
        if is_free and node not in summed and not node.can_fail and loop.can_batch(node):
            movable[node] = None
            # What follows a node that shrinks its operand is small, but what precedes it may be vast.
            never_shrinks = node.op.kind is Kind.ELEMENTWISE or node.op in _WHOLE_VIEWS
            if never_shrinks and loop.per_step.issuperset(node.results) and users <= independent:
                independent.add(node)
    late: set[Node] = set()
    for node in reversed(movable):
        if node.op.kind is Kind.CONTRACTION or any(operand.producer in late for operand in node.operands):
            late.add(node)
    return late | independent
