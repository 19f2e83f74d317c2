"""Polynomials. Coefficients run from the constant term up."""

from __future__ import annotations

from collections.abc import Sequence

from lstmc.backend.llvm.vector import Operand, Vector, multiply_add


def horner(x: Vector, coefficients: Sequence[Operand]) -> Vector:
    """The fewest operations and the least rounding, in one long chain."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def paired(x: Vector, square: Vector, coefficients: Sequence[float]) -> Vector:
    """Horner's rule in `square`, over independent pairs of terms: a chain of half the length."""
    return horner(square, [horner(x, coefficients[start : start + 2]) for start in range(0, len(coefficients), 2)])
