"""A slice of a symbolic axis has a clamped size. Where that must be a number, the axis must be long enough."""

import io

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import lstmc
from lstmc import TensorType, ops

W = np.arange(6, dtype="float32").reshape(2, 3)

# Each takes `ops` or NumPy, and x[T, 3], and comes with its constraints.
CASES = {
    "last": (lambda np, x: x - x[-1:], "T >= 1"),
    "last on the left": (lambda np, x: x[-1:] - x, "T >= 1"),
    "first": (lambda np, x: x.T * x.T[:, :1], "T >= 1"),
    "inner": (lambda np, x: x - x[3:4], "T >= 4"),
    "inner from the end": (lambda np, x: x[-3:-2] - x, "T >= 3"),
    "computed": (lambda np, x: x - np.tanh(x[-1:] * 2), "T >= 1"),
    "strided": (lambda np, x: x - x[:2:2], "T >= 1"),
    "reversed": (lambda np, x: x - x[::-1][:1], "T >= 1"),
    "of a slice": (lambda np, x: x[1:] - x[1:][-1:], "T >= 2"),
    "against a number": (lambda np, x: x[-1:] + W, "T >= 1"),
    "against a clamp": (lambda np, x: x[:3] + x[-1:], "T >= 1"),
    "two": (lambda np, x: x[:2] + W, "T >= 2"),
    "last two": (lambda np, x: W + x[-2:], "T >= 2"),
    "squeeze": (lambda np, x: x.T[:, -1:].squeeze(1) + x, "T >= 1"),
    "squeeze all": (lambda np, x: x[-1:].squeeze(), "T >= 1"),
    "reshape": (lambda np, x: x[-1:].reshape(3) + x, "T >= 1"),
    "where": (lambda np, x: np.where(x[:1] > 0, x, x[-1:]), "T >= 1"),
    "broadcast_to": (lambda np, x: np.broadcast_to(x[-1:], x.shape), "T >= 1"),
    "concatenate": (lambda np, x: np.concatenate([x[-2:], W], axis=1), "T >= 2"),
    "stack": (lambda np, x: np.stack([W, x[1:3]]), "T >= 3"),
    "product": (lambda np, x: W.T @ x[-2:], "T >= 2"),
    "batched product": (lambda np, x: x[:, None, :] @ x[-1:, :, None], "T >= 1"),
    "einsum": (lambda np, x: np.einsum("...i,...i->...", x, x[-1:]), "T >= 1"),
    "both ends": (lambda np, x: x[:1] + x[-1:], ""),
}


def rows(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("float32")


@pytest.mark.parametrize("name", CASES)
def test_the_constraint_is_that_the_axis_is_long_enough(name):
    f, constraint = CASES[name]
    module = lstmc.trace(lambda x: f(ops, x), TensorType(("T", 3)))
    assert ", ".join(map(str, module.constraints)) == constraint
    assert lstmc.parse(str(module)) == module
    for x in (rows(int(constraint[-1:] or 0), 3), rows(7, 3)):
        np.testing.assert_allclose(module(x), f(np, x), atol=1e-6, strict=True)


def test_natively_with_a_gradient_and_with_several_symbols():
    def f(x, y):
        flat = x.reshape(-1)
        gradient = lstmc.grad(lambda x: ops.sum(x - x[-1:]))(x)
        return flat - flat[-1:], y + x[:1, 0], gradient

    model = lstmc.compile(lstmc.trace(f, TensorType(("T", "B")), TensorType(("S",))))
    x, y = rows(4, 2), rows(5)
    flat, shifted, gradient = model.run({"x": x, "y": y}).values()
    np.testing.assert_array_equal(flat, x.ravel() - x[-1, -1])
    np.testing.assert_array_equal(shifted, y + x[0, 0])
    np.testing.assert_array_equal(gradient, [[1, 1]] * 3 + [[-3, -3]])
    with pytest.raises(lstmc.Error, match="the model needs"):
        model.run({"x": x[:0], "y": y})


@pytest.mark.parametrize(("op", "operands"), [("Sub", ["x", "last"]), ("Squeeze", ["last"])])
def test_from_onnx(op, operands):
    bounds = [helper.make_tensor(name, TensorProto.INT64, [1], [n]) for name, n in (("from", -1), ("to", 2**63 - 1))]
    nodes = [helper.make_node("Slice", ["x", "from", "to"], ["last"]), helper.make_node(op, operands, ["y"])]
    x, y = (helper.make_tensor_value_info(*info) for info in (("x", 1, ["T", 3]), ("y", 1, None)))
    model = lstmc.compile(helper.make_model(helper.make_graph(nodes, "graph", [x], [y], bounds)))
    x = rows(5, 3)
    np.testing.assert_array_equal(model.run({"x": x})["y"], x - x[-1:] if op == "Sub" else x[-1], strict=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["llvm", "interpreter"])
def test_from_pytorch_which_squeezes_under_an_if(backend):
    torch = pytest.importorskip("torch")

    def exported(f):
        net, file = type("Net", (torch.nn.Module,), {"forward": lambda _, x: f(x)})(), io.BytesIO()
        axes = {"x": {0: "B", 1: "T"}}
        torch.onnx.export(net, (torch.ones(2, 4, 3),), file, input_names=["x"], dynamic_axes=axes, dynamo=False)
        return lstmc.compile(lstmc.load(onnx.load_from_string(file.getvalue())), backend=backend)

    def f(x):
        return x[:, -1:].squeeze(1), x - x[:, :1]

    model = exported(f)
    for x in (rows(2, 1, 3), rows(2, 5, 3)):
        for found, expected in zip(model.run({"x": x}).values(), f(x), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
    with pytest.raises(lstmc.Error, match=r"needs T >= 1 .* T = 0"):
        model.run({"x": rows(2, 0, 3)})
    with pytest.raises(lstmc.Error, match="must be known at compile time"):
        exported(lambda x: x[:, -2:].squeeze(1))
