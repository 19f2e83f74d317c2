"""What an ONNX name can stand for besides a tensor. None of these outlasts the import."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from lstmc.errors import Error
from lstmc.ir import Value


@dataclass(frozen=True)
class StackedSequence:
    """A sequence of tensors of one type, as the rows of one tensor, so that their number may be symbolic."""

    stacked: Value


@dataclass(frozen=True)
class Ragged:
    """A sequence of tensors whose sizes along `axis` the data decides. Only their concatenation is kept."""

    joined: Value
    axis: int

    @property
    def stacked(self) -> Value:
        raise Error(
            f"the data decides the size of each tensor in its sequence along axis {self.axis}, "
            "so they can only be concatenated along that axis; pad them to one size"
        )


@dataclass(frozen=True)
class Growing:
    """A sequence that a Loop carries, as its body first sees it: contents that `read` gives, and rows at each end."""

    read: Callable[[], Tensors | StackedSequence]
    front: tuple[Value, ...] = ()
    back: tuple[Value, ...] = ()


@dataclass(frozen=True)
class Partial:
    """A result of an If for which one branch has only a scalar zero. It can be passed on, and read where `is_set`.

    TorchScript exports such placeholders around a `break`, a `continue` or an early `return`.
    """

    value: Value
    is_set: Value
    origin: str


class Absent:
    """An optional with no element. One that has an element is that element."""


Tensors: TypeAlias = tuple[Value, ...]
TensorSequence: TypeAlias = Tensors | StackedSequence | Ragged | Growing
Item: TypeAlias = Value | TensorSequence | Absent | Partial
