"""Rows that run an ONNX file: single layers and pretrained models."""

import json
import os
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import lstmc
from benchmarks import contenders
from benchmarks.layers import Layer
from benchmarks.race import Measurement, Settings, best_rounds, race
from lstmc.passes.pipeline import optimize
from lstmc.workbench.bench import roofline
from lstmc.workbench.bench.work import count_work

CASES = Path(os.environ.get("LSTMC_CASES") or Path(__file__).resolve().parents[2] / "shared" / "cases")


def against_peers(layer: Layer, settings: Settings, *, threads: int = 1, precision: str | None = None) -> Measurement:
    proto, inputs = layer.onnx(), layer.inputs()
    ours = contenders.ours(proto, inputs, threads, precision=precision)
    peers = contenders.peers(settings, proto, inputs, threads, layer)
    tolerance = 1e-2 if precision else 1e-4
    measurement = race(settings, ours, peers, layer.expected(inputs), tolerance=tolerance, threads=threads)
    if threads == 1:
        measurement.limit = layer_limit(layer, np.dtype(precision or "float32").itemsize)
    return measurement


def layer_limit(layer: Layer, itemsize: int) -> float:
    """At best the input weights are read once for all steps, and the recurrent ones once a step."""
    once, each_step = (layer.rows * size * itemsize for size in (layer.input_size, layer.hidden))
    reads = [(once + each_step, once + each_step), (each_step * (layer.steps - 1), each_step)]
    return roofline.least_seconds(layer.flops, reads)


def against_one_thread(layer: Layer, settings: Settings) -> Measurement:
    proto, inputs = layer.onnx(), layer.inputs()
    rivals = {"lstmc, one thread": partial(contenders.ours, proto, inputs)}
    return race(settings, contenders.ours(proto, inputs, 2), rivals, layer.expected(inputs), threads=2)


def symbolic_slowdown(layer: Layer, settings: Settings) -> Measurement:
    inputs = layer.inputs()
    rivals = {"lstmc, fixed sizes": partial(contenders.ours, layer.onnx(), inputs)}
    ours = contenders.ours(layer.onnx(symbolic=True), inputs)
    return _as_slowdown(race(settings, ours, rivals, layer.expected(inputs)))


def denormal_slowdown(layer: Layer, settings: Settings) -> Measurement:
    """The signal fades into the denormal range and stays there. With no biases, the state follows it."""
    proto, ordinary = layer.onnx(), layer.inputs()
    fade = np.maximum(10.0 ** (-160 * np.arange(layer.steps) / layer.steps), 1e-40)
    fading = ordinary | {"X": (ordinary["X"] * fade[:, None, None]).astype(np.float32)}
    baseline = contenders.ours(proto, ordinary)
    baseline.check(layer.expected(ordinary), 1e-4)
    ours = contenders.ours(proto, fading)
    ours.check(layer.expected(fading), 1e-4)
    seconds = best_rounds({"lstmc": ours, "lstmc, ordinary input": baseline}, settings.seconds, settle=False)
    return Measurement(seconds["lstmc"] / seconds["lstmc, ordinary input"], seconds)


def pretrained(name: str, settings: Settings) -> Measurement:
    folder = CASES / "models" / name
    if not folder.is_dir():
        return Measurement(None, notes=[f"not run: there is no models/{name} in the folder that LSTMC_CASES names"])
    case, proto = json.loads((folder / "case.json").read_text()), onnx.load(folder / "model.onnx")
    options = {key: case[key] for key in ("constants", "shapes") if key in case}
    inputs, outputs = (dict(np.load(folder / f"{stem}.npz")) for stem in ("inputs", "expected"))
    constants = {key: np.array(value) for key, value in case.get("constants", {}).items()}
    peers = contenders.peers(settings, proto, inputs | constants)
    expected = [outputs[output.name] for output in proto.graph.output]
    measurement = race(settings, contenders.ours(proto, inputs, **options), peers, expected, tolerance=case["atol"])
    work = count_work(optimize(lstmc.load(proto, **options)), inputs)
    measurement.limit = roofline.least_seconds(work.product_flops, work.reads)
    return measurement


def _as_slowdown(measurement: Measurement) -> Measurement:
    measurement.figure = measurement.figure and 1 / measurement.figure
    return measurement
