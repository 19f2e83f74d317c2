"""Measures how the error of a precision grows over time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lstmc.compiler.options import Options
from lstmc.ir import Function, Module, ops
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.types import Array, as_dtype, is_float
from lstmc.passes.cleanup.dce import prune
from lstmc.passes.pipeline import conversion
from lstmc.passes.products.weights import with_plain_weights
from lstmc.passes.runner import run
from lstmc.workbench.verify.comparison import absolute_errors
from lstmc.workbench.verify.divergence import evaluated
from lstmc.workbench.verify.reference import Reference


def drift(source: Reference, last: Reference, options: Options) -> dict[str, list[float]]:
    """Measures the largest error of each call of a recording, or else of each step of a converted module's loops."""
    if source.carry:
        return {
            name: [float(call.max(initial=0)) for call in absolute_errors(last.outputs[name], expected)]
            for name, expected in source.outputs.items()
            if name not in source.carry.values() and name in last.outputs and last.outputs[name].shape == expected.shape
        }
    if options.precision is None:
        return {}
    # A cell that an exporter wrote out step by step has no steps to speak of until it is a loop again.
    looped = source.module if source.module.main.depth else run(source.module, "reroll")
    # The two runs must have the same loops, so the exact one is tidied first as the conversion would tidy it.
    is_quantizing = not is_float(as_dtype(options.precision))
    exact = with_plain_weights(looped) if is_quantizing else prune(looped, keep_call_results=True)
    converted = run(looped if is_quantizing else exact, conversion(options.precision, options.accumulate)[-1])
    return _drift_over_steps(exact, converted, source.inputs)


@dataclass(frozen=True)
class _StepRecorder(Evaluator):
    steps: list[tuple[Function, list[Array]]] = field(default_factory=list)

    def function(self, function: Function, arguments: Sequence[Array]) -> list[Array]:
        results = super().function(function, arguments)
        self.steps.append((function, results))
        return results


def _drift_over_steps(exact: Module, converted: Module, inputs: Mapping[str, Any]) -> dict[str, list[float]]:
    """For each loop, and each function called repeatedly, the largest error in what it returns at each step.

    The converted module may run further bodies, as int16 does for long sums. Their result shapes tell them apart.
    """
    expected_steps, found_steps = (evaluated(_StepRecorder, module, inputs).steps for module in (exact, converted))
    errors: dict[Function, list[float]] = defaultdict(list)
    remaining = (results for _, results in found_steps)
    for function, expected in expected_steps:
        shapes = [x.shape for x in expected]
        if found := next((results for results in remaining if [x.shape for x in results] == shapes), None):
            pairs = [(a, b) for a, b in zip(found, expected, strict=True) if is_float(b.dtype)]
            errors[function].append(max((float(absolute_errors(*x).max(initial=0)) for x in pairs), default=0.0))
    labelled: dict[str, list[float]] = {}
    for body, node in {node.body: node for node in exact.walk() if node.body}.items():
        if len(errors[body]) > 1 and node.op is not ops.FUSED:
            label = f"calls to @{body.name}" if node.op is ops.CALL else node.origin or "loop"
            label += " (reverse)" * node.attrs.get("reverse", False)
            labelled[f"{label} #{len(labelled) + 1}" if label in labelled else label] = errors[body]
    return labelled
