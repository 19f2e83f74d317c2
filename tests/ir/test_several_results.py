"""An op without a body may have several results. This one gives a sine, a cosine and a sign bit."""

import numpy as np
import pytest

import lstmc
from lstmc.ir import Builder, Kind, Op, TensorType
from lstmc.ir.op import OPS
from lstmc.passes.pipeline import optimize

X = np.linspace(-2, 2, 12, dtype="float32").reshape(4, 3)
W = X[:3] / 2


def derivative(back, _):
    b, (sine, cosine, _), (by_sine, by_cosine, _) = back.b, back.results, back.cotangents
    return b.sub(b.mul(by_sine, cosine), b.mul(by_cosine, sine))


@pytest.fixture(autouse=True, params=[Kind.ELEMENTWISE, Kind.INDEXING, Kind.REDUCTION, Kind.CONTRACTION])
def sincos(request):
    yield Op(
        "sincos",
        request.param,
        arity=1,
        infer=lambda sizes, x: [x, x, x.with_dtype("bool")],
        evaluate=lambda x: (np.sin(x.astype(float)), np.cos(x.astype(float)), x < 0),
        derivative=derivative,
        batch=lambda batch: batch.b.emit("sincos", batch.operands),
    )
    del OPS["sincos"]


def count(nodes):
    return sum(node.op == "sincos" for node in nodes)


def test_it_is_evaluated_printed_merged_and_dropped():
    b = Builder()
    x = b.input("x", TensorType(("T", 3)))
    sine, cosine = b.emit("sincos", [x])[0], b.emit("sincos", [x])[1]
    b.emit("sincos", [sine])
    module = b.module({"y": b.add(sine, b.mul(cosine, 2))})
    assert lstmc.parse(str(module)) == module
    assert [count(lstmc.passes.run(module, passes).walk()) for passes in ("cse", "dce", "cse,dce")] == [2, 2, 1]
    for version in (module, optimize(module), lstmc.passes.mixed_precision(module, "float64")):
        np.testing.assert_allclose(version(X), np.sin(X) + 2 * np.cos(X), atol=1e-6, strict=True)


def test_it_is_folded():
    b = Builder()
    module = b.module(dict(zip("scn", b.emit("sincos", [b.constant(X)]), strict=True)))
    for folded in (lstmc.passes.run(module, "fold"), optimize(module, "float16")):
        assert count(folded.walk()) == 0
        np.testing.assert_allclose(folded()["c"], np.cos(X), atol=1e-6)
        np.testing.assert_array_equal(folded()["n"], X < 0)


@pytest.mark.parametrize(("used", "expected"), [([0], np.cos(X)), ([1], -np.sin(X)), ([0, 1], np.cos(X) - np.sin(X))])
def test_its_derivative_sees_each_cotangent(used, expected):
    b = Builder()
    results = b.emit("sincos", [b.input("x", TensorType.of(X))])
    module = lstmc.passes.gradient(b.module({"y": b.reduce_sum(b.stack([results[index] for index in used]))}))
    np.testing.assert_allclose(module(x=X, seed_y=1.0)["grad_x"], expected, atol=1e-6)


def test_it_is_batched_out_of_a_loop_and_rerolled():
    def step(b, carries, rows):
        sine, cosine, _ = b.emit("sincos", rows)
        h = b.emit("sincos", [b.add(b.mul(carries[0], sine), b.matmul(cosine, w))])[1]
        return [h], [h]

    b = Builder()
    x, w = b.input("x", TensorType.of(X)), b.constant(W)
    module = b.module({"y": b.scan(step, [b.constant(X[0])], [x])[1][0]})
    batched = lstmc.passes.run(module, "batch", verify=True)
    assert (count(batched.main.nodes), count(batched.walk())) == (1, 2)
    for version in (batched, optimize(module), optimize(lstmc.passes.run(module, "unroll"))):
        np.testing.assert_allclose(version(X), module(X), atol=1e-6)
    gradient = optimize(lstmc.passes.gradient(module))(x=X, seed_y=np.ones_like(X))["grad_x"]
    assert gradient.sum() == pytest.approx((module(X + 1e-3) - module(X - 1e-3)).sum() / 2e-3, abs=1e-2)


def test_the_native_backend_refuses_it():
    b = Builder()
    sine, cosine, _ = b.emit("sincos", [b.neg(b.input("x", TensorType.of(X)))])
    module = b.module({"y": b.add(sine, cosine)})
    with pytest.raises(lstmc.Error, match="sincos has no native form"):
        lstmc.compile(module).run({"x": X})
    y = lstmc.compile(module, backend="interpreter").run({"x": X})["y"]
    np.testing.assert_allclose(y, np.cos(X) - np.sin(X), atol=1e-6)


def test_a_view_has_one_result(sincos):
    b = Builder()
    with pytest.raises(lstmc.Error, match="kind view gives one result"):
        b.emit(Op("sincos", Kind.VIEW, 1, sincos.infer), [b.constant(X)])
