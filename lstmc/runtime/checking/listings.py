"""A module on its way through the compiler, for showing to a reader."""

from __future__ import annotations

from lstmc.ir import Module
from lstmc.passes.pipeline import conversion, default_pipeline
from lstmc.passes.placement import arranged, split
from lstmc.passes.runner import Stage, stages
from lstmc.runtime.options import Options


def history(
    module: Module, passes: str | None, precision: str | None, accumulate: str | None, *, optimize: bool
) -> list[Stage]:
    """The source, then the module after each of `passes`, then after the compiler's own or the precision alone."""
    Options.checked(precision=precision, accumulate=accumulate, threads=None, backend="llvm")
    leading, placed = split(passes)
    if optimize:
        steps = [*leading, *arranged(default_pipeline(precision, accumulate), placed)]
    else:
        steps = [*leading, *placed, *conversion(precision, accumulate)]  # in which a place is refused
    return [Stage("source", module, 0.0), *stages(module, steps, verify=bool(passes))]
