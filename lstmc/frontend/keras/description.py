"""A saved model as a tree of layers, each with its settings and its weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from lstmc.frontend.library.settings import Settings
from lstmc.ir.types import Array

MODELS = ("Sequential", "Functional", "Model")
RECURRENT = ("LSTM", "GRU", "SimpleRNN")
CELLS = tuple(f"{kind}Cell" for kind in RECURRENT)
CONVOLUTIONAL = ("ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D")
CUDNN = ("CuDNNLSTM", "CuDNNGRU")
# Neither is the name of a class: the one holds a part of MultiHeadAttention's weights, and the other a user's function.
PROJECTION, SUPPLIED = "attention projection", "supplied function"

Functions: TypeAlias = Mapping[str, Callable[..., Any]]

_TENSORFLOW_OPERATIONS = ("TFOpLambda", "SlicingOpLambda")
_PACKAGES = ("keras", "tf_keras", "tensorflow")


@dataclass(eq=False)
class Layer:
    kind: str
    name: str
    entry: dict[str, Any]
    config: dict[str, Any]
    trainable: bool = True
    inner: list[Layer] = field(default_factory=list)
    weights: dict[str, Array] = field(default_factory=dict)
    function: Callable[..., Any] | None = None  # the user's, which stands in for the layer's code

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self.kind})"

    @property
    def is_operation(self) -> bool:
        """Keras 3 records `x + y`, and what computes a mask, among the layers. Some share a layer's class name."""
        is_layer = "trainable" in self.config or self.kind in ("InputLayer", *MODELS) or "Dropout" in self.kind
        return not self.function and (not is_layer or self.kind in _TENSORFLOW_OPERATIONS)

    @property
    def operation(self) -> str:
        """The name of an operation: its class in Keras 3, and in Keras 2 a function of TensorFlow's."""
        if self.kind not in _TENSORFLOW_OPERATIONS:
            return self.kind
        function = Settings(self.config).get("function", str)
        # The first version of `where` selects whole rows, where the second broadcasts.
        return re.sub(r"^(compat\.v[12]\.(?!where))?((math|nn|linalg)\.)?", "", function)

    @property
    def is_custom(self) -> bool:
        """Whether the file names a module that is not Keras's. HDF5 names none."""
        return "module" in self.entry and str(self.entry["module"]).partition(".")[0] not in _PACKAGES

    def walk(self) -> Iterator[Layer]:
        yield self
        for layer in self.inner:
            yield from layer.walk()


def supplying(name: str) -> str:
    """Say how to give lstmc the code of a layer or an activation."""
    return f"write it as a function of lstmc.ops; pass layers={{{name!r}: function}} to load, or LAYERS in a --plugin"


def function_name(activation: object) -> str:
    """Give the name of an activation, which Keras saves as a string or within an object."""
    if isinstance(activation, dict):
        activation = activation["config"] if isinstance(activation.get("config"), str) else activation.get("class_name")
    return str(activation)


def contents(saved: dict[str, Any]) -> Any:
    """Give the items of a tuple or an array, which Keras saves within an object."""
    return saved["items"] if "items" in saved else Settings(saved).section("config").any("value")


def described(content: object, functions: Functions) -> Layer:
    """`functions` stand in for the layers that have their names, or else their classes."""
    entry = Settings(content, "a layer")
    kind, config = entry.get("class_name", str), entry.any("config")
    # Before Keras 2.2.3, a Sequential model was a bare list.
    settings = Settings({"layers": config} if isinstance(config, list) else config, "a layer's config")
    name = entry.get("name", str, settings.get("name", str, kind))
    layer = Layer(kind, name, entry.content, settings.content, settings.get("trainable", bool, True))
    if kind not in ("InputLayer", PROJECTION, *MODELS):
        layer.function = functions.get(name) or functions.get(kind)
    if not layer.function and not layer.is_custom:
        layer.inner = [described(inner, functions) for inner in _inner_entries(kind, settings)]
    return layer


def _inner_entries(kind: str, config: Settings) -> list[Any]:
    if kind in MODELS or kind == "StackedRNNCells":
        return config.get("layers" if kind in MODELS else "cells", list)
    if kind == "MultiHeadAttention":
        shared = {key: config.content.get(key) for key in ("trainable", "dtype", "use_bias")}
        names = ("query", "key", "value", "attention_output")
        return [{"class_name": PROJECTION, "name": name, "config": shared} for name in names]
    if kind == "Bidirectional":
        forward = config.section("layer")
        if "backward_layer" in config:
            return [forward.content, config.any("backward_layer")]
        # Keras 2 saves one description for both directions.
        own = forward.section("config")
        name, backwards = own.get("name", str, ""), own.get("go_backwards", bool, False)
        first = own.content | {"name": f"forward_{name}"}
        second = own.content | {"name": f"backward_{name}", "go_backwards": not backwards}
        return [forward.content | {"config": half} for half in (first, second)]
    return [config.any(key) for key in {"TimeDistributed": ["layer"], "RNN": ["cell"]}.get(kind, [])]
