"""Traces the `backward` of each `torch.autograd.Function`, which a trace of `forward` alone would drop without a word.

It is run straight after `forward`, on stand-ins for the cotangents. One operator then ties the outputs to the inputs
and their gradients, and the translation makes a `custom_vjp` of that.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, _is_setup_context_defined, _SingleLevelFunction

from lstmc.support.concurrency import setting
from lstmc.torch.courses import SYMBOLIC, unrecorded

_operators: Any = torch.library.Library("lstmc", "FRAGMENT")  # type: ignore[no-untyped-call]
_operators.define("cotangent(Tensor output, Tensor[] inputs) -> Tensor")  # it needs a gradient if the inputs do
_operators.impl("cotangent", lambda output, inputs: torch.empty_like(output), "Meta")
_operators.define("custom_vjp(Tensor[] outputs, Tensor[] inputs, Tensor[] cotangents, Tensor[] gradients) -> Tensor[]")
_operators.impl("custom_vjp", lambda outputs, *others: list(map(torch.empty_like, outputs)), "Meta")

_held: ContextVar[Sequence[Tensor] | None] = ContextVar("held", default=None)
_roots: ContextVar[dict[int, Any]] = ContextVar("roots")  # by their ids, as each step of a loop has the same ones


@contextlib.contextmanager
def tracing_functions(tensors: Sequence[Tensor]) -> Iterator[Collection[Any]]:
    """Within this block, `Function.apply` is traced. The `tensors` are those of the call.

    It gives a collection that fills with each `backward`, and with what its context holds.
    """
    # Libraries keep `Function.apply` in attributes, so the hook goes where that method looks next.
    hooked = mock.patch.object(_SingleLevelFunction, "apply", classmethod(_apply), create=True)
    with hooked, setting(_held, tensors), setting(_roots, dict[int, Any]()) as roots:
        yield roots.values()


class _Context(FunctionCtx):
    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
        self.to_save: Sequence[Any] = ()  # type: ignore[assignment]
        self.non_differentiable = self.dirty_tensors = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    if _held.get() is None or not torch.is_grad_enabled() or not any((ctx := _Context(args)).needs_input_grad):
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)
    result = _forward(function, ctx, args, kwargs)
    results = list(result) if isinstance(result, tuple) else [result]
    with torch.no_grad():  # as in PyTorch, an input that is returned becomes a view
        results = [y.view_as(y) if isinstance(y, Tensor) and _is_among(y, args) else y for y in results]
    with unrecorded() as stand_for:
        for place, y in _with_gradient(function, ctx, args, results).items():
            stand_for(y, results[place])
            results[place] = y
    return tuple(results) if isinstance(result, tuple) else results[0]


def _forward(function: Any, ctx: _Context, args: Sequence[Any], kwargs: Any) -> Any:
    with torch.no_grad():
        if _is_setup_context_defined(function.setup_context):  # type: ignore[no-untyped-call]
            function.setup_context(ctx, args, result := function.forward(*args, **kwargs))
        else:
            result = function.forward(ctx, *args, **kwargs)
    if ctx.dirty_tensors:
        raise NotImplementedError(f"{function.__name__} writes to its input, with mark_dirty; return a new tensor")
    return result


def _with_gradient(
    function: Any, ctx: _Context, args: Sequence[Any], results: Sequence[Any], *, is_within: bool = False
) -> dict[int, Tensor]:
    """Gives the differentiable results by their places, each with the gradient that `backward` defines."""
    outputs = {
        place: y
        for place, y in enumerate(results)
        if isinstance(y, Tensor) and (y.is_floating_point() or y.is_complex())
        if not _is_among(y, ctx.non_differentiable)
    }
    if not outputs:
        return {}
    inputs = {place: x for place, x in enumerate(args) if ctx.needs_input_grad[place]}

    def tied(values: Sequence[Tensor], *rule: Sequence[Tensor]) -> Any:
        return torch.ops.lstmc.custom_vjp(values, [*inputs.values()], *rule)

    # A second derivative through a saved output needs the rule within itself. A third finds no rule, and is refused.
    places = {id(y): place for place, y in outputs.items()}
    if not places.keys().isdisjoint(map(id, ctx.to_save)):
        if is_within:
            saved = {place: tied([y], [], [])[0] for place, y in outputs.items()}
        else:
            saved = _with_gradient(function, copy.copy(ctx), args, results, is_within=True)
        ctx.to_save = [saved[places[id(x)]] if id(x) in places else x for x in ctx.to_save]
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    _roots.get().update((id(x), x) for x in (backward, *vars(ctx).values()) if not isinstance(x, (Tensor, *SYMBOLIC)))
    is_once = inspect.isfunction(backward) and backward.__code__.co_qualname.startswith("once_differentiable")
    sources = [] if is_once else [*inputs.values()]
    cotangents = {place: torch.ops.lstmc.cotangent(y, sources) for place, y in outputs.items()}
    given = [cotangents.get(i, torch.zeros_like(y)) if isinstance(y, Tensor) else None for i, y in enumerate(results)]
    watched = [x for x in (*(_held.get() or ()), *args, *results) if isinstance(x, Tensor)]
    versions = [x._version for x in watched]
    found = backward(ctx, *given)
    found = found if isinstance(found, tuple) else (found,)
    if versions != [x._version for x in watched]:
        raise NotImplementedError(f"{function.__name__}.backward writes to a tensor that outlives it; clone that")
    if len(found) < len(args):
        raise NotImplementedError(f"{function.__name__}.backward must give a gradient or None for each argument")
    gradients = [_fitted(found[place], x) for place, x in inputs.items()]
    return dict(zip(outputs, tied([*outputs.values()], [*cotangents.values()], gradients), strict=True))


def _fitted(gradient: Tensor | None, x: Tensor) -> Tensor:
    """Autograd sums a gradient over the axes that its input lacks, and converts it to the input's type."""
    if gradient is None:
        return torch.zeros_like(x)
    gradient = gradient if gradient.shape == x.shape else gradient.sum_to_size(x.shape)
    return gradient if gradient.dtype == x.dtype else gradient.to(x.dtype)


def _is_among(x: Any, others: Sequence[Any]) -> bool:
    return any(x is other for other in others)
