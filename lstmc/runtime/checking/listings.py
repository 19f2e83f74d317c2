"""A module on its way through the compiler, for showing to a reader."""

from __future__ import annotations

from lstmc.ir import Module
from lstmc.passes.pipeline import conversion, default_pipeline
from lstmc.passes.runner import Stage, stages
from lstmc.runtime.options import Options


def history(
    module: Module, passes: str | None, precision: str | None, accumulate: str | None, *, optimize: bool
) -> list[Stage]:
    """The source, then the module after each of `passes`, then after the compiler's own or the precision alone."""
    Options.checked(precision=precision, accumulate=accumulate, threads=None, backend="llvm")
    own = (default_pipeline if optimize else conversion)(precision, accumulate)
    return [Stage("source", module, 0.0), *stages(module, [passes or "", *own], verify=bool(passes))]
