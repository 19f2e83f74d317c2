"""Finds each layer's weights: by path in a `.keras` archive, and by name or order in an HDF5 file."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lstmc.errors import Error, within
from lstmc.frontend.keras.calls import CUSTOM, kind_of, refusal
from lstmc.frontend.keras.description import CELLS, CONVOLUTIONAL, MODELS, RECURRENT, Layer
from lstmc.frontend.keras.files import KerasFile, Version
from lstmc.frontend.library.settings import Settings
from lstmc.ir.types import Array

_STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count")  # weights that are never trained
_SWITCHES = {"bias": "use_bias", "gamma": "scale", "beta": "center", "scale": "use_scale"}  # of optional weights
_OLDER_LIST = "_layer_checkpoint_dependencies"  # of a model in Keras 2.12 and 2.13; it has a layer with weights twice
_ATTRIBUTES = {"Bidirectional": ["forward_layer", "backward_layer"], "TimeDistributed": ["layer"], "RNN": ["cell"]}
_NAMELESS = ("param", "variable")


class _Slot(NamedTuple):
    owner: Layer
    name: str


def attach_weights(model: Layer, file: KerasFile) -> None:
    if file.attributes is None:
        # Keras 2 on Windows joined a path with backslashes.
        arrays = {key.replace("\\", "/"): array for key, array in file.arrays.items()}
        is_older = any(key.startswith(_OLDER_LIST) for key in arrays)
        _Archive(arrays, _OLDER_LIST if is_older else "layers").attach(model, file.version)
        return
    for layer in model.inner:
        group = f"model_weights/{layer.name}"
        listed = Settings(file.attributes.get(group, {})).get("weight_names", list, [])
        listed = _after_supplied(layer, listed, group, file.arrays)
        slots = [*itertools.chain(*_split_in_keras_2(layer))] if file.version < (3, 0) else _order_in_keras_3(layer)
        slots = _without_shared(layer, slots) if len(slots) > len(listed) else slots
        slots = _by_name(layer, slots, listed) or slots
        _attach(layer, slots, [file.arrays.get(f"{group}/{path}") for path in listed])
        _check_names(layer, slots, listed, file.version)


def _identity(layer: Layer) -> tuple[str, ...]:
    """Give what all descriptions of a layer have in common. Each model that shares it describes it again."""
    return tuple(text for part in layer.walk() for text in (part.kind, part.name))


def _share(layer: Layer, original: Layer) -> None:
    for part, same in zip(layer.walk(), original.walk(), strict=True):
        part.weights = same.weights


def _without_shared(outer: Layer, slots: Sequence[_Slot]) -> list[_Slot]:
    """Keep one slot for each weight of a layer that several of the models within `outer` hold."""
    originals: dict[tuple[str, ...], Layer] = {}
    for layer in (layer for x in outer.walk() if x.kind in (*MODELS, "TimeDistributed") for layer in x.inner):
        if (original := originals.setdefault(_identity(layer), layer)) is not layer:
            _share(layer, original)
    distinct: dict[tuple[int, str], _Slot] = {}
    for slot in slots:
        distinct.setdefault((id(slot.owner.weights), slot.name), slot)
    return list(distinct.values())


def _after_supplied(layer: Layer, listed: list[str], group: str, arrays: Mapping[str, Array]) -> list[str]:
    """Attach the weights of the layers that a user's function stands in for, and give the paths of the rest."""
    owners = [inner for inner in layer.walk() if inner.function]
    is_alone = len(owners) == 1 and not _all_slots(layer)
    taken = set[str]()
    for owner in owners:
        paths = [path for path in listed if is_alone or owner.name in path.split("/")[:-1]]
        _attach(owner, [_Slot(owner, path) for path in paths], [arrays.get(f"{group}/{path}") for path in paths])
        taken.update(paths)
    return [path for path in listed if path not in taken]


def _own_slots(layer: Layer) -> list[_Slot]:
    """List a layer's own weights, in the order in which Keras saves them."""
    config = Settings(layer.config)
    if "mean" in config:  # a Normalization that was given its statistics
        return []
    names = kind_of(layer).weights
    return [_Slot(layer, name) for name in names if name not in _SWITCHES or config.get(_SWITCHES[name], bool, True)]


def _all_slots(layer: Layer) -> list[_Slot]:
    return [slot for owner in layer.walk() for slot in _own_slots(owner)]


def _split_in_keras_2(layer: Layer) -> tuple[list[_Slot], list[_Slot]]:
    """Split the weights into the trained and the rest. A frozen layer moves all that it wraps to the second list."""
    own = _own_slots(layer)
    trained, rest = [s for s in own if s.name not in _STATISTICS], [s for s in own if s.name in _STATISTICS]
    for inner_trained, inner_rest in map(_split_in_keras_2, layer.inner):
        trained += inner_trained
        rest += inner_rest
    return (trained, rest) if layer.trainable else ([], trained + rest)


def _order_in_keras_3(layer: Layer) -> list[_Slot]:
    """Put the trained weights before the rest. Only the outermost layer and each weight's own layer have a say."""
    slots = _all_slots(layer)
    return sorted(slots, key=lambda s: not (layer.trainable and s.owner.trainable and s.name not in _STATISTICS))


