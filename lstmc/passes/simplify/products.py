"""Rules for matrix products and their biases."""

from __future__ import annotations

import itertools
import math

import numpy as np

from lstmc.ir import Node, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.types import NARROW_FLOATS, Array, computation_dtype, is_integer
from lstmc.passes.simplify.engine import Simplifier
from lstmc.passes.subgraphs import operand_of

# A product with no more columns than this leaves most of its vector lanes idle.
_FEW_COLUMNS = 15

_LONGEST_RESCALING = 12


def is_product(node: Node) -> bool:
    """Whether it is a product, the mask of one, or one of the few steps by which integer sums become floats."""
    if node.op is ops.SELECT and (masked := node.operands[1].producer):
        node = masked
    steps = [node]
    for step in itertools.islice(steps, _LONGEST_RESCALING):
        if step.op is ops.MATMUL and (step is node or is_integer(step.result.dtype)):
            return True
        if step.op in (ops.CAST, ops.MUL, ops.SELECT) or (
            step.op in (ops.ADD, ops.SUB) and is_integer(step.result.dtype)
        ):
            steps += [x.producer for x in step.operands if x.producer and x.shape == step.result.shape]
    return False


def combine_biases(b: Simplifier, node: Node) -> Value | None:
    """`(p + c) + d` is `p + (c + d)`, and `(p + c) + (q + d)` is `(p + (c + d)) + q`, for products `p` and `q`.

    The order of a product's sum is free already. Other sums keep theirs, on which a program may rely.
    """
    for first, second in (node.operands, node.operands[::-1]):
        if first.dtype in NARROW_FLOATS or not (biased := _product_and_bias(b, first)):
            continue
        other_product, other_bias = _product_and_bias(b, second) or (None, second)
        product, bias = biased
        one, other = b.array(bias), b.array(other_bias)
        if one is None or other is None or not _are_rows(one, other):
            continue
        with np.errstate(all="ignore"):
            combined = one + other
        if np.isfinite(combined).all():
            total = b.add(product, b.constant(combined, name=bias.name))
            return b.add(total, other_product) if other_product else total
    return None


def _are_rows(*arrays: Array) -> bool:
    return all(math.prod(array.shape[:-1]) == 1 for array in arrays)


def _product_and_bias(b: Simplifier, value: Value) -> tuple[Value, Value] | None:
    if (total := value.made_by(ops.ADD)) and value not in b.shared:
        for product, bias in itertools.permutations(total.operands):
            if product.producer and is_product(product.producer) and b.array(bias) is not None:
                return product, bias
    return None


def unflatten_rows(b: Simplifier, node: Node) -> Value | None:
    """A product takes any number of leading axes, so they need not be merged before it and split after."""
    if not (product := node.operands[0].made_by(ops.MATMUL)) or product.result in b.shared:
        return None
    left, right = product.operands
    if not (rows := operand_of(left, ops.RESHAPE)):
        return None
    if right.rank != 2 or rows.shape[-1:] != left.shape[-1:] or node.result.shape != (*rows.shape[:-1], right.shape[1]):
        return None
    with b.at(product.origin):
        return b.matmul(rows, right, node.result.dtype)


def transposed_product(b: Simplifier, node: Node) -> Value | None:
    """`(a' g)'` is `g' a`, which needs no transposing copy. The gradient of a transposed weight has this form."""
    if not (product := node.operands[0].made_by(ops.MATMUL)) or node.result.rank != 2 or product.result in b.shared:
        return None
    left, right = product.operands
    is_outer = left.shape[1] == 1  # whose transpose is only a reshape
    source = b.transpose(left) if is_outer else operand_of(left, ops.TRANSPOSE)
    if not source or b.sizes.at_least(_FEW_COLUMNS, source.shape[1]):
        return None
    with b.at(product.origin):
        return b.matmul(b.transpose(right), source, node.result.dtype)


def weights_on_the_right(b: Simplifier, node: Node) -> Value | None:
    """`W x` for a column `x` is `x' W'`. Only a right operand is packed ahead of time, and only rows leave a loop."""
    left, right = node.operands
    if left.rank != 2 or right.shape[1:] != (1,) or b.array(left) is None or b.array(right) is not None:
        return None
    row = b.matmul(b.reshape(right, right.shape[:1]), b.transpose(left), node.result.dtype)
    return b.reshape(row, node.result.shape)


def skip_zeros(b: Simplifier, node: Node) -> Value | None:
    """Rows of a finite constant matrix that meet only zeros, such as a convolution's padding, are never read."""
    left, right = node.operands
    if left.shape[-1] == 0:
        return b.zeros(node.result.type)
    if b.is_all(left, 0):
        return b.zeros(node.result.type) if _is_finite(b, right) else None
    concat = (operand_of(left, ops.RESHAPE) or left).made_by(ops.CONCAT)
    if not concat or right.rank != 2:
        return None
    axis, parts = concat.attrs["axis"], concat.operands
    if dims.product(concat.result.shape[axis:]) != left.shape[-1] or not right.type.is_static:
        return None
    kept = [index for index, part in enumerate(parts) if not b.is_all(part, 0)]
    if not kept or kept[-1] - kept[0] == len(parts) - 1 or not _is_finite(b, right):
        return None
    middle = b.concat(parts[kept[0] : kept[-1] + 1], axis)
    start = dims.total(dims.product(part.shape[axis:]) for part in parts[: kept[0]])
    size = dims.product(middle.shape[axis:])
    if not isinstance(start, int) or not isinstance(size, int):
        return None
    if dims.product(left.shape[:-1]) != dims.product(middle.shape[:axis]):
        return None
    return b.matmul(b.reshape(middle, (*left.shape[:-1], size)), b.slice(right, 0, start, size), node.result.dtype)


def _is_finite(b: Simplifier, matrix: Value) -> bool:
    array = b.array(operand_of(matrix, ops.CAST) or matrix)
    if array is None or matrix.dtype not in (array.dtype, computation_dtype(array.dtype)):
        return False
    with np.errstate(all="ignore"):
        return bool(np.isfinite(array).all())


def narrow_operands(b: Simplifier, node: Node) -> Value | None:
    """A product widens its operands itself, as it reads them."""
    left, right = (operand_of(operand, ops.CAST) for operand in node.operands)
    if not left or not right or left.dtype != right.dtype or left.dtype not in NARROW_FLOATS:
        return None
    return b.matmul(left, right, node.result.dtype) if node.operands[0].dtype == computation_dtype(left.dtype) else None
