"""erf."""

from __future__ import annotations

from lstmc.backend.llvm.math import coefficients
from lstmc.backend.llvm.math.exponential import exp
from lstmc.backend.llvm.math.polynomial import horner
from lstmc.backend.llvm.vector import Vector, multiply_add, where
from lstmc.ir.types import FLOAT64


def erf(x: Vector) -> Vector:
    """Within 3e-7 in float32 and 5e-16 in float64."""
    a = abs(x).at_most(coefficients.ERF_LIMIT[x.width])
    square = a * a
    near = a * horner(square, coefficients.ERF_NEAR[x.width])
    if x.dtype == FLOAT64:
        far = 1 - exp(-square) * horner((a - 2) / (a + 2), coefficients.ERF_FAR)
    else:
        root = horner(a - 1, coefficients.ERFC_ROOT)
        far = multiply_add(-(half := root * root), half, 1)
    return where(a < 1, near, far).with_sign_of(x)
