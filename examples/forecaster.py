"""Train a small LSTM to forecast a noisy seasonal series. Loss, gradient and Adam compile into one native call."""

from typing import Any

import numpy as np

import lstmc
from lstmc import ops

Array = Any  # a NumPy array, or a traced value that stands for one
Params = dict[str, Array]
Moments = dict[str, tuple[Array, Array]]

WINDOW, HORIZON, HIDDEN = 48, 6, 24
layer = lstmc.nn.LSTM(1, HIDDEN)


def make_series(length: int, generator: np.random.Generator) -> Array:
    time = np.arange(length)
    seasons = np.sin(2 * np.pi * time / 24) + 0.5 * np.sin(2 * np.pi * time / 7)
    return (seasons + 0.1 * generator.normal(size=length)).astype("float32")


def make_examples(series: Array) -> tuple[Array, Array]:
    """Every window as x [WINDOW, count, 1], and the HORIZON values after it as [count, HORIZON]."""
    spans = np.lib.stride_tricks.sliding_window_view(series, WINDOW + HORIZON)
    return spans[:, :WINDOW].T[:, :, None], spans[:, WINDOW:]


def predict(params: Params, x: Array) -> Array:
    y, _ = layer({name: w for name, w in params.items() if name != "head"}, x)
    return x[-1] + y[-1] @ params["head"]


def loss(params: Params, x: Array, target: Array) -> Array:
    return ops.mean((predict(params, x) - target) ** 2)


@lstmc.jit
def train_step(
    params: Params, moments: Moments, step: int, x: Array, target: Array, rate: float
) -> tuple[Array, Params, Moments]:
    value, grads = lstmc.value_and_grad(loss)(params, x, target)
    new_params, new_moments = {}, {}
    for name, grad in grads.items():
        mean = 0.9 * moments[name][0] + 0.1 * grad
        square = 0.999 * moments[name][1] + 0.001 * grad**2
        direction = mean / (1 - 0.9**step) / (ops.sqrt(square / (1 - 0.999**step)) + 1e-8)
        new_params[name], new_moments[name] = params[name] - rate * direction, (mean, square)
    return value, new_params, new_moments


def main(steps: int = 400) -> tuple[float, float]:
    """Gives the mean squared error on unseen data of the model, and of repeating the last value."""
    generator = np.random.default_rng(0)
    series = make_series(3000, generator)
    (x, target), (test_x, test_target) = make_examples(series[:2400]), make_examples(series[2400:])

    params = {**layer.init(seed=0), "head": np.zeros((HIDDEN, HORIZON), "float32")}
    moments = {name: (np.zeros_like(w), np.zeros_like(w)) for name, w in params.items()}
    for step in range(1, steps + 1):
        batch = generator.choice(len(target), 32)
        # The step and the rate are Python numbers, so new values do not compile again.
        rate = 0.02 * (1 - step / steps)
        value, params, moments = train_step(params, moments, step, x[:, batch], target[batch], rate)
        if step % 100 == 0:
            print(f"step {step}: training loss {value:.4f}")

    trained = float(lstmc.jit(loss)(params, test_x, test_target))
    naive = float(np.mean((test_x[-1] - test_target) ** 2))
    print(f"test error {trained:.4f}, against {naive:.4f} for the naive forecast")
    return trained, naive


if __name__ == "__main__":
    main()
