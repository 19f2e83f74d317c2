"""One call of a layer, and the tables from Keras's class names to what builds such a call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from lstmc.errors import Error, within
from lstmc.frontend.keras.description import SUPPLIED, Functions, Layer, supplying
from lstmc.frontend.keras.files import KerasFile, Version
from lstmc.frontend.library.settings import Settings, shown
from lstmc.ir import Builder, Value
from lstmc.ir.building.builder import normal_axis
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.ir.types import FLOAT32, FLOAT64, is_float, shape_text
from lstmc.support.limits import MAX_LAYER_CALLS, MAX_RANK

# What only training reads, or what changes how Keras computes but not the result.
_NO_EFFECT = ("name", "trainable", "seed", "autocast", "batch_input_shape", "batch_shape", "input_shape")
_TRAINING_ENDINGS = ("_initializer", "_regularizer", "_constraint")
CUSTOM = "is a custom class, whose code the file does not hold"
_POLICIES = ("float32", "float64", "float16", "bfloat16", "mixed_float16", "mixed_bfloat16")
_SAVED_FROM = {"data_format": (2, 3)}  # settings that some layers gained later
# From this version, a layer passes on the mask that its call names, as in Keras 2, and not its input's.
_NAMED_MASKS_PASS = (3, 11)
# From this version, a tensor keeps its mask when a layer casts it to its own type, as in Keras 2.
_CASTS_KEEP_MASKS = (3, 14)


@dataclass(frozen=True)
class Tensor:
    value: Value
    mask: Value | None = None  # bool, with the value's leading axes; false at a step of padding
    keras_dtype: str | None = None  # may be narrower than the value's
    sizes: Shape | None = None  # the elements, if it is computed from a shape
    suits_any_layer: bool = False  # whether no layer casts it, whatever that layer's type


@dataclass
class ModelContext:
    """What the calls of one model share."""

    b: Builder
    file: KerasFile
    functions: Functions
    training: bool | None = None  # as the call of a model or a wrapper around this one sets it
    next_states: dict[str, Value] = field(default_factory=dict)
    # The tensors to which a nested model gave another mask, with that model.
    remasked: dict[Value, Layer] = field(default_factory=dict)
    # The tensors from which attention removed the mask, with that layer and its result.
    unmasked: dict[Value, tuple[Layer, Value]] = field(default_factory=dict)
    keys: list[Value] = field(default_factory=list)  # of random numbers: the seed's, then one for each draw
    calls: Iterator[int] = field(default_factory=itertools.count)


class LayerCall:
    def __init__(self, context: ModelContext, layer: Layer, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.b, self.version, self.layer = context.b, context.file.version, layer
        self.arguments, self.keywords, self.config = arguments, Settings(keywords), Settings(layer.config)
        self.config.skip(*_NO_EFFECT, *(key for key in layer.config if key.endswith(_TRAINING_ENDINGS)))
        # In Keras 2 a call's own `training` overrides that of the model around it, and in Keras 3 it is overridden.
        choices = [self.keywords.choice("training", (None, False, True), None), context.training]
        choices = choices if self.version < (3, 0) else choices[::-1]
        self.training = next((choice for choice in choices if choice is not None), None)
        self.context = replace(context, training=self.training)
        self.keras_dtype = "float32" if layer.is_operation else _compute_dtype(self.config)
        # Narrow floats are computed as float32. `precision` is the way to ask for less.
        self.dtype = FLOAT64 if self.keras_dtype == "float64" else FLOAT32

    def tensors(self, least: int = 1, most: int | None = None) -> list[Tensor]:
        """The positional arguments. Floats take the layer's type, as in Keras."""
        found = tensors_in(self.arguments)
        if not least <= len(found) <= (most or len(found)):
            raise Error(f"it cannot take {len(found)} inputs")
        return list(map(self.converted, found))

    def converted(self, x: Tensor) -> Tensor:
        if not is_float(x.value.dtype):
            return Tensor(x.value, x.mask)
        is_cast = x.keras_dtype not in (None, self.keras_dtype) and kind_of(self.layer).autocast
        loses_mask = is_cast and not x.suits_any_layer and (3, 0) <= self.version < _CASTS_KEEP_MASKS
        return Tensor(self.floats(x), None if loses_mask else x.mask)

    def floats(self, tensor: Tensor) -> Value:
        return self.b.cast(tensor.value, self.dtype)

    def input(self, rank: int | None = None) -> Tensor:
        """Give the one input, with the mask that a layer passes on if it passes any."""
        x = self.of_rank(self.tensors(1, 1)[0], rank)
        return Tensor(x.value, self.masks_passed([x])[0])

    def of_rank(self, x: Tensor, rank: int | None) -> Tensor:
        if x.value.rank == 0 or rank not in (None, x.value.rank):
            raise Error(f"it takes an input of {rank or 'one or more'} axes, not {x.value.type}")
        return x

    def masks_read(self, inputs: Sequence[Tensor]) -> list[Value | None]:
        """Give the masks that the layer computes with: those that the call names, or else the inputs' own."""
        named = self.keywords.any("mask", None)
        if named is None:
            return [x.mask for x in inputs]
        masks = [None if m is None else self.b.cast(tensors_in([m])[0].value, "bool") for m in leaves(named)]
        return [*masks, *[None] * len(inputs)][: len(inputs)]

    def mask_read(self) -> Value | None:
        return self.masks_read(self.tensors(1, 1))[0]

    def masks_passed(self, inputs: Sequence[Tensor]) -> list[Value | None]:
        """Give the masks from which the layer makes its outputs' masks."""
        read = self.masks_read(inputs)
        return [x.mask for x in inputs] if (3, 0) <= self.version < _NAMED_MASKS_PASS else read

    def fitting(self, mask: Value, shape: Shape) -> Value:
        if not self.b.sizes.match_shapes(mask.shape, shape):
            raise Error(f"its mask is {mask.type}, but its input needs one of shape {shape_text(shape)}")
        return mask

    def axes(self, x: Value, default: Any = -1) -> list[int]:
        return sorted({normal_axis(axis, x.rank) for axis in self.config.integers("axis", default, least=-MAX_RANK)})

    def weight(self, name: str, *shape: Dim) -> Value:
        array = self.layer.weights[name]
        if not self.b.sizes.match_shapes(array.shape, shape):
            raise Error(f"its {name} has shape {shape_text(array.shape)}, but must be {shape_text(shape)}")
        with np.errstate(all="ignore"):
            return self.b.constant(array.astype(self.dtype), name=name)

    def optional_weight(self, name: str, flag: str, *shape: Dim) -> Value | None:
        self.config.skip(flag)
        return self.weight(name, *shape) if name in self.layer.weights else None

    def finish(self) -> None:
        self.config.finish()
        self.keywords.finish()


