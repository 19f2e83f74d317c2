"""Stacked recurrent layers with PyTorch's arguments and parameters. A layer is a description, and holds no weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.random import default_rng  # now, as NumPy's late import of it would not be safe beside a fork

from lstmc.errors import Error
from lstmc.frontend.library import cells, random
from lstmc.frontend.library.cells import Cell, CellWeights
from lstmc.frontend.library.onnx_recurrent import recurrent_operator
from lstmc.frontend.nn import layouts
from lstmc.frontend.nn.architecture import LayerSpec, output_size, parameter_shapes, parameter_values, suffixes
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.indexing import index_array
from lstmc.frontend.tracing.promotion import common_dtype
from lstmc.frontend.tracing.random import whole_number
from lstmc.frontend.tracing.staging import operation, value_of
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Builder, TensorType, Value
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import FLOAT32, FLOAT64, Array, DType, as_dtype, is_float, shape_text
from lstmc.support.arguments import explained

_WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


@dataclass(frozen=True)
class RecurrentLayer(LayerSpec):
    state_names: ClassVar[tuple[str, ...]] = ("h",)

    @explained
    def init(self, seed: int = 0, *, dtype: Any = "float32") -> dict[str, Array]:
        """New parameters, uniform within 1 / sqrt(hidden_size) as in PyTorch."""
        if not isinstance(seed, int | np.integer) or seed < 0 or not is_float(as_dtype(dtype)):
            raise Error(f"init takes a seed of 0 or more and a float dtype, not {seed!r} and {dtype!r}")
        generator, bound = default_rng(seed), self.hidden_size**-0.5
        types = {name: TensorType(shape, dtype) for name, shape in parameter_shapes(self).items()}
        return {name: generator.uniform(-bound, bound, t.shape).astype(t.dtype) for name, t in types.items()}  # type: ignore[arg-type]

    @operation
    def __call__(
        self,
        params: Mapping[str, Any],
        x: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        training: bool = False,
        seed: Any = None,
    ) -> tuple[Any, Any]:
        """The last layer's output at every step, and the final state: `(h, c)` for an LSTM, else `h`.

        `x` is [T, B, input], or [B, T, input] with `batch_first`, or [T, input] for one sequence. A state is
        [layers * directions, B, size], without B for one sequence, and starts at zero unless it is given. Past a
        row's entry in `lengths` the output is zero and the state holds. Dropout needs `training` and a `seed`.
        """
        b, weights = builder(), parameter_values(self, params)
        dtype = FLOAT64 if any(w.dtype == FLOAT64 for w in weights.values()) else FLOAT32
        y = b.cast(value_of(x, "x"), dtype)
        if y.rank not in (2, 3) or not b.sizes.match(y.shape[-1], self.input_size):
            wanted = f"[{'B, T' if self.batch_first else 'T, B'}, {self.input_size}]"
            raise Error(f"x has shape {shape_text(y.shape)}, but the layer takes {wanted} or [T, {self.input_size}]")
        batched = y.rank == 3
        y = b.swap_axes(y, 0, int(self.batch_first)) if batched else b.expand_dims(y, 1)
        initial = self._initial_state(b, state, y.shape[1] if batched else None, dtype)
        mask = None if lengths is None else cells.step_mask(b, _lengths(b, lengths, batched), y)
        key = random.seeded(b, _seed(seed)) if self.dropout and self.num_layers > 1 and training else None

        def cell(suffix: str) -> Cell:
            found = [weights.get(name + suffix) for name in _WEIGHT_NAMES]
            if dtype == FLOAT64:  # the cells widen narrow floats to float32 themselves
                found = [w and b.cast(w, dtype) for w in found]
            return self._cell(b, CellWeights(*found))  # type: ignore[arg-type]

        finals: list[tuple[Value, ...]] = []
        for depth, directions in enumerate(suffixes(self)):
            if key and depth:
                y = random.dropout(b, random.folded(b, key, b.dim(depth)), y, self.dropout)
            states = initial[depth * len(directions) :]
            outputs, *final = cells.run_directions(b, list(map(cell, directions)), y, states, mask)
            y = b.concat(outputs, -1)
            finals += zip(*final, strict=True)

        y = b.swap_axes(y, 0, int(self.batch_first)) if batched else b.squeeze(y, 1)
        last = tuple(b.stack(parts) if batched else b.concat(parts) for parts in zip(*finals, strict=True))
        return y, last if len(last) > 1 else last[0]

    @explained
    @operation
    def import_weights(self, w: Any, layout: str = "cudnn") -> Any:
        """Parameters from the layout "cudnn", "combined", "keras" or "onnx". Gradients flow back to `w`."""
        params = layouts.lookup(self, layout).read(builder(), self, w)
        return {name: params[name] for name in parameter_shapes(self)}

    @explained
    @operation
    def export_weights(self, params: Mapping[str, Any], layout: str = "cudnn") -> Any:
        """The parameters in one of the layouts of `import_weights`."""
        b, weights = builder(), parameter_values(self, params)
        dtype = common_dtype([Tracer(w) for w in weights.values()])
        return layouts.lookup(self, layout).write(b, self, {name: b.cast(w, dtype) for name, w in weights.items()})

    def _cell(self, b: Builder, weights: CellWeights) -> Cell:
        return cells.CELLS[self.kind](b, weights)

    def _initial_state(self, b: Builder, state: Any, batch: Dim | None, dtype: DType) -> list[list[Value]]:
        """The [B, size] parts of the state, for each layer and direction."""
        count = len(self.state_names)
        parts = [None] * count if state is None else [state] if count == 1 else state
        if not isinstance(parts, tuple | list) or len(parts) != count:
            raise Error(f"the state of an {self.kind} is a pair (h, c)")
        runs = self.num_layers * (1 + self.bidirectional)
        columns = []
        for name, part, size in zip(self.state_names, parts, (output_size(self), self.hidden_size), strict=False):
            shape = (runs, size) if batch is None else (runs, batch, size)
            row = (1 if batch is None else batch, size)
            value = None if part is None else b.cast(value_of(part, f"the state {name}"), dtype)
            if value and not b.sizes.match_shapes(value.shape, shape):
                raise Error(
                    f"the state {name} has shape {shape_text(value.shape)}, but must be {shape_text(shape)}: "
                    f"[layers * directions, {'' if batch is None else 'batch, '}size]"
                )
            columns.append(
                [b.reshape(b.index(value, 0, i), row) if value else b.full(row, 0, dtype) for i in range(runs)]
            )
        return [list(parts) for parts in zip(*columns, strict=True)]


@explained
@dataclass(frozen=True)
class LSTM(RecurrentLayer):
    """As `torch.nn.LSTM`: gates i, f, g, o."""

    kind, state_names = "LSTM", ("h", "c")


@explained
@dataclass(frozen=True)
class GRU(RecurrentLayer):
    """As `torch.nn.GRU`: gates r, z, n, with the reset applied after the product."""

    kind = "GRU"


@explained
@dataclass(frozen=True)
class RNN(RecurrentLayer):
    """As `torch.nn.RNN`, with a `nonlinearity` of "tanh" or "relu"."""

    kind = "RNN"

    nonlinearity: str = field(default="tanh", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nonlinearity not in ("tanh", "relu"):
            raise Error(f"nonlinearity must be 'tanh' or 'relu', not {self.nonlinearity!r}")

    def _cell(self, b: Builder, weights: CellWeights) -> Cell:
        return cells.rnn_cell(b, weights, activation=Builder.tanh if self.nonlinearity == "tanh" else Builder.relu)


@operation
def onnx_lstm(
    X: Any,
    W: Any,
    R: Any,
    B: Any = None,
    sequence_lens: Any = None,
    initial_h: Any = None,
    initial_c: Any = None,
    P: Any = None,
    **attributes: Any,
) -> tuple[Any, ...]:
    """ONNX's LSTM operator, with all of its attributes. Gives `(Y, Y_h, Y_c)`.

    Floats of several types are converted to that of W, or to float32 if that is narrower.
    """
    b = builder()
    given = {"X": X, "W": W, "R": R, "B": B, "sequence_lens": sequence_lens}
    given |= {"initial_h": initial_h, "initial_c": initial_c, "P": P}
    values = {name: value_of(array, name) for name, array in given.items() if array is not None}
    floats = {name: value.dtype for name, value in values.items() if is_float(value.dtype) and name != "sequence_lens"}
    dtype = floats.get("W", FLOAT32)
    if dtype != FLOAT64 and len(set(floats.values())) > 1:
        dtype = FLOAT32
    values |= {name: b.cast(values[name], dtype) for name in floats}
    attributes = {name: _as_json(x) for name, x in attributes.items()}
    # The outputs that the states reach are not known until the whole function is traced.
    inputs, unknown = [values.get(name) for name in given], ["?"]
    return tuple(recurrent_operator(b, "LSTM", inputs, attributes, state_outputs=(unknown, unknown)))


def _as_json(attribute: Any) -> Any:
    """The onnx package gives the strings in a node's attributes as bytes, and ONNX writes a flag as an integer."""
    plain = attribute.tolist() if isinstance(attribute, np.ndarray | np.generic) else attribute
    if isinstance(plain, list | tuple):
        return list(map(_as_json, plain))
    if isinstance(plain, bytes):
        return plain.decode(errors="replace")
    return int(plain) if isinstance(plain, bool) else plain


def _lengths(b: Builder, lengths: Any, batched: bool) -> Value:
    value = index_array(lengths, "lengths")
    return b.reshape(value, (1,)) if value.rank == 0 and not batched else value


def _seed(seed: Any) -> Value:
    if seed is None:
        raise Error("dropout in training needs a seed; pass seed=, with a new integer at each step")
    return whole_number(seed, "seed")
