"""Rows for the ways of calling a model that stand on `Model.run`: a session's `run`, and `map`."""

import json
from functools import partial

import numpy as np

import lstmc
from benchmarks.inference import CASES
from benchmarks.layers import Layer
from benchmarks.race import Contender, Measurement, Settings, race

FEEDS, LONGEST = 400, 100


def session(name: str, settings: Settings) -> Measurement:
    """A session with no options, against `Model.run` with those that the model needs."""
    folder = CASES / name
    if not folder.is_dir():
        return Measurement(None, notes=[f"not run: there is no {name} in the folder that LSTMC_CASES names"])
    case, inputs = json.loads((folder / "case.json").read_text()), dict(np.load(folder / "inputs.npz"))
    constants = {name: np.array(value) for name, value in case.get("constants", {}).items()}
    model = lstmc.compile(folder / "model.onnx", constants=constants, shapes=case.get("shapes"), threads=1)
    ours = lstmc.onnxruntime.InferenceSession(
        folder / "model.onnx", lstmc.onnxruntime.SessionOptions(intra_op_num_threads=1)
    )
    plain = Contender(partial(model.run, inputs), lambda outputs: list(outputs.values()))
    call = partial(ours.run, None, inputs | constants)
    return race(settings, Contender(call), {"Model.run": lambda: plain}, plain.arrays(plain.call()))


def mapped(hidden: int, threads: int, settings: Settings) -> Measurement:
    """`map` on sequences of many lengths, against a loop over `run` on one thread."""
    layer = Layer(LONGEST, 1, hidden, hidden)
    whole, lengths = layer.inputs(), np.random.default_rng(0).integers(5, LONGEST, FEEDS)
    feeds = [whole | {"X": whole["X"][:length]} for length in lengths]
    model, serial = (lstmc.compile(layer.onnx(symbolic=True), threads=count) for count in (threads, 1))

    def sequences(results: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
        return [outputs["Y"] for outputs in results]

    loop = Contender(lambda: [serial.run(feed) for feed in feeds], sequences)
    ours = Contender(partial(model.map, feeds), sequences)
    return race(settings, ours, {"a loop over run": lambda: loop}, sequences(loop.call()), threads=threads)
