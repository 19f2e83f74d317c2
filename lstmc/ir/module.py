"""A whole program as users hold it: a graph that can be called, printed, saved, pickled and compared."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lstmc.ir.calling.application import apply_module
from lstmc.ir.graph import Graph
from lstmc.ir.pickling import flatten, unflatten
from lstmc.ir.structure import function_key
from lstmc.ir.text.printer import print_module
from lstmc.pickles import restore
from lstmc.support.arguments import explained_methods
from lstmc.support.concurrency import COMPILER_LOCK
from lstmc.support.files import PathLike


@explained_methods()
@dataclass(frozen=True, eq=False, repr=False)
class Module(Graph):
    """An immutable program in the IR. Two are equal if they have the same interface, and the same nodes in order."""

    def save(self, path: PathLike) -> None:
        """Write a `.lir` file. Large constants go to a safetensors file beside it. Or write an `.onnx` file."""
        # Each format's libraries are slow to import.
        if isinstance(path, str | os.PathLike) and os.fsdecode(path).lower().endswith(".onnx"):
            with COMPILER_LOCK:
                from lstmc.ir import onnx

            onnx.save(self, Path(os.fsdecode(path)))
        else:
            with COMPILER_LOCK:
                from lstmc.ir.text import storage

            storage.save(self, path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Apply the module to arrays or traced values. One output comes back bare, several as a dict."""
        return apply_module(self, args, kwargs)

    def __str__(self) -> str:
        return print_module(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("module", flatten(self))

    def __repr__(self) -> str:
        inputs, outputs = len(self.main.params), len(self.output_names)
        return f"<Module of {inputs} inputs, {len(self.main.nodes)} nodes and {outputs} outputs>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Module) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return tuple(self.inputs), self.output_names, self.constraints, function_key(self.main)


def as_module(graph: Graph) -> Module:
    return Module(graph.main, graph.output_names, graph.constraints)


def unpickle(flat: dict[str, Any]) -> Module:
    return as_module(unflatten(flat))
