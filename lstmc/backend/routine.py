"""All that the caller of a module's native code needs besides the code. The cache and libraries store it as JSON."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lstmc.ir.calling.outline import Outline, dim_from_json, dim_to_json
from lstmc.ir.shapes.dims import Dim


class Routine(NamedTuple):
    """`outline` is that of the native entry, which differs from the model's where the data decides sizes.

    entry_sizes: for each size that the caller works out, its name, the message for a wrong one, and what finds it.
    shapes: maps each output that is flat and padded to the output that holds its shape. See `passes.bounded`.
    flags: only in libraries of release 0.1. Each is an integer after the sizes, 1 if one of its outputs is carried.
    """

    outline: Outline
    failures: tuple[str, ...]
    derived_sizes: tuple[Dim, ...]
    uses_threads: bool
    entry_sizes: tuple[tuple[str, str, Routine], ...] = ()
    shapes: Mapping[str, str] = {}
    flags: tuple[tuple[str, ...], ...] = ()

    def walk(self) -> Iterator[Routine]:
        """This routine, and then those that find its entry sizes."""
        yield self
        for _, _, finder in self.entry_sizes:
            yield from finder.walk()

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {
            "outline": self.outline.to_json(),
            "derived_sizes": list(map(dim_to_json, self.derived_sizes)),
            "entry_sizes": [[name, message, finder.to_json()] for name, message, finder in self.entry_sizes],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Routine:
        return cls(
            Outline.from_json(data["outline"]),
            tuple(data["failures"]),
            tuple(map(dim_from_json, data["derived_sizes"])),
            data["uses_threads"],
            tuple((name, message, cls.from_json(finder)) for name, message, finder in data["entry_sizes"]),
            data["shapes"],
            tuple(map(tuple, data["flags"])),
        )
