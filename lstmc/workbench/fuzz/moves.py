"""Random ops without a body.

Rounding may differ between two right implementations, so a step such as `floor` or `lt` is only given values that
are exact: those that no arithmetic on floats has touched.
"""

from __future__ import annotations

from collections.abc import Callable

from lstmc.ir import Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.ir.types import BOOL, FLOAT32, FLOATS, INT64, INTEGERS, is_float, is_integer
from lstmc.passes.rules.rule import Rule
from lstmc.workbench.fuzz.instances import Sampler
from lstmc.workbench.fuzz.operands import SYMBOL_VALUES, Operands, elements

MOST_ELEMENTS = 20_000
_PLANTING_DRAWS = 60


class Moves(Operands):
    """Each move adds a few nodes that read values from the pool, and returns the new values."""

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
        if elements(shape) > 5 * MOST_ELEMENTS:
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
        indices = self.pick(lambda i: i.dtype == INT64 and elements(i.shape) < 50) if self.chance(0.5) else None
        indices = indices or self.fresh(
            [self.rng.choice([0, 1, 2, 3, 5]) for _ in range(self.rng.randint(0, 2))], INT64
        )
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        if self.chance(0.5) or elements(shape) > MOST_ELEMENTS:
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
