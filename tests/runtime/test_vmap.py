"""`lstmc.vmap`, alone and with `jit`, `grad` and itself, against loops and PyTorch."""

import numpy as np
import pytest

import lstmc
from lstmc import TensorType, grad, jit, ops, vmap

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype("float32")


def rnn_parameters(*members):
    return {"table": normal(*members, 7, 3), "w": normal(*members, 3, 4) / 2, "r": normal(*members, 4, 4) / 2}


def rnn_loss(p, tokens):
    def step(h, x):
        h = ops.tanh(x @ p["w"] + h @ p["r"])
        return h, h

    return ops.sum(ops.scan(step, np.zeros(4, "float32"), ops.take(p["table"], tokens, axis=0))[1] ** 2)


def torch_gradient(p, tokens):
    torch = pytest.importorskip("torch")
    p = {name: torch.tensor(x, requires_grad=True) for name, x in p.items()}
    h, loss = torch.zeros(4), 0
    for x in p["table"][torch.tensor(tokens)]:
        h = torch.tanh(x @ p["w"] + h @ p["r"])
        loss = loss + (h**2).sum()
    loss.backward()
    return {name: x.grad.numpy() for name, x in p.items()}


def assert_stacks(found, rows):
    for name, stack in found.items():
        np.testing.assert_allclose(stack, [row[name] for row in rows], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: vmap(grad(f), (None, 0)),
        lambda f: jit(vmap(grad(f), (None, 0)), dynamic={"tokens": {0: "B", 1: "T"}}),
        lambda f: vmap(jit(grad(jit(f))), (None, 0)),
    ],
)
def test_per_example_gradients(transform):
    p, tokens = rnn_parameters(), rng.integers(0, 7, (3, 5))
    assert_stacks(transform(rnn_loss)(p, tokens), [torch_gradient(p, row) for row in tokens])


def test_an_ensemble_trains_with_grad_inside_or_outside():
    members, tokens = rnn_parameters(3), rng.integers(0, 7, 5)
    expected = [torch_gradient({name: x[n] for name, x in members.items()}, tokens) for n in range(3)]
    assert_stacks(jit(vmap(grad(rnn_loss), (0, None)))(members, tokens), expected)
    assert_stacks(jit(grad(lambda p: ops.sum(vmap(rnn_loss, (0, None))(p, tokens))))(members), expected)


def test_every_member_on_every_example_in_either_order():
    members, tokens = rnn_parameters(2), rng.integers(0, 7, (3, 5))
    expected = [[rnn_loss({name: x[n] for name, x in members.items()}, row) for row in tokens] for n in range(2)]
    for f in (vmap(vmap(rnn_loss, (None, 0)), (0, None)), vmap(vmap(rnn_loss, (0, None)), (None, 0), 1)):
        np.testing.assert_allclose(jit(f)(members, tokens), expected, rtol=1e-5)


def test_axes_follow_the_nesting_of_arguments_and_results():
    a, b, c, d = normal(2, 3), normal(2), normal(3, 2), normal(3)

    def f(pair, c, label, *, d):
        assert label == "text"
        return {"sum": pair["a"] + pair["b"] + c * d, "shared": (pair["b"] * 2, 1.5), "nothing": None}

    mapped = vmap(f, [{"b": None, "a": -1}, 0, None], {"sum": 1, "shared": (None, 0), "nothing": 0})
    for g in (mapped, jit(mapped)):
        found = g({"a": a, "b": b}, c, "text", d=d)
        np.testing.assert_allclose(found["sum"], a + b[:, None] + c.T * d, atol=1e-6)
        np.testing.assert_array_equal(found["shared"][0], b * 2)
        assert (found["shared"][1].tolist(), found["nothing"]) == ([1.5] * 3, None)


def test_it_sees_the_values_of_the_function_around_it():
    def step(h, xs):
        return h + ops.sum(vmap(lambda x: x * h)(xs)), None

    xs = normal(4, 3)
    found = jit(lambda h, xs: ops.scan(step, h, xs)[0])(np.float32(1), xs)
    np.testing.assert_allclose(found, np.prod(1 + xs.sum(1)), rtol=1e-5)


def test_no_rows_give_empty_results():
    assert vmap(rnn_loss, (None, 0))(rnn_parameters(), np.zeros((0, 5), int)).shape == (0,)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_rows_that_share_weights_make_one_product(precision):
    w, x = normal(64, 128), normal(5, 64)
    for f in (lambda x: x @ w, lambda x: w.T @ x):
        model = lstmc.compile(lstmc.trace(vmap(f), TensorType(("B", 64))), precision=precision)
        (product,) = (node for node in model.optimized.walk() if node.op == "matmul")
        assert (product.operands[1].shape, product.operands[1].dtype) == (w.shape, precision or "float32")
        assert "loop" not in model.dump("plan")
        np.testing.assert_allclose(model.run({"x": x})["output"], x @ w, atol=0.5 if precision else 1e-4)


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({}, (normal(2), normal(3)), "2 in argument 0, 3 in argument 1"),
        ({}, (normal(2), 1.0), "axis 0 of argument 1.*None in in_axes"),
        ({}, (normal(2), "text"), "argument 1, which vmap maps over, must be an array"),
        ({"in_axes": (0, -2)}, (normal(2), normal(2)), "axis -2 of argument 1"),
        ({"in_axes": (0,)}, (normal(2), normal(2)), r"in_axes=\(0,\), the positional arguments must have"),
        ({"in_axes": None}, (normal(2), normal(2)), "nothing to map over"),
        ({"in_axes": 0.0}, (), "in_axes must be an integer"),
        ({"out_axes": True}, (), "out_axes must be an integer"),
        ({"out_axes": None}, (normal(2), normal(2)), "depends on a mapped argument"),
        ({"out_axes": 1}, (normal(2), normal(2)), "out_axes is 1"),
        ({"out_axes": (0, 0)}, (normal(2), normal(2)), "the result must have the structure"),
    ],
)
def test_misuse_is_explained(options, args, message):
    with pytest.raises(lstmc.Error, match=message):
        vmap(lambda x, y: x + y, **options)(*args)
