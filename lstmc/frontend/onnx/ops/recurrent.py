"""LSTM, GRU and RNN, and ONNX Runtime's LSTM with weights of one byte."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lstmc.errors import Error
from lstmc.frontend.library.cells import Activation, CellWeights, reordered_gates
from lstmc.frontend.library.onnx_recurrent import ATTRIBUTES, GATE_ORDER, recurrent_operator
from lstmc.frontend.library.rules import Group
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value
from lstmc.ir.types import FLOAT32, INT32
from lstmc.passes.precision.integers import BYTES, QuantisedOperand
from lstmc.passes.precision.quantize import scaled_product

# (builder, rows, weights, the scales of their columns) -> the product
Multiply = Callable[[Any, Value, QuantisedOperand, Value], Value]


def _recurrent(kind: str, b: OnnxBuilder, *inputs: Value | None, **attributes: Any) -> list[Value]:
    return recurrent_operator(b, kind, inputs, attributes, state_outputs=_state_outputs(b))


def _state_outputs(b: OnnxBuilder) -> list[list[str]]:
    """The outputs that each state reaches are not known until the whole graph is built. Those in a loop reach none."""
    return [["?"] if b is b.root else []] * 2


for _kind in ATTRIBUTES:
    operator(_kind)(functools.partial(_recurrent, _kind))


@dataclass(frozen=True, kw_only=True)
class _Settings(Group):
    activation_alpha: Sequence[float] | None = None
    activation_beta: Sequence[float] | None = None
    activations: Sequence[str] | None = None
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    input_forget: int = 0


def dynamic_quantize_lstm(
    multipliers: Callable[[OnnxBuilder, Value], tuple[Multiply, Multiply]],
    b: OnnxBuilder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    settings: _Settings,
) -> list[Value]:
    """W and R come transposed. Given X, `multipliers` says how to quantise the rows of x and those of h."""
    if x.dtype != FLOAT32:
        raise Error(f"X is {x.type}, but must be float32")
    for name, steps, scale, zero in (("W", w, w_scale, w_zero), ("R", r, r_scale, r_zero)):
        if steps.rank != 3 or steps.dtype not in BYTES:
            raise Error(f"{name} is {steps.type}, but must be int8 or uint8 with three axes")
        shapes = (steps.shape[:1], steps.shape[::2])
        if not (scale.shape in shapes and zero.shape in shapes and (scale.dtype, zero.dtype) == (FLOAT32, steps.dtype)):
            raise Error(
                f"the scale and the zero point of {name} are {scale.type} and {zero.type}, but must be float32 and "
                f"{steps.dtype}, with one value for each direction, or for each direction and column of {steps.type}"
            )

    def product(multiply: Multiply, steps: Value, scale: Value, zero: Value, index: int) -> Activation:
        scale, zero = (b.index(part, 0, index) for part in (scale, zero))
        scale, zero = (reordered_gates(b, part, GATE_ORDER["LSTM"]) if part.rank else part for part in (scale, zero))
        known = b.known_numbers(zero)
        right = QuantisedOperand(b.transpose(steps), b.cast(zero, INT32) if known is None or known.any() else None)
        return lambda inner, rows: multiply(inner, rows, right, scale)

    def products(weights: CellWeights, index: int) -> list[Activation]:
        return [
            product(of_input, weights.input, w_scale, w_zero, index),
            product(of_state, weights.hidden, r_scale, r_zero, index),
        ]

    of_input, of_state = multipliers(b, x)
    inputs = [x, b.swap_axes(w, 1, 2), b.swap_axes(r, 1, 2), bias, lengths, initial_h, initial_c, peepholes]
    return recurrent_operator(b, "LSTM", inputs, vars(settings), state_outputs=_state_outputs(b), products=products)


# Each row of x and of h gets a scale of its own, as in the pass `quantize`.
operator("com.microsoft.DynamicQuantizeLSTM")(
    functools.partial(dynamic_quantize_lstm, lambda b, x: (scaled_product, scaled_product))
)
