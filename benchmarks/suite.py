"""Every row, with its target."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchmarks import (
    cells,
    decoders,
    exported,
    fewer_bytes,
    inference,
    litert,
    more_rows,
    pools,
    resources,
    sessions,
    shipping,
    single_use,
    sixteen_bits,
    traced,
)
from benchmarks.layers import Layer
from benchmarks.race import Measurement, Settings


@dataclass(frozen=True)
class Row:
    name: str
    about: str
    target: float
    measure: Callable[[Settings], Measurement]


@dataclass(frozen=True)
class Group:
    title: str
    figure: str
    rows: list[Row]
    higher_is_better: bool = True
    mean_target: float | None = None  # for the geometric mean


# Steps, batch, input size and hidden size, with the target on one thread.
_SHAPES = {
    "tiny-step": (Layer(1, 1, 16, 16), 15),
    "detector-step": (Layer(1, 1, 128, 128), 4.4),
    "small-batch": (Layer(3, 32, 32, 16), 5),
    "audio-effect": (Layer(2048, 1, 1, 32), 4.5),
    "forecast": (Layer(96, 1, 16, 64), 2.5),
    "speech": (Layer(100, 1, 256, 256), 1.5),
    "large": (Layer(25, 1, 1024, 1024), 1.35),
    "few-rows": (Layer(25, 4, 512, 512), 1.1),
    "batch": (Layer(50, 32, 256, 256), 1.08),
    "wide-batch": (Layer(50, 64, 32, 64), 1.35),
}
_TARGETS = {name: target for name, (_, target) in _SHAPES.items()}
_ODD = {
    "narrow": Layer(500, 1, 3, 21),
    "three-rows": Layer(37, 3, 19, 45),
    "hundred": Layer(80, 1, 40, 100),
    "two-rows": Layer(40, 2, 300, 200),
    "seven-rows": Layer(20, 7, 100, 150),
    "odd-batch": Layer(17, 37, 65, 129),
}

# On CPUs with VNNI. On others, int8 is to be no slower than any rival.
_INT8_TARGETS = {
    "detector-step": 5,
    "forecast": 3.3,
    "speech": 1.8,
    "large": 1.3,
    "few-rows": 1.2,
    "batch": 1.2,
    "wide-batch": 2,
}
# With VNNI, and without.
_INT16_TARGETS = {
    "forecast": (1.5, 1.1),
    "speech": (1.9, 1.6),
    "large": (1.85, 1.7),
    "few-rows": (1.75, 1.2),
    "batch": (1.75, 1),
    "wide-batch": (1.35, 1),
}
_SILERO_BATCH = {"input": 0, "state": 1}
_GRU = Layer(100, 1, 384, 384, "GRU")
_PRUNED = {
    "gru": (replace(_GRU, block=(16, 1), kept=0.1), None, 4),
    "lstm": (Layer(100, 1, 512, 512, block=(8, 4), kept=0.2), None, 2.5),
    "lstm-int8": (Layer(100, 1, 512, 512, block=(8, 4), kept=0.2), "int8", 1.8),
    # The planner finds no blocks, so both sides run the same code. The allowance is for noise.
    "scattered": (Layer(100, 1, 512, 512, kept=0.2), None, 0.97),
}


_CELLS = {"slstm": (128, 8, 128), "mlstm": (128, 8, 128), "min_gru": (128, 8, 128), "mamba": (512, 1, 128)}
_LONG_CELLS = {"mlstm": (10_000, 1, 256), "mamba": (10_000, 1, 128)}


def _cell_rows(measure: Callable[..., Measurement], shapes: Mapping[str, cells.Shape], **targets: float) -> list[Row]:
    return [Row(x, "T={} B={} D={}".format(*shapes[x]), n, partial(measure, x, shapes[x])) for x, n in targets.items()]


def _rows(measure: Callable[[Layer, Settings], Measurement], targets: Mapping[str, float], **changes: Any) -> list[Row]:
    layers = {name: replace(_SHAPES[name][0], **changes) for name in targets}
    return [Row(name, str(layer), targets[name], partial(measure, layer)) for name, layer in layers.items()]


def _exported(make: Callable[[Any], tuple[Any, Any]], names: Iterable[Any], target: float) -> list[Row]:
    return [Row(str(name), "", target, partial(exported.against_peers, partial(make, name))) for name in names]


def _same_targets(*names: str) -> dict[str, float]:
    return {name: _TARGETS[name] for name in names}


def groups() -> dict[str, Group]:
    """A fresh suite. Layers keep their weights once made, and these go when the suite does."""
    peers, speedup, has_vnni = inference.against_peers, "Speed-up", fewer_bytes.HAS_BYTE_DOT
    frames = {"silero": (1, 3), "dtln_1": (1, 3), "dtln_2": (1, 3), "silero_sequence": (60, 2)}
    return {
        "layers": Group("One LSTM layer, float32, one thread", speedup, _rows(peers, _TARGETS), mean_target=2.7),
        "gru": Group(
            "One GRU layer",
            speedup,
            _rows(
                peers, _same_targets("detector-step", "audio-effect", "forecast", "speech", "wide-batch"), cell="GRU"
            ),
        ),
        "odd": Group(
            "LSTM layers of odd sizes", speedup, [Row(name, str(x), 1, partial(peers, x)) for name, x in _ODD.items()]
        ),
        "models": Group(
            "Pretrained models",
            speedup,
            [
                Row(name, f"{count} frame{'s' * (count > 1)}", target, partial(inference.pretrained, name))
                for name, (count, target) in frames.items()
            ],
        ),
        "tflite": Group(
            "TFLite files, against LiteRT",
            speedup,
            [Row(name, "", 1.3, partial(litert.against_litert, name)) for name in litert.MODELS],
            mean_target=2,
        ),
        "whole-models": Group(
            "Whole models", speedup, _exported(exported.whole_model, exported.WHOLE_MODELS, 1.2), mean_target=2.2
        ),
        "convolutions": Group(
            "One convolution, channels first", speedup, _exported(exported.convolution, exported.CONVOLUTIONS, 1.1)
        ),
        "stft": Group(
            "STFT of 100 frames, by points",
            speedup,
            _exported(exported.spectrogram, (400, 512, 960, 1024, 2048, 4096), 1.2),
        ),
        "pools": Group(
            f"A pool of {pools.STREAMS} streams, against ONNX Runtime",
            speedup,
            [
                Row("silero", "one batched call", 5, partial(pools.pool, "models/silero", batch_axes=_SILERO_BATCH)),
                Row("dtln_1", "a call for each", 12, partial(pools.pool, "models/dtln_1")),
                Row("dtln_2", "a call for each", 10, partial(pools.pool, "models/dtln_2")),
                Row("gtcrn", "a call for each", 10, partial(pools.pool, "speed/gtcrn")),
            ],
        ),
        "float16": Group(
            "float16 weights, against the peers in float32",
            speedup,
            _rows(partial(peers, precision="float16"), {"speech": 2, "large": 2}),
        ),
        "int16": Group(
            "One LSTM layer in int16, against lstmc in float32, with the rms error",
            speedup,
            _rows(sixteen_bits.against_float32, {name: pair[not has_vnni] for name, pair in _INT16_TARGETS.items()}),
        ),
        "int16-models": Group(
            "Whole models in int16, against lstmc in float32",
            speedup,
            [Row(name, "", 1, partial(sixteen_bits.whole_model, name)) for name in exported.WHOLE_MODELS],
            mean_target=1.35,
        ),
        **{
            f"{precision}-openvino": Group(
                f"One LSTM layer in {precision}, against OpenVINO as it comes",
                speedup,
                _rows(partial(sixteen_bits.against_openvino, precision=precision), dict.fromkeys(_INT16_TARGETS, 1)),
            )
            for precision in ("int16", "bfloat16")
        },
        "narrow-training": Group(
            "Forward and backward in int16 against PyTorch, and in bfloat16 against its autocast",
            speedup,
            [
                Row(name, str(layer), target, partial(traced.training, layer, precision=name))
                for layer in [replace(_SHAPES["batch"][0])]
                for name, target in {"int16": 1.7, "bfloat16": 1.05}.items()
            ],
        ),
        "weights-as-inputs": Group(
            "The unrolled workload with its weights as inputs, against a NumPy loop",
            speedup,
            [
                Row(f"h{hidden}", f"{steps} steps", target, partial(single_use.workload, steps, hidden))
                for steps, hidden, target in [(5, 512, 1), (20, 256, 1), (100, 64, 4)]
            ],
        ),
        "seldom": Group(
            "Many inputs, single steps and ragged batches",
            speedup,
            [
                Row("many-inputs", "a step's time at 250 steps, over that at 1,000", 0.75, single_use.many_inputs),
                Row("one-step", "the drop-in against LSTMCell, H=256", 1.3, single_use.one_step),
                Row("ragged", "bidirectional, 32 rows fill a sixth of T=200", 3.5, single_use.ragged),
            ],
        ),
        "int8": Group(
            "One LSTM layer in int8, with the rms error",
            speedup,
            _rows(fewer_bytes.int8_layer, _INT8_TARGETS if has_vnni else dict.fromkeys(_INT8_TARGETS, 1)),
            mean_target=2 if has_vnni else 1,
        ),
        "int8-models": Group(
            "A GRU in int8, and quantised files",
            speedup,
            [
                Row("gru", str(_GRU), 3.5 if has_vnni else 1, partial(fewer_bytes.int8_layer, replace(_GRU))),
                Row("dksplit", "21 characters", 1.3, partial(fewer_bytes.quantized_file, "dksplit")),
                Row("dtln_1_dynamic", "1 frame", 3, partial(fewer_bytes.quantized_file, "dtln_1_dynamic")),
            ],
        ),
        "pruned": Group(
            "Pruned weights, against the same weights as dense",
            speedup,
            [
                Row(name, str(layer), target, partial(fewer_bytes.pruned_layer, replace(layer), precision=precision))
                for name, (layer, precision, target) in _PRUNED.items()
            ],
        ),
        "recordings": Group(
            "run_many, against the peers with a call for each frame",
            speedup,
            [
                Row(name, f"{more_rows.FRAMES} frames", target, partial(more_rows.whole_recording, name))
                for name, target in {"silero": 7, "dtln_1": 6, "dtln_2": 6}.items()
            ],
        ),
        "stacked": Group(
            "Three layers in one traced loop, against three loops",
            speedup,
            # Where the loop is divided, both sides run the same code. The allowance is for noise.
            [Row(f"h{n}", f"T=100 H={n}", 0.97, partial(more_rows.stacked_in_one_loop, n)) for n in (16, 24, 64, 256)],
        ),
        "decoders": Group(
            "Greedy GRU decoders, and the gain from stopping early",
            speedup,
            [
                *(Row(f"h{n}", f"30 steps, H={n}", 3, partial(decoders.greedy, n)) for n in (32, 128)),
                Row("early-stop", "4 of 400 steps, H=64", 10, partial(decoders.early_stop, 64)),
            ],
        ),
        "sessions": Group(
            "A session of lstmc.onnxruntime, against Model.run",
            speedup,
            [
                Row(name, "one frame", 0.85, partial(sessions.session, f"models/{name}"))
                for name in ("silero", "dtln_1")
            ],
        ),
        "map": Group(
            f"Model.map on {sessions.FEEDS} sequences of many lengths, against a loop over run on one thread",
            speedup,
            [
                *(Row(f"h{n}", f"H={n}, one thread", 1, partial(sessions.mapped, n, 1)) for n in (16, 256)),
                *(Row(f"h{n}-two", f"H={n}, two threads", 1.7, partial(sessions.mapped, n, 2)) for n in (128, 256)),
            ],
        ),
        "scaling": Group(
            "Two threads, against lstmc on one",
            speedup,
            _rows(inference.against_one_thread, {"speech": 1.6, "batch": 1.6}),
        ),
        "threads": Group(
            "Two threads, against the peers on two",
            speedup,
            _rows(partial(peers, threads=2), dict.fromkeys(_SHAPES, 1)),
        ),
        "training": Group(
            "Forward and backward, all gradients",
            speedup,
            _rows(traced.training, {"audio-effect": 4, "forecast": 4, "speech": 1.5, "wide-batch": 1.5, "batch": 1.15}),
        ),
        "cells": Group(
            "New cells, forward and backward, against PyTorch's loop",
            speedup,
            _cell_rows(cells.training, _CELLS, slstm=15, mlstm=25, min_gru=3, mamba=30),
        ),
        "spellings": Group(
            "The slowest way to write a cell, against the fastest",
            "Time ratio",
            _cell_rows(cells.spellings, _CELLS, mlstm=1.25, mamba=1.25),
            higher_is_better=False,
        ),
        "long-memory": Group(
            "A long gradient's workspace, against one state for each step",
            "Memory ratio",
            _cell_rows(cells.long_memory, {"mlstm": (10_000, 1, 512)}, mlstm=0.1)
            + _cell_rows(cells.long_memory, _LONG_CELLS, mlstm=0.1, mamba=0.1),
            higher_is_better=False,
        ),
        "long-time": Group(
            "A long gradient's time, against keeping every step",
            "Time ratio",
            _cell_rows(cells.long_time, _LONG_CELLS, mlstm=1.4, mamba=1.4),
            higher_is_better=False,
        ),
        "drop-in": Group(
            "Forward and backward through lstmc.torch.LSTM",
            speedup,
            _rows(traced.drop_in, dict.fromkeys(("audio-effect", "forecast", "speech", "wide-batch", "batch"), 1)),
        ),
        "layer-norm": Group(
            "A layer-norm cell written with lstmc.ops", speedup, _rows(traced.layer_norm_cell, {"forecast": 25})
        ),
        "torch-compile": Group(
            "A layer-norm loop through lstmc.torch.compile, forward and backward",
            speedup,
            _rows(traced.layer_norm_module, {"forecast": 10}),
        ),
        "torch-models": Group(
            "Whole models through lstmc.torch.compile, forward and backward",
            speedup,
            [Row(name, "", 1, partial(traced.whole_model, name)) for name in exported.WHOLE_MODELS],
        ),
        "symbolic": Group(
            "Symbolic T and B, against fixed sizes",
            "Time ratio",
            _rows(inference.symbolic_slowdown, dict.fromkeys(_SHAPES, 1.1)),
            higher_is_better=False,
        ),
        "denormals": Group(
            "Inputs that decay into denormals, against ordinary inputs",
            "Time ratio",
            _rows(inference.denormal_slowdown, {"audio-effect": 1.2, "forecast": 1.2}, bias=False),
            higher_is_better=False,
        ),
        "starting": Group(
            "A new process, up to Silero's first result, against ONNX Runtime",
            speedup,
            [Row(way, about, 1, partial(shipping.starting, way)) for way, about in shipping.WAYS.items()],
        ),
        "portable": Group(
            "Silero's portable library, against the one for this CPU",
            speedup,
            [Row(x, "1 frame", 0.9, partial(shipping.portable_speed, x)) for x in ("float32", "int8")],
        ),
        "portable-size": Group(
            "The size of that library, against the one for this CPU",
            "Size ratio",
            [Row(x, "Silero", 1.5, partial(shipping.portable_size, x)) for x in ("float32", "int8")],
            higher_is_better=False,
        ),
        "web": Group(
            "WebAssembly under Node, against onnxruntime-web", speedup, [Row("silero", "1 frame", 2, shipping.web)]
        ),
        "compile": Group(
            "Compiling one layer",
            "Seconds",
            _rows(resources.layer_compile_seconds, dict.fromkeys(("tiny-step", "audio-effect", "large", "batch"), 1)),
            higher_is_better=False,
        ),
        "unrolled": Group(
            "Compiling the unrolled workload at 1,000 steps, against 10",
            "Time ratio",
            [
                Row(name, "H=3", 15, partial(resources.unrolled_compile_growth, shared_weights=shared))
                for name, shared in (("own-weights", False), ("shared-weights", True))
            ],
            higher_is_better=False,
        ),
        "memory": Group(
            "Scratch memory when T grows 100 times",
            "Growth, KB",
            # The allowance is for Python's own bookkeeping, which varies from call to call.
            _rows(resources.memory_growth, {"forecast": 4, "small-batch": 4}, steps=1000),
            higher_is_better=False,
        ),
    }
