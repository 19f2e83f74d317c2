"""Passes: pure functions from module to module. Importing one registers it by name."""

from lstmc.passes import batch, cse, dce, fold, fuse, hoist, inline, merge_products, reroll, simplify, sink, unroll  # noqa: F401
from lstmc.passes.gradient import gradient
from lstmc.passes.mixed_precision import mixed_precision
from lstmc.passes.registry import register
from lstmc.passes.runner import run

__all__ = ["gradient", "mixed_precision", "register", "run"]
