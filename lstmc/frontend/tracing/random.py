"""Random numbers as pure functions of a key, which is an array of two uint32. One key always gives the same values."""

from __future__ import annotations

from typing import Any

from lstmc.errors import Error
from lstmc.frontend.library import random, ranking
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.promotion import converted
from lstmc.frontend.tracing.shapes import one_axis
from lstmc.frontend.tracing.staging import dimension, dimensions, is_number, lift, operation, value_of
from lstmc.ir import TensorType, Value, ops
from lstmc.ir.shapes.dims import Shape
from lstmc.ir.types import FLOAT32, FLOAT64, DType, as_dtype, computation_dtype, is_float, is_integer

__all__ = ["bernoulli", "categorical", "fold_in", "key", "normal", "split", "uniform"]


def whole_number(x: Any, what: str) -> Value:
    value = value_of(x, what)
    if value.rank or not is_integer(value.dtype):
        raise Error(f"{what} must be one integer, not {value.type}")
    return value


def _key(x: Any) -> Value:
    value = value_of(x, "a key")
    if value.dtype != random.WORD or not builder().sizes.match_shapes(value.shape, (2,)):
        raise Error(
            f"a key is uint32[2], not {value.type}; make one with ops.random.key(seed), and use scan or vmap for many"
        )
    return value


def _shape(shape: Any) -> Shape:
    return TensorType(dimensions(shape, "a size")).shape


def _float_type(dtype: Any) -> DType:
    if not is_float(checked := as_dtype(dtype)):
        raise Error(f"random numbers of this kind need a float dtype, not {checked}")
    return checked


@operation
def key(seed: Any) -> Any:
    """The key of an integer of up to 64 bits. Under `jit`, pass the seed as an argument."""
    return random.seeded(builder(), whole_number(seed, "a seed"))


@operation
def split(key: Any, num: Any = 2) -> Any:
    """`num` independent keys, as rows. Use them in place of `key`, not beside it."""
    b = builder()
    return b.stack(random.encrypted(b, _key(key), b.iota(dimension(num, "the number of keys"))), 1)


@operation
def fold_in(key: Any, data: Any) -> Any:
    """The key that `split(key, n)[data]` would be, for an integer such as a step's number."""
    return random.folded(builder(), _key(key), whole_number(data, "the data of fold_in"))


@operation
def uniform(key: Any, shape: Any = (), dtype: Any = "float32", minval: Any = 0, maxval: Any = 1) -> Any:
    """`minval + u * (maxval - minval)`, for `u` uniform in [0, 1)."""
    b, dtype, shape = builder(), _float_type(dtype), _shape(shape)
    low, high = (b.broadcast(b.cast(converted(lift(x, "a bound"), dtype), FLOAT64), shape) for x in (minval, maxval))
    unit = random.uniform(b, _key(key), shape, dtype)
    if is_number(minval) and is_number(maxval) and (minval, maxval) == (0, 1):
        return unit
    # The product of two float32 is exact in float64, so it does not matter whether native code fuses it with the sum.
    span = b.cast(b.cast(b.sub(high, low), computation_dtype(dtype)), FLOAT64)
    return b.cast(b.add(b.mul(b.cast(unit, FLOAT64), span), low), dtype)


@operation
def normal(key: Any, shape: Any = (), dtype: Any = "float32") -> Any:
    """Draw from the normal distribution with a mean of 0 and a variance of 1."""
    return random.normal(builder(), _key(key), _shape(shape), _float_type(dtype))


@operation
def bernoulli(key: Any, p: Any = 0.5, shape: Any = None) -> Any:
    """Bools that are true with probability `p`, which broadcasts to `shape`."""
    b, chance = builder(), lift(p, "a probability")
    dtype = FLOAT64 if chance.dtype == FLOAT64 and not chance.weak else FLOAT32
    shape = chance.type.shape if shape is None else _shape(shape)
    return b.lt(random.uniform(b, _key(key), shape, dtype), b.broadcast(converted(chance, dtype), shape))


@operation
def categorical(key: Any, logits: Any, axis: Any = -1, shape: Any = None) -> Any:
    """Indices along `axis`, with the probabilities `softmax(logits)`. The other axes broadcast to `shape`."""
    b, scores = builder(), value_of(logits, "the logits")
    scores = b.cast(scores, computation_dtype(scores.dtype) if is_float(scores.dtype) else FLOAT64)
    scores = b.move_axis(scores, one_axis(axis, scores.rank), -1)
    # Beside large logits, such as a mask of -1e9, the noise would round away. Equal infinities have no difference.
    largest = b.reduce(ops.REDUCE_MAX, scores, [scores.rank - 1], keepdims=True)
    scores = b.select(b.eq(scores, largest), 0, b.sub(scores, largest))
    if shape is not None:
        scores = b.broadcast(scores, (*_shape(shape), scores.shape[-1]))
    return ranking.arg_extreme(
        b, b.add(scores, random.gumbel(b, _key(key), scores.shape, scores.dtype)), scores.rank - 1
    )
