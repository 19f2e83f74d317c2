"""Writes the pickles that `tests/test_old_pickles.py` loads. Run it under a release: `python make.py 0.1.0.pickle`.

The file holds a dict from labels to pickles, so that each loads, or fails, alone. The label "files" has what the
release writes in its other formats.
"""

import contextlib
import importlib
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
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
FACADES = ["", ".ir", ".nn", ".onnx_backend", ".ops", ".passes", ".testing", ".torch", ".workloads"]


def raised(call):
    try:
        call()
    except lstmc.Error as error:
        return error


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
    builder = lstmc.ir.Builder()
    module = lstmc.parse(TEXT)
    model = lstmc.compile(module)
    stream = model.stream(carry={"h": "last"})
    stream.run({"x": INPUTS["x"]})
    yield from {
        "module": module,
        "type": module.outputs["all"],
        "model": model,
        "narrow model": lstmc.compile(module, precision="float16", backend="interpreter"),
        "optimized": model.optimized,
        "stream": stream,
        "report": lstmc.verify(module, INPUTS),
        "failed report": lstmc.verify(module, INPUTS, passes=[lambda _: lstmc.parse(TEXT.replace("tanh", "sin"))]),
        "files": files(),
        "builder": (builder, builder.input("x", module.inputs["x"])),
        "op": module.main.nodes[-1].op,
        "profile": model.profile(INPUTS, seconds=0),
        "kind": lstmc.ir.Kind.VIEW,
        "op class": module.main.nodes[0].op.precision,
        "layers": [lstmc.nn.LSTM(2, 3, proj_size=1), lstmc.nn.GRU(2, 3, 2), lstmc.nn.RNN(2, 3, nonlinearity="relu")],
        "errors": [
            raised(lambda: lstmc.passes.run(module, [int])),
            raised(lambda: lstmc.nn.GRU()),
            raised(lambda: lstmc.TensorType((-1,))),
        ],
    }.items()
    for kind in ("LSTM", "GRU"):
        layer, x = getattr(lstmc.torch, kind)(2, 2), torch.ones(3, 1, 2)
        yield f"torch {kind}", (layer, x, layer(x)[0].detach())
    for facade in (importlib.import_module(f"lstmc{suffix}") for suffix in FACADES):
        yield from ((f"{facade.__name__}.{name}", getattr(facade, name)) for name in facade.__all__)


if __name__ == "__main__":
    pickles = {}
    for label, thing in things():
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):  # not everything pickles
            pickles[label] = pickle.dumps(thing)
    Path(sys.argv[1]).write_bytes(pickle.dumps(pickles))
