import json

import numpy as np
import pytest

import lstmc
from lstmc import nn, ops
from tests.cases import ABSENT, CASES

MINDSPORE = [
    "one_layer",
    "one_layer_dropout",
    "bidirectional",
    "two_layer_bidirectional",
    "two_layer_bidirectional_grad",
]


@pytest.fixture(params=["eager", "jit"])
def run(request):
    return (lambda f: f) if request.param == "eager" else lstmc.jit


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def mindspore(name, dtype="float32"):
    """The case, its inputs, and its layer as a function of (x, h0, c0, w)."""
    if not CASES.is_dir():
        pytest.skip(ABSENT)
    case = json.loads((CASES / "mindspore" / f"{name}.json").read_text())
    layer = nn.LSTM(**case["config"])

    def forward(x, h0, c0, w):
        return layer(layer.import_weights(w, layout="cudnn"), x, (h0, c0), training=True, seed=0)

    return case, {key: np.array(value, dtype) for key, value in case["inputs"].items()}, forward


@pytest.mark.parametrize("name", MINDSPORE)
def test_mindspore_cases(run, name):
    case, inputs, forward = mindspore(name)

    def results(x, h0, c0, w, dy=None):
        (y, (h, c)), pullback = lstmc.vjp(forward, x, h0, c0, w.reshape(-1, 1, 1))
        dx, dh, dc, _ = pullback((dy, None))
        return {"y": y, "h": h, "c": c, "dx": dx, "dh": dh, "dc": dc}

    found = run(results)(**inputs)
    for key, expected in case["expected"].items():
        np.testing.assert_allclose(found[key], np.float32(expected), 0, case["atol"][key], err_msg=key, strict=True)


def test_the_gradient_for_flat_weights_agrees_with_finite_differences(run):
    _, inputs, forward = mindspore("two_layer_bidirectional_grad", "float64")
    w, dy = inputs.pop("w"), inputs.pop("dy")

    def loss(w):
        return ops.sum(forward(**inputs, w=w)[0] * dy)

    fast = lstmc.jit(loss)
    expected = [(fast(w + step) - fast(w - step)) / 2e-6 for step in 1e-6 * np.eye(w.size)]
    np.testing.assert_allclose(run(lstmc.grad(loss))(w), expected, rtol=1e-5, atol=1e-8)


def test_float16_combined_weights_beside_float32_inputs():
    torch = pytest.importorskip("torch")
    layer = nn.LSTM(32, 16)
    matrix, bias = (random(48, 64) / 4).astype("float16"), (random(64, seed=1) / 4).astype("float16")
    inputs = random(3, 32, 32, seed=2), random(1, 32, 16, seed=3), random(1, 32, 16, seed=4)

    def loss(x, h0, c0, w):
        y, (h, c) = layer(layer.import_weights(w, layout="combined"), x, (h0, c0))
        return (y * y).sum() + h.sum() + c.sum(), (y, h, c)

    gradient = lstmc.grad(loss, (0, 1, 2), has_aux=True)
    eager, compiled = (sum(f(*inputs, ([matrix], [bias])), ()) for f in (gradient, lstmc.jit(gradient)))

    i, g, f, o = np.split(np.vstack([matrix, bias]).astype("float32"), 4, axis=1)
    rows = torch.tensor(np.hstack([i, f, g, o]).T)
    reference = torch.nn.LSTM(32, 16)
    weights = rows[:, :32], rows[:, 32:48], rows[:, 48], torch.zeros(64)
    reference.load_state_dict(dict(zip(reference.state_dict(), weights, strict=True)))
    x, h0, c0 = (torch.tensor(array, requires_grad=True) for array in inputs)
    y, (h, c) = reference(x, (h0, c0))
    expected = [*torch.autograd.grad((y * y).sum() + h.sum() + c.sum(), [x, h0, c0]), y, h, c]
    for ours, native, theirs in zip(eager, compiled, expected, strict=True):
        for pair in ((ours, native), (ours, theirs.detach().numpy()), (native, theirs.detach().numpy())):
            np.testing.assert_allclose(*pair, rtol=0, atol=1e-4, strict=True)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        (k, n)
        for k in (nn.LSTM, nn.GRU, nn.RNN)
        for n in ("cudnn", "combined", "keras", "onnx")
        if (k, n) != (nn.GRU, "combined")
    ],
)
def test_a_round_trip_keeps_the_function(kind, layout, bias):
    layer = kind(3, 4, 2, bias, bidirectional=True)
    params, x = layer.init(), random(2, 2, 3)
    again = layer.import_weights(layer.export_weights(params, layout), layout)
    assert list(again) == list(params)
    np.testing.assert_allclose(layer(again, x)[0], layer(params, x)[0], atol=1e-6)
    if bias and (layout == "combined" or (layout == "keras" and kind is not nn.GRU)):
        assert not again["bias_hh_l1"].any()
    else:
        np.testing.assert_equal(again, params)


