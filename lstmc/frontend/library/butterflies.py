"""Stockham's fast Fourier transform, as elementwise ops on slices. Each stage fuses into one kernel.

After the stages so far, a signal is `done * left` elements: transforms of length `done`, of `left` interleaved parts.
Vectors run along `left` while that is long enough. One transpose then lets them run along `done`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lstmc.ir import Builder, Value
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import Array

_RADICES = (5, 3, 4, 2)
_SHORTEST_VECTOR = 8
_CHIRP_GRAIN = 64  # a length that it divides fills the vectors of every stage


@dataclass(frozen=True)
class Complex:
    b: Builder
    real: Value
    imag: Value

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.b, self.b.add(self.real, other.real), self.b.add(self.imag, other.imag))

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.b, self.b.sub(self.real, other.real), self.b.sub(self.imag, other.imag))

    def scaled(self, factor: float) -> Complex:
        return self.each(lambda x: self.b.mul(x, factor))

    def times(self, factors: Array) -> Complex:
        b, (cos, sin) = self.b, (self.b.constant(x, self.real.dtype) for x in (factors.real, factors.imag))
        real, imag = self.real, self.imag
        return Complex(b, b.sub(b.mul(real, cos), b.mul(imag, sin)), b.add(b.mul(real, sin), b.mul(imag, cos)))

    def around(self, other: Complex) -> tuple[Complex, Complex]:
        """`self - i*other` and `self + i*other`."""
        b, real, imag = self.b, self.real, self.imag
        behind = Complex(b, b.add(real, other.imag), b.sub(imag, other.real))
        return behind, Complex(b, b.sub(real, other.imag), b.add(imag, other.real))

    def each(self, change: Callable[[Value], Value]) -> Complex:
        return Complex(self.b, change(self.real), change(self.imag))

    def divided(self, shape: tuple[int, ...], axis: int, rows: Sequence[Dim] = ()) -> list[Complex]:
        """Each row is given `shape`, and taken apart along `axis`."""
        whole = self.each(lambda x: self.b.reshape(x, (*rows, *shape)))
        return [whole.each(functools.partial(self.b.index, axis=axis, position=part)) for part in range(shape[axis])]

    @property
    def swapped(self) -> Complex:
        """Swapping the parts before and after a transform makes it the inverse, less the division."""
        return Complex(self.b, self.imag, self.real)


def radices(points: int) -> list[int] | None:
    """Factor the length of an FFT into radices.

    None if `points` has a larger prime factor. The 4s come last, as their parts can be transposed by vectors.
    """
    found = []
    for radix in _RADICES:
        while points % radix == 0:
            found.append(radix)
            points //= radix
    return sorted(found, key=lambda radix: radix == 4) if points == 1 else None


def roots(exponents: Array, points: int) -> Array:
    """Powers of the first root of unity. Those on the axes are exact."""
    turns = np.exp(-2j * np.pi * (exponents % points) / points)
    return np.asarray(np.where(exponents * 4 % points == 0, turns.round(), turns))


def fft(z: Complex, gains: Complex | None = None) -> Complex:
    """Along the last axis, of any fixed length. The first stage scales each part by its own `gains`."""
    b, (*rows, points) = z.b, z.real.shape
    assert isinstance(points, int)
    if radices(points) is None:
        return _bluestein(Complex(b, b.mul(z.real, gains.real), b.mul(z.imag, gains.imag)) if gains else z, points)
    done, left, is_turned = 1, points, False
    for radix in radices(points) or ():
        if not is_turned and (left // radix < _SHORTEST_VECTOR or done >= max(left, _SHORTEST_VECTOR)):
            z, is_turned = z.each(functools.partial(b.reshape, shape=(*rows, done, left))), True
            z = z.each(lambda x: b.swap_axes(x, -1, -2))
        left //= radix
        shape, axis = ((radix, left, done), -3) if is_turned else ((done, radix, left), -2)
        parts = z.divided(shape, axis, rows)
        if gains and done == 1:
            pairs = zip(parts, gains.divided(shape, axis), strict=True)
            parts = [Complex(b, b.mul(x.real, gain.real), b.mul(x.imag, gain.imag)) for x, gain in pairs]
        steps = np.arange(done) if is_turned else np.arange(done)[:, None]
        parts[1:] = [x.times(roots(steps * n, done * radix)) if done > 1 else x for n, x in enumerate(parts[1:], 1)]
        outputs, axis = _butterfly(parts), -2 if is_turned else -3
        z = Complex(b, b.stack([x.real for x in outputs], axis), b.stack([x.imag for x in outputs], axis))
        done *= radix
    return z.each(lambda x: b.reshape(x, (*rows, points)))


def _bluestein(z: Complex, points: int) -> Complex:
    """A transform of any length is a convolution with a chirp, which two transforms of a convenient length compute."""
    b, chirp = z.b, roots(np.arange(points) ** 2, 2 * points)
    length = next(n for n in itertools.count(2 * points + -2 * points % _CHIRP_GRAIN, _CHIRP_GRAIN) if radices(n))
    response = np.fft.fft(np.concatenate([chirp, np.zeros(length - 2 * points + 1), chirp[:0:-1]]).conj()) / length
    spectrum = fft(z.times(chirp).each(lambda x: b.pad(x, -1, 0, length - points))).times(response)
    return fft(spectrum.swapped).swapped.each(lambda x: b.slice(x, -1, 0, points)).times(chirp)


def _butterfly(parts: Sequence[Complex]) -> list[Complex]:
    match parts:
        case [x, y]:
            return [x + y, x - y]
        case [x, y, z, w]:
            even, odd, (second, fourth) = x + z, y + w, (x - z).around(y - w)
            return [even + odd, second, even - odd, fourth]
    first, count = parts[0], len(parts)
    pairs = {n: (parts[n] + parts[-n], parts[n] - parts[-n]) for n in range(1, count // 2 + 1)}
    outputs = [sum((total for total, _ in pairs.values()), first)] * count
    for k in pairs:
        angles = {n: 2 * math.pi * k * n / count for n in pairs}
        cosines = sum((total.scaled(math.cos(angles[n])) for n, (total, _) in pairs.items()), first)
        sines = [difference.scaled(math.sin(angles[n])) for n, (_, difference) in pairs.items()]
        outputs[k], outputs[-k] = cosines.around(sum(sines[1:], sines[0]))
    return outputs
