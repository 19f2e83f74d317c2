"""Layers that are Python functions over `lstmc.ops`: those that a user supplies, and those of `operations.py`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lstmc.errors import Error
from lstmc.frontend.keras.calls import LayerCall, Tensor, builds, leaves
from lstmc.frontend.keras.description import SUPPLIED
from lstmc.frontend.library.settings import Settings, integer
from lstmc.frontend.tracing import trees
from lstmc.frontend.tracing.frames import TraceFrame, entered
from lstmc.frontend.tracing.sizes import Size
from lstmc.frontend.tracing.staging import dimensions, size_of, value_of
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Builder
from lstmc.ir.types import shape_text
from lstmc.support.limits import MAX_SIZE


def traced(b: Builder, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Call a function with a traced array for each `Tensor`, and give its results as tensors in lists."""
    given: dict[int, tuple[Tracer, Tensor]] = {}

    def entering(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.sizes is not None:
            return tuple(map(size_of, leaf.sizes)) if leaf.value.rank else size_of(leaf.sizes[0])
        tracer = Tracer(leaf.value)
        given[id(tracer)] = tracer, leaf
        return tracer

    def leaving(result: Any) -> Any:
        if are_sizes(parts := result if isinstance(result, tuple) else [result]):
            sizes = [integer(n, "a size", -MAX_SIZE) if type(n) is int else n for n in dimensions(parts, "a size")]
            return Tensor(b.cast(value_of(result), "int32"), sizes=tuple(sizes))
        if isinstance(result, list | tuple):
            return list(map(leaving, result))
        # A function that returns its very argument keeps the mask on it, as in Keras.
        return given[id(result)][1] if id(result) in given else result is not None and Tensor(value_of(result))

    with entered(TraceFrame(b)):
        arguments, keywords = trees.map_leaves(entering, (list(arguments), dict(keywords)))
        try:
            return leaving(function(*arguments, **keywords))
        except Error:
            raise
        except Exception as error:  # from a user's code, or from arguments that a file gives
            raise Error(f"its function failed with {type(error).__name__}: {error}") from error


def are_sizes(items: Sequence[Any]) -> bool:
    return bool(items) and all(type(item) in (int, Size) for item in items)


def tensors_returned(results: Any) -> list[Tensor]:
    found = leaves(results)
    if not found or not all(found):
        raise Error("its function must return an array, or a list of them")
    return found


@builds(SUPPLIED)
def _supplied(c: LayerCall) -> list[Tensor]:
    """Call the user's function with the layer's inputs, then its weights, and the settings that it names."""
    function, layer = c.layer.function, c.layer
    assert function
    signature, is_lambda = inspect.signature(function), layer.kind == "Lambda"
    arguments = trees.map_leaves(lambda x: c.converted(x) if isinstance(x, Tensor) else x, list(c.arguments))
    masks = c.masks_read([x for x in leaves(arguments[:1]) if isinstance(x, Tensor)])
    weights = [Tensor(c.weight(name, *array.shape)) for name, array in layer.weights.items()]
    keywords = {key: value for key, value in layer.config.items() if key in signature.parameters and not is_lambda}
    keywords |= Settings(layer.config.get("arguments") or {}).content if is_lambda else {}
    keywords |= {
        key: x for key, x in c.keywords.content.items() if x is not None and key not in ("mask", "training", "name")
    }
    c.config.skip(*layer.config)
    c.keywords.skip(*c.keywords.content)
    if "training" in signature.parameters or c.training:
        keywords["training"] = bool(c.training)
    if takes_mask := "mask" in signature.parameters:
        given = [Tensor(mask) if mask else None for mask in masks]
        keywords["mask"] = given[0] if len(given) == 1 else given
    elif layer.config.get("mask") if is_lambda else any(masks):
        raise Error(
            "the file does not say what it does with a mask; "
            "give its function a parameter `mask`, and return the result and its mask, or None, as a pair"
        )
    try:
        signature.bind(*arguments, *weights, **keywords)
    except TypeError as error:
        held = [f"the weight {name!r} {shape_text(array.shape)}" for name, array in layer.weights.items()]
        wanted = ", ".join([*["an input"] * len(arguments), *held, *(f"{key}=" for key in keywords)])
        raise Error(f"its function must take {wanted} ({error})") from None
    results = traced(c.b, function, [*arguments, *weights], keywords)
    if not takes_mask:
        return [Tensor(y.value) if c.context.file.is_standalone else y for y in tensors_returned(results)]
    if not isinstance(results, list) or len(results) != 2 or isinstance(results[1], list):
        raise Error("its function takes `mask`, so it must return a pair: the result, and its mask or None")
    first, *others = tensors_returned(results[0])
    passed = c.b.cast(results[1].value, "bool") if results[1] else None
    return [Tensor(first.value, passed), *(Tensor(y.value) for y in others)]
