"""The error bounds that docs/numerics.md states, over the whole range of each type."""

import math

import numpy as np
import pytest

from lstmc.ir.ops import elementwise as ops
from lstmc.ir.types import FLOAT32, FLOAT64
from tests.backend.llvm.harness import RUNNABLE, compile_maps

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE),
]
both_widths = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)

# The reference, and the relative bounds in float32 and float64.
BOUNDS = {
    ops.TANH: (np.tanh, 6e-7, 6e-16),
    ops.SIGMOID: (lambda x: 1 / (1 + np.exp(-x)), 6e-6, 5e-16),
    ops.EXP: (np.exp, 2e-7, 3e-16),
    ops.EXPM1: (np.expm1, 3e-7, 5e-16),
    ops.LOG: (np.log, 2e-7, 3e-16),
    ops.LOG1P: (np.log1p, 3e-7, 5e-16),
    ops.ERF: (np.vectorize(math.erf, otypes=[float]), 3e-7, 5e-16),
    ops.SIN: (np.sin, 2e-7, 6e-16),
    ops.COS: (np.cos, 2e-7, 6e-16),
    ops.ATAN: (np.arctan, 3e-7, 5e-16),
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]


def native(target, op, dtype, flush=False):
    return compile_maps(target, [(op, [dtype] * op.arity, dtype)], target.lanes(dtype), flush)[0]


def whole_range(dtype, count=20_000):
    """Random bit patterns, which cover every exponent, and denser samples where the functions change."""
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    edges = np.array([limits.max, limits.tiny, limits.smallest_subnormal, limits.eps], dtype)
    parts = [
        random.integers(0, 256, count * dtype.itemsize, dtype=np.uint8).view(dtype),
        *(random.uniform(-size, size, count) for size in (2, 10, 110, 750)),
        *(center + random.normal(0, 1e-3, 200) for center in (1, -1, *np.log(edges))),
        np.arange(1, 2000) * (np.pi / 2),
        [6381956970095103 * 2.0**797, 16367173 * 2.0**72],  # the floats nearest to a multiple of pi / 2
        edges,
        -edges,
        SPECIAL,
    ]
    return np.concatenate(parts).astype(dtype)


def assert_within(found, exact, bound, floor):
    rounded = exact.astype(found.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    error = np.maximum(abs(found[finite] - exact[finite]) - floor, 0)
    assert np.all(error <= bound * abs(exact[finite])), np.nanmax(error / abs(exact[finite]))


@both_widths
@pytest.mark.parametrize("op", BOUNDS, ids=lambda op: op.name)
def test_relative_error(target, op, dtype):
    reference, *bounds = BOUNDS[op]
    x, limits = whole_range(dtype), np.finfo(dtype)
    exact = reference(x.astype(FLOAT64 if dtype == FLOAT32 or op is ops.ERF else np.longdouble))
    floor = limits.smallest_subnormal
    if op is ops.SIGMOID:
        floor = np.where(exact < 85 * limits.tiny, exact, 0)[np.isfinite(exact)]
    assert_within(native(target, op, dtype)(x), exact, bounds[dtype == FLOAT64], floor)


@both_widths
@pytest.mark.parametrize("op", BOUNDS, ids=lambda op: op.name)
def test_flushing_denormals_changes_nothing_else(target, op, dtype):
    x = whole_range(dtype, 2000)
    x = x[~(abs(x) < np.finfo(dtype).tiny)]
    plain, flushed = (native(target, op, dtype, flush)(x) for flush in (False, True))
    np.testing.assert_allclose(flushed, plain, rtol=0, atol=np.finfo(dtype).tiny)


@both_widths
def test_tanh_is_odd_and_saturates_exactly(target, dtype):
    tanh, x = native(target, ops.TANH, dtype), whole_range(dtype)
    np.testing.assert_array_equal(tanh(-x), -tanh(x))
    assert np.nanmax(abs(tanh(x))) == 1
    assert np.all(tanh(x[x > 20]) == 1)
    tiny = x[abs(x) < 1e-17]
    np.testing.assert_array_equal(tanh(tiny), tiny)


@both_widths
def test_sigmoid_stays_in_range_and_saturates_exactly(target, dtype):
    sigmoid, x = native(target, ops.SIGMOID, dtype), whole_range(dtype)
    np.testing.assert_allclose(sigmoid(x), ops.SIGMOID.evaluate(x), rtol=0, atol=3e-7)
    assert (np.nanmin(sigmoid(x)), np.nanmax(sigmoid(x))) == (0, 1)
    np.testing.assert_array_equal(sigmoid(np.array([-np.inf, -800, 0, 40, np.inf], dtype)), [0, 0, 0.5, 1, 1])


@both_widths
def test_pow_error_up_to_overflow(target, dtype):
    random, limits = np.random.default_rng(1), np.finfo(dtype)
    x = np.concatenate([abs(whole_range(dtype)), random.uniform(0.7, 1.42, 50_000).astype(dtype)])
    y = (random.uniform(-1.1, 1.1, x.size) * np.log(limits.max) / np.log(x)).astype(dtype)
    exact = np.power(x.astype(np.longdouble), y.astype(np.longdouble))
    bound = 1e-7 if dtype == FLOAT32 else 3e-16
    assert_within(native(target, ops.POW, dtype)(x, y), exact, bound, limits.smallest_subnormal)


@both_widths
def test_pow_is_exact_where_the_result_is_whole(target, dtype):
    pairs = [(x, y) for x in range(-200, 200) for y in range(54) if abs(x**y) <= 2 ** (np.finfo(dtype).nmant + 1)]
    x, y = np.array(pairs, dtype).T
    np.testing.assert_array_equal(native(target, ops.POW, dtype)(x, y), [x**y for x, y in pairs])


@both_widths
def test_pow_special_cases(target, dtype):
    values = np.array([*SPECIAL, 0.25, -0.25, 4, -4, np.finfo(dtype).max, np.finfo(dtype).min], dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(values, np.append(values, dtype.type([3, -3, 0.5, -0.5]))))
    found, expected = native(target, ops.POW, dtype)(x, y), np.power(x.astype(np.longdouble), y).astype(dtype)
    np.testing.assert_allclose(found, expected, rtol=np.finfo(dtype).eps)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(expected[numbers]))
