"""Sequential and Functional models: how their layers are wired, also within another model."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lstmc.errors import Error
from lstmc.frontend.keras.calls import LayerCall, ModelContext, Tensor, builds, call, leaves, tensors_in
from lstmc.frontend.keras.description import MODELS, Layer, contents
from lstmc.frontend.library.settings import Settings, shown
from lstmc.ir import Value
from lstmc.ir.graph import reachable
from lstmc.ir.types import is_float

_INPUT_TYPES = ("float32", "float64", "float16", "bfloat16", "bool", "int8", "int16", "int32", "int64", "uint8")
# These versions take a dict's tensors in the order of its keys, and the others match them to the inputs by name.
_DICTS_BY_ORDER = ((3, 4), (3, 7))
# Before this version, Keras 3 recorded each input's own mask in a call, as if the user had named it.
_MASKS_UNRECORDED = (3, 16)
# Before this version, a file may confuse the calls of a layer with those that another model makes of it.
_SHARING_WORKS = (3, 2)
_SAVE_AGAIN = "save it again, with Keras 3.2 or later if it shares a layer with another model"
_CONSTANT = "_CONSTANT_VALUE"


def inputs_of(model: Layer) -> list[tuple[str, Settings]]:
    """Give the name and the settings of each input."""
    if model.kind != "Sequential":
        layers = {layer.name: layer for layer in model.inner if layer.kind == "InputLayer"}
        ends = ends_of(model, "input_layers")
        if unknown := [source for _, (source, _, _) in ends if source not in layers]:
            raise Error(f"the input {unknown[0]!r} is not among the model's input layers")
        return [(name, Settings(layers[source].config)) for name, (source, _, _) in ends]
    if not model.inner:
        raise Error("the model has no layers")
    first = model.inner[0]
    if first.kind == "InputLayer":
        return [(first.name, Settings(first.config))]
    # Keras 2 may keep the shape with the first layer, or with the model.
    shape = first.config.get("batch_input_shape") or model.config.get("build_input_shape")
    dtype = "int32" if first.config.get("dtype") == "int32" else "float32"
    return [(f"{first.name}_input", Settings({"batch_shape": shape, "dtype": dtype}))]


def shape_and_dtype(config: Settings) -> tuple[list[Any], str]:
    """Give what an input layer declares."""
    key = "batch_input_shape" if "batch_input_shape" in config else "batch_shape"
    if key not in config:
        raise Error("the file does not give the shape of the input; start the model with keras.Input")
    return config.get(key, list), config.choice("dtype", _INPUT_TYPES, "float32")


def _is_reference(item: Any) -> bool:
    """A layer's name, which of its calls, and which of that call's results."""
    return isinstance(item, list) and list(map(type, item[:3])) == [str, int, int]


def _is_input(item: Any) -> bool:
    """Whether an item of a call in Keras 2 is a reference or a constant."""
    return _is_reference(item) or (isinstance(item, list) and len(item) > 2 and item[0] == _CONSTANT)


def ends_of(model: Layer, key: str) -> list[tuple[str, list[Any]]]:
    """A Functional model's inputs or outputs. One in a dict is named by its key, and any other by its layer."""

    def flattened(nest: Any, name: str | None) -> list[tuple[str, list[Any]]]:
        if isinstance(nest, dict) and nest.get("class_name") == "__tuple__":
            return flattened(contents(nest), name)
        if _is_reference(nest):
            return [(name or nest[0], nest[:3])]
        if isinstance(nest, dict):
            return [end for inner in sorted(nest) for end in flattened(nest[inner], inner)]
        if not isinstance(nest, list) or not nest:
            raise Error(f"{key!r} must refer to layers, but holds {shown(nest)}")
        return [end for item in nest for end in flattened(item, None)]

    return flattened(model.config.get(key), None)


@builds("InputLayer")
def _input_layer(c: LayerCall) -> Tensor:
    raise Error("it takes no inputs")


@builds(*MODELS)
def _nested_model(c: LayerCall) -> list[Tensor]:
    c.config.skip("layers", "input_layers", "output_layers", "build_input_shape")
    given = tensors_in(c.arguments)
    has_no_input = c.layer.kind == "Sequential" and any(first.kind != "InputLayer" for first in c.layer.inner[:1])
    declared = [] if has_no_input else inputs_of(c.layer)
    order = _input_order(c, [name for name, _ in declared], len(given))
    if declared and len(declared) != len(order):
        raise Error(f"it takes {len(declared)} inputs, not {len(order)}")
    inputs, masks = [given[index] for index in order], c.masks_read(given)
    # Later versions put the tensors of a dict in order, but not their masks.
    masks = masks if c.version >= _DICTS_BY_ORDER[1] else [masks[index] for index in order]
    masked = [replace(x, mask=mask or x.mask) for x, mask in zip(inputs, masks, strict=False)]
    if declared:
        masked = [_conformed(c, x, config) for x, (_, config) in zip(masked, declared, strict=True)]
    outputs = run_model(c.context, c.layer, masked)
    for x, mask in zip(inputs, masks, strict=False):
        if mask and not _is_own_mask(c, x, mask):
            c.context.remasked[x.value] = c.layer
    return outputs


