"""How other frameworks arrange a layer's weights. Each way in and out is a graph, so it is differentiable."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from lstmc.errors import Error, suggestion
from lstmc.frontend.library.cells import GATES, KERAS_GATE_ORDER, reordered_gates
from lstmc.frontend.library.onnx_recurrent import GATE_ORDER
from lstmc.frontend.nn.architecture import LayerSpec, parameter_shapes, suffixes, weight
from lstmc.frontend.tracing.staging import value_of
from lstmc.ir import Builder, Value
from lstmc.ir.ops.views import inverse_permutation

Params: TypeAlias = Mapping[str, Value]

# Where each of our gates lies in the other order. Ours are i, f, g, o for an LSTM, and r, z, n for a GRU.
_COMBINED_ORDER = {"LSTM": (0, 2, 1, 3), "RNN": (0,)}


@dataclass(frozen=True)
class WeightLayout:
    read: Callable[[Builder, LayerSpec, Any], Params]
    write: Callable[[Builder, LayerSpec, Params], Any]


def lookup(layer: LayerSpec, name: str) -> WeightLayout:
    if not isinstance(name, str) or name not in _LAYOUTS:
        raise Error(f"there is no layout {name!r}{suggestion(name, _LAYOUTS)}; use one of {', '.join(_LAYOUTS)}")
    if layer.proj_size and name != "cudnn":
        raise Error(f"the {name} layout has no place for a projection; use the cudnn layout")
    if name == "combined" and layer.kind not in _COMBINED_ORDER:
        raise Error(f"the combined layout has one bias, but a {layer.kind} needs its two apart; use another layout")
    return _LAYOUTS[name]


def _cudnn_shapes(layer: LayerSpec) -> dict[str, tuple[int, ...]]:
    """Every matrix, by layer and direction, and then every bias."""
    return dict(sorted(parameter_shapes(layer).items(), key=lambda item: item[0].startswith("bias")))


def _read_cudnn(b: Builder, layer: LayerSpec, w: Any) -> Params:
    shapes, flat = _cudnn_shapes(layer), value_of(w, "the cudnn weights")
    sizes = [math.prod(shape) for shape in shapes.values()]
    if not b.sizes.match(flat.type.size, sum(sizes)):
        raise Error(f"the cudnn weights have {flat.type.size} elements, but {layer} has {sum(sizes)}")
    parts = b.split(weight(b.reshape(flat, (sum(sizes),)), (sum(sizes),), "the cudnn array"), 0, sizes)
    return {name: b.reshape(part, shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def _write_cudnn(b: Builder, layer: LayerSpec, params: Params) -> Value:
    return b.concat([b.reshape(params[name], (math.prod(shape),)) for name, shape in _cudnn_shapes(layer).items()])


def _read_combined(b: Builder, layer: LayerSpec, w: Any) -> Params:
    order, shapes, runs = _COMBINED_ORDER[layer.kind], parameter_shapes(layer), _runs(layer)
    matrices, biases = _items(w, 2, "the combined layout is a pair (weights, biases)")
    matrices = _items(matrices, len(runs), "the combined weights are one matrix for each layer and direction")
    biases = [] if biases is None else biases
    biases = _items(biases, len(runs) * layer.bias, f"with bias={layer.bias}, the combined biases are a list")
    params = {}
    for index, suffix in enumerate(runs):
        (rows, inputs), units = shapes[f"weight_ih{suffix}"], layer.hidden_size
        matrix = weight(matrices[index], (inputs + units, rows), f"weight {index} of the combined layout")
        parts = b.split(reordered_gates(b, b.transpose(matrix), order), 1, [inputs, units])
        params[f"weight_ih{suffix}"], params[f"weight_hh{suffix}"] = parts
        if layer.bias:
            bias = reordered_gates(b, weight(biases[index], (rows,), f"bias {index} of the combined layout"), order)
            params[f"bias_ih{suffix}"], params[f"bias_hh{suffix}"] = bias, b.zeros(bias.type)
    return params


def _write_combined(b: Builder, layer: LayerSpec, params: Params) -> tuple[list[Value], list[Value]]:
    order, runs = _COMBINED_ORDER[layer.kind], _runs(layer)
    matrices = [b.transpose(_to_theirs(b, b.concat(_pair(params, "weight", suffix), 1), order)) for suffix in runs]
    return matrices, [_to_theirs(b, b.add(*_pair(params, "bias", suffix)), order) for suffix in runs if layer.bias]


def _read_keras(b: Builder, layer: LayerSpec, w: Any) -> Params:
    order, shapes, runs = KERAS_GATE_ORDER[layer.kind], parameter_shapes(layer), _runs(layer)
    form = f"kernel, recurrent kernel{', bias' * layer.bias}"
    arrays = enumerate(_items(w, len(runs) * (2 + layer.bias), f"the keras layout lists {form} by layer and direction"))

    def following(shape: tuple[int, ...]) -> Value:
        index, array = next(arrays)
        return weight(array, shape, f"array {index} of the keras layout")

    params = {}
    for suffix in runs:
        for name in (f"weight_ih{suffix}", f"weight_hh{suffix}"):
            params[name] = b.transpose(following(shapes[name][::-1]))
        rows = GATES[layer.kind] * layer.hidden_size
        if layer.bias and layer.kind == "GRU":
            both = following((2, rows))
            params[f"bias_ih{suffix}"], params[f"bias_hh{suffix}"] = b.index(both, 0, 0), b.index(both, 0, 1)
        elif layer.bias:
            bias = following((rows,))
            params[f"bias_ih{suffix}"], params[f"bias_hh{suffix}"] = bias, b.zeros(bias.type)
    return {name: reordered_gates(b, value, order) for name, value in params.items()}


def _write_keras(b: Builder, layer: LayerSpec, params: Params) -> list[Value]:
    params = {name: _to_theirs(b, value, KERAS_GATE_ORDER[layer.kind]) for name, value in params.items()}
    arrays: list[Value] = []
    for suffix in _runs(layer):
        arrays += map(b.transpose, _pair(params, "weight", suffix))
        if layer.bias:
            biases = _pair(params, "bias", suffix)
            arrays.append(b.stack(biases) if layer.kind == "GRU" else b.add(*biases))
    return arrays


def _read_onnx(b: Builder, layer: LayerSpec, w: Any) -> Params:
    shapes, rows = parameter_shapes(layer), GATES[layer.kind] * layer.hidden_size
    triples = _items(w, layer.num_layers, "the onnx layout is a list of (W, R, B) by layer")
    params = {}
    for depth, (triple, directions) in enumerate(zip(triples, suffixes(layer), strict=True)):
        triple = [*triple, None] if isinstance(triple, tuple | list) and len(triple) == 2 else triple
        *matrices, bias = _items(triple, 3, f"layer {depth} of the onnx layout is (W, R, B)")
        stacked = {
            name: weight(matrix, (len(directions), *shapes[name + directions[0]]), f"{letter} of layer {depth}")
            for name, letter, matrix in zip(("weight_ih", "weight_hh"), "WR", matrices, strict=True)
        }
        if layer.bias:
            shape = (len(directions), 2 * rows)
            # ONNX reads a missing B as zeros.
            both = b.full(shape, 0, stacked["weight_ih"].dtype) if bias is None else bias
            stacked["bias_ih"], stacked["bias_hh"] = b.split(weight(both, shape, f"B of layer {depth}"), 1, 2)
        elif bias is not None:
            raise Error(f"layer {depth} of the onnx layout has a B, but the layer has bias=False; pass None")
        for index, suffix in enumerate(directions):
            for name, value in stacked.items():
                params[name + suffix] = reordered_gates(b, b.index(value, 0, index), GATE_ORDER[layer.kind])
    return params


def _write_onnx(b: Builder, layer: LayerSpec, params: Params) -> list[tuple[Value, Value, Value | None]]:
    params = {name: _to_theirs(b, value, GATE_ORDER[layer.kind]) for name, value in params.items()}
    return [
        (
            b.stack([params[f"weight_ih{suffix}"] for suffix in directions]),
            b.stack([params[f"weight_hh{suffix}"] for suffix in directions]),
            b.stack([b.concat(_pair(params, "bias", suffix)) for suffix in directions]) if layer.bias else None,
        )
        for directions in suffixes(layer)
    ]


def _runs(layer: LayerSpec) -> list[str]:
    return [suffix for directions in suffixes(layer) for suffix in directions]


def _pair(params: Params, kind: str, suffix: str) -> tuple[Value, Value]:
    return params[f"{kind}_ih{suffix}"], params[f"{kind}_hh{suffix}"]


def _items(given: Any, count: int, form: str) -> Sequence[Any]:
    if not isinstance(given, tuple | list) or len(given) != count:
        found = len(given) if isinstance(given, tuple | list) else f"one {type(given).__name__}"
        raise Error(f"{form}: expected {count} items, but found {found}")
    return given


def _to_theirs(b: Builder, x: Value, order: tuple[int, ...]) -> Value:
    return reordered_gates(b, x, inverse_permutation(order))


_LAYOUTS = {
    "cudnn": WeightLayout(_read_cudnn, _write_cudnn),
    "combined": WeightLayout(_read_combined, _write_combined),
    "keras": WeightLayout(_read_keras, _write_keras),
    "onnx": WeightLayout(_read_onnx, _write_onnx),
}
