import numpy as np
import onnx
import pytest

import lstmc
from lstmc import nn, ops
from tests.cases import Case, case_names


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def parts(state):
    return state if isinstance(state, tuple) else (state,)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 3, "batch_first": True}),
        ("GRU", {"num_layers": 2, "bias": False}),
        ("GRU", {"bidirectional": True, "batch_first": True}),
        ("RNN", {"bidirectional": True}),
        ("RNN", {"num_layers": 2, "nonlinearity": "relu"}),
    ],
)
def test_outputs_and_gradients_agree_with_pytorch_on_packed_sequences(kind, options):
    torch = pytest.importorskip("torch")
    layer, reference = getattr(nn, kind)(4, 5, **options), getattr(torch.nn, kind)(4, 5, **options)
    params = layer.init(seed=1)
    assert list(params) == list(reference.state_dict())
    reference.load_state_dict({name: torch.tensor(w) for name, w in params.items()})
    time, batch = (1, 0) if layer.batch_first else (0, 1)

    def loss(params, x, state, lengths):
        y, final = layer(params, x, state if kind == "LSTM" else state[0], lengths=lengths)
        return sum((part**2).sum() for part in (y, *parts(final))), y

    eager = lstmc.value_and_grad(loss, (0, 1, 2), has_aux=True)
    fast = lstmc.jit(eager, dynamic={"x": {time: "T", batch: "B"}, "state": {1: "B"}, "lengths": {0: "B"}})
    for run, lengths in ((eager, [2, 6, 1]), (fast, [2, 6, 1]), (fast, [3])):
        x = random(max(lengths), len(lengths), 4)
        x[np.arange(len(x))[:, None] >= lengths] = np.nan
        x = x.swapaxes(0, time)
        state = tuple(random(*part.shape) for part in parts(layer(params, np.zeros_like(x))[1]))
        (value, y), (d_params, d_x, d_state) = run(params, x, state, np.array(lengths))

        inputs = [torch.tensor(array, requires_grad=True) for array in (x, *state)]
        packed = torch.nn.utils.rnn.pack_padded_sequence(inputs[0], lengths, layer.batch_first, enforce_sorted=False)
        packed_y, final = reference(packed, tuple(inputs[1:]) if kind == "LSTM" else inputs[1])
        expected_y = torch.nn.utils.rnn.pad_packed_sequence(packed_y, layer.batch_first)[0]
        total = sum((part**2).sum() for part in (expected_y, *parts(final)))
        expected = [total, expected_y, *torch.autograd.grad(total, [*inputs, *reference.parameters()])]
        for found, wanted in zip([value, y, d_x, *d_state, *d_params.values()], expected, strict=True):
            np.testing.assert_allclose(found, wanted.detach().numpy(), rtol=1e-4, atol=2e-5, strict=True)


def test_empty_rows_and_sequences_keep_their_initial_state():
    layer = nn.LSTM(4, 5, 2, bidirectional=True)
    params, state = layer.init(), (random(4, 2, 5), random(4, 2, 5, seed=1))
    for run in (layer, lstmc.jit(layer, dynamic={"x": {0: "T"}})):
        for steps in (3, 0):
            y, final = run(params, random(steps, 2, 4), state, lengths=[0, steps])
            assert y.shape == (steps, 2, 10) and not y[:, 0].any()
            np.testing.assert_array_equal(np.array(final)[:, :, 0], np.array(state)[:, :, 0])
        with pytest.raises(lstmc.Error, match="length"):
            run(params, random(3, 2, 4), state, lengths=[0, 4])


