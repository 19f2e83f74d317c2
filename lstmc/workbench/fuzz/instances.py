"""Draws operands for a rule's pattern: types, shapes, attributes and values, with the awkward ones among them."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from lstmc.ir import Builder, Module, TensorType, Value
from lstmc.ir.ops.elementwise import convert
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import BOOL, DTYPES, FLOAT32, FLOAT64, FLOATS, INT32, INT64, Array, DType, is_integer
from lstmc.passes.rules.rule import Rule

# The kinds of values. Each instance has one, so that an ill-conditioned element excuses no error in a plain one.
ORDINARY = ("near one", "round", "positive", "small", "large")
EXTREME = "extreme"

_ROUND_NUMBERS = (0, 1, -1, 2, -2, 0.5, -0.5, 3, 4, 1.5, -2.5)
_SIZES = (0, *[1, 2, 3] * 4, 4, 5, 6, 8, 17)
_LONG = 200  # enough elements to pair most of the special values with each other
_ATTEMPTS = 300


@dataclass(frozen=True)
class Instance:
    """For each parameter of a pattern, the type of an input, the array of a constant, or an attribute."""

    rule: Rule
    arguments: Sequence[Any]

    def emit(self, b: Builder, operand: Callable[[str, TensorType], Value]) -> Value:
        """Builds the pattern in `b`, where `operand(name, type)` gives each value that is not a constant."""
        arguments = [
            operand(name, x) if isinstance(x, TensorType) else b.constant(x) if isinstance(x, np.ndarray) else x
            for name, x in zip(self.rule.pattern.names, self.arguments, strict=True)
        ]
        return self.rule.pattern.function(b, *arguments)

    @property
    def takes_any_sizes(self) -> bool:
        b = Builder(Sizes())
        self.emit(b, b.input)
        return not b.sizes.constraints

    @property
    def is_accepted(self) -> bool:
        """Whether the pattern survives the builder, which drops an op that does nothing, and satisfies `when`."""
        b = Builder(Sizes())
        node = self.emit(b, b.input).producer
        matches = self.rule.pattern.matches(node, lambda value: value.constant) if node else ()
        try:
            return any(self.rule.accepts(b, match.arguments) for match in matches)
        except Exception:  # a `when` that fails is a fault, which the check of the module will report
            return True

    def module(self) -> Module:
        b = Builder(Sizes())
        return b.module({"result": self.emit(b, b.input)})


class Sampler:
    """Draws instances that are well typed. Whether the rule then applies to one is for its caller to find."""

    def __init__(self, rule: Rule, rng: random.Random) -> None:
        self._rule, self._rng = rule, rng
        self._arrays = np.random.default_rng(rng.getrandbits(32))
        nodes = rule.pattern.nodes
        # A pattern's own numbers are likely thresholds, and its own sizes may be the only ones that it takes.
        self._literals = [float(x) for node in nodes if (x := node.result.constant) is not None and not x.ndim]
        written = (x for node in nodes for x in (node.attrs.get("shape"), getattr(node.result.constant, "shape", ())))
        self._shapes = [tuple(shape) for shape in written if isinstance(shape, tuple | list) and shape]

    def instance(self, kind: str, like: TensorType | None = None) -> Instance | None:
        """The operands have constants of that `kind`, and if the pattern allows it, types that follow from `like`."""
        pattern = self._rule.pattern
        for attempt in range(_ATTEMPTS):
            base = like if like and attempt < _ATTEMPTS // 10 else self.base(is_static=like is not None)
            drawn = [
                self._attribute(pattern.attributes[name], base) if name in pattern.attributes else self._related(base)
                for name in pattern.names
            ]
            if pattern.typed(*drawn):
                return Instance(self._rule, [self._maybe_constant(x, kind) for x in drawn])
        return None

    def array(self, shape: Sequence[int], dtype: DType, kind: str) -> Array:
        rng = self._arrays
        if dtype == BOOL:
            return np.asarray(rng.random(shape) < 0.5)
        if kind in ("round", EXTREME):
            return np.asarray(rng.choice(self._special_values(dtype, kind), shape), dtype)
        scale = {"small": 0.01, "large": 100}.get(kind, 8 if is_integer(dtype) else 2)
        return convert(np.asarray(rng.uniform(0 if kind == "positive" else -scale, scale, shape)), dtype)

    def _special_values(self, dtype: DType, kind: str) -> Array:
        near = [x * factor for x in self._literals for factor in (1, -1, 0.99, 1.01)]
        numbers = [*_ROUND_NUMBERS, *filter(math.isfinite, near)]
        if is_integer(dtype):
            limits = np.iinfo(dtype)
            ends = [limits.min, limits.min + 1, limits.max - 1, limits.max] if kind == EXTREME else []
            return np.concatenate([convert(np.array(numbers, FLOAT64), dtype), np.array(ends, dtype)])
        if kind == EXTREME:
            info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
            # The huge one overflows when it is squared, but not in a short sum.
            sizes = [0.0, math.inf, float(info.smallest_subnormal), float(info.smallest_normal), float(info.max) ** 0.6]
            numbers = [math.nan, 1, -1, 1000, -1000, *sizes, *(-x for x in sizes)]
        return convert(np.array(numbers, FLOAT64), dtype)

    def base(self, *, is_static: bool) -> TensorType:
        """Draws a type from which those of an instance's operands can follow."""
        rng = self._rng
        dtype = rng.choice([FLOAT32] * 8 + [*FLOATS, INT32, *DTYPES])
        shape: list[Dim] = [rng.choice(_SIZES) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4]))]
        form = rng.random()
        if form < 0.2:
            shape = [_LONG]
        elif form < 0.45:
            shape = [rng.choice([2, 3])] * len(shape)  # equal sizes let a confusion of axes pass the type rules
        elif form < 0.6 and shape and not is_static:
            shape[0] = dims.symbol("T")
        elif form < 0.8 and self._shapes:
            shape = [x for x in rng.choice(self._shapes) if isinstance(x, int) and x >= 0]
            shape = rng.choice([shape, shape[::-1], [dims.product(shape)], [2, *shape[:-1]]])
        return TensorType(shape, dtype)

    def _related(self, base: TensorType) -> TensorType:
        """Returns a type that is like `base`, broadcasts with it, or could be the right operand of its product."""
        rng, shape = self._rng, base.shape
        dtype = base.dtype if rng.random() < 0.8 else rng.choice([BOOL, BOOL, BOOL, INT64, *FLOATS])
        shapes: list[Shape] = [
            shape[rng.randint(0, base.rank) :],
            tuple(rng.choice([1, size]) for size in shape),
            (*shape[-1:], rng.choice(_SIZES)),
            shape[-1:] * 2 if shape != (_LONG,) else shape,
            shape[-1:],
        ]
        return TensorType(shape if rng.random() < 0.5 else rng.choice(shapes), dtype)

    def _attribute(self, name: str, base: TensorType) -> object:
        rng, axes = self._rng, range(base.rank)
        match name:
            case "dtype":
                return rng.choice([*FLOATS, *DTYPES])
            case "perm":
                return tuple(rng.sample(axes, base.rank))
            case "axes":
                return tuple(sorted(rng.sample(axes, rng.randint(min(1, base.rank), base.rank))))
            case "shape":
                return rng.choice([(base.size,), base.shape[::-1], (1, *base.shape), (2, *base.shape)])
            case "add" | "largest":
                return rng.random() < 0.5
        return rng.choice([0, 0, 1, 1, 2, 3, -1])

    def _maybe_constant(self, drawn: object, kind: str) -> object:
        if not isinstance(drawn, TensorType) or not drawn.is_static or self._rng.random() < 0.6:
            return drawn
        shape = [dims.evaluate(size, {}) for size in drawn.shape]
        is_uniform = self._rng.random() < 0.3
        return np.broadcast_to(self.array([] if is_uniform else shape, drawn.dtype, kind), shape).copy()
