"""Running a translation on a call's tensors, and comparing that with PyTorch's own run."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.ir.building.rewriting import builder_for
from lstmc.passes.loops.loop import copy_nodes
from lstmc.passes.pipeline import conversion
from lstmc.passes.runner import run
from lstmc.torch.autograd import Operation
from lstmc.torch.calls import Call, Layout
from lstmc.torch.operators.random import STILL
from lstmc.torch.translation import Translation

# Relative to a tensor's largest element. A wrong guess about a loop is off by far more, and rounding by less.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 2e-2}
_STILL_SEED = -(2**62)


class Executable:
    def __init__(self, translation: Translation, precision: str | None, threads: int) -> None:
        self.translation = translation
        # Like PyTorch, it gives no gradient to a tensor that it does not read.
        module, self._places = _without_unread_inputs(translation.module)
        self._exact = Operation(module, threads)
        self._operation = Operation(run(module, conversion(precision, None)), threads) if precision else self._exact

    def __call__(self, call: Call) -> Any:
        if self.translation.written:
            self._refuse_aliases(call)
        seed = [torch.randint(2**62, ())] if self.translation.is_random else []
        return call.finish(self._run(self._operation, [*call.tensors, *seed]), self.translation.layout)

    def _refuse_aliases(self, call: Call) -> None:
        """The trace has a copy for each name, so a write under one would not show under another."""
        starts = {i: x.data_ptr() for i, x in enumerate(call.tensors) if x.numel()}
        counts = Counter(starts[i] for i in {*self._places, *self.translation.written} if i in starts)
        for place in self.translation.written:
            if place in starts and counts[starts[place]] > 1:
                names = [name for i, name in enumerate(call.names()) if starts.get(i) == starts[place]]
                raise Error(f"forward writes to one tensor that is known as {' and '.join(names)}; clone it for each")

    def fits(self, call: Call) -> bool:
        """Whether the tensors that it reads have its shapes. One that `forward` only stores may have any."""
        sizes: dict[Any, int] = {}
        params, shapes = self.translation.module.main.params, call.shapes
        axes = (axis for i in self._places if i < len(shapes) for axis in zip(params[i].shape, shapes[i], strict=True))
        return all(size == (dim if isinstance(dim, int) else sizes.setdefault(dim, size)) for dim, size in axes)

    def agrees(self, call: Call, tensors: Sequence[Tensor]) -> bool:
        """Whether it gives PyTorch's results for these tensors, and where autograd is on, PyTorch's gradients."""
        still: Any = _Still if self.translation.is_random else contextlib.nullcontext
        own = self.translation.layout
        with undisturbed():
            tensors = list(map(_telling, tensors))
            leaves, given = copies(tensors)
            try:
                with still():
                    outputs, layout = call.run(given)
                expected = _Outcome.of(outputs, given, leaves, layout)
            except Exception as error:
                raise Error(f"{type(call.module).__name__} fails in PyTorch on these inputs: {error}") from error
            if layout != (own if torch.is_grad_enabled() else replace(own, differentiable=layout.differentiable)):
                return False
            leaves, given = copies(tensors)
            try:
                results = self._run(self._exact, [*given, torch.tensor(_STILL_SEED)])
                return _Outcome.of(results, given, leaves, layout).is_close(expected)
            except Error:
                return False

    def _run(self, operation: Operation, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        written = self.translation.written
        # The backward pass may read what is about to be overwritten.
        results = operation(*[tensors[i].clone() if i in written else tensors[i] for i in self._places])
        count = len(results) - len(written)
        for place, contents in zip(written, results[count:], strict=True):
            tensors[place].copy_(contents if tensors[place].requires_grad else contents.detach())
        return results[:count]


def _without_unread_inputs(module: Module) -> tuple[Module, list[int]]:
    """Also gives the places of the inputs that are left. One that has a symbolic size stays."""
    main, b = module.main, builder_for(module)
    kept = {
        place: x for place, x in enumerate(main.params) if main.users[x] or x in main.results or not x.type.is_static
    }
    values = {x: b.input(x.name, x.type) for x in kept.values()}
    copy_nodes(b, main.nodes, values)
    return b.module({name: values[x] for name, x in zip(module.output_names, main.results, strict=True)}), list(kept)


def _telling(x: Tensor) -> Tensor:
    """Noise for zeros, such as those of a warm-up or of a last layer at first, through which any guess would pass."""
    if not x.is_floating_point() or x.any():
        return x
    return (torch.rand_like(x) / 8).requires_grad_(x.requires_grad)


def copies(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The leaves that take the gradients, and copies of the tensors, which may be written to."""
    leaves = [x.detach().requires_grad_() if x.requires_grad else x for x in tensors]
    return [x for x in leaves if x.requires_grad], [x.clone(memory_format=torch.contiguous_format) for x in leaves]


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """For runs of the module that its user did not ask for."""
    # Checkpointing would count what these runs save, and repeat the whole call to get it back.
    is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    with (
        torch.random.fork_rng(devices=[]),
        torch.autocast("cpu", enabled=False),
        unhooked if is_hooked else contextlib.nullcontext(),
    ):
        yield