def test_one_sequence_needs_no_batch_axis():
    layer = nn.GRU(4, 5, 2, batch_first=True)
    params, x, h = layer.init(), random(6, 4), random(2, 5)
    y, final = layer(params, x[None], h[:, None], lengths=[4])
    for found, expected in zip(layer(params, x, h, lengths=4), (y[0], final[:, 0]), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(("weights", "result"), [("float16", "f4"), ("bfloat16", "f4"), ("f4", "f4"), ("f8", "f8")])
def test_a_layer_computes_in_its_parameters_type_and_in_float32_at_least(weights, result):
    layer = nn.LSTM(4, 5)
    params, x = layer.init(dtype=weights), np.arange(24).reshape(3, 2, 4) % 3
    expected = layer({name: w.astype(result) for name, w in params.items()}, x.astype(result))[0]
    for given in (x, x.astype("float64"), x.astype("float16"), x.tolist()):
        np.testing.assert_array_equal(layer(params, given)[0], expected, strict=True)


def test_init_is_seeded_and_bounded():
    layer = nn.GRU(3, 100)
    first, again, other = (layer.init(seed)["weight_hh_l0"] for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any() and 0.099 < np.abs(first).max() <= 0.1


def masks(rate, depth=2):
    """A function from a seed to the product of the dropout masks, seen through layers that pass ones along."""
    layer = nn.RNN(8, 8, depth, bias=False, dropout=rate, nonlinearity="relu")
    params = {name: np.eye(8, dtype="float32") * ("ih" in name) for name in layer.init()}
    return lambda seed, training=True: layer(params, np.ones((50, 25, 8)), training=training, seed=seed)[0]


def test_dropout_keeps_the_stated_share_independently_and_scales_it():
    first, second = masks(0.25)(0), masks(0.25)(1)
    assert set(np.unique(first)) == {0, np.float32(1 / 0.75)}
    for a, b in [
        (first, second),
        (first[1:], first[:-1]),
        (first[:, 1:], first[:, :-1]),
        (first[..., 1:], first[..., :-1]),
    ]:
        assert abs(a.mean() - 1) < 0.03 and abs((a * b).mean() - 1) < 0.04
    assert abs((masks(0.5, depth=3)(0) > 0).mean() - 0.25) < 0.02


def test_dropout_is_the_same_compiled_and_a_new_seed_does_not_compile_again():
    eager, traces = masks(0.5), []
    fast = lstmc.jit(lambda seed: traces.append(seed) or eager(seed))
    for seed in (0, 1, -5, 2**62):
        np.testing.assert_array_equal(fast(seed), eager(seed))
    assert len(traces) == 1


def test_dropout_acts_only_between_layers_and_only_in_training():
    assert (masks(1.0, depth=1)(None) == 1).all() and (masks(1.0)(None, training=False) == 1).all()
    assert not masks(1.0)(0).any()


@pytest.mark.parametrize("name", case_names("dnnc"))
def test_onnx_lstm_on_published_cases(name):
    assert run_as_onnx_lstm(Case(name))


def test_onnx_lstm_on_every_case_that_is_one_lstm_node():
    Case("recurrent/lens_bidir")
    assert sum(run_as_onnx_lstm(Case(name)) for name in case_names("recurrent")) > 20


def run_as_onnx_lstm(case):
    """False if the model is anything but one LSTM node."""
    graph = onnx.load(case.model).graph
    if [node.op_type for node in graph.node] != ["LSTM"]:
        return False
    arrays = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer} | case.arrays("inputs")
    (node,) = graph.node
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    results = nn.onnx_lstm(*(arrays.get(name) for name in node.input), **attributes)
    case.assert_matches(dict(zip(node.output, results, strict=False)))
    return True


def test_onnx_lstm_takes_attributes_in_the_forms_of_python_numpy_and_onnx():
    weights = np.full((1, 8, 4), 0.5, "float32"), np.ones((1, 8, 2), "float32")
    plain = {"activations": ["Relu", "Tanh", "Elu"], "activation_alpha": [0.5], "hidden_size": 2, "input_forget": 1}
    others = {"activations": (b"Relu", "Tanh", "Elu"), "activation_alpha": np.array([0.5]), "clip": np.inf}
    others |= {"hidden_size": np.int64(2), "input_forget": True}
    np.testing.assert_array_equal(nn.onnx_lstm(X, *weights, **others)[0], nn.onnx_lstm(X, *weights, **plain)[0])


def test_onnx_lstm_compiles_and_differentiates_like_the_layer():
    layer = nn.LSTM(4, 5, bidirectional=True)
    (weights,), x = layer.export_weights(layer.init(), "onnx"), random(3, 2, 4)
    found = lstmc.jit(lstmc.grad(lambda w: ops.sum(nn.onnx_lstm(x, *w, direction="bidirectional")[0] ** 2)))(weights)
    expected = lstmc.grad(lambda w: ops.sum(layer(layer.import_weights([w], "onnx"), x)[0] ** 2))(weights)
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-6)


