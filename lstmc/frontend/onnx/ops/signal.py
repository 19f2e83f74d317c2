"""Fourier transforms. A last axis of 1 holds reals, and of 2 complex numbers."""

from __future__ import annotations

from lstmc.errors import Error
from lstmc.frontend.library import fourier
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value
from lstmc.ir.building.builder import normal_axis

_LIMITS = f"a length known at compile time, of at most {fourier.MOST_POINTS}"


@operator("DFT", widen=True, limits=_LIMITS)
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
    whole = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    points = b.static(b.size(length, "dft_length") if length else whole, "the length of the transform")
    b.static(x.shape[-1], "the last axis")
    return fourier.transform(b, x, along, points, inverse=bool(inverse), onesided=bool(onesided))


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
    points, _ = b.static(length, "the length of the transform"), b.static(x.shape[-1], "the last axis")
    return fourier.short_time(b, x, points, b.number(step, "frame_step"), window, onesided=bool(onesided))
