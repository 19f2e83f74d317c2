"""Counter-based random numbers: Threefry-2x32 with 20 rounds (Salmon et al., SC 2011), in integer primitives.

An element depends only on the key and on its own index, so no backend, tiling or thread count can change it.
"""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from lstmc.frontend.library.arithmetic import negated_where
from lstmc.frontend.library.special import digamma, lgamma
from lstmc.ir import Builder, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Shape
from lstmc.ir.types import FLOAT32, FLOAT64, DType, as_dtype

WORD = as_dtype("uint32")

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_KEY_INJECTIONS = 5

# Rejection makes a fixed number of attempts, which all fail less than once in 10**9 draws.
_GAMMA_ATTEMPTS, _POISSON_ATTEMPTS = 7, 16

# Below this rate a Poisson draw searches its distribution function, over so many counts.
_LEAST_REJECTION_RATE, _SEARCHED_COUNTS = 10, 40


def words(b: Builder, x: Value) -> list[Value]:
    """The high and the low half of an integer, taken as 64 bits."""
    wide = b.cast(x, "uint64")
    return [b.cast(b.shift_right(wide, 32), WORD), b.cast(wide, WORD)]


def seeded(b: Builder, seed: Value) -> Value:
    """The key of an integer."""
    return b.stack(words(b, seed))


def encrypted(b: Builder, key: Value, counter: Value) -> list[Value]:
    """Two random words for each element of `counter`."""
    keys = [b.index(key, 0, 0), b.index(key, 0, 1)]
    keys.append(b.xor(b.xor(*keys), _PARITY))
    x, y = map(b.add, words(b, counter), keys)
    for count in range(1, _KEY_INJECTIONS + 1):
        for distance in _ROTATIONS[(count - 1) % 2]:
            x = b.add(x, y)
            y = b.xor(x, b.or_(b.shift_left(y, distance), b.shift_right(y, 32 - distance)))
        x, y = b.add(x, keys[count % 3]), b.add(y, b.add(keys[(count + 1) % 3], count))
    return [x, y]


def folded(b: Builder, key: Value, number: Value) -> Value:
    """A key that is independent of `key`, and of those of other numbers."""
    return b.stack(encrypted(b, key, number))


def _drawn(b: Builder, key: Value, shape: Shape) -> list[Value]:
    return encrypted(b, key, b.reshape(b.iota(dims.product(shape)), shape))


def uniform(b: Builder, key: Value, shape: Shape, dtype: DType) -> Value:
    """In [0, 1), with as many bits as `dtype` holds, so that nothing rounds up to 1."""
    high, low = _drawn(b, key, shape)
    bits = ml_dtypes.finfo(dtype).nmant + 1  # type: ignore[no-untyped-call]
    if bits > 32:
        coarse, fine = b.cast(high, FLOAT64), b.cast(b.shift_right(low, 64 - bits), FLOAT64)
        return b.add(b.mul(coarse, 2.0**-32), b.mul(fine, 2.0**-bits))
    whole = b.cast(b.shift_right(b.xor(high, low), 32 - bits), "int32")
    return b.cast(b.mul(b.cast(whole, FLOAT32), 2.0**-bits), dtype)


def _inside_unit(b: Builder, word: Value) -> Value:
    """In (0, 1). Backends differ in a function's last bit, which rounding from float64 to float32 then hides."""
    return b.mul(b.add(b.cast(word, FLOAT64), 0.5), 2.0**-32)


def normal(b: Builder, key: Value, shape: Shape, dtype: DType) -> Value:
    """By the transform of Box and Muller."""
    radial, angular = (_inside_unit(b, word) for word in _drawn(b, key, shape))
    return b.cast(b.mul(b.sqrt(b.mul(b.log(radial), -2)), b.cos(b.mul(angular, 2 * math.pi))), dtype)


def gumbel(b: Builder, key: Value, shape: Shape, dtype: DType) -> Value:
    return b.cast(b.neg(b.log(b.neg(b.log(_inside_unit(b, b.xor(*_drawn(b, key, shape))))))), dtype)


def _last_accepted(b: Builder, is_accepted: Value, attempts: Value, chosen: Value) -> Value:
    """The attempts lie along the first axis. Where all fail, `chosen` stays."""
    for attempt in range(dims.evaluate(attempts.shape[0], {})):
        chosen = b.select(b.index(is_accepted, 0, attempt), b.index(attempts, 0, attempt), chosen)
    return chosen


