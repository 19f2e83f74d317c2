"""The interpreter is every other test's oracle, so here it meets NumPy and values worked out by definition."""

import itertools
import math

import numpy as np
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.ir import Builder, TensorType
from lstmc.ir.types import BFLOAT16

X = np.random.default_rng(0).uniform(0.1, 2, (3, 4, 5))
NAN, INF = math.nan, math.inf


def run(build, *arrays):
    b = Builder()
    inputs = {f"x{index}": np.asarray(array) for index, array in enumerate(arrays)}
    result = build(b, *(b.input(name, TensorType.of(array)) for name, array in inputs.items()))
    output = interpret(b.module({"y": result}), inputs)["y"]
    assert TensorType.of(output) == result.type
    return output


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        *[
            (getattr(Builder, name), getattr(np, name)(X))
            for name in ("tanh", "exp", "expm1", "log", "log1p", "sin", "cos", "sqrt", "floor", "ceil", "round")
        ],
        (Builder.sigmoid, 1 / (1 + np.exp(-X))),
        (lambda b, x: b.pow(x, b.index(x, 0, 1)), X ** X[1]),
        (lambda b, x: b.clip(x, 0.5, 1), X.clip(0.5, 1)),
        (lambda b, x: b.transpose(x, (2, 0, 1)), X.transpose(2, 0, 1)),
        (lambda b, x: b.move_axis(x, 0, -1), np.moveaxis(X, 0, -1)),
        (lambda b, x: b.expand_dims(x, 0, -1), X[None, ..., None]),
        (lambda b, x: b.flip(x, 1), X[:, ::-1]),
        (lambda b, x: b.split(x, 2, [2, 3])[1], X[..., 2:]),
        (lambda b, x: b.stack([x, b.neg(x)], -1), np.stack([X, -X], -1)),
        (lambda b, x: b.pad(x, 1, 2, 1, 7), np.pad(X, [(0, 0), (2, 1), (0, 0)], constant_values=7)),
        (lambda b, x: b.window(x, 2, 2, stride=2, dilation=2), X[..., [[0, 2], [2, 4]]]),
        (lambda b, x: b.reduce_sum(x, (0, -1), keepdims=True), X.sum((0, 2), keepdims=True)),
        (lambda b, x: b.reduce_prod(x, 1), X.prod(1)),
        (Builder.reduce_max, X.max()),
        (lambda b, x: b.reduce_min(b.slice(x, 0, 0, 0), 0), np.full((4, 5), INF)),
        (lambda b, x: b.matmul(x, b.swap_axes(x, 1, 2)), np.einsum("bik,bjk->bij", X, X)),
        (lambda b, x: b.matmul(x, b.transpose(b.index(x, 0, -1))), np.einsum("bik,jk->bij", X, X[-1])),
        (lambda b, x: b.gather(x, b.constant([[3, 0], [1, 1]]), 1), X[:, [[3, 0], [1, 1]]]),
    ],
)
def test_against_numpy(build, expected):
    np.testing.assert_allclose(run(build, X), expected, rtol=1e-13, strict=True)


