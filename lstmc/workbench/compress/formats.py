"""The types in which a product's weights can be stored, and modules that use a choice of them."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lstmc.ir import Builder, Module, Node, TensorType, Value
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, Array, DType
from lstmc.passes.cleanup.cse import cse
from lstmc.passes.precision.quantize import quantized
from lstmc.passes.precision.scaling import FORMATS
from lstmc.passes.products.weights import WeightMatrix, rewrite_products, with_plain_weights
from lstmc.passes.reroll import reroll
from lstmc.support.concurrency import compiling

# The time that a product takes for each weight, roughly, from the slowest type to the quickest. float16 halves what is
# read, and the integers halve the multiplications too.
_COSTS = {FLOAT64: 8, FLOAT32: 4, BFLOAT16: 3, FLOAT16: 3, INT16: 2, INT8: 1}
_CHOICES = (FLOAT32, FLOAT16, INT16, INT8)


@dataclass(frozen=True)
class Matrix:
    """The weights of one or more products. `sizes` has their bytes in each type, from their own to the quickest."""

    name: str
    shape: tuple[int, ...]
    sizes: dict[DType, int]

    @property
    def own_type(self) -> DType:
        return next(iter(self.sizes))

    def cost(self, dtype: DType) -> int:
        """The time of its products in that type, in no particular unit."""
        return self.sizes[self.own_type] // self.own_type.itemsize * _COSTS[dtype]


class Formats:
    """`switchable` computes each product in every type, and its extra input `switch` says which result goes on.

    So a search compiles once, and a trial costs only a run.
    """

    @compiling()
    def __init__(self, module: Module) -> None:
        self._plain = with_plain_weights(reroll(module))
        self.switch = "switch" + "_" * max(map(len, module.inputs), default=0)  # longer than any name that is taken
        self._numbers: dict[Hashable, int] = {}
        rewrite_products(self._plain, self._number)
        self.matrices: list[Matrix] = []
        root = builder_for(self._plain)
        switch = root.input(self.switch, TensorType((len(self._numbers),), INT32))
        self.switchable = rewrite_products(self._plain, functools.partial(self._in_every_type, switch), root)

    def setting(self, types: Sequence[DType]) -> Array:
        """The value of `switch` that gives each of `matrices` its type."""
        return np.array([_COSTS[dtype] for dtype in types], INT32)

    @compiling()
    def module(self, types: Sequence[DType]) -> Module:
        def rule(b: Builder, product: Node, rows: Value, weights: WeightMatrix) -> Value | None:
            dtype = types[self._numbers[_identity(weights)]]
            return None if dtype == weights.array.dtype else _product(b, product, rows, weights, dtype)

        return cse(rewrite_products(self._plain, rule))

    def _number(self, b: Builder, product: Node, rows: Value, weights: WeightMatrix) -> None:
        self._numbers.setdefault(_identity(weights), len(self._numbers))

    def _in_every_type(
        self, switch: Value, b: Builder, product: Node, rows: Value, weights: WeightMatrix
    ) -> Value | None:
        number, own = self._numbers[_identity(weights)], weights.array.dtype
        placed: list[int] = []

        def place(array: Array, name: str) -> Value:
            placed.append(array.nbytes)
            return weights.place(array, name)

        result, sizes = _product(b, product, rows, weights, own), {own: weights.array.nbytes}
        for dtype in (dtype for dtype in _CHOICES if _COSTS[dtype] < _COSTS[own]):
            placed.clear()
            if result and (smaller := _product(b, product, rows, replace(weights, place=place), dtype)):
                result = b.select(b.eq(b.index(switch, 0, number), _COSTS[dtype]), smaller, result)
                sizes[dtype] = sum(placed)
        if number == len(self.matrices):
            self.matrices.append(
                Matrix(weights.name or product.origin or f"product {number}", weights.array.shape, sizes)
            )
        return result


def _product(b: Builder, product: Node, rows: Value, weights: WeightMatrix, dtype: DType) -> Value | None:
    """None where `dtype` does not suit the weights."""
    if str(dtype) in FORMATS:
        return quantized(b, product, rows, weights, FORMATS[str(dtype)])
    with np.errstate(all="ignore"):
        array = weights.array.astype(dtype, copy=False)
    if (np.isinf(array) != np.isinf(weights.array)).any():
        return None
    matrix = weights.place(array, weights.name)
    if dtype == weights.array.dtype:
        return b.matmul(rows, b.cast(matrix, rows.dtype), product.result.dtype)
    return b.cast(b.matmul(b.cast(rows, dtype), matrix, FLOAT32), product.result.dtype)


def _identity(weights: WeightMatrix) -> Hashable:
    """Products that share their weights share one choice, or the weights would be stored twice."""
    return weights.array.ctypes.data, weights.array.shape, weights.array.strides