def _is_own_mask(c: LayerCall, x: Tensor, mask: Value) -> bool:
    """Whether a mask is the tensor's own, or the copy of it that Keras computes again with recorded operations."""
    if x.mask and (3, 0) <= c.version < _MASKS_UNRECORDED:
        return _sources(mask) == _sources(x.mask)
    return mask is x.mask


def _ancestors(start: Value, goes_on: Callable[[Value], bool] = lambda value: True) -> set[Value]:
    """Find a value and those from which it is computed, as far back as `goes_on` allows."""
    return set(reachable([start], lambda x: x.producer.operands if x.producer and goes_on(x) else ()))


def _sources(mask: Value) -> set[Value]:
    """Find the model's inputs and the float tensors from which a mask is computed."""
    found = _ancestors(mask, lambda value: value.rank > 0 and not is_float(value.dtype))
    return {value for value in found if value.rank and (is_float(value.dtype) or not value.producer)}


def _input_order(c: LayerCall, names: Sequence[str], count: int) -> Sequence[int]:
    """Give each input's place among a call's `count` tensors. Those of a dict are in the order of its keys."""
    given, (since, until) = c.arguments[0], _DICTS_BY_ORDER
    if not isinstance(given, dict) or since <= c.version < until or len(given) != count:
        return range(count)
    places = {key: place for place, key in enumerate(sorted(given))}
    return [places[name] for name in names] if names and set(names) <= set(places) else range(count)


def _conformed(c: LayerCall, x: Tensor, config: Settings) -> Tensor:
    """Convert a tensor to the type of a nested model's input, and add or drop a last axis of size 1 as Keras does."""
    shape, dtype = shape_and_dtype(config)
    value = c.b.cast(x.value, "float32" if dtype.endswith("float16") else dtype)
    if value.rank == len(shape) + 1 and value.shape[-1] == 1:
        value = c.b.squeeze(value, -1)
    elif value.rank == len(shape) - 1 and shape[-1] == 1:
        value = c.b.expand_dims(value, -1)
    # Before Keras 3.5, an input took the type of the layer that read it, so no cast there lost the mask.
    return Tensor(value, x.mask, dtype, suits_any_layer=c.version < (3, 5))


def run_model(context: ModelContext, model: Layer, inputs: list[Tensor]) -> list[Tensor]:
    if model.kind != "Sequential":
        return _FunctionalGraph(context, model).run(inputs)
    for layer in model.inner:
        if layer.kind != "InputLayer":
            inputs = call(context, layer, [inputs[0] if len(inputs) == 1 else inputs], {})
    return inputs


class _OperandNotReady(Exception):
    """A call needs the result of one that has not been made."""


