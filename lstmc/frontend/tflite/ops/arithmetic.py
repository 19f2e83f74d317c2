"""Elementwise operators, conversions and reductions."""

from __future__ import annotations

import functools
from collections.abc import Callable

from lstmc.errors import Error
from lstmc.frontend.library import activations, ranking, reductions
from lstmc.frontend.library.arithmetic import fixed_power, floor_divmod, norm_root
from lstmc.frontend.tflite.builder import Operand, TfliteBuilder
from lstmc.frontend.tflite.file import Damaged
from lstmc.frontend.tflite.table import operator
from lstmc.ir import Builder, Value
from lstmc.ir.types import BOOL, FLOAT32, DType

_NAMED_AS_IN_THE_BUILDER = "ABS CEIL COS EXP FLOOR LOG MAXIMUM MINIMUM NEG POW RELU ROUND SIGN SIN SQRT TANH"
_PLAIN: dict[str, Callable[..., Value]] = {
    **{kind: getattr(Builder, kind.lower()) for kind in _NAMED_AS_IN_THE_BUILDER.split()},
    "ADD_N": lambda b, first, *others: functools.reduce(b.add, others, first),
    "ELU": lambda b, x: activations.elu(b, x, 1),
    "EQUAL": Builder.eq,
    "FLOOR_DIV": lambda b, x, y: floor_divmod(b, x, y)[0],
    "FLOOR_MOD": lambda b, x, y: floor_divmod(b, x, y)[1],
    "GELU": lambda b, x, *, approximate=False: activations.gelu(b, x, "tanh" if approximate else "none"),
    "GREATER": Builder.gt,
    "GREATER_EQUAL": Builder.ge,
    "HARD_SWISH": activations.hard_swish,
    "LEAKY_RELU": lambda b, x, *, alpha=0: activations.leaky_relu(b, x, alpha),
    "LESS": Builder.lt,
    "LESS_EQUAL": Builder.le,
    "LOG_SOFTMAX": lambda b, x: reductions.log_softmax(b, x),
    "LOGICAL_AND": Builder.and_,
    "LOGICAL_NOT": Builder.not_,
    "LOGICAL_OR": Builder.or_,
    "LOGISTIC": Builder.sigmoid,
    "NOT_EQUAL": Builder.ne,
    "PRELU": activations.leaky_relu,
    "RELU6": activations.BY_NAME["relu6"],
    "RELU_0_TO_1": lambda b, x: b.clip(x, 0, 1),
    "RELU_N1_TO_1": activations.BY_NAME["hard_tanh"],
    "RSQRT": lambda b, x: b.div(1, b.sqrt(x)),
    "SOFTMAX": lambda b, x, *, beta=0: reductions.softmax(b, b.mul(x, beta)),
    "SQUARE": lambda b, x: b.mul(x, x),
    "SQUARED_DIFFERENCE": lambda b, x, y: fixed_power(b, b.sub(x, y), 2),
    "ZEROS_LIKE": lambda b, x: b.zeros(x.type),
}
for _kind, _function in _PLAIN.items():
    operator(_kind)(_function)

_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "MEAN": reductions.mean,
    "REDUCE_ALL": lambda b, x, axes, **keep: b.not_(reductions.any_true(b, b.not_(x), axes, **keep)),
    "REDUCE_ANY": reductions.any_true,
    "REDUCE_MAX": Builder.reduce_max,
    "REDUCE_MIN": Builder.reduce_min,
    "REDUCE_PROD": Builder.reduce_prod,
    "SUM": Builder.reduce_sum,
}
_ACTIVATIONS = (None, "RELU", "RELU_N1_TO_1", "RELU6", "TANH")  # in the schema's order
TANH = _ACTIVATIONS.index("TANH")


def activated(b: Builder, x: Value, code: int) -> Value:
    if not 0 <= code < len(_ACTIVATIONS):
        raise Error(f"its fused activation is number {code}, which is not supported; apply it as a layer of its own")
    return _PLAIN[name](b, x) if (name := _ACTIVATIONS[code]) else x


def clamped(b: Builder, x: Value, code: int) -> Value:
    """Apply the activation of an operator that is not recurrent. LiteRT's kernels for those can only clamp."""
    if code == TANH:
        raise Error("its fused activation is TANH, which only some of LiteRT's kernels apply; make it a layer")
    return activated(b, x, code)


def result_type(b: TfliteBuilder) -> DType:
    outputs = b.operator.outputs
    if not outputs or outputs[0].dtype is None:
        raise Damaged("the operator has no tensor as its output")
    return outputs[0].dtype


@operator("ADD", "DIV", "MUL", "SUB")
def arithmetic(b: TfliteBuilder, x: Value, y: Value, *, fused_activation_function: int = 0) -> Value:
    return clamped(b, b.apply(b.operator.kind.lower(), x, y), fused_activation_function)


@operator(*_REDUCTIONS)
def reduction(b: TfliteBuilder, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    listed = {axis + x.rank if -x.rank <= axis < 0 else axis for axis in b.ints(axes, "the list of axes")}
    return _REDUCTIONS[b.operator.kind](b, x, sorted(listed) if x.rank else [], keepdims=keep_dims)


@operator("L2_NORMALIZATION")
def l2_normalization(b: Builder, x: Value) -> Value:
    return b.div(x, b.maximum(norm_root(b, b.reduce_sum(b.mul(x, x), -1, keepdims=True)), 1e-6))


@operator("CUMSUM")
def cumsum(b: TfliteBuilder, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return reductions.cumulative(b, Builder.add, 0, x, b.axis(axis, x.rank), exclusive=exclusive, reverse=reverse)


@operator("ARG_MAX", "ARG_MIN")
def arg_extreme(b: TfliteBuilder, x: Value, axis: Value) -> Value:
    found = ranking.arg_extreme(b, x, b.axis(axis, x.rank), largest=b.operator.kind == "ARG_MAX")
    return b.cast(found, result_type(b))


@operator("CAST", takes="operands")
def cast(b: TfliteBuilder, x: Operand) -> Value:
    return b.cast(x.value, result_type(b))


@operator("QUANTIZE", "DEQUANTIZE")
def convert(b: Builder, x: Value) -> Value:
    """The table converts between steps and floats, which leaves only float16 weights to widen."""
    return b.cast(x, FLOAT32)


@operator("SELECT", "SELECT_V2")
def select(b: TfliteBuilder, condition: Value, chosen: Value, otherwise: Value) -> Value:
    if b.operator.kind == "SELECT" and condition.rank == 1 and condition.dtype == BOOL:  # it chooses whole rows
        condition = b.expand_dims(condition, *range(1, chosen.rank))
    return b.select(condition, chosen, otherwise)
