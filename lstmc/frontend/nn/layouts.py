"""How other frameworks arrange a layer's weights. Each way in and out is a graph, so it is differentiable."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from lstmc.errors import Error, suggestion
from lstmc.frontend.library.cells import GATES, KERAS_GATE_ORDER, CellWeights, keras_weights, reordered_gates
from lstmc.frontend.library.onnx_recurrent import GATE_ORDER, direction_weights
from lstmc.frontend.nn.architecture import LayerSpec, parameter_shapes, suffixes, weight
from lstmc.frontend.tracing.staging import value_of
from lstmc.ir import Builder, Value
from lstmc.ir.ops.views import inverse_permutation

Params: TypeAlias = Mapping[str, Value]

# Where each of our gates lies in the other order. Ours are i, f, g, o for an LSTM, and r, z, n for a GRU.
_COMBINED_ORDER = {"LSTM": (0, 2, 1, 3), "RNN": (0,)}


class WeightLayout(NamedTuple):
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
    order, rows, widths = _COMBINED_ORDER[layer.kind], _rows(layer), _input_sizes(layer)
    matrices, biases = _items(w, 2, "the combined layout is a pair (weights, biases)")
    matrices = _items(matrices, len(widths), "the combined weights are one matrix for each layer and direction")
    biases = [] if biases is None else biases
    biases = _items(biases, len(widths) * layer.bias, f"with bias={layer.bias}, the combined biases are a list")

    def run(index: int, inputs: int) -> CellWeights:
        matrix = weight(matrices[index], (inputs + layer.hidden_size, rows), f"weight {index} of the combined layout")
        from_x, from_h = b.split(reordered_gates(b, b.transpose(matrix), order), 1, [inputs, layer.hidden_size])
        bias = weight(biases[index], (rows,), f"bias {index} of the combined layout") if biases else None
        return CellWeights(from_x, from_h, bias and reordered_gates(b, bias, order))

    return _named(b, layer, [run(index, inputs) for index, inputs in enumerate(widths)])


def _write_combined(b: Builder, layer: LayerSpec, params: Params) -> tuple[list[Value], list[Value]]:
    order, runs = _COMBINED_ORDER[layer.kind], _runs(layer)
    matrices = [b.transpose(_to_theirs(b, b.concat(_pair(params, "weight", suffix), 1), order)) for suffix in runs]
    return matrices, [_to_theirs(b, b.add(*_pair(params, "bias", suffix)), order) for suffix in runs if layer.bias]


def _read_keras(b: Builder, layer: LayerSpec, w: Any) -> Params:
    rows, count = _rows(layer), 2 + layer.bias
    bias = (2, rows) if layer.kind == "GRU" else (rows,)
    shapes = [x for inputs in _input_sizes(layer) for x in [(inputs, rows), (layer.hidden_size, rows), bias][:count]]
    form = f"the keras layout lists kernel, recurrent kernel{', bias' * layer.bias} by layer and direction"
    given = enumerate(_items(w, len(shapes), form))
    arrays = [weight(array, shapes[index], f"array {index} of the keras layout") for index, array in given]
    runs = [keras_weights(b, layer.kind, *arrays[first : first + count]) for first in range(0, len(arrays), count)]
    return _named(b, layer, runs)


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
    rows, sides, runs = _rows(layer), 1 + layer.bidirectional, list[CellWeights]()
    for depth, triple in enumerate(_items(w, layer.num_layers, "the onnx layout is a list of (W, R, B) by layer")):
        triple = [*triple, None] if isinstance(triple, tuple | list) and len(triple) == 2 else triple
        from_x, from_h, bias = _items(triple, 3, f"layer {depth} of the onnx layout is (W, R, B)")
        from_x = weight(from_x, (sides, rows, _input_sizes(layer)[depth * sides]), f"W of layer {depth}")
        from_h = weight(from_h, (sides, rows, layer.hidden_size), f"R of layer {depth}")
        if layer.bias:
            shape = (sides, 2 * rows)
            # ONNX reads a missing B as zeros.
            bias = b.full(shape, 0, from_x.dtype) if bias is None else weight(bias, shape, f"B of layer {depth}")
        elif bias is not None:
            raise Error(f"layer {depth} of the onnx layout has a B, but the layer has bias=False; pass None")
        runs += [direction_weights(b, layer.kind, side, from_x, from_h, bias) for side in range(sides)]
    return _named(b, layer, runs)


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


def _rows(layer: LayerSpec) -> int:
    return GATES[layer.kind] * layer.hidden_size


def _input_sizes(layer: LayerSpec) -> list[int]:
    return [shape[1] for name, shape in parameter_shapes(layer).items() if name.startswith("weight_ih")]


def _named(b: Builder, layer: LayerSpec, runs: Sequence[CellWeights]) -> Params:
    """Name the weights of each layer and direction. Where a layout has one bias, the second is zero."""
    params = {}
    for suffix, w in zip(_runs(layer), runs, strict=True):
        params[f"weight_ih{suffix}"], params[f"weight_hh{suffix}"] = w.input, w.hidden
        if bias := w.input_bias:
            params[f"bias_ih{suffix}"], params[f"bias_hh{suffix}"] = bias, w.hidden_bias or b.zeros(bias.type)
    return params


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
