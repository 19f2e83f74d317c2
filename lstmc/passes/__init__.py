"""Passes: pure functions from module to module. Importing one registers it by name."""

# ruff: noqa: F401
from lstmc.passes import registry, reroll, simplify
from lstmc.passes.autodiff.gradient import gradient
from lstmc.passes.cleanup import cse, dce, fold, inline, stops
from lstmc.passes.fusion import fuse
from lstmc.passes.loops import (
    batch,
    counting,
    fission,
    hoist,
    long_sums,
    merge_products,
    ragged,
    sink,
    states,
    streamline,
    unroll,
)
from lstmc.passes.precision import keep_bytes, quantize
from lstmc.passes.precision.mixed import mixed_precision
from lstmc.passes.products import symmetry, winograd
from lstmc.passes.registry import register
from lstmc.passes.remarks import remark
from lstmc.passes.rules.rule import rule
from lstmc.passes.runner import run

__all__ = ["gradient", "mixed_precision", "register", "remark", "rule", "run"]

registry.BUILT_IN.update(registry.PASSES)
