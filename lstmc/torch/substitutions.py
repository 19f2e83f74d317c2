"""Operators of our own, put in the place of those that `torch.export` would unroll or forget."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from lstmc.errors import Error
from lstmc.frontend.tracing import trees
from lstmc.torch.origins import noting_line, user_line

_RECURRENT = {getattr(torch, name): name for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
_CELLS = {getattr(torch, f"{name}_cell"): name for name in _RECURRENT.values()}
_NOT_HELD = (
    "a tensor that needs a gradient is neither an argument nor held by the module; "
    "keep layers in torch.nn.ModuleList, and parameters in attributes"
)
_PACKED = (
    "packed sequences have sizes that the data decides; mask the padded steps in the module, "
    "or leave this part uncompiled and build it with lstmc.torch.LSTM or GRU, which take them"
)

# PyTorch finds the shapes of its own recurrent operators by unrolling them, which is slow and fixes the length.
_operators: Any = torch.library.Library("lstmc", "FRAGMENT")  # type: ignore[no-untyped-call]
_operators.define("recurrent(Tensor x, Tensor[] state, Tensor[] weights, str mode, bool bias) -> Tensor[]")
_operators.define("cell(Tensor x, Tensor[] state, Tensor[] weights, str mode) -> Tensor[]")
_operators.impl("cell", lambda x, state, *settings: [part.new_empty(part.shape) for part in state], "Meta")
_operators.define("stop_gradient(Tensor x) -> Tensor")
_operators.impl("stop_gradient", torch.empty_like, "Meta")


def _recurrent_shapes(x: Tensor, state: list[Tensor], *settings: Any) -> list[Tensor]:
    directions, batch, size = state[0].shape
    return [x.new_empty(x.shape[0], batch, directions * size), *(part.new_empty(part.shape) for part in state)]


_operators.impl("recurrent", _recurrent_shapes, "Meta")


class Substitutions(torch.overrides.TorchFunctionMode):
    """Keeps recurrent layers whole, and makes the effect of `detach`, `.data` and `no_grad` an operator."""

    def __init__(self) -> None:
        super().__init__()
        self._stopped: list[tuple[Tensor, str]] = []
        self._line = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with noting_line() as self._line:
            return self._applied(func, args, kwargs)

    def _applied(self, func: Any, args: Any, kwargs: Any) -> Any:
        # The call's own tensors are stand-ins of another type.
        leaves, _ = trees.flatten([args, kwargs])
        if any(type(x) in (Tensor, torch.nn.Parameter) and x.requires_grad for x in leaves):
            raise NotImplementedError(_NOT_HELD)
        if func is torch._pack_padded_sequence or (func in _RECURRENT and isinstance(args[3], list)):
            raise NotImplementedError(_PACKED)
        if func in (Tensor.register_hook, Tensor.data.__set__):  # type: ignore[attr-defined]
            raise NotImplementedError("a hook on a tensor, or an assignment to .data, would be lost; move it out")
        if func in (Tensor.detach, torch.detach, Tensor.data.__get__):  # type: ignore[attr-defined]
            return self._stop(args[0])
        if func is Tensor.detach_ and args[0].requires_grad:
            args[0].detach().copy_(self._stop(args[0]))
        if not torch.is_grad_enabled():
            args, kwargs = optree.tree_map(self._stop, (args, kwargs))  # type: ignore[arg-type]
        if mode := _CELLS.get(func):
            return _cell(mode, *args, **(kwargs or {}))
        return _stacked_layers(_RECURRENT[func], *args) if func in _RECURRENT else func(*args, **(kwargs or {}))

    def confirm(self, outputs: Sequence[Tensor]) -> None:
        """Refuse a trace that would differ from PyTorch's own run."""
        _refuse_custom_gradients(outputs)
        for copy, line in self._stopped:
            if copy._version:
                raise Error(
                    f"{line}: a tensor that needs a gradient is written to through detach, .data or no_grad; "
                    "compute a new tensor, or make this update outside forward"
                )

    def _stop(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.requires_grad:
            return x
        copy = torch.ops.lstmc.stop_gradient(x.detach())
        self._stopped.append((copy, self._line))
        return copy


def _cell(mode: str, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    # Autograd does not look into a list that may hold None.
    biases = [w_ih.new_zeros(len(w_ih)) if bias is None else bias for bias in (b_ih, b_hh)]
    state = torch.ops.lstmc.cell(input, hx if mode == "lstm" else [hx], [w_ih, w_hh, *biases], mode)
    return tuple(state) if mode == "lstm" else state[0]


def _stacked_layers(mode: str, x: Tensor, hx: Any, weights: Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    bias, layers, dropout, training, bidirectional, batch_first = settings
    count, directions, finals = len(weights) // layers, 1 + bidirectional, []
    x = x.transpose(0, int(batch_first))
    for depth in range(layers):
        state = [part.narrow(0, depth * directions, directions) for part in (hx if mode == "lstm" else [hx])]
        x = torch.dropout(x, dropout, True) if depth and dropout and training else x
        x, *final = torch.ops.lstmc.recurrent(x, state, weights[depth * count : (depth + 1) * count], mode, bias)
        finals.append(final)
    return x.transpose(0, int(batch_first)), *(torch.cat(parts) for parts in zip(*finals, strict=True))


def _refuse_custom_gradients(outputs: Sequence[Tensor]) -> None:
    """The exporter would keep such a function's `forward`, and drop its `backward` without a word."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
            if custom := getattr(step, "_forward_cls", None):
                code = custom.forward.__code__
                raise Error(
                    f"{user_line([(code.co_filename, code.co_firstlineno)])}: {custom.__name__} is a "
                    "torch.autograd.Function, whose backward cannot be traced; write a gradient that differs from "
                    "the value with detach, as in soft + (hard - soft).detach()"
                )
