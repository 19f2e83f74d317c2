"""Finds the first wrong value in native code, by compiling the module again with every kernel's results as outputs."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lstmc.backend.plan.kernels import Kernel, Map, kernels_in
from lstmc.backend.plan.printer import describe
from lstmc.backend.plan.views import Space
from lstmc.compiler.compilation import compile_module
from lstmc.compiler.options import Options
from lstmc.compiler.pipeline import Lowered, plan_for
from lstmc.errors import Error
from lstmc.ir import Builder, Function, Kind, Module, Node, Value, ops
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.emitting.scope import parameters_like
from lstmc.ir.types import Array
from lstmc.workbench.verify.comparison import Tolerance, absolute_errors, compare
from lstmc.workbench.verify.divergence import definition
from lstmc.workbench.verify.reference import Reference
from lstmc.workbench.verify.sensitivity import error_bounds

_HIDDEN = (
    "none differs once every value is stored, so the fault is in how kernels share memory or divide their work; "
    "`lstmc reduce` can narrow it down"
)


class _Probe(NamedTuple):
    """A value with an axis for each loop around it. `path` has those loops and its producer, each with its position."""

    original: Value
    stacked: Value
    path: tuple[tuple[int, Node], ...]


def first_native_divergence(optimized: Module, reference: Reference, tolerance: Tolerance, options: Options) -> str:
    """Describes the earliest value that the native code gets wrong, on the inputs of `reference`."""
    with contextlib.suppress(Error, MemoryError):  # all the steps of all the values may be too much to hold
        b = builder_for(optimized)
        results, probes = _with_probes(b, optimized.main)
        named = {f"{''.join(optimized.output_names)}.{index}": probe for index, probe in enumerate(probes)}
        instrumented = b.module({name: probe.stacked for name, probe in named.items()} | optimized.named(results))
        expected = reference.rerun(instrumented)
        found = reference.rerun(instrumented, compile_module(instrumented, replace(options, optimizes=False))).outputs
        differences = compare(found, expected.outputs, tolerance, error_bounds(expected))
        wrong = {
            name: _first_wrong(probe, found[name], expected.outputs[name], tolerance, bool(reference.carry))
            for name, probe in named.items()
            if differences[name].problem
        }
        if not wrong:
            return "" if any(x.problem for x in differences.values()) else _HIDDEN
        name = min(wrong, key=lambda name: wrong[name][0])
        kernel = _writer(instrumented, options, name)
        where = [f"in the kernel {describe(kernel)}"] if kernel else []
        return ", ".join([definition(optimized, named[name].original), *where, *wrong[name][1]])
    return ""


def _with_probes(b: Builder, function: Function) -> tuple[list[Value], list[_Probe]]:
    values = dict(zip(function.params, parameters_like(b, function), strict=True))
    probes: list[_Probe] = []
    for position, node in enumerate(function.nodes):
        body, inner_probes = {}, list[_Probe]()
        if node.body and node.op in ops.LOOPS:
            inner = b.detached()
            returned, inner_probes = _with_probes(inner, node.body)
            # A value whose size differs from step to step cannot be stacked.
            inner_probes = [x for x in inner_probes if node.body.found.keys().isdisjoint(x.stacked.type.symbols)]
            body["body"] = inner.function([*returned, *(probe.stacked for probe in inner_probes)])
        results = b.copy(node, [values[x] for x in node.operands], **body)
        values.update(zip(node.results, results, strict=False))
        stacks = zip(inner_probes, results[len(node.results) :], strict=True)
        probes += [_Probe(probe.original, stack, ((position, node), *probe.path)) for probe, stack in stacks]
        if node.op.kind not in (Kind.SOURCE, Kind.VIEW, Kind.CHECK):
            probes += [_Probe(x, values[x], ((position, node),)) for x in node.results]
    return [values[x] for x in function.results], probes


def _first_wrong(
    probe: _Probe, found: Array, expected: Array, tolerance: Tolerance, has_calls: bool
) -> tuple[list[float], list[str]]:
    """Says when the value first goes wrong, both as a key that sorts in the order of execution and in words."""
    loops = [node for _, node in probe.path[:-1]]
    errors = absolute_errors(found, expected)
    with np.errstate(all="ignore"):
        is_wrong = np.isinf(errors) | (errors > tolerance.atol + tolerance.rtol * np.abs(expected.astype(float)))
    is_wrong = np.flip(is_wrong, tuple(axis for axis, loop in enumerate(loops, has_calls) if loop.attrs["reverse"]))
    index = [0] * (not has_calls) + list(map(int, np.unravel_index(np.argmax(is_wrong), is_wrong.shape)))
    # A loop's own results come after all of its steps.
    steps = [*index[1 : 1 + len(loops)], np.inf]
    key = [index[0], *(x for (position, _), step in zip(probe.path, steps, strict=True) for x in (position, step))]
    counts = found.shape[has_calls:]
    words = [f"on step {step + 1} of {count}" for step, count in zip(steps[:-1], counts, strict=False)]
    return key, [*words, *[f"in call {index[0] + 1}"] * has_calls]


def _writer(instrumented: Module, options: Options, output: str) -> Kernel | None:
    """The kernel that computes an output, behind any that only copy it there."""
    slot = len(instrumented.inputs) + instrumented.output_names.index(output)
    kernels = list(kernels_in(plan_for(Lowered(instrumented), options).steps))
    writers = (k for k in kernels if any(x.buffer.space is Space.OUTPUT and x.buffer.slot == slot for x in k.writes))
    kernel = next(writers, None)
    while type(kernel) is Map and not kernel.formula.operations and kernel.reads:
        kernels = kernels[: next(index for index, other in enumerate(kernels) if other is kernel)]
        earlier = [k for k in kernels if any(x.buffer is kernel.reads[0].buffer for x in k.writes)]
        if not earlier:
            break
        kernel = earlier[-1]
    return kernel
