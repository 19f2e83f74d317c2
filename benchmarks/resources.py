"""Rows for compile time and memory."""

import dataclasses
import time
import tracemalloc
from typing import Any

import lstmc
from benchmarks.layers import Layer
from benchmarks.race import Measurement, Settings


def layer_compile_seconds(layer: Layer, settings: Settings) -> Measurement:
    proto = layer.onnx()
    seconds = _compile_seconds(proto, settings)
    return Measurement(seconds, {"lstmc": seconds})


def unrolled_compile_growth(settings: Settings, *, shared_weights: bool) -> Measurement:
    def seconds(iterations: int) -> float:
        module, params = lstmc.workloads.unrolled_lstm(iterations, shared_weights=shared_weights)
        return _compile_seconds(module, settings, constants=params)

    few, many = seconds(10), seconds(1000)
    return Measurement(many / few, {"lstmc": many, "lstmc, 10 steps": few})


def memory_growth(layer: Layer, _: Settings) -> Measurement:
    """How many more kilobytes a call allocates, beyond its outputs, when the sequence is 100 times as long."""
    proto = layer.onnx(symbolic=True)

    def scratch_bytes(steps: int) -> int:
        model, inputs = lstmc.compile(proto, threads=1), dataclasses.replace(layer, steps=steps).inputs()
        tracemalloc.start()
        try:
            outputs = model.run(inputs)
            return tracemalloc.get_traced_memory()[1] - sum(array.nbytes for array in outputs.values())
        finally:
            tracemalloc.stop()

    short, long = scratch_bytes(layer.steps), scratch_bytes(100 * layer.steps)
    return Measurement(
        max(0, long - short) / 1024, notes=[f"{short} bytes at T={layer.steps}, {long} at 100 times that"]
    )


def _compile_seconds(source: Any, settings: Settings, **options: Any) -> float:
    """The best of two or more compilations, since the first also pays for imports."""
    times = []
    while len(times) < 2 or sum(times) < settings.seconds:
        start = time.perf_counter()
        lstmc.compile(source, threads=1, **options)
        times.append(time.perf_counter() - start)
    return min(times)
