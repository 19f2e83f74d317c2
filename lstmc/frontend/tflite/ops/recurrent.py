"""The fused recurrent operators. Each keeps its state in variable tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from lstmc.errors import Error
from lstmc.frontend.library import movement
from lstmc.frontend.library.cells import Cell, run_cell
from lstmc.frontend.tflite.builder import Operand, Operands, TfliteBuilder
from lstmc.frontend.tflite.file import Damaged
from lstmc.frontend.tflite.ops.arithmetic import TANH, activated
from lstmc.frontend.tflite.ops.layers import LayerOptions, joined, linear
from lstmc.frontend.tflite.ops.lstm_cells import Lstm, LstmOptions, SequenceOptions, Step, float_cell, integer_cell
from lstmc.frontend.tflite.table import operator
from lstmc.ir import Builder, Value
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import is_float

_BASIC = 1


@dataclass(frozen=True, kw_only=True)
class _BidirectionalOptions(LstmOptions):
    time_major: bool = True


def _state(b: TfliteBuilder, x: Operand, batch: Dim, size: Dim) -> Value:
    """Return a variable as `[batch, size]`. The file has one row for a batch whose size is open."""
    if not x.tensor.is_variable:
        raise Damaged(f"the state {x.tensor.name!r} is not a variable tensor")
    rows = movement.reshape(b, x.value, (-1, size))
    return b.broadcast(rows, (batch, size)) if rows.shape[0] == 1 else b.reshape(rows, (batch, size))


def _required(inputs: Operands, count: int) -> list[Operand]:
    present = [x for x in inputs if x]
    if len(present) != count:
        raise Damaged("the operator lacks an input")
    return present


def _scanned(
    b: TfliteBuilder, step: Step, x: Value, states: Sequence[tuple[Operand, Dim]], time_major: bool, reverse: bool
) -> Value:
    """Run a cell over a sequence, or for one step if `x` is a matrix, and keep its last state in the variables."""
    steps = b.expand_dims(x, 0) if x.rank == 2 else b.move_axis(b.ranked(x, 3, "the input"), 0 if time_major else 1, 0)
    first = [_state(b, state, steps.shape[1], size) for state, size in states]
    y, last = run_cell(b, cast(Cell, step), steps, first, reverse=reverse)
    for (state, _), value in zip(states, last, strict=True):
        b.assign(state.tensor, value)
    return b.squeeze(y, 0) if x.rank == 2 else b.move_axis(y, 0, 0 if time_major else 1)


def _direction(inputs: Operands, states: Operands, options: LstmOptions) -> Lstm:
    """Take the 17 inputs that every LSTM operator lists for a direction."""
    h, c = _required(states, 2)
    peepholes = [*inputs[8:10], None, inputs[10]]
    return Lstm(inputs[:4], inputs[4:8], peepholes, inputs[11:15], inputs[15], inputs[16], h, c, options)


def _run_lstm(b: TfliteBuilder, lstm: Lstm, x: Operand, auxiliary: Operand | None, *, reverse: bool) -> Value:
    x, auxiliary = _with_rows(x), auxiliary and _with_rows(auxiliary)
    rows, step = float_cell(b, lstm, x, auxiliary) if is_float(x.value.dtype) else integer_cell(b, lstm, x)
    return _scanned(b, step, rows, lstm.states(b), lstm.options.time_major, reverse)


def _basic_lstm(b: TfliteBuilder, x: Operand, h: Operand, weights: Operand, bias: Operand, c: Operand) -> list[Value]:
    """One step, with the gates i, g, f and o from one matrix. It also gives the product's input and result."""
    both = _with_rows(x)._replace(value=b.concat([x.value, h.value], -1))
    gates = linear(b, both, joined(b, [weights]), bias, LayerOptions())
    i, g, f, o = b.split(gates, -1, 4)
    cell = b.add(b.mul(b.sigmoid(f), c.real(b)), b.mul(b.sigmoid(i), b.tanh(g)))
    results = [b.mul(b.sigmoid(o), b.tanh(cell)), cell]
    for state, value in zip((h.tensor, c.tensor), results, strict=True):
        if state.is_variable:
            b.assign(state, b.stored(value, state) if state.quantisation else value)
    return [*results, both.value, gates]


def _with_rows(x: Operand) -> Operand:
    if x.value.rank not in (2, 3):
        raise Error(f"its input must have 2 or 3 axes, but is {x.value.type}")
    return x


def _sources(x: Operand, auxiliary: Operand | None, has_weights: bool) -> list[tuple[Operand, Operand | None]]:
    """Return the input and the auxiliary input of each direction. One with no weights is the backward input."""
    return [(x, auxiliary)] * 2 if has_weights else [(x, None), (auxiliary or x, None)]


def _merged(b: Builder, outputs: list[Value], merge: bool) -> list[Value]:
    return [b.concat(outputs, -1)] if merge else outputs


