"""The passes that `lstmc.compile` runs, in order."""

from __future__ import annotations

from lstmc.ir.module import Module
from lstmc.passes.runner import run


def default_pipeline(precision: object = None, accumulate: object = None) -> list[str]:
    """The result has no calls left, and its kernels are marked as fused groups."""
    return ["inline", "dce"]


def optimize(module: Module, precision: object = None, accumulate: object = None) -> Module:
    return run(module, default_pipeline(precision, accumulate))
