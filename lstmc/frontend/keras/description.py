"""A saved model as a tree of layers, each with its settings and its weights."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lstmc.errors import Error
from lstmc.frontend.keras.files import KerasFile
from lstmc.frontend.settings import Settings, within
from lstmc.ir.types import Array

MODELS = ("Sequential", "Functional", "Model")
RECURRENT = ("LSTM", "GRU", "SimpleRNN")
CELLS = tuple(f"{kind}Cell" for kind in RECURRENT)

_PACKAGES = ("keras", "tf_keras", "tensorflow")
_STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count")  # weights that are never trained
_OLDER_LIST = "_layer_checkpoint_dependencies"  # of a model in Keras 2.12 and 2.13; it has a layer with weights twice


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


def described(content: object, trainable: bool = True) -> Layer:
    entry = Settings(content, "a layer")
    kind, config = entry.get("class_name", str), entry.any("config")
    # Before Keras 2.2.3, a Sequential model was a bare list.
    settings = Settings({"layers": config} if isinstance(config, list) else config, "a layer's config")
    name = entry.get("name", str, settings.get("name", str, kind))
    layer = Layer(kind, name, entry.content, settings.content, trainable and settings.get("trainable", bool, True))
    if kind == "Lambda":
        raise Error(f"{layer} holds Python code, which lstmc never runs; replace it with built-in layers")
    if "module" in entry.content and entry.get("module", str, "").partition(".")[0] not in _PACKAGES:
        raise Error(f"{layer} is a custom class, whose code the file does not hold; replace it with built-in layers")
    layer.inner = [described(inner, layer.trainable) for inner in _inner_entries(kind, settings)]
    return layer


def _inner_entries(kind: str, config: Settings) -> list[Any]:
    if kind in MODELS or kind == "StackedRNNCells":
        return config.get("layers" if kind in MODELS else "cells", list)
    if kind == "Bidirectional":
        forward = config.section("layer")
        own = forward.section("config")
        flipped = own.content | {"go_backwards": not own.get("go_backwards", bool, False)}
        return [forward.content, config.any("backward_layer", forward.content | {"config": flipped})]
    return [config.any(key) for key in {"TimeDistributed": ["layer"], "RNN": ["cell"]}.get(kind, [])]


def weight_names(layer: Layer) -> list[str]:
    """A layer's own weights, in the order in which Keras saves them."""
    config = Settings(layer.config)

    def optional(name: str, flag: str, default: bool = True) -> list[str]:
        return [name] * config.get(flag, bool, default)

    match layer.kind:
        case "Dense" | "Conv1D" | "Conv2D":
            return ["kernel", *optional("bias", "use_bias")]
        case kind if kind in RECURRENT or kind in CELLS:
            return ["kernel", "recurrent_kernel", *optional("bias", "use_bias")]
        case "LayerNormalization":
            return [*optional("gamma", "scale"), *optional("beta", "center")]
        case "BatchNormalization":
            return [*optional("gamma", "scale"), *optional("beta", "center"), "moving_mean", "moving_variance"]
        case "Normalization":
            return [] if "mean" in config else ["mean", "variance", "count"]
        case "Attention" | "AdditiveAttention":
            return optional("scale", "use_scale", layer.kind != "Attention")
    return {"Embedding": ["embeddings"], "PReLU": ["alpha"]}.get(layer.kind, [])


def attach_weights(model: Layer, file: KerasFile) -> None:
    if file.attributes is None:
        # Keras 2 on Windows joined a path with backslashes.
        arrays = {key.replace("\\", "/"): array for key, array in file.arrays.items()}
        is_older = any(key.startswith(_OLDER_LIST) for key in arrays)
        _attach_by_path(model, "", arrays, _OLDER_LIST if is_older else "layers")
        return
    for layer in model.inner:
        group = f"model_weights/{layer.name}"
        # Each layer of the model has one list, for all that it wraps: first what is trained, and then the rest.
        slots = [(owner, name) for owner in layer.walk() for name in weight_names(owner)]
        slots.sort(key=lambda slot: not slot[0].trainable or slot[1] in _STATISTICS)
        listed = Settings(file.attributes.get(group, {})).get("weight_names", list, [])
        _attach(layer, slots, [file.arrays.get(f"{group}/{name}") for name in listed])
        _check_directions(layer, dict(zip(listed, (owner for owner, _ in slots), strict=True)))


def _check_directions(layer: Layer, owners: Mapping[str, Layer]) -> None:
    """Keras 2 describes only one half of a Bidirectional, so freezing one reorders the weights without a word."""
    forward = {inner for pair in layer.walk() if pair.kind == "Bidirectional" for inner in pair.inner[0].walk()}
    for name, owner in owners.items():
        if owner in forward and "/backward_" in name and "/forward_" not in name:
            raise Error(
                f"{layer} lists {name!r} among its forward weights, as when only one direction is frozen; "
                "set `trainable` on the whole layer, and save the model again"
            )


def _attach_by_path(layer: Layer, path: str, arrays: Mapping[str, Array], layers: str) -> None:
    """A path is made of attribute names, and in a list, of class names with a count."""
    own = f"{path}cell/" if layer.kind in RECURRENT else path
    saved = itertools.takewhile(arrays.__contains__, (f"{own}vars/{index}" for index in itertools.count()))
    _attach(layer, [(layer, name) for name in weight_names(layer)], [arrays[key] for key in saved])
    attributes = {"Bidirectional": ["forward_layer", "backward_layer"], "TimeDistributed": ["layer"], "RNN": ["cell"]}
    seen = Counter[str]()
    for index, inner in enumerate(inner for inner in layer.inner if not inner.is_operation):
        if layer.kind in attributes:
            step = attributes[layer.kind][index]
        else:
            stem = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", inner.kind).lower()
            group = layers if layer.kind in MODELS else "cells"
            step = f"{group}/{stem}" + (f"_{seen[stem]}" if seen[stem] else "")
            seen[stem] += 2 if group == _OLDER_LIST and any(map(weight_names, inner.walk())) else 1
        _attach_by_path(inner, f"{path}{step}/", arrays, layers)


def _attach(layer: Layer, slots: Sequence[tuple[Layer, str]], arrays: Sequence[Array | None]) -> None:
    found = [array for array in arrays if array is not None]
    with within(str(layer)):
        if not len(slots) == len(found) == len(arrays):
            raise Error(
                f"it takes {len(slots)} weights, but the file has {len(found)} for it; "
                "save the model once it is built, with no quantisation and no layer shared between nested models"
            )
    for (owner, name), array in zip(slots, found, strict=True):
        owner.weights[name] = array