def poisson(b: Builder, key: Value, rate: Value) -> Value:
    """Counts in float64: by inversion for small rates, and otherwise by Hörmann's transformed rejection (1993)."""
    rate = b.cast(rate, FLOAT64)
    u, v = (_inside_unit(b, word) for word in _drawn(b, key, (_POISSON_ATTEMPTS, *rate.shape)))
    left, mass, count = b.index(u, 0, 0), b.exp(b.neg(rate)), b.zeros(rate.type)
    for k in range(1, _SEARCHED_COUNTS):
        left, mass = b.sub(left, mass), b.mul(mass, b.mul(rate, 1 / k))
        count = b.add(count, b.cast(b.gt(left, 0), FLOAT64))
    u = b.sub(u, 0.5)
    margin, spread = b.sub(0.5, b.abs(u)), b.add(b.mul(b.sqrt(rate), 2.53), 0.931)
    tail = b.div(b.sub(b.mul(spread, 0.02483), 0.059), margin)
    counts = b.floor(b.add(b.mul(b.add(b.mul(tail, 2), spread), u), b.add(rate, 0.43)))
    hat = b.div(b.add(b.div(1.1328, b.sub(spread, 3.4)), 1.1239), b.add(b.div(tail, margin), spread))
    density = b.sub(b.sub(b.mul(counts, b.log(rate)), rate), lgamma(b, b.add(counts, 1)))
    chosen = _last_accepted(b, b.le(b.log(b.mul(v, hat)), density), counts, b.floor(rate))
    return b.select(b.lt(rate, _LEAST_REJECTION_RATE), count, chosen)


def log_gamma(b: Builder, key: Value, concentration: Value) -> Value:
    """The logarithm of a gamma draw, in float64, by the method of Marsaglia and Tsang (2000).

    It draws with a concentration that is larger by one, and scales the result down, which serves those below 1 too.
    """
    alpha = b.cast(concentration, FLOAT64)
    d = b.add(alpha, 2 / 3)
    keys = [folded(b, key, b.constant(number, "int64")) for number in range(2)]
    normals = normal(b, keys[0], (_GAMMA_ATTEMPTS, *alpha.shape), FLOAT64)
    tests, scales = (b.log(_inside_unit(b, word)) for word in _drawn(b, keys[1], normals.shape))
    cubes = b.mul(b.log1p(b.div(normals, b.sqrt(b.mul(d, 9)))), 3)  # the logarithms; a NaN is rejected
    is_accepted = b.lt(tests, b.add(b.mul(b.mul(normals, normals), 0.5), b.mul(d, b.sub(cubes, b.expm1(cubes)))))
    chosen = _last_accepted(b, is_accepted, cubes, b.zeros(alpha.type))
    drawn = b.add(b.add(b.log(d), chosen), b.div(b.index(scales, 0, 0), alpha))
    return b.select(b.gt(alpha, 0), drawn, math.nan)


def gamma_slope(b: Builder, concentration: Value, drawn: Value) -> Value:
    """How a gamma draw x moves with its concentration at a fixed quantile (Figurnov et al., 2018), in float64.

    That is the integral of (log t - digamma(concentration)) p(t) / p(x) from x to infinity, or equally to zero. It is
    taken over u = log(t / x), on the side where the density falls, by a double exponential rule.
    """
    alpha, x = (b.expand_dims(b.cast(y, FLOAT64), -1) for y in (concentration, drawn))
    steps = np.arange(-3.25, 4.25, 0.125)
    nodes = np.exp(steps - np.exp(-steps))
    width = b.div(1, b.minimum(b.add(b.abs(b.sub(alpha, x)), b.sqrt(x)), b.select(b.lt(x, 1), alpha, math.inf)))
    width = negated_where(b, b.lt(x, b.maximum(alpha, 1)), width)
    u = b.mul(width, b.constant(nodes))
    density = b.exp(b.sub(b.mul(alpha, u), b.mul(x, b.expm1(u))))
    terms = b.mul(b.mul(b.add(b.sub(b.log(x), digamma(b, alpha)), u), density), b.mul(x, width))
    return b.reduce(ops.REDUCE_SUM, b.mul(terms, b.constant(0.125 * nodes * (1 + np.exp(-steps)))), [terms.rank - 1])


def dropout(b: Builder, key: Value, x: Value, rate: float) -> Value:
    """Zero each element with probability `rate`, and scale the rest up."""
    if rate == 1:
        return b.zeros(x.type)
    return b.select(b.ge(uniform(b, key, x.shape, FLOAT32), rate), b.mul(x, 1 / (1 - rate)), 0)
