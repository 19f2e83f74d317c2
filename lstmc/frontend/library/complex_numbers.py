"""Functions of complex numbers, each held as its two parts. In a tensor those are a last axis of 2."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from lstmc.frontend.library import trigonometry
from lstmc.frontend.library.arithmetic import negated_where
from lstmc.frontend.library.butterflies import Complex
from lstmc.ir import Builder, Value, ops
from lstmc.ir.types import FLOAT64
from lstmc.passes.subgraphs import operand_of


def paired(z: Complex) -> Value:
    shape = z.b.add(z.real, z.imag).shape
    return z.b.stack([z.b.broadcast(part, shape) for part in (z.real, z.imag)], -1)


def unpaired(b: Builder, x: Value) -> Complex:
    """It looks through `paired`, so a chain of operations never interleaves the parts."""
    halves = join.operands if (join := x.made_by(ops.CONCAT)) else ()
    parts = [part for half in halves if (part := operand_of(half, ops.RESHAPE))]
    if len(halves) == len(parts) == 2 and all(y.shape == (*x.shape[:-1], 1) for y in halves):
        return Complex(b, *(b.reshape(part, x.shape[:-1]) for part in parts))
    return Complex(b, b.index(x, -1, 0), b.index(x, -1, 1))


def multilinear(b: Builder, product: Callable[..., Value], factors: Sequence[Complex | Value]) -> Complex:
    """Extends a function that is linear in each of its real `factors`. One of them at least must be complex."""
    choices = [[(0, x.real), (1, x.imag)] if isinstance(x, Complex) else [(0, x)] for x in factors]
    sums: dict[int, Value] = {}
    for choice in itertools.product(*choices):
        power, term = sum(count for count, _ in choice), product(*(part for _, part in choice))
        sums[power % 2] = (b.sub if power & 2 else b.add)(sums[power % 2], term) if power % 2 in sums else term
    return Complex(b, sums[0], sums[1])


def multiply(z: Complex, w: Complex) -> Complex:
    return multilinear(z.b, z.b.mul, [z, w])


def conjugate(z: Complex) -> Complex:
    return Complex(z.b, z.real, z.b.neg(z.imag))


def _times_i(z: Complex) -> Complex:
    return conjugate(z).swapped


def _over_i(z: Complex) -> Complex:
    return conjugate(z.swapped)


def _is_zero(z: Complex) -> Value:
    return z.b.and_(z.b.eq(z.real, 0), z.b.eq(z.imag, 0))


def _normalised(z: Complex) -> tuple[Complex, Value]:
    """Gives `z` over a scale, such that its square neither overflows nor underflows, and that scale."""
    b = z.b
    scale = b.stop_gradient(b.maximum(b.abs(z.real), b.abs(z.imag)))
    scale = b.select(b.and_(b.gt(scale, 0), b.lt(scale, math.inf)), scale, 1)
    return z.each(lambda x: b.div(x, scale)), scale


def _square_size(z: Complex) -> Value:
    return z.b.add(z.b.mul(z.real, z.real), z.b.mul(z.imag, z.imag))


def absolute(z: Complex) -> Value:
    """Its gradient at the origin is zero."""
    b, (unit, scale) = z.b, _normalised(z)
    return b.select(_is_zero(z), 0, b.mul(b.sqrt(b.select(_is_zero(z), 1, _square_size(unit))), scale))


def angle(z: Complex) -> Value:
    return trigonometry.atan2(z.b, z.imag, z.real)


def sign(z: Complex) -> Complex:
    size = z.b.select(_is_zero(z), 1, absolute(z))
    return z.each(lambda x: z.b.select(_is_zero(z), 0, z.b.div(x, size)))


def sinc(z: Complex) -> Complex:
    """The quotient is never taken at zero, where its gradient would be NaN."""
    b, is_zero = z.b, _is_zero(z)
    angle = z.each(lambda x: b.mul(b.select(is_zero, 1, x), math.pi))
    ratio = divide(sin(angle), angle)
    return Complex(b, b.select(is_zero, 1, ratio.real), b.select(is_zero, 0, ratio.imag))


def polar(b: Builder, size: Value, phase: Value) -> Complex:
    return Complex(b, b.mul(size, b.cos(phase)), b.mul(size, b.sin(phase)))


def divide(z: Complex, w: Complex) -> Complex:
    """A divisor of zero divides each part, as a real one would."""
    b, (unit, scale) = z.b, _normalised(w)
    turn = Complex(b, b.select(_is_zero(w), 1, unit.real), b.neg(unit.imag))
    return multiply(z, turn).each(lambda x: b.div(b.div(x, _square_size(unit)), scale))


def reciprocal(z: Complex) -> Complex:
    return divide(Complex(z.b, *(z.b.constant(part, z.real.dtype) for part in (1, 0))), z)


def exp(z: Complex) -> Complex:
    """As in C, a real operand gives a real result, and an infinite real part decides whatever the other one is."""
    b, size = z.b, z.b.exp(z.real)
    is_endless = b.and_(b.eq(b.abs(z.real), math.inf), b.not_(b.lt(b.abs(z.imag), math.inf)))
    phase = b.select(is_endless, 0, z.imag)
    is_lost = b.and_(b.eq(z.imag, 0), b.eq(size, math.inf))
    return Complex(b, b.mul(size, b.cos(phase)), b.mul(b.select(is_lost, 0, size), b.sin(phase)))


def log(z: Complex) -> Complex:
    """The size is taken in float64, as its logarithm cancels near the unit circle."""
    b = z.b
    return Complex(b, b.cast(b.log(absolute(z.each(lambda x: b.cast(x, FLOAT64)))), z.real.dtype), angle(z))


def sqrt(z: Complex) -> Complex:
    b, is_left = z.b, z.b.lt(z.real, 0)
    is_below = b.lt(b.add(z.imag, b.div(1, z.imag)), 0)  # a negative zero too
    larger = b.sqrt(b.add(b.mul(absolute(z), 0.5), b.mul(negated_where(b, is_left, z.real), 0.5)))
    larger = negated_where(b, b.and_(is_left, is_below), larger)
    smaller = b.div(b.mul(z.imag, 0.5), b.select(_is_zero(z), 1, larger))
    return Complex(b, b.select(is_left, smaller, larger), b.select(is_left, larger, smaller))


def power(z: Complex, w: Complex) -> Complex:
    """Zero to a power with a positive real part is zero, with a gradient of zero."""
    b = z.b
    vanishes = b.and_(_is_zero(z), b.gt(w.real, 0))
    base = Complex(b, b.select(vanishes, 1, z.real), z.imag)
    return exp(multiply(log(base), w)).each(lambda x: b.select(vanishes, 0, x))


def fixed_power(z: Complex, exponent: int) -> Complex:
    """The exponent is small and positive."""
    return functools.reduce(multiply, [z] * exponent)


def sinh(z: Complex) -> Complex:
    b, x, y = z.b, z.real, z.imag
    return Complex(b, b.mul(trigonometry.sinh(b, x), b.cos(y)), b.mul(trigonometry.cosh(b, x), b.sin(y)))


def cosh(z: Complex) -> Complex:
    b, x, y = z.b, z.real, z.imag
    return Complex(b, b.mul(trigonometry.cosh(b, x), b.cos(y)), b.mul(trigonometry.sinh(b, x), b.sin(y)))


def tanh(z: Complex) -> Complex:
    """By the addition theorem, in which nothing overflows."""
    b, t, cos, sin = z.b, z.b.tanh(z.real), z.b.cos(z.imag), z.b.sin(z.imag)
    return divide(Complex(b, b.mul(t, cos), sin), Complex(b, cos, b.mul(t, sin)))


def sigmoid(z: Complex) -> Complex:
    """As p / (p + q exp(-iy)), where p and q are the sigmoids of the real part and of its negative."""
    b, p = z.b, z.b.sigmoid(z.real)
    turned = polar(b, b.sigmoid(b.neg(z.real)), b.neg(z.imag))
    return reciprocal(Complex(b, b.add(p, turned.real), turned.imag)).each(lambda x: b.mul(x, p))


def sin(z: Complex) -> Complex:
    return _over_i(sinh(_times_i(z)))


def cos(z: Complex) -> Complex:
    return cosh(_times_i(z))


def tan(z: Complex) -> Complex:
    return _over_i(tanh(_times_i(z)))