def test_cudnn_puts_a_projection_with_its_layers_matrices():
    layer = nn.LSTM(3, 4, proj_size=2)
    params = layer.init()
    order = ["weight_ih_l0", "weight_hh_l0", "weight_hr_l0", "bias_ih_l0", "bias_hh_l0"]
    np.testing.assert_array_equal(layer.export_weights(params), np.concatenate([params[n].ravel() for n in order]))


def test_keras_weights_follow_its_equations():
    x, h = random(2, 3), random(2, 4, seed=1)
    kernel, recurrent, bias = random(3, 12, seed=2), random(4, 12, seed=3), random(2, 12, seed=4)
    (x_z, x_r, x_h), (h_z, h_r, h_h) = np.split(x @ kernel + bias[0], 3, 1), np.split(h @ recurrent + bias[1], 3, 1)
    z, r = ops.sigmoid(x_z + h_z), ops.sigmoid(x_r + h_r)
    gru = nn.GRU(3, 4)
    found = gru(gru.import_weights([kernel, recurrent, bias], "keras"), x[None], h[None])[0][0]
    np.testing.assert_allclose(found, z * h + (1 - z) * np.tanh(x_h + r * h_h), atol=1e-6)

    kernel, recurrent, bias = random(3, 16, seed=2), random(4, 16, seed=3), random(16, seed=4)
    i, f, g, o = np.split(x @ kernel + h @ recurrent + bias, 4, 1)
    lstm = nn.LSTM(3, 4)
    found = lstm(lstm.import_weights([kernel, recurrent, bias], "keras"), x[None], (h[None], h[None]))[0][0]
    np.testing.assert_allclose(
        found, ops.sigmoid(o) * np.tanh(ops.sigmoid(f) * h + ops.sigmoid(i) * np.tanh(g)), atol=1e-6
    )


@pytest.mark.parametrize(("kind", "attributes"), [("LSTM", {}), ("GRU", {"linear_before_reset": 1}), ("RNN", {})])
def test_onnx_weights_run_in_onnx_runtime(kind, attributes):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    layer = getattr(nn, kind)(3, 4, bidirectional=True)
    params, x, helper = layer.init(), random(5, 2, 3), onnx.helper
    inputs = dict(zip("XWRB", (x, *layer.export_weights(params, "onnx")[0]), strict=True))
    node = helper.make_node(kind, list(inputs), ["Y"], hidden_size=4, direction="bidirectional", **attributes)
    *declared, result = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "XWRBY")
    graph = helper.make_graph([node], "layer", declared, [result])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    (y,) = runtime.InferenceSession(model.SerializeToString()).run(None, inputs)
    np.testing.assert_allclose(layer(params, x)[0], y.swapaxes(1, 2).reshape(5, 2, 8), atol=1e-6)


@pytest.mark.parametrize(
    ("layer", "w", "layout", "words"),
    [
        (nn.LSTM(3, 4), random(143), "cudnn", "143 elements.*144"),
        (nn.LSTM(3, 4), np.zeros(144, int), "cudnn", "floats"),
        (nn.LSTM(3, 4), random(144), "cudn", "did you mean 'cudnn'"),
        (nn.LSTM(3, 4), random(7, 16), "combined", "pair"),
        (nn.LSTM(3, 4), ([random(16, 7)], [random(16)]), "combined", r"\[7, 16\]"),
        (nn.LSTM(3, 4, bias=False), ([random(7, 16)], [random(16)]), "combined", "bias=False"),
        (nn.GRU(3, 4), None, "combined", "one bias"),
        (nn.GRU(3, 4), [random(3, 12), random(4, 12), random(12)], "keras", r"\[2, 12\]"),
        (nn.LSTM(3, 4), [random(3, 16)], "keras", "expected 3"),
        (nn.LSTM(3, 4, proj_size=2), [], "onnx", "projection"),
        (nn.RNN(3, 4, bias=False), [(random(1, 4, 3), random(1, 4, 4), random(1, 8))], "onnx", "bias=False"),
    ],
)
def test_weights_that_do_not_fit_are_refused(layer, w, layout, words):
    with pytest.raises(lstmc.Error, match=words):
        layer.import_weights(w, layout)
