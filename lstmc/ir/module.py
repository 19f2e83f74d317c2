"""A whole program: its main function, the names of its inputs and outputs, and its size constraints."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lstmc.ir.graph import Function, Node
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.sizes import Constraint
from lstmc.ir.structure import function_key
from lstmc.ir.types import TensorType
from lstmc.support.concurrency import cached_property
from lstmc.support.files import PathLike


@dataclass(frozen=True, eq=False, repr=False)
class Module:
    """Modules are equal when they have the same interface and the same nodes in the same order.

    The methods that print, save and pickle import their modules late, because those build on this one.
    """

    main: Function
    output_names: tuple[str, ...]
    constraints: tuple[Constraint, ...] = ()

    @property
    def inputs(self) -> dict[str, TensorType]:
        return {param.name: param.type for param in self.main.params}

    @property
    def outputs(self) -> dict[str, TensorType]:
        return {name: value.type for name, value in zip(self.output_names, self.main.results, strict=True)}

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        """The named sizes, in order of first appearance in the inputs."""
        names = (name for param in self.main.params for dim in param.shape for name in dims.symbols(dim))
        return tuple(dict.fromkeys(names))

    @property
    def functions(self) -> tuple[Function, ...]:
        """The functions that `call` nodes run, callees before their callers, and last `main`."""
        callees = dict.fromkeys(node.attrs["body"] for node in self.walk() if node.op == "call")
        return (*sorted(callees, key=lambda function: function.depth), self.main)

    def walk(self) -> Iterator[Node]:
        """Every node, including those inside calls, scans and fused groups."""
        return self.main.walk()

    def save(self, path: PathLike) -> None:
        """Write a `.lir` file. Large constants go to a safetensors file beside it."""
        from lstmc.ir.text.storage import save

        save(self, path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Apply the module to arrays or traced values. One output comes back bare, several as a dict."""
        from lstmc.ir.calling.application import apply_module

        return apply_module(self, args, kwargs)

    def __str__(self) -> str:
        from lstmc.ir.text.printer import print_module

        return print_module(self)

    def __reduce__(self) -> tuple[Any, ...]:
        from lstmc.ir.flat import flatten, unflatten

        return unflatten, (flatten(self),)

    def __repr__(self) -> str:
        inputs, outputs = len(self.main.params), len(self.output_names)
        return f"<Module of {inputs} inputs, {len(self.main.nodes)} nodes and {outputs} outputs>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Module) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return tuple(self.inputs), self.output_names, self.constraints, function_key(self.main)
