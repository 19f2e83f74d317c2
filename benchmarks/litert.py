"""Rows that run a TFLite file, against LiteRT."""

import json
from functools import partial
from pathlib import Path

import numpy as np

import lstmc
from benchmarks.inference import CASES
from benchmarks.layers import Arrays
from benchmarks.race import Contender, Measurement, Settings, race

MODELS = ("dtln_int8", "dtln_quant_1", "micro_speech_lstm", "mnist_lstm", "mnist_lstm_int8", "tflite_lstm")
_KERNELS = {"litert": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "litert, xnnpack": "AUTO"}


def against_litert(name: str, settings: Settings) -> Measurement:
    folder = CASES / "tflite" / name
    if not folder.is_dir():
        return Measurement(None, notes=[f"not run: there is no tflite/{name} in the folder that LSTMC_CASES names"])
    case = json.loads((folder / "case.json").read_text())
    inputs, outputs = (dict(np.load(folder / f"{stem}.npz")) for stem in ("inputs", "expected"))
    model = lstmc.compile(path := folder / case["file"], threads=1)
    expected = [outputs[output].astype(float) for output in model.outputs]
    ours = Contender(partial(model.run, inputs), lambda outputs: list(outputs.values()))
    rivals = {peer: partial(_litert, path, inputs, kernels) for peer, kernels in _KERNELS.items() if settings.peers}
    tolerance = case["atol"] / max(1.0, np.abs(expected[0]).max())
    return race(settings, ours, rivals, expected, tolerance=tolerance, lossy=True)


def _litert(path: Path, inputs: Arrays, kernels: str) -> Contender:
    """Only `invoke` is timed, which copies no input and no output."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(str(path), num_threads=1, experimental_op_resolver_type=OpResolverType[kernels])
    interpreter.allocate_tensors()
    for tensor in interpreter.get_input_details():
        interpreter.set_tensor(tensor["index"], inputs[tensor["name"]])
    outputs = [tensor["index"] for tensor in interpreter.get_output_details()]
    return Contender(interpreter.invoke, lambda _: list(map(interpreter.get_tensor, outputs)))
