"""Rows in which weights are read once, or most rows are padding, so that nothing can be amortised."""

from functools import partial

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import lstmc
from benchmarks import contenders
from benchmarks.layers import Arrays, sigmoid
from benchmarks.race import Contender, Measurement, Settings, best_rounds, race
from lstmc.ir.types import Array


def workload(steps: int, hidden: int, settings: Settings) -> Measurement:
    module, params = lstmc.workloads.unrolled_lstm(steps, hidden)
    data = _data(module, params)
    parts = [f"{side}_{{}}_{kind}" for side in ("i2h", "h2h") for kind in ("weight", "bias")]
    rows = [(x, *(params[part.format(step)] for part in parts)) for step, x in enumerate(data.values())]

    def loop() -> list[Array]:
        h = c = np.zeros((1, hidden), "float32")
        for x, w, bias, r, recurrent_bias in rows:
            i, f, g, o = np.split(x @ w.T + bias + h @ r.T + recurrent_bias, 4, 1)
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
        return [h]

    ours = Contender(partial(lstmc.compile(module, threads=1).run, data | params), lambda found: [*found.values()])
    return race(settings, ours, {"numpy": lambda: Contender(loop)}, loop())


def many_inputs(settings: Settings) -> Measurement:
    def call(steps: int) -> Contender:
        module, params = lstmc.workloads.unrolled_lstm(steps, 16)
        return Contender(partial(lstmc.compile(module, constants=params, threads=1).run, _data(module, params)))

    seconds = best_rounds({"lstmc": call(1000), "lstmc, 250 steps": call(250)}, settings.seconds, settle=False)
    return Measurement(4 * seconds["lstmc, 250 steps"] / seconds["lstmc"], seconds)


def one_step(settings: Settings) -> Measurement:
    import torch

    cell, layer = torch.nn.LSTMCell(256, 256), lstmc.torch.LSTM(256, 256)
    layer.load_state_dict({f"{name}_l0": weight for name, weight in cell.state_dict().items()})
    x, h, c = torch.randn(3, 1, 1, 256)
    mode = partial(contenders.torch_mode, 1, inference=True)
    ours = Contender(partial(layer, x, (h, c)), lambda found: [found[0].numpy()], mode)
    peer = Contender(partial(cell, x[0], (h[0], c[0])), lambda found: [found[0].numpy()], mode)
    return race(settings, ours, {"torch": lambda: peer}, [peer.call()[0].detach().numpy()])


def ragged(settings: Settings, steps: int = 200, batch: int = 32, hidden: int = 128) -> Measurement:
    """One row is full, and the others' lengths fall off as sentences' do."""
    rng = np.random.default_rng(0)
    lengths = np.minimum(rng.exponential(steps / 7, batch).astype("int32") + 1, steps)
    lengths[0] = steps
    inputs = {"x": rng.standard_normal((steps, batch, hidden), "float32"), "lengths": lengths}
    weights = [numpy_helper.from_array(rng.standard_normal((2, 4 * hidden, hidden), "float32") / 16, n) for n in "WR"]
    node = helper.make_node(
        "LSTM", ["x", "W", "R", "", "lengths"], ["y"], hidden_size=hidden, direction="bidirectional"
    )
    declared = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in inputs.items()
    ]
    graph = helper.make_graph(
        [node], "ragged", declared, [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)], weights
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    peer = contenders.onnx_runtime(proto, inputs, 1)
    return race(settings, contenders.ours(proto, inputs), {"onnxruntime": lambda: peer}, peer.call())


def _data(module: lstmc.Module, params: Arrays) -> Arrays:
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(x.shape, "float32") for name, x in module.inputs.items() if name not in params}
