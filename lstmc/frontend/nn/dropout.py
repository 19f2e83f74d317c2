"""Dropout as plain integer arithmetic on a run-time seed, so that every backend draws the same mask."""

from __future__ import annotations

from lstmc.ir import Builder, Value
from lstmc.ir.shapes import dims

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_SPLITMIX64 = (30, 0xBF58476D1CE4E5B9, 27, 0x94D049BB133111EB, 31)
_MURMUR32 = (16, 0x85EBCA6B, 13, 0xC2B2AE35, 16)


def dropout(b: Builder, x: Value, rate: float, seed: Value, stream: int) -> Value:
    """Zero each element with probability `rate` and scale the rest up. Each `stream` of a seed is independent."""
    if rate == 1:
        return b.zeros(x.type)
    return b.select(b.ge(random_bits(b, x.shape, seed, stream), int(rate * 2**32)), b.mul(x, 1 / (1 - rate)), 0)


def random_bits(b: Builder, shape: dims.Shape, seed: Value, stream: int) -> Value:
    """Uniform uint32."""
    key = _mixed(
        b, b.add(_mixed(b, b.cast(seed, "uint64"), *_SPLITMIX64), (stream + 1) * _GOLDEN_RATIO % 2**64), *_SPLITMIX64
    )
    # The work per element is in 32 bits, as many CPUs have no vector multiply of 64.
    bits = b.cast(b.reshape(b.iota(dims.product(shape)), shape), "uint32")
    for half in (key, b.shift_right(key, 32)):
        bits = _mixed(b, b.xor(bits, b.cast(half, "uint32")), *_MURMUR32)
    return bits


def _mixed(b: Builder, x: Value, first: int, factor: int, second: int, next_factor: int, third: int) -> Value:
    """A bijection in which every bit of `x` affects every bit of the result."""
    x = b.mul(b.xor(x, b.shift_right(x, first)), factor)
    x = b.mul(b.xor(x, b.shift_right(x, second)), next_factor)
    return b.xor(x, b.shift_right(x, third))
