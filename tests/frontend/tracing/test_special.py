"""The special functions and their derivatives against mpmath, over their whole range."""

import numpy as np
import pytest

import lstmc
from lstmc import ops
from lstmc.frontend.library import random
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.tracer import Tracer

mp = pytest.importorskip("mpmath")

SMALL = np.geomspace(1e-15, 0.4, 20)
POSITIVE = np.concatenate([np.geomspace(1e-100, 1e100, 21), np.linspace(0.25, 12, 48), 1 + SMALL, 2 - SMALL])
NEGATIVE = -np.concatenate([SMALL, np.linspace(0.3, 30.3, 16), 7 + SMALL[4:]])
UNIT = np.concatenate([SMALL, 1 - SMALL, -SMALL, np.linspace(-0.99, 0.99, 23), [1e-300]])

# Each has the function, its derivative, the arguments, and the size below which the error counts as absolute.
FUNCTIONS = {
    "gammaln": (lambda x: mp.loggamma(x).real, mp.digamma, [*POSITIVE, *NEGATIVE], 0),
    "digamma": (mp.digamma, lambda x: mp.psi(1, x), [*POSITIVE, *NEGATIVE], 1),
    "erfc": (mp.erfc, lambda x: -2 * mp.exp(-x * x) / mp.sqrt(mp.pi), [*np.linspace(-6, 26, 129), *SMALL], 0),
    "erfinv": (mp.erfinv, lambda x: mp.exp(mp.erfinv(x) ** 2) * mp.sqrt(mp.pi) / 2, UNIT, 0),
}


def exactly(function, xs):
    with mp.workdps(40):
        return np.array([float(function(mp.mpf(x))) for x in xs])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_derivatives(name):
    (value, derivative, xs, floor), function = FUNCTIONS[name], getattr(ops, name)
    found, slopes = lstmc.jit(lambda x: (function(x), lstmc.grad(lambda y: function(y).sum())(x)))(np.array(xs))
    np.testing.assert_allclose(found, exactly(value, xs), rtol=1e-13, atol=1e-14 * floor)
    np.testing.assert_allclose(slopes, exactly(derivative, xs), rtol=1e-11, atol=1e-13 * (name != "digamma"))


def test_erfinv_between_the_points_of_its_fit():
    xs = np.concatenate([np.linspace(-0.999, 0.999, 150), 1 - np.geomspace(2.0**-53, 1e-3, 150)])
    np.testing.assert_allclose(lstmc.jit(ops.erfinv)(xs), exactly(mp.erfinv, xs), rtol=1e-13)


def test_poles_and_ends():
    inf, nan = np.inf, np.nan
    for function, xs, expected in [
        (ops.lgamma, [0, -3, inf, -inf, nan, 1, 2], [inf, inf, inf, inf, nan, 0, 0]),
        (ops.digamma, [0, -0.0, -3, inf, -inf, nan], [-inf, inf, nan, inf, nan, nan]),
        (ops.erfc, [inf, -inf, nan, 0], [0, 2, nan, 1]),
        (ops.erfinv, [1, -1, 1.5, nan, 0], [inf, -inf, nan, nan, 0]),
    ]:
        np.testing.assert_array_equal(function(np.float32(xs)), np.float32(expected), strict=True)


def test_the_slope_of_a_gamma_draw():
    pairs = [(0.01, 1e-40), (0.01, 0.9), (0.1, 0.2), (0.5, 1.1), (0.9, 9), (3, 1e-3), (3, 3), (50, 40), (900, 950)]

    def exact(pair):
        a, x = map(mp.mpf, pair)
        return mp.diff(lambda a: mp.gammainc(a, x, regularized=True), a) * mp.gamma(a) * mp.exp(x) / x ** (a - 1)

    with mp.workdps(30):
        expected = [float(exact(pair)) for pair in pairs]
    slope = lstmc.jit(lambda a, x: Tracer(random.gamma_slope(builder(), a.value, x.value)))
    np.testing.assert_allclose(slope(*np.array(pairs).T.copy()), expected, rtol=1e-5)
