"""A module's gradient as two programs, for callers that get the cotangents only after the forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

from lstmc.ir import Builder, Function, Kind, Module, Node, Value
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.emitting.scope import parameters_like
from lstmc.ir.graph import reachable
from lstmc.ir.types import is_float
from lstmc.passes.autodiff.reverse_mode import linearize
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.subgraphs import copy_nodes, needed_nodes


class StagedGradient:
    """Everything goes by position. There is a gradient for each `active` input, which must be a float.

    forward:  inputs -> outputs, and any further values that the backward pass reads
    backward: inputs, the results of `forward` at `residuals`, seeds -> gradients
    joint:    inputs, seeds -> gradients. It depends on the inputs directly, so it can be differentiated again.

    The last two take seeds only for the outputs that are `seeded`. Zeros for the others would cost time, and would
    turn an infinite derivative that the loss does not use into NaN.
    """

    def __init__(self, module: Module, active: Sequence[bool]) -> None:
        self._module, self._active = module, active
        self._builder = b = builder_for(module)
        self._inputs = parameters_like(b, module.main)
        self._outputs, self._pullback = linearize(b, module.main, self._inputs, active)
        read, _ = self._reverse([is_float(output.dtype) for output in self._outputs])
        self._saved = _residuals(read, self._inputs, self._outputs)
        results = [*self._outputs, *(value for value in self._saved if value not in self._outputs)]
        place = {value: index for index, value in enumerate(results)}
        self.forward, self.residuals = _module(b, results), [place[value] for value in self._saved]

    def backward(self, seeded: Sequence[bool]) -> Module:
        return self._with_seeds([*self._inputs, *self._saved], seeded)

    def joint(self, seeded: Sequence[bool]) -> Module:
        return self._with_seeds(self._inputs, seeded)

    def _reverse(self, seeded: Sequence[bool]) -> tuple[list[Value], Function]:
        """The forward values that the reverse pass reads, and that pass as a function of them and the seeds."""
        later = self._builder.nested()
        seeds = [later.input("", y.type) if wanted else None for y, wanted in zip(self._outputs, seeded, strict=True)]
        found = compress(zip(self._inputs, self._pullback(later, seeds), strict=True), self._active)
        reverse = later.function([gradient or later.zeros(x.type) for x, gradient in found])
        return list(later.captured), reverse

    def _with_seeds(self, given: Sequence[Value], seeded: Sequence[bool]) -> Module:
        read, reverse = self._reverse(seeded)
        b = builder_for(self._module)
        values = dict(zip(given, _inputs(b, "saved", given), strict=False))
        seeds = _inputs(b, "seed", list(compress(self._outputs, seeded)))
        copy_nodes(b, needed_nodes(self._builder.function(read), read, values), values)
        return _module(b, b.inline(reverse, [*(values[value] for value in read), *seeds]))


def _residuals(read: Sequence[Value], inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
    """What to keep so that all that is `read` can be had again for free: a view is redone, not copied out."""

    def redone_by(x: Value) -> Node | None:
        is_free = x.producer and x.producer.op.kind in (Kind.VIEW, Kind.SOURCE) and x not in outputs
        return x.producer if is_free else None

    needed, given = reachable(read, lambda x: node.operands if (node := redone_by(x)) else ()), set(inputs)
    return [x for x in needed if x not in given and not redone_by(x)]


def _inputs(b: Builder, stem: str, like: Sequence[Value]) -> list[Value]:
    return [b.input(f"{stem}{index}", value.type) for index, value in enumerate(like)]


def _module(b: Builder, results: Sequence[Value]) -> Module:
    return dce(b.module({f"output{index}": result for index, result in enumerate(results)}))
