"""A look inside one call of a jitted function."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lstmc.ir import Module
from lstmc.runtime.model import Model
from lstmc.runtime.reports import KernelTime
from lstmc.support.arguments import explained


class Inspection:
    """Made by `jit(f).inspect(*args)`. `model` is what such a call runs, and `inputs` are the arguments by name."""

    def __init__(self, model: Model, inputs: Mapping[str, Any]) -> None:
        self.model, self.inputs = model, inputs

    @property
    def module(self) -> Module:
        return self.model.module

    @property
    def workspace_bytes(self) -> int:
        return self.model.workspace_bytes(self.inputs)

    @explained
    def dump(self, stage: str = "graph") -> str:
        return self.model.dump(stage)

    @explained
    def profile(self, *, seconds: float = 0.5) -> list[KernelTime]:
        return self.model.profile(self.inputs, seconds=seconds)
