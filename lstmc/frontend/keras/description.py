"""A saved model as a tree of layers, each with its settings and its weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lstmc.errors import Error
from lstmc.frontend.keras.settings import Settings
from lstmc.ir.types import Array

MODELS = ("Sequential", "Functional", "Model")
RECURRENT = ("LSTM", "GRU", "SimpleRNN")
CELLS = tuple(f"{kind}Cell" for kind in RECURRENT)

CUSTOM = "is a custom class, whose code the file does not hold; replace it with built-in layers"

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

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self.kind})"

    @property
    def is_operation(self) -> bool:
        """Keras 3 records `x + y`, and what computes a mask, among the layers. Some share a layer's class name."""
        is_layer = "trainable" in self.config or self.kind in ("InputLayer", *MODELS) or "Dropout" in self.kind
        return not is_layer

    def walk(self) -> Iterator[Layer]:
        yield self
        for layer in self.inner:
            yield from layer.walk()


def described(content: object) -> Layer:
    entry = Settings(content, "a layer")
    kind, config = entry.get("class_name", str), entry.any("config")
    # Before Keras 2.2.3, a Sequential model was a bare list.
    settings = Settings({"layers": config} if isinstance(config, list) else config, "a layer's config")
    name = entry.get("name", str, settings.get("name", str, kind))
    layer = Layer(kind, name, entry.content, settings.content, settings.get("trainable", bool, True))
    if kind == "Lambda":
        raise Error(f"{layer} holds Python code, which lstmc never runs; replace it with built-in layers")
    if "module" in entry.content and entry.get("module", str, "").partition(".")[0] not in _PACKAGES:
        raise Error(f"{layer} {CUSTOM}")
    layer.inner = [described(inner) for inner in _inner_entries(kind, settings)]
    return layer


def _inner_entries(kind: str, config: Settings) -> list[Any]:
    if kind in MODELS or kind == "StackedRNNCells":
        return config.get("layers" if kind in MODELS else "cells", list)
    if kind == "Bidirectional":
        forward = config.section("layer")
        if "backward_layer" in config:
            return [forward.content, config.any("backward_layer")]
        # Keras 2 saves one description for both directions.
        own = forward.section("config")
        name, backwards = own.get("name", str, ""), own.get("go_backwards", bool, False)
        halves: list[dict[str, Any]] = [
            {"name": f"forward_{name}"},
            {"name": f"backward_{name}", "go_backwards": not backwards},
        ]
        return [forward.content | {"config": own.content | half} for half in halves]
    return [config.any(key) for key in {"TimeDistributed": ["layer"], "RNN": ["cell"]}.get(kind, [])]
