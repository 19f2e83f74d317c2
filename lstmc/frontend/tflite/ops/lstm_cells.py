"""TFLite's two LSTM cells: one in floats, whose weights may be bytes, and one wholly in integers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.library import normalization
from lstmc.frontend.tflite import fixed_point
from lstmc.frontend.tflite.builder import Operand, Operands, TfliteBuilder
from lstmc.frontend.tflite.file import Damaged, Tensor
from lstmc.frontend.tflite.ops.arithmetic import TANH, activated
from lstmc.frontend.tflite.ops.layers import LayerOptions, joined, linear
from lstmc.ir import Value
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import FLOAT32, INT8, INT16, INT32, INT64
from lstmc.passes.precision.integers import QuantisedOperand, integer_product

Step = Callable[[TfliteBuilder, Value, Sequence[Value]], list[Value]]

_INPUT, _FORGET, _CANDIDATE, _OUTPUT = range(4)
_GATE_SCALE = np.float32(2**-12)  # of a gate's input, which is Q3


@dataclass(frozen=True, kw_only=True)
class SequenceOptions(LayerOptions):
    time_major: bool = False


@dataclass(frozen=True, kw_only=True)
class LstmOptions(SequenceOptions):
    cell_clip: float = 0
    proj_clip: float = 0


@dataclass(frozen=True)
class Lstm:
    """One direction. Each list has a place for each gate. An input gate with no weights is one less the next."""

    input: Operands
    recurrent: Operands
    peepholes: Operands
    biases: Operands
    projection: Operand | None
    projection_bias: Operand | None
    h: Operand
    c: Operand
    options: LstmOptions
    norms: Operands = (None,) * 4
    auxiliary: Operands = (None,) * 4

    @property
    def gates(self) -> range:
        return range(_INPUT if self.input[_INPUT] else _FORGET, 4)

    def by_gate(self, parts: Operands, *, optional: bool = False) -> dict[int, Operand]:
        found = {gate: part for gate in self.gates if (part := parts[gate])}
        if len(found) != len(self.gates) and (found or not optional):
            raise Damaged("an LSTM lacks weights for some of its gates")
        return found

    def joined(self, b: TfliteBuilder, parts: Operands) -> Operand:
        return joined(b, list(self.by_gate(parts).values()))

    def split(self, b: TfliteBuilder, x: Value) -> dict[int, Value]:
        return dict(zip(self.gates, b.split(x, -1, len(self.gates)), strict=True))

    def states(self, b: TfliteBuilder) -> list[tuple[Operand, Dim]]:
        """Return h and c, each with its width."""
        units = b.ranked(self.by_gate(self.input)[_OUTPUT].value, 2, "a matrix of weights").shape[0]
        outputs = b.ranked(self.projection.value, 2, "the projection").shape[0] if self.projection else units
        return [(self.h, outputs), (self.c, units)]


def float_cell(b: TfliteBuilder, lstm: Lstm, x: Operand, auxiliary: Operand | None) -> tuple[Value, Step]:
    """Return what the inputs add to the gates in all steps, and the step that takes a row of that."""
    options, activation = lstm.options, lstm.options.fused_activation_function
    norms, biases = lstm.by_gate(lstm.norms, optional=True), lstm.by_gate(lstm.biases)
    from_x = linear(b, x, lstm.joined(b, lstm.input), None, options)
    if auxiliary:
        from_x = b.add(from_x, linear(b, auxiliary, lstm.joined(b, lstm.auxiliary), None, options))
    if not norms:
        from_x = b.add(from_x, b.concat([bias.value for bias in biases.values()]))
    diagonals = {gate: w for gate, w in lstm.by_gate(lstm.recurrent).items() if w.value.rank == 1}
    recurrent = None if len(diagonals) == len(lstm.gates) else lstm.joined(b, lstm.recurrent)
    projection = lstm.projection and joined(b, [lstm.projection])

    def step(b: TfliteBuilder, row: Value, state: Sequence[Value]) -> list[Value]:
        h, c = state
        if recurrent:
            totals = lstm.split(b, b.add(row, linear(b, lstm.h._replace(value=h), recurrent, None, options)))
        else:
            totals = {gate: b.add(x, b.mul(h, diagonals[gate].widened(b))) for gate, x in lstm.split(b, row).items()}

        def total(gate: int, c: Value) -> Value:
            peephole = lstm.peepholes[gate]
            y = b.add(totals[gate], b.mul(peephole.widened(b), c)) if peephole else totals[gate]
            if not norms:
                return y
            y = normalization.standardized(b, y, [-1], 1e-8)[0]
            return normalization.rescaled(b, y, norms[gate].value, biases[gate].value)

        kept = b.sigmoid(total(_FORGET, c))
        admitted = b.sigmoid(total(_INPUT, c)) if _INPUT in totals else b.sub(1, kept)
        c = b.add(b.mul(kept, c), b.mul(admitted, activated(b, total(_CANDIDATE, c), activation)))
        c = _clipped(b, c, options.cell_clip)
        h = b.mul(b.sigmoid(total(_OUTPUT, c)), activated(b, c, activation))
        if projection:
            h = linear(b, lstm.h._replace(value=h), projection, lstm.projection_bias, options)
            h = _clipped(b, h, options.proj_clip)
        return [h, c]

    return from_x, step


def integer_cell(b: TfliteBuilder, lstm: Lstm, x: Operand) -> tuple[Value, Step]:
    """As `float_cell`, for int8 inputs and outputs and an int16 cell. Gates are Q0, and the cell is Qn."""
    intermediates, h, c = b.operator.intermediates, lstm.h.tensor, lstm.c.tensor
    whole_bits = 15 + round(math.log2(_scale(c))) if c.dtype == INT16 else -1
    has_tanh = lstm.options.fused_activation_function == TANH
    if len(intermediates) != 5 or h.dtype != INT8 or not has_tanh or not 0 <= whole_bits <= 6:
        raise Error(
            "in integers it must have int8 outputs, an int16 cell with a range from 1 to 64, tanh, and five "
            "intermediate tensors; convert the model with TFLITE_BUILTINS_INT8"
        )
    norms, biases, hidden = lstm.by_gate(lstm.norms, optional=True), lstm.by_gate(lstm.biases), intermediates[-1]
    input_weights, recurrent_weights = lstm.by_gate(lstm.input), lstm.by_gate(lstm.recurrent)
    cell_clip = _steps(lstm.options.cell_clip, c, fixed_point.ONE)
    from_x = _sums(b, x.value, _zero(x.tensor), lstm.joined(b, lstm.input))
    from_x = from_x if norms else b.add(from_x, b.concat([bias.value for bias in biases.values()]))
    recurrent = lstm.joined(b, lstm.recurrent)

    def step(b: TfliteBuilder, row: Value, state: Sequence[Value]) -> list[Value]:
        from_inputs, from_h = lstm.split(b, row), lstm.split(b, _sums(b, state[0], _zero(h), recurrent))

        def total(gate: int, cell: Value) -> Value:
            terms = [(from_inputs[gate], input_weights[gate], x.tensor), (from_h[gate], recurrent_weights[gate], h)]
            if peephole := lstm.peepholes[gate]:
                terms.append((b.mul(b.cast(peephole.value, INT32), cell), peephole, c))
            y, scale = b.constant(0, INT32), _scale(intermediates[gate]) if norms else _GATE_SCALE
            for sums, weights, source in terms:
                y = fixed_point.saturated(b, b.add(y, _rescaled(b, sums, weights.tensor, source, scale)))
            return _normalised(b, y, norms[gate], biases[gate].value) if norms else y

        cell = b.cast(state[1], INT32)
        kept = fixed_point.sigmoid(b, total(_FORGET, cell))
        admitted = fixed_point.sigmoid(b, total(_INPUT, cell)) if _INPUT in lstm.gates else b.sub(fixed_point.ONE, kept)
        added = b.mul(admitted, fixed_point.tanh(b, total(_CANDIDATE, cell), 3))
        cell = b.add(fixed_point.shifted(b, b.mul(kept, cell), 15), fixed_point.shifted(b, added, 15 + whole_bits))
        cell = _clipped(b, fixed_point.saturated(b, cell), cell_clip)
        y = b.mul(fixed_point.sigmoid(b, total(_OUTPUT, cell)), fixed_point.tanh(b, cell, whole_bits))
        y = fixed_point.rescaled(b, y, float(np.float32(2**-30 / float(_scale(hidden)))))
        if not lstm.projection:
            return [_as_int8(b, y, _zero(hidden)), b.cast(cell, INT16)]
        # Before a projection, LiteRT negates this zero point.
        y = _sums(b, _as_int8(b, y, -_zero(hidden)), -_zero(hidden), lstm.projection)
        y = b.add(y, lstm.projection_bias.value) if lstm.projection_bias else y
        y = _as_int8(b, _rescaled(b, y, lstm.projection.tensor, hidden, _scale(h)), _zero(h))
        return [_clipped(b, y, _steps(lstm.options.proj_clip, h, 127)), b.cast(cell, INT16)]

    return from_x, step


def _sums(b: TfliteBuilder, x: Value, zero: int, weights: Operand) -> Value:
    if (x.dtype, weights.value.dtype) != (INT8, INT8):
        raise Error(f"in integers it multiplies int8 by int8, not {x.dtype} by {weights.value.dtype}")
    left = QuantisedOperand(x, b.constant(zero, INT32) if zero else None)
    return integer_product(b, left, QuantisedOperand(b.transpose(weights.value)), INT32)


def _rescaled(b: TfliteBuilder, sums: Value, weights: Tensor, source: Tensor, scale: np.float32) -> Value:
    with np.errstate(all="ignore"):
        return fixed_point.rescaled(b, sums, float(_scale(weights) * _scale(source) / scale))


def _normalised(b: TfliteBuilder, x: Value, weights: Operand, bias: Value) -> Value:
    """Layer normalisation to Q3, through steps of 2**-10. Only its inverse root is in floats."""
    wide, count, scale = b.cast(x, INT64), b.dim(x.shape[-1]), float(_scale(weights.tensor))
    mean = b.div(b.shift_left(b.reduce_sum(wide, -1, keepdims=True), 10), count)
    squares = b.mul(b.reduce_sum(b.mul(wide, wide), -1, keepdims=True), b.div(2**20, count))
    variance = b.cast(b.shift_right(b.sub(squares, b.mul(mean, mean)), 20), INT32)
    variance = b.select(b.lt(variance, 1), max(1, int(min(10_000 * scale, 2**30))), variance)
    deviation = b.cast(b.sub(b.shift_left(x, 10), b.cast(mean, INT32)), FLOAT32)
    standard = b.cast(b.round(b.div(deviation, b.sqrt(b.cast(variance, FLOAT32)))), INT32)
    y = fixed_point.shifted(b, b.add(b.mul(standard, b.cast(weights.value, INT32)), bias), 10)
    return fixed_point.saturated(b, fixed_point.rescaled(b, y, scale * 2**12))


def _as_int8(b: TfliteBuilder, x: Value, zero: int) -> Value:
    return b.cast(b.minimum(b.maximum(b.add(x, zero), -128), 127), INT8)


def _scale(tensor: Tensor) -> np.float32:
    if not tensor.quantisation or tensor.quantisation.scale.size != 1:
        raise Error(f"the tensor {tensor.name!r} needs a single scale")
    return np.float32(tensor.quantisation.scale)


def _zero(tensor: Tensor) -> int:
    return int(tensor.quantisation.zero.flat[0]) if tensor.quantisation else 0


def _steps(limit: float, tensor: Tensor, most: int) -> int:
    with np.errstate(all="ignore"):
        return int(min(float(np.float32(limit) / _scale(tensor)), most)) if limit > 0 else 0


def _clipped(b: TfliteBuilder, x: Value, limit: float) -> Value:
    return b.clip(x, -limit, limit) if limit > 0 else x
