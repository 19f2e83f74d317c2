"""What a shared library says about itself, so that Python can call it as it calls a model that it has compiled.

The note is JSON between `START` and a zero byte, and can be read from the file without loading it. The function
`void NAME_addresses(int64_t *)` writes the words of `Address`, and then each routine's entry and measure.
"""

from __future__ import annotations

import enum
import json
from dataclasses import dataclass

from lstmc.backend.routine import Routine
from lstmc.ir.calling.outline import Outline

START = b"\0lstmc library note 1\0"


class Address(enum.IntEnum):
    NOTE = 0
    WEIGHTS = 1
    SHORTCUT = 2
    VARIANT = 3  # the number of the one that suits this CPU, or -1


@dataclass(frozen=True)
class Note:
    prefix: str
    triple: str
    needs: str
    outline: Outline
    carry: dict[str, str]
    along: str | None
    is_pool: bool
    variants: list[Routine]
    table_version: int  # of the shortcut
    digest: str = "0" * 64  # of the code and the weights, so that no two libraries have the same note

    def to_bytes(self) -> bytes:
        nested = {"outline": self.outline.to_json(), "variants": [routine.to_json() for routine in self.variants]}
        return START + json.dumps(vars(self) | nested).encode() + b"\0"

    @classmethod
    def from_bytes(cls, content: bytes) -> Note:
        data = json.loads(content[len(START) : -1])
        variants = list(map(Routine.from_json, data["variants"]))
        return cls(**data | {"outline": Outline.from_json(data["outline"]), "variants": variants})
