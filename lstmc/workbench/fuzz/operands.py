"""The values of a random module that is being built, and the choice of operands among them."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lstmc.ir import Builder, TensorType, Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import BOOL, FLOAT32, FLOATS, Array, DType, is_float, is_integer
from lstmc.passes.rules.rule import Rule

FIXED_SIZES = (0, *[1, 2, 3, 4, 5] * 5, 7, 8, 9, 16, 17, 33, 70)
SYMBOL_VALUES = (0, 1, 2, 3, 4, 5, 9, 19)


def random_array(rng: np.random.Generator, shape: Sequence[Any], dtype: DType, chance_of_nan: float = 0.0) -> Array:
    if dtype == BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    if is_integer(dtype):
        limits = np.iinfo(dtype)
        low, high = (limits.min, limits.max) if rng.random() < 0.15 else (max(limits.min, -2), 6)
        return rng.integers(low, high, shape, dtype, endpoint=True)
    array = rng.uniform(-1.5, 1.5, shape)
    if rng.random() < 0.2:
        array = np.asarray(np.round(array * 2) / 2)
    if array.size and rng.random() < chance_of_nan:
        array.flat[rng.integers(array.size)] = np.nan
    return array.astype(dtype)


class Draws:
    """The random numbers and the inputs of one module."""

    def __init__(self, rng: random.Random) -> None:
        self.rng, self.arrays, self.main = rng, np.random.default_rng(rng.getrandbits(32)), Builder(Sizes())
        self._names = (f"x{number}" for number in itertools.count())

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def input(self, shape: Sequence[Dim], dtype: DType = FLOAT32) -> Value:
        return self.main.input(next(self._names), TensorType(shape, dtype))


class Generator(Draws):
    """Holds what all the functions of one module share."""

    def __init__(self, rng: random.Random, extra: Sequence[str] = (), rules: Sequence[Rule] = ()) -> None:
        super().__init__(rng)
        self.extra, self.rules = extra, rules
        self.finding = {0}  # the depths at which a size may come from data
        self.symbols: list[Dim] = [dims.symbol(name) for name in rng.choice(["", "", "T", "TB"])]
        self.floats = rng.choice([[FLOAT32]] * 4 + [[rng.choice(FLOATS)], FLOATS])
        self.inexact: set[Value] = set()


def elements(shape: Sequence[Dim]) -> int:
    """The most that a value of this shape has, counting an empty axis as 1."""
    largest = dict.fromkeys("TB", max(SYMBOL_VALUES))
    return math.prod(max(dims.evaluate(size, largest), 1) for size in shape)


class Operands:
    """The `pool` of values that one function can read, at some `depth` of nesting."""

    def __init__(self, generator: Generator, b: Builder, pool: list[Value], depth: int) -> None:
        self.g, self.rng, self.chance = generator, generator.rng, generator.chance
        self.b, self.pool, self.depth = b, pool, depth
        self.used: set[Value] = set()

    def size(self) -> Dim:
        return self.rng.choice(self.g.symbols) if self.g.symbols and self.chance(0.2) else self.rng.choice(FIXED_SIZES)

    def pick(self, fits: Callable[[Value], object]) -> Value | None:
        """Mostly a recent value, so that graphs are deep."""
        fitting = [value for value in self.pool if fits(value)]
        if not fitting:
            return None
        value = fitting[-1] if self.chance(0.5) else self.rng.choice(fitting[-6:] if self.chance(0.7) else fitting)
        self.used.add(value)
        return value

    def any(self) -> Value:
        value = self.pick(bool)
        assert value  # every pool starts with one
        return value

    def pick_float(self, least_rank: int = 0) -> Value:
        value = self.pick(lambda x: is_float(x.dtype) and x.rank >= least_rank)
        return value or self.fresh([self.size() for _ in range(least_rank)], self.rng.choice(self.g.floats))

    def fresh(self, shape: Sequence[Dim], dtype: DType, constant: float = 0.5) -> Value:
        tensor = TensorType(shape, dtype)
        if self.chance(0.08):
            return self.b.full(shape, self.rng.choice([0, 1]), dtype)
        if tensor.rank and self.chance(0.2):
            return self.strided(tensor, constant)
        if tensor.is_static and self.chance(constant):
            return self.b.constant(random_array(self.g.arrays, shape, tensor.dtype))
        return self.g.input(shape, dtype)

    def strided(self, tensor: TensorType, constant: float) -> Value:
        """A fresh value behind a view, so that kernels meet zero, negative and swapped strides."""
        b, shape, kind = self.b, tensor.shape, self.rng.choice(["broadcast", "broadcast", "flip", "transpose"])
        if kind == "broadcast":
            return b.broadcast(self.fresh([self.rng.choice([1, n]) for n in shape], tensor.dtype, constant), shape)
        if kind == "flip":
            return b.flip(self.fresh(shape, tensor.dtype, constant), self.rng.randrange(tensor.rank))
        return b.transpose(self.fresh(shape[::-1], tensor.dtype, constant))

    def like(self, shape: Sequence[Dim], dtype: DType, *, exact: bool = False) -> Value:
        shape = tuple(shape)
        found = self.pick(lambda x: x.shape == shape and x.dtype == dtype and (not exact or self.is_exact(x)))
        return found if found and self.chance(0.75) else self.fresh(shape, dtype)

    def partner(self, x: Value, *, exact: bool = False) -> Value:
        """A value that broadcasts with `x`."""
        shape: Sequence[Dim] = x.shape
        if self.chance(0.4):
            shape = [1 if self.chance(0.3) else size for size in shape[self.rng.randint(0, x.rank) :]]
        elif self.chance(0.1):
            shape = [self.rng.randint(2, 4) if size == 1 else size for size in shape]
        return self.like(shape, x.dtype, exact=exact)

    def is_exact(self, value: Value) -> bool:
        return value not in self.g.inexact

    def rounded(self, value: Value) -> Value:
        if is_float(value.dtype):
            self.g.inexact.add(value)
        return value

    def moved(self, value: Value, *sources: Value) -> Value:
        return value if all(map(self.is_exact, sources)) else self.rounded(value)
