"""What the exported functions and their header must agree on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lstmc.backend.plan.planner import Plan
from lstmc.ir import TensorType
from lstmc.ir.calling.pacing import Pacing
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
    "workspace": "The workspace or a stream's state is a null pointer, or the state is not aligned to 8 bytes.",
}
_CAUSES_SHOWN = 4


class Parameters(NamedTuple):
    """The names of what a stream's function takes after its state."""

    dimensions: Sequence[str] = ()
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()


@dataclass(frozen=True)
class Interface:
    variants: Sequence[Plan]  # of one module, from the least able CPU. They have the same `weights`
    prefix: str  # a C identifier
    carry: Mapping[str, str]
    bounded: Bounded | None = None
    pacing: Pacing | None = None
    updated: Sequence[str] = ()  # the inputs that the plan overwrites: the states of a pool, which are not in `carry`
    constants: Mapping[str, bool] = field(default_factory=dict)  # inputs that the C function supplies itself
    whole_strides: Interface | None = None  # see `passes.streaming.Block`

    @property
    def plan(self) -> Plan:
        return self.variants[0]

    @property
    def streams(self) -> bool:
        return bool(self.carry or self.pacing) and not self.updated

    @property
    def waits(self) -> bool:
        return bool(self.pacing and self.pacing.end)

    @property
    def for_run(self) -> Interface:
        """That of `NAME_run`, which has neither an end nor counts if the stream waits only to fill its strides."""
        return self.whole_strides or self

    @property
    def step_parameters(self) -> Parameters:
        """A step takes the dimensions that may change from one call to the next."""
        module, pacing = self.plan.module, self.pacing
        settled = {symbol for name in self.carry for symbol in module.inputs[name].symbols}
        return Parameters(
            [name for name in module.symbols if (name == pacing.along if pacing else name not in settled)],
            [name for name in self.inputs if name not in (*self.carry, pacing and pacing.end)],
            [name for name in module.outputs if name not in self.carry.values()],
        )

    @property
    def flush_parameters(self) -> Parameters:
        step, pacing = self.step_parameters, self.pacing
        if not pacing or not pacing.end:
            return Parameters()
        return step._replace(inputs=[name for name in step.inputs if name not in pacing.inputs])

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
