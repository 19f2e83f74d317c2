"""Rows for int8 and for pruned weights. Each records every contender's error beside its time."""

import json
import logging
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

from benchmarks import contenders
from benchmarks.inference import CASES
from benchmarks.layers import Layer
from benchmarks.race import Contender, Measurement, Settings, race
from lstmc.backend.llvm.targets import host_target
from lstmc.backend.target import BYTE_DOT_FEATURES

# Without such instructions an exact product is slower than ONNX Runtime's, which lets 16-bit sums saturate.
HAS_BYTE_DOT = bool(host_target().features & BYTE_DOT_FEATURES)

_MOST_ERROR_RATIO = 1.25
_TOLERANCE = 0.1  # tells a broken contender from a coarse one
_PEER_INT8 = "onnxruntime, int8"


def int8_layer(layer: Layer, settings: Settings) -> Measurement:
    """Against ONNX Runtime's dynamic int8 and its float32, and where there is no VNNI against our float32 too."""
    proto, inputs, rivals = layer.onnx(), layer.inputs(), {}
    if "onnxruntime" in settings.peers:
        rivals["onnxruntime"] = partial(contenders.onnx_runtime, proto, inputs, 1)
        if layer.cell == "LSTM":  # it quantises no other
            rivals[_PEER_INT8] = lambda: contenders.onnx_runtime(_dynamically_quantized(proto), inputs, 1)
    if not HAS_BYTE_DOT:
        rivals["lstmc, float32"] = partial(contenders.ours, proto, inputs)
    ours = contenders.ours(proto, inputs, precision="int8")
    found = race(settings, ours, rivals, layer.expected(inputs), tolerance=_TOLERANCE, lossy=True)
    if found.errors["lstmc"] > _MOST_ERROR_RATIO * found.errors.get(_PEER_INT8, np.inf):
        found.figure = None
        found.notes.append(f"not counted: the error is over {_MOST_ERROR_RATIO} times that of ONNX Runtime's int8")
    return found


def quantized_file(name: str, settings: Settings) -> Measurement:
    """The expected outputs are ONNX Runtime's on some CPU, so the errors here are distances from those."""
    folder = CASES / "quantised" / name
    if not folder.is_dir():
        return Measurement(None, notes=[f"not run: there is no quantised/{name} in the folder that LSTMC_CASES names"])
    case, proto = json.loads((folder / "case.json").read_text()), onnx.load(folder / "model.onnx")
    inputs, outputs = (dict(np.load(folder / f"{stem}.npz")) for stem in ("inputs", "expected"))
    rivals = {_PEER_INT8: partial(contenders.onnx_runtime, proto, inputs, 1)} if "onnxruntime" in settings.peers else {}
    expected = [outputs[output.name] for output in proto.graph.output]
    return race(settings, contenders.ours(proto, inputs), rivals, expected, tolerance=case["atol"], lossy=True)


def pruned_layer(layer: Layer, settings: Settings, *, precision: str | None = None) -> Measurement:
    """The rival is the same model, compiled with the search for zeros turned off."""
    proto, inputs = layer.onnx(), layer.inputs()

    def dense() -> Contender:
        with mock.patch("lstmc.backend.plan.products.find_pruning", return_value=None):
            return contenders.ours(proto, inputs, precision=precision)

    ours = contenders.ours(proto, inputs, precision=precision)
    tolerance = _TOLERANCE if precision else 1e-4
    return race(settings, ours, {"lstmc, dense": dense}, layer.expected(inputs), tolerance=tolerance, lossy=True)


def _dynamically_quantized(proto: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    # Where its sums saturate it needs 7-bit weights, which take the same time: with 8 its error is over 0.1.
    options = {"per_channel": True, "reduce_range": not HAS_BYTE_DOT}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(proto, source := Path(folder, "float.onnx"))
        logging.disable(logging.WARNING)  # its advice on preprocessing
        try:
            quantize_dynamic(source, path := Path(folder, "int8.onnx"), weight_type=QuantType.QInt8, **options)
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(path)
