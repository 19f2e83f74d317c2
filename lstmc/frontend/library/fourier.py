"""Fourier transforms. A last axis of 1 holds reals, and of 2 complex numbers."""

from __future__ import annotations

import numpy as np

from lstmc.errors import IRError
from lstmc.frontend.library.butterflies import Complex, fft, radices, roots
from lstmc.ir import Builder, Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim

MOST_POINTS = 2**20

# Up to these lengths a product with the whole matrix is quicker than butterflies, and than Bluestein's algorithm.
_MOST_PRODUCT_POINTS, _MOST_AWKWARD_PRODUCT_POINTS = 96, 1000

# As in PyTorch, an inverse is refused where the squares of the overlapping windows sum to less.
_LEAST_ENVELOPE = 1e-11


def transform(
    b: Builder,
    x: Value,
    axis: int,
    points: int,
    *,
    inverse: bool = False,
    onesided: bool = True,
    window: Value | None = None,
) -> Value:
    """The DFT along an axis other than the last. Missing samples count as zeros, and extra ones are dropped.

    `onesided` keeps the first half of the bins, or for the `inverse` takes that half and gives reals.
    """
    parts = b.shape(x)[-1]
    if not isinstance(parts, int) or parts not in (1, 2):
        raise IRError(f"the last axis of {x.type} must be 1 for real numbers, or 2 for complex ones")
    if not 1 <= points <= MOST_POINTS:
        raise IRError(f"a Fourier transform takes 1 to {MOST_POINTS} points, not {points}; cut the signal in frames")
    is_even = points % 2 == 0
    is_fast = points > (_MOST_PRODUCT_POINTS if is_even and radices(points) else _MOST_AWKWARD_PRODUCT_POINTS)
    x, to_real = b.move_axis(x, axis, -2), inverse and onesided
    length, samples = b.shape(x)[-2], points // 2 + 1 if to_real else points
    samples = min(length, samples) if isinstance(length, int) and not is_fast else samples
    present = b.sizes.simplify(dims.minimum(length, samples))
    x = b.pad(b.slice(x, -2, 0, present), -2, 0, samples - present)
    if is_fast and is_even and onesided and not inverse and parts == 1:
        y = _from_reals(b, b.squeeze(x, -1), window)
    else:
        x = b.mul(x, b.reshape(window, (points, 1))) if window else x
        y = (_by_butterflies if is_fast else _by_product)(b, x, points, inverse, onesided)
    return b.move_axis(y, -2, axis)


