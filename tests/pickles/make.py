"""Writes the pickles that `tests/test_old_pickles.py` loads. Run it under a release: `python make.py 0.1.0.pickle`.

The file holds a dict from labels to pickles, so that each loads, or fails, alone. The label "files" has what the
release writes in its other formats.
"""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch

import lstmc
import lstmc.torch

TEXT = """
require T >= 3
require T*B <= 1000
func @main(%x: float32[T, B], %h: float32[B]) {
  %odd = slice %x {axis=0, start=0, size=(T+1)//2, step=2}
  %head = slice %x {axis=0, start=0, size=min(T, 4)}
  %last, %all = scan %h, %odd {carries=1} body(%h: float32[B], %x: float32[B]) {
    %sum = add %h, %x
    %next = tanh %sum
    return %next, %next
  }
  return last = %last, all = %all, head = %head
}
"""
INPUTS = {"x": np.linspace(-1, 1, 10, dtype="float32").reshape(5, 2), "h": np.zeros(2, "float32")}
RNN = """<ir_version: 9, opset_import: ["": 18]>
g (float[T, 1, 1] x, float[1, 1, 1] h) => (float[T, 1, 1, 1] y, float[1, 1, 1] last) <float[1, 1, 1] w = {1}> {
    y, last = RNN<hidden_size = 1>(x, w, w, "", "", h)
}"""


def library(model):
    with tempfile.TemporaryDirectory() as folder:
        return model.export(Path(folder, "rnn.so"), cpu="baseline").path.read_bytes()


def files():
    with tempfile.TemporaryDirectory() as folder:
        for command in (
            "vectors --hidden 2 --random-state -o step.bin",
            "dump --stage optimized --hidden 5 --iterations 3 -o a.lir",
        ):
            subprocess.run([sys.executable, "-m", "lstmc", *command.split()], cwd=folder, check=True)
        module = lstmc.load(Path(folder, "a.lir"))
        inputs = {name: np.full(tensor.shape, 0.5, "float32") for name, tensor in module.inputs.items()}
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}, inputs, module(inputs)


def things():
    module = lstmc.parse(TEXT)
    model = lstmc.compile(module)
    stream = model.stream(carry={"h": "last"})
    stream.run({"x": INPUTS["x"]})
    rnn = lstmc.compile(onnx.parser.parse_model(RNN))
    blocks, pool = rnn.stream(along="T"), rnn.pool(2, carry={"h": "last"})
    blocks.run({"x": [[[1.0]]], "h": [[[0.0]]]})
    pool.run({"x": [[[[1.0]]]]}, [1])
    yield from {
        "module": module,
        "type": module.outputs["all"],
        "model": model,
        "narrow model": lstmc.compile(module, precision="float16", backend="interpreter"),
        "optimized": model.optimized,
        "stream": stream,
        "rnn": rnn,
        "blocks": blocks,
        "pool": pool,
        "library": library(rnn),
        "files": files(),
    }.items()
    for kind in ("LSTM", "GRU"):
        layer, x = getattr(lstmc.torch, kind)(2, 2), torch.ones(3, 1, 2)
        yield f"torch {kind}", (layer, x, layer(x)[0].detach())


if __name__ == "__main__":
    pickles = {label: pickle.dumps(thing) for label, thing in things()}
    Path(sys.argv[1]).write_bytes(pickle.dumps(pickles))
