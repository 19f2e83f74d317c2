"""The fused recurrent operators against LiteRT, over successive calls."""

import numpy as np
import pytest

import lstmc
from tests.frontend.tflite import models
from tests.frontend.tflite.files import Graph, assert_as_litert

# The combinations in which LiteRT's own kernels are at fault are left out. docs/tflite.md lists them.
PARTS = [
    {},
    {"coupled": True, "options": {"cell_clip": 0.6, "time_major": True}},
    {"projection": 6, "options": {"proj_clip": 0.4}},
    {"peepholes": True},
    {"norm": True},
    {"norm": True, "coupled": True, "peepholes": True, "projection": models.UNITS, "one_step": True},
]


@pytest.mark.parametrize("parts", PARTS, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "int8", "integer"])
def test_an_lstm_gives_the_results_of_litert_and_in_integers_its_bits(dtype, parts, tmp_path):
    assert_as_litert(models.lstm(dtype, **parts), tmp_path)


@pytest.mark.parametrize("activation", [1, 2, 3])
def test_an_lstm_has_its_activation(activation, tmp_path):
    options = {"fused_activation_function": activation, "cell_clip": 2.0}
    assert_as_litert(models.lstm(options=options, diagonal=True), tmp_path)


def test_an_lstm_may_quantise_its_inputs_with_a_zero_point(tmp_path):
    assert_as_litert(models.lstm("int8", projection=6, options={"asymmetric_quantize_inputs": True}), tmp_path)


@pytest.mark.parametrize("auxiliary", [None, "weighted", "backward"])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_both_directions(dtype, auxiliary, tmp_path):
    options = {"merge_outputs": not auxiliary, "time_major": auxiliary != "backward"}
    parts = {"peepholes": True, "projection": 6, "coupled": not auxiliary}
    assert_as_litert(models.bidirectional_lstm(dtype, auxiliary=auxiliary, options=options, **parts), tmp_path)
    if (dtype, auxiliary) != ("int8", "backward"):
        options["time_major"] = dtype == "float32" and bool(auxiliary)
        assert_as_litert(models.rnn("BIDIRECTIONAL_SEQUENCE_RNN", dtype, auxiliary=auxiliary, **options), tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_plain_rnn(dtype, tmp_path):
    assert_as_litert(models.rnn("RNN", dtype, fused_activation_function=1), tmp_path)
    assert_as_litert(models.rnn("UNIDIRECTIONAL_SEQUENCE_RNN", dtype, asymmetric_quantize_inputs=True), tmp_path)
    assert_as_litert(models.rnn("UNIDIRECTIONAL_SEQUENCE_RNN", dtype, time_major=True), tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "int8", "integer"])
def test_svdf(dtype, tmp_path):
    assert_as_litert(models.svdf(dtype), tmp_path, steps=1)


@pytest.mark.parametrize("is_integer", [False, True])
def test_the_basic_kernel(is_integer, tmp_path):
    g = Graph()
    narrow, wide = (("uint8", (2**-7, 128)), ("int16", (2**-11, 0))) if is_integer else ((), ())
    x, h, c = g.input((2, 5), *narrow), g.input((2, 3), *narrow), g.tensor((2, 3), *wide, is_variable=True)
    weights, bias = g.weights(12, 8), g.weights(12)
    if is_integer:
        weights = g.constant(g.rng.integers(0, 256, (12, 8)).astype("uint8"), (2**-7, 120))
        bias = g.constant(g.rng.integers(-9000, 9000, 12).astype("int32"), (2**-14, 0))
    results = [g.tensor((), *types) for types in (narrow, wide) * 2]
    g.op("LSTM", [x, h, weights, bias, c], results, "LSTM", kernel_type=1, fused_activation_function=models.TANH)
    assert_as_litert(g.returning(results[:2]), tmp_path, steps=2)


def test_open_sizes_become_symbols_and_each_row_gets_a_state(tmp_path):
    graph = models.lstm()
    fixed = lstmc.load(graph.save(tmp_path))
    graph.table.tensors[0].shapeSignature = [-1, -1, models.FEATURES]
    for state in (tensor for tensor in graph.table.tensors if tensor.isVariable):
        state.shape[0] = 1
    module = lstmc.load(graph.save(tmp_path))
    assert str(module.inputs["t0"]) == "float32[B, T, 5]"
    x = graph.rng.random(fixed.inputs["t0"].shape, "float32")
    np.testing.assert_allclose(module(np.concatenate([x, x])[:, :3])[2:], fixed(x)[:, :3], atol=1e-6)
    assert str(module.stateful.module.inputs["state0"]) == "float32[B, 16]"
