import itertools

import numpy as np
import onnx
import pytest

import lstmc
from lstmc import ops
from tests.cases import Case, case_names
from tests.frontend.tracing.test_ops import ARRAYS, EXPRESSIONS, evaluate, listed

X = np.array([[0.5, 0.6, 0.4], [1.2, 1.3, 1.1]], "float32")
Y = np.array([[0.01, 0.3, 1.1], [0.1, 0.2, 1.3], [2.1, 1.2, 3.3]], "float32")
DX = np.array([[1.41, 1.6, 6.6], [1.41, 1.6, 6.6]], "float32")
DY = np.array([[1.7, 1.7, 1.7], [1.9, 1.9, 1.9], [1.5, 1.5, 1.5]], "float32")

CONTAINERS = {
    "tuple": (lambda a, b: (a, b), (0, 1)),
    "list": (lambda a, b: [a, b], (0, 1)),
    "dict": (lambda a, b: {"x": a, "a": b}, ("x", "a")),
}


@pytest.fixture(params=["eager", "jit"])
def run(request):
    return (lambda f: f) if request.param == "eager" else lstmc.jit


def assert_trees_close(found, expected):
    if isinstance(expected, dict | list | tuple):
        assert type(found) is type(expected) and len(found) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_trees_close(found[key], expected[key])
    elif expected is None:
        assert found is None
    else:
        np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("form", CONTAINERS)
def test_the_published_gradient_in_a_container(run, form):
    make, (first, second) = CONTAINERS[form]
    gradient = lstmc.grad(lambda pair: ops.sum((pair[first] * 1) @ pair[second]))
    assert_trees_close(run(gradient)(make(X, Y)), make(DX, DY))


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(CONTAINERS, repeat=2)))
def test_the_published_gradient_in_two_levels_with_an_unused_leaf(run, outer, inner):
    (make, (first, second)), (make_inner, (used, _)) = CONTAINERS[outer], CONTAINERS[inner]
    gradient = lstmc.grad(lambda tree: ops.sum((tree[first][used] * 1) @ tree[second]))
    assert_trees_close(run(gradient)(make(make_inner(X, Y), Y)), make(make_inner(DX, np.zeros_like(Y)), DY))


def test_argnums_aux_and_keywords(run):
    def f(x, y, *, scale):
        return scale * (x @ y).sum(), {"product": x @ y, "label": "text", "rows": x.shape[0]}

    (value, aux), gradients = run(lstmc.value_and_grad(f, (-1, 0), has_aux=True))(X, Y, scale=2.0)
    assert_trees_close((value, aux["product"], gradients), (2 * (X @ Y).sum(), X @ Y, (2 * DY, 2 * DX)))
    assert (aux["label"], aux["rows"]) == ("text", 2)
    assert_trees_close(run(lstmc.grad(f, 1, has_aux=True))(X, Y, scale=1)[0], DY)


def test_a_gradient_has_its_arguments_dtypes(run):
    def f(tree):
        return (tree["half"] * tree["wide"] * tree["number"] * tree["count"] * tree["ints"]).sum()

    tree = {"half": np.ones(2, "float16"), "wide": np.ones(2), "number": 3.0, "count": 2, "ints": np.ones(2, "int32")}
    found = run(lstmc.grad(f))({**tree, "flag": True, "none": None})
    expected = {"half": np.full(2, 6, "float16"), "wide": np.full(2, 6.0), "number": 4.0}
    assert_trees_close(found, expected | dict.fromkeys(["count", "ints", "flag", "none"]))
    assert type(found["number"]) is float


def test_a_constant_function_has_a_zero_gradient(run):
    assert_trees_close(run(lstmc.value_and_grad(lambda x: 1.5))(X), (1.5, np.zeros_like(X)))


def test_a_closure_is_not_differentiated_but_an_enclosing_gradient_sees_it(run):
    assert run(lstmc.grad(lambda x: x * lstmc.grad(lambda y: x + y)(x)))(3.0) == 1
    assert run(lstmc.grad(lambda x: lstmc.grad(lambda y: x * x * y)(x)))(3.0) == 6


def test_second_derivative_through_a_loop(run):
    def fifth_power(x):
        return ops.scan(lambda c, _: (c * x, None), 1.0, None, length=5)[0]

    assert run(lstmc.grad(lstmc.grad(fifth_power)))(np.float32(2)) == 20 * 2**3


def test_vjp_with_none_for_parts_of_the_cotangent(run):
    def pulled(x, y, count):
        out, pullback = lstmc.vjp(
            lambda x, y, n: {"a": (x @ y, ops.sqrt(x * 0)), "b": y * n, "i": x.argmax()}, x, y, count
        )
        ones = ops.ones_like(out["a"][0], "float64")
        return out["b"], [
            pullback(c) for c in ({"b": None, "i": None, "a": (ones, None)}, {"a": None, "b": y, "i": 0}, None)
        ]

    expected = [(DX, DY, None), (0 * X, 2 * Y, None), (0 * X, 0 * Y, None)]
    assert_trees_close(run(pulled)(X, Y, 2), (2 * Y, expected))


