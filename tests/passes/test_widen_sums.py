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
