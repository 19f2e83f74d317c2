"""Runs native code whose interface `passes.bounded` has changed, and gives its callers the original one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lstmc.backend.routine import Routine
from lstmc.errors import CheckError
from lstmc.ir.sizes import Constraint
from lstmc.ir.types import Array
from lstmc.runtime.executor import Executor, Shortcut
from lstmc.support.limits import MAX_SIZE


def with_entry_sizes(
    constraints: list[Constraint],
    found: Mapping[str, tuple[int, str]],
    inputs: Mapping[str, Array],
    sizes: Mapping[str, int],
) -> tuple[dict[str, Array], dict[str, int]]:
    """`found` has the value of each entry size, and the message in case it is wrong."""
    sizes = {**sizes, **{name: size for name, (size, _) in found.items()}}
    broken = {name for fact in constraints if not fact.holds(sizes) for name in fact.symbols}
    for name, (size, message) in found.items():
        if name in broken or not 0 <= size <= MAX_SIZE:
            raise CheckError(message)
    return {**inputs, **{name: np.empty((sizes[name], 0), bool) for name in found}}, sizes


class FoundSizesExecutor:
    """`inner` runs the routine's own code, and `finders` has an executor for each of its entry sizes."""

    def __init__(self, routine: Routine, inner: Executor, finders: Mapping[str, Executor]) -> None:
        self._interface, self._inner, self._finders = routine, inner, finders
        self._constraints = routine.outline.entry_constraints

    def execute(self, inputs: Mapping[str, Array], sizes: Mapping[str, int]) -> dict[str, Array]:
        found = {
            name: (int(self._finders[name].execute(inputs, sizes)["size"]), message)
            for name, message, _ in self._interface.entry_sizes
        }
        return self._trimmed(self._inner.execute(*with_entry_sizes(self._constraints, found, inputs, sizes)))

    def shortcut(self) -> Shortcut:
        inner = self._inner.shortcut()
        finders = {name: finder.shortcut() for name, finder in self._finders.items()}

        def call(inputs: Any) -> dict[str, Array] | None:
            empties = {}
            for name, finder in finders.items():
                if (found := finder(inputs)) is None or not 0 <= (size := found["size"].item()) <= MAX_SIZE:
                    return None
                empties[name] = np.empty((size, 0), bool)
            outputs = inner(inputs | empties if empties else inputs)
            return outputs and self._trimmed(outputs)

        return call

    def _trimmed(self, outputs: dict[str, Array]) -> dict[str, Array]:
        for name, source in self._interface.shapes.items():
            shape = outputs.pop(source).tolist()
            outputs[name] = outputs[name][: math.prod(shape)].reshape(shape).copy()
        return outputs
