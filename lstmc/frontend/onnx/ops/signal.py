"""Fourier transforms, as products with a constant matrix. A last axis of 1 holds reals, and of 2 complex numbers."""

from __future__ import annotations

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value
from lstmc.ir.building.builder import normal_axis
from lstmc.ir.shapes.dims import Dim

_LONGEST = 4096
_LIMITS = f"up to {_LONGEST} points, known at compile time; a matrix product, not an FFT"


def _transform(b: OnnxBuilder, x: Value, length: Dim, *, inverse: bool, onesided: bool) -> Value:
    """[..., samples, 1 or 2] -> [..., bins, 1 or 2]. Missing samples count as zeros, and extra ones are dropped."""
    points, parts = b.static(length, "the length of the transform"), b.static(x.shape[-1], "the last axis")
    if not 1 <= points <= _LONGEST or parts not in (1, 2):
        raise Error(f"it takes a last axis of 1 or 2, and 1 to {_LONGEST} points, not {x.type} and {points} points")
    half, to_real = points // 2 + 1, inverse and onesided
    samples = min(b.static(x.shape[-2], "the length of the signal"), half if to_real else points)
    bins = half if onesided and not inverse else points
    # Rounding to 15 places makes the roots on the axes exact.
    roots = np.exp((2j if inverse else -2j) * np.pi * np.arange(points) / points).round(15) / (points if inverse else 1)
    matrix = roots[np.outer(np.arange(samples), np.arange(bins)) % points]
    if to_real:
        # Each bin stands for its mirror image too, except those that are their own.
        matrix[1 : (points + 1) // 2] *= 2
    rows = [np.stack([row.real, row.imag][: 2 - to_real], -1).astype(x.dtype) for row in (matrix, matrix * 1j)[:parts]]
    weights = b.root.constant(np.stack(rows, 1).reshape(samples * parts, bins * (2 - to_real)))
    y = b.matmul(b.reshape(b.slice(x, -2, 0, samples), (*x.shape[:-2], samples * parts)), weights)
    return b.reshape(y, (*x.shape[:-2], bins, 2 - to_real))


@operator("DFT", widen=True, limits=f"{_LIMITS}; `inverse` needs `onesided`")
def dft(
    b: OnnxBuilder,
    x: Value,
    length: Value | None = None,
    axis: Value | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    named = b.number(axis, "the axis") if isinstance(axis, Value) else axis
    along = normal_axis((1 if b.opset < 20 else -2) if named is None else named, x.rank)
    if along == x.rank - 1:
        raise Error("the last axis holds the real and imaginary parts, and cannot be transformed")
    if inverse and not onesided:
        raise Error("an inverse transform is supported only with onesided=1, as for a real signal")
    whole = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    points = b.size(length, "dft_length") if length else whole
    y = _transform(b, b.move_axis(x, along, -2), points, inverse=bool(inverse), onesided=bool(onesided))
    return b.move_axis(y, -2, along)


@operator("STFT", widen=True, limits=_LIMITS)
def stft(
    b: OnnxBuilder,
    x: Value,
    step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    # PyTorch leaves out the last axis of a real signal.
    x = b.expand_dims(x, 2) if x.rank == 2 else x
    if x.rank != 3:
        raise Error(f"the signal must be [batch, samples, 1 or 2], but is {x.type}")
    length = b.size(frame_length, "frame_length") if frame_length else window.type.size if window else x.shape[1]
    if (stride := b.number(step, "frame_step")) < 1:
        raise Error(f"frame_step is {stride}, but must be positive")
    frames = b.window(x, 1, length, stride)
    frames = b.mul(frames, b.reshape(window, (length, 1))) if window else frames
    return _transform(b, frames, length, inverse=False, onesided=bool(onesided))