class _FunctionalGraph:
    """A Functional model. A shared layer is listed once, so its later calls may need layers listed after it."""

    def __init__(self, context: ModelContext, model: Layer) -> None:
        self.context, self.model = context, model
        self.layers = {layer.name: layer for layer in model.inner}
        self.results: dict[str, list[list[Tensor]]] = {name: [] for name in self.layers}
        self.unread: set[tuple[str, int]] = set()  # calls, by their layer and number
        if len(self.layers) < len(model.inner):
            raise Error("two layers have the same name; rename one")

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        sources = [reference[0] for _, reference in ends_of(self.model, "input_layers")]
        self.results |= {name: [[x]] for name, x in zip(sources, inputs, strict=True)}
        ready, waiting = deque(self.layers), dict[str, list[str]]()
        calls = {name: deque(Settings(x.entry).get("inbound_nodes", list, [])) for name, x in self.layers.items()}
        readers = defaultdict[Value, list[Value]](list)
        while ready:
            name = ready.popleft()
            try:
                while calls[name]:
                    arguments, keywords = self._arguments(self.layers[name], calls[name][0])
                    self.unread.add((name, len(self.results[name])))
                    self.results[name].append(results := call(self.context, self.layers[name], arguments, keywords))
                    # An operation reads no mask, and a layer such as Dropout only hands its input to the next.
                    if not self.layers[name].is_operation:
                        operands = {x.value for x in leaves([arguments, keywords]) if isinstance(x, Tensor)}
                        for x in operands - {y.value for y in results}:
                            readers[x].append(results[0].value)
                    calls[name].popleft()
                    ready += waiting.pop(name, [])
            except _OperandNotReady as needed:
                waiting.setdefault(needed.args[0], []).append(name)
        self._check_changed_masks(readers)
        try:
            for name in waiting:
                raise _OperandNotReady(name)
            outputs = [self._tensor(reference, is_output=True) for _, reference in ends_of(self.model, "output_layers")]
        except _OperandNotReady as needed:
            raise Error(f"a result of {needed.args[0]!r} is needed, but is never computed; {_SAVE_AGAIN}") from None
        # Keras saves only the calls that lead to an output, so a reference that missed one has picked another.
        if self.unread and (3, 0) <= self.context.file.version < _SHARING_WORKS:
            raise Error(f"nothing reads one call of {min(self.unread)[0]!r}, so its calls are confused; {_SAVE_AGAIN}")
        return outputs

    def _check_changed_masks(self, readers: Mapping[Value, list[Value]]) -> None:
        """Refuse a mask that depends on the order in which Keras runs layers. `readers` has each reader's result."""
        for x, results in readers.items():
            if x in self.context.remasked and len(results) > 1:
                raise Error(
                    f"{self.context.remasked[x]} gives its input another mask, which Keras may then show to that "
                    "tensor's other users; call it with a list of tensors and no `mask`"
                )
            if x in self.context.unmasked:
                layer, attended = self.context.unmasked[x]
                if not all(attended in _ancestors(y) or y in _ancestors(attended) for y in results):
                    raise Error(
                        f"{layer} removes the mask from its input, which a layer beside it reads too, perhaps "
                        "earlier; give the attention a tensor of its own, such as that of a Rescaling(1.0)"
                    )

    def _arguments(self, layer: Layer, node: Any) -> tuple[list[Any], dict[str, Any]]:
        if isinstance(node, dict) and self.context.file.version >= (3, 0):
            given = Settings(node)
            return list(map(self._resolved, given.get("args", list))), self._keywords(given.any("kwargs", {}))
        # Keras 2 has the inputs in a list or a dict, and puts the keyword arguments after each.
        references = [node] if _is_input(node) else list(node.values()) if isinstance(node, dict) else node
        if not isinstance(references, list) or not references or not all(map(_is_input, references)):
            raise Error(f"a layer's inputs must refer to layers, but are {shown(node)}")
        inputs = [self._resolved(item[2]) if item[0] == _CONSTANT else self._tensor(item) for item in references]
        keywords = self._keywords([*references[0], {}][3])
        if isinstance(node, dict):
            return [dict(zip(node, inputs, strict=True))], keywords
        # Only an operation's call tells one tensor from a list of one.
        is_single = _is_input(node) or (len(inputs) == 1 and not layer.kind.endswith("OpLambda"))
        return [inputs[0] if is_single else inputs], keywords

    def _keywords(self, content: Any) -> dict[str, Any]:
        return {key: self._resolved(value) for key, value in Settings(content, "a call's keywords").content.items()}

    def _resolved(self, item: Any) -> Any:
        if _is_reference(item):
            return self._tensor(item)
        if isinstance(item, list):
            return list(map(self._resolved, item))
        if not isinstance(item, dict):
            return item
        if item.get("class_name") == "__keras_tensor__":
            return self._tensor(Settings(item).section("config").any("keras_history"))
        if item.get("class_name") in ("__tuple__", "__tensor__", "__numpy__"):
            return self._resolved(contents(item))
        return self._keywords(item)

    def _tensor(self, reference: Any, *, is_output: bool = False) -> Tensor:
        if not _is_reference(reference) or reference[0] not in self.layers:
            raise Error(f"{shown(reference)} refers to no layer of the model; {_SAVE_AGAIN}")
        name, index, position = str(reference[0]), int(reference[1]), int(reference[2])
        # Making a model counts as its first call. Keras 3 keeps that count for outputs alone.
        layer, is_older = self.layers[name], self.context.file.version < (3, 0)
        if layer.kind == "Sequential":
            index -= is_older and any(
                x.kind == "InputLayer" or "batch_input_shape" in x.config for x in layer.inner[:1]
            )
        elif layer.kind in MODELS:
            index -= is_older or is_output
        if not 0 <= index < len(self.results[name]):
            raise _OperandNotReady(name)
        if not 0 <= position < len(self.results[name][index]):
            raise Error(f"{layer} has no result {position}; save the model again")
        self.unread.discard((name, index))
        x = self.results[name][index][position]
        return replace(x, mask=None) if x.value in self.context.unmasked else x
