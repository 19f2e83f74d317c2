"""Measures what each pass buys, by compiling without it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from lstmc.compiler.compilation import compile_module
from lstmc.compiler.options import Options
from lstmc.compiler.pipeline import optimize
from lstmc.compiler.selection import optional_passes
from lstmc.errors import Error
from lstmc.ir.types import Array
from lstmc.passes.cleanup.dce import dce
from lstmc.runtime.model import Model
from lstmc.workbench.bench.benchmarking import call_seconds
from lstmc.workbench.bench.timing import timed

# The two models take turns, so that a change in the machine's load meets both.
_TURNS = 4


@dataclass(frozen=True)
class Gain:
    """The model without one pass. `slowdown` is its time over the whole pipeline's, and `note` says why it has none."""

    name: str
    seconds: float | None = None
    slowdown: float | None = None
    compile_seconds: float | None = None
    note: str = ""


def pass_gains(
    model: Model, options: Options, inputs: Mapping[str, Array], carry: Mapping[str, str], seconds: float
) -> Iterator[Gain]:
    """`model` was compiled with `options`. Each pass that makes a difference to it is timed for about `seconds`."""
    optimized = dce(model.optimized)

    def gain(name: str) -> Gain:
        without = replace(options, skip=(*options.skip, name))
        if dce(optimize(model.module, without)) == optimized:
            return Gain(name, note="the same code")
        other, compile_seconds = timed(lambda: compile_module(model.module, without))
        share = seconds / _TURNS / 2
        turns = [[call_seconds(x, inputs, carry, share) for x in (model, other)] for _ in range(_TURNS)]
        before, after = map(min, zip(*turns, strict=True))
        return Gain(name, after, after / before, compile_seconds)

    for name in optional_passes(options):
        try:
            yield gain(name)
        except Error as error:
            yield Gain(name, note=f"refused: {error}")
