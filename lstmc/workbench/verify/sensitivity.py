"""Estimates the error that rounding alone can cause in a module's outputs, by Monte Carlo arithmetic.

No one tolerance suits every module and every input: a sum may cancel, a recurrence may be chaotic, and a last bit may
decide a `round` or an argmax. So the interpreter runs again with noise added to each rounded result, and the spread of
those runs bounds how far from it a right implementation may be.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

from lstmc.errors import Error
from lstmc.ir import Function, Kind, Node, ops
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType, is_float
from lstmc.passes.precision.scaling import FORMATS
from lstmc.workbench.verify.comparison import ErrorBound, absolute_errors, root_mean_square
from lstmc.workbench.verify.reference import Reference

# The relative size of the noise. The narrow types round once, from float32, so one unit in the last place covers
# them. The wide ones get 16, for long sums and approximated functions.
_NOISE = {FLOAT64: 2.0**-48, FLOAT32: 2.0**-19, FLOAT16: 2.0**-10, BFLOAT16: 2.0**-7}

# Each seed's noise is tried with both signs, so that a value near a discontinuity lands on each side of it.
TRIALS = [(seed, sign) for seed in range(3) for sign in (1, -1)]
_MARGIN = 3

# Each slightly different number of quantisation levels gives an independent sample of the error of quantising.
_QUANTIZED_TRIALS = 8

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


def error_bounds(
    reference: Reference, dtypes: Collection[DType] = (), quantized_to: DType | None = None
) -> dict[str, ErrorBound]:
    """Bounds each output's error if any float is rounded to any of `dtypes`, and products are quantised as given."""

    def runs(evaluators: Iterable[Callable[..., Evaluator]]) -> list[dict[str, Array]]:
        outputs = []
        for evaluator in evaluators:
            with contextlib.suppress(Error):  # the noise has tripped one of the module's own checks
                outputs.append(reference.evaluate(evaluator))
        return outputs

    levels = [_fewest_levels(quantized_to) - trial if quantized_to else 0 for trial in range(_QUANTIZED_TRIALS)]
    quantized = runs(functools.partial(_Quantizing, levels=count) for count in levels if count)
    noisy = runs(
        functools.partial(_Noisy, rng=np.random.default_rng(seed), sign=sign, dtypes=dtypes, levels=levels[seed])
        for seed, sign in TRIALS
    )
    return {
        name: _bound(array, [x[name] for x in noisy], [x[name] for x in quantized])
        for name, array in reference.outputs.items()
    }


def _fewest_levels(dtype: DType) -> int:
    """The levels that a vector's largest element is sure to get. A format that bounds its length gives it fewer."""
    format = FORMATS.get(str(dtype))
    if format and format.row_length and format.slab:
        return int(format.row_length / format.slab**0.5)
    return int(np.iinfo(dtype).max)


def observed_bound(expected: Array, trials: Sequence[Array], margin: float) -> ErrorBound:
    """Returns the bound that the largest error among `trials` gives, when it is multiplied by `margin`."""
    if any(x.shape != expected.shape or not (is_float(x.dtype) or (x == expected).all()) for x in trials):
        return ErrorBound(unstable=np.array(True))
    errors = np.reshape([absolute_errors(trial, expected) for trial in trials], (len(trials), *expected.shape))
    unstable = np.asarray(np.isinf(errors).any(0))
    relative = np.where(unstable, 0, errors) / (1 + np.abs(np.nan_to_num(expected.astype(FLOAT64))))
    return ErrorBound(margin * float(relative.max(initial=0)), unstable)


def _bound(expected: Array, noisy: Sequence[Array], quantized: Sequence[Array]) -> ErrorBound:
    bound = observed_bound(expected, [*noisy, *quantized], _MARGIN)
    if len(quantized) < 2 or bound.unstable.all():
        return bound

    def rms(trial: Array) -> float:
        return root_mean_square(np.where(bound.unstable, 0, absolute_errors(trial, expected)))

    return replace(bound, rms=_rms_bound([*map(rms, noisy)], [*map(rms, quantized)]))


def _rms_bound(noisy: Sequence[float], quantized: Sequence[float]) -> float:
    """Bounds the root mean square error of quantising, which truncating one operand would raise by 1.6 times.

    The bound is tight where the samples agree, as they do over many elements. There is none if twice the noise gives
    far more than twice the error, since a discontinuity or float rounding then dominates.
    """
    if min(quantized) == 0 or max(noisy, default=0) > 4 * max(quantized):
        return np.inf
    logarithms = np.log(quantized)
    return float(np.exp(logarithms.mean() + max(0.25, 6 * logarithms.std(ddof=1))))


@dataclass(frozen=True)
class _Quantizing(Evaluator):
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
class _Noisy(_Quantizing):
    """Adds noise to every result that is rounded, and doubles the errors of quantising."""

    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    sign: int = 1
    dtypes: Collection[DType] = ()  # those that any value may be rounded to, besides its own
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
        if name in _SUMS:  # a sum that cancels keeps the error of its terms
            terms = [np.abs(x) if is_float(x.dtype) else x for x in operands]
            if node.op is ops.SUB:
                terms[1] = -terms[1]
            sizes = Evaluator.node(self, node, terms)
        else:  # a function may be accurate only absolutely, as sigmoid is when it is computed from tanh
            sizes = [np.abs(x) + (0 if name in _ARITHMETIC else 0.25) for x in results]
        if name in _ARITHMETIC and self._noise(results[0].dtype) <= _NOISE[FLOAT32]:
            # Arithmetic on sizes and counts is exact, and a `floor` may rest on that.
            with np.errstate(all="ignore"):
                sizes = [np.where((results[0] * 16 % 1 == 0) & (sizes[0] < 2**12), 0, sizes[0])]
        return [self._noisy(x, size) for x, size in zip(results, sizes, strict=True)]

    def _rounded(self, x: Array, axis: int) -> Array:
        return np.asarray(x + 2 * self.sign * (super()._rounded(x, axis) - x))

    def _noise(self, dtype: DType) -> float:
        return max(_NOISE[x] for x in (dtype, *self.dtypes))

    def _stored(self, x: Array) -> Array:
        """An input or a constant is exact, unless one of the types cannot hold it."""
        if not is_float(x.dtype) or not self.dtypes:
            return x
        with np.errstate(all="ignore"):
            is_exact = np.all([x.astype(dtype).astype(x.dtype) == x for dtype in self.dtypes], axis=0)
            return x if is_exact.all() else np.where(is_exact, x, self._noisy(x, np.abs(x)))

    def _noisy(self, x: Array, size: Array) -> Array:
        """A value that overflows is made infinite with one sign of the noise, and finite with the other."""
        noise = self._noise(x.dtype)
        limits = [ml_dtypes.finfo(dtype) for dtype in (x.dtype, *self.dtypes)]  # type: ignore[no-untyped-call]
        largest, least = min(float(x.max) for x in limits), max(float(x.smallest_normal) for x in limits)
        size = size.astype(FLOAT64)
        size = np.where(np.isfinite(size) & (size > 0), size + least, 0)
        with np.errstate(all="ignore"):
            moved = x.astype(FLOAT64) + self.sign * noise * size * self.rng.uniform(-1, 1, x.shape)
            beyond = np.sign(moved) * (np.inf if self.sign > 0 else largest / 2)
            return np.asarray(np.where(np.abs(moved) > largest, beyond, moved), x.dtype)
