"""How far rounding alone can move a module's outputs on given inputs.

No one tolerance suits every module and every input: a sum may cancel, a recurrence may be chaotic, and a last bit may
decide a `round` or an argmax. So the interpreter runs again with each rounded result disturbed, and the spread of
those runs says how far from it a right implementation may be.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import ml_dtypes
import numpy as np

from lstmc.errors import Error
from lstmc.ir import Function, Kind, Node, ops
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType, is_float
from lstmc.runtime.checking.comparison import Allowance, absolute_errors, root_mean_square

# From a way to make an evaluator, to the outputs that it gives.
Run: TypeAlias = Callable[[Callable[..., Evaluator]], Mapping[str, Array]]

# The relative size of a disturbance. The narrow types round once, from float32, so one unit in the last place covers
# them. The wide ones get 16, for long sums and approximated functions.
_NOISE = {FLOAT64: 2.0**-48, FLOAT32: 2.0**-19, FLOAT16: 2.0**-10, BFLOAT16: 2.0**-7}

# Each disturbance is tried with both signs, so that a value near a step lands on each side of it.
_TRIALS = [(seed, sign) for seed in range(3) for sign in (1, -1)]
_MARGIN = 3

# Rounding to each of these many levels gives an independent sample of the error of int8.
_LEVELS = range(127, 119, -1)

_EXACT = {
    "select",
    "maximum",
    "minimum",
    "neg",
    "abs",
    "floor",
    "round",
    "stop_gradient",
    "barrier",
    "reduce_max",
    "reduce_min",
}
_SUMS = {"add", "sub", "matmul", "reduce_sum", "scatter"}
_ARITHMETIC = {*_SUMS, "mul", "div", "rem", "sqrt", "cast", "reduce_prod"}


def allowances(run: Run, expected: Mapping[str, Array], narrowest: DType, *, int8: bool) -> dict[str, Allowance]:
    """For a module whose floats may be rounded to `narrowest`, and with `int8`, whose products may be quantised."""

    def runs(evaluators: Iterable[Callable[..., Evaluator]]) -> list[Mapping[str, Array]]:
        outputs = []
        for evaluator in evaluators:
            with contextlib.suppress(Error):  # the disturbance has tripped one of the module's own checks
                outputs.append(run(evaluator))
        return outputs

    disturbed = runs(
        functools.partial(
            _Disturbed,
            rng=np.random.default_rng(seed),
            sign=sign,
            narrowest=narrowest,
            levels=_LEVELS[seed] if int8 else 0,
        )
        for seed, sign in _TRIALS
    )
    quantized = runs(functools.partial(_Quantized, levels=levels) for levels in _LEVELS) if int8 else []
    return {
        name: _allowance(array, [x[name] for x in disturbed], [x[name] for x in quantized])
        for name, array in expected.items()
    }


def _allowance(expected: Array, disturbed: Sequence[Array], quantized: Sequence[Array]) -> Allowance:
    trials = [*disturbed, *quantized]
    if any(x.shape != expected.shape or not (is_float(x.dtype) or (x == expected).all()) for x in trials):
        return Allowance(undecided=np.array(True))
    undecided, spread = np.zeros(expected.shape, bool), 0.0
    scale = 1 + np.abs(np.nan_to_num(expected.astype(FLOAT64)))
    errors = [absolute_errors(trial, expected) for trial in trials]
    for error in errors:
        undecided |= np.isinf(error)
        spread = max(spread, float(np.where(undecided, 0, error / scale).max(initial=0)))
    sizes = [root_mean_square(np.where(undecided, 0, error)) for error in errors]
    return Allowance(_MARGIN * spread, undecided, _typical_limit(sizes[: len(disturbed)], sizes[len(disturbed) :]))


def _typical_limit(disturbed: Sequence[float], quantized: Sequence[float]) -> float:
    """The root mean square error that quantising stays under. Truncating one operand raises it by 1.6 times.

    The limit is close where the samples agree, as they do over many elements. There is none if disturbances of twice
    the size do far more than twice the harm, since a step or float rounding then rules the error.
    """
    if len(quantized) < 2 or min(quantized) == 0 or max(disturbed, default=0) > 4 * max(quantized):
        return np.inf
    logarithms = np.log(quantized)
    return float(np.exp(logarithms.mean() + max(0.25, 6 * logarithms.std(ddof=1))))


@dataclass(frozen=True)
class _Quantized(Evaluator):
    """Rounds the rows of each product's left operand, and the columns of its right, to `levels` either side of zero."""

    levels: int = 0

    def node(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        if self.levels and node.op is ops.MATMUL and is_float(node.result.dtype):
            with np.errstate(all="ignore"):
                operands = [self._rounded(x.astype(FLOAT64), axis) for x, axis in zip(operands, (-1, -2), strict=True)]
        return super().node(node, operands)

    def _rounded(self, x: Array, axis: int) -> Array:
        step = np.abs(x).max(axis, keepdims=True, initial=0) / self.levels
        return np.where(step > 0, np.rint(x / step) * step, x)


@dataclass(frozen=True)
class _Disturbed(_Quantized):
    """Adds noise to all that is rounded, and doubles the errors of quantising."""

    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    sign: int = 1
    narrowest: DType = FLOAT64
    _seen: set[Function] = field(default_factory=set)

    def function(self, function: Function, arguments: Sequence[Array]) -> list[Array]:
        if not self._seen:  # the first is the module's own, whose arguments are the inputs
            self._seen.add(function)
            arguments = [self._stored(x) for x in arguments]
        return super().function(function, arguments)

    def node(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        results = super().node(node, operands)
        name = node.op.name
        if node.op is ops.CONSTANT:
            return [self._stored(x) for x in results]
        computes = node.op.kind in (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.CONTRACTION) or node.attrs.get("add")
        if not computes or name in _EXACT or not all(is_float(x.dtype) for x in results):
            return results
        if name in _SUMS:  # one that cancels keeps the error of its terms
            terms = [np.abs(x) if is_float(x.dtype) else x for x in operands]
            if node.op is ops.SUB:
                terms[1] = -terms[1]
            sizes = Evaluator.node(self, node, terms)
        else:  # a function may be accurate only absolutely, as sigmoid is when it is computed from tanh
            sizes = [np.abs(x) + (0 if name in _ARITHMETIC else 0.25) for x in results]
        if name in _ARITHMETIC and not self._is_coarse(results[0].dtype):
            # Arithmetic on sizes and counts is exact, and a `floor` may rest on that.
            with np.errstate(all="ignore"):
                sizes = [np.where((results[0] * 16 % 1 == 0) & (sizes[0] < 2**12), 0, sizes[0])]
        return [self._noisy(x, size) for x, size in zip(results, sizes, strict=True)]

    def _rounded(self, x: Array, axis: int) -> Array:
        return np.asarray(x + 2 * self.sign * (super()._rounded(x, axis) - x))

    def _is_coarse(self, dtype: DType) -> bool:
        return max(_NOISE[dtype], _NOISE[self.narrowest]) > _NOISE[FLOAT32]

    def _stored(self, x: Array) -> Array:
        """An input or a constant is exact, unless its type is narrowed."""
        if not is_float(x.dtype) or _NOISE[x.dtype] >= _NOISE[self.narrowest]:
            return x
        with np.errstate(all="ignore"):
            return np.where(x.astype(self.narrowest).astype(x.dtype) == x, x, self._noisy(x, np.abs(x)))

    def _noisy(self, x: Array, size: Array) -> Array:
        """What overflows is infinite with one sign of the noise, and finite with the other."""
        noise = max(_NOISE[x.dtype], _NOISE[self.narrowest])
        limits = [ml_dtypes.finfo(dtype) for dtype in (x.dtype, self.narrowest)]  # type: ignore[no-untyped-call]
        largest, least = min(float(x.max) for x in limits), max(float(x.smallest_normal) for x in limits)
        size = size.astype(FLOAT64)
        size = np.where(np.isfinite(size) & (size > 0), size + least, 0)
        with np.errstate(all="ignore"):
            moved = x.astype(FLOAT64) + self.sign * noise * size * self.rng.uniform(-1, 1, x.shape)
            beyond = np.sign(moved) * (np.inf if self.sign > 0 else largest / 2)
            return np.asarray(np.where(np.abs(moved) > largest, beyond, moved), x.dtype)
