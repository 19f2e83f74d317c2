"""Rows that compile a Python function, against the same computation in PyTorch."""

from functools import partial

import numpy as np

import lstmc
from benchmarks.contenders import torch_mode, torch_module
from benchmarks.layers import sigmoid
from benchmarks.race import Contender, race
from lstmc.runtime import roofline

EPSILON = 1e-5


def training(layer, settings):
    """The loss sum(y**2), and its gradients for every parameter, the input and the initial state."""
    import torch

    inputs = layer.inputs()
    lstm = lstmc.nn.LSTM(layer.input_size, layer.hidden)

    def loss(params, x, h, c):
        y, _ = lstm(params, x, (h, c))
        return lstmc.ops.sum(y * y)

    def flattened(result):
        value, (by_params, *by_inputs) = result
        return [value, *(by_params[name] for name in layer.params), *by_inputs]

    def with_torch(module, arrays):
        x, h, c = (torch.from_numpy(array).requires_grad_() for array in arrays)
        y, _ = module(x, (h, c))
        value = (y * y).sum()
        gradients = torch.autograd.grad(value, [*module.parameters(), x, h, c])
        return [value.detach().numpy(), *(gradient.numpy() for gradient in gradients)]

    step = lstmc.jit(lstmc.value_and_grad(loss, argnums=(0, 1, 2, 3)), threads=1)
    ours = Contender(partial(step, layer.params, *inputs.values()), flattened)
    mode = partial(torch_mode, 1, inference=False)
    peer = Contender(partial(with_torch, torch_module(layer), list(inputs.values())), context=mode)
    with mode():
        expected = with_torch(torch_module(layer).double(), [array.astype(np.float64) for array in inputs.values()])
    measurement = race(settings, ours, _if_chosen(settings, lambda: peer), expected)
    # Each forward product has two backward ones, and only the one for the state must reread its weights.
    recurrent = 4 * layer.rows * layer.hidden
    measurement.limit = roofline.least_seconds(3 * layer.flops, [(2 * layer.steps * recurrent, recurrent)])
    return measurement


def layer_norm_cell(layer, settings):
    """An LSTM that normalises its gates and its cell, which no runtime has a kernel for."""
    rng = np.random.default_rng(2)
    w, r, bias = (
        layer.params["weight_ih_l0"].T.copy(),
        layer.params["weight_hh_l0"].T.copy(),
        layer.params["bias_ih_l0"],
    )
    gate_gain, cell_gain = (rng.uniform(0.3, 0.7, size).astype(np.float32) for size in (layer.rows, layer.hidden))
    cell_bias = rng.uniform(-0.1, 0.1, layer.hidden).astype(np.float32)
    inputs = layer.inputs()
    arguments = inputs["X"], inputs["h"][0], inputs["c"][0]

    def step(xp, logistic, state, x):
        def normalised(v):
            centred = v - xp.mean(v, axis=-1, keepdims=True)
            return centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + EPSILON)

        h, c = state
        i, f, g, o = xp.split(normalised(x @ w + h @ r) * gate_gain + bias, 4, axis=-1)
        c = logistic(f) * c + logistic(i) * xp.tanh(g)
        h = logistic(o) * xp.tanh(normalised(c) * cell_gain + cell_bias)
        return (h, c), h

    def network(xs, h, c):
        return lstmc.ops.scan(partial(step, lstmc.ops, lstmc.ops.sigmoid), (h, c), xs)[1]

    def in_torch():
        import torch
        from torch.nn.functional import layer_norm

        tw, tr, *norms = map(torch.from_numpy, (w, r, gate_gain, bias, cell_gain, cell_bias))

        def loop():
            xs, h, c = map(torch.from_numpy, arguments)
            ys = []
            for x in xs:
                i, f, g, o = layer_norm(torch.addmm(x @ tw, h, tr), (layer.rows,), *norms[:2], EPSILON).chunk(4, -1)
                c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
                h = torch.sigmoid(o) * torch.tanh(layer_norm(c, (layer.hidden,), *norms[2:], EPSILON))
                ys.append(h)
            return [torch.stack(ys).numpy()]

        return Contender(loop, context=partial(torch_mode, 1, inference=True))

    state, expected = arguments[1:], []
    for x in arguments[0].astype(np.float64):
        state, y = step(np, sigmoid, state, x)
        expected.append(y)
    ours = Contender(partial(lstmc.jit(network, threads=1), *arguments), lambda ys: [ys])
    measurement = race(settings, ours, _if_chosen(settings, in_torch), [np.stack(expected)])
    measurement.limit = roofline.least_seconds(layer.flops, [(layer.steps * r.nbytes, r.nbytes)])
    return measurement


def _if_chosen(settings, make_torch):
    return {"torch": make_torch} if "torch" in settings.peers else {}
