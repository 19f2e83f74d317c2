"""Passes: pure functions from module to module. Importing one registers it by name."""

from lstmc.passes import cse, dce, fold, fuse, inline, reroll, simplify, unroll  # noqa: F401
from lstmc.passes.mixed_precision import mixed_precision
from lstmc.passes.registry import register
from lstmc.passes.runner import run

__all__ = ["mixed_precision", "register", "run"]
