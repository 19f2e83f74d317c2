"""Rows for loops that stop."""

from functools import partial

import numpy as np
import onnx

from benchmarks import contenders
from benchmarks.race import Contender, Measurement, Settings, race

MOST_STEPS, WORDS = 400, 64

_GREEDY = """<ir_version: 9, opset_import: ["": 18]>
greedy (float[1, 1, H] start, int64 end) => (int64[N, 1, 1] tokens) {
    last, token, tokens = Loop(most, yes, start, first) <body = step
        (int64 i, bool go, float[1, 1, H] h, int64[1, 1] word)
        => (bool on, float[1, 1, H] next, int64[1, 1] chosen, int64[1, 1] out) {
        x = Gather(table, word)
        y, next = GRU<hidden_size=H, linear_before_reset=1>(x, w, r, "", "", h)
        scores = MatMul(next, head)
        chosen = ArgMax<axis=2, keepdims=0>(scores)
        out = Identity(chosen)
        on = Less(i, end)
    }>
}"""


def _greedy(hidden: int) -> onnx.ModelProto:
    """Random weights would end at a random step, so the input `end` stands for the end token."""
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(_GREEDY.replace("H", str(hidden)))
    shapes = {"table": (WORDS, hidden), "w": (1, 3 * hidden, hidden), "r": (1, 3 * hidden, hidden)}
    arrays = {name: rng.normal(0, 1.5 * hidden**-0.5, shape) for name, shape in shapes.items()}
    arrays = {name: x.astype("float32") for name, x in (arrays | {"head": rng.normal(size=(hidden, WORDS))}).items()}
    arrays |= {"most": np.array(MOST_STEPS), "yes": np.array(True), "first": np.zeros((1, 1), "int64")}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items())
    return model


def _inputs(hidden: int, steps: int) -> dict[str, np.ndarray]:
    return {"start": np.full((1, 1, hidden), 0.5, "float32"), "end": np.array(steps - 1)}


def greedy(hidden: int, settings: Settings) -> Measurement:
    proto, inputs = _greedy(hidden), _inputs(hidden, 30)
    peer = partial(contenders.onnx_runtime, proto, inputs, 1)
    return race(settings, contenders.ours(proto, inputs), {"onnxruntime": peer}, (it := peer()).arrays(it.call()))


def early_stop(hidden: int, settings: Settings) -> Measurement:
    """A call that stops after 4 steps, against one that takes all that it may."""
    proto, short = _greedy(hidden), _inputs(hidden, 4)

    def whole() -> Contender:
        full = contenders.ours(proto, _inputs(hidden, MOST_STEPS))
        return Contender(full.call, lambda found: [full.arrays(found)[0][:4]])

    peer = contenders.onnx_runtime(proto, short, 1)
    return race(settings, contenders.ours(proto, short), {"lstmc, 400 steps": whole}, peer.arrays(peer.call()))
