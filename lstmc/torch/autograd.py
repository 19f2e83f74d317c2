"""A module as an operation that PyTorch can differentiate. Tensors and arrays share their memory throughout."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import operator
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lstmc.compiler.compilation import compile
from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.ir.types import Array
from lstmc.runtime.model import Model
from lstmc.support.concurrency import cached_property, setting
from lstmc.torch.staged_gradient import StagedGradient

_is_batched = torch._C._functorch.is_legacy_batchedtensor
_RUNS_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_is_in_pytorch = ContextVar("is_in_pytorch", default=False)

# For this long, a backward pass that has more seeds is given zeros for them. It then pays to compile one with fewer.
_PADDED_SECONDS = 20.0

# For each output, the places of the inputs that autograd reaches from it.
Sources = Sequence[frozenset[int]]


class Operation:
    """Tensors go in and come out by position. Each program is compiled when it is first needed.

    The options are those of `lstmc.compile`. A `precision` among them applies after differentiation.
    """

    def __init__(self, module: Module, **options: Any) -> None:
        self._module, self._options = module, options
        self._inference = _Program(module, options)
        self._gradients: dict[tuple[bool, ...], _Gradient] = {}

    def __call__(self, *tensors: Tensor, sources: Sources | None = None) -> tuple[Tensor, ...]:
        """An input gets None for a gradient unless it is among the `sources` of an output that the loss uses."""
        active = tuple([tensor.requires_grad for tensor in tensors]) if torch.is_grad_enabled() else ()
        if True not in active:
            return tuple(map(torch.from_numpy, self._inference(_arrays(tensors))))
        if active not in self._gradients:
            self._gradients[active] = _Gradient(self._module, active, self._options)
        return _Function.apply(self._gradients[active], sources, *tensors)  # type: ignore[no-any-return,no-untyped-call]


class _Program:
    def __init__(self, module: Module, options: Mapping[str, Any]) -> None:
        self._module, self._options, self._names = module, options, list(module.inputs)

    @cached_property
    def _model(self) -> Model:
        return compile(self._module, **self._options)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        return list(self._model.run(dict(zip(self._names, arrays, strict=True))).values())


class _Gradient:
    """The programs for one choice of the inputs that need gradients."""

    def __init__(self, module: Module, active: Sequence[bool], options: Mapping[str, Any]) -> None:
        self._stages, self._options = StagedGradient(module, active), options
        self.active, self.residuals, self.output_count = active, self._stages.residuals, len(module.output_names)
        self.outputs_read = [place for place in self.residuals if place < self.output_count]
        self.forward = _Program(self._stages.forward, options)
        self.joint = functools.cache(lambda seeded: Operation(self._stages.joint(seeded), **options))
        self._backward: dict[tuple[bool, ...], _Program] = {}
        self._padded_seconds = 0.0

    def backward(self, saved: list[Array], seeds: Sequence[Array | None], outputs: Sequence[Any]) -> list[Array]:
        """`outputs` has the shape and the type of each output."""
        if (seeded := tuple([seed is not None for seed in seeds])) not in self._backward:
            wider = next((x for x in list(self._backward) if all(map(operator.ge, x, seeded))), None)
            if wider and self._padded_seconds < _PADDED_SECONDS:
                start, pairs = time.perf_counter(), itertools.compress(zip(seeds, outputs, strict=True), wider)
                found = self._backward[wider](saved + [np.zeros(*like) if x is None else x for x, like in pairs])
                self._padded_seconds += time.perf_counter() - start
                if all(np.isfinite(x).all() for x in found):  # no zero has met an infinite derivative
                    return found
            self._backward[seeded] = _Program(self._stages.backward(seeded), self._options)
        return self._backward[seeded](saved + [seed for seed in seeds if seed is not None])


class _Function(torch.autograd.Function):
    """What the backward pass reads stays in NumPy, which saves converting it twice.

    It hangs on an empty saved tensor, so that PyTorch frees it at the usual time. The tensors that share its memory
    are saved too, so that PyTorch notices a write to one.
    """

    @staticmethod
    def forward(ctx: Any, gradient: _Gradient, sources: Sources | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        arrays = _arrays(inputs)
        results = gradient.forward(arrays)
        outputs = tuple(map(torch.from_numpy, results[: gradient.output_count]))
        holder: Any = inputs[0].new_empty(0)
        holder.arrays = arrays + [results[place] for place in gradient.residuals]
        ctx.gradient, ctx.sources = gradient, sources
        ctx.outputs = [(y.shape, y.dtype) for y in results[: gradient.output_count]]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(holder, *inputs, *[outputs[place] for place in gradient.outputs_read])
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        gradient, (holder, *saved) = ctx.gradient, ctx.saved_tensors
        seeded, seeds = tuple([seed is not None for seed in given]), [seed for seed in given if seed is not None]
        if not seeds:
            return (None,) * (2 + len(gradient.active))

        def pull_back(seeds: Sequence[Tensor]) -> Iterable[Tensor]:
            # With create_graph=True the gradients need a history, which the arrays do not have. Hooks on saved
            # tensors, as in checkpointing, give back a holder without its arrays. Both start again from the inputs.
            if torch.is_grad_enabled() or not hasattr(holder, "arrays"):
                return gradient.joint(seeded)(*saved[: len(gradient.active)], *seeds)  # type: ignore[no-any-return]
            arrays = iter(_arrays(seeds))
            found = gradient.backward(holder.arrays, [next(arrays) if x else None for x in seeded], ctx.outputs)
            return map(torch.from_numpy, found)

        found = iter(_row_by_row(pull_back, seeds) if any(map(_is_batched, seeds)) else pull_back(seeds))
        gradients = [next(found) if wanted else None for wanted in gradient.active]
        if ctx.sources is not None:
            reached = frozenset().union(*itertools.compress(ctx.sources, seeded))
            gradients = [x if place in reached else None for place, x in enumerate(gradients)]
        return None, None, *gradients


def refuse_hooks_between(earlier: Tensor, later: Tensor) -> None:
    """For outputs of one operation, of which PyTorch computes the `later` from the `earlier`.

    The gradient that passes from one to the other stays in native code, where neither a hook nor
    `torch.autograd.grad` would see it.
    """
    source, later = (x._base if x.is_complex() and x._base is not None else x for x in (earlier, later))  # their pairs
    if later.grad_fn is None or source.grad_fn is not later.grad_fn:
        return
    with earlier.register_hook(id) as handle:  # type: ignore[no-untyped-call]
        hooks = handle.hooks_dict_ref()  # they outlive the tensor
    later.register_hook(_IncompleteGradientCheck(weakref.ref(earlier), hooks))  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class _IncompleteGradientCheck:
    """A hook on the later of two outputs, which runs even if the backward pass stops at them."""

    earlier: weakref.ref[Tensor]
    earlier_hooks: Mapping[int, Any]

    __torch_unserializable__ = True  # so that saving the tensor gives no warning

    def __call__(self, seed: Tensor | None) -> None:
        if seed is None:
            return
        has_hook = not all(isinstance(hook, _IncompleteGradientCheck) for hook in self.earlier_hooks.values())
        if has_hook or ((earlier := self.earlier()) is not None and (earlier.retains_grad or _is_asked_for(earlier))):
            raise Error(
                "a result whose gradient is wanted, by a hook, retain_grad or torch.autograd.grad, feeds another "
                "result of the same compiled call, so that gradient would be incomplete; compile the part before it "
                "and the part after it separately"
            )


def _is_asked_for(tensor: Tensor) -> bool:
    """Whether the running backward pass was asked for this tensor's gradient, which only its frame can tell."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not _RUNS_BACKWARD:
        frame = frame.f_back
    return frame is not None and any(x is tensor for x in frame.f_locals["args"][3])  # the engine's `inputs`


