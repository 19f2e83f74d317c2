"""What the exported functions and their header must agree on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lstmc.backend.plan.planner import Plan
from lstmc.ir import TensorType
from lstmc.ir.ops.control import ERROR_CODES
from lstmc.ir.shapes.dims import Dim
from lstmc.passes.bounded import Bounded

# Programs are compiled against these numbers, so they never change. A failed `check` gives the one for its code.
STATUSES = {**ERROR_CODES, "workspace": 5}
CPU_STATUS = 6
MEANINGS = {
    "size": "The model does not take these dimensions.",
    "length": "A sequence length is below zero or above the number of steps.",
    "index": "An index is out of range.",
    "condition": "Some other condition on the inputs is false.",
    "workspace": "The workspace is a null pointer.",
}
_CAUSES_SHOWN = 4


@dataclass(frozen=True)
class Interface:
    variants: Sequence[Plan]  # of one module, from the least able CPU. They have the same `weights`
    prefix: str  # a C identifier
    carry: Mapping[str, str]
    bounded: Bounded | None = None
    along: str | None = None
    updated: Sequence[str] = ()  # the inputs that the plan overwrites: the states of a pool, which are not in `carry`
    constants: Mapping[str, bool] = field(default_factory=dict)  # inputs that the C function supplies itself

    @property
    def plan(self) -> Plan:
        return self.variants[0]

    @property
    def streams(self) -> bool:
        return bool(self.carry or self.along)

    @property
    def conditions(self) -> list[str]:
        return [*map(str, self.plan.module.entry_constraints), *(f"{old} == {new}" for old, new in self.carried_sizes)]

    def causes(self, code: str) -> list[str]:
        """The first few failures that give a status."""
        return list(dict.fromkeys(x.message for x in self.plan.failures if x.code == code))[:_CAUSES_SHOWN]

    @property
    def inputs(self) -> dict[str, TensorType]:
        """Those that the caller passes. An entry size comes as a dimension alone."""
        empty = [entry.name for entry in self.bounded.entry_sizes] if self.bounded else []
        return {
            name: tensor for name, tensor in self.plan.module.inputs.items() if name not in (*empty, *self.constants)
        }

    @property
    def carried_sizes(self) -> list[tuple[Dim, Dim]]:
        """Sizes of a state and of its successor that only a call can show to be equal."""
        inputs, outputs = self.plan.module.inputs, self.plan.module.outputs
        shapes = (zip(inputs[name].shape, outputs[source].shape, strict=True) for name, source in self.carry.items())
        return list(dict.fromkeys((old, new) for pairs in shapes for old, new in pairs if old != new))
