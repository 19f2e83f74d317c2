"""What streams and pools share: the inputs that they carry, and those that their caller feeds."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any, Self

import numpy as np

from lstmc.errors import Error, suggestion
from lstmc.ir.calling.pacing import Pacing
from lstmc.ir.calling.signature import Signature, as_array, name_list, shape_at
from lstmc.ir.types import Array


class StateKeeper:
    """`remake` is the method of the model that made it. It supplies the inputs in `own` itself, beside the states."""

    def __init__(
        self,
        signature: Signature,
        carry: Mapping[str, str],
        remake: Callable[..., Self],
        pacing: Pacing | None,
        *own: str,
    ) -> None:
        self._signature, self._carry, self._remake = signature, dict(carry), remake
        self._pacing, self._end = pacing, pacing.end if pacing else None
        supplied = {*carry, self._end, *own}
        self._fed = Signature({name: x for name, x in signature.inputs.items() if name not in supplied})
        self._latest: Mapping[str, Any] = {}  # the inputs of the last call, which give sizes that no state has
        self._kind = type(self).__name__.lower()

    @property
    def delay(self) -> int:
        """The most steps of input that must follow a step of output before it is given. A causal model has none."""
        return self._pacing.delay if self._pacing else 0

    def _state_arrays(self, state: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(state, Mapping):
            raise Error(f"a state is a dict from input names to arrays, not {type(state).__name__}")
        if unknown := [name for name in state if name not in self._carry]:
            raise Error(
                f"{unknown[0]!r} is not a carried input{suggestion(unknown[0], self._carry)}; "
                f"the {self._kind} carries {name_list(list(self._carry))}"
            )
        return {name: as_array(x, self._signature.inputs[name].dtype, f"state {name!r}") for name, x in state.items()}

    def _fed_arrays(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        if isinstance(inputs, Mapping) and (carried := [name for name in self._carry if name in inputs]):
            raise Error(
                f"the {self._kind} carries {name_list(carried)} itself; to change it, assign to {self._kind}.state"
            )
        return self._fed.arrays(inputs)

    def _sizes_of(self, arrays: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]] = {}) -> dict[str, int]:
        """The symbols that follow from some inputs, and from the shapes of others."""
        return self._signature.sizes_given_by({**shapes, **{name: np.shape(x) for name, x in arrays.items()}})

    def _with_zeros(self, state: Mapping[str, Array], sizes: Mapping[str, int]) -> dict[str, Array]:
        """`state`, with zeros for each absent part whose shape follows from `sizes`."""
        absent = {name: self._signature.inputs[name] for name in self._carry if name not in state}
        sized = {name: tensor for name, tensor in absent.items() if tensor.symbols <= sizes.keys()}
        return {**state, **{name: np.zeros(shape_at(tensor, sizes), tensor.dtype) for name, tensor in sized.items()}}

    def _require_all(self, state: Container[str], first_axis: int = 0) -> None:
        for name in (name for name in self._carry if name not in state):
            tensor = self._signature.inputs[name]
            raise Error(
                f"the inputs do not give the size of the state {name!r}, which is "
                f"{tensor.with_shape(tensor.shape[first_axis:])}; "
                f"pass initial= to {self._kind}(), or shapes= to compile()"
            )
