"""Matrix products."""

from __future__ import annotations

from dataclasses import dataclass

from lstmc.errors import Error
from lstmc.frontend.library import products
from lstmc.frontend.library.einsum import einstein_sum
from lstmc.frontend.library.rules import Group
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value
from lstmc.ir.types import FLOAT64, computation_dtype, is_float

operator("MatMul")(lambda b, left, right: products.matmul(b, left, right))


@dataclass(frozen=True, kw_only=True)
class Product(Group):
    """The attributes of `alpha * A @ B`, where either matrix may be transposed first."""

    alpha: float = 1.0
    transA: int = 0
    transB: int = 0


@operator("Gemm")
def gemm(
    b: OnnxBuilder, left: Value, right: Value, bias: Value | None = None, *, product: Product, beta: float = 1.0
) -> Value:
    if right.rank != 2 or (left.rank != 2 and b.opset < 29):
        raise Error(f"it takes two matrices, not {left.type} and {right.type}")
    left = b.swap_axes(left, -1, -2) if product.transA and left.rank > 1 else left
    wide = computation_dtype(left.dtype)
    y = products.matmul(b, left, b.transpose(right) if product.transB else right, wide)
    if not (is_float(wide) or (product.alpha.is_integer() and beta.is_integer())):
        y = b.cast(y, FLOAT64)
    y = y if product.alpha == 1 else b.mul(y, product.alpha)
    if bias and beta != 0:
        bias = b.cast(bias, y.dtype)
        total = b.add(y, bias if beta == 1 else b.mul(bias, beta))
        if b.shape(total) != b.shape(y):
            raise Error(f"C, {bias.type}, does not broadcast to the product, {y.type}")
        y = total
    return b.cast(y, left.dtype)


@operator("Einsum")
def einsum(b: OnnxBuilder, *operands: Value, equation: str) -> Value:
    return einstein_sum(b, equation, *operands)
