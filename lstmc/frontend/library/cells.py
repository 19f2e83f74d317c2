"""Recurrent cells, and the loop that runs one over a sequence.

A cell is written as its equations read, one step at a time. The loop passes move the input product out of
the loop, and constant folding takes care of the transposes here. Gates are in PyTorch's order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lstmc.errors import IRError
from lstmc.frontend.library.arithmetic import total
from lstmc.frontend.library.indexing import checked_lengths
from lstmc.ir import Builder, Value
from lstmc.ir.types import computation_dtype, is_integer

Activation: TypeAlias = Callable[[Builder, Value], Value]

# (builder, x [B, input], state) -> the next state. The first part of a state, h, is also the step's output.
Cell: TypeAlias = Callable[[Builder, Value, Sequence[Value]], list[Value]]


@dataclass(frozen=True)
class CellWeights:
    """One layer in one direction, shaped as in PyTorch, for G gates of H units."""

    input: Value  # [G*H, input size]
    hidden: Value  # [G*H, H], or [G*H, P] with a projection
    input_bias: Value | None = None  # [G*H]
    hidden_bias: Value | None = None  # [G*H]
    projection: Value | None = None  # [P, H]; LSTM only
    peepholes: Value | None = None  # [3*H], for the gates i, f, o; LSTM only


def lstm_cell(
    b: Builder,
    weights: CellWeights,
    *,
    gate: Activation = Builder.sigmoid,
    candidate: Activation = Builder.tanh,
    output: Activation = Builder.tanh,
    coupled: bool = False,
    products: Sequence[Activation] = (),
) -> Cell:
    """Gates i, f, g, o, and the state (h, c). `coupled` makes the forget gate 1 - i.

    `products` take the place of those of x and of h with their weights.
    """
    from_x, from_h = products or (_linear(b, weights.input), _linear(b, weights.hidden))
    bias = _joint_bias(b, weights.input_bias, weights.hidden_bias)
    project = _linear(b, weights.projection) if weights.projection else None
    peep_i, peep_f, peep_o = b.split(_widened(b, weights.peepholes), 0, 3) if weights.peepholes else [None] * 3

    def step(b: Builder, x: Value, state: Sequence[Value]) -> list[Value]:
        def gated(sums: Value, peephole: Value | None, cell: Value) -> Value:
            return gate(b, b.add(sums, b.mul(peephole, cell)) if peephole else sums)

        h, c = state
        i, f, g, o = b.split(b.add(total(b, from_x(b, x), bias), from_h(b, h)), -1, 4)
        admitted = gated(i, peep_i, c)
        kept = b.sub(1, admitted) if coupled else gated(f, peep_f, c)
        c = b.add(b.mul(kept, c), b.mul(admitted, candidate(b, g)))
        h = b.mul(gated(o, peep_o, c), output(b, c))
        return [project(b, h) if project else h, c]

    return step


def gru_cell(
    b: Builder,
    weights: CellWeights,
    *,
    gate: Activation = Builder.sigmoid,
    candidate: Activation = Builder.tanh,
    reset_after: bool = True,
) -> Cell:
    """Gates r, z, n, and the state (h,). Without `reset_after`, r scales h before its product, not after."""
    from_x = _linear(b, weights.input)
    if reset_after:
        from_h = _linear(b, weights.hidden)
        input_bias, hidden_bias = _joint_bias(b, weights.input_bias), _joint_bias(b, weights.hidden_bias)
    else:
        units = weights.hidden.shape[1]
        from_h, from_reset_h = (_linear(b, part) for part in b.split(weights.hidden, 0, [2 * units, units]))
        input_bias, hidden_bias = _joint_bias(b, weights.input_bias, weights.hidden_bias), None

    def step(b: Builder, x: Value, state: Sequence[Value]) -> list[Value]:
        (h,) = state
        x_r, x_z, x_n = b.split(total(b, from_x(b, x), input_bias), -1, 3)
        h_r, h_z, *h_n = b.split(total(b, from_h(b, h), hidden_bias), -1, 3 if reset_after else 2)
        r, z = gate(b, b.add(x_r, h_r)), gate(b, b.add(x_z, h_z))
        n = candidate(b, b.add(x_n, b.mul(r, h_n[0]) if reset_after else from_reset_h(b, b.mul(r, h))))
        return [b.add(b.mul(b.sub(1, z), n), b.mul(z, h))]

    return step


def rnn_cell(b: Builder, weights: CellWeights, *, activation: Activation = Builder.tanh) -> Cell:
    """Elman's cell, with the state (h,)."""
    from_x, from_h = _linear(b, weights.input), _linear(b, weights.hidden)
    bias = _joint_bias(b, weights.input_bias, weights.hidden_bias)
    return lambda b, x, state: [activation(b, b.add(total(b, from_x(b, x), bias), from_h(b, state[0])))]


