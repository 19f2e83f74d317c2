"""Rows that compile a Python function, against the same computation in PyTorch."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

import lstmc
from benchmarks.contenders import torch_mode, torch_module
from benchmarks.layers import Arrays, Layer, sigmoid
from benchmarks.race import Contender, Maker, Measurement, Settings, race
from lstmc.ir.types import Array
from lstmc.workbench.bench import roofline

EPSILON = 1e-5


def training(layer: Layer, settings: Settings, *, precision: str | None = None) -> Measurement:
    """The loss sum(y**2), and its gradients for every parameter, the input and the initial state.

    In bfloat16 the peer is PyTorch's autocast, and otherwise its float32.
    """
    inputs = layer.inputs()
    lstm = lstmc.nn.LSTM(layer.input_size, layer.hidden)

    def loss(params: Arrays, x: Array, h: Array, c: Array) -> Array:
        y, _ = lstm(params, x, (h, c))
        return lstmc.ops.sum(y * y)

    def flattened(result: Any) -> list[Array]:
        value, (by_params, *by_inputs) = result
        return [value, *(by_params[name] for name in layer.params), *by_inputs]

    step = lstmc.jit(lstmc.value_and_grad(loss, argnums=(0, 1, 2, 3)), threads=1, precision=precision)
    ours = Contender(partial(step, layer.params, *inputs.values()), flattened)
    mode = partial(torch_mode, 1, inference=False)
    gradients = partial(_torch_gradients, torch_module(layer), list(inputs.values()), precision == "bfloat16")
    peer = Contender(gradients, context=mode)
    with mode():
        expected = _torch_gradients(
            torch_module(layer).double(), [array.astype(np.float64) for array in inputs.values()]
        )
    if precision:
        return race(settings, ours, _if_chosen(settings, lambda: peer), expected, tolerance=0.05, lossy=True)
    measurement = race(settings, ours, _if_chosen(settings, lambda: peer), expected)
    # Each forward product has two backward ones, and only the one for the state must reread its weights.
    recurrent = 4 * layer.rows * layer.hidden
    measurement.limit = roofline.least_seconds(3 * layer.flops, [(2 * layer.steps * recurrent, recurrent)])
    return measurement


def drop_in(layer: Layer, settings: Settings) -> Measurement:
    """The same loss and gradients through PyTorch's autograd, with `lstmc.torch.LSTM` in place of its own."""
    reference, arrays = torch_module(layer), list(layer.inputs().values())
    module = lstmc.torch.LSTM(layer.input_size, layer.hidden)
    module.load_state_dict(reference.state_dict())
    mode = partial(torch_mode, 1, inference=False)
    ours, peer = (Contender(partial(_torch_gradients, lstm, arrays), context=mode) for lstm in (module, reference))
    with mode():
        expected = _torch_gradients(torch_module(layer).double(), [array.astype(np.float64) for array in arrays])
    return race(settings, ours, _if_chosen(settings, lambda: peer), expected)


def _torch_gradients(module: Any, arrays: Sequence[Array], autocast: bool = False) -> list[Array]:
    import torch

    x, h, c = (torch.from_numpy(array).requires_grad_() for array in arrays)
    with torch.autocast("cpu") if autocast else contextlib.nullcontext():
        y = module(x, (h, c))[0].to(x.dtype)
    value = (y * y).sum()
    gradients = torch.autograd.grad(value, [*module.parameters(), x, h, c])
    return [value.detach().numpy(), *(gradient.numpy() for gradient in gradients)]


def layer_norm_cell(layer: Layer, settings: Settings) -> Measurement:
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

    def step(
        xp: ModuleType, logistic: Callable[[Array], Array], state: Sequence[Array], x: Array
    ) -> tuple[Sequence[Array], Array]:
        def normalised(v: Array) -> Array:
            centred = v - xp.mean(v, axis=-1, keepdims=True)
            return centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + EPSILON)

        h, c = state
        i, f, g, o = xp.split(normalised(x @ w + h @ r) * gate_gain + bias, 4, axis=-1)
        c = logistic(f) * c + logistic(i) * xp.tanh(g)
        h = logistic(o) * xp.tanh(normalised(c) * cell_gain + cell_bias)
        return (h, c), h

    def network(xs: Array, h: Array, c: Array) -> Array:
        return lstmc.ops.scan(partial(step, lstmc.ops, lstmc.ops.sigmoid), (h, c), xs)[1]

    def in_torch() -> Contender:
        import torch
        from torch.nn.functional import layer_norm

        tw, tr, *norms = map(torch.tensor, (w, r, gate_gain, bias, cell_gain, cell_bias))

        def loop() -> list[Array]:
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


def layer_norm_module(layer: Layer, settings: Settings) -> Measurement:
    """That cell as a Python loop in a PyTorch module, forward and backward, with and without `lstmc.torch.compile`."""
    import torch

    from benchmarks.torch_cells import LayerNormLSTM

    torch.manual_seed(0)
    reference, arrays = LayerNormLSTM(layer.input_size, layer.hidden), list(layer.inputs().values())
    mode = partial(torch_mode, 1, inference=False)
    with mode():
        x, h, c = (torch.from_numpy(array).requires_grad_() for array in arrays)
        compiled = lstmc.torch.compile(reference, (x, (h, c)))
        expected = _torch_gradients(copy.deepcopy(reference).double(), [array.astype(np.float64) for array in arrays])
    ours, peer = (Contender(partial(_torch_gradients, lstm, arrays), context=mode) for lstm in (compiled, reference))
    return race(settings, ours, _if_chosen(settings, lambda: peer), expected)


def whole_model(name: str, settings: Settings) -> Measurement:
    """A weighted sum of the output and its gradient for every parameter, with and without `lstmc.torch.compile`."""
    import torch

    from benchmarks.whole_models import MODELS

    def step(module: torch.nn.Module) -> list[Array]:
        y = module(x)
        return [part.detach().numpy() for part in (y, *torch.autograd.grad(y, parameters, weights))]

    mode = partial(torch_mode, 1, inference=False)
    with mode():
        reference, x = MODELS[name]()
        parameters, weights = list(reference.parameters()), torch.randn_like(reference(x))
        compiled, expected = lstmc.torch.compile(reference, x), step(reference)
    ours, peer = (Contender(partial(step, module), context=mode) for module in (compiled, reference))
    return race(settings, ours, _if_chosen(settings, lambda: peer), expected)


def _if_chosen(settings: Settings, make_torch: Maker) -> dict[str, Maker]:
    return {"torch": make_torch} if "torch" in settings.peers else {}
