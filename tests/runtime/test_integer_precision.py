"""int8 and int16 as their users meet them: through each front door, under differentiation, and in files."""

import pickle

import numpy as np
import pytest

import lstmc
from lstmc import ops
from tests.cases import Case, case_names
from tests.layers import assert_close, assert_identical, random_floats, recurrent_layer

W, R, BIAS = random_floats(64, 64, seed=1) / 8, random_floats(64, 64, seed=2) / 8, random_floats(64, seed=3)
FILTERS = random_floats(64, 64, 3, seed=4) / 14
X = random_floats(7, 5, 64)  # rows, steps, features
GRU = lstmc.nn.GRU(64, 64).init(0)


def dense(x):
    return x @ W + BIAS


def custom_cell(x):
    def step(h, row):
        return ops.tanh(row @ W + h @ R) / 2 + h / 2, None

    return ops.scan(step, ops.zeros_like(x[:, 0]), ops.transpose(x, (1, 0, 2)))[0]


def gru(x):
    return lstmc.nn.GRU(64, 64, batch_first=True)(GRU, x)[0]


def convolution(x):
    return ops.conv1d(ops.transpose(x, (0, 2, 1)), FILTERS, BIAS)


def product_types(module):
    return {str(node.operands[1].dtype) for node in module.walk() if node.op == "matmul"}


def quantised(function, precision="int8"):
    return lstmc.passes.run(lstmc.trace(function, X), f"quantize={precision}")


@pytest.mark.parametrize(("precision", "least", "most"), [("int8", 1e-4, 0.06), ("int16", 1e-6, 6e-4)])
@pytest.mark.parametrize("function", [dense, custom_cell, gru, convolution])
def test_each_kind_of_layer_is_quantised_and_keeps_its_rows_apart(function, precision, least, most, monkeypatch):
    monkeypatch.setattr("lstmc.runtime.native.usable_cores", lambda: 2)
    assert product_types(quantised(function, precision)) == {precision}
    one, two = (lstmc.jit(function, precision=precision, threads=n, dynamic={"x": {0: "B"}}) for n in (1, 2))
    x = random_floats(300, 5, 64)
    y = one(x)
    assert least < np.abs(y[:7] - function(x[:7])).max() < most
    np.testing.assert_array_equal(two(x), y)
    np.testing.assert_array_equal(one(x[6:7]), y[6:7])

    x[0], x[1, 0, 3], x[2, 0, 3] = 0, np.nan, 1e38
    odd = one(x)
    np.testing.assert_array_equal(odd[3:], y[3:])
    assert np.isnan(odd[1]).any()
    assert np.isfinite(odd[[0, 2]]).all()
    if function in (dense, convolution):
        np.testing.assert_array_equal(odd[:1], function(x[:1]))


def test_the_onnx_backend_and_pickles_keep_int8():
    layer, x = recurrent_layer("GRU", features=64, hidden=64), {"x": X}
    model = lstmc.compile(layer, precision="int8")
    expected = model.run(x)
    assert not np.array_equal(expected["y"], lstmc.compile(layer, backend="interpreter").run(x)["y"])
    np.testing.assert_array_equal(lstmc.onnx_backend.prepare(layer, precision=np.int8).run([X])[0], expected["y"])
    pickled = pickle.dumps(model)
    del model  # or it would be found again, and not compiled
    assert_identical(pickle.loads(pickled).run(x), expected)


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float64", "int8"])
def test_a_quantised_module_takes_another_precision(precision):
    module = quantised(custom_cell)
    found = lstmc.compile(module, precision=precision, backend="interpreter").run({"x": X})
    assert_close(found, {"output": module(X)}, rtol=0, atol=0.02)


def test_options_that_make_no_sense_beside_int8():
    with pytest.raises(lstmc.Error, match="always accumulate in int32"):
        lstmc.compile(lstmc.trace(dense, X), precision="int8", accumulate="int32")
    with pytest.raises(lstmc.Error, match="run the pass quantize"):
        lstmc.passes.mixed_precision(lstmc.trace(dense, X), "int8", keep_io_types=False)


def test_a_file_with_an_integer_product_needs_a_later_version(tmp_path):
    narrow = lstmc.passes.mixed_precision(lstmc.trace(custom_cell, X))
    for module, version in ((narrow, 1), (quantised(custom_cell), 2), (quantised(custom_cell, "int16"), 3)):
        module.save(tmp_path / "model.lir")
        assert (tmp_path / "model.lir").read_text().startswith(f"lir {version}\n")
        assert lstmc.load(tmp_path / "model.lir") == module


def fake_quantised(x):
    return ops.round(x * 20).astype("int8").astype("float32") / 20 @ W


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f: lstmc.grad(lambda x: f(x).sum())(X),
        lambda f: lstmc.jit(lstmc.grad(lambda x: f(x).sum() + x.sum()))(X),
        lambda f: (pair := lstmc.vjp(f, X))[1](pair[0]),
    ],
    ids=["grad", "jit of grad", "vjp"],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: lstmc.jit(dense, precision="int8"),
        lambda: quantised(dense),
        lambda: quantised(gru),
        lambda: quantised(gru, "int16"),
        lambda: fake_quantised,
    ],
    ids=["jit", "module", "loop", "int16", "dequantised first"],
)
def test_a_gradient_through_a_quantised_product_is_refused(differentiate, make):
    with pytest.raises(lstmc.Error, match=r"quantised product.*differentiate the float"):
        differentiate(make())