@pytest.mark.parametrize(
    ("build", "operands", "expected"),
    [
        (Builder.div, ([7, -7, 7, -(2**63)], [2, 2, 0, -1]), [3, -3, 0, -(2**63)]),
        (Builder.rem, ([7, -7, 7], [-2, 2, 0]), [1, -1, 0]),
        (Builder.add, (np.int8([127]), np.int8([1])), [-128]),
        (Builder.shift_left, ([1, 1, 1], [3, 64, -1]), [8, 0, 0]),
        (Builder.shift_right, ([-8, -8, 8], [1, 99, 99]), [-4, -1, 0]),
        (Builder.maximum, ([NAN, 1], [1, NAN]), [NAN, NAN]),
        (Builder.round, ([0.5, 1.5, -2.5],), [0, 2, -2]),
        (Builder.sigmoid, ([-INF, -1000, INF],), [0, 0, 1]),
        (Builder.erf, ([0, INF, -INF],), [0, 1, -1]),
        (Builder.sign, ([-2, 0, NAN],), [-1, 0, NAN]),
        (lambda b, x: b.cast(x, "int8"), ([-1.9, 1e9, -INF, NAN],), [-1, 127, -128, 0]),
        (lambda b, x: b.cast(x, "uint64"), ([-1, 1e30],), np.uint64([0, 2**64 - 1])),
        (lambda b, x: b.cast(x, "bool"), ([0, 0.1, NAN],), [False, True, True]),
        (lambda b, x: b.cast(b.cast(x, BFLOAT16), "float32"), ([257.0, 259.0],), [256, 260]),
        (lambda b, x: b.sub(b.add(x, 1), x), (np.float16([2048]),), [0]),
        (Builder.matmul, (np.float16([2048, 1, 1]), np.ones((3, 1), "float16")), [2050]),
        (Builder.gather, ([5, 6], [1, 2, -1]), [6, 0, 0]),
        (Builder.scatter, ([5, 6], [0, 0, 2, -1], [1, 2, 3, 4]), [2, 6]),
        (lambda b, *operands: b.scatter(*operands, add=True), ([5, 6], [0, 0, 2], [1, 2, 3]), [8, 6]),
        (lambda b, i: b.checked_indices(i, 3, "outside"), ([-3, 2],), [0, 2]),
    ],
)
def test_edge_cases(build, operands, expected):
    np.testing.assert_array_equal(run(build, *operands), expected)


def test_a_failed_check_gives_its_message():
    with pytest.raises(lstmc.Error, match="outside"):
        run(lambda b, i: b.checked_indices(i, 3, "outside"), [0, 3])


@pytest.mark.parametrize("step", [1, 2, 3, -1, -2])
def test_a_range_of_a_symbolic_axis_is_pythons_slice(step):
    ranges = list(itertools.product([None, 0, 2, 9, -1, -4], repeat=2))
    b = Builder()
    x = b.input("x", TensorType(("T",), "int64"))
    module = b.module({str(limits): b.slice_range(x, 0, *limits, step) for limits in ranges})
    assert module.constraints == ()
    for items in (list(range(length)) for length in (0, 1, 2, 3, 5, 11)):
        found = [output.tolist() for output in interpret(module, {"x": items}).values()]
        assert found == [items[start:stop:step] for start, stop in ranges]


@pytest.mark.parametrize(
    ("reverse", "x", "last", "ys"),
    [(False, [1, 2, 3], 9123, [9, 91, 912]), (True, [1, 2, 3], 9321, [932, 93, 9]), (True, [], 9, [])],
)
def test_scan(reverse, x, last, ys):
    b = Builder()
    xs = b.input("x", TensorType(("T",), "int64"))
    (h,), (y,) = b.scan(lambda b, h, x: ([b.add(b.mul(*h, 10), *x)], h), [b.constant(9)], [xs], reverse=reverse)
    outputs = interpret(b.module({"h": h, "y": y}), {"x": x})
    assert (outputs["h"], outputs["y"].tolist()) == (last, ys)


def test_a_result_over_the_limit_is_refused_before_it_is_made():
    b = Builder()
    x = b.input("x", TensorType(("T",)))
    module = b.module({"y": b.add(b.broadcast(x, x.shape * 3), 1)})
    with pytest.raises(lstmc.Error, match="limit"):
        interpret(module, {"x": np.zeros(10_000)})


@pytest.mark.parametrize("exponent", [0.5, [0.5] * 4])
def test_a_power_does_not_depend_on_the_shape_of_its_exponent(exponent):
    found = run(Builder.pow, [-INF, -0.0, 4, -1], exponent)
    np.testing.assert_equal(found.tolist(), [INF, 0.0, 2, NAN])


def test_an_empty_slice_may_start_anywhere():
    assert run(lambda b, x: b.slice(x, 0, 10**30, 0), X).shape == (0, 4, 5)