def _by_name(layer: Layer, slots: Sequence[_Slot], listed: Sequence[str]) -> list[_Slot] | None:
    """Match each listed path to a slot within the layers that it names, or give None if one has no match.

    The description does not record every way to freeze a weight, so names are better evidence than order. Order
    settles what they leave open, and all of it if a layer was renamed after it was built.
    """
    holders = defaultdict[Layer, list[str]](list)
    # A model's name does not single out a layer, and many cells may have one name.
    for holder in (inner for inner in layer.walk() if inner.kind not in (*MODELS, *CELLS)):
        for owner in holder.walk():
            holders[owner].append(holder.name)
    queues = defaultdict[tuple[str, ...], deque[_Slot]](deque)
    for slot in slots:
        names = holders[slot.owner]
        for start, stop in itertools.combinations(range(len(names) + 1), 2):
            queues[*names[start:stop], slot.name].append(slot)
    known, found = {name for names in holders.values() for name in names}, dict[_Slot, None]()
    for path in listed:
        queue = queues[*(scope for scope in path.split("/")[:-1] if scope in known), _weight_name(path)]
        while queue and queue[0] in found:
            queue.popleft()
        if not queue:
            return None
        found[queue.popleft()] = None
    return list(found) if len(found) == len(slots) else None


def _weight_name(path: str) -> str:
    """Strip the scopes from a path such as `dense/kernel_1:0`, and the numbers that TensorFlow adds."""
    return re.sub(r"(_\d+)?(:\d+)?$", "", path.rpartition("/")[2], count=1)


def _check_names(layer: Layer, slots: Sequence[_Slot], listed: Sequence[str], version: Version) -> None:
    forward = {inner for pair in layer.walk() if pair.kind == "Bidirectional" for inner in pair.inner[0].walk()}
    for (owner, name), path in zip(slots, listed, strict=True):
        if _weight_name(path).lower() not in (name, name.removeprefix("depthwise_"), *_NAMELESS):
            raise refusal(owner, version, f"has the weight {path!r} where Keras's has {name!r}, so it {CUSTOM}")
        if owner in forward and "/backward_" in path and "/forward_" not in path:
            raise Error(
                f"{layer} lists {path!r} among its forward weights, as when only one direction is frozen; "
                "set `trainable` on the whole layer, and save the model again"
            )


class _Archive:
    """The weights in a `.keras` file. A path is made of attribute names, and in a list, of class names with a count."""

    def __init__(self, arrays: Mapping[str, Array], layers: str) -> None:
        self.arrays, self.layers = arrays, layers
        self.folders = {key[: slash.end()] for key in arrays for slash in re.finditer("^|/", key)}

    def attach(self, model: Layer, version: Version) -> None:
        """Give each layer its weights. Those of a shared layer are stored only where Keras first met it.

        Keras 2 then leaves that layer out of the count too, so neither it nor lstmc can tell whose weights follow.
        """
        paths, stored = dict(self._paths(model, "")), defaultdict[tuple[str, ...], list[Layer]](list)
        for layer in (layer for layer, path in paths.items() if path in self.folders and version >= (3, 0)):
            stored[_identity(layer)].append(layer)
        shared = set[Layer]()
        for layer, path in paths.items():
            if layer in shared:
                continue
            if path not in self.folders and len(originals := stored[_identity(layer)]) == 1:
                _share(layer, originals[0])
                shared.update(layer.walk())
            else:
                self._attach_own(layer, path)

    def _attach_own(self, layer: Layer, path: str) -> None:
        if layer.function:
            # A layer's own weights come first, and then those of its attributes, by name.
            keys = [key.removeprefix(path) for key in self.arrays if key.startswith(path)]
            keys.sort(key=lambda key: (not key.startswith("vars/"), re.sub(r"\d+", lambda n: n[0].zfill(9), key)))
            layer.weights.update({key: self.arrays[path + key] for key in keys})
            return
        own = f"{path}cell/" if layer.kind in (*RECURRENT, *CONVOLUTIONAL) else path
        saved = itertools.takewhile(self.arrays.__contains__, (f"{own}vars/{index}" for index in itertools.count()))
        _attach(layer, _own_slots(layer), [self.arrays[key] for key in saved])

    def _paths(self, layer: Layer, path: str) -> Iterator[tuple[Layer, str]]:
        yield layer, path
        seen = Counter[str]()
        for index, inner in enumerate(inner for inner in layer.inner if not inner.is_operation):
            stem = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", inner.kind.rpartition(">")[2]).lower()
            if layer.kind in _ATTRIBUTES:
                step = _ATTRIBUTES[layer.kind][index]
            elif layer.kind == "MultiHeadAttention":
                step = f"{inner.name.removeprefix('attention_')}_dense"
                step = step if f"{path}{step}/" in self.folders else f"_{step}"  # it was private at first
            else:
                group = self.layers if layer.kind in MODELS else "cells"
                step = f"{group}/{stem}" + (f"_{seen[stem]}" if seen[stem] else "")
            yield from self._paths(inner, f"{path}{step}/")
            has_weights = bool(_all_slots(inner)) or f"{path}{step}/" in self.folders
            seen[stem] += 2 if self.layers == _OLDER_LIST and layer.kind in MODELS and has_weights else 1
        if layer.kind == "Sequential" and any(f"{path}layers/{stem}_{n}/" in self.folders for stem, n in seen.items()):
            raise Error(
                f"{layer} counts more layers among its weights than it describes, as when it lists one layer twice, "
                "which Keras cannot load either; call that layer twice in a Functional model"
            )


def _attach(layer: Layer, slots: Sequence[_Slot], arrays: Sequence[Array | None]) -> None:
    found = [array for array in arrays if array is not None]
    with within(str(layer)):
        if not len(slots) == len(found) == len(arrays):
            raise Error(
                f"it takes {len(slots)} weights, but the file has {len(found)} for it; "
                "save the model once it is built and with no quantisation, and if nested models share a layer, "
                "with Keras 3 and a name of its own for each layer"
            )
    for (owner, name), array in zip(slots, found, strict=True):
        owner.weights[name] = array
