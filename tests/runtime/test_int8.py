"""int8 as its users meet it: through each front door, under differentiation, and in files."""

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


def quantised(function):
    return lstmc.passes.run(lstmc.trace(function, X), "quantize")


@pytest.mark.parametrize("function", [dense, custom_cell, gru, convolution])
def test_each_kind_of_layer_is_quantised_and_keeps_its_rows_apart(function, monkeypatch):
    monkeypatch.setattr("lstmc.runtime.native.usable_cores", lambda: 2)
    assert {str(node.operands[1].dtype) for node in quantised(function).walk() if node.op == "matmul"} == {"int8"}
    one, two = (lstmc.jit(function, precision="int8", threads=n, dynamic={"x": {0: "B"}}) for n in (1, 2))
    x = random_floats(300, 5, 64)
    y = one(x)
    assert 1e-4 < np.abs(y[:7] - function(x[:7])).max() < 0.06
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


def test_only_a_file_with_an_int8_product_needs_version_2(tmp_path):
    narrow = lstmc.passes.mixed_precision(lstmc.trace(custom_cell, X))
    for module, version in ((narrow, 1), (quantised(custom_cell), 2)):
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
        lambda: fake_quantised,
    ],
    ids=["jit", "module", "loop", "dequantised first"],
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
