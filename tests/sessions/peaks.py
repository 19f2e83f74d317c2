"""Compares the peak resident memory of a process that runs a model on lstmc with one that runs it on ONNX Runtime.

It reads Linux's own count. Each process imports only NumPy and its runtime, makes a session, and runs it twice.
"""

import importlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HEADING = "| Model | ONNX Runtime, MiB | lstmc, compiling | From the disk cache |\n|---|---|---|---|"


def compare_peaks(name, model, inputs):
    """Prints a row of the table, and returns lstmc's two peaks as multiples of ONNX Runtime's."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(feed := Path(folder, "feed.npz"), **inputs)
        environment = os.environ | {"LSTMC_CACHE": str(Path(folder, "cache"))}
        theirs, cold, warm = (
            int(subprocess.check_output([sys.executable, "-m", __spec__.name, runtime, model, feed], env=environment))
            for runtime in ("onnxruntime", "lstmc.onnxruntime", "lstmc.onnxruntime")
        )
    print(f"| {name} | {theirs} | {cold} | {warm} |", flush=True)
    return cold / theirs, warm / theirs


def peak_mebibytes(runtime, model, feed):
    inputs, session = dict(np.load(feed)), importlib.import_module(runtime).InferenceSession(model)
    for _ in range(2):
        session.run(None, inputs)
    # getrusage would count the parent's peak too, which lasts across an exec.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


if __name__ == "__main__":
    print(peak_mebibytes(*sys.argv[1:]))
