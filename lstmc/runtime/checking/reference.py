"""What a module gives on some inputs, as the standard that its rewrites and its native code are held to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lstmc.backend.interpreter import interpret
from lstmc.errors import Error
from lstmc.ir import Module, ops
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.calling.signature import Signature, name_list, to_numpy
from lstmc.ir.types import FLOAT64, Array, DType, is_float
from lstmc.runtime.checking import sensitivity
from lstmc.runtime.checking.comparison import (
    Allowance,
    Difference,
    Tolerance,
    coarsest,
    compare,
    dtypes_in,
    first_problem,
)
from lstmc.runtime.checking.divergence import first_divergent_value
from lstmc.runtime.checking.random_inputs import Draw, further_draws, random_inputs
from lstmc.runtime.compilation import compile
from lstmc.runtime.model import Model
from lstmc.runtime.recordings import play


@dataclass(frozen=True)
class Standard:
    """What a rewrite may lose: the tolerances that the user gave, the types met so far, and whether it quantises."""

    rtol: float | None
    atol: float | None
    dtypes: frozenset[DType]
    int8: bool = False

    @classmethod
    def of(cls, module: Module, rtol: float | None, atol: float | None) -> Standard:
        Tolerance.of((), rtol, atol)  # checks them
        return cls(rtol, atol, frozenset(dtypes_in(module)))

    def after(self, before: Module, after: Module) -> Standard:
        old, new = ([is_float(x.result.dtype) for x in m.walk() if x.op is ops.MATMUL] for m in (before, after))
        int8 = not all(new) and (all(old) or sum(new) < sum(old))
        return replace(self, dtypes=self.dtypes | dtypes_in(after), int8=int8)

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance.of(self.dtypes, self.rtol, self.atol)


class Reference:
    """The interpreter's outputs for one set of inputs. A `draw` marks inputs that were made to be hard.

    With `carry`, the inputs are a recording, and the outputs hold every call and the final state.
    """

    def __init__(
        self, module: Module, inputs: Mapping[str, Any], carry: Mapping[str, str] | None, draw: Draw | None = None
    ) -> None:
        self.module, self.inputs, self.carry, self.draw = module, inputs, carry or {}, draw
        self.expected = self.outputs_of(module)
        self._allowances: dict[tuple[DType, bool], dict[str, Allowance]] = {}

    def outputs_of(self, subject: Module | Model) -> dict[str, Array]:
        if not self.carry:
            return interpret(subject, self.inputs) if isinstance(subject, Module) else subject.run(self.inputs)
        model = compile(subject, backend="interpreter") if isinstance(subject, Module) else subject
        outputs, state = play(model, self.inputs, self.carry)
        return outputs | {self.carry[name]: array for name, array in state.items()}

    def differences(self, found: Mapping[str, Array], standard: Standard) -> dict[str, Difference]:
        """Beyond the tolerance, what rounding alone could do is excused. That is measured only when it is needed.

        On the user's inputs and the usual random ones, the question is also whether a precision is good enough. So
        there a given tolerance stands as it is, and a narrower float type gets its own tolerance and no more.
        """
        differences = compare(found, self.expected, standard.tolerance)
        if not first_problem(differences) or not (self.draw or (standard.rtol is None and standard.atol is None)):
            return differences
        narrowest = coarsest(standard.dtypes) if self.draw else FLOAT64
        if (key := (narrowest, standard.int8)) not in self._allowances:
            self._allowances[key] = sensitivity.allowances(self.run, self.expected, narrowest, int8=standard.int8)
        return compare(found, self.expected, standard.tolerance, self._allowances[key])

    def divergent_value(self, before: Module, after: Module, output: str, standard: Standard) -> str:
        """Where a wrong output starts to go wrong. Quantising changes every value, so then none stands out."""
        if self.carry or standard.int8:
            return ""
        return first_divergent_value(before, after, self.inputs, output, standard.tolerance.rtol / 10)

    def explained(self, problem: str) -> str:
        if not self.draw:
            return problem
        sizes = ", ".join(f"{name} = {size}" for name, size in self._bound(0, self._initial_state())[1].items())
        return f"{problem}\nthe inputs: {self.draw.description}" + (f", with {sizes}" if sizes else "")

    def run(self, make: Callable[..., Evaluator]) -> dict[str, Array]:
        fed = [array for name, array in self.inputs.items() if name not in self.carry]
        state, calls = self._initial_state(), []
        for call in range(len(fed[0]) if self.carry and fed else 1):
            arrays, sizes = self._bound(call, state)
            results = make(sizes, self.carry.values()).function(self.module.main, list(arrays.values()))
            calls.append(dict(zip(self.module.output_names, results, strict=True)))
            state = {name: calls[-1][output] for name, output in self.carry.items()}
        stacked = [name for name in self.expected if self.carry and name not in self.carry.values()]
        return calls[-1] | {name: np.stack([outputs[name] for outputs in calls]) for name in stacked}

    def _initial_state(self) -> dict[str, Any]:
        return {name: self.inputs.get(name, np.zeros_like(self.expected[out])) for name, out in self.carry.items()}

    def _bound(self, call: int, state: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, int]]:
        fed = {name: x[call] if self.carry else x for name, x in self.inputs.items() if name not in state}
        return Signature.of(self.module).bind({**fed, **state})


def references(
    module: Module, inputs: Mapping[str, Any] | None, carry: Mapping[str, str] | None = None, seed: int = 0
) -> list[Reference]:
    """For the user's inputs alone, or else for the usual random ones and each further draw that the module takes."""
    if inputs is not None:
        return [Reference(module, inputs, carry)]
    usual = Reference(module, random_inputs(module, seed, carry), carry)
    return [usual, *drawn_references(module, further_draws(module), carry, seed)]


def drawn_references(
    module: Module, draws: Iterable[Draw], carry: Mapping[str, str] | None, seed: int
) -> list[Reference]:
    found = []
    for number, draw in enumerate(draws, seed + 1):
        with contextlib.suppress(Error):  # the module's own checks or limits rule it out
            found.append(Reference(module, random_inputs(module, number, carry, draw), carry, draw))
    return found


def blind_spot(references: Sequence[Reference]) -> tuple[str, bool]:
    """A sentence on the outputs that were never finite, if there are any, and whether that voids the whole check.

    It does if no output was ever finite and some were NaN, unless the user passed NaN to see it come out.
    """
    outputs = {name: [x.expected[name] for x in references] for name in references[0].expected}
    blind = [name for name, arrays in outputs.items() if not any(np.isfinite(x).any() for x in arrays)]
    if not blind:
        return "", False
    given = (to_numpy(x, "an input") for x in references[0].inputs.values())
    is_nan = any(np.isnan(x).any() for name in blind for x in outputs[name])
    is_void = len(blind) == len(outputs) and is_nan and all(np.isfinite(x).all() for x in given)
    if not any(x.size for name in blind for x in outputs[name]):
        return f"nothing was compared in {name_list(blind)}, for want of elements", False
    return f"nothing finite was compared in {name_list(blind)}; pass inputs that give finite outputs", is_void
