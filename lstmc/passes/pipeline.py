"""The passes that `lstmc.compile` runs, in order."""

from __future__ import annotations

from lstmc.ir.module import Module
from lstmc.passes.precision.policy import Policy
from lstmc.passes.precision.scaling import FORMATS
from lstmc.passes.runner import run

INT8_PRECISION = "int8"

# For many calls of a module that is optimised already. Every call gives the bits that the module gives alone.
EXACT_PIPELINE = ("inline", "split-states", "simplify:exact=true", "fission:exact=true", "simplify:exact=true", "fuse")


def default_pipeline(precision: object = None, accumulate: object = None) -> list[str]:
    """The result has no calls left, and its kernels are marked as fused groups."""
    return [
        # First, so that it gives every value the type that it has in the unoptimised model, and sees every name.
        *conversion(precision, accumulate),
        *([] if precision in FORMATS else ["reroll"]),
        "inline",
        "release-stops",
        "keep-bytes",
        "count-loops",
        "fold",
        "split-states",
        "simplify",
        "fold",
        "winograd",
        "halve-symmetric",
        "streamline",
        "hoist",
        "merge-products",
        "mask-products",
        "fission",
        "widen-sums",
        "simplify",
        "compact-products",
        "fold",
        "fuse",
    ]


def optimize(module: Module, precision: object = None, accumulate: object = None) -> Module:
    return run(module, default_pipeline(precision, accumulate))


def conversion(precision: object, accumulate: object) -> list[str]:
    """The passes that give a model its precision. All later ones change only rounding."""
    if precision in FORMATS:
        # It inlines, so the steps are rolled while they are still calls.
        return ["reroll", "quantize" if precision == INT8_PRECISION else f"quantize={precision}"]
    if precision is None:
        return []
    policy = Policy(precision, accumulate)
    return [f"mixed-precision={policy.target}" + ("" if accumulate is None else f":accumulate={policy.accumulate}")]
