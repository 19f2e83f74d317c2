"""A whole program as users hold it: a graph that can be called, printed, saved, pickled and compared."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from lstmc.errors import Error
from lstmc.ir.calling.application import apply_module
from lstmc.ir.graph import Graph
from lstmc.ir.pickling import flatten, unflatten
from lstmc.ir.structure import function_key
from lstmc.ir.text.printer import print_module
from lstmc.pickles import restore
from lstmc.support.arguments import explained
from lstmc.support.files import PathLike
from lstmc.support.lazy import imported


class Stateful(NamedTuple):
    """A module with its variables as further inputs and outputs, and the `carry` that pairs those."""

    module: Module
    carry: Mapping[str, str]


@dataclass(frozen=True, eq=False, repr=False)
class Module(Graph):
    """An immutable program in the IR. Two are equal if they have the same interface, and the same nodes in order.

    A model may have variables, as a TFLite file does. Each call then starts them afresh, and `stateful` is the form in
    which a stream carries them. A file holds one form, so `save` needs to be given one.
    """

    stateful: Stateful | None = None

    @explained
    def save(self, path: PathLike) -> None:
        """Write a `.lir` file. Large constants go to a safetensors file beside it. Or write an `.onnx` file."""
        require_one_form(self, "save module.stateful.module, or dataclasses.replace(module, stateful=None)")
        # Each format's libraries are slow to import.
        if isinstance(path, str | os.PathLike) and os.fsdecode(path).lower().endswith(".onnx"):
            imported("lstmc.ir.onnx.model").save(self, Path(os.fsdecode(path)))
        else:
            imported("lstmc.ir.text.storage").save(self, path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Apply the module to arrays or traced values. One output comes back bare, several as a dict."""
        return apply_module(self, args, kwargs)

    def __str__(self) -> str:
        return print_module(self)

    def _repr_svg_(self) -> str | None:
        """What a notebook shows. Where no picture can be made, it shows the `repr`."""
        picture = imported("lstmc.ir.text.picture")
        try:
            return str(picture.to_inline_svg(picture.overview(self)))
        except Error:
            return None

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("module", flatten(self) | ({"stateful": tuple(self.stateful)} if self.stateful else {}))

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


def require_one_form(module: Module, remedy: str) -> None:
    """Refuse to write a model with variables to a file, in which it would forget them between calls."""
    if module.stateful:
        raise Error(
            "this model has variables, and a file must either take and give them as state, "
            f"or start them afresh in each call; {remedy}"
        )


def unpickle(flat: dict[str, Any]) -> Module:
    return replace(as_module(unflatten(flat)), stateful=Stateful(*flat["stateful"]) if "stateful" in flat else None)


def in_both_forms(module: Module, change: Callable[[Module], Module]) -> Module:
    """Apply a change that keeps the names of the interface to a module, and to its stateful form."""
    if not module.stateful:
        return change(module)
    return replace(change(as_module(module)), stateful=module.stateful._replace(module=change(module.stateful.module)))
