"""Features combined at random, against the interpreter. LSTMC_TEST_EFFORT=20 tries twenty times as many."""

import functools
import os
import pickle
import random

import numpy as np
import pytest

import lstmc
from lstmc import TensorType, ops
from lstmc.passes.pipeline import conversion
from tests.compiler.export.toolchain import call_from_c

WIDTH = 64  # the least at which products are quantised
LENGTH = 24

# A last bit may move an operand to the next number of the narrow type, so these follow from its spacing.
TOLERANCES = {None: 2e-5, "int16": 1e-3, "float16": 2e-3, "bfloat16": 2e-2, "int8": 4e-2}


class Trial:
    """A random model of `x`, which is [T, batch, WIDTH], and a random way to store and compile it."""

    def __init__(self, seed, folder, precisions=tuple(TOLERANCES)):
        self.rng, self.arrays, self.folder = random.Random(seed), np.random.default_rng(seed), folder
        self.precision, self.batch = self.rng.choice(precisions), self.rng.choice([1, 3, "B"])
        self.layers = [self._layer() for _ in range(self.rng.randint(1, 3))]
        self.type = TensorType(("T", self.batch, WIDTH))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def sequence(self):
        return self.arrays.standard_normal((LENGTH, 2 if self.batch == "B" else self.batch, WIDTH), "float32")

    def blocks(self, x):
        return np.split(x, sorted(self.rng.choices(range(len(x) + 1), k=3)))

    def compiled(self, module):
        """The module is stored before or after its conversion, and the model may come from a pickle."""
        self.reference = lstmc.compile(module, precision=self.precision, backend="interpreter")
        precision = self.precision
        if self.rng.random() < 0.4:
            module, precision = lstmc.passes.run(module, conversion(precision, None)), None
        source = pickle.loads(pickle.dumps(module))
        if suffix := self.rng.choice(["", ".lir", ".onnx"]):
            module.save(source := self.folder / f"model{suffix}")
        return self.copied(lstmc.compile(source, precision=precision, threads=2))

    def copied(self, thing):
        return pickle.loads(pickle.dumps(thing)) if self.rng.random() < 0.3 else thing

    def check(self, found, x):
        self.check_all({"output": found}, {"x": x})

    def check_all(self, outputs, inputs):
        for name, expected in self.reference.run(inputs).items():
            tolerance = TOLERANCES[self.precision] * max(1, abs(expected).max(initial=0))
            np.testing.assert_allclose(outputs[name], expected, rtol=0, atol=tolerance, strict=True)
            assert abs(outputs[name] - expected).sum() <= tolerance / 8 * expected.size

    def _layer(self):
        rng, kind = self.rng, self.rng.choice(["LSTM", "GRU", "RNN", "convolution", "convolution", "dense", "dropout"])
        if kind == "convolution":
            size, stride = rng.randint(1, 3), rng.choice([1, 1, 2])
            kernel, padding = self._weights(WIDTH, WIDTH, size) / size**0.5, rng.randrange(size)
            convolve = functools.partial(ops.conv1d, stride=stride, padding=padding)
            return lambda x: ops.tanh(convolve(x.transpose(1, 2, 0), kernel)).transpose(2, 0, 1)
        if kind == "dense":
            weights = self._weights(WIDTH, WIDTH)
            return lambda x: x + ops.softmax(x @ weights, axis=-1)
        if kind == "dropout":
            return lambda x: x * ops.random.bernoulli(ops.random.key(1), 0.8, x.shape)
        layer = getattr(lstmc.nn, kind)(WIDTH, WIDTH)
        params = layer.init(rng.randrange(100))
        return lambda x: layer(params, x)[0]

    def _weights(self, *shape):
        return self.arrays.standard_normal(shape, "float32") / 8


def streamed(trial, model):
    x, stream, parts = trial.sequence(), model.stream(along="T"), []
    for block in trial.blocks(x):
        parts.append(stream.run({"x": block})["output"])
        stream = trial.copied(stream)
    trial.check(np.concatenate([*parts, stream.flush()["output"]]), x)


