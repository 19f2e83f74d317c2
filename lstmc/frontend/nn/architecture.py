"""The sizes of a recurrent layer, and the names and shapes of its parameters, which are PyTorch's."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from lstmc.errors import Error, suggestion
from lstmc.frontend.library.cells import GATES
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.staging import value_of
from lstmc.ir import Value
from lstmc.ir.calling.signature import name_list
from lstmc.ir.types import is_float, shape_text
from lstmc.support.arguments import checked_integer


@dataclass(frozen=True)
class LayerSpec:
    kind: ClassVar[str]  # "LSTM", "GRU" or "RNN"

    input_size: int
    hidden_size: int
    num_layers: int = 1
    bias: bool = True
    batch_first: bool = False
    dropout: float = 0.0
    bidirectional: bool = False
    proj_size: int = 0

    def __post_init__(self) -> None:
        for name, least in (("input_size", 1), ("hidden_size", 1), ("num_layers", 1), ("proj_size", 0)):
            object.__setattr__(self, name, checked_integer(name, getattr(self, name), least))
        for name in ("bias", "batch_first", "bidirectional"):
            if getattr(self, name) not in (False, True):
                raise Error(f"{name} must be True or False, not {getattr(self, name)!r}")
            object.__setattr__(self, name, bool(getattr(self, name)))
        rate: Any = self.dropout
        if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
            raise Error(f"dropout must be a probability from 0 to 1, not {rate!r}")
        object.__setattr__(self, "dropout", float(rate))
        if self.proj_size and self.kind != "LSTM":
            raise Error(f"only an LSTM has a projection; leave proj_size out for a {self.kind}")
        if self.proj_size >= self.hidden_size:
            raise Error(f"proj_size must be below hidden_size, {self.hidden_size}, but is {self.proj_size}")


def suffixes(layer: LayerSpec) -> list[list[str]]:
    """What ends the names of each direction's parameters, by layer."""
    directions = ("", "_reverse")[: 1 + layer.bidirectional]
    return [[f"_l{depth}{direction}" for direction in directions] for depth in range(layer.num_layers)]


def output_size(layer: LayerSpec) -> int:
    """The size of h, in one direction."""
    return layer.proj_size or layer.hidden_size


def parameter_shapes(layer: LayerSpec) -> dict[str, tuple[int, ...]]:
    rows, shapes = GATES[layer.kind] * layer.hidden_size, dict[str, tuple[int, ...]]()
    for depth, directions in enumerate(suffixes(layer)):
        for suffix in directions:
            shapes[f"weight_ih{suffix}"] = (rows, len(directions) * output_size(layer) if depth else layer.input_size)
            shapes[f"weight_hh{suffix}"] = (rows, output_size(layer))
            if layer.bias:
                shapes[f"bias_ih{suffix}"] = shapes[f"bias_hh{suffix}"] = (rows,)
            if layer.proj_size:
                shapes[f"weight_hr{suffix}"] = (layer.proj_size, layer.hidden_size)
    return shapes


def parameter_values(layer: LayerSpec, params: Any) -> dict[str, Value]:
    """The parameters, which must be exactly the layer's, as values of the graph being built."""
    shapes = parameter_shapes(layer)
    if not isinstance(params, Mapping):
        raise Error(f"params must be a dict such as layer.init() gives, not {type(params).__name__}")
    missing = [name for name in shapes if name not in params]
    if unknown := [name for name in params if name not in shapes]:
        hint = suggestion(unknown[0], missing)
        raise Error(f"params holds {name_list(unknown)}{hint}, which {layer} does not use; pass only the layer's own")
    if missing:
        raise Error(f"params lacks {name_list(missing)}, which {layer} needs")
    return {name: weight(params[name], shape, f"the parameter {name!r}") for name, shape in shapes.items()}


def weight(given: Any, shape: tuple[int, ...], what: str) -> Value:
    value = value_of(given, what)
    if not is_float(value.dtype) or not builder().sizes.match_shapes(value.shape, shape):
        raise Error(f"{what} is {value.type}, but the layer needs floats of shape {shape_text(shape)}")
    return builder().reshape(value, shape)
