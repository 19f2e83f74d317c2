"""Random modules of every op, from a seed: `random_module(seed)`."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Sequence

from lstmc.ir import Builder, Module, Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import BOOL, INT64, is_float
from lstmc.passes.rules.rule import Rule
from lstmc.workbench.fuzz.moves import MOST_ELEMENTS, Moves
from lstmc.workbench.fuzz.operands import FIXED_SIZES, Generator, elements

MOST_AXES = 5
DEEPEST_BODY = 2
DECODING = ("stopping", "ranking", "sized")
TRAINING = ("marked",)


def random_module(
    seed: int, moves: int | None = None, *, extra: Sequence[str] = (), rules: Sequence[Rule] = ()
) -> Module:
    """`extra` names further moves, such as those of `DECODING`. The module also holds the patterns of `rules`."""
    rng = random.Random(seed)
    g = Generator(rng, extra, rules)
    count = moves or rng.randint(2, 12)
    fixed = [rng.choice(FIXED_SIZES) for _ in range(rng.randint(1, 2) - len(g.symbols) // 2)]
    scope = _Scope(g, g.main, [g.input([*g.symbols, *fixed], rng.choice(g.floats))], 0)
    scope.grow(count)
    unused = [x for x in scope.pool[1:] if x not in scope.used]
    outputs = [scope.pool[-1], *unused[-4:-1], *rng.choices(scope.pool, k=rng.randint(0, 2))]
    return g.main.module({f"y{index}": value for index, value in enumerate(outputs)})


class _Scope(Moves):
    """One function, with the moves that nest further functions in it."""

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
                if value is not None and value.rank <= MOST_AXES and elements(value.shape) <= MOST_ELEMENTS:
                    self.pool.append(value)

    def step(self, b: Builder, carries: list[Value], xs: list[Value]) -> tuple[list[Value], list[Value]]:
        """A body: the next carries, and some outputs."""
        for carry in carries:
            self.rounded(carry)
        inner = _Scope(self.g, b, [*self.rng.choices(self.pool, k=2), *xs, *carries], self.depth + 1)
        inner.grow(self.rng.randint(0, 5))
        following = [inner.next_carry(carry) for carry in carries]
        inner.pool += following
        inner.grow(self.rng.randint(0, 2))
        ys = [inner.pick(lambda y: elements(y.shape) <= 2000) for _ in range(self.rng.randint(not carries, 2))]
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
        first = self.pick(lambda x: x.rank and elements(x.shape[:1]) <= longest) if self.chance(0.85) else None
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
        return self.b.and_(self.g.input((), INT64), 7)

    def stopping(self) -> list[Value]:
        first, limit = self.pick(lambda x: x.rank and elements(x.shape[:1]) <= 20), self.count()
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