@dataclass(frozen=True)
class _Outcome:
    values: Sequence[Tensor]  # the outputs, and the inputs as the run left them
    gradients: Sequence[Tensor]

    @classmethod
    def of(cls, outputs: Sequence[Tensor], given: Sequence[Tensor], leaves: Sequence[Tensor], layout: Layout) -> Self:
        generator = torch.Generator().manual_seed(0)
        chosen = itertools.compress(outputs, layout.differentiable)
        total = sum((x * torch.randn(x.shape, generator=generator)).sum() for x in chosen)
        if isinstance(total, Tensor) and total.requires_grad:
            return cls([*outputs, *given], torch.autograd.grad(total, leaves, materialize_grads=True))
        return cls([*outputs, *given], [torch.zeros_like(leaf) for leaf in leaves])

    def is_close(self, expected: Self) -> bool:
        # A gradient that cancels to zero is all rounding, so it is measured against the others.
        floor = max(map(_largest, expected.gradients), default=0.0) / 100
        pairs = zip(self.gradients, expected.gradients, strict=True)
        return all(map(_is_close, self.values, expected.values)) and all(_is_close(*pair, floor) for pair in pairs)


def _largest(x: Tensor) -> float:
    return float(x.detach().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0


def _is_close(found: Tensor, expected: Tensor, floor: float = 0.0) -> bool:
    if (is_equal := torch.equal(found, expected)) or found.shape != expected.shape or not found.is_floating_point():
        return is_equal
    tolerance = _TOLERANCES[expected.dtype] * max(_largest(expected), floor)
    return torch.allclose(found, expected, rtol=0, atol=tolerance, equal_nan=True)


class _Still(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """PyTorch's random operators, drawing what ours do from a negative seed."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, settings = func.name().removeprefix("aten::").partition(".")[0].rstrip("_"), args[1:]
        if name == "bernoulli":
            kept = (settings[0] if settings else 0.5 if func._schema.is_mutable else args[0]) > STILL
            return func(*args, **(kwargs or {})).copy_(torch.as_tensor(kept))
        result = func(*args, **(kwargs or {}))
        if name == "multinomial":
            return result.copy_(args[0].argmax(-1, keepdim=True))
        if name == "exponential":
            return result.fill_(-math.log1p(-STILL) / (settings[0] if settings else 1))
        if name == "normal" and not func._schema.is_mutable:
            return result.zero_().add_(args[0]).add_(settings[0] if settings else 1, alpha=STILL)
        if name in ("rand", "rand_like", "randn", "randn_like", "uniform", "normal"):
            start, other = settings[0] if settings else 0, settings[1] if settings[1:] else 1
            return result.fill_(start + STILL * (other - start if name == "uniform" else other))
        return result
