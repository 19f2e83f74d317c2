import math

import numpy as np
import pytest

import lstmc
from lstmc.compiler.options import Options
from lstmc.ir import Builder, TensorType
from lstmc.passes import rule
from lstmc.passes.registry import PASSES
from lstmc.passes.remarks import listening
from lstmc.passes.rules.rule import Rule
from lstmc.passes.simplify import identities
from lstmc.testing import assert_equivalent, check_rule
from lstmc.workbench.fuzz.faults import campaign
from lstmc.workbench.fuzz.sampling import samples
from lstmc.workbench.verify.verification import Checker


@pytest.fixture(autouse=True)
def forget_rules():
    before = set(PASSES)
    yield
    for name in PASSES.keys() - before:
        del PASSES[name]


def silu(b, x):
    return b.mul(x, b.sigmoid(x))


def by_exp(b, x):
    return b.div(x, b.add(b.exp(b.neg(x)), 1.0))


def built(function, *shapes, dtype="float32"):
    b = Builder()
    results = function(b, *(b.input(f"x{index}", TensorType(shape, dtype)) for index, shape in enumerate(shapes)))
    return b.module({f"y{index}": y for index, y in enumerate(results if isinstance(results, list) else [results])})


def op_names(module):
    return [node.op.name for node in module.walk() if node.op != "constant"]


def rewritten(own, module):
    after = own(module)
    assert after is not module
    assert_equivalent(module, after)
    return after


def test_a_rule_is_a_registered_pass_that_matches_in_either_order():
    rule("by-exp", silu, by_exp)
    for function in (silu, lambda b, x: b.mul(b.sigmoid(x), x)):
        assert lstmc.passes.run(built(function, ("T", 3)), "by-exp") == built(by_exp, ("T", 3))


def test_near_misses_stay():
    other = built(lambda b, x, y: b.mul(y, b.sigmoid(x)), (3,), (3,))
    assert Rule("r", silu, by_exp)(other) is other
    swapped = built(lambda b, x: b.sub(1, x), (3,))
    assert Rule("r", lambda b, x: b.sub(x, 1), lambda b, x: b.add(x, -1))(swapped) is swapped


def test_a_value_used_elsewhere_stays_or_blocks_the_match():
    module = built(lambda b, x: [b.mul(x, gate := b.sigmoid(x)), gate], (3,))
    assert op_names(rewritten(Rule("r", silu, by_exp), module)) == ["sigmoid", "neg", "exp", "add", "div"]
    assert Rule("r", silu, by_exp, single_use=True)(module) is module
    rewritten(Rule("r", silu, by_exp, single_use=True), built(silu, (3,)))


def test_it_matches_in_loops_and_fused_groups_and_sees_weights():
    def cell(b, h, xs):
        weights, scale = b.constant(np.eye(2) + 1, "float32"), b.constant([2, 3], "float32")
        return b.scan(lambda b, c, x: ([b.tanh(b.add(b.mul(scale, b.matmul(c[0], weights)), x[0]))], []), [h], [xs])[0]

    scaled = Rule(
        "r",
        lambda b, x, w, s: b.mul(b.matmul(x, w), s),
        lambda b, x, w, s: b.matmul(x, b.constant(w.constant * s.constant)),
        when=lambda x, w, s: w.constant is not None and s.constant is not None,
    )
    module = built(cell, (2,), ("T", 2))
    for form in (module, lstmc.passes.run(module, "fuse")):
        assert op_names(rewritten(scaled, form)) == ["scan", "matmul", "add", "tanh"]


def test_a_number_matches_a_tensor_of_it_and_the_result_keeps_its_shape():
    twice = Rule("r", lambda b, x: b.mul(x, 2), lambda b, x: b.add(x, x))
    for two in (lambda b: b.constant(np.full((2, 3), 2), "float32"), lambda b: b.full((2, 3), 2, "float32")):
        assert op_names(rewritten(twice, built(lambda b, x, two=two: b.mul(two(b), x), (3,)))) == ["add", "broadcast"]
    uneven = built(lambda b, x: b.mul(x, b.constant([2, 2, 3], "float32")), (3,))
    assert twice(uneven) is uneven


