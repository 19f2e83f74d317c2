"""Finding a recurrent layer among the tensors of a weights file."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from lstmc.errors import Error, suggestion, within
from lstmc.frontend.library.cells import GATES
from lstmc.frontend.nn.architecture import parameter_shapes
from lstmc.frontend.nn.layers import GRU, LSTM, RNN, RecurrentLayer
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.modules import Input, trace_leaves
from lstmc.frontend.tracing.staging import numeric_array, operation, value_of
from lstmc.frontend.weights.reparametrised import folded, parameters_in
from lstmc.frontend.weights.state_dicts import read_tensors
from lstmc.ir import Module, TensorType, Value
from lstmc.ir.calling.signature import name_list
from lstmc.ir.types import FLOAT32, FLOAT64, Array, is_float, shape_text
from lstmc.support.arguments import explained
from lstmc.support.files import PathLike

_PARAMETER = re.compile(r"(?:weight|bias)_(?:ih|hh|hr)_(l\d+)(?:_reverse)?")

# What DataParallel and torch.compile put into a path, and the keys under which checkpoints keep a state dict.
_WRAPPER = re.compile(r"module|_orig_mod|model|net|.*state_dict|model_state|weights|params")

# What a training loop saves beside the state dict in order to resume.
_TRAINING_RECORD = re.compile(r"optim|sched|scaler|rng|loss|epoch|step|callbacks|^opt(_state.*)?$|^best", re.IGNORECASE)
_MODEL_TENSOR = re.compile(r"\.(weight|bias|running_)[^.]*$")


@explained
def load(
    path: PathLike, *, prefix: str | None = None, batch_first: bool = False, nonlinearity: str | None = None
) -> tuple[RecurrentLayer, dict[str, Array]]:
    """The layer and the parameters in a `.safetensors`, `.npz` or `.pt` state dict.

    The cell, sizes, layers and directions come from the weights. `batch_first` and an RNN's `nonlinearity` do not
    show in them. `prefix`, such as "encoder.lstm", picks one layer from a larger model; without it, tensors that
    are not the layer's are an error.
    """
    if not isinstance(prefix, str | None):
        raise Error(f"prefix must be a string such as 'encoder.lstm', not {prefix!r}")
    tensors, used_by = read_tensors(path), dict[str, str]()

    def take(name: str, key: str) -> Array:
        used_by[key] = name
        return _weight(key, tensors[key])

    with within(f"'{path}'"):
        layers = parameters_in(tensors)
        home = _home(tensors, list(layers), prefix)
        params = {name: folded(home, stem, tensors, partial(take, name)) for name, stem in layers[home].items()}
        layer = _infer_layer(params, batch_first, nonlinearity)
        shapes = parameter_shapes(layer)
        _check_shapes(layer, shapes, params, home)
        unused = [key for key in tensors if used_by.get(key) not in shapes]
        _check_unused(unused, home, prefix, [key for key in unused if getattr(tensors[key], "ndim", None) == 0])
    return layer, {name: params[name] for name in shapes}


def module_from_weights(
    path: PathLike, *, prefix: str | None = None, batch_first: bool = False, nonlinearity: str | None = None
) -> Module:
    """The layer in a weights file, from `x` of any length and batch size to `y`, `h_n` and an LSTM's `c_n`."""
    layer, params = load(path, prefix=prefix, batch_first=batch_first, nonlinearity=nonlinearity)

    def named(name: str) -> Value:
        with builder().at(name):
            return value_of(params[name])

    @operation
    def forward(x: Any) -> dict[str, Any]:
        with builder().at(layer.kind):
            y, state = layer({name: named(name) for name in params}, x)
        return {"y": y, "h_n": state[0], "c_n": state[1]} if isinstance(layer, LSTM) else {"y": y, "h_n": state}

    dtype = FLOAT64 if any(array.dtype == FLOAT64 for array in params.values()) else FLOAT32
    x = Input("x", TensorType((*("BT" if batch_first else "TB"), layer.input_size), dtype))
    return trace_leaves(lambda leaves: forward(*leaves), [x]).module


def _home(keys: Collection[str], homes: list[str], prefix: str | None) -> str:
    """What the keys of the layer's parameters start with: nothing, or a path and a dot."""
    if not homes:
        found = f"it holds {name_list(list(keys))}" if keys else "it holds no tensors"
        raise Error(f"there is no recurrent layer, with keys such as 'weight_ih_l0'; {found}")
    chosen = homes
    if prefix is not None:
        wanted = f"{prefix.rstrip('.')}.".lstrip(".")
        chosen = (
            [home for home in homes if home == wanted]
            or [home for home in homes if _unwrapped(home) == _unwrapped(wanted)]
            or [home for home in homes if f".{home}".endswith(f".{wanted}") and wanted]
        )
    if len(chosen) == 1:
        return chosen[0]
    names = [home.removesuffix(".") for home in chosen or homes]
    if chosen:
        raise Error(f"there are several recurrent layers; choose one with prefix, from {name_list(names)}")
    remedy = "leave the prefix out" if names == [""] else f"use {name_list(names)}"
    raise Error(f"no recurrent layer has the prefix {prefix!r}{suggestion(prefix, names)}; {remedy}")


