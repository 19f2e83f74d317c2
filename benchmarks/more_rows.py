"""Rows in which many frames share each read of the weights."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

import lstmc
from benchmarks import contenders
from benchmarks.inference import CASES
from benchmarks.race import Contender, Maker, Measurement, Settings, race
from lstmc import ops
from lstmc.ir.types import Array

FRAMES = 256


def whole_recording(name: str, settings: Settings) -> Measurement:
    """`run_many`, against the peers with a call for each frame. All of them know the sizes in advance."""
    folder = CASES / "models" / name
    if not folder.is_dir():
        return Measurement(None, notes=[f"not run: there is no models/{name} in the folder that LSTMC_CASES names"])
    case, proto = json.loads((folder / "case.json").read_text()), onnx.load(folder / "model.onnx")
    carry, constants = case["carry"], {key: np.array(value) for key, value in case.get("constants", {}).items()}
    frames = {key: np.resize(x, (FRAMES, *x.shape[1:])) for key, x in np.load(folder / "stream_inputs.npz").items()}
    start = {key: np.zeros_like(x) for key, x in np.load(folder / "inputs.npz").items() if key in carry}
    feeds = [{key: x[index] for key, x in frames.items()} for index in range(FRAMES)]
    shapes = {key: x.shape for key, x in (feeds[0] | start).items()}
    stream = lstmc.compile(proto, threads=1, constants=constants, shapes=shapes).stream(carry=carry)
    names = [output.name for output in proto.graph.output]
    places = {key: names.index(source) for key, source in carry.items()}
    (wanted,) = (place for place in range(len(names)) if place not in places.values())

    def ours() -> list[Array]:
        stream.reset()
        return list(stream.run_many(frames).values())

    def frame_by_frame(make: Maker, inputs: dict[str, Array]) -> Contender:
        peer = make()  # it reads `inputs` afresh at each call

        def call() -> list[list[Array]]:
            inputs.update(start)
            results = []
            for feed in feeds:
                inputs.update(feed)
                outputs = peer.arrays(peer.call())
                inputs.update({key: outputs[place].copy() for key, place in places.items()})
                results.append(outputs[wanted].copy())
            return [results]

        return Contender(call)

    inputs = feeds[0] | start | constants
    peers = {
        key: partial(frame_by_frame, make, inputs) for key, make in contenders.peers(settings, proto, inputs).items()
    }
    expected = [np.stack([stream.run(feed)[names[wanted]] for feed in feeds])]
    return race(settings, Contender(ours), peers, expected)


def stacked_in_one_loop(hidden: int, settings: Settings) -> Measurement:
    """Three LSTM layers that step together in one traced loop, against the same three with a loop each."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((100, 1, hidden), np.float32)
    layers = (rng.standard_normal((3, 2, hidden, 4 * hidden), np.float32) * hidden**-0.5).astype(np.float32)
    zeros = (np.zeros((1, hidden), np.float32),) * 2

    def cell(weights: Array, state: Any, x: Any) -> tuple[Any, Any]:
        i, f, g, o = ops.split(x @ weights[0] + state[0] @ weights[1], 4, axis=-1)
        c = ops.sigmoid(f) * state[1] + ops.sigmoid(i) * ops.tanh(g)
        return (h := ops.sigmoid(o) * ops.tanh(c), c), h

    def all_layers(states: Any, x: Any) -> tuple[Any, Any]:
        following = []
        for weights, state in zip(layers, states, strict=True):
            state, x = cell(weights, state, x)
            following.append(state)
        return following, x

    def apart(x: Any) -> Any:
        for weights in layers:
            x = ops.scan(partial(cell, weights), zeros, x)[1]
        return x

    def contender(function: Callable[[Any], Any]) -> Contender:
        return Contender(partial(lstmc.jit(function, threads=1), x), lambda y: [y])

    together = contender(lambda x: ops.scan(all_layers, [zeros] * len(layers), x)[1])
    return race(settings, together, {"lstmc, three loops": partial(contender, apart)}, [apart(x)])
