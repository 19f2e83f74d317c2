"""Ready-made modules, for trying the compiler. `unrolled_lstm` follows the test workload of TVM's Relay."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lstmc.errors import Error
from lstmc.ir import Builder, Function, Module, TensorType, Value
from lstmc.ir.emitting.scope import suggest_name
from lstmc.ir.types import FLOATS, Array, as_dtype, is_float
from lstmc.support.arguments import checked_integer, explained
from lstmc.support.limits import MAX_TENSOR_BYTES, MAX_UNROLL

__all__ = ["unrolled_lstm"]

_GATES = 4


@explained
def unrolled_lstm(
    iterations: int = 5,
    hidden: int = 3,
    *,
    batch: int | str = 1,
    dtype: object = "float32",
    shared_weights: bool = False,
    seed: int = 0,
) -> tuple[Module, dict[str, Array]]:
    """A chain of calls to one LSTM cell, and values for its weights (Xavier uniform) and biases (zero).

    Step `i` reads `data` (step 0) or `data{i}`, of shape `[batch, hidden]`, and `i2h_{i}_weight`, `i2h_{i}_bias`,
    `h2h_{i}_weight` and `h2h_{i}_bias`; with `shared_weights`, those of step 0. The gates are in the order
    i, f, g, o. The states start at zero, and `output` is the last hidden state. `batch` may name a size.
    """
    iterations, hidden = checked_integer("iterations", iterations, 1), checked_integer("hidden", hidden, 1)
    if iterations > MAX_UNROLL:
        raise Error(f"iterations is {iterations:,}, but the limit is {MAX_UNROLL:,}")
    if not is_float(as_dtype(dtype)):
        raise Error(f"the workload's dtype is one of {', '.join(map(str, FLOATS))}, not {dtype}")
    state = TensorType((batch if isinstance(batch, str) else checked_integer("batch", batch, 0), hidden), dtype)
    weight, bias = state.with_shape((_GATES * hidden, hidden)), state.with_shape((_GATES * hidden,))
    weight_sets = 1 if shared_weights else iterations
    if 2 * weight_sets * _GATES * hidden**2 * state.dtype.itemsize > MAX_TENSOR_BYTES:
        raise Error(f"the weights would be over the limit of {MAX_TENSOR_BYTES >> 30} GiB; lower hidden or iterations")

    random = np.random.default_rng(checked_integer("seed", seed, 0))
    bound = math.sqrt(6 / (hidden + _GATES * hidden))
    params: dict[str, Array] = {}
    b = Builder()

    def parameters(prefix: str) -> list[Value]:
        params[f"{prefix}_weight"] = random.uniform(-bound, bound, (_GATES * hidden, hidden)).astype(state.dtype)
        params[f"{prefix}_bias"] = np.zeros(_GATES * hidden, state.dtype)
        return [b.input(f"{prefix}_weight", weight), b.input(f"{prefix}_bias", bias)]

    cell = _cell(b.detached(), state, weight, bias)
    with b.at("initial state"):
        states: Sequence[Value] = [b.zeros(state)] * 2
    for step in range(iterations):
        x = b.input(f"data{step or ''}", state)
        if step < weight_sets:
            weights = [*parameters(f"i2h_{step}"), *parameters(f"h2h_{step}")]
        with b.at("steps"):
            states = b.call(cell, [x, *states, *weights])
    return b.module({"output": states[0]}), params


def _cell(b: Builder, state: TensorType, weight: TensorType, bias: TensorType) -> Function:
    x, h, c = (b.input(name, state) for name in "xhc")

    def dense(value: Value, prefix: str) -> Value:
        with b.at(f"{prefix} layer"):
            product = b.matmul(value, b.transpose(b.input(f"{prefix}_weight", weight)))
            return b.add(product, b.input(f"{prefix}_bias", bias))

    with b.at("gates"):
        i, f, g, o = map(suggest_name, b.split(b.add(dense(x, "i2h"), dense(h, "h2h")), 1, _GATES), "ifgo")
    with b.at("cell state"):
        next_c = suggest_name(b.add(b.mul(b.sigmoid(f), c), b.mul(b.sigmoid(i), b.tanh(g))), "c")
    with b.at("hidden state"):
        next_h = suggest_name(b.mul(b.sigmoid(o), b.tanh(next_c)), "h")
    return b.function([next_h, next_c], "cell")