def _unwrapped(home: str) -> str:
    return ".".join(part for part in home.split(".") if part and not _WRAPPER.fullmatch(part))


def _weight(key: str, tensor: Any) -> Array:
    if isinstance(tensor, Error):
        raise tensor
    array = numeric_array(tensor, repr(key))
    if not is_float(TensorType.of(array).dtype) and not key.endswith("_mask"):
        raise Error(f"{key!r} has dtype {array.dtype}, but weights must be floats")
    return np.array(array, order="C")


def _infer_layer(params: Mapping[str, Array], batch_first: bool, nonlinearity: str | None) -> RecurrentLayer:
    for name in ("weight_ih_l0", "weight_hh_l0", "weight_hr_l0"):
        if params[name].ndim != 2 if name in params else name != "weight_hr_l0":
            raise Error(f"the layer's {name!r} is missing, or is not a matrix; save the whole state dict again")
    rows, projection = params["weight_hh_l0"].shape[0], params.get("weight_hr_l0")
    hidden_size = (params["weight_hh_l0"] if projection is None else projection).shape[1]
    kind = next((kind for kind in (LSTM, GRU, RNN) if GATES[kind.kind] * hidden_size == rows), None)
    if kind is None:
        raise Error(f"'weight_hh_l0' has {rows} rows for {hidden_size} units, which fits no LSTM, GRU or RNN")
    if kind is RNN and nonlinearity is None:
        raise Error("this is a plain RNN, whose weights do not show its nonlinearity; name it as 'tanh' or 'relu'")
    if kind is not RNN and nonlinearity is not None:
        raise Error(f"nonlinearity is for a plain RNN, but these are {kind.kind} weights; leave it out")
    options: dict[str, Any] = {} if nonlinearity is None else {"nonlinearity": nonlinearity}
    return kind(
        params["weight_ih_l0"].shape[1],
        hidden_size,
        num_layers=len({match[1] for name in params if (match := _PARAMETER.fullmatch(name))}),
        bias=any(name.startswith("bias") for name in params),
        batch_first=batch_first,
        bidirectional=any(name.endswith("_reverse") for name in params),
        proj_size=0 if projection is None else projection.shape[0],
        **options,
    )


def _check_shapes(
    layer: RecurrentLayer, shapes: Mapping[str, tuple[int, ...]], params: Mapping[str, Array], home: str
) -> None:
    if missing := [home + name for name in shapes if name not in params]:
        raise Error(f"the weights are those of {layer}, but {name_list(missing)} cannot be found")
    for name, shape in shapes.items():
        if params[name].shape != shape:
            found = shape_text(params[name].shape)
            raise Error(f"{home + name!r} has shape {found}, but {layer} needs {shape_text(shape)}")


def _check_unused(keys: list[str], home: str, prefix: str | None, scalars: list[str]) -> None:
    """No tensor is left out silently. A prefix excuses only what lies outside the layer."""
    is_whole_model = not _unwrapped(home)
    figures = dict.fromkeys(filter(_is_training_record, scalars))
    keys = [key for key in keys if key not in figures]
    inside = [key for key in keys if key.startswith(home) and not (is_whole_model and "." in key[len(home) :])]
    inside += [key for key in keys if is_whole_model and key.startswith(f"{home}parametrizations.")]
    if inside:
        raise Error(f"{name_list(inside)} would be left unused, but belong with the layer; remove or fold them in")
    if prefix is not None:
        return
    # Only a checkpoint that nests its state dict has room beside it for the training loop's own records.
    top = home.partition(".")[0]
    beside = [key for key in keys if _WRAPPER.fullmatch(top) and not key.startswith(f"{top}.")]
    records = dict.fromkeys(filter(_is_training_record, beside)) | figures
    remedy = f"for only the recurrent layer, give the prefix {_unwrapped(home)!r} to lstmc.nn.load, or with --prefix"
    if others := [key for key in keys if key not in records]:
        raise Error(f"{name_list(others)} would be left unused; {remedy}")
    if records:
        warnings.warn(f"the training state {name_list(list(records))} is not loaded; {remedy}", stacklevel=4)


def _is_training_record(key: str) -> bool:
    """A part of the model may be named like one, as in `loss_head.weight`."""
    return bool(_TRAINING_RECORD.search(key.partition(".")[0])) and not _MODEL_TENSOR.search(key)
