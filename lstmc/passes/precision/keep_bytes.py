"""Moves dequantisation past the products and tables that read it.

((x - p) * s) @ ((W - q) * t)   becomes   ((x - p) @ (W - q)) * (s * t),   with the product on integers
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lstmc.ir import Builder, Kind, Module, Node, Value, ops
from lstmc.ir.building.rewriting import builder_for, replay
from lstmc.ir.emitting.scope import parameters_like
from lstmc.ir.shapes.dims import splice
from lstmc.ir.types import INT8, INT32, Array, DType, computation_dtype, is_float
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.cleanup.fold import fold
from lstmc.passes.cleanup.inline import inline
from lstmc.passes.cleanup.known import compact, is_static, static_shape
from lstmc.passes.precision.integers import BYTES, DEEPEST_CENTRED, QuantisedOperand, integer_product
from lstmc.passes.registry import register
from lstmc.passes.subgraphs import is_zero

_ZERO, _ONE = np.array(0, np.int16), np.array(1, np.float32)


@register("keep-bytes")
def keep_bytes(module: Module) -> Module:
    """Make a product of two dequantised operands an integer product, and dequantise other weights where they are read.

    It follows `(cast(bytes) - zero) * scale` through views, padding and loops. The scales must be constants, and the
    same along K. A gather then dequantises only what it reads. Where it finds any of this, it also inlines and folds.
    It changes rounding, as the sums become exact and the operands are no longer rounded.
    """
    if not any(map(_widens_bytes, module.walk())):
        return module
    folded = fold(inline(module))
    quantised: dict[Value, _Quantised] = {}  # among the new values. The nodes that only these notes need are dead
    has_replaced = False

    def rule(b: Builder, node: Node, operands: list[Value]) -> Sequence[Value]:
        nonlocal has_replaced
        if node.op in ops.LOOPS:
            return ops.rebuild_loop(b, node, operands, partial(replay, rule=rule))
        found = [quantised.get(x) for x in operands]
        if any(found) and (replacement := _replaced(b, node, operands, found)):
            has_replaced = True
            return [b.cast(replacement, node.result.dtype)]
        results = b.copy(node, operands)
        if _widens_bytes(node):
            (steps,) = operands
            quantised[results[0]] = _Quantised(steps, node.result.dtype, steps.constant is not None, _ZERO, _ONE)
        elif any(found) and (followed := _followed(b, node, operands, found)):
            quantised[results[0]] = followed
        return results

    results = replay(b := builder_for(folded), folded.main, parameters_like(b, folded.main), rule)
    return dce(b.module(folded.named(results))) if has_replaced else module


@dataclass(frozen=True)
class _Quantised:
    """The floats `(steps - zero) * scale`. Both broadcast to `steps`, and a `zero` known only at run time is a scalar.

    `dtype` is the type in which the module worked that out.
    """

    steps: Value
    dtype: DType
    is_constant: bool
    zero: Array | Value
    scale: Array

    @property
    def is_uniform(self) -> bool:
        return all(array.size == 1 for array in self.arrays)

    @property
    def arrays(self) -> list[Array]:
        return [self.scale] if isinstance(self.zero, Value) else [self.scale, self.zero]

    def with_arrays(self, steps: Value, arrays: Sequence[Array]) -> _Quantised:
        scale, *zero = map(_least, arrays)
        return replace(self, steps=steps, scale=scale, zero=zero[0] if zero else self.zero)

    def is_same_along(self, axis: int) -> bool:
        return all(array.ndim < -axis or array.shape[axis] == 1 for array in self.arrays)

    def zero_as(self, b: Builder, dtype: DType) -> Value:
        return b.cast(self.zero, dtype) if isinstance(self.zero, Value) else b.constant(self.zero, dtype)

    def as_bytes(self, b: Builder) -> QuantisedOperand:
        return QuantisedOperand(
            self.steps, self.zero_as(b, INT32) if isinstance(self.zero, Value) or self.zero.any() else None
        )


def _widens_bytes(node: Node) -> bool:
    return node.op is ops.CAST and node.operands[0].dtype in BYTES and is_float(node.result.dtype)


def _followed(b: Builder, node: Node, operands: list[Value], found: list[_Quantised | None]) -> _Quantised | None:
    """The node's result, if that is quantised too."""
    if node.op is ops.CAST:
        return found[0] if is_float(node.result.dtype) else None
    if node.op.kind in (Kind.VIEW, Kind.CONCATENATION):
        return _moved(b, node, operands, found)
    if node.op not in (ops.SUB, ops.MUL):
        return None
    first = int(node.op is ops.MUL and not found[0])
    x, other, array = found[first], found[1 - first], operands[1 - first].constant
    if not x or x.steps.shape != node.result.shape or x.dtype != node.result.dtype or not _is(x.scale, 1):
        return None
    if node.op is ops.MUL:
        if array is None or not np.isfinite(array).all():
            return None
        return replace(x, scale=_least(array.astype(computation_dtype(array.dtype))))
    if not _is(x.zero, 0):
        return None
    if array is not None:
        limits = np.iinfo(x.steps.dtype)
        is_step = np.isin(array, np.arange(limits.min, limits.max + 1)).all()
        return replace(x, zero=_least(array.astype(_ZERO.dtype))) if is_step else None
    if other and other.steps.type == x.steps.type.with_shape(()) and _is(other.zero, 0) and _is(other.scale, 1):
        return replace(x, zero=other.steps, is_constant=False)
    return None