def test_an_eager_pullback_is_unmoved_by_later_writes_and_can_be_compiled():
    x, y = X.copy(), Y.copy()
    out, pullback = lstmc.vjp(lambda x: ops.matmul(x * x, y), x)
    x[:], y[:] = 0, 0
    for call in (pullback, lstmc.jit(pullback)):
        assert_trees_close(call(np.ones_like(out)), (2 * X * DX,))


def test_a_pullback_can_be_called_in_a_loop():
    def jacobian(x):
        _, pullback = lstmc.vjp(lambda x: x @ Y, x)
        return ops.scan(lambda _, row: (None, pullback(row)[0]), None, ops.eye(3, dtype="float32"))[1]

    assert_trees_close(lstmc.jit(jacobian)(X[0]), Y.T)


@pytest.mark.parametrize("group", sorted(EXPRESSIONS.keys() - {"creation"}))
def test_each_operation_against_float64_finite_differences(group):
    generator = np.random.default_rng(1)
    floats = {name: np.asarray(ARRAYS[name], "float64") for name in "xmvdr"}
    direction = {name: generator.normal(size=array.shape) for name, array in floats.items()}
    # These sit on a jump, are not finite, or round to float32.
    smooth = [text for text in listed(group) if not any(word in text for word in ("odd", "d * 0", "inf"))]
    checked = 0
    for text in smooth:

        def f(floats, text=text):
            result = evaluate(text, ops, {**ARRAYS, **floats})
            return ops.asarray(result[-1] if isinstance(result, list | tuple) else result)

        if (result := f(floats)).dtype == np.float64 and not np.isnan(result).any():  # NaN is outside a domain
            seed = generator.normal(size=result.shape)
            gradient = lstmc.grad(lambda floats, f=f, seed=seed: ops.sum(f(floats) * seed))(floats)
            ahead, behind = (f({n: floats[n] + h * direction[n] for n in floats}) for h in (1e-7, -1e-7))
            slope = sum((gradient[name] * direction[name]).sum() for name in floats)
            np.testing.assert_allclose(slope, ((ahead - behind) * seed).sum() / 2e-7, 1e-5, 1e-5, err_msg=text)
            checked += 1
    assert checked > 15


def test_derivatives_at_corners():
    zero = np.zeros(())
    assert [lstmc.grad(f)(zero) for f in (ops.softplus, ops.relu, ops.abs, ops.sinh)] == [0.5, 0, 0, 1]
    assert lstmc.grad(lambda x: ops.clip(x, 0, 1) + x**2)(zero) == 1


@pytest.mark.parametrize("name", case_names("recurrent", having="grad.npz"))
def test_gradients_of_imported_models(run, name):
    case = Case(name)
    arrays, inputs = case.arrays("grad"), case.arrays("inputs")
    expected = {key.removeprefix("grad_"): array for key, array in arrays.items() if key.startswith("grad_")}
    trainable = [key for key in expected if key not in inputs]
    module = lstmc.load(case.model, trainable=trainable)
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(case.model).graph.initializer}

    def gradients(inputs):
        outputs, pullback = lstmc.vjp(module, inputs)
        return pullback({key: arrays.get(f"seed_{key}") for key in outputs})[0]

    found = run(gradients)({**inputs, **{key: stored[key] for key in trainable}})
    for key, array in expected.items():
        np.testing.assert_allclose(found[key], array, case.settings["rtol"], case.settings["atol"], err_msg=key)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: lstmc.grad(ops.tanh)(x), "sum.*vjp"),
        (lambda x: lstmc.grad(lambda x: (x.sum(), x))(x), "has_aux"),
        (lambda x: lstmc.grad(lambda x: x.argmax())(x), "float scalar"),
        (lambda x: lstmc.grad(ops.sum, has_aux=True)(x), "pair"),
        (lambda x: lstmc.grad(ops.sum, 1)(x), "argument 1"),
        (lambda x: lstmc.grad(ops.sum)(a=x), "by position"),
        (lambda x: lstmc.grad(ops.sum, (0, -1))(x), "twice"),
        (lambda x: lstmc.grad(ops.sum, "a")(x), "integer"),
        (lambda x: lstmc.grad(x), "function"),
        (lambda x: lstmc.vjp(ops.tanh, x)[1](x[0]), "shape"),
        (lambda x: lstmc.vjp(lambda x: (x, x), x)[1]((x,)), "structure"),
    ],
)
def test_misuse_is_refused(run, call, words):
    with pytest.raises(lstmc.Error, match=words):
        run(call)(X)


def test_a_leaked_pullback_is_refused():
    kept = []
    lstmc.trace(lambda x: kept.append(lstmc.vjp(ops.tanh, x)[1]), X)
    with pytest.raises(lstmc.Error, match="leaked"):
        kept[0](X)
