"""A module with inputs for it, and the values that they give."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lstmc.ir import Function, Module, Node, Value
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.types import FLOAT64, Array
from lstmc.passes.subgraphs import written_out
from lstmc.support.concurrency import cached_property
from lstmc.workbench.verify.divergence import evaluated

DECIMALS = (0, 1, 2, 4)


@dataclass(frozen=True)
class Recording(Evaluator):
    """`latest` has each value as it last was, and `earliest` each parameter as it first was."""

    earliest: dict[Value, Array] = field(default_factory=dict)
    latest: dict[Value, Array] = field(default_factory=dict)

    def function(self, function: Function, arguments: Sequence[Array]) -> list[Array]:
        for param, argument in zip(function.params, arguments, strict=True):
            self.earliest.setdefault(param, argument)
            self.latest[param] = argument
        return super().function(function, arguments)

    def node(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        results = super().node(node, operands)
        self.latest.update(zip(node.results, results, strict=True))
        return results


@dataclass(frozen=True, eq=False)
class Example:
    module: Module
    inputs: Mapping[str, Array]

    @cached_property
    def recording(self) -> Recording:
        """Raises `Error` if the module refuses the inputs."""
        return evaluated(Recording, self.module, self.inputs)

    @cached_property
    def cost(self) -> tuple[int, ...]:
        """The measures that a reduction lowers, most important first. They cannot fall for ever, so it ends."""
        module, nodes = self.module, sum(copies for _, copies in written_out(self.module))
        arrays = [*self.inputs.values(), *(node.attrs["value"] for node in module.walk() if node.op == "constant")]
        elements = sum(max(x.size, 1) for x in self.recording.latest.values())
        interface = len(module.outputs) + len(module.inputs)
        return nodes, interface, elements, len(module.symbols), sum(map(_digits, arrays))


def _digits(array: Array) -> int:
    """Estimates how many digits it takes to write the array."""
    with np.errstate(all="ignore"):
        x = array.astype(FLOAT64)
        unround = (np.round(x, decimals).astype(array.dtype) != array for decimals in DECIMALS)
        return int(sum(map(np.count_nonzero, (x, x * (x - 1), *unround))))
