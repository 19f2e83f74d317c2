"""sLSTM, mLSTM, minGRU and a Mamba scan, and a training step with dropout and Adam that is one native call.

Run it with a cell's name to train that cell to recall its input from two steps before.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import lstmc
from lstmc import ops

Array = Any  # a NumPy array, or a traced value that stands for one
Params = dict[str, Array]
Cell = Callable[[Params, Array], Array]  # from x [T, B, D] to y [T, B, D]

HEADS, STATES = 4, 16


def stabilised(log_i: Array, log_f: Array, m: Array) -> tuple[Array, Array, Array]:
    """xLSTM's exponential gates, divided by exp(m) for a running maximum m, so that they cannot overflow."""
    following = ops.maximum(log_f + m, log_i)
    return ops.exp(log_i - following), ops.exp(log_f + m - following), following


def slstm(p: Params, x: Array) -> Array:
    def step(state: Any, x_t: Array) -> Any:
        h, c, n, m = state
        z, i, f, o = ops.split(x_t @ p["w"] + h @ p["r"] + p["b"], 4, axis=-1)
        i, f, m = stabilised(i, ops.log_sigmoid(f), m)
        c, n = f * c + i * ops.tanh(z), f * n + i
        h = ops.sigmoid(o) * c / n
        return (h, c, n, m), h

    return ops.scan(step, (ops.zeros_like(x[0]),) * 4, x)[1]


def mlstm(p: Params, x: Array) -> Array:
    def step(state: Any, inputs: Any) -> Any:
        (c, n, m), (q, k, v, i, f) = state, inputs
        i, f, m = stabilised(i, f, m)
        c = f[..., None] * c + ops.einsum("bhk,bhv->bhkv", i * k, v)
        n = f * n + i * k
        scale = ops.maximum(abs(ops.sum(n * q, -1, keepdims=True)), ops.exp(-m))
        return (c, n, m), ops.einsum("bhkv,bhk->bhv", c, q) / scale

    q, k, v, i, f = ((x @ p[name]).reshape(*x.shape[:2], HEADS, -1) for name in "qkvif")
    start = ops.zeros((*k.shape[1:], v.shape[-1]), x.dtype), ops.zeros_like(k[0]), ops.zeros_like(i[0])
    h = ops.scan(step, start, (q, k * k.shape[-1] ** -0.5, v, i, ops.log_sigmoid(f)))[1]
    return ops.sigmoid(x @ p["o"]) * h.reshape(x.shape)


def min_gru(p: Params, x: Array) -> Array:
    def step(h: Array, x_t: Array) -> Any:
        h = h + ops.sigmoid(x_t @ p["z"]) * (x_t @ p["h"] - h)
        return h, h

    return ops.scan(step, ops.zeros_like(x[0]), x)[1]


def mamba(p: Params, x: Array) -> Array:
    """The decays and the inputs are written for all steps at once, as [T, B, N, D], but are never stored."""

    def step(h: Array, inputs: Any) -> Any:
        decay, drive, c = inputs
        h = decay * h + drive
        return h, ops.einsum("bnd,bn->bd", h, c)

    delta = ops.softplus(x @ p["delta"])
    decays = ops.exp(ops.einsum("tbd,nd->tbnd", delta, -ops.exp(p["log_a"])))
    drives = ops.einsum("tbd,tbn->tbnd", delta * x, x @ p["b"])
    start = ops.zeros(drives.shape[1:], x.dtype)
    return ops.scan(step, start, (decays, drives, x @ p["c"]))[1] + x * p["skip"]


CELLS: dict[str, Cell] = {"slstm": slstm, "mlstm": mlstm, "min_gru": min_gru, "mamba": mamba}


def init(name: str, d: int, seed: int = 0) -> Params:
    shapes: dict[str, dict[str, Any]] = {
        "slstm": {"w": (d, 4 * d), "r": (d, 4 * d), "b": 4 * d},
        "mlstm": {**dict.fromkeys("qkvo", (d, d)), **dict.fromkeys("if", (d, HEADS))},
        "min_gru": dict.fromkeys("zh", (d, d)),
        "mamba": {"delta": (d, d), "b": (d, STATES), "c": (d, STATES), "log_a": (STATES, d), "skip": d},
    }
    generator, bound = np.random.default_rng(seed), d**-0.5
    return {key: generator.uniform(-bound, bound, shape).astype("float32") for key, shape in shapes[name].items()}


@dataclass
class Adam:
    params: Params
    mean: Params
    square: Params
    count: int = 0

    def updated(self, gradients: Params, rate: float) -> "Adam":
        count = self.count + 1
        mean = lstmc.tree_map(lambda m, g: 0.9 * m + 0.1 * g, self.mean, gradients)
        square = lstmc.tree_map(lambda s, g: 0.999 * s + 0.001 * g * g, self.square, gradients)

        def moved(w: Array, m: Array, s: Array) -> Array:
            return w - rate * m / (1 - 0.9**count) / (ops.sqrt(s / (1 - 0.999**count)) + 1e-8)

        return Adam(lstmc.tree_map(moved, self.params, mean, square), mean, square, count)


def train(name: str = "slstm", steps: int = 300) -> list[float]:
    def loss(params: Params, key: Array) -> Array:
        for_data, for_dropout = ops.random.split(key)
        x = ops.random.normal(for_data, (24, 16, 32))
        y = CELLS[name](params, x)
        y = y * ops.random.bernoulli(for_dropout, 0.95, y.shape) / 0.95
        return ops.mean((y[2:, :, :4] - ops.tanh(x[:-2, :, :4])) ** 2)

    @lstmc.jit
    def step(state: Adam, seed: int) -> Any:
        value, gradients = lstmc.value_and_grad(loss)(state.params, ops.random.key(seed))
        return state.updated(gradients, 0.01), value

    zeros = lstmc.tree_map(np.zeros_like, params := init(name, 32))
    state, losses = Adam(params, zeros, zeros), []
    for seed in range(steps):
        state, value = step(state, seed)
        losses.append(float(value))
    return losses


if __name__ == "__main__":
    history = train(*sys.argv[1:2])
    print(f"the loss falls from {history[0]:.3f} to {history[-1]:.3f} in {len(history)} steps")
