"""Fourier transforms, as products with a constant matrix. A last axis of 1 holds reals, and of 2 complex numbers."""

from __future__ import annotations

import numpy as np

from lstmc.errors import IRError
from lstmc.ir import Builder, Value
from lstmc.ir.shapes import dims

MOST_POINTS = 4096


def transform(b: Builder, x: Value, axis: int, points: int, *, inverse: bool = False, onesided: bool = True) -> Value:
    """The DFT along an axis other than the last. Missing samples count as zeros, and extra ones are dropped.

    `onesided` keeps the first half of the bins, or for the `inverse` takes that half and gives reals.
    """
    parts = b.shape(x)[-1]
    if not isinstance(parts, int) or parts not in (1, 2):
        raise IRError(f"the last axis of {x.type} must be 1 for real numbers, or 2 for complex ones")
    if not 1 <= points <= MOST_POINTS:
        raise IRError(f"a Fourier transform takes 1 to {MOST_POINTS} points, not {points}; cut a long signal in frames")
    x, half, to_real = b.move_axis(x, axis, -2), points // 2 + 1, inverse and onesided
    length, samples = b.shape(x)[-2], half if to_real else points
    samples = min(length, samples) if isinstance(length, int) else samples
    present = b.sizes.simplify(dims.minimum(length, samples))
    x = b.pad(b.slice(x, -2, 0, present), -2, 0, samples - present)
    bins = half if onesided and not inverse else points
    # Rounding to 15 places makes the roots on the axes exact.
    roots = np.exp((2j if inverse else -2j) * np.pi * np.arange(points) / points).round(15) / (points if inverse else 1)
    matrix = roots[np.outer(np.arange(samples), np.arange(bins)) % points]
    if to_real:
        # Each bin stands for its mirror image too, except those that are their own.
        matrix[1 : (points + 1) // 2] *= 2
    rows = [np.stack([row.real, row.imag][: 2 - to_real], -1).astype(x.dtype) for row in (matrix, matrix * 1j)[:parts]]
    weights = b.constant(np.stack(rows, 1).reshape(samples * parts, bins * (2 - to_real)))
    y = b.matmul(b.reshape(x, (*x.shape[:-2], samples * parts)), weights)
    return b.move_axis(b.reshape(y, (*x.shape[:-2], bins, 2 - to_real)), -2, axis)


def short_time(b: Builder, x: Value, points: int, hop: int, window: Value | None, *, onesided: bool) -> Value:
    """[..., samples, 1 or 2] -> [..., frames, bins, 2]"""
    if hop < 1:
        raise IRError(f"the step from one frame to the next is {hop}, but must be positive")
    if not b.sizes.assume_at_least(x.shape[-2], points):
        raise IRError(f"the signal has {x.shape[-2]} samples, fewer than one frame of {points}; pad it")
    frames = b.window(x, -2, points, hop)
    frames = b.mul(frames, b.reshape(window, (points, 1))) if window else frames
    return transform(b, frames, -2, points, onesided=onesided)
