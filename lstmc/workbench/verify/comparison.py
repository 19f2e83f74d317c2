"""How far one set of outputs is from another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from lstmc.ir import Module
from lstmc.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType, is_float, shape_text
from lstmc.support.arguments import check_tolerances

# Room for a few hundred steps of rounding in each type, as both the relative and the absolute tolerance.
_DEFAULT_TOLERANCES = {BFLOAT16: 5e-2, FLOAT16: 1e-2, FLOAT32: 1e-4, FLOAT64: 1e-9}


@dataclass(frozen=True)
class Tolerance:
    """A float is close enough where `abs(found - expected) <= atol + rtol * abs(expected)`."""

    rtol: float
    atol: float

    @classmethod
    def of(cls, dtypes: Iterable[DType], rtol: float | None = None, atol: float | None = None) -> Tolerance:
        """A tolerance that is not given is the default of the coarsest of the types."""
        check_tolerances(rtol, atol)
        default = max((_DEFAULT_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)
        return cls(default if rtol is None else float(rtol), default if atol is None else float(atol))

    def __str__(self) -> str:
        return f"rtol {self.rtol:g}, atol {self.atol:g}"


_EXACT = Tolerance(0, 0)


@dataclass(frozen=True)
class ErrorBound:
    """The error that rounding alone can cause in one output.

    largest: the bound on each element's error, as a share of `1 + abs(expected)`.
    unstable: the elements that may have any value, because they depend on an overflow or on a discontinuity.
    rms: the bound on the root mean square of the errors.
    """

    largest: float = 0.0
    unstable: Array = field(default_factory=lambda: np.array(False))
    rms: float = math.inf


@dataclass(frozen=True)
class Difference:
    """The largest and the mean absolute error of one output. `problem` is empty if it is within tolerance."""

    max: float
    mean: float
    problem: str = ""


def dtypes_in(module: Module) -> set[DType]:
    return {param.dtype for param in module.main.params} | {x.dtype for node in module.walk() for x in node.results}


def coarsest(dtypes: Iterable[DType]) -> DType:
    return max((FLOAT64, *filter(is_float, dtypes)), key=_DEFAULT_TOLERANCES.__getitem__)


def compare(
    found: Mapping[str, Array],
    expected: Mapping[str, Array],
    tolerance: Tolerance = _EXACT,
    bounds: Mapping[str, ErrorBound] | None = None,
) -> dict[str, Difference]:
    return {
        name: _difference(found.get(name), array, tolerance, bounds[name] if bounds else ErrorBound())
        for name, array in expected.items()
    }


def largest_error(differences: Mapping[str, Difference]) -> float:
    return max((x.max for x in differences.values()), default=0.0)


def absolute_errors(found: Array, expected: Array) -> Array:
    """The error is zero where both hold NaN or the same infinity, and infinite where only one does."""
    with np.errstate(all="ignore"):
        a, b = found.astype(FLOAT64), expected.astype(FLOAT64)
        errors = np.nan_to_num(np.abs(a - b), nan=math.inf, posinf=math.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, errors)


def root_mean_square(errors: Array) -> float:
    with np.errstate(over="ignore", under="ignore"):
        return math.sqrt(np.square(errors).sum() / max(1, errors.size))


def _difference(found: Array | None, expected: Array, tolerance: Tolerance, bound: ErrorBound) -> Difference:
    if found is None:
        return Difference(math.inf, math.inf, "is missing")
    # One float type may stand in for another, as that is what a change of precision does.
    if found.shape != expected.shape or not (
        found.dtype == expected.dtype or (is_float(found.dtype) and is_float(expected.dtype))
    ):
        types = [f"{array.dtype}{shape_text(array.shape)}" for array in (found, expected)]
        return Difference(math.inf, math.inf, f"is {types[0]}, but should be {types[1]}")
    errors = absolute_errors(found, expected)
    with np.errstate(all="ignore"):
        size = np.abs(expected.astype(FLOAT64))
        allowed = tolerance.atol + tolerance.rtol * size
        is_beyond = (np.isinf(errors) | (errors > allowed)) if is_float(expected.dtype) else found != expected
        is_beyond &= ~bound.unstable
        wrong = is_beyond & ~(errors < bound.largest * (1 + size))
        largest, mean = float(errors.max(initial=0)), float(errors.sum() / max(1, errors.size))
    if not wrong.any():
        typical = root_mean_square(np.where(bound.unstable, 0, errors)) if is_beyond.any() else 0
        problem = f"has a typical error of {typical:.2g}, where rounding explains at most {bound.rms:.2g}"
        return Difference(largest, mean, problem if typical > bound.rms else "")
    excused = f", or {bound.largest:.2g} for rounding" if bound.largest > tolerance.atol else ""
    worst = np.unravel_index(np.argmax(np.where(wrong, errors, -1)), errors.shape)
    return Difference(
        largest,
        mean,
        f"differs in {np.count_nonzero(wrong):,} of {errors.size:,} elements ({tolerance}{excused}); "
        f"at {shape_text(worst)} it is {found[worst]!s}, but should be {expected[worst]!s}",
    )
