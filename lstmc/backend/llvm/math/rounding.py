"""Rounding to whole numbers, and the layout of a float's bits that it plays on."""

from __future__ import annotations

import numpy as np

from lstmc.backend.llvm.vector import Vector, where


def fraction_bits(x: Vector) -> int:
    return int(np.finfo(x.dtype).nmant)


def exponent_bias(x: Vector) -> int:
    return int(np.finfo(x.dtype).maxexp) - 1


def shifter(x: Vector) -> float:
    """Adding this to a number of modest size rounds it to an integer, which the sum's low bits then hold."""
    return 1.5 * 2.0 ** fraction_bits(x)


def nearest(x: Vector) -> Vector:
    """Halves go to the even neighbour."""
    if x.target.has_rounding:
        return x.intrinsic("roundeven")
    all_whole = 2.0 ** fraction_bits(x)
    return where(abs(x) < all_whole, ((abs(x) + all_whole) - all_whole).with_sign_of(x), x)


def floor(x: Vector) -> Vector:
    if x.target.has_rounding:
        return x.intrinsic("floor")
    rounded = nearest(x)
    return where(rounded > x, rounded - 1, rounded)
