"""Seeded inputs that a module accepts, for running it when the user has none to hand."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmc.backend.interpreter import interpret
from lstmc.errors import CheckError, Error
from lstmc.ir import Builder, Function, Kind, Module, Node, Value, ops
from lstmc.ir.building.rewriting import rewrite
from lstmc.ir.calling.signature import shape_at
from lstmc.ir.shapes import dims
from lstmc.ir.sizes import Constraint
from lstmc.ir.types import BOOL, Array, is_float, is_integer

STREAM_CALLS = 16

_OTHER_SIZES = (*range(1, 1025), *(2**power for power in range(11, 25)))

# Integers are mostly lengths and indices. Each range is tried in turn, until the module's checks pass.
_INTEGER_RANGES = ((1, 7), (1, 3), (1, 1), (0, 1), (0, 0))
_LARGE_INTEGERS = ((-999, 999), (0, 999), (0, 250), (-100, 100), (0, 100))

# Past any tile, vector or unrolled block that a rewrite is likely to assume, and a multiple of none. It is less where
# the work grows as the square or the cube of the size.
_LONG = (131, 131, 67, 23)
_MOST_LONG_SYMBOLS = 3


@dataclass(frozen=True)
class Distribution:
    """One kind of random inputs. By default, sizes are distinct, so that code which confuses two axes is found out.

    sizes: what the symbols start from, in turn, before they are moved to meet the constraints.
    floats, weights: the range of floats, and of those that are the right operand of a product.
    grid: if not 0, floats other than weights are multiples of it.
    integers: ranges to try before the default ones.
    """

    description: str = ""
    sizes: tuple[int, ...] = (7, 3, 5, 4, 6, 2)
    floats: tuple[float, float] = (-1, 1)
    weights: tuple[float, float] = (-1, 1)
    grid: float = 0
    integers: tuple[tuple[int, int], ...] = ()
    calls: int = 4


_DEFAULT = Distribution(calls=STREAM_CALLS)


def stress_distributions(module: Module) -> list[Distribution]:
    """These reach what the default inputs miss: saturation, overflow, ties, signs, and very short and long axes."""
    distributions = [
        Distribution("random, in [-8, 8]", (3, 9, 2, 5), (-8, 8), integers=((-9, 9), (0, 9))),
        Distribution("random, in [-200, 200]", floats=(-200, 200), weights=(-8, 8), integers=_LARGE_INTEGERS),
        Distribution("random, in [-0.01, 0.01]", (2, 4, 3), (-0.01, 0.01)),
        Distribution("random and positive", (5, 2, 3), (0, 4), (0, 1)),
        Distribution("random and negative", (4, 5, 2), (-4, 0)),
        Distribution(
            "random halves, so that some are equal or zero", (10,), (-3, 3), grid=0.5, integers=((-2, 2), (0, 2))
        ),
    ]
    if count := len(module.symbols):
        distributions += [Distribution("random", (size,)) for size in (1, 0)]
        for n, name in enumerate(module.symbols[:_MOST_LONG_SYMBOLS]):
            long = _LONG[min(_degree(module, name), len(_LONG) - 1)]
            distributions.append(Distribution("random", (*[2] * n, long, *[3] * count), calls=2))
    return distributions


def _degree(module: Module, symbol: str) -> int:
    """The most axes of one value, and loops around it, whose sizes depend on `symbol`."""

    def count(sizes: Iterable[dims.Dim]) -> int:
        return sum(symbol in dims.symbols(size) for size in sizes)

    @functools.cache
    def degree(function: Function) -> int:
        own = (count(x.shape) for node in function.nodes for x in node.results)
        inner = (degree(node.body) + count([node.attrs.get("length", 0)]) for node in function.nodes if node.body)
        return max((*own, *inner), default=0)

    return degree(module.main)


def random_inputs(
    module: Module, seed: int = 0, carry: Mapping[str, str] | None = None, distribution: Distribution = _DEFAULT
) -> dict[str, Array]:
    """Draws inputs with uniform floats. With `carry` they are a recording, whose leading axis counts calls."""
    sizes, fan_in = _valid_sizes(module, distribution.sizes), _fan_in(module)
    rng = np.random.default_rng(seed)

    def array(param: Value, low: int, high: int) -> Array:
        shape = shape_at(param.type, sizes)
        if param.dtype == BOOL:
            return np.asarray(rng.random(shape) < 0.5)
        if is_integer(param.dtype):
            drawn: Any = rng.integers(max(low, np.iinfo(param.dtype).min), high, shape, endpoint=True)
        elif param in fan_in:
            # Unscaled weights would make a recurrence chaotic, and rounding errors would swamp a comparison.
            scale = max(1, dims.evaluate(fan_in[param], sizes)) ** -0.5
            drawn = rng.uniform(distribution.weights[0] * scale, distribution.weights[1] * scale, shape)
        else:
            floats, grid = rng.uniform(*distribution.floats, shape), distribution.grid
            drawn = np.rint(floats / grid) * grid + 0.0 if grid else floats
        return np.asarray(drawn).astype(param.dtype)

    may_be_refused = module.main.can_fail and any(is_integer(param.dtype) for param in module.main.params)
    for low, high in (*distribution.integers, *_INTEGER_RANGES):
        count = distribution.calls if carry else 1
        calls = [{param.name: array(param, low, high) for param in module.main.params} for _ in range(count)]
        try:
            for inputs in calls if may_be_refused else ():
                interpret(module, inputs)
        except CheckError as error:
            refusal = error
            continue
        if not carry:
            return calls[0]
        return {name: np.stack([call[name] for call in calls]) for name in module.inputs if name not in carry}
    raise Error(f"the model refuses random inputs ({refusal}); pass real ones")


def with_zeros_filled(module: Module, seed: int) -> Module:
    """Adds random values to each constant tensor of zeros or ones, which would hide what a pass does to it."""
    rng = np.random.default_rng(seed)

    def filled(b: Builder, node: Node, _: list[Value]) -> Value | None:
        plain = node.result.constant if node.op is ops.CONSTANT else None
        if plain is None or not is_float(plain.dtype) or plain.ndim == 0 or (plain.any() and (plain != 1).any()):
            return None
        return b.constant((plain + rng.uniform(-0.5, 0.5, plain.shape)).astype(plain.dtype), name=node.result.name)

    return rewrite(module, filled)


def _valid_sizes(module: Module, wanted: tuple[int, ...]) -> dict[str, int]:
    """From the wanted sizes, move one symbol at a time to whatever comes nearest to meeting the constraints."""
    sizes = dict(zip(module.symbols, itertools.cycle(wanted)))
    facts = module.entry_constraints
    facts += {Constraint(x, ">=", 0): None for t in module.inputs.values() if not t.is_static for x in t.shape}
    stated = [side for fact in facts for side in (fact.left, fact.right) if isinstance(side, int) and side > 0]

    def shortfall(among: list[dims.Dim], trial: Mapping[str, int]) -> int:
        return sum(max(0, -dims.evaluate(margin, trial)) for margin in among)

    for _ in range(4 * len(sizes)):
        for name in dict.fromkeys(
            name for fact in facts if not fact.holds(sizes) for name in dims.symbols(fact.left - fact.right)
        ):
            margins = [margin for fact in facts for margin in fact.margins if name in dims.symbols(margin)]
            least = shortfall(margins, sizes)
            # The nearest come first, or an upper bound of millions would be taken to meet a lower bound of one.
            nearest = sorted((abs(size - sizes[name]), size) for size in (*stated, *_OTHER_SIZES)) if least else ()
            for _, size in nearest:
                if (missed := shortfall(margins, sizes | {name: size})) < least:
                    sizes[name], least = size, missed
                if not least:
                    break
    if broken := [str(fact) for fact in facts if not fact.holds(sizes)]:
        raise Error(f"found no sizes for random inputs with {' and '.join(broken)}; pass inputs or their shapes")
    return sizes


def _fan_in(module: Module) -> dict[Value, dims.Dim]:
    """For each value that becomes the right operand of a product, the number of terms in that product's sums."""
    terms: dict[Value, dims.Dim] = {}
    for function in sorted(module.bodies, key=lambda body: body.depth):
        for node in reversed(function.nodes):
            if node.op.kind is Kind.CONTRACTION:
                terms[node.operands[1]] = node.operands[0].shape[-1]
            elif node.body:
                pairs = zip(node.operands, node.body.params, strict=True)
                terms.update((operand, terms[param]) for operand, param in pairs if param in terms)
            elif (node.op.kind in (Kind.VIEW, Kind.CONCATENATION) or node.op is ops.CAST) and node.result in terms:
                terms.update(dict.fromkeys(node.operands, terms[node.result]))
    return terms
