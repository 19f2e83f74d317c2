"""Operators that make tensors, view them, or move their elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lstmc import ops
from lstmc.errors import Error
from lstmc.frontend.library import indexing
from lstmc.frontend.tracing.backward import custom_vjp
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.indexing import updated
from lstmc.frontend.tracing.staging import dimension, dimensions
from lstmc.frontend.tracing.tracer import Tracer, as_size
from lstmc.ir import Builder
from lstmc.ir.shapes import dims
from lstmc.ir.types import is_float
from lstmc.torch.operators.table import Context, built, cast, rule

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


@dataclass(frozen=True)
class Rows:
    """A tensor after `x[:, t] = row`. A loop of such writes becomes one stack, which `reroll` takes for its output."""

    base: Any
    axis: int
    written: dict[int, Any]

    def row(self, index: int) -> Any:
        index %= self.base.shape[self.axis]
        return self.written[index] if index in self.written else select(self.base, self.axis, index)

    @property
    def shape(self) -> Any:
        return self.base.shape

    @cached_property
    def whole(self) -> Any:
        parts, start = [], 0
        for index in [*sorted(self.written), self.base.shape[self.axis]]:
            parts += [_slice(self.base, self.axis, start, index)] if index > start else []
            parts += [ops.expand_dims(self.written[index], self.axis)] if index in self.written else []
            start = index + 1
        return ops.concatenate(parts, self.axis)


def whole(x: Any) -> Any:
    return x.whole if isinstance(x, Rows) else x


@rule("select", rows=True)
def select(x: Any, dim: int, index: Any) -> Any:
    if isinstance(x, Rows) and isinstance(index, int) and dim % x.base.ndim == x.axis:
        return x.row(index)
    return Tracer(builder().index(whole(x).value, dim, dimension(index, "an index")))


@rule("select_scatter", rows=True)
def select_scatter(x: Any, row: Any, dim: int, index: Any) -> Any:
    if not (isinstance(x, Rows) and dim % x.base.ndim == x.axis):
        x = Rows(whole(x), dim % whole(x).ndim, {})
    length, row = x.base.shape[dim], whole(row)
    if isinstance(length, int) and isinstance(index, int):
        return Rows(x.base, x.axis, {**x.written, index % length: row})
    start = index + length if isinstance(index, int) and index < 0 else index
    return _slice_scatter(x.whole if x.written else x.base, ops.expand_dims(row, dim), dim, start, start + 1)


@rule("slice", rows=True)
def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    if _is_all(x, dim, start, end, step):
        return x
    if isinstance(x, Rows) and _is_one_row(x, dim, start, end):
        return ops.expand_dims(select(x, dim, start), dim)
    first, last = (None if at is None or _is_open(at) else dimension(at, "a bound") for at in (start, end))
    return Tracer(builder().slice_range(whole(x).value, dim, first, last, step))


def _is_open(bound: Any) -> bool:
    """PyTorch writes a missing end as the largest integer."""
    return isinstance(bound, int) and bound > 2**62


def _is_one_row(x: Any, dim: int, start: Any, end: Any) -> bool:
    return all(isinstance(at, int) for at in (start, end, x.shape[dim])) and 0 <= start == end - 1 < x.shape[dim]


def _is_all(x: Any, dim: int, start: Any, end: Any, step: int) -> bool:
    reaches_end = end is None or _is_open(end) or as_size(end) == as_size(x.shape[dim])
    return (start is None or as_size(start) == 0) and reaches_end and step == 1


@rule("slice_scatter", rows=True)
def _slice_scatter(x: Any, part: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    if _is_all(x, dim, start, end, step):
        return part
    if _is_one_row(x, dim, start, end):
        return select_scatter(x, ops.squeeze(whole(part), dim), dim, start)
    x, part = whole(x), whole(part)
    if step != 1:
        return updated(
            x, (*[slice(None)] * (dim % x.ndim), _slice(ops.arange(x.shape[dim]), 0, start, end, step)), part, add=False
        )
    before = _slice(x, dim, 0, 0 if start is None else start)
    return _concatenate([before, part, _slice(x, dim, before.shape[dim] + part.shape[dim])], dim)


@rule("cat concat concatenate", promotes=True)
def _concatenate(tensors: Sequence[Any], dim: int = 0) -> Any:
    """PyTorch lets an empty vector join tensors of any shape."""
    filled = [x for x in tensors if x.value.shape != (0,) and x.value.shape[dim] != 0]
    return ops.concatenate(filled, dim) if filled else tensors[-1]


@rule("split split_with_sizes unsafe_split")
def _split(x: Any, sizes: Any, dim: int = 0) -> Any:
    if not isinstance(sizes, list):
        return [_slice(x, dim, start, start + sizes) for start in range(0, max(x.shape[dim], 1), sizes)]
    return list(map(Tracer, builder().split(x.value, dim, dimensions(sizes, "a size"))))


@rule("chunk unsafe_chunk")
def _chunk(x: Any, chunks: int, dim: int = 0) -> Any:
    return _split(x, (x.shape[dim] + chunks - 1) // chunks, dim)


@rule("squeeze")
def _squeeze(x: Any, dim: Any = None) -> Any:
    axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return ops.squeeze(x, tuple(axis for axis in axes if x.value.shape[axis] == 1)) if x.ndim else x


@rule("flatten")
def _flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = x.value.shape or (1,)
    start, stop = start_dim % len(shape), end_dim % len(shape) + 1
    return Tracer(builder().reshape(x.value, (*shape[:start], dims.product(shape[start:stop]), *shape[stop:])))


@rule("expand broadcast_to")
def _expand(x: Any, size: Sequence[Any], implicit: bool = False) -> Any:
    kept = [isinstance(length, int) and length == -1 for length in size]
    return ops.broadcast_to(x, [x.shape[axis - len(size)] if kept[axis] else size[axis] for axis in range(len(size))])


@rule("diagonal")
def _diagonal(x: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    x = ops.moveaxis(x, (dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    places = Tracer(builder().iota(dims.minimum(*x.value.shape[-2:])))
    return x[..., places, places]


@rule("roll")
def _roll(x: Any, shifts: Sequence[Any], dims: Sequence[int | None] = ()) -> Any:
    for shift, axis in zip(shifts, dims or [None], strict=True):
        x = ops.roll(x, shift, axis)
    return x


@rule("pad")
def _pad(x: Any, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Any:
    """A negative width cuts. A reflection or an edge is taken before the cut, and a circle after it."""
    widths: list[Any] = [(0, 0)] * x.ndim
    kept = [slice(None)] * x.ndim
    for axis, pair in zip(range(-1, -x.ndim - 1, -1), zip(pad[::2], pad[1::2], strict=True), strict=False):
        before, after = (min(width, 0) if isinstance(width, int) else 0 for width in pair)
        kept[axis], widths[axis] = slice(-before or None, after or None), (pair[0] - before, pair[1] - after)
    if mode == "circular":
        return ops.pad(x[tuple(kept)], widths, "wrap")
    return ops.pad(x, widths, _PAD_MODES[mode], constant_values=value or 0)[tuple(kept)]


def checked_positions(indices: Any, size: Any) -> Any:
    """Unlike NumPy, these operators do not count from the end."""
    message = f"{builder().origin}: an index is negative, or beyond the end of its axis"
    return built(indexing.in_range)(indices, dimension(size, "a size"), message)


@rule("gather")
def _gather(x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    return built(indexing.take_along_axis)(x, checked_positions(index, x.shape[dim]), dim)


def _scatter(x: Any, dim: int, index: Any, source: Any, *, add: bool = False) -> Any:
    flat = built(indexing.flat_indices)(x, checked_positions(index, x.shape[dim]), dim)
    if isinstance(source, Tracer) and source.ndim:
        source = source[tuple(slice(size) for size in index.shape)]
    return ops.reshape(updated(ops.ravel(x), flat, source, add=add), x.shape)


@rule("max_unpool2d max_unpool3d")
def _unpooled(x: Any, indices: Any, sizes: Sequence[Any], *window: Any) -> Any:
    """Windows that overlap can name one place twice, and PyTorch gives each of them its gradient."""
    leading, count = x.shape[: -len(sizes)], math.prod(sizes)
    places = checked_positions(ops.reshape(indices, (*leading, -1)), count)
    spread = custom_vjp(lambda values: _scatter(ops.zeros((*leading, count), x.dtype), -1, places, values))
    spread.defvjp(lambda values: (spread(values), None), lambda _, seed: [_gather(seed, -1, places)])
    return ops.reshape(spread(ops.reshape(x, places.shape)), (*leading, *sizes))


@rule("with_gradient_to")
def with_gradient_to(new: Any, old: Any) -> Any:
    """A tensor after a write that autograd has not seen."""
    passed = custom_vjp(lambda new, old: new)
    passed.defvjp(lambda new, old: (new, None), lambda _, cotangent: (None, cotangent))
    return passed(new, old)


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (bool, "uint8")


def _key(indices: Sequence[Any]) -> tuple[Any, ...]:
    if any(map(_is_mask, indices)):
        raise Error("a mask as an index gives a size that the data decides; use torch.where or masked_fill")
    return tuple(slice(None) if index is None else index for index in indices)


@rule("index_put")
def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    if len(indices) == 1 and _is_mask(indices[0]) and values.value.type.size == 1:
        mask, values = ops.expand_dims(indices[0], tuple(range(indices[0].ndim, x.ndim))), ops.reshape(values, ())
        return ops.where(mask, x + values if accumulate else values, x)
    return updated(x, _key(indices), values, add=accumulate)


def _filled(names: str, value: Any) -> None:
    for name in names.split():
        rule(name, context=True)(lambda context, size: ops.full(size, value, context.dtype))
        rule(f"new_{name}", context=True)(lambda context, x, size: ops.full(size, value, context.dtype))
        rule(f"{name}_like", context=True)(lambda context, x: ops.full(x.shape, value, context.dtype))


@rule("arange", context=True)
def _range(context: Context, start: Any, end: Any = None, step: Any = 1) -> Any:
    assert context.dtype is not None
    start, end, step = (
        int(x) if isinstance(x, float) and not is_float(context.dtype) else x for x in (start, end, step)
    )
    return ops.arange(start, end, step, context.dtype)


_filled("zeros empty", 0)
_filled("ones", 1)
rule("full", context=True)(lambda context, size, value: ops.full(size, value, context.dtype))
rule("new_full", context=True)(lambda context, x, size, value: ops.full(size, value, context.dtype))
rule("full_like fill", context=True)(lambda context, x, value: ops.full(x.shape, value, context.dtype))
rule("scalar_tensor", context=True)(lambda context, value: ops.full((), value, context.dtype))
rule("eye")(lambda rows, columns=None: ops.eye(rows, columns))
rule("linspace", context=True)(
    lambda context, start, end, steps: ops.linspace(cast(start, context.dtype), cast(end, context.dtype), steps)
)
rule("detach")(built(Builder.stop_gradient))
rule("alias clone contiguous lift_fresh to _to_copy type_as")(lambda x, *types, copy=False: x)
rule("copy")(lambda x, source, non_blocking=False: ops.broadcast_to(source, x.shape))
rule("view.default reshape _unsafe_view")(ops.reshape)
rule("view_as reshape_as")(lambda x, other: ops.reshape(x, other.shape))
rule("expand_as")(lambda x, other: ops.broadcast_to(x, other.shape))
rule("unflatten")(lambda x, dim, sizes: ops.reshape(x, (*x.shape[:dim], *sizes, *x.shape[dim % x.ndim + 1 :])))
rule("unsqueeze")(ops.expand_dims)
rule("permute")(ops.transpose)
rule("t numpy_T")(lambda x: ops.transpose(x))
rule("mT")(lambda x: ops.swapaxes(x, -1, -2))
rule("transpose swapaxes")(ops.swapaxes)
rule("movedim")(ops.moveaxis)
rule("narrow")(lambda x, dim, start, length: _slice(_slice(x, dim, start), dim, 0, length))
rule("unbind")(lambda x, dim=0: [select(x, dim, index) for index in range(x.shape[dim])])
rule("stack", promotes=True)(lambda tensors, dim=0: ops.stack(tensors, dim))
rule("flip")(lambda x, axes: ops.flip(x, tuple(axes)))
rule("repeat")(ops.tile)
rule("tril")(ops.tril)
rule("triu")(ops.triu)
rule("unfold")(
    lambda x, dim, size, step: ops.moveaxis(Tracer(builder().window(x.value, dim, size, step)), dim % x.ndim + 1, -1)
)
rule("constant_pad_nd")(lambda x, pad, value=0: _pad(x, pad, "constant", value))
rule("index.Tensor _unsafe_index")(lambda x, indices: x[_key(indices)])
rule("index_select")(lambda x, dim, index: ops.take(x, checked_positions(ops.ravel(index), x.shape[dim]), dim))
rule("scatter.src scatter.value")(lambda x, dim, index, source: _scatter(x, dim, index, source))
rule("scatter_add")(lambda x, dim, index, source: _scatter(x, dim, index, source, add=True))