def test_onnx_lstm_zeroes_the_state_of_an_empty_sequence_unless_a_stream_carries_it():
    layer = nn.LSTM(4, 5)
    (weights,), h = layer.export_weights(layer.init(), "onnx"), random(1, 2, 5)
    x_type = lstmc.TensorType(("T", 2, 4))
    inner = lstmc.trace(lambda x, h: nn.onnx_lstm(x, *weights, initial_h=h)[1], x_type, h)
    for module in (inner, lstmc.trace(lambda x, h: {"state": inner(x, h)}, x_type, h)):
        model, (output,) = lstmc.compile(module), module.outputs
        assert not model.run({"x": random(0, 2, 4), "h": h})[output].any()
        stream = model.stream(carry={"h": output}, initial={"h": h})
        stream.run({"x": random(0, 2, 4)})
        np.testing.assert_array_equal(stream.state["h"], h)


LAYER = nn.LSTM(4, 5, 2, dropout=0.5)
PARAMS, X, H = LAYER.init(), random(3, 2, 4), random(2, 2, 5)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: nn.LSTM(0, 5), "input_size"),
        (lambda: nn.LSTM(4, 5.0), "hidden_size"),
        (lambda: nn.LSTM(4, 5, dropout=1.5), "dropout"),
        (lambda: nn.LSTM(4, 5, proj_size=5), "proj_size"),
        (lambda: nn.GRU(4, 5, proj_size=2), "only an LSTM"),
        (lambda: nn.RNN(4, 5, 1, "relu"), "bias"),
        (lambda: nn.RNN(4, 5, nonlinearity="gelu"), "nonlinearity"),
        (lambda: nn.RNN(4, 10**7).init(), "limit"),
        (lambda: LAYER.init(-1), "seed"),
        (lambda: LAYER(X, PARAMS), "params must be a dict"),
        (lambda: LAYER({**PARAMS, "head": X}, X), "'head'"),
        (lambda: LAYER(nn.LSTM(4, 5).init(), X), "lacks 'weight_ih_l1'"),
        (lambda: LAYER({**PARAMS, "bias_ih_l0": X}, X), r"'bias_ih_l0'.*\[20\]"),
        (lambda: LAYER(PARAMS, X[..., :3]), r"\[T, B, 4\]"),
        (lambda: LAYER(PARAMS, X * 1j), "real numbers"),
        (lambda: LAYER(PARAMS, X, H), "pair"),
        (lambda: LAYER(PARAMS, X, (H, H[:, :1])), r"state c.*\[2, 2, 5\]"),
        (lambda: LAYER(PARAMS, X, lengths=[1.0, 2.0]), "integers"),
        (lambda: LAYER(PARAMS, X, lengths=[1]), "one for each"),
        (lambda: LAYER(PARAMS, X, training=True), "needs a seed"),
        (lambda: LAYER(PARAMS, X, training=True, seed=0.5), "integer"),
        (lambda: nn.onnx_lstm(X, X, X, clipp=1), "did you mean 'clip'"),
    ],
)
def test_misuse_is_refused(call, words):
    with pytest.raises(lstmc.Error, match=words):
        call()
