"""The checks on carried state that streams and pools share."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from typing import Any

from lstmc.errors import Error, suggestion
from lstmc.ir.calling.signature import Signature, as_array, name_list
from lstmc.ir.types import Array, TensorType


@dataclass(frozen=True)
class States:
    """The inputs of `signature` that are carried. `owner` is "stream" or "pool", for messages."""

    owner: str
    names: Collection[str]
    signature: Signature

    def arrays(self, state: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(state, Mapping):
            raise Error(f"a state is a dict from input names to arrays, not {type(state).__name__}")
        if unknown := [name for name in state if name not in self.names]:
            raise Error(
                f"{unknown[0]!r} is not a carried input{suggestion(unknown[0], self.names)}; "
                f"the {self.owner} carries {name_list(list(self.names))}"
            )
        return {name: as_array(x, self.signature.inputs[name].dtype, f"state {name!r}") for name, x in state.items()}

    def refuse_among(self, inputs: Mapping[str, Any], remedy: str) -> None:
        if isinstance(inputs, Mapping) and (carried := [name for name in self.names if name in inputs]):
            raise Error(f"the {self.owner} carries {name_list(carried)} itself; to change it, {remedy}")

    def require_all(self, present: Container[str], types: Mapping[str, TensorType]) -> None:
        if missing := [name for name in self.names if name not in present]:
            raise Error(
                f"the inputs do not give the size of the state {missing[0]!r}, which is "
                f"{types[missing[0]]}; pass initial= to {self.owner}(), or shapes= to compile()"
            )

    def sized_by(self, sizes: Container[str]) -> dict[str, TensorType]:
        """The states whose shapes these symbols settle."""
        types = {name: self.signature.inputs[name] for name in self.names}
        return {name: tensor for name, tensor in types.items() if all(symbol in sizes for symbol in tensor.symbols)}
