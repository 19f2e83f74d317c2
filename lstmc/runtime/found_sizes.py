"""Runs native code whose interface `passes.bounded` has changed, and gives its callers the original one."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from lstmc.errors import CheckError
from lstmc.ir import Module
from lstmc.ir.types import Array
from lstmc.passes.bounded import Bounded, bounded
from lstmc.runtime.executor import Executor, Shortcut
from lstmc.support.limits import MAX_SIZE


def with_found_sizes(module: Module, make: Callable[[Module], Executor]) -> Executor:
    interface = bounded(module)
    return _Trimming(interface, make) if interface.entry_sizes or interface.shapes else make(module)


def with_entry_sizes(
    interface: Bounded, found: Mapping[str, int], inputs: Mapping[str, Array], sizes: Mapping[str, int]
) -> tuple[dict[str, Array], dict[str, int]]:
    sizes = {**sizes, **found}
    broken = {name for fact in interface.module.entry_constraints if not fact.holds(sizes) for name in fact.symbols}
    for entry in interface.entry_sizes:
        if entry.name in broken or not 0 <= found[entry.name] <= MAX_SIZE:
            raise CheckError(entry.message)
    return {**inputs, **{name: np.empty((size, 0), bool) for name, size in found.items()}}, sizes


class _Trimming:
    def __init__(self, interface: Bounded, make: Callable[[Module], Executor]) -> None:
        self._interface, self._inner = interface, make(interface.module)
        self._finders = {entry.name: with_found_sizes(entry.finder, make) for entry in interface.entry_sizes}

    def execute(
        self, inputs: Mapping[str, Array], sizes: Mapping[str, int], carried: Collection[str] = ()
    ) -> dict[str, Array]:
        found = {name: int(finder.execute(inputs, sizes)["size"]) for name, finder in self._finders.items()}
        return self._trimmed(self._inner.execute(*with_entry_sizes(self._interface, found, inputs, sizes), carried))

    def shortcut(self, carried: Collection[str] = ()) -> Shortcut:
        inner = self._inner.shortcut(carried)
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
