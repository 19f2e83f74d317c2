"""The record that holds all that the compiler knows about one op. The ops themselves are in `lstmc.ir.ops`."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lstmc.errors import IRError, suggestion
from lstmc.ir.types import TensorType


class Kind(enum.Enum):
    """The family of an op, by which a pass can treat many ops alike."""

    SOURCE = "source"  # has no operands
    ELEMENTWISE = "elementwise"  # operands broadcast as in NumPy
    VIEW = "view"  # rearranges one operand in a way that strides can usually express
    CONCATENATION = "concatenation"
    REDUCTION = "reduction"
    CONTRACTION = "contraction"
    INDEXING = "indexing"  # moves elements by indices, as gather and scatter do
    CHECK = "check"
    STRUCTURE = "structure"  # runs a body


class Precision(enum.Enum):
    """How `mixed_precision` treats an op, unless a policy says otherwise."""

    ALWAYS = "always"
    FOLLOW = "follow"
    NEVER = "never"


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """The record of a primitive, registered when it is made. It equals its name, as in `node.op == "tanh"`.

    arity: the number of operands, or None for any.
    infer: `(sizes, *operand types, **attrs)` to the result type or types; raises `IRError`.
    evaluate: `(*arrays, **attrs)` to the result or a tuple of them, with dimensions in `attrs` already integers. The
        caller rounds each to its type. None where `lstmc.ir.calling.evaluate` has to supply a body or a context.
    attributes: for each attribute, the function that checks it and gives its canonical form.
    derivative: `(Backward, index)` to the cotangent of that float operand, in its type, or None for zero.
    batch: a `Batch` to the stacked result or results, whichever operands are stacked. None without operands.
    cost: rough machine instructions per element, for fusion and for threading.
    """

    name: str
    kind: Kind
    arity: int | None
    infer: Callable[..., TensorType | Sequence[TensorType]]
    evaluate: Callable[..., Any] | None = None
    attributes: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    derivative: Callable[..., Any] | None = None
    batch: Callable[..., Any] | None = None
    precision: Precision = Precision.FOLLOW
    cost: int = 1
    commutative: bool = False
    can_fail: bool = False

    def __post_init__(self) -> None:
        if self.name in BUILT_IN:
            raise IRError(f"{self.name!r} is a built-in op; choose another name for yours")
        OPS[self.name] = self

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and self.name == other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


OPS: dict[str, Op] = {}
BUILT_IN: set[str] = set()  # `lstmc.ir.ops` fills it, once it has imported them all


def lookup(op: Op | str) -> Op:
    if isinstance(op, Op):
        return op
    if op not in OPS:
        raise IRError(f"there is no op named {op!r}{suggestion(op, OPS)}")
    return OPS[op]
