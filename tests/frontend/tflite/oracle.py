"""Compares lstmc with LiteRT on converted models, over three calls of a stream. `.ci/tflite` runs it."""

import argparse
import contextlib
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import lstmc
from tests.frontend.tflite.files import calls_of, litert, litert_calls, random_feed

KERNELS = ("BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN_REF", "AUTO")
# Where LiteRT quantises at run time, a float that differs in its last bit can round to the next of 255 steps.
TOLERANCES = {"float32": 1e-4, "float16": 1e-4, "weights": 5e-3, "int8": 3, "int16": 5e-3}


def convert(python, folder, seeds):
    folder.mkdir(parents=True, exist_ok=True)
    while missing := [seed for seed in seeds if not any(folder.glob(f"{seed}-*"))]:
        with (folder / "converter.log").open("a") as log:
            script = Path(__file__).with_name("conversions.py")
            subprocess.run([python, script, folder, str(missing[0]), str(seeds.stop)], stdout=log, stderr=log)
        if not any(folder.glob(f"{missing[0]}-*")):
            sys.exit(f"the converter does not start; see {log.name}")


def error_of(path):
    """The distance of each backend from the nearest of LiteRT's sets of kernels. None if LiteRT cannot run the file."""
    try:
        litert.Interpreter(str(path)).allocate_tensors()
    except (RuntimeError, ValueError):
        return None
    module, rng = lstmc.load(path), np.random.default_rng(0)
    feeds, references = [random_feed(module, rng, size=8) for _ in range(3)], []
    for kernels in KERNELS:
        with contextlib.suppress(RuntimeError, ValueError):
            references.append(np.array([y for (y,) in litert_calls(path, feeds, kernels)], float))
    errors = []
    for backend in ("interpreter", "llvm") if references else ():
        calls = calls_of(lstmc.compile(module, backend=backend))
        found = np.array([y for feed in feeds for y in calls.run(feed).values()], float)
        errors.append(min(np.abs(found.reshape(x.shape) - x).max() for x in references))
    return max(errors, default=None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="a Python that has TensorFlow and tf-keras")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    seeds, tally, has_failed = range(options.seed, options.seed + options.count), Counter(), False
    convert(options.python, options.folder, seeds)
    for path in (path for seed in seeds for path in options.folder.glob(f"{seed}-*")):
        quantisation = path.stem.partition("-")[2]
        try:
            error = error_of(path) if path.stat().st_size else None
            outcome = (
                "have no reference" if error is None else "agree" if error <= TOLERANCES[quantisation] else "differ"
            )
        except lstmc.Error as refusal:
            error, outcome = refusal, "are refused"
        tally[quantisation, outcome] += 1
        if outcome in ("differ", "are refused"):
            has_failed = True
            print(f"{path}: {error}", flush=True)
    for (quantisation, outcome), count in sorted(tally.items()):
        print(f"{quantisation}: {count} {outcome}")
    return has_failed or not any(outcome == "agree" for _, outcome in tally)


if __name__ == "__main__":
    sys.exit(main())
