"""Keras on its PyTorch backend, and ways to change a saved model."""

import json
import os
import zipfile

import numpy as np
import pytest

import lstmc

os.environ["KERAS_BACKEND"] = "torch"

pytest.importorskip("torch")
keras = pytest.importorskip("keras")

L = keras.layers


def randomised(model):
    """Keras starts biases at zero and scales at one, which would hide a wrong use of them."""
    generator = np.random.default_rng(0)
    for weight in model.weights:
        low = 0.5 if "variance" in weight.name else -0.6
        weight.assign(generator.uniform(low, low + 1.2, weight.shape).astype(weight.dtype))
    return model


def sample(model, batch=4, steps=7):
    """Rows padded with zeros at the end, at the start and in the middle."""
    generator, arrays = np.random.default_rng(1), []
    for tensor in model.inputs:
        shape = [size or (steps if axis else batch) for axis, size in enumerate(tensor.shape)]
        x = generator.integers(1, 9, shape) if "int" in tensor.dtype else generator.normal(size=shape)
        if tensor.shape[1] is None and batch > 2:
            x[0, -2 - len(arrays) :] = x[1, :2] = x[2, 3] = 0
        arrays.append(x.astype(tensor.dtype))
    return arrays


def predicted(model, arrays):
    outputs = model(keras.tree.pack_sequence_as(model.input, arrays) if len(arrays) > 1 else arrays[0])
    return [y.detach().numpy() for y in keras.tree.flatten(outputs)]


def results(module, arrays, backend="interpreter"):
    outputs = lstmc.compile(module, backend=backend).run(dict(zip(module.inputs, arrays, strict=True)))
    return list(outputs.values())


def assert_close(found, expected):
    assert [y.shape for y in found] == [y.shape for y in expected]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def rewrite(path, member, change):
    """`change` takes a JSON member and alters it, or takes the bytes of any other and returns new ones."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    if member.endswith(".json"):
        change(content := json.loads(members[member]))
        members[member] = json.dumps(content)
    else:
        members[member] = change(members[member])
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
