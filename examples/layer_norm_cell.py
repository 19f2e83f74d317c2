"""A layer-norm LSTM in a few lines. It goes through the same compiler as the built-in layers."""

import timeit
from typing import Any

import numpy as np

import lstmc
from lstmc import ops

Array = Any  # a NumPy array, or a traced value that stands for one
State = tuple[Array, Array]


def init(input_size: int, hidden_size: int, seed: int = 0) -> dict[str, Any]:
    generator, bound = np.random.default_rng(seed), hidden_size**-0.5

    def matrix(rows: int) -> Array:
        return generator.uniform(-bound, bound, (rows, 4 * hidden_size)).astype("float32")

    def norm(size: int) -> dict[str, Array]:
        return {"gain": np.ones(size, "float32"), "bias": np.zeros(size, "float32")}

    return {
        "input": matrix(input_size),
        "hidden": matrix(hidden_size),
        "input_norm": norm(4 * hidden_size),
        "hidden_norm": norm(4 * hidden_size),
        "cell_norm": norm(hidden_size),
    }


def layer_norm(x: Array, gain: Array, bias: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred / ops.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * gain + bias


def layer_norm_lstm(params: dict[str, Any], x: Array) -> Array:
    """From x [T, B, input] to every h, [T, B, hidden]."""

    def step(state: State, x_t: Array) -> tuple[State, Array]:
        h, c = state
        gates = layer_norm(x_t @ params["input"], **params["input_norm"])
        gates = gates + layer_norm(h @ params["hidden"], **params["hidden_norm"])
        i, f, g, o = ops.split(gates, 4, axis=-1)
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        h = ops.sigmoid(o) * ops.tanh(layer_norm(c, **params["cell_norm"]))
        return (h, c), h

    zeros = ops.zeros((x.shape[1], params["hidden"].shape[0]), x.dtype)
    return ops.scan(step, (zeros, zeros), x)[1]


def main() -> None:
    params = init(16, 64)
    x = np.random.default_rng(1).normal(size=(96, 1, 16)).astype("float32")

    # Weights that the function closes over become constants, which the compiler lays out ahead of time.
    fast = lstmc.jit(lambda x: layer_norm_lstm(params, x), dynamic={"x": {0: "T", 1: "B"}})
    difference = float(np.abs(fast(x) - layer_norm_lstm(params, x)).max())
    seconds = min(timeit.repeat(lambda: fast(x), number=1, repeat=200))
    print(f"{len(x)} steps take {seconds * 1e6:.0f} µs, and differ from the eager run by {difference:.1e}")


if __name__ == "__main__":
    main()
