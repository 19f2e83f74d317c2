"""The interpreter in the role of an executor, for `backend="interpreter"`."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from lstmc.ir import Module
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.calling.signature import shape_at
from lstmc.ir.types import Array
from lstmc.runtime.executor import Executor


class InterpretingExecutor(Executor):
    """`aliases` maps inputs to the outputs that overwrite them."""

    def __init__(self, module: Module, aliases: Mapping[str, str]) -> None:
        self._module, self._aliases = module, aliases
        types = (result.type for node in module.walk() for result in node.results)
        symbolic = dict.fromkeys(tensor for tensor in types if not tensor.is_static)
        self._symbolic_types = [x for x in symbolic if module.found.keys().isdisjoint(x.symbols)]

    def execute(self, inputs: Mapping[str, Array], sizes: Mapping[str, int]) -> dict[str, Array]:
        module, evaluator = self._module, Evaluator(sizes, constraints=self._module.constraints)
        for tensor in self._symbolic_types:
            shape_at(tensor, sizes)  # refuses a size over the limit before anything is allocated
        results = evaluator.function(module.main, [inputs[name] for name in module.inputs])
        outputs = {name: np.array(x, order="C") for name, x in zip(module.output_names, results, strict=True)}
        for name, output in self._aliases.items():
            inputs[name][...] = outputs.pop(output)
        return outputs