def _moved(b: Builder, node: Node, operands: list[Value], found: list[_Quantised | None]) -> _Quantised | None:
    """The steps move as the floats would. Zeros that pad them become the zero point."""
    parts = [part for part in found if part]
    first = parts[0]
    if any(part.steps.dtype != first.steps.dtype or part.dtype != first.dtype for part in parts):
        return None
    is_constant = all(part.is_constant for part in parts)
    if first.is_uniform and all(_is_alike(part, first) for part in parts):
        if not all(part or is_zero(x) for part, x in zip(found, operands, strict=True)):
            return None
        steps = [
            part.steps if part else b.broadcast(first.zero_as(b, first.steps.dtype), x.shape)
            for part, x in zip(found, operands, strict=True)
        ]
        return replace(first, steps=b.copy(node, steps)[0], is_constant=is_constant)
    # Scales that differ move at full size, which is affordable only for weights that do not grow.
    if not (is_constant and all(found) and is_static(node)) or node.op in (ops.BROADCAST, ops.WINDOW):
        return None
    assert node.op.evaluate
    spread = ([np.broadcast_to(array, static_shape(part.steps)) for array in part.arrays] for part in parts)
    arrays = [node.op.evaluate(*arrays, **node.attrs) for arrays in zip(*spread, strict=True)]
    return first.with_arrays(b.copy(node, [part.steps for part in parts])[0], arrays)


def _replaced(b: Builder, node: Node, operands: list[Value], found: list[_Quantised | None]) -> Value | None:
    if node.op is ops.GATHER and found[0] and found[0].is_constant:
        return _gathered(b, found[0], operands[1], node.attrs["axis"])
    if node.op is not ops.MATMUL:
        return None
    left, right = found[0], found[1] or _whole_numbers(b, operands[1])
    if left and right and (product := _product(b, left, right, computation_dtype(node.result.dtype))):
        return product
    # Weights that stay in a float product are at least put in order at compile time, as bytes.
    ordered = [
        b.cast(_dequantised(b, part), x.dtype) if part and part.is_constant and _has_few_scales(part) else x
        for part, x in zip(found, operands, strict=True)
    ]
    return None if ordered == operands else b.copy(node, ordered)[0]


def _whole_numbers(b: Builder, x: Value) -> _Quantised | None:
    """A column of weights as the bytes that it was. Folding widens it, being unable to tell it from zero points."""
    if (array := x.constant) is None or x.shape[1:] != (1,) or not is_float(x.dtype):
        return None
    zero = 0 if np.abs(array).max(initial=0) < 128 else -128 - float(array.min(initial=0))
    if zero > 127 or not np.isin(steps := array.astype(float) + zero, np.arange(-128, 128)).all() or zero % 1:
        return None
    return _Quantised(b.constant(steps, INT8), x.dtype, True, np.array(zero, _ZERO.dtype), _ONE)


def _product(b: Builder, left: _Quantised, right: _Quantised, dtype: DType) -> Value | None:
    depth = left.steps.shape[-1]
    can_split = isinstance(depth, int) or b.sizes.at_least(DEEPEST_CENTRED, depth)
    if not (can_split and left.is_same_along(-1) and right.is_same_along(-2)):
        return None
    if left.is_constant and not right.is_constant and left.steps.rank == right.steps.rank == 2:
        # Only a right operand is packed at compile time.
        product = _product(b, _transposed(b, right), _transposed(b, left), dtype)
        return product and b.transpose(product)
    sums = integer_product(b, left.as_bytes(b), right.as_bytes(b), dtype)
    scales = [left.scale.astype(dtype), right.scale.astype(dtype)]
    with np.errstate(all="ignore"):
        if min(scale.size for scale in scales) == 1 and np.isfinite(both := scales[0] * scales[1]).all():
            scales = [both]
    for scale in (scale for scale in scales if not _is(scale, 1)):
        sums = b.mul(sums, b.constant(scale))
    return sums


def _transposed(b: Builder, x: _Quantised) -> _Quantised:
    return x.with_arrays(b.transpose(x.steps), [np.atleast_2d(array).T for array in x.arrays])


def _gathered(b: Builder, table: _Quantised, indices: Value, axis: int) -> Value | None:
    """The scales are gathered even if they are all equal, so that an index out of range still reads zero."""
    if not _has_few_scales(table):
        return None

    def read(array: Array) -> Value:
        shape = (*[1] * (table.steps.rank - array.ndim), *array.shape)
        spread = b.broadcast(b.constant(array, table.dtype), splice(shape, axis, table.steps.shape[axis]))
        return b.gather(spread, indices, axis)

    scale, zero = map(read, table.arrays)
    return b.mul(b.sub(b.cast(b.gather(table.steps, indices, axis), table.dtype), zero), scale)


def _dequantised(b: Builder, x: _Quantised) -> Value:
    return b.mul(b.sub(b.cast(x.steps, x.dtype), x.zero_as(b, x.dtype)), b.constant(x.scale, x.dtype))


def _has_few_scales(x: _Quantised) -> bool:
    """Scales for blocks have spread to every element by now, and would take more room than the floats."""
    return all(array.size == 1 or array.size < math.prod(static_shape(x.steps)) for array in x.arrays)


def _least(array: Array) -> Array:
    """The smallest array that broadcasts to `array`."""
    array = compact(np.asarray(array))
    for axis in range(array.ndim):
        if array.size and (array == (first := array.take([0], axis))).all():
            array = first
    return array.reshape(array.shape[next((n for n, size in enumerate(array.shape) if size != 1), array.ndim) :])


def _is(part: Array | Value, number: int) -> bool:
    return not isinstance(part, Value) and part.size == 1 and bool(part == number)


def _is_alike(x: _Quantised, y: _Quantised) -> bool:
    is_same_zero = x.zero is y.zero or len(x.arrays) == len(y.arrays) == 2
    return is_same_zero and all(map(np.array_equal, x.arrays, y.arrays))
