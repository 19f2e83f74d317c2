"""Operators of our own, put in the place of those that a trace would unroll."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import EllipsisType, NoneType
from typing import Any
from unittest import mock

import optree
import torch
from torch import Tensor

from lstmc.errors import Error
from lstmc.torch.courses import SYMBOLIC
from lstmc.torch.origins import PACKERS, calling_module, current_line
from lstmc.torch.trees import tensors_in

_RECURRENT = {getattr(torch, name): name for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
_CELLS = {getattr(torch, f"{name}_cell"): name for name in _RECURRENT.values()}
_FILLS: dict[Any, int] = {torch.full: 1, torch.full_like: 1, Tensor.new_full: 2}  # the places of their values
_BASIC_INDICES = (int, torch.SymInt, slice, NoneType, EllipsisType)
_PACKED = (
    "a packed sequence has a size that the data decides, so it may only go through recurrent layers, and be "
    "returned only if it came as an argument; compute with padded tensors and their lengths"
)

# PyTorch finds the shapes of its own recurrent operators by unrolling them, which is slow and fixes the length.
_operators: Any = torch.library.Library("lstmc", "FRAGMENT")  # type: ignore[no-untyped-call]
_operators.define(
    "recurrent(Tensor x, Tensor[] state, Tensor[] weights, str mode, bool bias, Tensor? lengths) -> Tensor[]"
)
_operators.define("cell(Tensor x, Tensor[] state, Tensor[] weights, str mode) -> Tensor[]")
_operators.impl("cell", lambda x, state, *settings: [part.new_empty(part.shape) for part in state], "Meta")
_operators.define("reaching_end(Tensor x, Tensor lengths) -> Tensor")
_operators.impl("reaching_end", lambda x, lengths: torch.empty_like(x), "Meta")


def _recurrent_shapes(x: Tensor, state: list[Tensor], *settings: Any) -> list[Tensor]:
    directions, batch, size = state[0].shape
    return [x.new_empty(x.shape[0], batch, directions * size), *(part.new_empty(part.shape) for part in state)]


_operators.impl("recurrent", _recurrent_shapes, "Meta")

# PyTorch's own operator takes a plain integer for the length, which would fix the size that it came from.
_operators.define(
    "istft(Tensor x, int n_fft, int? hop_length=None, int? win_length=None, Tensor? window=None, bool center=True, "
    "bool normalized=False, bool? onesided=None, SymInt? length=None, bool return_complex=False) -> Tensor"
)


def _signal_shape(x: Tensor, n_fft: int, hop: Any = None, *settings: Any) -> Tensor:
    center, length = (settings[place] if place < len(settings) else usual for place, usual in ((2, True), (5, None)))
    covered = (x.shape[-1] - 1) * (hop or n_fft // 4) + (n_fft % 2 if center else n_fft)
    return x.new_empty(*x.shape[:-2], covered if length is None else length, dtype=x.dtype.to_real())


_operators.impl("istft", _signal_shape, "Meta")


class Substitutions(torch.overrides.TorchFunctionMode):
    """Keeps recurrent layers whole, and refuses what a trace would lose."""

    def __init__(self) -> None:
        super().__init__()
        self._packed: dict[Tensor, tuple[Tensor, Tensor]] = {}  # from stand-ins to [T, B, ...] and the lengths
        self._packing_line = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._packed and calling_module() not in PACKERS:
            self.confirm(tensors_in([args, kwargs]))
        if func in (Tensor.register_hook, Tensor.data.__set__):  # type: ignore[attr-defined]
            raise NotImplementedError("a hook on a tensor, or an assignment to .data, would be lost; move it out")
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward, Tensor.retain_grad):
            raise NotImplementedError("autograd sees nothing within a compiled call; take gradients outside forward")
        if func in (Tensor.grad.__get__, Tensor.grad.__set__):  # type: ignore[union-attr]
            raise NotImplementedError("a tensor's .grad is not a part of a compiled call; use it outside forward")
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        # PyTorch's own constructor would fix the numbers.
        if func is torch.tensor and args and any(isinstance(x, SYMBOLIC) for x in optree.tree_leaves(args[0])):
            return torch._refs.tensor(*args, **kwargs)  # type: ignore[no-untyped-call]
        if (place := _FILLS.get(func)) and args[place:] and isinstance(value := args[place], Tensor):
            # PyTorch would read the number from the tensor. Any of its kind gives the result its type.
            number = torch._prims_common.dtype_to_type(value.dtype)()
            return func(*args[:place], number, *args[place + 1 :], **kwargs).copy_(value.detach())
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            args = *_selected(*args[:2]), *args[2:]
        if func is torch.istft and args:
            return torch.ops.lstmc.istft(*args, **kwargs)
        if mode := _CELLS.get(func):
            return _cell(mode, *args, **kwargs)
        if func is torch._pack_padded_sequence:
            x, lengths = args[0].transpose(0, int(args[2])), args[1]
            return self._stand_in(x, lengths, x.new_empty(0, *x.shape[2:])), self._stand_in(x, lengths, lengths[:0])
        if func is torch._pad_packed_sequence:
            return _padded(*self._unpacked(args[0]), *args[2:])
        if func is Tensor.__getitem__ and args[0] in self._packed:
            return self._unpacked(args[0])[0].shape[1]  # batch_sizes[0]
        if func in _RECURRENT and isinstance(args[3], list):
            x, lengths = self._unpacked(args[0])
            y, *state = _stacked_layers(_RECURRENT[func], lengths, x, *args[2:], False)
            return self._stand_in(y, lengths, y.new_empty(0, y.shape[2])), *state
        return _stacked_layers(_RECURRENT[func], None, *args) if func in _RECURRENT else func(*args, **kwargs)

    def _stand_in(self, padded: Tensor, lengths: Tensor, empty: Tensor) -> Tensor:
        """For a packed sequence's `data` or `batch_sizes`. PyTorch's own layers read only its rank, type and width."""
        self._packed[stand_in := empty.detach()], self._packing_line = (padded, lengths), current_line()
        return stand_in

    def _unpacked(self, data: Tensor) -> tuple[Tensor, Tensor]:
        if data not in self._packed:
            raise NotImplementedError(_PACKED)
        return self._packed[data]

    def confirm(self, tensors: Sequence[Tensor]) -> None:
        """Refuse the stand-ins for a packed sequence."""
        if any(x in self._packed for x in tensors):
            raise Error(f"{self._packing_line}: {_PACKED}")


def symbolic_math() -> Any:
    """Within this block, the functions of `math` that schedules use leave a symbolic number symbolic."""

    def extended(own: Callable[..., float], symbolic: Callable[[Any], Any]) -> Callable[..., Any]:
        return lambda x, *rest: symbolic(x * 1.0) if type(x) in SYMBOLIC and not rest else own(x, *rest)

    return mock.patch.multiple(
        math,
        exp=extended(math.exp, lambda x: math.e**x),
        log=extended(math.log, lambda x: x.__sym_log2__() * math.log(2)),
        sqrt=extended(math.sqrt, lambda x: x.__sym_sqrt__()),
        cos=extended(math.cos, lambda x: x.__sym_cos__()),
    )


def _selected(x: Tensor, key: Any) -> tuple[Tensor, Any]:
    """Apply the symbolic integers of an index, which PyTorch would fix. Also gives the rest of the index."""
    items = key if type(key) is tuple else (key,)
    place = next((i for i, item in enumerate(items) if isinstance(item, torch.SymInt)), None)
    if place is None or not all(type(y) in _BASIC_INDICES or getattr(y, "dtype", None) is torch.int64 for y in items):
        return x, key  # a mask may take any number of axes
    before, after = items[:place], items[place + 1 :]
    if any(item is ... for item in before):
        axis = -1 - sum(item is not None for item in after)
    else:
        axis = sum(item is not None for item in before)
    return _selected(x.select(axis, items[place]), (*before, *after))


def _cell(mode: str, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    # Autograd does not look into a list that may hold None.
    biases = [w_ih.new_zeros(len(w_ih)) if bias is None else bias for bias in (b_ih, b_hh)]
    state = torch.ops.lstmc.cell(input, hx if mode == "lstm" else [hx], [w_ih, w_hh, *biases], mode)
    return tuple(state) if mode == "lstm" else state[0]


def _padded(x: Tensor, lengths: Tensor, batch_first: bool, value: float, total: Any) -> tuple[Tensor, Tensor]:
    """Without a `total_length`, `total` is that of the stand-in, 0. PyTorch would then cut at the longest sequence."""
    if isinstance(total, int) and not total:
        x = torch.ops.lstmc.reaching_end(x, lengths)
    elif str(total) != str(x.shape[0]):  # comparing the sizes themselves would tie the trace to one answer
        x = torch.cat([x, x.new_zeros(total, *x.shape[1:])])[:total]
        x = torch.ops.lstmc.reaching_end(x, lengths.clamp(min=total))
    is_padding = torch.arange(x.shape[0])[:, None] >= lengths
    return x.masked_fill(is_padding[(..., *[None] * (x.dim() - 2))], value).transpose(0, int(batch_first)), lengths


def _stacked_layers(
    mode: str, lengths: Tensor | None, x: Tensor, hx: Any, weights: Sequence[Tensor], *settings: Any
) -> tuple[Tensor, ...]:
    bias, layers, dropout, training, bidirectional, batch_first = settings
    count, directions, finals = len(weights) // layers, 1 + bidirectional, []
    x = x.transpose(0, int(batch_first))
    for depth in range(layers):
        state = [part.narrow(0, depth * directions, directions) for part in (hx if mode == "lstm" else [hx])]
        x = torch.dropout(x, dropout, True) if depth and dropout and training else x
        x, *final = torch.ops.lstmc.recurrent(
            x, state, weights[depth * count : (depth + 1) * count], mode, bias, lengths
        )
        finals.append(final)
    return x.transpose(0, int(batch_first)), *(torch.cat(parts) for parts in zip(*finals, strict=True))