def _row_by_row(function: Callable[[Sequence[Tensor]], Iterable[Tensor]], seeds: Sequence[Tensor]) -> list[Tensor]:
    """For `is_grads_batched=True` and vectorised Jacobians, whose seeds have a hidden axis."""
    level = torch._C._vmapmode_increment_nesting() - 1
    torch._C._vmapmode_decrement_nesting()
    count = len(torch._remove_batch_dim(next(filter(_is_batched, seeds)), level, 1, 0))
    rows = zip(*(torch._remove_batch_dim(seed, level, count, 0) for seed in seeds), strict=True)
    return [torch._add_batch_dim(torch.stack(parts), 0, level) for parts in zip(*map(function, rows), strict=True)]


def in_pytorch() -> contextlib.AbstractContextManager[bool]:
    """Within this block, compiled modules and the drop-in layers run PyTorch's own code."""
    return setting(_is_in_pytorch, True)


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile would trace lstmc itself. Hiding from it loads it, so that is done only while it is at work."""
    hidden = torch._disable_dynamo(function)  # type: ignore[attr-defined]

    @functools.wraps(function)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return function(self, *args, **kwargs)
        return self.original(*args, **kwargs) if torch.compiler.is_exporting() else hidden(self, *args, **kwargs)

    return wrapper


def is_being_transformed(args: Sequence[Any] = ()) -> bool:
    """Exporters, torch.fx, torch.func and forward-mode differentiation can follow only PyTorch's own operators."""
    return bool(
        torch.compiler.is_exporting()
        or torch.fx.Proxy in map(type, args)
        or (not torch.compiler.is_dynamo_compiling() and _is_in_pytorch.get())
        or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def _arrays(tensors: Sequence[Tensor]) -> list[Array]:
    try:
        return [tensor.contiguous().numpy() for tensor in tensors]
    except (TypeError, RuntimeError):
        return list(map(_unusual_array, tensors))


def _unusual_array(tensor: Tensor) -> Array:
    if not tensor.is_cpu or tensor.is_nested or tensor.layout is not torch.strided:
        found = "a nested one" if tensor.is_nested else f"{tensor.layout} on {tensor.device}"
        raise Error(f"lstmc.torch takes dense tensors on the CPU, not {found}")
    try:
        return tensor.numpy(force=True)
    except RuntimeError as error:
        raise Error(f"lstmc.torch takes plain tensors, not subclasses ({error})") from None
