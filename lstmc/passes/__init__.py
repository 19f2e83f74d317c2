"""Passes: pure functions from module to module. Importing one registers it by name."""

from lstmc.passes import dce, inline  # noqa: F401
from lstmc.passes.registry import register
from lstmc.passes.runner import run

__all__ = ["register", "run"]