def test_a_number_does_not_widen_the_operand_of_a_reduction():
    summed = Rule("r", lambda b, x: b.reduce_sum(b.mul(x, 2), 0), lambda b, x: b.mul(b.reduce_sum(x, 0), 2))
    module = built(lambda b, x: b.reduce_sum(b.mul(x, b.full((4, 3), 2, "float32")), 0), (1, 3))
    assert summed(module) is module


def test_attributes_are_fixed_or_are_operands():
    last = Rule("r", lambda b, x: b.reduce_sum(b.neg(x), -1), lambda b, x: b.neg(b.reduce_sum(x, -1)))
    any_axes = Rule("r", lambda b, x, a: b.reduce_sum(b.neg(x), a), lambda b, x, a: b.neg(b.reduce_sum(x, a)))
    first, second = (built(lambda b, x, axis=axis: b.reduce_sum(b.neg(x), axis), (3, 3)) for axis in (0, 1))
    assert last(first) is first
    for own, module in ((last, second), (any_axes, first), (any_axes, second)):
        assert op_names(rewritten(own, module)) == ["reduce_sum", "neg"]


def test_when_chooses_among_the_orders_of_a_commutative_op():
    small = Rule("r", lambda b, x, y: b.add(x, y), lambda b, x, y: b.sub(x, b.neg(y)), when=lambda b, x, y: y.rank == 0)
    after = rewritten(small, built(lambda b, x, y: b.add(x, y), (), (3,)))
    assert after.main.nodes[0].operands[0].name == "x0"


def test_a_replacement_that_does_not_fit_is_left_out_with_a_remark():
    half = Rule("r", lambda b, x: b.div(x, 2), lambda b, x: b.mul(x, 0.5))
    narrowing = Rule("r", lambda b, x: b.neg(x), lambda b, x: b.add(b.neg(x), b.index(x, 0, 4)))
    integers, any_size = built(lambda b, x: b.div(x, 2), (3,), dtype="int32"), built(lambda b, x: b.neg(x), ("T",))
    with listening() as remarks:
        assert half(integers) is integers
        assert narrowing(any_size) is any_size
    assert "fraction" in remarks[0].text
    assert "constraint" in remarks[1].text


@pytest.mark.parametrize(
    ("pattern", "replacement", "when", "message"),
    [
        (lambda b, x: x, by_exp, None, "result of an op"),
        (lambda b, x, y: b.neg(x), by_exp, None, "does not use its operand 'y'"),
        (lambda b, x: b.sigmod(x), by_exp, None, "sigmod"),
        (silu, lambda x: x, None, r"replacement .* function of \(b, x\)"),
        (silu, by_exp, lambda: True, r"`when` .* function of \(x\)"),
    ],
)
def test_a_malformed_rule_is_refused(pattern, replacement, when, message):
    with pytest.raises(lstmc.Error, match=message):
        rule("r", pattern, replacement, when=when)


def test_an_exception_shows_the_line_of_the_rule():
    with pytest.raises(lstmc.Error, match=r"(?s)KeyError.*test_rules.py"):
        lstmc.passes.run(built(silu, (3,)), rule("r", silu, lambda b, x: {}[x]))


@pytest.mark.parametrize("own", [*identities.EXACT, *identities.POWERS], ids=lambda own: own.name)
def test_our_own_rules_are_right(own):
    check_rule(own, count=90)