Result: TypeAlias = Value | Tensor | list[Tensor]  # a bare value has no mask
Rule = TypeVar("Rule", bound=Callable[[LayerCall], Result])


@dataclass(frozen=True)
class LayerClass:
    """A class of Keras's, and the rule that builds a call of it."""

    rule: Callable[[LayerCall], Result]
    # The settings that Keras always saves. HDF5 names no module, so only they tell it from a user's class.
    settings: Sequence[str]
    weights: Sequence[str]  # in the order in which Keras saves them
    autocast: bool  # whether Keras casts float inputs before the layer sees them


LAYERS: dict[str, LayerClass] = {}
OPERATIONS: dict[str, LayerClass] = {}


def builds(
    *names: str, settings: str = "", weights: str = "", autocast: bool = True, table: dict[str, LayerClass] = LAYERS
) -> Callable[[Rule], Rule]:
    """Register a rule for some classes. `settings` and `weights` are names with spaces between them."""

    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(names, LayerClass(rule, settings.split(), weights.split(), autocast)))
        return rule

    return register


def kind_of(layer: Layer) -> LayerClass:
    if layer.is_operation:
        return OPERATIONS[layer.operation]
    return LAYERS[SUPPLIED if layer.function else layer.kind]


def check_built_in(layer: Layer, version: Version) -> None:
    """Refuse a class that lstmc lacks, and a user's class that only has the name of one of Keras's."""
    if not layer.function and (obstacle := _obstacle(layer, version)):
        raise refusal(layer, version, obstacle)
    # A function can stand in for a whole recurrent layer, but not for a part of one.
    for part in layer.walk() if layer.kind in ("RNN", "Bidirectional") else ():
        if not part.function and (obstacle := _obstacle(part, version)):
            raise refusal(layer, version, f"holds {part}, which {obstacle}")


