"""Rows for products in int16 and bfloat16. Each records every contender's error beside its time."""

from collections.abc import Sequence
from functools import partial

from onnx import ModelProto

from benchmarks import contenders, exported
from benchmarks.layers import Arrays, Layer
from benchmarks.race import Measurement, Settings, race
from lstmc.ir.types import Array

_TOLERANCE = 0.05  # tells a broken contender from a coarse one


def against_float32(layer: Layer, settings: Settings) -> Measurement:
    return _against_float32(layer.onnx(), inputs := layer.inputs(), layer.expected(inputs), settings)


def whole_model(name: str, settings: Settings) -> Measurement:
    module, x = exported.whole_model(name)
    return _against_float32(exported.as_onnx(module, x), {"x": x.numpy()}, [module(x).detach().numpy()], settings)


def against_openvino(layer: Layer, settings: Settings, *, precision: str) -> Measurement:
    proto, inputs = layer.onnx(), layer.inputs()
    peer = {"openvino": partial(contenders.open_vino, proto, inputs, 1, as_it_comes=True)}
    ours, rivals = contenders.ours(proto, inputs, precision=precision), peer if "openvino" in settings.peers else {}
    return race(settings, ours, rivals, layer.expected(inputs), tolerance=_TOLERANCE, lossy=True)


def _against_float32(proto: ModelProto, inputs: Arrays, expected: Sequence[Array], settings: Settings) -> Measurement:
    ours, rivals = (
        contenders.ours(proto, inputs, precision="int16"),
        {"lstmc, float32": partial(contenders.ours, proto, inputs)},
    )
    return race(settings, ours, rivals, expected, tolerance=_TOLERANCE, lossy=True)