def many_at_once(trial, model):
    x, stream = trial.sequence(), model.stream(along="T")
    parts = stream.run_many({"x": x.reshape(-1, trial.rng.choice([1, 3, 4]), *x.shape[1:])})["output"]
    trial.check(np.concatenate([*parts, stream.flush()["output"]]), x)


def pooled(trial, model):
    pool, size = model.pool(4, along="T"), trial.rng.choice([3, 4, 8])
    sequences = {row: trial.sequence() for row in trial.rng.sample(range(4), 3)}
    waiting = {row: np.split(x, LENGTH // size) for row, x in sequences.items()}
    parts = {row: [] for row in sequences}
    while rows := [row for row in waiting if waiting[row]]:
        rows = trial.rng.sample(rows, trial.rng.randint(1, len(rows)))
        outputs = pool.run({"x": np.stack([waiting[row].pop(0) for row in rows])}, rows)["output"]
        for row, output in zip(rows, outputs, strict=True):
            parts[row].append(output)
        pool = trial.copied(pool)
    for (row, x), last in zip(sequences.items(), pool.flush(list(sequences))["output"], strict=True):
        trial.check(np.concatenate([*parts[row], last]), x)


def as_a_library(trial, model):
    cpu = trial.rng.choice(["portable", None, "baseline"])
    library = lstmc.load_library(model.export(trial.folder / "model.so", along="T", cpu=cpu).path)
    trial.rng.choice([streamed, many_at_once])(trial, library)


def from_c(trial, model):
    x = trial.sequence()
    trial.check(call_from_c(model, trial.folder, {"x": x})["output"], x)


def of_the_sequence(use):
    def check(seed, folder):
        trial = Trial(seed, folder)
        use(trial, trial.compiled(lstmc.trace(trial.forward, trial.type)))

    return check


def gradients(seed, folder):
    """They are for the input and for the weights of a first layer, over enough rows for int16 to take those."""
    trial = Trial(seed, folder, [name for name in TOLERANCES if name != "int8"])
    layer = getattr(lstmc.nn, trial.rng.choice(["LSTM", "GRU"]))(WIDTH, WIDTH)
    params, x = layer.init(seed), np.concatenate([trial.sequence() for _ in range(3)])
    slopes = lstmc.grad(lambda params, x: (trial.forward(layer(params, x)[0]) ** 2).sum(), (0, 1))
    model = trial.compiled(lstmc.trace(lambda params, x: slopes(params, x), params, trial.rng.choice([x, trial.type])))
    inputs = {f"params.{name}": weights for name, weights in params.items()} | {"x": x}
    trial.check_all(model.run(inputs) if trial.rng.random() < 0.6 else call_from_c(model, folder, inputs), inputs)


def with_its_own_state(seed, folder):
    trial, layer = Trial(seed, folder), lstmc.nn.GRU(WIDTH, WIDTH)
    params, x, carry = layer.init(seed), trial.sequence(), {"h": "last"}

    def function(x, h):
        return dict(zip(("output", "last"), layer(params, x, h), strict=True))

    model = trial.compiled(lstmc.trace(function, trial.type, TensorType((1, trial.batch, WIDTH))))
    stream, pool = model.stream(carry=carry), model.pool(2, carry=carry)
    parts = [stream.run({"x": block})["output"] for block in trial.blocks(x)]
    outputs = {"output": np.concatenate(parts), "last": trial.copied(stream).state["h"]}
    trial.check_all(outputs, inputs := {"x": x, "h": np.zeros_like(outputs["last"])})
    for block in trial.blocks(x):
        pool.run({"x": block[None]}, 1)
    trial.check_all({"output": outputs["output"], "last": trial.copied(pool).state["h"][1]}, inputs)


KINDS = [*map(of_the_sequence, (streamed, many_at_once, pooled, as_a_library, from_c)), gradients, with_its_own_state]


@pytest.mark.parametrize("seed", range(len(KINDS) * int(os.environ.get("LSTMC_TEST_EFFORT", "1"))))
def test_a_random_combination(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("LSTMC_CACHE", str(tmp_path / "cache"))
    for _ in range(1 + (seed % 4 == 2)):  # the second time, the code comes from the disk cache
        KINDS[seed % len(KINDS)](seed, tmp_path)
