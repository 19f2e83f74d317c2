"""Sizes and what is proved about them, against plain integer arithmetic over a grid of values."""

import itertools
import operator
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lstmc
from lstmc.ir.shapes import bounds, dims
from lstmc.ir.shapes.dims import as_dim
from lstmc.ir.sizes import Constraint, Sizes

T, B = dims.symbol("T"), dims.symbol("B")
GRID = [{"T": t, "B": b} for t, b in itertools.product([0, 1, 2, 3, 4, 5, 7, 12, 100], [0, 1, 2, 3, 8])]
RELATIONS = {">=": operator.ge, "<=": operator.le, "==": operator.eq}
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (lambda a, b: dims.apply("//", a, b), lambda a, b: a // b if b else 0),
    "min": (dims.minimum, min),
    "max": (dims.maximum, max),
}

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


class Expression(NamedTuple):
    dim: dims.Dim
    values: tuple[int, ...]  # at each point of the grid, worked out without `dims`


def leaf(atom):
    return Expression(as_dim(atom), tuple(point.get(atom, atom) for point in GRID))


def combine(name, left, right):
    symbolic, plain = OPERATIONS[name]
    return Expression(symbolic(left.dim, right.dim), tuple(map(plain, left.values, right.values)))


expressions = st.recursive(
    st.sampled_from(["T", "T", "T", "B", "B", 1, 2, 3, 4, 7, 0, -2]).map(leaf),
    lambda parts: st.builds(combine, st.sampled_from(list(OPERATIONS)), parts, parts),
    max_leaves=7,
)
facts = st.tuples(expressions, st.sampled_from(list(RELATIONS)), expressions)


def values_of(dim):
    return tuple(dims.evaluate(dim, point) for point in GRID)


@seeded
@given(expressions)
def test_the_canonical_form_keeps_the_value_and_reads_back(expression):
    assert values_of(expression.dim) == expression.values
    assert as_dim(str(expression.dim)) == expression.dim


@seeded
@given(expressions)
def test_bounds_hold(expression):
    dim, values = expression
    low, high = bounds.interval(dim, {})
    assert low <= min(values) <= max(values) <= high
    assert not bounds.is_non_negative(dim, {}) or min(values) >= 0
    bound = values_of(bounds.increasing_bound(dim))
    for (i, small), (j, large) in itertools.product(enumerate(GRID), repeat=2):
        if small["T"] <= large["T"] and small["B"] <= large["B"]:
            assert values[i] <= bound[i] <= bound[j]


@pytest.mark.parametrize("text", ["-((-T)//500)", "B*max((T-B)//500, 0)", "max(B - (B-T)//500, 0)"])
def test_an_increasing_bound_keeps_a_divisor(text):
    assert dims.evaluate(bounds.increasing_bound(as_dim(text)), {"T": 50_000, "B": 1}) <= 102


@seeded
@given(expressions, expressions)
def test_a_product_divides_exactly(a, b):
    if b.dim != 0:
        assert dims.exact_quotient(a.dim * b.dim, b.dim) == a.dim
    if (quotient := dims.exact_quotient(a.dim, b.dim)) is not None:
        assert values_of(quotient * b.dim) == a.values


@seeded
@given(st.lists(facts, max_size=3), expressions, expressions)
def test_what_is_proved_from_constraints_is_true(facts, a, b):
    sizes, allowed = Sizes(), set(range(len(GRID)))
    for left, relation, right in facts:
        holding = {i for i in allowed if RELATIONS[relation](left.values[i], right.values[i])}
        try:
            is_possible = sizes.assume(Constraint(left.dim, relation, right.dim))
        except lstmc.Error:
            is_possible = False
        if not is_possible:
            assert not holding
            return
        allowed = holding
    solved = {name: values_of(sizes.simplify(dims.symbol(name))) for name in "TB"}
    accepted = {
        i
        for i, point in enumerate(GRID)
        if all(solved[name][i] == point[name] for name in "TB") and all(c.holds(point) for c in sizes.constraints)
    }
    assert accepted == allowed
    simplified = values_of(sizes.simplify(a.dim))
    assert all(simplified[i] == a.values[i] for i in allowed)
    assert not sizes.at_least(a.dim, b.dim) or all(a.values[i] >= b.values[i] for i in allowed)


@pytest.mark.parametrize(
    ("text", "canonical"),
    [("T*B - B*T + 3", 3), ("(2*T + 4)//2", "T+2"), ("T//2//3", "T//6"), ("min(T, T + 1)", "T"), ("(T-1)*B", "B*T-B")],
)
def test_canonical_forms(text, canonical):
    assert as_dim(text) == canonical


def test_useful_facts_are_proved():
    assert Sizes().at_least(T, T // 2)
    assert Sizes().at_least(T, dims.minimum(T, B))
    assert not Sizes().at_least(T, 1)
    assert Sizes([Constraint(T, ">=", 7)]).simplify(dims.maximum(T - 2, 0)) == T - 2
    assert Sizes([Constraint(T // 2, ">=", 3)]).constraints == (Constraint(T, ">=", 6),)


def test_only_a_unifying_set_makes_sizes_equal():
    assert not Sizes().match(T, B)
    sizes = Sizes(unify=True)
    sizes.declare("B", anonymous=True)
    sizes.declare("T")
    assert sizes.match(T, B)
    assert sizes.simplify(B) == T


@pytest.mark.parametrize("value", ["", "T/2", "T**2", "T//0", "2.5", "f(T)", "é", "1" + " " * 9000 + "+1", True, None])
def test_what_is_not_a_size_is_refused(value):
    with pytest.raises(lstmc.Error):
        as_dim(value)


def test_a_size_cannot_grow_without_bound():
    size = T + B + 1
    with pytest.raises(lstmc.Error, match="too complex"):
        for _ in range(30):
            size = size * size
