"""What a model's file says of its own interface. Unlike an `Outline`, it is there before anything is compiled."""

from __future__ import annotations

from typing import NamedTuple

from lstmc.ir.types import DType

# In the message of a check that guards a guess of the reader's. Told that message, the reader guesses the other way.
WRONG_GUESS = "the rank of its result depends on whether"

# As `max_steps`, it adds an input of this name, with the shape [STEPS_OF_THE_CALL, 0], by which each call sets a bound.
STEPS_OF_THE_CALL = "lstmc_steps_of_the_call"


class Declared(NamedTuple):
    """An input or an output. A size is a number, a name or None, and a `shape` of None leaves the rank open.

    type: as ONNX writes it, such as "tensor(float)".
    dtype: None where lstmc has no such type.
    """

    type: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None

    @property
    def is_optional(self) -> bool:
        return self.type.startswith("optional")

    def admits(self, shape: tuple[int, ...]) -> bool:
        """Whether an array's shape has the declared rank and the declared numbers."""
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(size == own for size, own in zip(shape, self.shape, strict=True) if isinstance(own, int))
        )


class ModelMetadata(NamedTuple):
    """Who made a model, and the properties that they gave it."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Declaration(NamedTuple):
    """`overridable` holds the inputs that have an initializer, which `inputs` leaves out."""

    inputs: dict[str, Declared]
    overridable: dict[str, Declared]
    outputs: list[tuple[str, Declared]]
    metadata: ModelMetadata
    external_files: tuple[str, ...]
