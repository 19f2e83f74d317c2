"""Ops without operands."""

from __future__ import annotations

import numpy as np

from lstmc.ir.op import Kind
from lstmc.ir.ops.attributes import primitive
from lstmc.ir.ops.rules import expect
from lstmc.ir.shapes.dims import Dim, terms
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import BOOL, INT64, Array, TensorType


def _constant_type(sizes: Sizes, value: Array) -> TensorType:
    return TensorType.of(value)


def _dim_type(sizes: Sizes, size: Dim) -> TensorType:
    expect(all(abs(factor) < 2**63 for _, factor in terms(size)), f"{size} does not fit an int64")
    return TensorType((), INT64)


def _iota_type(sizes: Sizes, length: Dim) -> TensorType:
    return TensorType((length,), INT64)


def _carried_type(sizes: Sizes, outputs: tuple[str, ...]) -> TensorType:
    return TensorType((), BOOL)


CONSTANT = primitive("constant", Kind.SOURCE, _constant_type, lambda value: value)
# It wraps, as all integer arithmetic does.
DIM = primitive("dim", Kind.SOURCE, _dim_type, lambda size: np.uint64(size % 2**64))
IOTA = primitive("iota", Kind.SOURCE, _iota_type, lambda length: np.arange(length))
# True when the caller feeds one of these outputs back as state, as a stream does. ONNX gives a zero state
# for an empty sequence, but a stream must keep the one it has, and both run the same code.
CARRIED = primitive("carried", Kind.SOURCE, _carried_type)
