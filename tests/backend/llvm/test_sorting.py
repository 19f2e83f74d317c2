import numpy as np
import pytest

import lstmc
from lstmc import ops


def keys(dtype, shape):
    """Many ties, with the ends of the type's range among them."""
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        values = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-40, *rng.normal(size=30)]
    else:
        limits = np.iinfo(dtype)
        values = [limits.min, limits.max, 0, *rng.integers(limits.min, limits.max, 30)]
    return rng.choice(np.array(values, dtype), shape)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "uint32", "int8", "float64"])
def test_rows_of_any_length_sort_stably(dtype):
    def both(x):
        return ops.argsort(x), ops.top_k(x, x.shape[1])[1]

    native = lstmc.jit(both, dynamic={"x": {1: "N"}})
    for length in (0, 1, 2, 7, 8, 9, 16, 17, 24, 40, 63, 100, 257, 1000):
        x = keys(dtype, (3, length))
        ascending, descending = native(x)
        np.testing.assert_array_equal(ascending, np.argsort(x, kind="stable"))
        np.testing.assert_array_equal(descending, both(x)[1])


@pytest.mark.parametrize("count", [1, 3, 20])
def test_the_first_few_are_the_same_by_heap_or_by_sorting(count):
    x = keys("float32", (5, 200))
    np.testing.assert_array_equal(lstmc.jit(lambda x: ops.top_k(x, count)[1])(x), ops.top_k(x, count)[1])


def test_a_sort_along_the_first_axis():
    x = keys("float32", (21, 5))
    np.testing.assert_array_equal(lstmc.jit(lambda x: ops.sort(x, 0))(x), np.sort(x, 0))
