"""Fourier transforms of real signals. A complex number is a last axis of 2: its real and imaginary parts."""

from __future__ import annotations

from typing import Any

from lstmc.errors import Error
from lstmc.frontend.library import fourier, movement
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.promotion import common_dtype
from lstmc.frontend.tracing.shapes import one_axis
from lstmc.frontend.tracing.staging import dimension, integer, lift, operation, value_of
from lstmc.ir import Value
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import FLOAT64, DType, computation_dtype, is_float

__all__ = ["irfft", "istft", "rfft", "stft"]

_BORDERS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _widened(a: Any, *others: Any) -> tuple[Value, DType]:
    """The signal in the type of its sums, and the type of the result."""
    dtype = common_dtype([lift(x, "the signal") for x in (a, *others)])
    dtype = dtype if is_float(dtype) else FLOAT64
    return builder().cast(value_of(a), computation_dtype(dtype)), dtype


def _points(n: Any, default: Dim) -> int:
    if n is not None:
        return integer(n, "n")
    if not isinstance(default, int):
        raise Error(f"a transform cannot have the dynamic length {default}; give `n`, or cut it in frames with stft")
    return default


def _normed(y: Value, norm: str | None, points: int, sign: int) -> Value:
    """`norm` moves none, half or all of the division by `points` from the inverse to the forward transform."""
    moved = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}.get(norm)
    if moved is None:
        raise Error(f"norm is {norm!r}, but must be 'backward', 'ortho' or 'forward'")
    return builder().mul(y, points ** (sign * moved)) if moved else y


@operation
def rfft(a: Any, n: Any = None, axis: Any = -1, norm: str | None = None) -> Any:
    """As `numpy.fft.rfft`, with a last axis of 2 added."""
    b, (x, dtype) = builder(), _widened(a)
    axis = one_axis(axis, x.rank)
    points = _points(n, b.shape(x)[axis])
    return b.cast(_normed(fourier.transform(b, b.expand_dims(x, -1), axis, points), norm, points, -1), dtype)


@operation
def irfft(a: Any, n: Any = None, axis: Any = -1, norm: str | None = None) -> Any:
    """As `numpy.fft.irfft`. `a` has a last axis of 2, which `axis` does not count, so this undoes `rfft`."""
    b, (x, dtype) = builder(), _widened(a)
    if x.rank < 2 or not b.sizes.match(x.shape[-1], 2):
        raise Error(f"the spectrum is {x.type}, but must be [..., bins, 2]; stack its real and imaginary parts")
    axis = one_axis(axis, x.rank - 1)
    points = _points(n, 2 * (b.shape(x)[axis] - 1))
    return b.cast(_normed(b.squeeze(fourier.transform(b, x, axis, points, inverse=True), -1), norm, points, 1), dtype)


def _framing(points: int, hop_length: Any, win_length: Any, window: Any, dtype: DType) -> tuple[int, Value]:
    """Gives the hop, and the window centred in a whole frame."""
    b, hop = builder(), points // 4 if hop_length is None else integer(hop_length, "hop_length")
    width = points if win_length is None else integer(win_length, "win_length")
    if not 0 < width <= points:
        raise Error(f"frames need 0 < win_length <= n_fft, but those are {width} and {points}")
    weights = b.full([width], 1, dtype) if window is None else b.cast(value_of(window), dtype)
    if not b.sizes.match_shapes(weights.shape, (width,)):
        raise Error(f"the window is {value_of(window).type}, but must have win_length elements, which is {width}")
    return hop, b.pad(weights, 0, (points - width) // 2, (points - width + 1) // 2)


@operation
def stft(
    input: Any,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: Any = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = True,
) -> Any:
    """As `torch.stft`: [..., samples] -> [..., bins, frames, 2]."""
    b, (x, dtype), points = builder(), _widened(input, *([] if window is None else [window])), integer(n_fft, "n_fft")
    hop, weights = _framing(points, hop_length, win_length, window, x.dtype)
    if x.rank == 0:
        raise Error(f"stft needs an axis of samples, but is given {x.type}")
    if pad_mode not in _BORDERS:
        raise Error(f"pad_mode is {pad_mode!r}, but must be one of {', '.join(map(repr, _BORDERS))}")
    if center and pad_mode == "reflect" and not b.sizes.assume_at_least(x.shape[-1] - 1, points // 2):
        raise Error(f"{x.shape[-1]} samples are too few to reflect half a frame of {points}; use pad_mode='constant'")
    if center:
        x = movement.pad(b, x, x.rank - 1, points // 2, points // 2, _BORDERS[pad_mode])
    y = fourier.short_time(b, b.expand_dims(x, -1), points, hop, weights, onesided=onesided is None or bool(onesided))
    return b.cast(_normed(b.swap_axes(y, -3, -2), "ortho" if normalized else None, points, -1), dtype)


@operation
def istft(
    input: Any,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    """As `torch.istft`, for a real signal: [..., bins, frames, 2] -> [..., samples]."""
    b, (x, dtype), points = builder(), _widened(input, *([] if window is None else [window])), integer(n_fft, "n_fft")
    hop, weights = _framing(points, hop_length, win_length, window, x.dtype)
    if return_complex:
        raise Error("istft gives only real signals; leave return_complex out")
    if x.rank < 3:
        raise Error(f"the spectrum is {x.type}, but must be [..., bins, frames, 2]; stack its real and imaginary parts")
    onesided = b.shape(x)[-3] != points if onesided is None else onesided
    samples = None if length is None else dimension(length, "length")
    y = fourier.inverse_short_time(
        b, b.swap_axes(x, -3, -2), hop, weights, center=center, onesided=onesided, length=samples
    )
    return b.cast(_normed(y, "ortho" if normalized else None, points, 1), dtype)
