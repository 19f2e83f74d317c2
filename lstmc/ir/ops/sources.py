"""Ops without operands."""

from __future__ import annotations

import numpy as np

from lstmc.ir.op import Kind, Op
from lstmc.ir.ops import attributes
from lstmc.ir.ops.rules import expect
from lstmc.ir.shapes.dims import Dim, as_dim, terms
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import BOOL, INT64, TensorType

CONSTANT = Op(
    "constant",
    Kind.SOURCE,
    arity=0,
    infer=lambda sizes, value: TensorType.of(value),
    evaluate=lambda value: value,
    attributes={"value": attributes.array},
)


def _dim_type(sizes: Sizes, size: Dim) -> TensorType:
    expect(all(abs(factor) < 2**63 for _, factor in terms(size)), f"{size} does not fit an int64")
    return TensorType((), INT64)


DIM = Op(
    "dim",
    Kind.SOURCE,
    arity=0,
    infer=_dim_type,
    evaluate=lambda size: np.uint64(size % 2**64),  # it wraps, as all integer arithmetic does
    attributes={"size": as_dim},
)

IOTA = Op(
    "iota",
    Kind.SOURCE,
    arity=0,
    infer=lambda sizes, length: TensorType((length,), INT64),
    evaluate=lambda length: np.arange(length),
    attributes={"length": as_dim},
)

# True when the caller feeds one of these outputs back as state, as a stream does. ONNX gives a zero state
# for an empty sequence, but a stream must keep the one it has, and both run the same code.
CARRIED = Op(
    "carried",
    Kind.SOURCE,
    arity=0,
    infer=lambda sizes, outputs: TensorType((), BOOL),
    attributes={"outputs": attributes.texts},
)
