"""Layers of several inputs, and the operations that Keras 3 records between layers."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.keras.calls import OPERATIONS, LayerCall, Tensor, builds, leaves, tensors_in
from lstmc.frontend.keras.layers import any_true
from lstmc.frontend.keras.settings import Settings, integer, numbers
from lstmc.frontend.library import indexing, products, reductions
from lstmc.ir import Builder, Value, ops
from lstmc.ir.building.builder import normal_axis
from lstmc.ir.types import BOOL, is_float
from lstmc.support.limits import MAX_RANK, MAX_SIZE

# From this version a merged step counts if it does in any input, not in all, and three layers skip masked operands.
_MASKS_UNITE = (3, 4)
# From this version, a query with no valid key attends to nothing. Before, it attends to all keys nearly alike.
_NO_KEY_GIVES_ZERO = (3, 16)
_MASKED_SCORE = -1e9
_MERGES = {"Add": ops.ADD, "Average": ops.ADD, "Subtract": ops.SUB}
_SKIPPING_MERGES = {"Multiply": ops.MUL, "Maximum": ops.MAXIMUM, "Minimum": ops.MINIMUM}
_BINARY = {
    "Add": Builder.add,
    "Subtract": Builder.sub,
    "Multiply": Builder.mul,
    "TrueDivide": Builder.div,
    "Divide": Builder.div,
    "NotEqual": Builder.ne,
    "Equal": Builder.eq,
    "LogicalOr": Builder.or_,
    "LogicalAnd": Builder.and_,
}


def _drops_masks(c: LayerCall) -> bool:
    """Keras 3 at first passed no mask on from a layer that takes a list of inputs."""
    return (3, 0) <= c.version < _MASKS_UNITE


def _merged_mask(c: LayerCall, inputs: list[Tensor]) -> Value | None:
    masks = [x.mask for x in inputs if x.mask]
    if not masks or (_drops_masks(c) and len(inputs) > 1):
        return None
    if c.version < _MASKS_UNITE:
        return reduce(c.b.and_, masks)
    return reduce(c.b.or_, masks) if len(masks) == len(inputs) else None


@builds(*_MERGES, *_SKIPPING_MERGES)
def _merge(c: LayerCall) -> Tensor:
    b, kind = c.b, c.layer.kind
    inputs = c.tensors(2, 2) if kind == "Subtract" else c.tensors()
    rank, op, mask = max(x.value.rank for x in inputs), (_MERGES | _SKIPPING_MERGES)[kind], _merged_mask(c, inputs)
    values = [b.expand_dims(c.floats(x), *range(1, 1 + rank - x.value.rank)) for x in inputs]
    if kind in _MERGES or c.version < _MASKS_UNITE or not any(x.mask for x in inputs):
        y = reduce(lambda left, right: b.apply(op, left, right), values)
        return Tensor(b.div(y, len(values)) if kind == "Average" else y, mask)
    if any(x.value.rank != rank for x in inputs):
        raise Error("it is given a mask and inputs of different ranks; reshape them to one rank first")
    flags = [b.expand_dims(x.mask, -1) if x.mask else b.constant(True) for x in inputs]
    y, seen = values[0], flags[0]
    for value, valid in zip(values[1:], flags[1:], strict=True):
        y, seen = b.select(valid, b.select(seen, b.apply(op, y, value), value), y), b.or_(seen, valid)
    return Tensor(b.select(seen, y, 0) if kind == "Multiply" else y, mask)


@builds("Concatenate", settings="axis")
def _concatenate(c: LayerCall) -> Tensor:
    b, inputs = c.b, c.tensors()
    axis = normal_axis(c.config.count("axis", -1, least=-MAX_RANK), inputs[0].value.rank)
    same = len({x.value.dtype for x in inputs}) == 1
    y = b.concat([x.value if same else c.floats(x) for x in inputs], axis)
    if _drops_masks(c) or not any(x.mask for x in inputs):
        return Tensor(y)
    masks = [x.mask or b.full(x.value.shape[:-1], True, BOOL) for x in inputs]
    return Tensor(y, b.concat(masks, axis) if axis < y.rank - 1 else _merged_mask(c, [Tensor(y, m) for m in masks]))


@builds("Dot", settings="normalize")
def _dot(c: LayerCall) -> Value:
    b, inputs, sides = c.b, c.tensors(2, 2), []
    for x, axis in zip(map(c.floats, inputs), c.config.integers("axes", least=-MAX_RANK, length=2), strict=True):
        if x.rank not in (2, 3) or normal_axis(axis, x.rank) == 0:
            raise Error(f"axis {axis} of {x.type} is not supported; it takes 2 or 3 axes, and never sums the batch")
        x = b.move_axis(x, axis, -1)
        if c.config.get("normalize", bool, False):
            x = b.div(x, b.maximum(b.sqrt(b.reduce_sum(b.mul(x, x), -1, keepdims=True)), 1e-7))
        sides.append(x if x.rank == 3 else b.expand_dims(x, 1))
    y = products.matmul(b, sides[0], b.swap_axes(sides[1], 1, 2))
    return b.squeeze(y, 1) if inputs[0].value.rank == 2 else b.squeeze(y, 2) if inputs[1].value.rank == 2 else y


@builds("Attention", "AdditiveAttention", settings="use_scale", weights="scale")
def _attention(c: LayerCall) -> list[Tensor]:
    b, inputs = c.b, c.tensors(2, 3)
    if any(x.value.rank != 3 for x in inputs):
        raise Error("its query, value and key must each have 3 axes")
    query, value, key = map(c.floats, (inputs[0], inputs[1], inputs[-1]))
    query_mask, valid = c.masks_read(inputs[:2])
    c.config.skip("dropout")
    c.config.only(score_mode="dot")
    if c.layer.kind == "Attention":
        scores, scale = products.matmul(b, query, b.swap_axes(key, 1, 2)), c.optional_weight("scale", "use_scale")
        scores = b.mul(scores, scale) if scale else scores
    else:
        terms = b.tanh(b.add(b.expand_dims(query, 2), b.expand_dims(key, 1)))
        scale = c.optional_weight("scale", "use_scale", query.shape[2])
        scores = b.reduce_sum(b.mul(terms, scale) if scale else terms, -1)
    valid = b.expand_dims(valid, 1) if valid else None
    if c.config.get("causal", bool, False) | c.keywords.get("use_causal_mask", bool, False):
        if (3, 0) <= c.version < (3, 0, 5):
            raise Error("Keras 3.0.0 to 3.0.4 do not apply the causal mask reliably; save it with a later version")
        past = b.le(indexing.positions(b, scores, 2), indexing.positions(b, scores, 1))
        valid = b.and_(valid, past) if valid else past
    if not valid:
        weights = reductions.softmax(b, scores)
    elif c.version < _NO_KEY_GIVES_ZERO:
        weights = reductions.softmax(b, b.select(valid, scores, b.add(scores, _MASKED_SCORE)))
    else:
        weights = b.select(valid, reductions.softmax(b, b.select(valid, scores, _MASKED_SCORE)), 0)
    y = products.matmul(b, weights, value)
    y = b.select(b.expand_dims(query_mask, 2), y, 0) if query_mask else y
    result = Tensor(y, None if _drops_masks(c) else c.masks_passed(inputs)[0])
    return [result, Tensor(weights)] if c.keywords.get("return_attention_scores", bool, False) else [result]


def _operands(c: LayerCall, count: int) -> list[Any]:
    if len(c.arguments) != count:
        raise Error(f"it takes {count} operands, not {len(c.arguments)}")
    return list(c.arguments)


def _operand(c: LayerCall) -> Value:
    return tensors_in(_operands(c, 1))[0].value


@builds(*_BINARY, table=OPERATIONS)
def _binary(c: LayerCall) -> Value:
    b, kind, operands = c.b, c.layer.kind, _operands(c, 2)
    values = [x.value if isinstance(x, Tensor) else b.constant(numbers(x, "an operand", "float64")) for x in operands]
    given = [x.value.dtype for x in operands if isinstance(x, Tensor)]
    constants = [leaf for leaf in leaves(operands) if not isinstance(leaf, Tensor)]
    if kind.startswith("Logical"):
        dtype = BOOL
    elif any(map(is_float, given)) or "Divide" in kind or any(isinstance(x, float) for x in constants) or not given:
        dtype = max(filter(is_float, given), key=lambda t: t.itemsize, default=c.dtype)
    else:
        dtype = np.result_type(*given)
        dtype = np.dtype("int32") if dtype == BOOL and constants else dtype
    return _BINARY[kind](b, *(b.cast(value, dtype) for value in values))


@builds("Any", "All", "Sum", "Mean", "Max", table=OPERATIONS)
def _reduction(c: LayerCall) -> Value:
    b, x, kind = c.b, _operand(c), c.layer.kind
    axes, keepdims = c.axes(x, list(range(x.rank))), c.config.get("keepdims", bool, False)
    if kind in ("Any", "All"):
        flags = b.cast(x, BOOL)
        found = any_true(c, flags if kind == "Any" else b.not_(flags), axes, keepdims=keepdims)
        return found if kind == "Any" else b.not_(found)
    if kind == "Mean":
        return reductions.mean(b, x if is_float(x.dtype) else b.cast(x, c.dtype), axes, keepdims=keepdims)
    x = b.cast(x, "int32") if kind == "Sum" and not is_float(x.dtype) and x.dtype.itemsize < 4 else x
    return b.reduce(ops.REDUCE_SUM if kind == "Sum" else ops.REDUCE_MAX, x, axes, keepdims=keepdims)


@builds("ExpandDims", "Squeeze", table=OPERATIONS)
def _change_rank(c: LayerCall) -> Value:
    change = c.b.expand_dims if c.layer.kind == "ExpandDims" else c.b.squeeze
    return change(_operand(c), *c.config.integers("axis", least=-MAX_RANK))


@builds("BroadcastTo", table=OPERATIONS)
def _broadcast(c: LayerCall) -> Value:
    return c.b.broadcast(_operand(c), c.config.integers("shape"))


@builds("ZerosLike", "OnesLike", "ConvertToTensor", "Cast", table=OPERATIONS)
def _like(c: LayerCall) -> Value | Tensor:
    x, names = _operand(c), ("bool", "int32", "int64", "float16", "bfloat16", "float32", "float64")
    c.config.only(sparse=False, ragged=False)
    name = (c.keywords if "dtype" in c.keywords else c.config).choice("dtype", names, x.dtype.name)
    dtype = "float32" if name.endswith("float16") else name  # as for a layer's policy
    if "Like" in c.layer.kind:
        return c.b.full(x.shape, c.layer.kind == "OnesLike", dtype)
    # A cast that changes nothing gives back the same tensor, and so its mask.
    (source,) = tensors_in(c.arguments)
    return source if source.mask and source.keras_dtype == name else Tensor(c.b.cast(x, dtype), None, name)


@builds("Concatenate", table=OPERATIONS)
def _joined(c: LayerCall) -> Value:
    return c.b.concat([x.value for x in tensors_in(_operands(c, 1))], c.config.count("axis", 0, least=-MAX_RANK))


@builds("GetItem", table=OPERATIONS)
def _item(c: LayerCall) -> Value:
    """Integers, slices, None and an ellipsis."""
    b, (source, key) = c.b, _operands(c, 2)
    x, keys, axis = tensors_in([source])[0].value, key if isinstance(key, list) else [key], 0
    for place, part in enumerate(keys):
        if part is None:
            x, axis = b.expand_dims(x, axis), axis + 1
        elif not isinstance(part, dict):
            x = b.index(x, axis, integer(part, "an index", -MAX_SIZE))
        elif Settings(part).choice("class_name", ("__slice__", "__ellipsis__")) == "__ellipsis__":
            axis = x.rank - sum(later is not None for later in keys[place + 1 :])
        else:
            bounds = Settings(part).section("config")
            start, stop = (bounds.count(end, least=-MAX_SIZE) if end in bounds else None for end in ("start", "stop"))
            x, axis = b.slice_range(x, axis, start, stop, bounds.count("step", 1, least=-MAX_SIZE)), axis + 1
    return x
