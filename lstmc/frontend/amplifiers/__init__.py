"""Models of audio gear, in JSON: Neural Amp Modeler, RTNeural and GuitarML. Each maps x [1, T, in] to y [1, T, out].

Inside, time comes first, as the cells take it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lstmc.errors import Error, within
from lstmc.frontend.library import activations, cells, convolution, normalization
from lstmc.frontend.library.cells import CellWeights
from lstmc.frontend.library.settings import Settings, integer, numbers, parse_json
from lstmc.ir import Builder, Module, TensorType, Value
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import FLOAT32, shape_text
from lstmc.support.files import read_bytes
from lstmc.support.limits import MAX_LAYER_CALLS

# What describes the recording or the training, for a player to show or to act on, and a sample to test it with.
_NOTES = ("metadata", "sample_rate", "samplerate", "training_info", "author", "esr", "input_batch", "output_batch")


def import_amplifier(path: Path) -> Module:
    content, b = read_bytes(path, "a model in JSON"), Builder()
    with within(f"'{path}'"):
        file = parse_json(content, "the file")
        reader = next((reader for key, reader in _READERS.items() if key in file), None)
        if reader is None:
            raise Error(
                "it is not a Neural Amp Modeler, RTNeural or GuitarML model, which have the key 'architecture', "
                "'in_shape' or 'model_data'; for a Keras model, give the file that model.save writes"
            )
        file.skip(*_NOTES)
        y = reader(b, file)
        file.finish()
        return b.module({"y": b.swap_axes(y, 0, 1)})


def _input(b: Builder, channels: int) -> Value:
    return b.swap_axes(b.input("x", TensorType((1, "T", channels), FLOAT32)), 0, 1)


def _weight(b: Builder, content: Any, what: str, *shape: Dim) -> Value:
    array = numbers(content, what)
    if array.shape != shape:
        raise Error(f"{what} has shape {shape_text(array.shape)}, but must be {shape_text(shape)}")
    return b.constant(array)


def _recurrent(b: Builder, kind: str, weights: CellWeights, x: Value, state: Sequence[Value] = ()) -> Value:
    zeros = [b.full((1, weights.hidden.shape[1]), 0, FLOAT32)] * (2 if kind == "LSTM" else 1)
    return cells.run_cell(b, cells.CELLS[kind](b, weights), x, state or zeros)[0]


def _with_skip(b: Builder, y: Value, x: Value, channels: int) -> Value:
    """Plus the first channels of the input."""
    if channels and (channels not in (1, y.shape[2]) or not b.sizes.at_least(x.shape[2], channels)):
        raise Error(f"it adds {channels} of {x.shape[2]} input channels to {y.shape[2]} outputs, which do not fit")
    return b.add(y, b.slice(x, 2, 0, channels)) if channels else y


def _layer_count(count: int) -> int:
    if count > MAX_LAYER_CALLS:
        raise Error(f"it has more layers than the limit of {MAX_LAYER_CALLS:,}")
    return count


def _neural_amp_modeler(b: Builder, file: Settings) -> Value:
    """One flat list: each layer's matrix over input and state, its bias, its initial h and c; then the head."""
    file.choice("architecture", ["LSTM"])
    version, config = file.get("version", str), file.section("config")
    if version.split(".")[:2] not in (["0", "5"], ["0", "6"], ["0", "7"]):
        raise Error(f"its version is {version!r}, but lstmc reads 0.5 to 0.7; export it again with such a trainer")
    inputs, units, depth = config.count("input_size"), config.count("hidden_size"), config.count("num_layers")
    outputs = config.count("out_channels", 1)
    config.only(in_channels=inputs)
    config.finish()
    widths = [inputs, *[units] * (_layer_count(depth) - 1)]
    shapes = [shape for n in widths for shape in ((4 * units, n + units), (4 * units,), (1, units), (1, units))]
    shapes += [(outputs, units), (outputs,)]
    sizes = list(map(math.prod, shapes))
    flat = _weight(b, file.any("weights"), "'weights'", sum(sizes))
    parts, y = map(b.reshape, b.split(flat, 0, sizes), shapes), _input(b, inputs)
    for index, width in enumerate(widths):
        matrix, bias, *state = (next(parts) for _ in range(4))
        from_x, from_h = b.split(matrix, 1, [width, units])
        with b.at(f"layer {index}"):
            y = _recurrent(b, "LSTM", CellWeights(from_x, from_h, bias), y, state)
    return b.add(b.matmul(y, b.transpose(next(parts))), next(parts))


def _guitar_ml(b: Builder, file: Settings) -> Value:
    """PyTorch's state dict for a recurrent layer, `rec`, and a linear one, `lin`."""
    config, tensors = file.section("model_data"), file.section("state_dict")
    config.only(model="SimpleRNN")
    config.skip(*_NOTES)
    kind = config.choice("unit_type", cells.GATES)
    units, outputs = config.count("hidden_size"), config.count("output_size")

    def weight(key: str, *shape: Dim) -> Value:
        return _weight(b, tensors.any(key), repr(key), *shape)

    y = x = _input(b, config.count("input_size"))
    rows = cells.GATES[kind] * units
    for index in range(_layer_count(config.count("num_layers", 1))):
        from_x = weight(f"rec.weight_ih_l{index}", rows, y.shape[2])
        from_h = weight(f"rec.weight_hh_l{index}", rows, units)
        biases = [weight(f"rec.bias_{side}_l{index}", rows) for side in ("ih", "hh")]
        with b.at(f"layer {index}"):
            y = _recurrent(b, kind, CellWeights(from_x, from_h, *biases), y)
    y = b.matmul(y, b.transpose(weight("lin.weight", outputs, units)))
    if config.get("bias_fl", bool, True):
        y = b.add(y, weight("lin.bias", outputs))
    y = _with_skip(b, y, x, config.count("skip", 1, least=0))
    config.finish()
    tensors.finish()
    return y


