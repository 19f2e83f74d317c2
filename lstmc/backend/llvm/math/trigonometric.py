"""sin, cos and atan, for arguments of any size. sin and cos are within 2e-7 in float32 and 6e-16 in float64."""

from __future__ import annotations

import math

from llvmlite import ir

from lstmc.backend.llvm.code import I8, constant_array
from lstmc.backend.llvm.math import coefficients
from lstmc.backend.llvm.math.polynomial import horner
from lstmc.backend.llvm.vector import I32, I64, Vector, multiply_add, where
from lstmc.ir.types import FLOAT64

_WINDOW = ir.IntType(192)
_PIECE_BITS = 48  # few enough to convert to float64 exactly
_TABLE = "lstmc.turns_per_radian"

# These sum to pi / 2. The first two have 33 bits, so their products with a count below 2**20 are exact.
_QUARTER_TURN = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
_LARGEST_QUICK, _LEAST_QUICK_REST = 2.0**20, 2.0**-30
_ROUNDING_SHIFT = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits


def sin(x: Vector) -> Vector:
    magnitude = _sine(abs(x), quarter_turns=0)
    return where(x.bits < 0, -magnitude, magnitude)


def cos(x: Vector) -> Vector:
    return _sine(abs(x), quarter_turns=1)


def atan(x: Vector) -> Vector:
    """Within 3e-7 in float32 and 5e-16 in float64. t is the tangent of the way to the nearest eighth of a turn."""
    a = abs(x)
    near, far = a < math.tan(math.pi / 8), a > math.tan(3 * math.pi / 8)
    t = where(near, a, where(far, -1, a - 1)) / where(near, 1, where(far, a, a + 1))
    square = t * t
    rest = multiply_add(t * square, horner(square, coefficients.ATAN[x.width]), t)
    return (where(near, 0, where(far, math.pi / 2, a.like(math.pi / 4))) + rest).with_sign_of(x)


def _sine(x: Vector, quarter_turns: int) -> Vector:
    quadrant, reduced = _reduce(x.astype(FLOAT64).at_least(0.5))
    small = x < math.pi / 4
    quadrant = where(small, 0, quadrant.astype(x.bits.dtype)) + quarter_turns
    r = where(small, x, reduced.astype(x.dtype))
    square = r * r
    sine = multiply_add(r * square, horner(square, coefficients.SIN[x.width]), r)
    cosine = multiply_add(square, horner(square, coefficients.COS[x.width]), 1)
    result = where((quadrant & 1).equals(0), sine, cosine)
    return where(x < math.inf, where((quadrant & 2).equals(0), result, -result), math.nan)


def _reduce(x: Vector) -> tuple[Vector, Vector]:
    """The nearest count of quarter turns in x >= 0.5, modulo 4, and the radians left over (Cody and Waite).

    The slow reduction runs only if a lane is too large for this one, or lies too near a multiple of a quarter turn.
    """
    shifted = multiply_add(x, 2 / math.pi, _ROUNDING_SHIFT)
    count, left = shifted - _ROUNDING_SHIFT, x
    for part in _QUARTER_TURN:
        left = multiply_add(count, -part, left)
    is_accurate = (x < _LARGEST_QUICK) & (abs(left) > _LEAST_QUICK_REST)

    b, quick = x.builder, (shifted.bits, left)
    before = b.block
    with b.if_then((~is_accurate).any(), likely=False):
        mended = [where(is_accurate, *pair) for pair in zip(quick, _reduce_exactly(x), strict=True)]
        within = b.block
    quadrant, left = (vector.wrap(b.phi(vector.value.type)) for vector in quick)
    for joined, first, second in zip((quadrant, left), quick, mended, strict=True):
        joined.value.add_incoming(first.value, before)
        joined.value.add_incoming(second.value, within)
    return quadrant, left


def _reduce_exactly(x: Vector) -> tuple[Vector, Vector]:
    """As `_reduce`, for any x (Payne and Hanek).

    x is an integer times a power of 256. That power picks the bytes of 1 / 2 pi that matter, as earlier ones give
    only whole turns, and the wrapping product of the two is the fraction of a turn in fixed point.
    """
    b = x.builder
    exponent = ((x.bits >> 52) & 0x7FF) - 1075
    integer = ((x.bits & (2**52 - 1)) | 2**52) << (exponent & 7)
    offset = (coefficients.TURN_BITS - _WINDOW.width) // 8 - (exponent >> 3)
    pieces = [integer.like(0).value] * 3
    for lane in range(x.lanes):
        address = b.gep(_table(b.module), [offset.lane(lane)], source_etype=I8)
        window = b.load(address, typ=_WINDOW, align=1)
        turns = b.mul(window, b.zext(integer.lane(lane), _WINDOW))
        for index, piece in enumerate(pieces):
            shifted = b.lshr(turns, _WINDOW(_WINDOW.width - _PIECE_BITS * (index + 1)))
            pieces[index] = b.insert_element(piece, b.trunc(shifted, I64), I32(lane))
    first, second, third = (integer.wrap(piece) & (2**_PIECE_BITS - 1) for piece in pieces)
    quarter_bits, unit = _PIECE_BITS - 2, 2.0**-_PIECE_BITS
    quadrant = (first + 2 ** (quarter_bits - 1)) >> quarter_bits
    left = (first - (quadrant << quarter_bits)).astype(FLOAT64)
    left = left + second.astype(FLOAT64) * unit + third.astype(FLOAT64) * unit**2
    return quadrant, left * (math.tau * unit)


def _table(module: ir.Module) -> ir.GlobalVariable:
    if _TABLE not in module.globals:
        # The zeros at the top serve the arguments near one, whose window starts before the binary point.
        content = bytearray(coefficients.TURNS_PER_RADIAN.to_bytes(coefficients.TURN_BITS // 8 + 8, "little"))
        constant_array(module, _TABLE, I8, content)
    return module.globals[_TABLE]