RIGHT = {
    "silu": (silu, by_exp),
    "sigmoid": (lambda b, x: b.sigmoid(x), lambda b, x: b.add(b.mul(b.tanh(b.mul(x, 0.5)), 0.5), 0.5)),
    "any axes": (lambda b, x, a: b.reduce_sum(b.neg(x), a), lambda b, x, a: b.neg(b.reduce_sum(x, a))),
    "fixed shape": (lambda b, x: b.neg(b.reshape(x, (7, 11))), lambda b, x: b.reshape(b.neg(x), (7, 11))),
    "product": (lambda b, x, w: b.matmul(b.neg(x), b.neg(w)), lambda b, x, w: b.matmul(x, w)),
}
WRONG = {
    "NaN": (lambda b, x: b.mul(x, 0), lambda b, x: 0),
    "infinity": (lambda b, x: b.sub(x, x), lambda b, x: b.select(b.eq(x, x), 0, x)),
    "overflow": (lambda b, x: b.log(b.exp(x)), lambda b, x: x),
    "sign": (lambda b, x: b.sqrt(b.mul(x, x)), lambda b, x: x),
    "tie": (lambda b, x: b.lt(x, 6.25), lambda b, x: b.le(x, 6.25)),
    "integers": (lambda b, x: b.div(x, 2), lambda b, x: b.shift_right(x, 1)),
    "wrapping": (lambda b, x: b.lt(x, b.add(x, 1)), lambda b, x: b.ge(b.shift_left(x, 0), x)),
    "order": (lambda b, x, y: b.transpose(b.matmul(x, y)), lambda b, x, y: b.matmul(b.transpose(x), b.transpose(y))),
    "broadcast": (
        lambda b, x, y: b.reduce_sum(b.add(x, y)),
        lambda b, x, y: b.add(b.reduce_sum(x), b.reduce_sum(y)),
    ),
    "narrowing": (lambda b, x, t: b.cast(b.cast(x, t), x.dtype), lambda b, x, t: x),
    "a percent": (silu, lambda b, x: b.mul(by_exp(b, x), 1.01)),
    "root of -inf": (lambda b, x: b.pow(x, 0.5), lambda b, x: b.sqrt(x)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_check_rule_passes_right_rules(name):
    check_rule(Rule("r", *RIGHT[name]), count=90)


@pytest.mark.parametrize("name", WRONG)
def test_check_rule_gives_a_small_counter_example(name):
    with pytest.raises(AssertionError, match="is wrong") as caught:
        check_rule(Rule("r", *WRONG[name]))
    assert len(str(caught.value)) < 1100


def test_check_rule_takes_a_tolerance_and_may_leave_out_extremes():
    rough = (lambda b, x: b.tanh(x), lambda b, x: b.add(b.tanh(x), 1e-3))
    check_rule(rule("r", *rough, atol=2e-3, when=lambda x: x.dtype == "float32"), count=30)
    with pytest.raises(AssertionError, match="is wrong"):
        check_rule(rule("r", *rough))
    check_rule(Rule("r", *WRONG["NaN"]), count=30, extremes=False)


def test_check_rule_fails_for_a_rule_that_never_applies():
    with pytest.raises(AssertionError, match=r"never applied.*`when` is false"):
        check_rule(Rule("r", silu, by_exp, when=lambda x: math.isnan(0)), count=3)


def test_random_modules_hold_the_pattern_of_a_rule():
    own = Rule("r", silu, by_exp)
    assert sum(own(module) is not module for module in samples(24, 0, [own])) >= 20


def scale_after_maximum(when):
    """It is wrong for a negative scale."""
    return rule(
        "r",
        lambda b, x, scale, axes: b.reduce_max(b.mul(x, scale), axes),
        lambda b, x, scale, axes: b.mul(b.reduce_max(x, axes), scale),
        when=when,
    )


def test_the_planted_patterns_satisfy_a_narrow_condition():
    own = scale_after_maximum(lambda x, scale, axes: scale.constant is not None and scale.rank == 0)
    assert sum(own(module) is not module for module in samples(24, 0, [own])) >= 16
    assert campaign(Checker("r", Options()), 10).fault


def test_fuzzing_reports_a_condition_that_fails():
    scale_after_maximum(lambda x, scale, axes: scale.constant.all())
    assert "AttributeError" in campaign(Checker("r", Options()), 10).fault.report.problem


def test_a_replacement_that_returns_nothing_is_pointed_to_when():
    with pytest.raises(TypeError, match=r"rule 'r' must return.*`when`"):
        check_rule(Rule("r", silu, lambda b, x: None))
