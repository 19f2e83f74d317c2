"""Compares lstmc with installed releases of Keras on random models. `.ci/keras` installs them and runs this.

A file is right if lstmc gives the results of the model that was saved. Where Keras itself reads the file back as
another model, the file does not say which is meant, and that model's results are accepted too.
"""

import argparse
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import lstmc

GRAPHS = Path(__file__).with_name("graphs.py")


def arrays_in(path):
    with np.load(path) as archive:
        return list(archive.values())


def verdict(path, expected, backend):
    """Say whether lstmc's results for a model file are those in `expected`, or why it refuses the file."""
    try:
        module = lstmc.load(path)
    except lstmc.Error as error:
        return "refused: " + re.sub(r"\d+", "N", str(error).rpartition("): ")[2].partition(";")[0])
    inputs = dict(zip(module.inputs, arrays_in(path.with_name("inputs.npz")), strict=True))
    with np.errstate(all="ignore"):
        found = lstmc.compile(module, backend=backend).run(inputs)
    for (name, ours), theirs in zip(found.items(), arrays_in(expected), strict=True):
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-3, atol=2e-4, equal_nan=True):
            return f"wrong: {path}, first at {name}"
    return "right"


def run_keras(python, release, *arguments):
    """Run `graphs.py` with the release in a folder such as `keras==3.0.5` or `tf_keras==2.19.0`."""
    settings = {"KERAS_MODULE": release.name.partition("=")[0], "KERAS_BACKEND": "tensorflow"}
    environment = os.environ | settings | {"PYTHONPATH": str(release), "TF_CPP_MIN_LOG_LEVEL": "3"}
    subprocess.run([python, "-P", GRAPHS, *map(str, arguments)], env=environment, check=True)


def compare(python, release, folder, seeds):
    run_keras(python, release, folder, "--seeds", *(seed for seed in seeds if not (folder / str(seed)).exists()))
    paths = [path for seed in seeds for path in sorted(folder.glob(f"{seed}/model.*")) if path.suffix != ".npz"]
    backends = {path: "interpreter" if int(path.parent.name) % 5 else "llvm" for path in paths}
    verdicts = {path: verdict(path, path.with_name("expected.npz"), backends[path]) for path in paths}
    if wrong := [path for path in paths if verdicts[path].startswith("wrong")]:
        run_keras(python, release, folder, "--reload", *wrong)
    for path in wrong:
        if (reloaded := Path(f"{path}.npz")).exists() and verdict(path, reloaded, backends[path]) == "right":
            verdicts[path] = "right, as Keras reads it back"
    return Counter(verdicts.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has TensorFlow")
    parser.add_argument("folder", type=Path, help="where the models are kept")
    parser.add_argument("releases", type=Path, nargs="+", help="folders that each hold one release")
    parser.add_argument("--count", type=int, default=40, help="models for each release")
    parser.add_argument("--seed", type=int, default=0, help="the first model's number")
    options, failed = parser.parse_args(), False
    for index, release in enumerate(options.releases):
        first = options.seed + index * options.count
        counts = compare(options.python, release, options.folder / release.name, range(first, first + options.count))
        print(release.name, *(f"{count:5} {text}" for text, count in counts.most_common()), sep="\n", flush=True)
        # Refusing everything must not pass.
        failed |= any(text.startswith("wrong") for text in counts) or counts["right"] <= counts.total() / 2
    sys.exit(failed)


if __name__ == "__main__":
    main()