@pytest.mark.parametrize("name", case_names("quantised"))
def test_a_gradient_through_a_quantised_file_is_refused(name):
    module = lstmc.load(Case(name).model, **Case(name).options)
    if any(tensor.dtype.kind == "f" for tensor in module.inputs.values()):
        with pytest.raises(lstmc.Error, match="quantised product"):
            lstmc.passes.gradient(module)
    else:
        assert lstmc.passes.gradient(module).output_names == module.output_names


def test_gradients_that_go_around_a_quantised_product_are_given():
    encoder = quantised(dense)
    features = encoder(X)
    np.testing.assert_allclose(lstmc.grad(lambda w: (encoder(X) * w).sum())(X), features, atol=1e-6)
    np.testing.assert_allclose(lstmc.grad(lambda x: (ops.stop_gradient(encoder(x)) * x).sum())(X), features, atol=1e-6)
    np.testing.assert_array_equal(lstmc.grad(lambda x: (x * (encoder(x) > 0)).sum())(X), features > 0)
    np.testing.assert_array_equal(lstmc.grad(lambda x: (x.sum(), encoder(x)), has_aux=True)(X)[0], 1)
    looked_up = lstmc.grad(lambda x: (ops.take(R, abs(x[0, 0]).astype("uint8"), 0) @ W).sum() + x.sum())(X)
    np.testing.assert_array_equal(looked_up, 1)


@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (lambda w, x: lstmc.vmap(lambda w: x @ w)(w), (2, 64)),
        (lambda w, x: w @ x, (64, 2)),
        (lambda w, x: x @ w, (5, 3, 2, 64)),
    ],
)
def test_a_stack_of_weights_is_quantised_and_stored_once(f, shape):
    rng = np.random.default_rng(0)
    w, x = (rng.standard_normal(sizes).astype("float32") for sizes in ((3, 64, 64), shape))
    model = lstmc.compile(lstmc.trace(lambda x: f(w, x), x), precision="int8")
    assert (
        sum(n.result.type.size for n in model.optimized.walk() if n.op == "constant" and n.result.dtype == "i1")
        == w.size
    )
    np.testing.assert_allclose(model.run({"x": x})["output"], f(w, x), atol=0.4)


def test_a_gradient_is_not_quantised_afterwards_either():
    with pytest.raises(lstmc.Error, match="has no gradient"):
        lstmc.jit(lstmc.grad(lambda x: (x @ np.ones((64, 64))).sum()), precision="int8")(np.ones(64))


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("depth", [64, 513, 5001])
@pytest.mark.parametrize("weights", ["constant", "input", "symbolic"])
def test_no_int16_sum_overflows_and_its_error_does_not_grow_with_k(depth, weights):
    w = random_floats(depth, 64)
    w[:, 0], w[:, 1], w[:, 2], w[1:, 3] = 1, np.resize([1, -1], depth), 1e-30, 0
    stored = w
    dynamic = {"x": {1: "K"}, "w": {0: "K"}} if weights == "symbolic" else None
    product = lstmc.jit(lambda x, w: x @ (stored if weights == "constant" else w), precision="int16", dynamic=dynamic)
    assert product_types(product.inspect(w.T, w).model.optimized) == {"int16"}
    # A row that is a column meets the bound of Cauchy and Schwarz.
    for x in (w.T, random_floats(64, depth, seed=1), 1e30 * w.T, 1e-25 * w.T):
        rows, columns = x.astype("float64"), w.astype("float64")
        lengths = np.outer(np.linalg.norm(rows, axis=1), np.linalg.norm(columns, axis=0))
        assert (np.abs(product(x, w) - rows @ columns) <= 1e-3 * lengths + 1e-35).all()
    x = random_floats(64, depth, seed=1)
    assert relative_error(product(x, w), x @ w) < 3e-4


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_in_int16_an_infinity_saturates_a_gate(dtype):
    x, w = X[0].astype(dtype), W.astype(dtype)
    x[0, 5] = np.inf
    found = lstmc.jit(lambda x: ops.tanh(x @ w), precision="int16")(x)
    np.testing.assert_allclose(found, ops.tanh(x @ w), atol=4e-3)


def test_int16_leaves_alone_a_matrix_that_meets_few_rows():
    module = lstmc.passes.run(lstmc.trace(lambda x, w: x @ w, X[0], W), "quantize=int16")
    assert product_types(module) == {"float32"}


def test_training_in_int16_quantises_both_passes_and_keeps_float32_gradients():
    layer, x = lstmc.nn.LSTM(64, 64), random_floats(150, 4, 64)
    weights, gradient = layer.init(0), lstmc.grad(lambda weights, x: (layer(weights, x)[0] ** 2).sum(), argnums=(0, 1))
    fast = lstmc.jit(gradient, precision="int16", dynamic={"x": {0: "T"}})
    assert product_types(fast.inspect(weights, x).model.optimized) == {"int16"}
    for steps in (150, 3):
        (found, by_x), (expected, exact_by_x) = fast(weights, x[:steps]), gradient(weights, x[:steps])
        assert relative_error(by_x, exact_by_x) < 5e-4
        for name in weights:
            assert found[name].dtype == np.float32
            assert relative_error(found[name], expected[name]) < 5e-4


@pytest.mark.parametrize("name", ["silero", "dtln_1", "dtln_2"])
def test_int16_is_as_accurate_as_float16_on_pretrained_streams(name):
    case = Case(f"models/{name}")
    inputs, expected, errors = case.arrays("stream_inputs"), case.arrays("stream_expected"), []
    for precision in ("int16", "float16"):
        stream = lstmc.compile(case.model, precision=precision, **case.options).stream(carry=case.settings["carry"])
        found = stream.run_many(inputs)
        errors.append(max(np.abs(found[output] - expected[output]).max() for output in found))
    assert errors[0] <= errors[1]
