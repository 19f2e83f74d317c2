"""Ops without operands."""

from __future__ import annotations

import numpy as np

from lstmc.ir.dims import as_dim
from lstmc.ir.ops import attributes
from lstmc.ir.ops.record import Kind, Op
from lstmc.ir.types import BOOL, INT64, TensorType

CONSTANT = Op(
    "constant",
    Kind.SOURCE,
    arity=0,
    infer=lambda sizes, value: TensorType.of(value),
    evaluate=lambda value: value,
    attributes={"value": attributes.array},
)

DIM = Op(
    "dim",
    Kind.SOURCE,
    arity=0,
    infer=lambda sizes, size: TensorType((), INT64),
    evaluate=lambda size: np.int64(size),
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
