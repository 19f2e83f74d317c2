"""Layers as functions, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.library import convolution, movement, normalization, pooling
from lstmc.frontend.library.convolution import Sliding
from lstmc.frontend.library.indexing import in_range
from lstmc.frontend.tracing.creation import asarray
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.indexing import index_array
from lstmc.frontend.tracing.promotion import promoted
from lstmc.frontend.tracing.staging import (
    dimension,
    dimensions,
    integer,
    integers,
    lift,
    named_op,
    op,
    size_of,
    value_of,
)
from lstmc.ir import Value, ops
from lstmc.ir.types import BOOL, as_dtype, computation_dtype, is_float, shape_text


def _floats(**given: Any) -> dict[str, Value]:
    """The input, and those of the other operands that are not None, in their common type."""
    operands = {name: lift(x, name) for name, x in given.items() if x is not None or name == "input"}
    values = dict(zip(operands, promoted(list(operands.values())), strict=True))
    if not is_float(values["input"].dtype):
        raise Error(f"the input is {values['input'].type}, but must be of floats; convert it with .astype('float32')")
    return values


def _batched(x: Value, rank: int) -> Value:
    if x.rank not in (rank + 1, rank + 2):
        layout = "channels, length" if rank == 1 else "channels, height, width"
        raise Error(f"the input is {x.type}, but must be [batch, {layout}] or [{layout}]")
    return x if x.rank == rank + 2 else builder().expand_dims(x, 0)


def _batched_as(x: Value, y: Value) -> Value:
    return y if y.rank == x.rank else builder().squeeze(y, 0)


def _per_axis(given: Any, rank: int, what: str, least: int, *, dynamic: bool = False) -> list[Any]:
    sizes = dimensions(given, what) if dynamic else list(integers(given, what))
    if len(sizes) not in (1, rank) or not all(builder().sizes.assume_at_least(size, least) for size in sizes):
        raise Error(f"{what} is {given!r}, but must be an integer of {least} or more, or one for each spatial axis")
    return sizes * (rank // len(sizes))


def _sliding(kernel: Any, rank: int, stride: Any, padding: Any, dilation: Any) -> list[Sliding]:
    sizes = _per_axis(kernel, rank, "the kernel's size", 1, dynamic=True)
    strides, dilations = _per_axis(stride, rank, "stride", 1), _per_axis(dilation, rank, "dilation", 1)
    pads = _per_axis(padding, rank, "padding", 0, dynamic=True)
    return list(map(Sliding, sizes, strides, dilations, pads, pads))


def _convolution_operands(rank: int, input: Any, weight: Any, bias: Any) -> tuple[Value, Value, Value | None]:
    values = _floats(input=input, weight=lift(weight, "weight"), bias=bias)
    if values["weight"].rank != rank + 2:
        raise Error(f"the weights are {values['weight'].type}, but need two axes of channels and {rank} for the kernel")
    return values["input"], values["weight"], values.get("bias")


def _conv(rank: int) -> Callable[..., Any]:
    def layer(
        input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
    ) -> Any:
        (x, weight, bias), named = _convolution_operands(rank, input, weight, bias), isinstance(padding, str)
        if named and padding not in ("same", "valid"):
            raise Error(f"padding is {padding!r}, but must be 'same', 'valid' or a number of elements")
        axes = _sliding(lift(weight).shape[2:], rank, stride, 0 if named else padding, dilation)
        if named and padding == "same":
            if any(axis.stride != 1 for axis in axes):
                raise Error(f"padding='same' needs a stride of 1, not {stride!r}; give the padding as a number")
            axes = [axis.centred(axis.span - 1) for axis in axes]
        y = convolution.conv(builder(), _batched(x, rank), weight, bias, axes, integer(groups, "groups"))
        return _batched_as(x, y)

    name = f"conv{rank}d"
    return named_op(layer, name, f"As `torch.nn.functional.{name}`. `weight` is [outputs, channels / groups, *kernel].")


conv1d, conv2d = _conv(1), _conv(2)


def _conv_transpose(rank: int) -> Callable[..., Any]:
    def layer(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: Any = 1,
        dilation: Any = 1,
    ) -> Any:
        x, weight, bias = _convolution_operands(rank, input, weight, bias)
        axes = _sliding(lift(weight).shape[2:], rank, stride, padding, dilation)
        extras = _per_axis(output_padding, rank, "output_padding", 0)
        for index, (axis, more) in enumerate(zip(axes, extras, strict=True)):
            if more >= max(axis.stride, axis.dilation):
                raise Error(f"output_padding is {output_padding!r}, but must be less than the stride or the dilation")
            axes[index] = Sliding(axis.size, axis.stride, axis.dilation, axis.before, axis.after - more)
        y = convolution.conv_transpose(builder(), _batched(x, rank), weight, bias, axes, integer(groups, "groups"))
        return _batched_as(x, y)

    name = f"conv_transpose{rank}d"
    return named_op(layer, name, f"As `torch.nn.functional.{name}`. `weight` is [channels, outputs / groups, *kernel].")


conv_transpose1d, conv_transpose2d = _conv_transpose(1), _conv_transpose(2)


def _pool_axes(x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any) -> list[Sliding]:
    b, rank = builder(), x.rank - 2
    if stride is None or (isinstance(stride, list | tuple) and not stride):
        # A kernel as long as its axis has one place, so its size may be dynamic, as a stride cannot be.
        pairs = zip(_sliding(kernel, rank, 1, padding, 1), x.shape[2:], strict=True)
        stride = [1 if a.before == 0 and b.sizes.equal(a.size, length) else size_of(a.size) for a, length in pairs]
    axes = _sliding(kernel, rank, stride, padding, dilation)
    if not all(b.sizes.assume_at_least(axis.size, 2 * axis.before) for axis in axes):
        raise Error(f"padding is {padding!r}, but must be at most half of kernel_size, {kernel!r}")
    if not all(b.sizes.assume_at_least(length, 1) for length in x.shape[2:]):
        raise Error(f"{x.type} is empty along a spatial axis, so there is nothing to pool")
    return axes


def _max_pool(rank: int) -> Callable[..., Any]:
    def layer(
        input: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        b, given = builder(), value_of(input, "input")
        x = _batched(b.cast(given, "uint8") if given.dtype == BOOL else given, rank)
        axes = _pool_axes(x, kernel_size, stride, padding, dilation)
        axes = pooling.rounded_up(b, x, axes) if ceil_mode else axes
        largest = _batched_as(given, b.cast(pooling.largest(b, x, axes), given.dtype))
        return (largest, _batched_as(given, pooling.first_largest(b, x, axes)[1])) if return_indices else largest

    name = f"max_pool{rank}d"
    return named_op(layer, name, f"As `torch.nn.functional.{name}`. Of elements that tie, the first gets the gradient.")


max_pool1d, max_pool2d = _max_pool(1), _max_pool(2)


def _avg_pool(
    rank: int, input: Any, settings: tuple[Any, Any, Any], ceil_mode: bool, count_padding: bool, divisor: Any = None
) -> Value:
    b, given = builder(), _floats(input=input)["input"]
    x = _batched(b.cast(given, computation_dtype(given.dtype)), rank)
    padded = _pool_axes(x, *settings, 1)
    axes = pooling.rounded_up(b, x, padded) if ceil_mode else padded
    if divisor is None:
        y = pooling.average(b, x, padded, axes, count_padding=bool(count_padding))
    elif count := integer(divisor, "divisor_override"):
        y = b.div(pooling.pool(b, ops.REDUCE_SUM, x, axes), count)
    else:
        raise Error("divisor_override is zero; give another integer, or None to divide by each window's size")
    return _batched_as(given, b.cast(y, given.dtype))


@op
def avg_pool1d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """As `torch.nn.functional.avg_pool1d`."""
    return _avg_pool(1, input, (kernel_size, stride, padding), ceil_mode, count_include_pad)


@op
def avg_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Any:
    """As `torch.nn.functional.avg_pool2d`."""
    return _avg_pool(2, input, (kernel_size, stride, padding), ceil_mode, count_include_pad, divisor_override)


@op
def layer_norm(input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Any:
    """As `torch.nn.functional.layer_norm`."""
    b, values = builder(), _floats(input=input, weight=weight, bias=bias)
    x, shape = values.pop("input"), tuple(dimensions(normalized_shape, "a size in normalized_shape"))
    if not shape or not b.sizes.match_shapes(x.shape[-len(shape) :], shape):
        raise Error(f"normalized_shape is {shape_text(shape)}, but must give one or more of the last axes of {x.type}")
    for name, value in values.items():
        if not b.sizes.match_shapes(value.shape, shape):
            raise Error(f"{name} is {value.type}, but must have normalized_shape, {shape_text(shape)}")
    if lift(eps, "eps").ndim:
        raise Error(f"eps must be one number, not {lift(eps).type}")
    wide = b.cast(x, computation_dtype(x.dtype))
    y, _, _ = normalization.standardized(b, wide, range(x.rank - len(shape), x.rank), asarray(eps, wide.dtype).value)
    return b.cast(normalization.rescaled(b, y, values.get("weight"), values.get("bias")), x.dtype)


@op
def one_hot(indices: Any, num_classes: Any, *, dtype: Any = np.float32, axis: Any = -1) -> Any:
    """A new axis of `num_classes`, which is 1 at each index and 0 elsewhere. An index outside it is an error."""
    b, chosen, count = builder(), index_array(indices, "the indices"), dimension(num_classes, "num_classes")
    if not b.sizes.assume_at_least(count, 1):
        raise Error(f"num_classes is {count}, but must be positive; the shape cannot follow from the indices")
    chosen = in_range(b, chosen, count, f"an index of one_hot is negative, or not below num_classes, {count}")
    return b.cast(movement.one_hot(b, chosen, count, integer(axis, "an axis")), as_dtype(dtype))
