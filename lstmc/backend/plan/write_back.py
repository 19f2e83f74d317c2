"""A pool's new states go straight into the rows of its inputs, so a call's cost does not grow with the pool."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from lstmc.backend.plan.kernels import Scatter
from lstmc.backend.plan.lowering import indexed
from lstmc.backend.plan.views import View
from lstmc.ir import Module
from lstmc.passes.batching.pooling import Pooling


def without_states(module: Module, pooling: Pooling) -> Module:
    """The module as callers see it: its new states are outputs no longer."""
    results = zip(module.output_names, module.main.results, strict=True)
    kept = {name: value for name, value in results if name not in pooling.carry.values()}
    return replace(module, main=replace(module.main, results=tuple(kept.values())), output_names=tuple(kept))


def write_back(pooling: Pooling, inputs: Mapping[str, View], outputs: Mapping[str, View]) -> list[Scatter]:
    """They must come after all other steps, which take inputs to be constant, and any of which may fail."""
    kernels = []
    for name, source in pooling.carry.items():
        rows, table, extent, stride = indexed(inputs[name], inputs[pooling.rows], 0)
        reads = rows, outputs[source]
        kernels.append(
            Scatter(reads=reads, writes=(table,), extent=extent, stride=stride, add=False, origin="the pool")
        )
    return [kernel for kernel in kernels if 0 not in kernel.shape]