@operator("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", takes="operands")
def lstm(
    b: TfliteBuilder, x: Operand, *inputs: Operand | None, options: LstmOptions, kernel_type: int = 0
) -> Value | list[Value]:
    if kernel_type:
        if (kernel_type, options.fused_activation_function) != (_BASIC, TANH) or options.cell_clip or options.proj_clip:
            raise Error("its kernel must be the full one, or the basic one with tanh and no clipping")
        return _basic_lstm(b, x, *_required(inputs, 4))
    if len(inputs) not in (19, 23):
        raise Error(f"it has {len(inputs) + 1} inputs, but must have 20 or 24; convert the model again")
    layer = replace(_direction(inputs, inputs[17:19], options), norms=inputs[19:] or [None] * 4)
    return _run_lstm(b, layer, x, None, reverse=False)


@operator("BIDIRECTIONAL_SEQUENCE_LSTM", takes="operands")
def bidirectional_lstm(
    b: TfliteBuilder, x: Operand, *inputs: Operand | None, options: _BidirectionalOptions, merge_outputs: bool = False
) -> list[Value]:
    if len(inputs) != 47:
        raise Damaged(f"the operator has {len(inputs) + 1} inputs in place of 48")
    outputs = []
    for side, sources in enumerate(_sources(x, inputs[38], any(inputs[39:]))):
        layer = _direction(inputs[17 * side :], inputs[34 + 2 * side :][:2], options)
        layer = replace(layer, auxiliary=inputs[39 + 4 * side :][:4])
        outputs.append(_run_lstm(b, layer, *sources, reverse=bool(side)))
    return _merged(b, outputs, merge_outputs)


@operator("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN", takes="operands")
def rnn(
    b: TfliteBuilder, x: Operand, *inputs: Operand | None, options: SequenceOptions, merge_outputs: bool = False
) -> list[Value]:
    """A direction has weights, recurrent weights, a bias and a state. An auxiliary input and its weights follow."""
    is_two_way = b.operator.kind == "BIDIRECTIONAL_SEQUENCE_RNN"
    if len(inputs) != (11 if is_two_way else 4) or not is_float(x.value.dtype):
        raise Error(f"it must have {12 if is_two_way else 5} inputs, of which the first is in floats")

    def direction(side: int, x: Operand, auxiliary: Operand | None) -> Value:
        weights, recurrent, bias, h = _required(inputs[4 * side :][:4], 4)
        total, recurrent = linear(b, _with_rows(x), joined(b, [weights]), bias, options), joined(b, [recurrent])
        if auxiliary:
            weights = joined(b, _required([inputs[9 + side]], 1))
            total = b.add(total, linear(b, _with_rows(auxiliary), weights, None, options))

        def step(b: TfliteBuilder, total: Value, state: Sequence[Value]) -> list[Value]:
            from_h = linear(b, h._replace(value=state[0]), recurrent, None, options)
            return [activated(b, b.add(total, from_h), options.fused_activation_function)]

        return _scanned(b, step, total, [(h, total.shape[-1])], options.time_major, reverse=bool(side))

    sources = _sources(x, inputs[8], any(inputs[9:])) if is_two_way else [(x, None)]
    return _merged(b, [direction(side, *pair) for side, pair in enumerate(sources)], merge_outputs)


@operator("SVDF", takes="operands")
def svdf(
    b: TfliteBuilder,
    x: Operand,
    feature_weights: Operand,
    time_weights: Operand,
    bias: Operand | None,
    state: Operand,
    *,
    options: LayerOptions,
    rank: int = 0,
) -> Value:
    """The state holds the latest outputs of each filter. Each unit sums `rank` filters over that memory."""
    batch, _ = b.ranked(x.value, 2, "the input").shape
    filters, memory = b.ranked(time_weights.value, 2, "the time weights").shape
    is_integer = not is_float(x.value.dtype)
    if rank < 1:
        raise Error("its rank must be positive")
    latest = linear(b, x, joined(b, [feature_weights]), None, options)
    latest = b.stored(latest, state.tensor) if is_integer else latest
    older = b.slice(b.reshape(_state(b, state, batch, filters * memory), (batch, filters, memory)), -1, 1, memory - 1)
    window = b.concat([older, b.expand_dims(latest, -1)], -1)
    b.assign(state.tensor, b.reshape(window, (batch, filters * memory)))
    terms = b.mul(state._replace(value=window).real(b), time_weights.real(b) if is_integer else time_weights.widened(b))
    y = b.reduce_sum(b.reshape(terms, (batch, filters // rank, rank * memory)), -1)
    y = b.add(y, bias.real(b)) if bias else y
    # The integer kernel leaves the activation to the range of its result.
    return y if is_integer else activated(b, y, options.fused_activation_function)
