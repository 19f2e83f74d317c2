"""A model to examine: how to load it, how to compile it, and whether it runs as a stream."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from lstmc.compiler.compilation import compile_cached
from lstmc.compiler.loading import Shapes, growing_shapes, load_block, with_variables
from lstmc.compiler.options import Options
from lstmc.compiler.pipeline import optimize
from lstmc.compiler.selection import with_passes
from lstmc.ir import Module
from lstmc.ir.module import Stateful
from lstmc.ir.types import Array
from lstmc.passes import run
from lstmc.passes.placement import split
from lstmc.passes.specialize import specialize
from lstmc.passes.streaming import Block
from lstmc.runtime.model import Model


@dataclass(frozen=True)
class Source:
    """Nothing is loaded until it is asked for.

    load: gives the module for some shapes. A stream needs it for others than `shapes`.
    passes: the user's, which run first or at their places in the pipeline.
    given_carry, along, stateful: as `carry`, `along` and `stateful` are for `Model.stream`.
    """

    title: str
    load: Callable[[Shapes], Module]
    options: Options
    passes: str | None = None
    seed: int = 0
    shapes: Shapes = field(default_factory=dict)
    given_carry: Mapping[str, str] = field(default_factory=dict)
    along: str | None = None
    stateful: bool | None = None

    @cached_property
    def block(self) -> Block | None:
        return None if self.along is None else load_block(self.load, self.shapes, self.along, self.given_carry)

    @cached_property
    def _call(self) -> Stateful:
        if not self.block:
            return with_variables(self.load(self.shapes), self.given_carry, stateful=self.stateful)
        block = self.block.whole_strides or self.block
        goes_on = {block.pacing.end: False} if block.pacing.end else {}
        return Stateful(specialize(block.module, constants=goes_on), block.carry)

    @property
    def loaded(self) -> Module:
        """The module before `passes`. With `along`, it is that of one block of a sequence that goes on."""
        return self._call.module

    @property
    def carry(self) -> Mapping[str, str]:
        """The carry that was given, with the model's variables and the state that `along` derives."""
        return self._call.carry

    @cached_property
    def module(self) -> Module:
        """The module after those of `passes` that come before the compiler's own."""
        return run(self.loaded, split(self.passes)[0])

    @cached_property
    def whole(self) -> Source:
        """The same source for whole sequences, without `along`."""
        return replace(self, along=None, shapes=growing_shapes(self.load, self.shapes, self.along or ""))

    @property
    def placed_options(self) -> Options:
        """The options with those of `passes` that have a place in the pipeline."""
        return with_passes(self.options, split(self.passes)[1])

    def compile(self, backend: str = "llvm") -> Model:
        return compile_cached(self.module, replace(self.placed_options, backend=backend))

    def optimized(self) -> Module | Block:
        """What an export takes. That makes code for its own target, so none is made for this process."""

        def optimized(module: Module) -> Module:
            return optimize(run(module, split(self.passes)[0]), self.placed_options)

        return self.block.map(optimized) if self.block else optimized(self.loaded)

    @property
    def fed(self) -> list[str]:
        """The inputs that are not carried."""
        return [name for name in self.loaded.inputs if name not in self.carry]

    def is_one_block(self, inputs: Mapping[str, Array]) -> bool:
        """Whether the inputs of a stream with `along` lack the axis that counts calls."""
        ranks = (inputs[name].ndim == self.loaded.inputs[name].rank for name in self.fed if name in inputs)
        return bool(self.along and self.carry) and all(ranks)

    def as_recording(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Makes one block a recording of one call."""
        counted = self.fed if self.is_one_block(inputs) else ()
        return {name: x[None] if name in counted else x for name, x in inputs.items()}
