"""Scores many sequences of different lengths on a Dask cluster, with a small LSTM classifier.

    python score_with_dask.py [--scheduler ADDRESS]

It needs lstmc's `dask` extra. Without an address it starts two worker processes on this machine.
A model pickles as its source, and each worker process compiles it once, for its own CPU.
"""

import argparse
import contextlib
from typing import Any

import numpy as np
from dask.distributed import Client, LocalCluster

import lstmc

FEATURES, HIDDEN = 8, 32
SEQUENCES_PER_TASK = 50  # a sequence takes microseconds, and a Dask task about a millisecond


def make_model() -> lstmc.Model:
    """Stands in for a trained model. For one of your own, call `lstmc.compile` on its file."""
    layer = lstmc.nn.LSTM(FEATURES, HIDDEN)
    params = layer.init(seed=0)
    head = np.random.default_rng(0).normal(size=(HIDDEN, 1)).astype(np.float32)

    def classify(x: Any) -> dict[str, Any]:
        _, (h, _) = layer(params, x)
        return {"score": lstmc.ops.sigmoid(h[-1] @ head)}

    # Dask already gives each core its own task.
    return lstmc.compile(lstmc.trace(classify, lstmc.TensorType(("T", 1, FEATURES), "float32")), threads=1)


def make_sequences(count: int) -> list[np.ndarray]:
    rng = np.random.default_rng(1)
    return [rng.normal(size=(length, 1, FEATURES)).astype(np.float32) for length in rng.integers(5, 200, count)]


def score_chunk(sequences: list[np.ndarray], model: lstmc.Model) -> list[float]:
    return [model.run({"x": sequence})["score"].item() for sequence in sequences]


def score_all(client: Client, model: lstmc.Model, sequences: list[np.ndarray]) -> list[float]:
    """The model goes to each worker once, and the tasks only refer to it."""
    shared_model = client.scatter(model, broadcast=True)
    chunks = [sequences[start : start + SEQUENCES_PER_TASK] for start in range(0, len(sequences), SEQUENCES_PER_TASK)]
    futures = client.map(score_chunk, client.scatter(chunks), model=shared_model)
    return [score for scores in client.gather(futures) for score in scores]


def local_cluster() -> LocalCluster:
    """Two worker processes that listen on this machine only, with no dashboard."""
    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", scheduler_kwargs=no_dashboard)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scheduler", help="the address of a running cluster, whose workers have lstmc installed")
    parser.add_argument("--count", type=int, default=1000, help="how many sequences to score")
    arguments = parser.parse_args()
    if arguments.count < 1:
        parser.error("--count must be at least 1")
    cluster = contextlib.nullcontext(arguments.scheduler) if arguments.scheduler else local_cluster()
    with cluster as address, Client(address) as client:
        scores = score_all(client, make_model(), make_sequences(arguments.count))
    print(f"Scored {len(scores)} sequences: mean {np.mean(scores):.4f}, highest {max(scores):.4f}")


if __name__ == "__main__":
    main()
