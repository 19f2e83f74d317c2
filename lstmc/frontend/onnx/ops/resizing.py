"""Resize and Upsample: one axis at a time, each as a weighted sum of a few gathers."""

from __future__ import annotations

import functools
from typing import Literal

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.library.activations import affine
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import FLOAT64, INT64, is_float

Coordinates = Literal["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@operator("Upsample", widen=True)
def upsample(
    b: OnnxBuilder, x: Value, scales: Value | list[float], *, mode: Literal["nearest", "linear"] = "nearest"
) -> Value:
    return resize(b, x, scales if isinstance(scales, Value) else b.constant(scales, "float32"), mode=mode)


@operator("Resize", widen=True, limits="integers resize only with `nearest`; in opset 10, no scale below 1")
def resize(
    b: OnnxBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: Literal[0] = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    """`roi` and `extrapolation_value` concern only the transformation `tf_crop_and_resize`, which is refused."""
    if b.opset < 11:
        scales, coordinate_transformation_mode, nearest_mode = roi, "asymmetric", "floor"
    listed = b.axes(axes or range(x.rank), x.rank)
    factors = b.numbers(scales, "the list of scales").ravel().tolist() if scales and scales.type.size != 0 else []
    lengths = b.dims(sizes, "the list of sizes") if sizes else []
    if sorted((len(factors), len(lengths))) != [0, len(listed)] or not all(0 < x < np.inf for x in factors):
        raise Error(f"it needs either a positive scale or a size for each of {len(listed)} axes")
    if (mode != "nearest" and not is_float(x.dtype)) or (b.opset < 11 and min(factors, default=1) < 1):
        raise Error("it interpolates integers, or shrinks in an opset before 11, which is not supported")
    for index, axis in enumerate(listed):
        old, factor = b.shape(x)[axis], factors[index] if factors else None
        new = lengths[index] if factor is None else _scaled(b, old, factor)
        if new != old or factor not in (None, 1):
            source = _source_positions(b, old, new, factor, coordinate_transformation_mode)
            if mode == "nearest":
                x = _taken(b, x, axis, _rounded(b, source, nearest_mode))
            else:
                x = _interpolated(b, x, axis, source, cubic_coeff_a if mode == "cubic" else None, exclude_outside)
    return x


def _scaled(b: OnnxBuilder, length: Dim, factor: float) -> Dim:
    numerator, denominator = factor.as_integer_ratio()
    if denominator <= 256:
        return length * numerator // denominator
    # ONNX rounds this product to float32, which no size expression can.
    return int(np.float32(factor) * np.float32(b.static(length, f"a size that is scaled by {factor:.6g}")))


def _source_positions(b: OnnxBuilder, old: Dim, new: Dim, factor: float | None, mode: Coordinates) -> Value:
    """Where each element of the result lies along the input. Dividing last keeps ties exact."""
    index, before, after = (b.cast(value, FLOAT64) for value in (b.iota(new), b.dim(old), b.dim(new)))
    unrounded = after if factor is None else b.mul(before, factor)

    def unscaled(position: Value) -> Value:
        return b.div(b.mul(position, before), unrounded)

    if mode == "asymmetric":
        return unscaled(index)
    if mode == "align_corners":
        return b.select(b.gt(after, 1), b.div(b.mul(index, b.sub(before, 1)), b.sub(after, 1)), 0)
    centred = b.sub(unscaled(b.add(index, 0.5)), 0.5)
    if mode == "half_pixel_symmetric":
        return b.add(centred, b.mul(b.sub(before, unscaled(after)), 0.5))
    return b.select(b.gt(after, 1), centred, 0) if mode == "pytorch_half_pixel" else centred


def _rounded(b: OnnxBuilder, position: Value, mode: Rounding) -> Value:
    if mode in ("floor", "round_prefer_ceil"):
        return b.floor(position if mode == "floor" else b.add(position, 0.5))
    return b.ceil(position if mode == "ceil" else b.sub(position, 0.5))


def _taken(b: OnnxBuilder, x: Value, axis: int, position: Value) -> Value:
    return b.gather(x, b.clip(b.cast(position, INT64), 0, b.dim(x.shape[axis] - 1)), axis)


def _interpolated(b: OnnxBuilder, x: Value, axis: int, source: Value, cubic: float | None, exclude: int) -> Value:
    def weight(position: Value) -> Value:
        d = b.abs(b.sub(source, position))
        if cubic is None:
            return b.sub(1, d)
        near = b.add(b.mul(b.mul(affine(b, d, cubic + 2, -cubic - 3), d), d), 1)
        far = b.mul(b.sub(b.mul(b.add(b.mul(b.sub(d, 5), d), 8), d), 4), cubic)
        return b.select(b.le(d, 1), near, far)

    taps = [b.add(b.floor(source), offset) for offset in (range(2) if cubic is None else range(-1, 3))]
    weights = [weight(tap) for tap in taps]
    if exclude:
        end = b.cast(b.dim(x.shape[axis]), FLOAT64)
        weights = [b.select(b.and_(b.ge(t, 0), b.lt(t, end)), w, 0) for t, w in zip(taps, weights, strict=True)]
        total = functools.reduce(b.add, weights)
        weights = [b.div(w, total) for w in weights]
    shape = (*source.shape, *[1] * (x.rank - axis - 1))
    terms = (
        b.mul(_taken(b, x, axis, t), b.reshape(b.cast(w, x.dtype), shape)) for t, w in zip(taps, weights, strict=True)
    )
    return functools.reduce(b.add, terms)
