"""The operations that Keras records between layers, such as `x[:, -1]` and `x + y`.

Keras 3 names one by a class, and Keras 2 by a function of TensorFlow's. Each has its own names for the arguments.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.keras.calls import OPERATIONS, LayerCall, Tensor, builds, leaves, tensors_in
from lstmc.frontend.keras.functions import are_sizes, tensors_returned, traced
from lstmc.frontend.library.activations import BY_NAME
from lstmc.frontend.library.settings import Settings
from lstmc.frontend.tracing import creation, elementwise, products, reductions, shapes
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.staging import lift, value_of
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Value
from lstmc.ir.types import BOOL, FLOAT32, is_float

Function = Callable[..., Any]

_DTYPES = ("bool", "int32", "int64", "float16", "bfloat16", "float32", "float64")


def _promoted(*operands: Any, floats: bool = False) -> list[Any]:
    """Convert operands to one type. Unlike in NumPy, an integer or a constant never widens a float."""
    is_constant = [not any(isinstance(leaf, Tracer) for leaf in leaves(x)) for x in operands]
    given = [lift(x).dtype for x in operands if type(x) is Tracer]
    literals = [leaf for x, constant in zip(operands, is_constant, strict=True) if constant for leaf in leaves(x)]
    if floats or any(map(is_float, given)) or any(isinstance(x, float) for x in literals):
        dtype = max(filter(is_float, given), key=lambda t: t.itemsize, default=FLOAT32)
    else:
        dtype = np.result_type(*given or [np.dtype("int32")])
        dtype = np.dtype("int32") if dtype == BOOL and any(type(x) is int for x in literals) else dtype
    return [creation.astype(x, dtype) for x in operands]


def _binary(function: Function, *, floats: bool = False) -> Function:
    return lambda x, y: function(*_promoted(x, y, floats=floats))


def _arithmetic(function: Function) -> Function:
    """Make a binary operation that keeps sizes as sizes, so that they can still be part of a shape."""
    return lambda x, y: function(x, y) if are_sizes([x, y]) else function(*_promoted(x, y))


def _on_floats(function: Function) -> Function:
    return lambda x, **settings: function(*_promoted(x, floats=True), **settings)


def _activation(name: str) -> Function:
    return _on_floats(lambda x: BY_NAME[name](builder(), value_of(x)))


def _reduction(function: Function) -> Function:
    return lambda x, axis=None, keepdims=False: function(x, axis=axis, keepdims=keepdims)


def _sum(x: Any, **settings: Any) -> Any:
    total = reductions.sum(x, **settings)
    return total if is_float(total.dtype) or lift(x).dtype.itemsize > 4 else total.astype("int32")


def _tensorflow_mean(x: Any, **settings: Any) -> Any:
    if not is_float(lift(x).dtype):
        raise Error("a mean of integers, which TensorFlow rounds, is not supported; cast them to float32 first")
    return reductions.mean(x, **settings)


def _item(x: Any, slice_spec: Any) -> Any:
    def index(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        if part.get("class_name") == "__ellipsis__":
            return ...
        bounds = part.get("config", part)
        return slice(bounds["start"], bounds["stop"], bounds["step"])

    key = tuple(map(index, slice_spec if isinstance(slice_spec, list) else [slice_spec]))
    return x[key[0] if isinstance(x, tuple) and len(key) == 1 else key]


def _matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    a, b = _promoted(a, b)
    return products.matmul(a.mT if transpose_a else a, b.mT if transpose_b else b)


def _split(x: Any, num_or_size_splits: Any, axis: int = 0) -> Any:
    if not isinstance(sizes := num_or_size_splits, list):
        return shapes.split(x, sizes, axis)
    sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    return shapes.split(x, [sum(sizes[:count]) for count in range(1, len(sizes))], axis)


def _pad(x: Any, paddings: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    fill = {"constant_values": constant_values} if mode.lower() == "constant" else {}
    return shapes.pad(x, paddings, mode.lower(), **fill)


def _l2_normalize(x: Any, axis: Any = None, epsilon: float = 1e-12) -> Any:
    return x / elementwise.sqrt(elementwise.maximum(_reduction(_sum)(x * x, axis, keepdims=True), epsilon))


def _filled(fill: int, shape: Any, dtype: str = "float32") -> Any:
    return creation.full(shape, fill, _computed_as(Settings({"dtype": dtype}).choice("dtype", _DTYPES)))


def _computed_as(dtype: str) -> str:
    return "float32" if dtype.endswith("float16") else dtype  # as for a layer's policy


_FUNCTIONS: dict[str, Function] = {
    "Add add __operators__.add": _arithmetic(operator.add),
    "Subtract subtract": _arithmetic(operator.sub),
    "Multiply multiply": _arithmetic(operator.mul),
    "FloorDivide floordiv floor_div": _arithmetic(operator.floordiv),
    "Divide TrueDivide divide truediv": _binary(operator.truediv, floats=True),
    "Power pow": _binary(operator.pow),
    "Maximum maximum": _binary(elementwise.maximum),
    "Minimum minimum": _binary(elementwise.minimum),
    "Equal equal": _binary(operator.eq),
    "NotEqual not_equal": _binary(operator.ne),
    "Greater greater": _binary(operator.gt),
    "GreaterEqual greater_equal": _binary(operator.ge),
    "Less less": _binary(operator.lt),
    "LessEqual less_equal": _binary(operator.le),
    "LogicalAnd logical_and": lambda x, y: elementwise.logical_and(x, y),
    "LogicalOr logical_or": lambda x, y: elementwise.logical_or(x, y),
    "LogicalNot logical_not": elementwise.logical_not,
    "Where where": lambda condition, x, y: elementwise.where(condition, *_promoted(x, y)),
    "Clip": lambda x, x_min, x_max: elementwise.clip(*_promoted(x, x_min, x_max)),
    "clip_by_value": lambda x, clip_value_min, clip_value_max: elementwise.clip(
        *_promoted(x, clip_value_min, clip_value_max)
    ),
    "Negative negative": elementwise.negative,
    "Abs Absolute abs": elementwise.absolute,
    "Square square": elementwise.square,
    "Sqrt sqrt": _on_floats(elementwise.sqrt),
    "Exp exp": _on_floats(elementwise.exp),
    "Log log": _on_floats(elementwise.log),
    "Sin sin": _on_floats(elementwise.sin),
    "Cos cos": _on_floats(elementwise.cos),
    **{f"{name.title()} {name}": _activation(name) for name in ("tanh", "sigmoid", "relu", "softplus", "silu")},
    "Softmax softmax": lambda x, axis=-1: reductions.softmax(x, axis),
    "l2_normalize": _l2_normalize,
    "Sum reduce_sum": _reduction(_sum),
    "Mean": _on_floats(_reduction(reductions.mean)),
    "reduce_mean": _reduction(_tensorflow_mean),
    "Max reduce_max": _reduction(reductions.max),
    "Min reduce_min": _reduction(reductions.min),
    "Any reduce_any": _reduction(reductions.any),
    "All reduce_all": _reduction(reductions.all),
    "Matmul matmul": _matmul,
    "GetItem __operators__.getitem": _item,
    "Concatenate concat": lambda xs, axis=0: shapes.concatenate(_promoted(*xs), axis),
    "Stack stack": lambda xs, axis=0: tuple(xs) if are_sizes(xs) else shapes.stack(_promoted(*xs), axis),
    "unstack": lambda x, axis=0: shapes.unstack(x, axis=axis),
    "Split": lambda x, indices_or_sections, axis=0: shapes.split(x, indices_or_sections, axis),
    "split": _split,
    "ExpandDims expand_dims": lambda x, axis: shapes.expand_dims(x, axis),
    "Squeeze squeeze": lambda x, axis: shapes.squeeze(x, axis),
    "Reshape": lambda x, newshape: shapes.reshape(x, newshape),
    "reshape": lambda x, shape: shapes.reshape(x, shape),
    "Transpose": lambda x, axes=None: shapes.transpose(x, axes),
    "transpose": lambda x, perm=None, conjugate=False: shapes.transpose(x, perm),
    "Flip reverse": lambda x, axis=None: shapes.flip(x, axis),
    "BroadcastTo broadcast_to": lambda x, shape: shapes.broadcast_to(x, shape),
    "Tile": lambda x, repeats: shapes.tile(x, repeats),
    "tile": lambda x, multiples: shapes.tile(x, multiples),
    "pad": _pad,
    "identity stop_gradient StopGradient": lambda x: x.copy(),
    "shape": lambda x, out_type=None: x.shape,
    "zeros": partial(_filled, 0),
    "ones": partial(_filled, 1),
}


def _apply(function: Function, c: LayerCall) -> list[Tensor]:
    given = {key: x for key, x in (c.layer.config | c.keywords.content).items() if x is not None}
    c.config.skip(*given)
    c.keywords.skip(*given)
    own = {"name", *(("function", "trainable") if c.version < (3, 0) else ())}
    settings = {key: x for key, x in given.items() if key not in own and (key != "dtype" or key in c.keywords)}
    return tensors_returned(traced(c.b, function, c.arguments, settings))


for _names, _function in _FUNCTIONS.items():
    builds(*_names.split(), table=OPERATIONS)(partial(_apply, _function))


@builds("ZerosLike", "OnesLike", "ConvertToTensor", "Cast", table=OPERATIONS)
@builds("zeros_like", "ones_like", "convert_to_tensor", "cast", table=OPERATIONS)
def _like(c: LayerCall) -> Value | Tensor:
    source, *others = tensors_in(c.arguments)
    if others:
        raise Error(f"it takes 1 operand, not {1 + len(others)}")
    x, kind = source.value, c.layer.operation.lower()
    c.config.only(sparse=False, ragged=False)
    c.keywords.skip("name")
    if c.version < (3, 0):
        c.config.skip("function", "dtype")
    settings = c.keywords if "dtype" in c.keywords or c.version < (3, 0) else c.config
    name = settings.choice("dtype", _DTYPES, x.dtype.name)
    if kind.endswith("like"):
        return c.b.full(x.shape, kind.startswith("ones"), _computed_as(name))
    # A cast that changes nothing gives back the same tensor, and so its mask.
    is_same = source.mask and source.keras_dtype == name
    return source if is_same else Tensor(c.b.cast(x, _computed_as(name)), None, name)