def _rtneural(b: Builder, file: Settings) -> Value:
    """A list of layers with Keras's weights. The AIDA-X trainer adds a skip connection, and gains in decibels."""

    def gain(key: str) -> float:
        decibels = file.number(key, 0)
        if abs(decibels) > 200:
            raise Error(f"{key!r} must be within 200 decibels of zero, but is {decibels}")
        return 10 ** (decibels / 20)

    y = x = _input(b, channels := _channels(file, "in_shape"))
    if (factor := gain("in_gain")) != 1:
        # The channels after the first are knobs, which the player leaves as they are.
        y = x = b.mul(x, b.select(b.eq(b.iota(channels), 0), b.constant(factor, FLOAT32), 1))
    _layer_count(len(entries := file.get("layers", list)))
    for index, entry in enumerate(entries):
        with within(f"layer {index}"), b.at(f"layer {index}"):
            y = _rtneural_layer(b, layer := Settings(entry, "a layer"), y)
            layer.finish()
    y, factor = _with_skip(b, y, x, file.count("in_skip", 0, least=0)), gain("out_gain")
    return y if factor == 1 else b.mul(y, factor)


def _channels(settings: Settings, key: str) -> int:
    shape = settings.get(key, list)
    if not 1 <= len(shape) <= 3:
        raise Error(f"{key!r} has {len(shape)} axes, but lstmc reads models over [batch, time, channels]")
    return integer(shape[-1], key, 1)


def _rtneural_layer(b: Builder, layer: Settings, x: Value) -> Value:
    kinds = ("dense", "time-distributed-dense", "lstm", "gru", "conv1d", "prelu", "batchnorm", "activation")
    if layer.content.get("type") == "unknown" and not layer.content.get("weights"):
        # The exporter writes Keras's input and dropout layers so, and RTNeural passes over them.
        layer.skip(*layer.content)
        return x
    kind, inputs, units = layer.choice("type", kinds), x.shape[2], _channels(layer, "shape")
    stored = layer.get("weights", list, [])
    layer.skip("name")

    def weights(*shapes: tuple[Dim, ...]) -> list[Value]:
        if len(stored) != len(shapes):
            raise Error(f"it has {len(stored)} weights, but this {kind} layer takes {len(shapes)}")
        return [_weight(b, stored[index], f"weight {index}", *shape) for index, shape in enumerate(shapes)]

    if kind in ("lstm", "gru"):
        # Here the activation names the cell's own, and RTNeural has no other.
        layer.choice("activation", ("", "tanh"), "")
        width = cells.GATES[kind.upper()] * units
        kernel, recurrent, bias = weights((inputs, width), (units, width), (2, width) if kind == "gru" else (width,))
        return _recurrent(b, kind.upper(), cells.keras_weights(b, kind.upper(), kernel, recurrent, bias), x)
    if kind.endswith("dense"):
        kernel, *biases = weights((inputs, units), *[(units,)] * (len(stored) > 1))
        y = normalization.rescaled(b, b.matmul(x, kernel), None, *biases)
    elif kind == "conv1d":
        (size,), (dilation,) = layer.integers("kernel_size", length=1), layer.integers("dilation", length=1)
        groups = layer.count("groups", 1)
        kernel, bias = weights((size, inputs // groups, units), (units,))
        causal = convolution.Sliding(size, dilation=dilation, before=(size - 1) * dilation)
        y = convolution.conv(b, b.transpose(x, (1, 2, 0)), b.transpose(kernel), bias, [causal], groups)
        y = b.transpose(y, (2, 0, 1))
    elif units != inputs:
        raise Error(f"its shape has {units} channels, but its input has {inputs}")
    elif kind == "prelu":
        (slopes,) = weights(shape := numbers(stored[:1], "weight 0").shape[1:])
        if math.prod(shape) not in (1, units):
            raise Error(f"it has {math.prod(shape)} slopes for {units} channels")
        y = activations.leaky_relu(b, x, b.reshape(slopes, (math.prod(shape),)))
    elif kind == "batchnorm":
        *affine, mean, variance = weights(*[(units,)] * (2 if len(stored) == 2 else 4))
        gamma, beta = affine or (None, None)
        y = normalization.normalized(b, x, mean, variance, layer.number("epsilon"), gamma, beta)
    else:
        y, _ = x, weights()
    name = layer.choice("activation", ("", "linear", "tanh", "relu", "sigmoid", "softmax", "elu"), "")
    return activations.BY_NAME[name or "linear"](b, y)


_READERS = {"architecture": _neural_amp_modeler, "model_data": _guitar_ml, "in_shape": _rtneural}