CELLS: dict[str, Callable[..., Cell]] = {"LSTM": lstm_cell, "GRU": gru_cell, "RNN": rnn_cell}
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
# Where each of a cell's gates lies in Keras's order, which for a GRU is z, r, h.
KERAS_GATE_ORDER = {"LSTM": (0, 1, 2, 3), "GRU": (1, 0, 2), "RNN": (0,)}


def reordered_gates(b: Builder, x: Value, order: Sequence[int]) -> Value:
    """Rearrange the gates along the first axis, so that gate i of the result is gate `order[i]` of `x`."""
    gates = b.split(x, 0, len(order))
    return x if list(order) == sorted(order) else b.concat([gates[index] for index in order])


def keras_weights(b: Builder, kind: str, kernel: Value, recurrent: Value, bias: Value | None = None) -> CellWeights:
    """Convert weights from Keras's layout, in which a GRU's bias may have a row for each product."""
    biases = [] if bias is None else [bias] if bias.rank == 1 else [b.index(bias, 0, 0), b.index(bias, 0, 1)]
    arrays = (b.transpose(kernel), b.transpose(recurrent), *biases)
    return CellWeights(*(reordered_gates(b, x, KERAS_GATE_ORDER[kind]) for x in arrays))


def run_directions(
    b: Builder,
    cells: Sequence[Cell],
    x: Value,
    states: Sequence[Sequence[Value]],
    mask: Value | None,
    reverses: Sequence[bool] = (False, True),
) -> tuple[Sequence[Value], ...]:
    """Run each direction's cell from its state. Gives the outputs, then each part of the last state, by direction."""
    directions = zip(cells, states, reverses, strict=False)
    runs = [run_cell(b, cell, x, state, mask=mask, reverse=reverse) for cell, state, reverse in directions]
    return tuple(zip(*([y, *final] for y, final in runs), strict=True))


def run_cell(
    b: Builder, cell: Cell, x: Value, state: Sequence[Value], *, mask: Value | None = None, reverse: bool = False
) -> tuple[Value, list[Value]]:
    """Run over x [T, B, input] from a state of [B, size] parts. Gives every h, [T, B, size], and the last state.

    `mask` comes from `step_mask`. A step that it leaves out outputs zero and keeps the state, so a reverse
    run starts at each row's own end. Narrow floats are carried, and returned, as float32.
    """
    if mask:
        # Before any product, or NaN in the padding would reach the gradients of the weights.
        x = b.select(mask, x, 0)

    def step(b: Builder, old: list[Value], inputs: list[Value]) -> tuple[list[Value], list[Value]]:
        new = cell(b, inputs[0], old)
        if not mask:
            return new, [new[0]]
        valid = inputs[1]
        return [b.select(valid, *pair) for pair in zip(new, old, strict=True)], [b.select(valid, new[0], 0)]

    final, (y,) = b.scan(step, [_widened(b, part) for part in state], [x, mask] if mask else [x], reverse=reverse)
    return y, final


def step_mask(b: Builder, lengths: Value, x: Value, what: str = "lengths") -> Value:
    """bool [T, B, 1]: which steps of x [T, B, input] lie within their row's length. Bad lengths fail the run."""
    steps, batch = b.shape(x)[:2]
    if not is_integer(lengths.dtype) or not b.sizes.match_shapes(b.shape(lengths), (batch,)):
        raise IRError(f"{what} must be integers of shape [{batch}], one for each sequence, not {lengths.type}")
    wide = checked_lengths(b, lengths, steps, what)
    return b.lt(b.expand_dims(b.iota(steps), 1, 2), b.expand_dims(wide, 1))


def _linear(b: Builder, weight: Value) -> Activation:
    """`x @ weight.T`, in float32 at least. A narrow weight stays narrow if x is narrow too, which is exact."""
    narrow = b.transpose(weight)
    wide = _widened(b, narrow)
    return lambda b, x: b.matmul(x, narrow if x.dtype == narrow.dtype else wide, wide.dtype)


def _widened(b: Builder, x: Value) -> Value:
    return b.cast(x, computation_dtype(x.dtype))


def _joint_bias(b: Builder, *biases: Value | None) -> Value | None:
    present = [_widened(b, bias) for bias in biases if bias]
    return total(b, *present) if present else None
