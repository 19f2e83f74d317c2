"""A module as an operation that PyTorch can differentiate. Tensors and arrays share their memory throughout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lstmc.ir import Module
from lstmc.runtime.compilation import compile
from lstmc.runtime.model import Model
from lstmc.runtime.staged_gradient import stage_gradient


class Operation:
    """Tensors go in and come out by position. Each program is compiled when it is first needed."""

    def __init__(self, module: Module, threads: int) -> None:
        self.module, self.threads = module, threads
        self.inference = _Program(module, threads)
        self._gradients: dict[tuple[bool, ...], _Gradient] = {}

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        active = tuple([tensor.requires_grad for tensor in tensors]) if torch.is_grad_enabled() else ()
        gradient = None
        if True in active:
            gradient = self._gradients.get(active) or self._gradients.setdefault(active, _Gradient(self, active))
        # Inference goes through autograd too, so that forward mode and tracing cannot take it for a constant.
        return _Function.apply(self, gradient, *tensors)  # type: ignore[no-any-return,no-untyped-call]


class _Program:
    def __init__(self, module: Module, threads: int) -> None:
        self._module, self._threads, self._names = module, threads, list(module.inputs)
        self._model: Model | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self._model is None:
            self._model = compile(self._module, threads=self._threads)
        arrays = [tensor.contiguous().numpy() for tensor in tensors]
        return list(map(torch.from_numpy, self._model.run(dict(zip(self._names, arrays, strict=True))).values()))


class _Gradient:
    """The programs for one choice of the inputs that need gradients."""

    def __init__(self, operation: Operation, active: Sequence[bool]) -> None:
        stages = stage_gradient(operation.module, active)
        self.active, self.residuals = active, stages.residuals
        self.forward = _Program(stages.forward, operation.threads)
        self.backward = _Program(stages.backward, operation.threads)
        self.joint = Operation(stages.joint, operation.threads)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, gradient: _Gradient | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        if gradient is None:
            return tuple(operation.inference(inputs))
        results = gradient.forward(inputs)
        ctx.gradient = gradient
        ctx.save_for_backward(*inputs, *[results[place] for place in gradient.residuals])
        return tuple(results[: len(operation.module.output_names)])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        gradient, saved = ctx.gradient, ctx.saved_tensors
        if torch.is_grad_enabled():
            # With create_graph=True the gradients need a history, which the residuals do not have.
            found = iter(gradient.joint(*saved[: len(gradient.active)], *seeds))
        else:
            found = iter(gradient.backward([*saved, *seeds]))
        return None, None, *[next(found) if wanted else None for wanted in gradient.active]
