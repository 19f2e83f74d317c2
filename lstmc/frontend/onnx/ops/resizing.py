"""Resize and Upsample: one axis at a time, each as a weighted sum of a few gathers.

Positions are rounded to float32 at the steps where ONNX Runtime rounds them. A scale of 0.2 is stored as 0.200000003,
and it is that rounding which brings 1 / scale back to 5, where exact arithmetic would pick element 4.
"""

from __future__ import annotations

import functools
from fractions import Fraction
from typing import Literal

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.library.activations import affine
from lstmc.frontend.library.movement import repeat
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import FLOAT32, FLOAT64, INT64, is_float

Coordinates = Literal["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_TIE = 1e-6  # a position this near to a half counts as one
_SMALLER_TERM = 256  # a scale is read as p/q only if p or q is at most this

# With a whole scale these only repeat each element, which needs no indices and can be streamed.
_REPEATING = {("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil")}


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
    olds = [b.shape(x)[axis] for axis in listed]
    news = lengths or [_scaled(b, old, factor) for old, factor in zip(olds, factors, strict=True)]
    # ONNX Runtime and PyTorch copy a tensor that keeps its shape, even if a scale is not quite 1.
    unchanged = functools.reduce(b.and_, map(b.eq, map(b.dim, olds), map(b.dim, news)))
    exactness = FLOAT64 if x.dtype == FLOAT64 and mode != "nearest" else FLOAT32
    for axis, old, new, factor in zip(listed, olds, news, factors or [None] * len(listed), strict=True):
        if new == old and factor in (None, 1):
            continue
        repeats = dims.exact_quotient(new, old)
        if (
            mode == "nearest"
            and (coordinate_transformation_mode, nearest_mode) in _REPEATING
            and isinstance(repeats, int)
            and factor in (None, repeats)
        ):
            x = repeat(b, x, axis, repeats)
            continue
        index, before, after = (b.cast(value, exactness) for value in (b.iota(new), b.dim(old), b.dim(new)))
        scale = b.div(after, before) if factor is None else b.constant(factor, exactness)
        source = _source_positions(b, index, before, after, scale, coordinate_transformation_mode)
        source = b.select(b.or_(unchanged, b.eq(scale, 1)), b.cast(b.iota(new), FLOAT64), b.cast(source, FLOAT64))
        if mode == "nearest":
            x = _taken(b, x, axis, _rounded(b, source, nearest_mode))
        else:
            x = _interpolated(b, x, axis, source, cubic_coeff_a if mode == "cubic" else None, exclude_outside)
    return x


def _scaled(b: OnnxBuilder, length: Dim, factor: float) -> Dim:
    """The floor of the product, after that is rounded to float32."""
    exact = Fraction(factor)
    ratio = exact.limit_denominator(_SMALLER_TERM) if exact >= 1 else 1 / (1 / exact).limit_denominator(_SMALLER_TERM)
    # The float32 nearest to p/q acts as p/q if it is not so far below that a whole product is rounded down, and
    # while the product's error stays under 1/q.
    stands_for_ratio = np.float32(ratio) == factor and Fraction(factor) / ratio > 1 - Fraction(1, 2**25)
    if ratio == factor or (stands_for_ratio and b.sizes.assume_at_least(2**23 // ratio.numerator, length)):
        return length * ratio.numerator // ratio.denominator
    return int(np.float32(factor) * np.float32(b.static(length, f"a size that is scaled by {factor:.6g}")))


def _source_positions(b: OnnxBuilder, index: Value, old: Value, new: Value, scale: Value, mode: Coordinates) -> Value:
    """Where each element of the result lies along the input."""
    if mode == "asymmetric":
        return b.div(index, scale)
    if mode == "align_corners":
        return b.select(b.gt(new, 1), b.div(b.mul(index, b.sub(old, 1)), b.sub(new, 1)), 0)
    if mode == "half_pixel_symmetric":
        offset = b.mul(b.div(old, 2), b.sub(1, b.div(new, b.mul(scale, old))))
        offset, place, scale = (b.cast(value, FLOAT64) for value in (offset, index, scale))
        return b.cast(b.sub(b.add(offset, b.div(b.add(place, 0.5), scale)), 0.5), index.dtype)
    centred = b.sub(b.div(b.add(index, 0.5), scale), 0.5)
    return b.select(b.gt(new, 1), centred, 0) if mode == "pytorch_half_pixel" else centred


def _rounded(b: OnnxBuilder, position: Value, mode: Rounding) -> Value:
    if mode in ("floor", "round_prefer_ceil"):
        return b.floor(position if mode == "floor" else b.add(position, 0.5 + _TIE))
    return b.ceil(position if mode == "ceil" else b.sub(position, 0.5 + _TIE))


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
