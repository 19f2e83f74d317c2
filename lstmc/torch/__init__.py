"""PyTorch modules compiled for the CPU, forward and backward, and drop-ins for `torch.nn.LSTM` and `GRU`."""

from __future__ import annotations

import functools
import operator
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from lstmc.compiler.jit import trace as trace_function
from lstmc.errors import Error
from lstmc.frontend.nn import layers
from lstmc.frontend.nn.architecture import output_size, parameter_shapes
from lstmc.ir import TensorType

try:
    import torch
except ImportError:
    raise Error("lstmc.torch needs PyTorch; install lstmc[torch]") from None

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from lstmc.torch.accelerated import accelerate, explain, restore
from lstmc.torch.autograd import Operation, Sources, is_being_transformed
from lstmc.torch.compiled import compile
from lstmc.torch.traced import trace

__all__ = ["GRU", "LSTM", "accelerate", "compile", "explain", "restore", "trace"]

_SETTINGS = operator.attrgetter(
    "input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional", "proj_size"
)
_FEW_ROWS = 6
_DTYPES = {torch.float32: "float32", torch.float64: "float64"}


class _Compiled(torch.nn.RNNBase):
    """Only `forward` is replaced, and compiled code is kept outside the module, so all else is PyTorch's own."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().__init__(*args, **kwargs)
        except (TypeError, ValueError) as error:
            raise Error(f"cannot make this {type(self).__name__}: {error}") from None

    def forward(self, input: Any, hx: Any = None) -> Any:
        if isinstance(input, torch.fx.Proxy):
            return self._as_fx_node(input, hx)
        if is_being_transformed() or (getattr(input, "is_meta", False) and next(self.parameters()).is_meta):
            return super().forward(input, hx)
        # torch.compile would trace lstmc itself. Hiding from it loads it, so that is done only once it is loaded.
        return self._hidden_forward(input, hx) if "torch._dynamo" in sys.modules else self._forward(input, hx)

    def _as_fx_node(self, input: torch.fx.Proxy, hx: Any) -> torch.fx.Proxy:
        """One call of this module, as torch.fx records for PyTorch's own layers."""
        tracer: Any = input.tracer
        if not (path := tracer.path_of_module(self)):
            raise Error("torch.fx cannot look inside a recurrent layer; trace a module that holds the layer")
        node: torch.fx.Proxy = tracer.create_proxy("call_module", path, (input, hx), {})
        return node

    def __setattr__(self, name: str, value: Any) -> None:
        # PyTorch's quantisers choose modules by their exact type. This assignment is the only sign of their visit.
        if name == "qconfig":
            warnings.warn(
                f"torch.ao.quantization leaves lstmc.torch.{self.mode} in floats; for int8 use lstmc.compile("
                f"lstmc.torch.trace(model, inputs), precision='int8'), or build the model with torch.nn.{self.mode}",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> NoReturn:
        # Giving PyTorch's own module would work, but torch.jit.script would also put it into the original model.
        raise Error(
            f"torch.jit.script cannot compile lstmc.torch.{self.mode}, which runs code outside PyTorch; use "
            f"torch.export or torch.jit.trace, or build the model with torch.nn.{self.mode} and load its state dict"
        )

    def _forward(self, input: Any, hx: Any) -> Any:
        is_lstm = self.mode == "LSTM"
        if is_lstm and hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise Error("the state of an LSTM is a pair (h, c)")
        state = [] if hx is None else list(hx) if is_lstm else [hx]
        for tensor in (input.data if isinstance(input, PackedSequence) else input, *state):
            if not isinstance(tensor, Tensor):
                raise Error(f"the input and the state must be tensors, not {type(tensor).__name__}")
        if isinstance(input, PackedSequence):
            y, *state = self._run_packed(input, state)
        elif input.dim() == 2:
            axis = 0 if self.batch_first else 1
            y, *state = self._run(input.unsqueeze(axis), [part.unsqueeze(min(part.dim(), 1)) for part in state])
            y, state = y.squeeze(axis), [part.squeeze(1) for part in state]
        else:
            y, *state = self._run(input, state)
        return y, tuple(state) if is_lstm else state[0]

    _hidden_forward = torch._disable_dynamo(_forward)  # type: ignore[attr-defined]

    def _run_packed(self, packed: PackedSequence, state: list[Tensor]) -> list[Any]:
        x, lengths = pad_packed_sequence(packed, self.batch_first)
        y, *state = self._run(x, state, lengths)
        if (order := packed.sorted_indices) is not None:
            y, lengths = y.index_select(0 if self.batch_first else 1, order), lengths[order]
        data = pack_padded_sequence(y, lengths, self.batch_first).data
        return [PackedSequence(data, packed.batch_sizes, packed.sorted_indices, packed.unsorted_indices), *state]

    def _run(self, x: Tensor, state: list[Tensor], lengths: Tensor | None = None) -> tuple[Tensor, ...]:
        # PyTorch runs on this list, which weight dropout may write to. Its own test for a stale one is slow.
        if not all(map(operator.is_, self._flat_weights, map(self._parameters.get, self._flat_weights_names))):
            self._update_flat_weights()
        weights: list[Any] = self._flat_weights
        floats, dtype = [x, *state, *weights], weights[0].dtype
        wide = dtype if dtype in _DTYPES else torch.float32
        if {tensor.dtype for tensor in floats} != {wide}:
            floats = [_widened(tensor, dtype, wide) for tensor in floats]
        extras = [] if lengths is None else [lengths]
        if drops := bool(self.training and self.dropout and self.num_layers > 1):
            extras.append(torch.randint(2**62, (), device="cpu"))
        # A rollout's single step has code of its own, which reads the weights as they lie and does not pack them.
        is_one_step = x.dim() == 3 and x.shape[self.batch_first] == 1
        sizes = x.shape[:2] if is_one_step and x.shape[0] * x.shape[1] <= _FEW_ROWS else None
        variant = (_DTYPES[wide], sizes, bool(state), lengths is not None, drops, torch.get_num_threads())
        operation = _operation(self.mode, _SETTINGS(self), *variant)
        sources = self._one_step_sources(len(floats)) if is_one_step and self.proj_size else None
        results = operation(*floats, *extras, sources=sources)
        if self.batch_first:
            results = results[0].transpose(0, 1), *results[1:]
        return results if wide is dtype else tuple(result.to(dtype) for result in results)

    def _one_step_sources(self, count: int) -> Sources:
        """After one step, c does not depend on the last layer's projection, which then gets None for a gradient."""
        names = enumerate(self._flat_weights_names, count - len(self._flat_weights_names))
        every = frozenset(range(count))
        return every, every, every - {i for i, name in names if name.startswith(f"weight_hr_l{self.num_layers - 1}")}


class LSTM(_Compiled, torch.nn.LSTM):
    """`torch.nn.LSTM`, with the same arguments, parameters, state dict and results."""


class GRU(_Compiled, torch.nn.GRU):
    """`torch.nn.GRU`, with the same arguments, parameters, state dict and results."""


def _widened(tensor: Tensor, weights: torch.dtype, wide: torch.dtype) -> Tensor:
    if not weights.is_floating_point:
        raise Error(f"the weights must be floats, not {weights}")
    if tensor.dtype is not weights and not (torch.is_autocast_enabled("cpu") and tensor.is_floating_point()):
        raise Error(f"the weights are {weights}, but are given a tensor of {tensor.dtype}; convert it with .to()")
    return tensor.to(wide)


@functools.lru_cache(maxsize=256)
def _operation(
    mode: str,
    settings: tuple[Any, ...],
    dtype: str,
    sizes: tuple[int, ...] | None,
    has_state: bool,
    has_lengths: bool,
    drops: bool,
    threads: int,
) -> Operation:
    """(x, *state, *weights, lengths, seed) -> (y, *state), for every length and batch size, or for `sizes`."""
    layer = (layers.LSTM if mode == "LSTM" else layers.GRU)(*settings)
    runs = layer.num_layers * (1 + layer.bidirectional)
    state_sizes = (output_size(layer), layer.hidden_size)[: len(layer.state_names)]

    def forward(input: Any, hx: Any, weights: Any, lengths: Any, seed: Any) -> Any:
        y, state = layer(weights, input, hx, lengths=lengths, training=drops, seed=seed)
        # PyTorch stores y with time first whatever its shape, and code that calls `view` depends on that.
        return y.swapaxes(0, int(layer.batch_first)), state

    leading: Sequence[int | str] = sizes or ("BT" if layer.batch_first else "TB")
    batch = leading[not layer.batch_first]
    state = [TensorType((runs, batch, size), dtype) for size in state_sizes]
    module = trace_function(
        forward,
        TensorType((*leading, layer.input_size), dtype),
        None if not has_state else state if len(state) > 1 else state[0],
        {name: TensorType(shape, dtype) for name, shape in parameter_shapes(layer).items()},
        TensorType((batch,), "int64") if has_lengths else None,
        TensorType((), "int64") if drops else None,
    )
    return Operation(module, threads=threads)
