"""One call of a layer, and the tables from Keras's class names to what builds such a call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from lstmc.errors import Error, suggestion
from lstmc.frontend.keras.description import Layer
from lstmc.frontend.settings import Settings, shown, within
from lstmc.ir import Builder, Value
from lstmc.ir.building.builder import normal_axis
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import FLOAT32, FLOAT64, DType, is_float, shape_text
from lstmc.support.limits import MAX_LAYER_CALLS, MAX_RANK

# What only training reads, or what changes how Keras computes but not the result.
_NO_EFFECT = ("name", "trainable", "seed", "autocast", "batch_input_shape", "batch_shape", "input_shape")
_TRAINING_ENDINGS = ("_initializer", "_regularizer", "_constraint")
_POLICIES = ("float32", "float64", "float16", "bfloat16", "mixed_float16", "mixed_bfloat16")


@dataclass(frozen=True)
class Tensor:
    value: Value
    mask: Value | None = None  # bool, with the value's leading axes; false at a step of padding


@dataclass
class Context:
    """What the calls of one model share."""

    b: Builder
    version: tuple[int, int]
    next_states: dict[str, Value] = field(default_factory=dict)
    calls: Iterator[int] = field(default_factory=itertools.count)


class Call:
    def __init__(self, context: Context, layer: Layer, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.context, self.b, self.version, self.layer = context, context.b, context.version, layer
        self.arguments, self.keywords, self.config = arguments, Settings(keywords), Settings(layer.config)
        self.config.skip(*_NO_EFFECT, *(key for key in layer.config if key.endswith(_TRAINING_ENDINGS)))
        self.keywords.only(training=False)
        self.dtype = FLOAT32 if layer.is_operation else _dtype(self.config)

    def tensors(self, least: int = 1, most: int | None = None) -> list[Tensor]:
        """The positional arguments. Floats take the layer's type, as in Keras."""
        found = tensors_in(self.arguments)
        if not least <= len(found) <= (most or len(found)):
            raise Error(f"it cannot take {len(found)} inputs")
        return [Tensor(self.floats(t) if is_float(t.value.dtype) else t.value, t.mask) for t in found]

    def floats(self, tensor: Tensor) -> Value:
        return self.b.cast(tensor.value, self.dtype)

    def input(self, rank: int | None = None) -> Tensor:
        """The one input, with the mask that the call names in place of its own."""
        return self.masked(self.tensors(1, 1)[0], rank)

    def masked(self, x: Tensor, rank: int | None = None) -> Tensor:
        if x.value.rank == 0 or rank not in (None, x.value.rank):
            raise Error(f"it takes an input of {rank or 'one or more'} axes, not {x.value.type}")
        given = self.keywords.any("mask", None)
        given = given[0] if isinstance(given, list) and given else given
        return x if given is None else Tensor(x.value, self.b.cast(tensors_in([given])[0].value, "bool"))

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
Rule = TypeVar("Rule", bound=Callable[[Call], Result])

LAYERS: dict[str, Callable[[Call], Result]] = {}
OPERATIONS: dict[str, Callable[[Call], Result]] = {}


def builds(*kinds: str, table: dict[str, Callable[[Call], Result]] = LAYERS) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def rule_for(layer: Layer) -> Callable[[Call], Result]:
    table = OPERATIONS if layer.is_operation else LAYERS
    if layer.kind not in table:
        raise Error(
            f"{layer} is not supported{suggestion(layer.kind, table)}; "
            "replace it, or export the model to ONNX with model.export(path, format='onnx')"
        )
    return table[layer.kind]


def call(context: Context, layer: Layer, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Tensor]:
    rule = rule_for(layer)
    if next(context.calls) >= MAX_LAYER_CALLS:
        raise Error(f"the model calls its layers more often than the limit of {MAX_LAYER_CALLS:,}")
    with within(str(layer)), context.b.at(layer.name):
        made = Call(context, layer, arguments, keywords)
        result = rule(made)
        made.finish()
    return [Tensor(result)] if isinstance(result, Value) else [result] if isinstance(result, Tensor) else result


def tensors_in(nest: Any) -> list[Tensor]:
    """In Keras's order, which sorts a dict by its keys."""
    if isinstance(nest, Tensor):
        return [nest]
    items = [nest[key] for key in sorted(nest)] if isinstance(nest, dict) else nest
    if not isinstance(items, list) or not items:
        raise Error(f"it takes tensors, but is given {shown(nest)}")
    return [tensor for item in items for tensor in tensors_in(item)]


def _dtype(config: Settings) -> DType:
    """Narrow floats are computed as float32. `precision` is the way to ask for less."""
    policy = config.any("dtype", "float32")
    name = Settings(policy).section("config").any("name", None) if isinstance(policy, dict) else policy
    # Keras 2 labels a layer that takes integers with their type.
    name = Settings({"dtype": name}).choice("dtype", (*_POLICIES, "int32", "int64"))
    return FLOAT64 if name == "float64" else FLOAT32
