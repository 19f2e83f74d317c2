"""C's `fmod`, which is exact for every quotient."""

from __future__ import annotations

import math

import numpy as np

from lstmc.backend.llvm.math.rounding import fraction_bits
from lstmc.backend.llvm.vector import Vector, where


def fmod(x: Vector, y: Vector) -> Vector:
    """Long division, with a pass for each bit of the largest quotient. It adds blocks, so it needs its own function.

    The rest is always below twice the subtrahend, so no subtraction rounds.
    """
    b, tiny, fraction = x.builder, float(np.finfo(x.dtype).tiny), (1 << fraction_bits(x)) - 1
    is_valid = (abs(x) < math.inf) & (abs(y) > 0)
    dividend, divisor = where(is_valid, abs(x), 0), where(is_valid, abs(y), 1)
    # The divisor, doubled or halved until it has the dividend's exponent.
    normal = where(divisor < tiny, divisor * 2.0 ** fraction_bits(x), divisor)
    first = ((dividend.at_least(tiny).bits & ~fraction) | (normal.bits & fraction)).view(x.dtype)

    before, body, after = b.block, b.append_basic_block("divide"), b.append_basic_block("divided")
    b.branch(body)
    b.position_at_end(body)
    rest, subtrahend = (x.wrap(b.phi(x.value.type)) for _ in range(2))
    is_open = subtrahend >= divisor
    reduced, halved = where(is_open & (rest >= subtrahend), rest - subtrahend, rest), subtrahend * 0.5
    for phi, initial, following in ((rest, dividend, reduced), (subtrahend, first, halved)):
        phi.value.add_incoming(initial.value, before)
        phi.value.add_incoming(following.value, body)
    b.cbranch((halved >= divisor).any(), body, after)
    b.position_at_end(after)
    return where(is_valid, reduced.with_sign_of(x), math.nan)
