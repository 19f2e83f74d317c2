"""What the exported functions and their header must agree on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from lstmc.backend.plan.planner import Plan
from lstmc.ir import TensorType
from lstmc.ir.ops.control import ERROR_CODES
from lstmc.ir.shapes.dims import Dim
from lstmc.passes.batching.pooling import Pooling
from lstmc.passes.bounded import Bounded

# Programs are compiled against these numbers, so they never change. A failed `check` gives the one for its code.
STATUSES = {**ERROR_CODES, "workspace": 5}


@dataclass(frozen=True)
class Interface:
    plan: Plan
    prefix: str  # a C identifier
    carry: Mapping[str, str]
    pooling: Pooling | None = None  # its states are not in `carry`, since the plan itself stores them
    bounded: Bounded | None = None

    @property
    def inputs(self) -> dict[str, TensorType]:
        """Those that the caller passes. An entry size comes as a dimension alone."""
        empty = [entry.name for entry in self.bounded.entry_sizes] if self.bounded else []
        return {name: tensor for name, tensor in self.plan.module.inputs.items() if name not in empty}

    @property
    def carried_sizes(self) -> list[tuple[Dim, Dim]]:
        """Sizes of a state and of its successor that only a call can show to be equal."""
        inputs, outputs = self.plan.module.inputs, self.plan.module.outputs
        shapes = (zip(inputs[name].shape, outputs[source].shape, strict=True) for name, source in self.carry.items())
        return list(dict.fromkeys((old, new) for pairs in shapes for old, new in pairs if old != new))
