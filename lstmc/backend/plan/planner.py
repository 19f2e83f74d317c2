"""From an optimised module to its plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lstmc.backend.plan.aliases import deferred_stores, without_aliased
from lstmc.backend.plan.block import Block
from lstmc.backend.plan.denormals import flushing_where_harmless
from lstmc.backend.plan.dots import BFLOAT_DOT
from lstmc.backend.plan.kernels import Kernel, Map, Product, Step, kernels_in, map_kernels
from lstmc.backend.plan.lowering import CheckFailure, Lowering
from lstmc.backend.plan.memory import Slot, Weights, assign_slots
from lstmc.backend.plan.parallel import parallelize
from lstmc.backend.plan.rolling import roll, without_stacked_inputs
from lstmc.backend.plan.schedule import schedule
from lstmc.backend.plan.views import Buffer, Space, View
from lstmc.backend.target import BFLOAT_DOT_FEATURE, BYTE_DOT_FEATURES, Target
from lstmc.ir import Module, TensorType
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.passes.carried import resolve_carried
from lstmc.support.concurrency import cached_property

# Strides, offsets and amounts of work multiply a module's sizes together, so they are far longer than any of those.
# This decorates each function that computes them.
with_long_sizes = dims.longer_sizes(100)


@dataclass(frozen=True)
class Plan:
    module: Module
    target: Target
    steps: tuple[Step, ...]
    weights: Weights
    slots: list[Slot]
    failures: list[CheckFailure]  # a call that returns n > 0 has failed with failures[n - 1]

    def name_of(self, kernel: Kernel) -> str:
        """A kernel's name in the printed plan, the profile and the code. Steps that share their code share a name."""
        return self._names[kernel.detached()]

    @cached_property
    def _names(self) -> dict[Kernel, str]:
        distinct = dict.fromkeys(kernel.detached() for kernel in kernels_in(self.steps))
        return {kernel: f"{kernel.kind}{number}" for number, kernel in enumerate(distinct)}

    @property
    def writes_inputs(self) -> bool:
        written = (view.buffer for kernel in kernels_in(self.steps) for view in kernel.writes)
        return any(buffer.space is Space.INPUT for each in written for buffer in (each, *each.choices))

    @property
    def derived_sizes(self) -> list[Dim]:
        """The axes of inputs and outputs that are expressions, such as `T-2`."""
        main = self.module.main
        sizes = (dim for value in (*main.params, *main.results) for dim in value.shape if not isinstance(dim, int))
        return [dim for dim in dict.fromkeys(sizes) if dim not in self.module.symbols]


@with_long_sizes
def make_plan(
    module: Module,
    target: Target,
    *,
    threads: int = 1,
    aliases: Mapping[str, str] = {},
    keep_denormals: bool = False,
    keep_bfloat16_denormals: bool = False,
) -> Plan:
    """`module` must come from the default pipeline: no calls, and fused groups as `fuse` makes them.

    `aliases` maps inputs to the outputs that overwrite them. The plan's own module lacks those outputs.
    `keep_bfloat16_denormals` rules out the instruction for bfloat16 products, which flushes even where that does harm.
    """

    def external(space: Space, tensors: Mapping[str, TensorType], first_slot: int) -> dict[str, View]:
        numbered = enumerate(tensors.items(), first_slot)
        return {name: Buffer(space, x.dtype, x.size, slot).whole(x.shape) for slot, (name, x) in numbered}

    if keep_denormals or keep_bfloat16_denormals:
        target = replace(target, features=target.features - {BFLOAT_DOT_FEATURE})
    whole = resolve_carried(module)  # unless a stream has answered already, it is for single calls
    module, lowering, block = without_aliased(whole, aliases), Lowering(target, whole), Block()
    inputs = external(Space.INPUT, module.inputs, 0)
    outputs = external(Space.OUTPUT, module.outputs, len(inputs))
    main, staged, stores = deferred_stores(whole, aliases, inputs)
    lowering.function(main, list(inputs.values()), [*outputs.values(), *staged], block)
    needed = _without_unread_stores([*block.steps, *stores])
    if not keep_denormals and not target.has_quick_denormal_fma:
        needed = flushing_where_harmless(needed)
    divided = parallelize(needed, target, threads) if threads > 1 else needed
    # Rolling hides which input or output a kernel touches, so it follows all that looks for dependences.
    steps = schedule(roll(without_stacked_inputs(divided)), target, threads)
    target = _with_features_used(target, steps)
    return Plan(module, target, steps, Weights.of(steps), assign_slots(steps, whole.found), lowering.failures)


def _with_features_used(target: Target, steps: Sequence[Step]) -> Target:
    """Without the instructions for products that the plan does not use, so that it runs on more CPUs."""
    dots = {kernel.dot for kernel in kernels_in(steps) if isinstance(kernel, Product)}
    if BFLOAT_DOT in dots:
        return target
    has_integers = any(dot.depth > 1 for dot in dots)
    unused = {BFLOAT_DOT_FEATURE, *(() if has_integers else BYTE_DOT_FEATURES)}
    return replace(target, features=target.features - unused)


def _without_unread_stores(steps: Sequence[Step]) -> Sequence[Step]:
    """A map that also stores its result in the form that a product reads may have no reader left for the first."""
    read = {view.buffer for kernel in kernels_in(steps) for view in kernel.reads}

    def trimmed(kernel: Kernel) -> Kernel:
        kept = [n for n, view in enumerate(kernel.writes) if view.buffer in read or view.buffer.space is Space.OUTPUT]
        if type(kernel) is not Map or len(kept) in (0, len(kernel.writes)):
            return kernel
        formula = replace(kernel.formula, results=tuple(kernel.formula.results[n] for n in kept))
        return replace(kernel, writes=tuple(kernel.writes[n] for n in kept), formula=formula)

    return map_kernels(steps, trimmed)
