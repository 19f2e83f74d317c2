"""Random modules with inputs for them, from a seed: `random_graph(seed)`.

Rounding may differ between two right implementations, so a step such as `floor` or `lt` is only given values that
are exact: those that no arithmetic on floats has touched.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lstmc.ir import Builder, Module, TensorType, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import BOOL, FLOAT32, FLOATS, INT64, INTEGERS, Array, DType, is_float, is_integer
from lstmc.passes.rules.rule import Rule
from lstmc.workbench.fuzz.instances import Sampler

FIXED_SIZES = (0, *[1, 2, 3, 4, 5] * 5, 7, 8, 9, 16, 17, 33, 70)
SYMBOL_VALUES = (0, 1, 2, 3, 4, 5, 9, 19)
MOST_ELEMENTS = 20_000
MOST_AXES = 5
DEEPEST_BODY = 2
DECODING = ("stopping", "ranking", "sized")
TRAINING = ("marked",)
_PLANTING_DRAWS = 60


@dataclass(frozen=True)
class RandomGraph:
    module: Module
    calls: list[dict[str, Array]] = field(repr=False)  # inputs for one call, or for several at different sizes


def random_graph(
    seed: int, moves: int | None = None, *, extra: Sequence[str] = (), rules: Sequence[Rule] = ()
) -> RandomGraph:
    """`extra` names further moves, such as those of `DECODING`. The module also holds the patterns of `rules`."""
    rng = random.Random(seed)
    module = _Generator(rng, extra, rules).module(moves or rng.randint(2, 12))
    return RandomGraph(module, random_calls(module, seed))


def random_calls(module: Module, seed: int) -> list[dict[str, Array]]:
    rng = np.random.default_rng(seed)
    choices = [
        dict(zip(module.symbols, values, strict=True))
        for values in itertools.product(SYMBOL_VALUES, repeat=len(module.symbols))
    ]
    allowed = [sizes for sizes in choices if all(fact.holds(sizes) for fact in module.entry_constraints)]
    return [
        {
            name: random_array(rng, [dims.evaluate(size, allowed[index]) for size in tensor.shape], tensor.dtype, 0.02)
            for name, tensor in module.inputs.items()
        }
        for index in rng.permutation(len(allowed))[:3]
    ]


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


class _Generator:
    """Holds what all the functions of one module share."""

    def __init__(self, rng: random.Random, extra: Sequence[str] = (), rules: Sequence[Rule] = ()) -> None:
        self.rng, self.extra, self.rules = rng, extra, rules
        self.finding = {0}  # the depths at which a size may come from data
        self.arrays = np.random.default_rng(rng.getrandbits(32))
        self.main = Builder(Sizes())
        self.symbols: list[Dim] = [dims.symbol(name) for name in rng.choice(["", "", "T", "TB"])]
        self.floats = rng.choice([[FLOAT32]] * 4 + [[rng.choice(FLOATS)], FLOATS])
        self.inexact: set[Value] = set()
        self.names = (f"x{number}" for number in itertools.count())

    def module(self, moves: int) -> Module:
        rng = self.rng
        fixed = [rng.choice(FIXED_SIZES) for _ in range(rng.randint(1, 2) - len(self.symbols) // 2)]
        shape: list[Dim] = [*self.symbols, *fixed]
        scope = _Scope(self, self.main, [self.input(TensorType(shape, rng.choice(self.floats)))], 0)
        scope.grow(moves)
        unused = [x for x in scope.pool[1:] if x not in scope.used]
        outputs = [scope.pool[-1], *unused[-4:-1], *rng.choices(scope.pool, k=rng.randint(0, 2))]
        return self.main.module({f"y{index}": value for index, value in enumerate(outputs)})

    def input(self, tensor: TensorType) -> Value:
        return self.main.input(next(self.names), tensor)


def _elements(shape: Sequence[Dim]) -> int:
    largest = dict.fromkeys("TB", max(SYMBOL_VALUES))
    return math.prod(max(dims.evaluate(size, largest), 1) for size in shape)


class _Scope:
    """One function. Each move adds a few nodes that read values from the pool, and returns the new values."""

    def __init__(self, generator: _Generator, b: Builder, pool: list[Value], depth: int) -> None:
        self.g, self.rng, self.b, self.pool, self.depth = generator, generator.rng, b, pool, depth
        self.used: set[Value] = set()

    def grow(self, moves: int) -> None:
        weights: dict[Callable[[], Value | list[Value] | None], float] = {
            self.unary: 4,
            self.binary: 6,
            self.stepped: 3,
            self.select: 1.5,
            self.cast: 1,
            self.view: 6,
            self.concat: 2,
            self.reduction: 2,
            self.product: 4,
            self.indexing: 2,
            self.source: 1,
            self.check: 0.3,
        }
        if self.depth < DEEPEST_BODY:
            weights |= {self.scan: 4 / (1 + 2 * self.depth), self.repeat: 1.5 / (1 + 4 * self.depth)}
        weights |= {getattr(self, move): 5 / (1 + self.depth) for move in self.g.extra if self.depth < DEEPEST_BODY}
        chosen = self.rng.choices(list(weights), list(weights.values()), k=moves)
        for rule in self.g.rules:
            if self.depth == 0 or self.chance(0.5):
                chosen.insert(self.rng.randint(0, len(chosen)), functools.partial(self.planted, rule))
        for move in chosen:
            made = move()
            for value in made if isinstance(made, list) else [made]:
                if value is not None and value.rank <= MOST_AXES and _elements(value.shape) <= MOST_ELEMENTS:
                    self.pool.append(value)

    # Choosing operands

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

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
        return self.g.input(tensor)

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

    # Moves

    def planted(self, rule: Rule) -> Value | None:
        """An instance of a rule's pattern, on values from the pool where their types suit it.

        One that the rule refuses is the last resort, since a `when` may ask about what lies around the match.
        """
        sampler, like, chosen = Sampler(rule, self.rng), self.any().type, None
        for _ in range(_PLANTING_DRAWS):
            if not (instance := sampler.instance(self.rng.choice(["near one", "round"]), like)):
                break
            if instance.takes_any_sizes and (chosen := instance).is_accepted:
                break
            # The pool's type may be one that the rule never accepts.
            like = like if self.chance(0.9) else sampler.base(is_static=True)
        return self.rounded(chosen.emit(self.b, lambda _, x: self.like(x.shape, x.dtype))) if chosen else None

    def unary(self) -> Value:
        b, x = self.b, self.pick_float()
        names = ["tanh", "sigmoid"] * 3 + ["neg", "abs", "exp", "expm1", "sin", "cos", "erf", "atan", "root"]
        name = self.rng.choice(names)
        if name == "root":
            x, name = b.add(b.abs(x), 0.5), self.rng.choice(["sqrt", "log", "log1p"])
        elif name.startswith("exp"):
            x = b.minimum(x, 2)
        return self.rounded(b.apply(name, x))

    def binary(self) -> Value:
        b, x = self.b, self.pick(lambda x: x.dtype != BOOL) or self.pick_float()
        y = self.partner(x) if self.chance(0.85) else b.constant(self.rng.choice([0, 1, 2]), x.dtype)
        x, y = self.rng.sample([x, y], 2)
        names = ["add", "mul"] * 3 + ["sub", "sub", "maximum", "minimum", "div"]
        name = self.rng.choice([*names, "pow"] if is_float(x.dtype) else [*names, "rem", "shift_left", "shift_right"])
        if name == "pow":
            x, y = b.add(b.abs(x), 0.5), b.tanh(y)
        elif name == "div" and is_float(x.dtype):
            y = b.add(b.abs(y), 0.5)
        return self.rounded(getattr(b, name)(x, y))

    def stepped(self) -> Value | None:
        """An op that is not continuous."""
        b, x = self.b, self.pick(self.is_exact)
        if x is None:
            return None
        binary = ["eq"] + ["lt", "le"] * (x.dtype != BOOL) + ["and_", "or_", "xor"] * (not is_float(x.dtype))
        unary = ["floor", "round"] if is_float(x.dtype) else ["not_"] + ["neg", "abs"] * (x.dtype != BOOL)
        name = self.rng.choice([*binary, *unary, "cast", "cast"])
        if name == "cast":
            return b.cast(x, self.rng.choice([*INTEGERS, INT64, BOOL]))
        return b.apply(name.rstrip("_"), x, *([] if name in unary else [self.partner(x, exact=True)]))

    def select(self) -> Value:
        x = self.any()
        condition, y = self.like(x.shape[self.rng.randint(0, x.rank) :], BOOL), self.partner(x)
        return self.moved(self.b.select(condition, *self.rng.sample([x, y], 2)), x, y)

    def cast(self) -> Value:
        x = self.any()
        x = self.b.cast(x, "int8") if is_integer(x.dtype) else x
        return self.rounded(self.b.cast(x, self.rng.choice(FLOATS if self.chance(0.3) else self.g.floats)))

    def view(self) -> Value:
        b, rng, x = self.b, self.rng, self.any()
        kind = rng.choice(["slice", "slice", "reshape", "reshape", "transpose", "broadcast", "window", "flip", "index"])
        if x.rank == 0 or kind == "broadcast":
            wide = b.expand_dims(x, rng.randint(0, x.rank))
            return self.moved(b.broadcast(wide, [self.size() if size == 1 else size for size in wide.shape]), x)
        axis = rng.randrange(x.rank)
        length = x.shape[axis]
        can_be_long = dims.evaluate(length, dict.fromkeys("TB", max(SYMBOL_VALUES))) >= 3
        if kind == "slice":
            start, stop = rng.choice([None, None, 0, 1, 2, -3]), rng.choice([None, None, None, -1, 4])
            step = rng.choice([1, 1, 1, 2, 3, -1, -2])
            result = b.slice_range(x, axis, *((start, stop) if step > 0 else (stop, start)), step)
        elif kind == "reshape":
            result = b.reshape(x, self.regrouped(x.shape, axis))
        elif kind == "window" and can_be_long:
            size, dilation = rng.choice([(1, 1), (2, 1), (3, 1), (2, 2)])
            result = b.window(x, axis, size, rng.choice([1, 1, 2, 3]), dilation)
        elif kind == "index" and can_be_long:
            result = b.index(x, axis, rng.choice([0, 1, -1]))
        elif kind == "flip":
            result = b.flip(x, axis)
        else:
            result = b.transpose(x, rng.sample(range(x.rank), x.rank))
        return self.moved(result, x)

    def regrouped(self, shape: Shape, axis: int) -> Shape:
        """Merges neighbouring axes, and may split them again another way."""
        count = self.rng.randint(1, 3)
        merged = dims.product(shape[axis : axis + count])
        factors: list[Dim] = [1, 2, 3, 4, 5, *self.g.symbols]
        quotients = [(factor, dims.exact_quotient(merged, factor)) for factor in factors]
        splits = [(factor, rest) for factor, rest in quotients if rest is not None]
        middle = self.rng.sample(self.rng.choice(splits), 2) if self.chance(0.6) else [merged]
        return (*shape[:axis], *middle, *shape[axis + count :])

    def concat(self) -> Value:
        x = self.pick(lambda x: x.rank) or self.pick_float(1)
        axis = self.rng.randrange(x.rank)
        parts = [x]
        for _ in range(self.rng.choice([1, 1, 2, 3, 9])):
            size = x.shape[axis] if self.chance(0.6) else self.size()
            parts.append(self.like((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype))
        self.rng.shuffle(parts)
        return self.moved(self.b.concat(parts, axis), *parts)

    def reduction(self) -> Value:
        b, x = self.b, self.pick(lambda x: x.rank and x.dtype != BOOL) or self.pick_float(1)
        axes = self.rng.sample(range(x.rank), self.rng.randint(1, x.rank) if self.chance(0.4) else 1)
        op = self.rng.choice([ops.REDUCE_SUM, ops.REDUCE_SUM, *ops.FOLDS])
        x = b.tanh(x) if op is ops.REDUCE_PROD and is_float(x.dtype) else x
        result = b.reduce(op, x, axes, keepdims=self.chance(0.4))
        # The extreme of no elements is infinite.
        is_extreme = op in (ops.REDUCE_MAX, ops.REDUCE_MIN) and is_float(x.dtype)
        return self.rounded(b.minimum(b.maximum(result, -9), 9) if is_extreme else result)

    def product(self, x: Value | None = None, columns: Dim | None = None) -> Value | None:
        b, x = self.b, x or self.pick_float(1)
        leading = x.shape[:-2] if self.chance(0.3) else ()
        shape = [*leading, x.shape[-1], self.size() if columns is None else columns]
        if _elements(shape) > 5 * MOST_ELEMENTS:
            return None
        if self.chance(0.3):
            right = b.swap_axes(self.like([*leading, shape[-1], shape[-2]], x.dtype), -1, -2)
        else:
            right = self.like(shape, x.dtype) if self.chance(0.5) else self.fresh(shape, x.dtype, constant=0.8)
        is_widened = columns is None and x.dtype.itemsize == 2 and self.chance(0.5)
        return self.rounded(b.matmul(x, right, FLOAT32 if is_widened else None))

    def indexing(self) -> Value:
        b, x = self.b, self.pick(lambda x: x.rank) or self.pick_float(1)
        axis = self.rng.randrange(x.rank)
        indices = self.pick(lambda i: i.dtype == INT64 and _elements(i.shape) < 50) if self.chance(0.5) else None
        indices = indices or self.fresh(
            [self.rng.choice([0, 1, 2, 3, 5]) for _ in range(self.rng.randint(0, 2))], INT64
        )
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        if self.chance(0.5) or _elements(shape) > MOST_ELEMENTS:
            return self.moved(b.gather(x, indices, axis), x)
        add = x.dtype != BOOL and self.chance(0.5)
        return self.rounded(b.scatter(x, indices, self.like(shape, x.dtype), axis, add=add))

    def source(self) -> Value:
        size = self.size()
        sources: list[Callable[[Dim], Value]] = [self.b.iota, self.b.dim, lambda size: self.fresh([size], FLOAT32)]
        return self.rng.choice(sources)(size)

    def check(self) -> Value:
        """It always passes, though no pass can tell."""
        b, x = self.b, self.any()
        flags = self.fresh([self.size()], BOOL)
        return self.moved(b.check(b.or_(flags, b.not_(flags)), x), x)

    def step(self, b: Builder, carries: list[Value], xs: list[Value]) -> tuple[list[Value], list[Value]]:
        """A body: the next carries, and some outputs."""
        for carry in carries:
            self.rounded(carry)
        inner = _Scope(self.g, b, [*self.rng.choices(self.pool, k=2), *xs, *carries], self.depth + 1)
        inner.grow(self.rng.randint(0, 5))
        following = [inner.next_carry(carry) for carry in carries]
        inner.pool += following
        inner.grow(self.rng.randint(0, 2))
        ys = [inner.pick(lambda y: _elements(y.shape) <= 2000) for _ in range(self.rng.randint(not carries, 2))]
        return following, [y for y in ys if y]

    def next_carry(self, carry: Value) -> Value:
        b, other = self.b, self.like(carry.shape, carry.dtype)
        if carry.dtype == BOOL or self.chance(0.15):
            return other
        if not is_float(carry.dtype) or self.chance(0.2):
            return self.rounded(b.add(carry, other))
        mixed = self.product(carry, carry.shape[-1]) if carry.rank and self.chance(0.6) else None
        if carry.rank and (x := self.pick(lambda x: x.rank and x.shape[:-1] == carry.shape[:-1])):
            other = (x.dtype == carry.dtype and self.product(x, carry.shape[-1])) or other
        return self.rounded(b.tanh(b.add(b.mul(mixed or carry, 0.5), other)))

    def scan(self) -> list[Value]:
        longest = 20 if self.depth == 0 else 5
        first = self.pick(lambda x: x.rank and _elements(x.shape[:1]) <= longest) if self.chance(0.85) else None
        lengths: list[Dim] = [0, 1, 2, 3, 5, *self.g.symbols[: 1 - self.depth]]
        length = first.shape[0] if first else self.rng.choice(lengths)
        xs = [first] if first else []
        if self.chance(0.4):
            xs.append(self.like((length, self.size(), *[self.size()] * self.chance(0.3)), self.pick_float().dtype))
        init = []
        for _ in range(self.rng.choice([0, 1, 1, 1, 2, 2, 3])):
            if first and self.chance(0.6):
                shape = first.shape[1:] if self.chance(0.5) else (*first.shape[1:-1], self.rng.choice(FIXED_SIZES[:-2]))
                init.append(self.like(shape, first.dtype))
            else:
                init.append(self.any())

        def step(b: Builder, carries: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            return self.step(b, carries, [self.moved(row, x) for row, x in zip(rows, xs, strict=True)])

        carries, ys = self.b.scan(step, init, xs, length=length, reverse=self.chance(0.35))
        return [self.rounded(value) for value in (*carries, *ys)]

    def count(self) -> Value:
        """From 0 to 7, so that it falls short of some bounds, meets some and passes others."""
        return self.b.and_(self.g.input(TensorType((), INT64)), 7)

    def stopping(self) -> list[Value]:
        first, limit = self.pick(lambda x: x.rank and _elements(x.shape[:1]) <= 20), self.count()
        length = first.shape[0] if first else self.rng.choice([0, 1, 1, 3, 5])
        init = [self.any() for _ in range(self.rng.randint(0, 2))]

        def step(b: Builder, carries: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            following, ys = self.step(b, carries[2:], [self.moved(row, first) for row in rows if first])
            return [b.lt(done := b.add(carries[1], 1), limit), done, *following], ys

        start = [self.b.gt(limit, 0), self.b.dim(0), *init]
        self.g.finding.add(self.depth + 1)
        carries, ys = self.b.scan(step, start, [first] if first else [], length=length, stops=True)
        self.g.finding.remove(self.depth + 1)
        return [self.rounded(value) for value in (*carries[1:], *ys)]

    def ranking(self) -> Value | None:
        x = self.pick(lambda x: x.rank and x.dtype != BOOL and x not in self.g.inexact)
        if not x:
            return None
        count = self.b.sizes.simplify(dims.minimum(x.shape[-1], self.rng.choice([1, 3, 99])))
        return self.b.apply(ops.RANK, x, count=count, largest=self.chance(0.5))

    def integral(self) -> Value:
        """Integers are rare in the pool, so `binary` seldom reaches these ops."""
        x = self.pick(lambda x: is_integer(x.dtype)) or self.fresh([self.size()], self.rng.choice(INTEGERS))
        return self.b.apply(self.rng.choice(["rem", "shift_left", "shift_right", "xor"]), x, self.partner(x))

    def inert(self) -> Value:
        """The ops that mean something only to a gradient or to a stream."""
        b, x = self.b, self.pick_float()
        if self.chance(0.7):
            return self.moved(b.apply(ops.STOP_GRADIENT, x), x)
        return self.moved(b.select(b.apply(ops.CARRIED, outputs=["y0"]), x, b.neg(x)), x)

    def sized(self) -> Value | None:
        """Work on as many rows as the data says, with a result of a size that it does not decide."""
        b, x = self.b, self.pick(lambda x: x.rank and is_float(x.dtype))
        if not x or self.depth not in self.g.finding:
            return None
        axis = self.rng.randrange(x.rank)
        size = b.size_from(b.minimum(self.count(), b.dim(x.shape[axis])), x.shape[axis])
        part = b.tanh(b.slice(x, axis, self.rng.choice([0, x.shape[axis] - size]), size))
        if self.chance(0.5):
            return self.rounded(b.pad(part, axis, 0, x.shape[axis] - size))
        rows = b.reshape(b.move_axis(part, axis, 0), (size, dims.product(dims.splice(x.shape, axis))))
        return self.rounded(b.matmul(b.cast(b.iota(size), x.dtype), rows))

    def marked(self) -> Value:
        """The ops that change only a backward pass."""
        b, x, other = self.b, self.pick_float(), self.any()
        inner = b.nested()
        if self.chance(0.5):
            body = inner.function(self.step(inner, [self.rounded(inner.input("", x.type))], [])[0])
            operands = [*inner.captured, b.apply("barrier", x)]
            return self.rounded(b.emit("checkpoint", operands, {"body": body})[0])
        cotangent, _, _ = (inner.input("", value.type) for value in (x, x, other))
        attrs = {"outputs": 1, "inputs": 1, "closed": 0, "body": inner.function([cotangent, inner.neg(cotangent)])}
        return self.moved(b.emit("custom_vjp", [x, x, other], attrs)[0], x)

    def repeat(self) -> list[Value]:
        """One function, run a number of times by calls or written out, as an exporter does with a loop."""
        b, rng = self.b, self.rng
        count = rng.choice([1, 2, 3, 4, 5, 9, 17] if self.depth == 0 else [1, 2, 3])
        carries = [self.any() for _ in range(rng.choice([0, 1, 1, 1, 2]))]
        columns = [self.column(count, self.any()) for _ in range(rng.randint(0, 2))]
        inner = b.nested()
        params = [self.rounded(inner.input("", x.type)) for x in (*carries, *(column[0] for column in columns))]
        following, ys = self.step(inner, params[: len(carries)], params[len(carries) :])
        function, run = inner.function([*following, *ys], "step"), rng.choice([b.call, b.inline])
        rows = []
        for index in range(count):
            results = run(function, [*inner.captured, *carries, *(column[index] for column in columns)])
            carries = list(results[: len(carries)])
            rows.append(results[len(carries) :])
        outputs = [
            rng.choice(column) if self.chance(0.3) else b.stack(column[:: rng.choice([1, 1, -1, 2])], -self.chance(0.4))
            for column in zip(*rows, strict=True)
        ]
        return [self.rounded(value) for value in (*carries, *outputs)]

    def column(self, count: int, x: Value) -> list[Value]:
        """Values of the type of `x`: separate ones, or slices of one."""
        if x.rank == 0 or not isinstance(size := x.shape[0], int) or self.chance(0.5):
            constant = self.rng.choice([0, 0.5, 1])
            return [self.fresh(x.shape, x.dtype, constant) for _ in range(count)]
        stride, step = self.rng.choice([size, size, 1, 2]), self.rng.choice([1, 1, 2, -1])
        whole = self.fresh((count * stride + 2 * size + 1, *x.shape[1:]), x.dtype)
        starts = [index * stride + size * (step < 0) for index in range(count)]
        return [self.b.slice(whole, 0, start, size, step) for start in starts[:: self.rng.choice([1, 1, -1])]]
