"""Algebraic simplification. The rules are in the other modules here, by subject."""

from __future__ import annotations

from functools import cache, partial

from lstmc.ir import Function, Kind, Module, Value, ops
from lstmc.ir.building.rewriting import NewBody, builder_for, rebuild
from lstmc.passes.cleanup.cse import cse
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.registry import register
from lstmc.passes.simplify import arithmetic, axes, identities, loops, products, signed_zeros, views
from lstmc.passes.simplify.engine import Rules, Simplifier
from lstmc.passes.simplify.pieces import Pieces

# One round follows most chains of rules to their end. Later ones see use counts and simplified loop bodies.
_MAX_ROUNDS = 8

# For a node, those listed under its op are tried first, then those under its kind. The first that applies wins.
_RULES: Rules = {
    ops.RESHAPE: [views.merge_reshapes, products.unflatten_rows, axes.merge_arrangements],
    ops.TRANSPOSE: [axes.merge_arrangements, axes.transpose_of_concat, products.transposed_product],
    ops.SLICE: [
        views.merge_slices,
        views.slice_of_concat,
        views.slice_of_broadcast,
        views.slice_of_window,
        axes.sink_below_slice,
        views.slice_of_reshape,
        loops.last_step,
    ],
    ops.WINDOW: [views.single_window],
    ops.CONCAT: [views.merge_parts, axes.sink_below_concat],
    ops.GATHER: [views.gather_as_slice],
    ops.ADD: [signed_zeros.drop_zero, products.combine_biases],
    ops.SUB: [signed_zeros.drop_zero],
    ops.DIV: [arithmetic.exact_reciprocal],
    ops.CAST: [arithmetic.merge_casts],
    ops.SELECT: [arithmetic.decide_select],
    ops.CHECK: [arithmetic.proved_check],
    ops.MATMUL: [products.skip_zeros, products.narrow_operands, products.weights_on_the_right, axes.sink_below_product],
    Kind.VIEW: [views.view_of_uniform],
    Kind.ELEMENTWISE: [
        arithmetic.sink_broadcasts,
        arithmetic.neutral_operands,
        arithmetic.decide_comparison,
        axes.sink_below_elementwise,
    ],
    Kind.REDUCTION: [axes.sink_below_reduction],
}


@register("simplify")
def simplify(module: Module, exact: bool = False) -> Module:
    """Remove needless work, and bring views into the form in which the loop passes and fusion do best.

    Chains of views collapse, and transposes move toward the outputs until they cancel. What is only read in
    part is only computed in part. Scans of no step or one step vanish. Repeated and dead nodes go too.
    It does not look into a call's arguments, so inline first.

    NaN, infinities and signed zeros propagate as before. Rounding changes only where the terms of a product and its
    biases are summed in another order, and in `pow(x, 3)`. If it is `exact`, those stay as they are.
    """
    rules, module = _rules(bool(exact)), dce(cse(module))
    for _ in range(_MAX_ROUNDS):
        before, module = module, dce(rebuild(module, _round, Simplifier(builder_for(module).sizes, rules=rules)))
        if len(module.main.nodes) == len(before.main.nodes) and module == before:
            break
    return module


@cache
def _rules(exact: bool) -> Rules:
    rules = {key: [x for x in listed if not (exact and x is products.combine_biases)] for key, listed in _RULES.items()}
    for rule in identities.EXACT if exact else (*identities.EXACT, *identities.POWERS):
        rules.setdefault(rule.pattern.root.op, []).append(partial(Simplifier.apply_rule, rule=rule))
    return rules


def _round(b: Simplifier, function: Function, arguments: list[Value], new_body: NewBody) -> list[Value]:
    values, pieces = dict(zip(function.params, arguments, strict=True)), Pieces(function)
    sensitive = signed_zeros.sign_sensitive(function)
    for node in function.nodes:
        with b.at(node.origin):
            if pieces.emit(b, node, values):
                continue
            operands = [values[operand] for operand in node.operands]
            if node.op in ops.LOOPS:
                results = loops.rebuild_scan(b, node, operands, partial(_round, new_body=new_body))
            elif sensitive.isdisjoint(node.results) and (found := signed_zeros.added_to_zero(b, node.op, operands)):
                results = [b.broadcast(found[0], node.result.shape)]
            else:
                results = list(b.copy(node, operands, **({"body": new_body(node.body)} if node.body else {})))
        values.update(zip(node.results, results, strict=True))
        b.shared.update(values[result] for result in node.results if function.use_counts[result] > 1)
    return [values[result] for result in function.results]
