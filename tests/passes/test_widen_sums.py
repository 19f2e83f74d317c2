"""Sums that are made one term at a time keep their digits, however long they are."""

import numpy as np
import pytest

import lstmc
from lstmc import ops

COUNT = 200_000
TENTHS, ZERO = np.full(COUNT, 0.1, "float32"), np.float32(0)


def filtered(gain, x):
    return ops.scan(lambda h, x: (0.5 * h + gain * x, h), ZERO, x)[1].sum() / 2


def counted(x):
    return ops.while_loop(lambda s: s[0] < x.shape[0] * x[0] / x[1], lambda s: (s[0] + 1, s[1] + x[s[0]]), (0, ZERO))[1]


SUMS = {
    "cumsum": lambda x: ops.cumsum(x).max(),
    "gradient of a gain": lambda x: lstmc.grad(filtered)(x[0], x),
    "gradient of a table": lambda x: lstmc.grad(lambda table: (table[x.astype(int)] * x).sum())(x[:3])[0],
    "scatter": lambda x: ops.zeros(3, "float32").at[x.astype(int)].add(x)[0],
    "loop that stops": counted,
}


@pytest.mark.parametrize("dynamic", [None, {"x": {0: "T"}}], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_keeps_its_digits(name, dynamic):
    total = lstmc.jit(SUMS[name], dynamic=dynamic)(TENTHS)
    assert total.dtype == np.float32
    np.testing.assert_allclose(total, COUNT / 10, rtol=2e-5)


@pytest.mark.parametrize("name", [name for name in SUMS if name != "loop that stops"])
def test_a_short_sum_stays_in_float32(name):
    assert "float64" not in lstmc.jit(SUMS[name]).inspect(TENTHS[:100]).dump("optimized")


def test_a_scatter_into_more_rows_than_it_adds_stays_in_float32():
    picked = lstmc.grad(lambda x, labels: ops.take_along_axis(x, labels, 1).sum())
    compiled = lstmc.jit(picked, dynamic={"x": {0: "B"}, "labels": {0: "B"}})
    assert "float64" not in compiled.inspect(np.ones((5, 7), "float32"), np.ones((5, 1), int)).dump("optimized")


@pytest.mark.parametrize("dynamic", [None, {"x": {0: "T"}}], ids=["static", "dynamic"])
def test_windows_that_overlap_are_added_in_float32(dynamic):
    def spread(x):
        return ops.conv_transpose1d(x[None], np.ones((1, 1, 20), "float32"), stride=5)

    compiled = lstmc.jit(spread, dynamic=dynamic)
    assert "float64" not in compiled.inspect(TENTHS).dump("optimized")
    np.testing.assert_allclose(compiled(TENTHS)[0, 20:-20], 0.4, rtol=1e-6)


@pytest.mark.parametrize(
    "indices",
    [
        lambda b, steps, zero: b.mul(steps, 0),
        lambda b, steps, zero: b.mul(steps, zero),
        lambda b, steps, zero: b.sub(steps, steps),
        lambda b, steps, zero: b.add(b.div(steps, COUNT), zero),
    ],
)
def test_positions_that_may_coincide_are_added_in_float64(indices):
    b = lstmc.ir.Builder()
    x, zero = b.input("x", lstmc.ir.TensorType(["T"])), b.input("zero", lstmc.ir.TensorType([], "int64"))
    total = b.scatter(b.full((3,), 0, x.dtype), indices(b, b.iota(x.shape[0]), zero), x, 0, add=True)
    assert "float64" in str(lstmc.passes.run(b.module({"total": total}), "widen-sums"))
