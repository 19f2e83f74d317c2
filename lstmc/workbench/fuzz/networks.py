"""Random recurrent networks, from a seed: `random_network(seed)`.

`random_module` covers every op, but its loops are short and seldom keep the rows of a batch apart. These graphs are
what the planner chunks, pairs and divides by rows, with near misses of each. Their sizes come from a short list, so
that a length, a batch and a width are often equal by chance.
"""

from __future__ import annotations

import random

from lstmc.ir import Builder, Module, TensorType, Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.ir.types import BOOL, FLOAT32, INT64
from lstmc.workbench.fuzz.operands import Draws, random_array

SIZES = (1, 2, 3, 4, 6, 7, 12, 13, 16, 21, 36)


def random_network(seed: int) -> Module:
    return _Network(random.Random(seed)).module()


def _width(x: Value) -> int:
    return dims.evaluate(x.shape[-1], {})


class _Network(Draws):
    """A value is [batch, width], or [steps, batch, width] if it is a sequence. A pool lists those in scope."""

    def __init__(self, rng: random.Random) -> None:
        super().__init__(rng)
        self.widths = rng.sample(SIZES, 3)
        self.steps = dims.symbol("T") if self.chance(0.5) else max(rng.choice([*self.widths, 19]), 2)
        self.batch = dims.symbol("B") if self.chance(0.4) else rng.choice([*self.widths, 6])
        self.mixing = rng.choice([0, 0.15])

    def module(self) -> Module:
        b, rng = self.main, self.rng
        pool = [self.sequence(self.steps), self.input((self.batch, self.width()))]
        results = []
        for _ in range(rng.randint(2, 4)):
            self.grow(b, pool, rng.randint(0, 2))
            if self.chance(0.4):
                pool.append(self.across_time(pool))
            made = self.scan(b, pool, self.pick(pool, 3).shape[0], depth=0)
            pool += made
            results += rng.sample(made, rng.randint(1, min(2, len(made))))
        results += [self.across_time(pool) for _ in range(rng.randint(0, 2))] + rng.choices(pool, k=rng.randint(0, 1))
        return b.module({f"y{index}": value for index, value in enumerate(results)})

    # Choosing operands

    def one_of(self, words: str) -> str:
        return self.rng.choice(words.split())

    def width(self) -> int:
        return self.rng.choice(self.widths)

    def sequence(self, steps: Dim) -> Value:
        if self.chance(0.25):
            return self.main.transpose(self.input((self.batch, steps, self.width())), (1, 0, 2))
        return self.input((steps, self.batch, self.width()))

    def weights(self, b: Builder, *shape: Dim) -> Value:
        return self.input(shape) if self.chance(0.25) else b.constant(random_array(self.arrays, shape, FLOAT32))

    def pick(self, pool: list[Value], rank: int | None = None, leading: Shape | None = None) -> Value:
        fitting = [x for x in pool if rank in (None, x.rank) and leading in (None, x.shape[:-1])]
        return self.rng.choice(fitting[-2:] if self.chance(0.6) else fitting)

    def fitted(self, b: Builder, x: Value, width: Dim) -> Value:
        return x if x.shape[-1] == width and self.chance(0.8) else self.product(b, x, width)

    def product(self, b: Builder, x: Value, width: Dim) -> Value:
        """Some have a gain or a bias for each column, which is what people's passes fold."""
        y = b.matmul(x, self.weights(b, x.shape[-1], width))
        for combine in (b.mul, b.add):
            if self.arrays.random() < 0.2:
                y = combine(y, b.constant(random_array(self.arrays, [width], FLOAT32)))
        return b.mul(y, _width(x) ** -0.5)

    # Moves

    def grow(self, b: Builder, pool: list[Value], moves: int, rank: int | None = None) -> None:
        for _ in range(moves):
            x = self.pick(pool, rank)
            move = self.across_rows if self.chance(self.mixing) else self.within_rows
            pool.append(move(b, x, self.pick(pool, leading=x.shape[:-1])))

    def within_rows(self, b: Builder, x: Value, other: Value) -> Value:
        last, width = x.rank - 1, _width(x)
        match self.one_of("product product gate gate concat slice flip norm lookup mask outer scatter"):
            case "product":
                return b.tanh(self.product(b, x, self.width()))
            case "gate":
                return b.mul(b.sigmoid(x), self.fitted(b, other, width))
            case "concat" if width + _width(other) < 80:
                return b.concat([x, other], last)
            case "slice" if width > 1:
                return b.slice_range(x, last, self.rng.randrange(width), None, self.rng.choice([1, 1, 2]))
            case "norm":
                return b.sub(x, b.mul(b.reduce_sum(x, last, keepdims=True), 1 / width))
            case "lookup":
                return b.add(x, b.gather(self.weights(b, 5, width), self.input(x.shape[:-1], INT64), 0))
            case "mask":
                return b.select(self.input((*x.shape[:-1], 1), BOOL), x, self.fitted(b, other, width))
            case "outer":
                square = b.matmul(b.expand_dims(other, x.rank), b.expand_dims(x, last))
                return b.tanh(b.squeeze(b.matmul(b.expand_dims(b.tanh(other), last), square), last))
            case "scatter" if self.chance(0.3):
                updates = self.fitted(b, other, 2)
                return b.scatter(x, self.input((2,), INT64), updates, last, add=self.chance(0.5))
        return b.flip(x, last)

    def across_rows(self, b: Builder, x: Value, other: Value) -> Value:
        axis = x.rank - 2
        match self.one_of("flip mean gram shuffle reshape check"):
            case "mean":
                return b.add(x, b.tanh(b.reduce_sum(x, axis, keepdims=True)))
            case "gram":
                return b.tanh(b.mul(b.matmul(b.tanh(b.matmul(other, b.swap_axes(other, -1, -2))), x), 0.2))
            case "shuffle":
                return b.gather(x, self.input((self.batch,), INT64), axis)
            case "reshape":
                return b.reshape(b.swap_axes(x, -1, -2), x.shape)
            case "check":
                flag = self.input((), BOOL)
                return b.check(b.or_(flag, b.not_(flag)), x)
        return b.flip(x, axis)

    def across_time(self, pool: list[Value]) -> Value:
        b, x = self.main, self.pick(pool, 3)
        match self.one_of("flip sum join join shift stride"):
            case "sum":
                return b.tanh(b.reduce_sum(x, 0))
            case "join":
                other = self.pick(pool, leading=x.shape[:-1])
                return b.concat([other, x], 2) if _width(x) + _width(other) < 80 else b.flip(other, 0)
            case "shift":
                longer = b.concat([b.expand_dims(self.fitted(b, self.pick(pool, 2), x.shape[2]), 0), x], 0)
                return longer if self.chance(0.3) else b.slice(longer, 0, 0, x.shape[0])
            case "stride":
                return b.slice_range(x, 0, None, None, 2)
        return b.flip(x, 0)

    def scan(self, b: Builder, pool: list[Value], length: Dim, depth: int) -> list[Value]:
        rng = self.rng
        fitting = [x for x in pool if x.rank == 3 and x.shape[0] == length]
        xs = [self.pick(fitting) for _ in range(rng.randint(1, 2))] if fitting and self.chance(0.95) else []
        if xs and depth == 0 and self.chance(0.3):
            xs = [self.sequence(length)]  # which may leave this loop independent of the others
        starts = [
            self.pick(pool, 2) if self.chance(0.4) else b.zeros(TensorType((self.batch, self.width())))
            for _ in range(rng.randint(1, 3))
        ]

        def step(b: Builder, carries: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            inner = [*(self.pick(pool, 2) for _ in range(self.chance(0.3))), *carries, *rows]
            self.grow(b, inner, rng.randint(0, 3), 2)
            if depth == 0 and self.chance(0.15):
                seen = [*inner, self.sequence(3)] if self.chance(0.5) else [*inner, self.stacked(b, inner)]
                inner += [x for x in self.scan(b, seen, seen[-1].shape[0], depth=1) if x.rank == 2]
            following = [self.next_carry(b, carry, inner) for carry in carries]
            inner += following
            self.grow(b, inner, rng.randint(0, 1), 2)
            return following, [self.pick(inner) for _ in range(rng.choice([0, 1, 1, 2]))]

        carries, ys = b.scan(step, starts, xs, length=length, reverse=self.chance(0.35))
        return [*carries, *ys]

    def stacked(self, b: Builder, pool: list[Value]) -> Value:
        x = self.pick(pool)
        return b.stack([x, *(self.fitted(b, self.pick(pool), x.shape[1]) for _ in range(self.rng.randint(1, 4)))], 0)

    def next_carry(self, b: Builder, carry: Value, pool: list[Value]) -> Value:
        width = _width(carry)
        other = self.fitted(b, self.pick(pool), width)
        match self.one_of("cell cell cell leak replace queue turn"):
            case "cell":
                return b.tanh(b.add(self.product(b, carry, width), other))
            case "queue" if width > 1:
                return b.concat([b.slice(carry, 1, 1, width - 1), b.slice(other, 1, 0, 1)], 1)
            case "turn":  # it cannot be updated in place, nor divided by rows if those are what it turns
                carry = b.flip(carry, 0 if self.mixing else 1)
            case "replace":
                return other
        return b.add(b.mul(carry, 0.5), b.tanh(other))
