"""The outputs of a module on some inputs, with which its rewrites and its native code are compared."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lstmc.backend.interpreter import interpret
from lstmc.compiler.compilation import compile
from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.calling.signature import Signature, name_list, to_numpy
from lstmc.ir.types import Array
from lstmc.runtime.model import Model
from lstmc.workbench.recordings import play
from lstmc.workbench.verify.isolation import note, time_limit
from lstmc.workbench.verify.random_inputs import Distribution, random_inputs, stress_distributions


@dataclass(frozen=True, eq=False)
class Reference:
    """One run of a module. `distribution` is set where the inputs are random ones of a stress test.

    With `carry`, the inputs are a recording, and the outputs hold every call and the final state.
    """

    module: Module
    inputs: Mapping[str, Any]
    carry: Mapping[str, str] = field(default_factory=dict)
    distribution: Distribution | None = None
    outputs: Mapping[str, Array] = field(default_factory=dict)

    def rerun(self, module: Module, native: Model | None = None) -> Reference:
        """Runs another module on the same inputs, in the interpreter unless its `native` code is given."""
        if native:
            note(inputs=self.inputs)
        with time_limit() if native else contextlib.nullcontext():
            if self.carry:
                outputs, state = play(native or compile(module, backend="interpreter"), self.inputs, self.carry)
                outputs |= {self.carry[name]: array for name, array in state.items()}
            else:
                outputs = native.run(self.inputs) if native else interpret(module, self.inputs)
        return replace(self, module=module, outputs=outputs)

    def evaluate(self, make_evaluator: Callable[..., Evaluator]) -> dict[str, Array]:
        """The outputs when each call is run by an evaluator of the caller's choice."""
        fed = [array for name, array in self.inputs.items() if name not in self.carry]
        state, calls = self._initial_state(), []
        for call in range(len(fed[0]) if self.carry and fed else 1):
            arrays, sizes = self._bound(call, state)
            results = make_evaluator(sizes, self.carry.values()).function(self.module.main, list(arrays.values()))
            calls.append(self.module.named(results))
            state = {name: calls[-1][output] for name, output in self.carry.items()}
        stacked = [name for name in self.outputs if self.carry and name not in self.carry.values()]
        return calls[-1] | {name: np.stack([outputs[name] for outputs in calls]) for name in stacked}

    def describe(self, problem: str) -> str:
        """Adds to the description of a problem which random inputs showed it."""
        if not self.distribution:
            return problem
        sizes = ", ".join(f"{name} = {size}" for name, size in self._bound(0, self._initial_state())[1].items())
        return f"{problem}\nthe inputs: {self.distribution.description}" + (f", with {sizes}" if sizes else "")

    def _initial_state(self) -> dict[str, Any]:
        return {name: self.inputs.get(name, np.zeros_like(self.outputs[out])) for name, out in self.carry.items()}

    def _bound(self, call: int, state: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, int]]:
        fed = {name: x[call] if self.carry else x for name, x in self.inputs.items() if name not in state}
        return Signature.of(self.module).bind({**fed, **state})


def references(
    module: Module, inputs: Mapping[str, Any] | None, carry: Mapping[str, str] | None = None, seed: int = 0
) -> list[Reference]:
    """Runs the module on the user's inputs, or else on the default random ones and on those of each stress test."""
    if inputs is not None:
        return [Reference(module, inputs, carry or {}).rerun(module)]
    default = Reference(module, random_inputs(module, seed, carry), carry or {}).rerun(module)
    return [default, *random_references(module, stress_distributions(module), carry, seed)]


def random_references(
    module: Module, distributions: Iterable[Distribution], carry: Mapping[str, str] | None, seed: int
) -> list[Reference]:
    found = []
    for number, distribution in enumerate(distributions, seed + 1):
        with contextlib.suppress(Error):  # the module's own checks or limits rule these inputs out
            inputs = random_inputs(module, number, carry, distribution)
            found.append(Reference(module, inputs, carry or {}, distribution).rerun(module))
    return found


def unchecked_outputs(references: Sequence[Reference]) -> tuple[str, bool]:
    """Returns a sentence on the outputs that were never finite, if any, and whether the whole check is vacuous.

    It is vacuous if no output was ever finite and some were NaN, unless the user passed NaN to see it come out.
    """
    outputs = {name: [x.outputs[name] for x in references] for name in references[0].outputs}
    unchecked = [name for name, arrays in outputs.items() if not any(np.isfinite(x).any() for x in arrays)]
    if not unchecked:
        return "", False
    given = (to_numpy(x, "an input") for x in references[0].inputs.values())
    is_nan = any(np.isnan(x).any() for name in unchecked for x in outputs[name])
    is_vacuous = len(unchecked) == len(outputs) and is_nan and all(np.isfinite(x).all() for x in given)
    if not any(x.size for name in unchecked for x in outputs[name]):
        return f"nothing was compared in {name_list(unchecked)}, for want of elements", False
    return f"nothing finite was compared in {name_list(unchecked)}; pass inputs that give finite outputs", is_vacuous