def _obstacle(layer: Layer, version: Version) -> str | None:
    if layer.kind == "Lambda":
        return "holds Python code, which lstmc never runs"
    if layer.is_custom:
        return CUSTOM
    if layer.is_operation and layer.operation != layer.kind:
        return None if layer.operation in OPERATIONS else f"calls tf.{layer.config['function']}, which is not supported"
    if layer.is_operation and (version < (3, 0) or layer.kind not in OPERATIONS) and layer.kind in LAYERS:
        return f"lacks the setting 'trainable', which Keras saves, so it {CUSTOM}"
    if layer.is_operation and version < (3, 0):
        return CUSTOM
    if layer.kind not in (OPERATIONS if layer.is_operation else LAYERS) or layer.kind == SUPPLIED:
        return "is not supported"
    for key in kind_of(layer).settings:
        if key not in layer.config and version >= _SAVED_FROM.get(key, (2, 0)):
            return f"lacks the setting {key!r}, which Keras saves, so it {CUSTOM}"
    return None


def refusal(layer: Layer, version: Version, obstacle: str) -> Error:
    # One function serves every layer of a class, but each Lambda or operation of TensorFlow's has its own code.
    name = layer.name if "Lambda" in layer.kind or layer.kind == "TensorFlowOpLayer" else layer.kind
    return Error(f"{layer} {obstacle}; {supplying(name)}. Or {exporting(version)}")


def exporting(version: Version) -> str:
    """Say how to make an ONNX file of a model that this version of Keras saved."""
    if version < (3, 0):
        return "load the model in tf.keras 2, and convert it to ONNX with tf2onnx.convert.from_keras"
    first = "load the model in Keras 3.8 or later, and export it" if version < (3, 8) else "export the model"
    return f"{first} with model.export(path, format='onnx')"


def call(context: ModelContext, layer: Layer, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Tensor]:
    rule = kind_of(layer).rule
    if next(context.calls) >= MAX_LAYER_CALLS:
        raise Error(f"the model calls its layers more often than the limit of {MAX_LAYER_CALLS:,}")
    with within(str(layer)), context.b.at(layer.name):
        made = LayerCall(context, layer, arguments, keywords)
        result = rule(made)
        made.finish()
    results = [Tensor(result)] if isinstance(result, Value) else [result] if isinstance(result, Tensor) else result
    return [replace(y, keras_dtype=y.keras_dtype or made.keras_dtype, suits_any_layer=False) for y in results]


def leaves(nest: Any) -> list[Any]:
    """Flatten lists and dicts in Keras's order, which sorts a dict by its keys."""
    items = [nest[key] for key in sorted(nest)] if isinstance(nest, dict) else nest
    return [leaf for item in items for leaf in leaves(item)] if isinstance(items, list) else [nest]


def tensors_in(nest: Any) -> list[Tensor]:
    found = leaves(nest)
    if not found or not all(isinstance(leaf, Tensor) for leaf in found):
        raise Error(f"it takes tensors, but is given {shown(nest)}")
    return found


def _compute_dtype(config: Settings) -> str:
    policy = config.any("dtype", "float32")
    name = Settings(policy).section("config").any("name", None) if isinstance(policy, dict) else policy
    # Keras 2 labels a layer that takes integers with their type.
    return Settings({"dtype": name}).choice("dtype", (*_POLICIES, "int32", "int64")).removeprefix("mixed_")
