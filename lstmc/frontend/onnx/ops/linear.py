"""Matrix products."""

from __future__ import annotations

import re
import string

from lstmc.errors import Error
from lstmc.frontend.library import layers
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value
from lstmc.ir.ops.elementwise import broadcast_shapes
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import FLOAT64, computation_dtype, is_float

# A tensor, with one letter for each of its axes.
Term = tuple[Value, str]


@operator("MatMul")
def matmul(b: OnnxBuilder, left: Value, right: Value) -> Value:
    return layers.matmul(b, left, right)


@operator("Gemm")
def gemm(
    b: OnnxBuilder,
    left: Value,
    right: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if right.rank != 2 or (left.rank != 2 and b.opset < 29):
        raise Error(f"it takes two matrices, not {left.type} and {right.type}")
    left = b.swap_axes(left, -1, -2) if transA and left.rank > 1 else left
    wide = computation_dtype(left.dtype)
    y = layers.matmul(b, left, b.transpose(right) if transB else right, wide)
    if not (is_float(wide) or (alpha.is_integer() and beta.is_integer())):
        y = b.cast(y, FLOAT64)
    y = y if alpha == 1 else b.mul(y, alpha)
    if bias and beta != 0:
        bias = b.cast(bias, y.dtype)
        total = b.add(y, bias if beta == 1 else b.mul(bias, beta))
        if b.shape(total) != b.shape(y):
            raise Error(f"C, {bias.type}, does not broadcast to the product, {y.type}")
        y = total
    return b.cast(y, left.dtype)


@operator("Einsum", widen=True)
def einsum(b: OnnxBuilder, *operands: Value, equation: str) -> Value:
    """Contracts from left to right, each pair by one matrix product."""
    subscripts, output = _parse_equation(equation, operands)
    terms = [_without_repeats(b, x, letters) for x, letters in zip(operands, subscripts, strict=True)]
    x, letters = terms[0]
    for index, term in enumerate(terms[1:], 2):
        x, letters = _contract(b, (x, letters), term, output + "".join(subscripts[index:]))
    x, letters = _summed(b, (x, letters), output)
    return b.transpose(x, map(letters.index, output))


def _parse_equation(equation: str, operands: tuple[Value, ...]) -> tuple[list[str], str]:
    """The letters of each operand and of the result. The axes of an ellipsis get letters of their own."""
    term = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"
    left, arrow, right = equation.replace(" ", "").partition("->")
    written, misfit = left.split(","), Error(f"the equation {equation!r} does not fit its {len(operands)} inputs")
    if len(written) != len(operands) or not all(len(x) < 64 and re.fullmatch(term, x) for x in (*written, right)):
        raise misfit
    spare = [x.rank - len(letters.replace("...", "")) for x, letters in zip(operands, written, strict=True)]
    extra = (string.digits + string.punctuation.replace(".", ""))[: max(spare)]
    subscripts = [text.replace("...", extra[len(extra) - n :]) for text, n in zip(written, spare, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    output = right.replace("...", extra)
    fits = all(len(letters) == x.rank for x, letters in zip(operands, subscripts, strict=True))
    if not fits or len(set(output)) < len(output) or not set(output) <= set("".join(subscripts)):
        raise misfit
    return subscripts, output


def _without_repeats(b: OnnxBuilder, x: Value, letters: str) -> Term:
    """A letter that a term repeats takes the diagonal."""
    while repeated := [letter for letter in letters if letters.count(letter) > 1]:
        first, second = letters.index(repeated[0]), letters.rindex(repeated[0])
        if not b.sizes.match(x.shape[first], x.shape[second]):
            raise Error(f"the axes named {repeated[0]!r} of {x.type} differ in size")
        diagonal = b.eq(layers.positions(b, x, first), layers.positions(b, x, second))
        x, letters = b.reduce_sum(b.select(diagonal, x, 0), second), letters[:second] + letters[second + 1 :]
    return x, letters


def _summed(b: OnnxBuilder, term: Term, needed: str) -> Term:
    x, letters = term
    summed = [axis for axis, letter in enumerate(letters) if letter not in needed]
    return b.reduce_sum(x, summed), "".join(letter for letter in letters if letter in needed)


def _contract(b: OnnxBuilder, first: Term, second: Term, needed: str) -> Term:
    (x, left), (y, right) = _summed(b, first, needed + second[1]), _summed(b, second, needed + first[1])
    size: dict[str, Dim] = {}
    for letter, length in zip(left + right, b.shape(x) + b.shape(y), strict=True):
        (size[letter],) = broadcast_shapes(b.sizes, [(size.get(letter, 1),), (length,)])
    batch = "".join(letter for letter in left if letter in right and letter in needed)
    inner = "".join(letter for letter in left if letter in right and letter not in needed)
    rows = "".join(letter for letter in left if letter not in right)
    columns = "".join(letter for letter in right if letter not in left)

    def grouped(x: Value, letters: str, *groups: str) -> Value:
        x = b.transpose(b.broadcast(x, map(size.__getitem__, letters)), map(letters.index, "".join(groups)))
        return b.reshape(x, (dims.product(map(size.__getitem__, group)) for group in groups))

    product = layers.matmul(b, grouped(x, left, *batch, rows, inner), grouped(y, right, *batch, inner, columns))
    return b.reshape(product, map(size.__getitem__, batch + rows + columns)), batch + rows + columns
