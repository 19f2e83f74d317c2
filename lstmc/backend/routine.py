"""All that the caller of a module's native code needs besides the code. The cache and libraries store it as JSON."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from lstmc.ir.calling.outline import Outline, dim_from_json, dim_to_json
from lstmc.ir.shapes.dims import Dim

if TYPE_CHECKING:
    from lstmc.backend.plan.planner import Plan
    from lstmc.ir import Module


class Routine(NamedTuple):
    """`outline` is that of the native entry, which differs from the model's where the data decides sizes.

    entry_sizes: for each size that the caller works out, its name, the message for a wrong one, and what finds it.
    shapes: maps each output that is flat and padded to the output that holds its shape. See `passes.bounded`.
    """

    outline: Outline
    flags: tuple[tuple[str, ...], ...]
    failures: tuple[str, ...]
    derived_sizes: tuple[Dim, ...]
    uses_threads: bool
    entry_sizes: tuple[tuple[str, str, Routine], ...] = ()
    shapes: Mapping[str, str] = {}

    @classmethod
    def of(cls, plan: Plan) -> Routine:
        from lstmc.backend.plan.kernels import uses_threads

        failures = tuple(failure.message for failure in plan.failures)
        derived = tuple(plan.derived_sizes)
        return cls(Outline.of(plan.module), tuple(plan.flags), failures, derived, uses_threads(plan.steps))

    @classmethod
    def nested(cls, module: Module, plans: Iterator[Plan]) -> Routine:
        """`plans` are those of `native_modules(module)`."""
        from lstmc.passes.bounded import bounded

        routine, sized = cls.of(next(plans)), bounded(module)
        entries = tuple((entry.name, entry.message, cls.nested(entry.finder, plans)) for entry in sized.entry_sizes)
        return routine._replace(entry_sizes=entries, shapes=sized.shapes)

    def walk(self) -> Iterator[Routine]:
        """In the order of `native_modules`."""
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
            tuple(map(tuple, data["flags"])),
            tuple(data["failures"]),
            tuple(map(dim_from_json, data["derived_sizes"])),
            data["uses_threads"],
            tuple((name, message, cls.from_json(finder)) for name, message, finder in data["entry_sizes"]),
            data["shapes"],
        )


def native_modules(module: Module) -> Iterator[Module]:
    """Those that become native code: the module with bounded sizes, and then what finds each of its entry sizes."""
    from lstmc.passes.bounded import bounded

    yield (sized := bounded(module)).module
    for entry in sized.entry_sizes:
        yield from native_modules(entry.finder)
