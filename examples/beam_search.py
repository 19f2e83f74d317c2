"""Trains a small character model with lstmc.grad, and then runs beam search as one compiled function.

python beam_search.py
"""

import argparse
from typing import Any

import numpy as np

import lstmc
from lstmc import ops

TEXT = """the cat sat on the mat.
the dog sat on the log.
the cat saw the dog.
a bird sang in the tree.
a fish swam in the sea.
"""
LETTERS = sorted(set(TEXT))
END = LETTERS.index("\n")  # it also starts a line
HIDDEN, BEAMS, LONGEST = 48, 4, 60


def cell(params: Any, h: Any, tokens: Any) -> tuple[Any, Any]:
    """A minimal gated unit. It gives the next state, and the log-probability of each next letter."""
    gate, new = ops.split(ops.take(params["embed"], tokens, axis=0) + h @ params["recur"], 2, axis=-1)
    h = h + ops.sigmoid(gate) * (ops.tanh(new) - h)
    return h, ops.log_softmax(h @ params["out"])


def loss(params: Any, lines: Any) -> Any:
    start = ops.zeros((lines.shape[1], HIDDEN), "float32")
    _, scores = ops.scan(lambda h, tokens: cell(params, h, tokens), start, lines[:-1])
    is_letter = (lines[:-1] != END) | (ops.arange(len(lines) - 1) == 0)[:, None]
    return -ops.mean(ops.take_along_axis(scores, lines[1:, :, None], -1)[..., 0] * is_letter)


def train(steps: int) -> dict[str, np.ndarray]:
    rng, count = np.random.default_rng(0), len(LETTERS)
    shapes = {"embed": (count, 2 * HIDDEN), "recur": (HIDDEN, 2 * HIDDEN), "out": (HIDDEN, count)}
    params = {name: rng.normal(0, 0.2, shape).astype("float32") for name, shape in shapes.items()}
    lines = np.array([[LETTERS.index(letter) for letter in f"\n{line:\n<25}"] for line in TEXT.splitlines()]).T

    @lstmc.jit
    def improved(params: Any) -> Any:
        slopes = lstmc.grad(loss)(params, lines)
        return {name: weights - slopes[name] for name, weights in params.items()}

    for _ in range(steps):
        params = improved(params)
    return params


def search(params: Any) -> tuple[Any, Any]:
    """The letters and the score of each beam, best first. It stops as soon as all of them have ended."""
    stay = np.where(np.arange(len(LETTERS)) == END, 0, -np.inf).astype("float32")

    def has_ended(state: dict[str, Any]) -> Any:
        return (state["last"] == END) & (state["length"] > 0)

    def step(state: dict[str, Any]) -> dict[str, Any]:
        h, scores = cell(params, state["h"], state["last"])
        totals = state["score"][:, None] + ops.where(has_ended(state)[:, None], stay, scores)
        score, best = ops.top_k(totals.ravel(), BEAMS)
        parents, last = divmod(best, len(LETTERS))
        tokens = state["tokens"][parents].at[:, state["length"]].set(last)
        return {"length": state["length"] + 1, "h": h[parents], "last": last, "score": score, "tokens": tokens}

    start = {
        "length": 0,
        "h": ops.zeros((BEAMS, HIDDEN), "float32"),
        "last": ops.full((BEAMS,), END),
        "score": ops.full((BEAMS,), -np.inf, "float32").at[0].set(0),
        "tokens": ops.full((BEAMS, LONGEST), END),
    }
    final = ops.while_loop(lambda state: ~has_ended(state).all() & (state["length"] < LONGEST), step, start)
    return final["tokens"], final["score"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=600, help="of training")
    params = train(parser.parse_args().steps)
    for tokens, score in zip(*lstmc.jit(lambda: search(params))(), strict=True):
        print(f"{np.exp(score):.2f}", "".join(LETTERS[token] for token in tokens).strip())


if __name__ == "__main__":
    main()
