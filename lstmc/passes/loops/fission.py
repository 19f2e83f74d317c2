"""Splits a scan by its recurrences, so that the products between them run over many steps at once.

scan((h, g), x -> h' = f(x @ W, h), g' = f(h' @ V, g))   becomes   hs = scan(h, xs @ W); scan(g, hs @ V)
"""

from __future__ import annotations

from collections.abc import Sequence

from lstmc.ir import Kind, Module, Node, Value
from lstmc.passes.loops.batch import batched, with_joined_operands_split
from lstmc.passes.loops.hoist import hoisted
from lstmc.passes.loops.loop import Loop, emitted, rewrite_loops
from lstmc.passes.loops.recurrences import Recurrences
from lstmc.passes.loops.sink import sunk
from lstmc.passes.loops.sparse_sums import sparse_sums
from lstmc.passes.registry import register
from lstmc.passes.remarks import is_heard, remark
from lstmc.passes.subgraphs import needed_nodes

# Smaller matrices stay in L1, and one loop then does better by overlapping its layers. Three LSTM layers at batch 1
# lose a tenth by the split with 1,024 weights in each such matrix, and gain a quarter with 2,304.
_LEAST_WEIGHTS = 2048


@register("fission")
def fission(module: Module, exact: bool = False) -> Module:
    """Leave in each scan only what is on a recurrence, or is cheaper there, and give stacked layers a scan each.

    Products that need no carry move before the scan, as in `batch`, and those that no carry needs move after it, as
    in `sink`. A large product that lies between two recurrences divides the scan. A term that stays and is
    mostly zero is added by a scatter. It needs calls inlined and dead nodes gone. It may regroup sums, unless it is
    `exact`. Of several checks that fail, another may be the first.
    """
    divided = rewrite_loops(module, lambda loop: _divided(loop, exact))
    divided = divided if exact else sparse_sums(divided)
    return rewrite_loops(divided, _explained, stopping=True) if is_heard() else divided


def _explained(loop: Loop) -> Loop:
    """Says why the loop stays as it now is, and why each product that is still in it has stayed."""
    recurrences = Recurrences(loop)
    if loop.stops:
        loop.remark("left whole: it may stop early")
    elif recurrences.count < 2:
        loop.remark(f"left whole: it has {'one' if recurrences.count else 'no'} recurrence")
    else:
        loop.remark(f"left whole: no product between its {recurrences.count} recurrences gains by a split")
    for node in (node for node in loop.body.nodes if node.op.kind is Kind.CONTRACTION):
        if recurrences.recurs(node):
            reason = "it needs the last step's state, and the next step needs it"
        elif loop.stops:
            reason = "the loop may stop early"
        elif node.operands[1] not in loop.invariant:
            reason = "its right operand changes with each step"
        elif node.operands[0] in loop.invariant:
            reason = "it is the same in every step, which is for `hoist` to move"
        elif node.operands[1].rank > 2:
            reason = "it is a batch of products, so a product over all steps would gain nothing"
        elif loop.follows_inner_loop(node):
            reason = "it has a row for each step of an inner loop, and runs in chunks with that"
        elif not loop.can_batch(node):
            reason = "a product over all steps would be too large"
        elif not _is_large_product(loop, node):
            reason = f"dividing the loop pays only from {_LEAST_WEIGHTS:,} weights"
        else:
            reason = "what it needs from the loop is too large to keep for all steps"
        remark(node, f"left in its loop: {reason}")
    return loop


def _divided(loop: Loop, exact: bool) -> Loop | Sequence[Value]:
    loop = batched(loop, exact=exact)
    if len(loop.carries) < 2:
        return sunk(loop, exact=exact)
    loop = loop if exact else _with_lower_layers_apart(loop)
    stages = Recurrences(loop).stages([node for node in loop.body.nodes if _is_large_product(loop, node)])
    if len(distinct := sorted(set(stages.values()))) < 2:
        return sunk(loop, exact=exact)
    # Halving keeps the time for a deep stack near linear.
    early = [carry for carry in loop.carries if stages[carry] < distinct[len(distinct) // 2]]
    late = [carry for carry in loop.carries if stages[carry] >= distinct[len(distinct) // 2]]

    done = needed_nodes(loop.body, (loop.following[carry] for carry in early))
    known = {*early, *(result for node in done for result in node.results)} - loop.invariant
    results = [*(loop.following[carry] for carry in late), *loop.ys]
    remaining = needed_nodes(loop.body, results, known, must_run=set(loop.body.nodes).difference(done))
    passed = loop.worth_stacking(known & {*results, *(x for node in remaining for x in node.operands)}, ())
    if not all(map(loop.can_stack, passed)) or not loop.buffers.isdisjoint(passed):
        return sunk(loop, exact=exact)

    loop.remark("split in two: a large product between its recurrences can then run over many steps at once")
    lower = loop.part(early, passed, {}, must_run=set(done))
    first = emitted(_divided(lower, exact))
    upper = loop.part(late, loop.ys, dict(zip(passed, first[len(early) :], strict=True)), must_run=set(remaining))
    second = emitted(_divided(upper, exact))
    final = dict(zip([*early, *late], [*first[: len(early)], *second], strict=False))
    return [*(final[carry] for carry in loop.carries), *second[len(late) :]]


def _is_large_product(loop: Loop, node: Node) -> bool:
    if node.op.kind is not Kind.CONTRACTION or node.operands[1] not in loop.invariant:
        return False
    return not loop.b.sizes.at_least(_LEAST_WEIGHTS - 1, node.operands[1].type.size) and loop.can_batch(node)


def _with_lower_layers_apart(loop: Loop) -> Loop:
    """A cell may join its input to its state for one product. The input's part of that is on no recurrence."""
    recurrences = Recurrences(loop)

    def could_leave(product: Node, part: Value) -> bool:
        is_large = not loop.b.sizes.at_least(_LEAST_WEIGHTS - 1, part.shape[-1] * product.result.shape[-1])
        return is_large and recurrences.recurs(product) and not recurrences.are_joined(part, product.result)

    return hoisted(with_joined_operands_split(loop, could_leave))
