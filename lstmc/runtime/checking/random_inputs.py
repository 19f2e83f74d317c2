"""Seeded inputs that a module accepts, for running it when the user has none to hand."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np

from lstmc.backend.interpreter import interpret
from lstmc.errors import CheckError, Error
from lstmc.ir import Kind, Module, Value, ops
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.shapes import dims
from lstmc.ir.sizes import Constraint
from lstmc.ir.types import BOOL, Array, is_float, is_integer

STREAM_CALLS = 16

# Distinct sizes, so that code which confuses two axes gives itself away.
_USUAL_SIZES = (7, 3, 5, 4, 6, 2)
_OTHER_SIZES = (*range(1, 1025), *(2**power for power in range(11, 25)))

# Integers are mostly lengths and indices. Each range is tried in turn, until the module's checks pass.
_INTEGER_RANGES = ((1, 7), (1, 3), (1, 1), (0, 1), (0, 0))


def random_inputs(module: Module, seed: int = 0, carry: Mapping[str, str] | None = None) -> dict[str, Array]:
    """Floats are uniform in [-1, 1]. With `carry`, a recording for a stream: the leading axis counts calls."""
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise Error(f"the seed must be an integer of at least 0, not {seed!r}")
    evaluator, fan_in = Evaluator(_valid_sizes(module)), _fan_in(module)
    rng = np.random.default_rng(seed)

    def draw(param: Value, low: int, high: int) -> Array:
        shape = evaluator.shape(param.type)
        if is_float(param.dtype):
            # Unscaled weights would make a recurrence chaotic, and rounding errors would swamp a comparison.
            bound = max(1, dims.evaluate(fan_in.get(param, 1), evaluator.sizes)) ** -0.5
            return np.asarray(rng.uniform(-bound, bound, shape)).astype(param.dtype)
        if param.dtype == BOOL:
            return np.asarray(rng.random(shape) < 0.5)
        return np.asarray(rng.integers(low, high, shape, endpoint=True)).astype(param.dtype)

    may_be_refused = module.main.can_fail and any(is_integer(param.dtype) for param in module.main.params)
    for low, high in _INTEGER_RANGES:
        count = STREAM_CALLS if carry else 1
        calls = [{param.name: draw(param, low, high) for param in module.main.params} for _ in range(count)]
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


def _valid_sizes(module: Module) -> dict[str, int]:
    """From the usual sizes, move one symbol at a time to whatever comes nearest to meeting the constraints."""
    sizes = dict(zip(module.symbols, itertools.cycle(_USUAL_SIZES)))
    facts = [*module.constraints]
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
            for size in (*stated, *_OTHER_SIZES) if least else ():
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
    bodies = dict.fromkeys(node.body for node in module.walk() if node.body)
    for function in (*sorted(bodies, key=lambda body: body.depth), module.main):
        for node in reversed(function.nodes):
            if node.op.kind is Kind.CONTRACTION:
                terms[node.operands[1]] = node.operands[0].shape[-1]
            elif node.body:
                pairs = zip(node.operands, node.body.params, strict=True)
                terms.update((operand, terms[param]) for operand, param in pairs if param in terms)
            elif (node.op.kind in (Kind.VIEW, Kind.CONCATENATION) or node.op is ops.CAST) and node.result in terms:
                terms.update(dict.fromkeys(node.operands, terms[node.result]))
    return terms
