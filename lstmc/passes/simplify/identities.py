"""The simplifications that a pattern and a replacement can state. Tests check each with `check_rule`."""

from __future__ import annotations

import math

from lstmc.ir.types import NARROW_FLOATS
from lstmc.passes.rules.rule import Rule

EXACT = (
    Rule("neg-neg", lambda b, x: b.neg(b.neg(x)), lambda b, x: x),
    Rule("not-not", lambda b, x: b.not_(b.not_(x)), lambda b, x: x),
    Rule("add-neg", lambda b, x, y: b.add(x, b.neg(y)), lambda b, x, y: b.sub(x, y)),
    Rule("sub-neg", lambda b, x, y: b.sub(x, b.neg(y)), lambda b, x, y: b.add(x, y)),
    Rule("select-same", lambda b, c, x: b.select(c, x, x), lambda b, c, x: x),
    Rule("select-not", lambda b, c, x, y: b.select(b.not_(c), x, y), lambda b, c, x, y: b.select(c, y, x)),
    Rule("select-bools", lambda b, c: b.select(c, b.constant(True), False), lambda b, c: c),
    Rule(
        "select-in-chosen",
        lambda b, c, x, y, z: b.select(c, b.select(c, x, y), z),
        lambda b, c, x, y, z: b.select(c, x, z),
    ),
    Rule(
        "select-in-otherwise",
        lambda b, c, x, y, z: b.select(c, x, b.select(c, y, z)),
        lambda b, c, x, y, z: b.select(c, x, z),
    ),
)

# These may change the last bit of a result.
POWERS = (
    Rule("power-zero", lambda b, x: b.pow(x, 0), lambda b, x: 1),
    Rule("reciprocal", lambda b, x: b.pow(x, -1), lambda b, x: b.div(1, x)),
    Rule("square", lambda b, x: b.pow(x, 2), lambda b, x: b.mul(x, x)),
    Rule(
        "cube",
        lambda b, x: b.pow(x, 3),
        lambda b, x: b.mul(b.mul(x, x), x),
        when=lambda x: x.dtype not in NARROW_FLOATS,
    ),
    # Unlike sqrt, pow gives +inf for -inf and +0 for -0.
    Rule("root", lambda b, x: b.pow(x, 0.5), lambda b, x: b.select(b.eq(x, -math.inf), math.inf, b.abs(b.sqrt(x)))),
)
