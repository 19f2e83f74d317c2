"""A module's gradient as two programs, for callers that get the cotangents only after the forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lstmc.ir import Builder, Function, Kind, Module, Value
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.emitting.scope import parameters_like
from lstmc.ir.types import is_float
from lstmc.passes.autodiff.reverse_mode import linearize
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.loops.loop import copy_nodes, needed_nodes


@dataclass(frozen=True)
class StagedGradient:
    """Everything goes by position. There is a seed for each output, and a gradient for each active input.

    forward:  inputs -> outputs, and any further values that the backward pass reads
    backward: inputs, the results of `forward` at `residuals`, seeds -> gradients
    joint:    inputs, seeds -> gradients. It depends on the inputs directly, so it can be differentiated again.
    """

    forward: Module
    residuals: Sequence[int]
    backward: Module
    joint: Module


def stage_gradient(module: Module, active: Sequence[bool]) -> StagedGradient:
    """The `active` inputs must be floats. The seed of an output that is not is ignored."""
    b = builder_for(module)
    inputs = parameters_like(b, module.main)
    outputs, pullback = linearize(b, module.main, inputs, active)
    later = b.nested()
    seeds = [later.input("", output.type) for output in outputs]
    found = pullback(later, [seed if is_float(seed.dtype) else None for seed in seeds])
    gradients = [g or later.zeros(x.type) for x, g, wanted in zip(inputs, found, active, strict=True) if wanted]
    reverse = later.function(gradients)
    residuals = _residuals(later.captured, inputs, outputs)
    forward = b.function([*outputs, *(value for value in residuals if value not in outputs)])
    place = {value: index for index, value in enumerate(forward.results)}

    def with_seeds(given: Sequence[Value]) -> Module:
        b = builder_for(module)
        values = dict(zip(given, _inputs(b, "saved", given), strict=False))
        seeds = _inputs(b, "seed", outputs)
        copy_nodes(b, needed_nodes(forward, later.captured, values), values)
        return _module(b, b.inline(reverse, [*(values[value] for value in later.captured), *seeds]))

    places = [place[value] for value in residuals]
    return StagedGradient(_as_module(module, forward), places, with_seeds([*inputs, *residuals]), with_seeds(inputs))


def _residuals(read: Sequence[Value], inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
    """What to keep so that all that is `read` can be had again for free: a view is redone, not copied out."""
    residuals, known, pending = [], set(inputs), list(read)
    while pending:
        value = pending.pop()
        if value not in known:
            known.add(value)
            if value.producer and value.producer.op.kind in (Kind.VIEW, Kind.SOURCE) and value not in outputs:
                pending += value.producer.operands
            else:
                residuals.append(value)
    return residuals


def _inputs(b: Builder, stem: str, like: Sequence[Value]) -> list[Value]:
    return [b.input(f"{stem}{index}", value.type) for index, value in enumerate(like)]


def _module(b: Builder, results: Sequence[Value]) -> Module:
    return dce(b.module({f"output{index}": result for index, result in enumerate(results)}))


def _as_module(source: Module, function: Function) -> Module:
    b = builder_for(source)
    return _module(b, b.inline(function, parameters_like(b, function)))
