"""Operators that move data to places known at import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from lstmc.errors import Error
from lstmc.frontend.library import movement
from lstmc.frontend.onnx.builder import Integers, OnnxBuilder
from lstmc.frontend.onnx.items import Item
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value
from lstmc.ir.building.builder import normal_axis
from lstmc.ir.calling.declaration import WRONG_GUESS
from lstmc.ir.ops.elementwise import broadcast_shapes
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.ir.sizes import is_found
from lstmc.ir.types import BOOL, INT64, shape_text
from lstmc.passes.loops.induction import stride_of
from lstmc.support.limits import MAX_SIZE

PadMode = Literal["constant", "reflect", "edge", "wrap"]


@operator("Identity", sequences=True)
def identity(b: OnnxBuilder, x: Item) -> Item:
    return x


@operator("Dropout", limits="inference only")
def dropout(
    b: OnnxBuilder, x: Value, ratio: Value | float | None = None, training: Value | None = None, *, seed: int = 0
) -> list[Value]:
    drops = training and b.number(training, "training_mode")
    if drops and not (isinstance(ratio, Value) and b.number(ratio, "the ratio") == 0):
        raise Error("it is in training mode, which is random; export the model for inference")
    return [x, b.full(x.shape, 1, BOOL if b.opset >= 10 else x.dtype)]


@operator("Reshape")
def reshape(b: OnnxBuilder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    given = b.sizes_or_scalars(shape, "the shape")
    unknown = [(axis, size) for axis, size in enumerate(given) if isinstance(size, Value)]
    if len(unknown) > 1:  # any of them could be a -1
        given = b.dims(shape, "the shape")
    if len(unknown) != 1 or -1 in given:
        return _reshaped(b, x, b.open_dims(given, "the shape"), allowzero)
    # One size from data has to be whatever the others leave.
    ((axis, size),) = unknown
    y = _reshaped(b, x, [-1 if isinstance(size, Value) else size for size in given], allowzero)
    return _checked_size(b, y, size, [y.shape[axis], -1])


def _checked_size(b: OnnxBuilder, x: Value, size: Value, allowed: Sequence[Dim]) -> Value:
    fits = b.or_(*(b.eq(size, b.dim(option)) for option in allowed))
    return b.check(fits, x, "length", f"{b.origin}: a size from data does not fit its input")


def _reshaped(b: OnnxBuilder, x: Value, asked: Sequence[Dim], allowzero: int) -> Value:
    old = b.shape(x)
    new = [old[axis] if size == 0 and not allowzero and axis < x.rank else size for axis, size in enumerate(asked)]
    if not allowzero and 0 in asked[x.rank :]:
        raise Error(f"{shape_text(asked)} is not a valid shape for {x.type}")
    return movement.reshape(b, x, new)


@operator("Flatten")
def flatten(b: OnnxBuilder, x: Value, *, axis: int = 1) -> Value:
    if axis != x.rank:
        axis = normal_axis(axis, x.rank)
    return b.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@operator("Squeeze", limits="without `axes`, a symbolic size of 1 needs a program of its own")
def squeeze(b: OnnxBuilder, x: Value, axes: Integers | None = None) -> Value:
    if axes is not None:
        return b.squeeze(x, *b.axes(axes, x.rank))
    # The rank cannot follow the sizes at run time, so a symbolic size is held to those that keep its axis.
    remedy = "give it axes, as in squeeze(-1), or fix that size with --shape or `shapes`"
    for axis, size in reversed(list(enumerate(b.shape(x)))):
        if any(map(is_found, dims.symbols(size))) and not b.sizes.at_least(size, 2):
            x = _squeezed_by_guess(b, x, axis)
            continue
        with b.at(f"{b.origin}, whose result would lose an axis at size 1; {remedy}"):
            is_kept = size == 0 or b.sizes.assume_at_least(size, 2)
        x = x if is_kept else b.squeeze(x, axis)
    return x


def _squeezed_by_guess(b: OnnxBuilder, x: Value, axis: int) -> Value:
    """Keep an axis whose size the data decides, or drop it if that guess has failed a call. Either way is checked."""
    message = f"{b.origin}: {WRONG_GUESS} axis {axis} has one element; give it axes, as in squeeze(-1)"
    b.guesses.add(message)
    drops = message in b.wrong_guesses
    x = b.check((b.eq if drops else b.ne)(b.dim(x.shape[axis]), 1), x, "length", message)
    return b.gather(x, b.constant(0, INT64), axis) if drops else x


@operator("Unsqueeze")
def unsqueeze(b: OnnxBuilder, x: Value, axes: Integers) -> Value:
    listed = b.ints(axes, "the list of axes")
    return b.expand_dims(x, *b.axes(listed, x.rank + len(listed)))


@operator("Transpose")
def transpose(b: OnnxBuilder, x: Value, *, perm: list[int] | None = None) -> Value:
    return b.transpose(x, perm)


@operator("Expand")
def expand(b: OnnxBuilder, x: Value, shape: Value) -> Value:
    asked = b.sizes_or_scalars(shape, "the shape")
    sizes = []
    for size, old in zip(asked[::-1], (*b.shape(x)[::-1], *[1] * len(asked)), strict=False):
        if isinstance(size, Value) and not b.sizes.at_least(1, old):
            x, size = _checked_size(b, x, size, [old, 1]), old
        sizes.append(b.open_size(size, "the shape") if isinstance(size, Value) else size)
    return b.broadcast(x, broadcast_shapes(b.sizes, [b.shape(x), tuple(sizes[::-1])]))


@operator("Concat")
def concat(b: OnnxBuilder, *parts: Value, axis: int) -> Value:
    # PyTorch lets an empty vector join tensors of any rank, and exports it as it is.
    return b.concat([part for part in parts if part.shape != (0,)] or parts, axis)


@operator("Split")
def split(
    b: OnnxBuilder, x: Value, split: Integers | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    count, length = len(b.wanted), b.shape(x)[normal_axis(axis, x.rank)]
    sizes = None if split is None else b.dims(split, "the list of sizes")
    if num_outputs not in (None, count) or (sizes and len(sizes) != count):
        raise Error(f"it has {count} outputs, but splits into {len(sizes) if sizes else num_outputs} parts")
    if not sizes and num_outputs:
        part = dims.ceil_divide(length, count)
        sizes = [*[part] * (count - 1), length - part * (count - 1)]
    return b.split(x, axis, sizes or count)


@operator("Slice")
def slice_(
    b: OnnxBuilder, x: Value, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Value | None = None
) -> Value:
    begins, stops = _bounds(b, starts, "the start"), _bounds(b, ends, "the end")
    listed = range(len(begins)) if axes is None else axes
    strides = b.ints(steps, "the step") if steps else [1] * len(begins)
    if not len(begins) == len(stops) == len(strides) == len(sliced := b.axes(listed, x.rank)):
        raise Error("its starts, ends, axes and steps differ in length")
    if 0 in strides:
        raise Error("a step is zero")
    for axis, begin, stop, step in zip(sliced, begins, stops, strides, strict=True):
        length = b.shape(x)[axis]
        step = max(-MAX_SIZE, min(step, MAX_SIZE))
        if isinstance(begin, Value) or isinstance(stop, Value):
            x = _moving_slice(b, x, axis, begin, stop, step) or _slice_by_data(b, x, axis, begin, stop, step)
            continue
        first = _position(b, begin, length, 0, length if step > 0 else length - 1)
        last = _position(b, stop, length, *((0, length) if step > 0 else (-1, length - 1)))
        distance = dims.maximum(last - first if step > 0 else first - last, 0)
        x = b.slice(x, axis, first, b.sizes.simplify(dims.ceil_divide(b.sizes.simplify(distance), abs(step))), step)
    return x


def _bounds(b: OnnxBuilder, given: Integers, what: str) -> Sequence[Dim | Value]:
    """Each as a size if it is known, and else as a scalar."""
    if not isinstance(given, Value) or given.rank != 1 or b.statics.contents(given) is not None:
        return b.dims(given, what)
    return b.elements(given, what)


def _slice_by_data(b: OnnxBuilder, x: Value, axis: int, begin: Dim | Value, stop: Dim | Value, step: int) -> Value:
    length = b.shape(x)[axis]

    def clamped(bound: Dim | Value, low: Dim, high: Dim) -> Value:
        index = bound if isinstance(bound, Value) else b.dim(bound)
        index = b.select(b.lt(index, 0), b.add(index, b.dim(length)), index)
        return b.minimum(b.maximum(index, b.dim(low)), b.dim(high))

    first = clamped(begin, 0, length if step > 0 else length - 1)
    last = clamped(stop, *((0, length) if step > 0 else (-1, length - 1)))
    distance = b.maximum(b.sub(last, first) if step > 0 else b.sub(first, last), 0)
    count = b.size_from(b.div(b.add(distance, abs(step) - 1), abs(step)), dims.ceil_divide(length, abs(step)))
    if isinstance(begin, int) and begin == 0 and step == 1:
        return b.slice(x, axis, 0, count)
    return b.gather(x, b.add(b.mul(b.iota(count), step), first), axis)


def _moving_slice(
    b: OnnxBuilder, x: Value, axis: int, begin: Dim | Value, stop: Dim | Value, step: int
) -> Value | None:
    """Within a Loop, emit a slice of fixed size at a position that follows a counter, as in x[i * n : (i + 1) * n]."""
    if step != 1 or not (isinstance(begin, Value) and isinstance(stop, Value)):
        return None
    first, last = b.by_step(begin), b.by_step(stop)
    if first is None or last is None or not stride_of(first) or stride_of(last - first) != 0:
        return None
    if not b.sizes.assume_at_least(last, first):
        return None
    inside = b.and_(b.ge(begin, 0), b.le(stop, b.dim(x.shape[axis])))
    message = f"{b.origin}: it must stay within its axis as the loop moves it; pad the input to whole slices"
    return b.gather(x, b.add(b.iota(last - first), b.check(inside, begin, "index", message)), axis)


def _position(b: OnnxBuilder, index: Dim, length: Dim, low: Dim, high: Dim) -> Dim:
    """An index that may count from the end, clamped as ONNX does it."""
    if b.sizes.at_least(-1, index):
        # Written so, the size of x[-1:] comes out as min(T, 1), from which a Squeeze can tell that T >= 1.
        index = b.sizes.simplify(length - dims.minimum(-index, length - low))
    elif not b.sizes.at_least(index, 0):
        # Its sign depends on the sizes, as in x[:T-1] or x[-T:]. It is held to the sign that large sizes give.
        if dims.evaluate(index, dict.fromkeys(dims.symbols(index), 2**20)) < 0:
            b.sizes.assume_at_least(-1, index)
            return _position(b, dims.minimum(index, -1), length, low, high)
        b.sizes.assume_at_least(index, 0)
    return b.sizes.simplify(dims.minimum(index, high))


@operator("Tile")
def tile(b: OnnxBuilder, x: Value, repeats: Value) -> Value:
    counts = b.open_dims(b.sizes_or_scalars(repeats, "the list of repeats"), "a repeat")
    if len(counts) != x.rank:
        raise Error(f"it has {len(counts)} repeats for the {x.rank} axes of {x.type}")
    return movement.tile(b, x, counts)


@operator("Pad")
def pad(
    b: OnnxBuilder,
    x: Value,
    pads: Integers,
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: PadMode = "constant",
) -> Value:
    widths = b.sizes_or_scalars(pads, "the padding")
    padded = b.axes(axes or range(x.rank), x.rank)
    if len(widths) != 2 * len(padded):
        raise Error(f"it has {len(widths)} pads for {len(padded)} axes, but needs two for each")
    fill = b.scalar(value, "the constant value") if isinstance(value, Value) else value or 0
    for axis, *ends in zip(padded, widths, widths[len(padded) :], strict=False):
        (before, after), (cut_before, cut_after) = ([_width(b, end, sign) for end in ends] for sign in (1, -1))
        if mode == "constant":
            x = b.pad(x, axis, before, after, fill)
        x = b.slice(x, axis, cut_before, x.shape[axis] - cut_before - cut_after)
        if mode == "reflect" and (before, after) != (0, 0):
            # ONNX Runtime asks this too, and it lets the borders be views.
            b.sizes.assume_at_least(x.shape[axis] - 1, dims.maximum(before, after))
        if mode != "constant":
            x = movement.pad(b, x, axis, before, after, mode)
    return x


def _width(b: OnnxBuilder, end: Dim | Value, sign: int) -> Dim:
    """What a pad adds, or with a `sign` of -1 what it cuts."""
    if isinstance(end, Value):
        return b.open_size(b.maximum(b.mul(end, sign), 0), "the padding")
    return b.sizes.simplify(dims.maximum(sign * end, 0))


@operator("Trilu")
def trilu(b: OnnxBuilder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return movement.triangle(b, x, b.scalar(k, "k") if k else 0, upper=bool(upper))


def _image_shape(x: Value, blocksize: int) -> Shape:
    if x.rank != 4 or blocksize < 1:
        raise Error(f"it takes [batch, channels, height, width] and a positive blocksize, not {x.type} and {blocksize}")
    return x.shape


@operator("DepthToSpace")
def depth_to_space(b: OnnxBuilder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    (batch, channels, height, width), n = _image_shape(x, blocksize), blocksize
    depth = channels // (n * n)
    blocks = b.reshape(x, (batch, *((n, n, depth) if mode == "DCR" else (depth, n, n)), height, width))
    blocks = b.transpose(blocks, (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return b.reshape(blocks, (batch, depth, height * n, width * n))


@operator("SpaceToDepth")
def space_to_depth(b: OnnxBuilder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    (batch, channels, height, width), n = _image_shape(x, blocksize), blocksize
    blocks = b.reshape(x, (batch, channels, height // n, n, width // n, n))
    blocks = b.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return b.reshape(blocks, (batch, channels * n * n, height // n, width // n))