def _by_product(b: Builder, x: Value, points: int, inverse: bool, onesided: bool) -> Value:
    (samples, parts), to_real = (dims.evaluate(size, {}) for size in b.shape(x)[-2:]), inverse and onesided
    bins = points // 2 + 1 if onesided and not inverse else points
    turns = roots(np.arange(points), points)
    matrix = (turns.conj() / points if inverse else turns)[np.outer(np.arange(samples), np.arange(bins)) % points]
    if to_real:
        # Each bin stands for its mirror image too, except those that are their own.
        matrix[1 : (points + 1) // 2] *= 2
    rows = [np.stack([row.real, row.imag][: 2 - to_real], -1).astype(x.dtype) for row in (matrix, matrix * 1j)[:parts]]
    weights = b.constant(np.stack(rows, 1).reshape(samples * parts, bins * (2 - to_real)))
    y = b.matmul(b.reshape(x, (*x.shape[:-2], samples * parts)), weights)
    return b.reshape(y, (*x.shape[:-2], bins, 2 - to_real))


def _by_butterflies(b: Builder, x: Value, points: int, inverse: bool, onesided: bool) -> Value:
    real = b.index(x, -1, 0)
    z = Complex(b, real, b.index(x, -1, 1) if b.shape(x)[-1] == 2 else b.zeros(real.type))
    if inverse and onesided:
        return _to_reals(z, points) if points % 2 == 0 else _to_odd_reals(z, points)
    y = _paired(fft(z.swapped).swapped.scaled(1 / points) if inverse else fft(z))
    return b.slice(y, -2, 0, points // 2 + 1) if onesided else y


def _from_reals(b: Builder, x: Value, window: Value | None) -> Value:
    """The even and the odd samples go through one transform of half the length, as its two parts."""
    half = dims.evaluate(b.shape(x)[-1], {}) // 2

    def alternate(y: Value) -> Complex:
        return Complex(b, b.slice(y, -1, 0, half, 2), b.slice(y, -1, 1, half, 2))

    z = fft(alternate(x), alternate(b.reshape(window, [2 * half])) if window else None)
    z = z.each(lambda y: b.concat([y, b.slice(y, -1, 0, 1)], -1))
    even, odd = _mirrored(z)
    return _paired(even.scaled(0.5) + odd.times(-0.5j * roots(np.arange(half + 1), 2 * half)))


def _to_reals(z: Complex, points: int) -> Value:
    b, half = z.b, points // 2
    is_inner = b.constant(np.arange(half + 1) % half != 0)  # the first and the last bin are real
    even, odd = _mirrored(Complex(b, z.real, b.select(is_inner, z.imag, 0)))
    packed = even.scaled(1 / points) + odd.times(1j / points * roots(-np.arange(half + 1), points))
    y = _paired(fft(packed.each(lambda x: b.slice(x, -1, 0, half)).swapped).swapped)
    return b.reshape(y, (*y.shape[:-2], points, 1))


def _to_odd_reals(z: Complex, points: int) -> Value:
    """Each bin but the first stands for its mirror image too, which doubles its part in the real result."""
    b, bins = z.b, np.arange(points // 2 + 1)
    z = Complex(b, z.real, b.select(b.constant(bins > 0), z.imag, 0)).times(np.where(bins > 0, 2, 1) / points)
    return b.expand_dims(fft(z.each(lambda x: b.pad(x, -1, 0, points // 2)).swapped).imag, -1)


def _mirrored(z: Complex) -> tuple[Complex, Complex]:
    """`z` plus and minus its reversed conjugate."""
    b, other = z.b, z.each(lambda x: z.b.flip(x, -1))
    even = Complex(b, b.add(z.real, other.real), b.sub(z.imag, other.imag))
    return even, Complex(b, b.sub(z.real, other.real), b.add(z.imag, other.imag))


def _paired(z: Complex) -> Value:
    return z.b.stack([z.real, z.imag], -1)


def short_time(b: Builder, x: Value, points: int, hop: int, window: Value | None, *, onesided: bool) -> Value:
    """[..., samples, 1 or 2] -> [..., frames, bins, 2]"""
    if hop < 1:
        raise IRError(f"the step from one frame to the next is {hop}, but must be positive")
    if not b.sizes.assume_at_least(x.shape[-2], points):
        raise IRError(f"the signal has {x.shape[-2]} samples, fewer than one frame of {points}; pad it")
    return transform(b, b.window(x, -2, points, hop), -2, points, onesided=onesided, window=window)


def inverse_short_time(
    b: Builder, x: Value, hop: int, window: Value, *, center: bool, onesided: bool, length: Dim | None = None
) -> Value:
    """Gives the real signal whose frames are nearest to `x`: [..., frames, bins, 2] -> [..., samples].

    `window` has a whole frame's points. A signal that is shorter than `length` is padded with zeros.
    """
    points = dims.evaluate(b.shape(window)[0], {})
    bins, skipped = points // 2 + 1 if onesided else points, points // 2 if center else 0
    if not 0 < hop <= points:
        raise IRError(f"the step from one frame to the next is {hop}, but must be from 1 to a frame's {points} points")
    if x.rank < 3 or not b.sizes.match_shapes(x.shape[-2:], (bins, 2)) or not b.sizes.assume_at_least(x.shape[-3], 1):
        raise IRError(f"the spectrum must have one frame or more, each of {bins} complex bins, but is {x.type}")
    # The two-sided inverse of a real signal's spectrum needs only the first half too.
    frames = b.mul(b.squeeze(transform(b, x, -2, points, inverse=True), -1), window)
    covered = (x.shape[-3] - 1) * hop + points - skipped
    length = covered - skipped if length is None else length
    if not b.sizes.assume_at_least(length, 0):
        raise IRError(f"the signal's length cannot be {length}")
    kept = b.sizes.simplify(dims.minimum(length, covered))
    squares = b.broadcast(b.mul(window, window), frames.shape[-2:])
    signal, envelope = (b.slice(_overlap_add(b, y, hop), -1, skipped, kept) for y in (frames, squares))
    message = "the windows leave a sample with no weight; use a shorter hop, or a window that is not zero there"
    envelope = b.check(b.not_(b.lt(envelope, _LEAST_ENVELOPE)), envelope, message=message)
    return b.pad(b.div(signal, envelope), -1, 0, b.sizes.simplify(length - kept))


def _overlap_add(b: Builder, frames: Value, hop: int) -> Value:
    """Sums [..., frames, points] a hop at a time, so the result may end with some zeros."""
    *batch, count, points = b.shape(frames)
    hops = dims.ceil_divide(points, hop)
    pieces = b.reshape(b.pad(frames, -1, 0, hops * hop - points), (*batch, count, hops, hop))
    places = b.add(b.expand_dims(b.iota(count), 1), b.iota(hops))
    sums = b.scatter(b.full((*batch, count + hops - 1, hop), 0, frames.dtype), places, pieces, -2, add=True)
    return b.reshape(sums, (*batch, (count + hops - 1) * hop))
