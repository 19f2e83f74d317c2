"""Products with symmetric weights, against NumPy in float64."""

import numpy as np
import pytest

import lstmc
from lstmc import TensorType
from tests.backend.llvm.test_bounds import TARGETS, run_guarded

rng = np.random.default_rng(0)


def fourier_basis(size):
    n = np.arange(size)[:, None]
    angles = 2 * np.pi * n * np.arange(size // 2 + 1) / size
    return (np.hamming(size + 1)[:-1, None] * np.hstack([np.cos(angles), -np.sin(angles)])).astype("float32")


def filters(taps, *signs):
    weights = rng.standard_normal((len(signs), taps, 70), "float32") / 8
    return np.hstack([each + sign * each[::-1] for each, sign in zip(weights, signs, strict=True)])


def changed(weights, value):
    weights[9, -3] = value
    return weights


def product_with(weights):
    return lstmc.trace(lambda x: x @ weights, TensorType(("B", len(weights))))


def depths(module):
    return [node.operands[1].shape[0] for node in module.walk() if node.op == "matmul"]


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (fourier_basis(128), [65, 65]),
        (fourier_basis(75), [38, 38]),
        (filters(65, 1), [33]),
        (filters(64, -1, 1), [32, 32]),
        (filters(64, 1, -1, 1), [64]),
        (filters(20, 1), [20]),
        (changed(fourier_basis(128), 0.5), [128]),
        (changed(filters(64, 1), np.inf), [64]),
    ],
)
def test_only_symmetric_weights_are_halved(weights, expected):
    module, x = product_with(weights), rng.standard_normal((7, len(weights)), "float32")
    assert depths(lstmc.passes.run(module, "halve-symmetric")) == expected
    (found,) = run_guarded(module, [{"x": x}], TARGETS[0])
    np.testing.assert_allclose(found["output"], x.astype(float) @ weights, atol=3e-5)


def test_a_huge_pair_of_weights_does_not_hide_that_the_others_differ():
    weights = rng.standard_normal((64, 64), "float32")
    weights[[0, -1]] = 1e30
    assert depths(lstmc.passes.run(product_with(weights), "halve-symmetric")) == [64]


def test_infinities_and_nans_spread_as_in_the_whole_product():
    module, x = product_with(weights := filters(65, 1, -1)), np.ones((5, 65), "float32")
    x[0, 32], x[1, 3], x[2, [3, -4]], x[3, [3, -4]], x[4, 0] = np.inf, np.inf, np.inf, (np.inf, -np.inf), np.nan
    with np.errstate(invalid="ignore"):
        expected = (x[:, :, None] * weights).sum(1)
    np.testing.assert_array_equal(lstmc.compile(module).run({"x": x})["output"], expected)


def test_two_huge_inputs_do_not_overflow_together():
    weights, x = filters(65, 1, -1) / 4, np.zeros((2, 65), "float32")
    x[:, 3], x[:, -4], x[1, 32] = 3e38, (3e38, -3e38), 3e38
    found = lstmc.compile(product_with(weights)).run({"x": x})["output"]
    np.testing.assert_allclose(found, np.float64(x) @ weights, atol=1e32)
