"""Arithmetic on Python's integers, which never wrap. Traced, they have 64 bits, and a result that needs more fails."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lstmc.frontend.tracing.frames import builder, current
from lstmc.frontend.tracing.promotion import converted
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Builder, Value
from lstmc.ir.types import FLOAT64, INT64

# What can take Python's integers out of 64 bits, each as it is done on floats.
_GROWING: dict[str, Callable[..., Value]] = {
    "add": Builder.add,
    "subtract": Builder.sub,
    "multiply": Builder.mul,
    "floor_divide": Builder.div,
    "power": Builder.pow,
    "negative": Builder.neg,
    "absolute": Builder.abs,
    "square": lambda b, x: b.mul(x, x),
    "left_shift": lambda b, x, y: b.mul(x, b.pow(2.0, b.minimum(y, 64))),
}


# The low 64 bits of these results follow from those of their operands.
_MODULAR = {"add", "subtract", "multiply", "negative", "square", "bitwise_and", "bitwise_or", "bitwise_xor"}

# What Python asks of the second operand.
_DOMAINS = {
    **dict.fromkeys(("floor_divide", "remainder"), (Builder.ne, "a Python integer is divided by zero")),
    **dict.fromkeys(("left_shift", "right_shift"), (Builder.ge, "a Python integer is shifted by a negative count")),
}


class Wrapped(Tracer):
    """A Python integer that is right in its low 64 bits. Unless only those are used, a check of `fits` comes first."""

    __slots__ = ("fits",)

    def __init__(self, value: Value, fits: Value) -> None:
        super().__init__(value, weak=True)
        self.fits = fits

    @property
    def low_bits(self) -> Value:
        return super().value

    @property
    def value(self) -> Value:
        message = "a result of Python integers does not fit in 64 bits; pass a float, or a static argument"
        return current().builder.check(self.fits, self.low_bits, "condition", message)


def on_python_integers(name: str, build: Callable[..., Value], operands: Sequence[Tracer]) -> Tracer:
    """The operation of that name, with the checks that Python's rules need."""
    b, is_masked = builder(), _keeps_only_low_bits(name, operands)
    wrapped = [x for x in operands if isinstance(x, Wrapped) and (name in _MODULAR or is_masked)]
    values = [x.low_bits if isinstance(x, Wrapped) and wrapped else converted(x, INT64) for x in operands]
    if name in _DOMAINS and (values[1].constant is None or values[1].constant <= 0):
        test, message = _DOMAINS[name]
        values[1] = b.check(test(b, values[1], 0), values[1], "condition", message)
    result, fits = build(b, *values), [] if is_masked else [x.fits for x in wrapped]
    if _is_counting(name, values):  # a check would keep work from leaving the loop
        current().root.counts.add(result)
    elif name in _GROWING and not (name == "floor_divide" and (values[1].constant or 0) > 0):
        # A result that wrapped is off by a multiple of 2**64.
        error = b.sub(_GROWING[name](b, *(b.cast(x, FLOAT64) for x in values)), b.cast(result, FLOAT64))
        fits.append(b.lt(b.abs(error), 2.0**62))
    return Wrapped(result, functools.reduce(b.and_, fits)) if fits else Tracer(result, weak=True)


def _keeps_only_low_bits(name: str, operands: Sequence[Tracer]) -> bool:
    """As the last step of a hash does."""
    known = [None if isinstance(x, Wrapped) or (c := x.value.constant) is None else int(c) for x in operands]
    if name == "remainder":
        return known[1] is not None and known[1] > 0 and known[1].bit_count() == 1
    return name == "bitwise_and" and any(x is not None and x >= 0 for x in known)


def _is_counting(name: str, values: Sequence[Value]) -> bool:
    is_small = (x.constant is not None and abs(x.constant.item()) < 2**20 for x in values)
    return name in ("add", "subtract") and any(is_small) and all(map(current().is_count, values))
