import numpy as np
import pytest

import lstmc
from lstmc import ops

XS = np.arange(12, dtype="float32").reshape(4, 3)


@pytest.fixture(params=["eager", "jit"])
def run(request):
    return (lambda f: f) if request.param == "eager" else lstmc.jit


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 4])
def test_running_sum(run, reverse, steps):
    def total(xs, scale):
        return ops.scan(lambda c, x: (c + x * scale, c + x * scale), ops.zeros(3, "float32"), xs, reverse=reverse)

    order = slice(None, None, -1 if reverse else 1)
    last, ys = run(total)(XS[:steps], 2.0)
    np.testing.assert_array_equal(last, 2 * XS[:steps].sum(0), strict=True)
    np.testing.assert_array_equal(ys, 2 * XS[:steps][order].cumsum(0)[order], strict=True)


def test_nested_structures_with_none_and_dicts_in_another_order(run):
    def step(carry, x):
        return {"b": carry["b"] * 2, "none": None, "a": carry["a"] + x["u"][0]}, [None, (x["u"][1], carry["b"])]

    init = {"a": np.zeros(3, "float32"), "b": np.int32(1), "none": None}
    last, ys = run(lambda init, xs: ops.scan(step, init, {"u": (xs, -xs), "v": None}))(init, XS)
    assert list(last) == ["a", "b", "none"] and last["b"] == 16 and last["none"] is None and ys[0] is None
    np.testing.assert_array_equal(last["a"], XS.sum(0))
    np.testing.assert_array_equal(ys[1][0], -XS)
    np.testing.assert_array_equal(ys[1][1], np.array([1, 2, 4, 8], "int32"), strict=True)


def test_a_python_number_in_the_carry_takes_the_type_that_the_step_gives_it(run):
    def step(carry, x):
        total, count, scale = carry
        return (total + x.sum(), count + 1, scale / 2), total

    (total, count, scale), before = run(lambda xs: ops.scan(step, (0, 0, 1), xs))(XS)
    assert (total, total.dtype) == (66, np.float32)
    assert (count, type(count), scale, type(scale)) == (4, int, 1 / 16, float)
    np.testing.assert_array_equal(before, np.array([0, 3, 15, 36], "float32"), strict=True)


def test_a_length_in_place_of_xs(run):
    last, ys = run(lambda x: ops.scan(lambda c, _: (c * 2, None), x, None, length=5))(XS)
    np.testing.assert_array_equal(last, XS * 32)
    assert ys is None


def test_inner_loops_close_over_outer_steps(run):
    def outer(xs, weight):
        def row(carry, x):
            return carry, ops.scan(lambda c, item: (c + item * weight + x[0], None), 0.0, x)[0]

        return ops.scan(row, None, xs)[1]

    np.testing.assert_allclose(run(outer)(XS, np.float32(0.5)), XS.sum(1) * 0.5 + 3 * XS[:, 0])


def test_a_step_that_writes_in_place_changes_no_argument(run):
    def step(carry, x):
        x *= 2
        carry += x
        return carry, carry

    init, xs = np.zeros(3, "float32"), XS.copy()
    _, ys = run(lambda init, xs: ops.scan(step, init, xs))(init, xs)
    np.testing.assert_array_equal(ys, 2 * XS.cumsum(0))
    assert not init.any() and (xs == XS).all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda xs: ops.scan(lambda c, x: c + x, xs[0], xs), "pair"),
        (lambda xs: ops.scan(lambda c, x: ((c, c), x), xs[0], xs), "carry"),
        (lambda xs: ops.scan(lambda c, x: ([*c], x), (xs[0], xs[0]), xs), r"structure \(\*, \*\), not \[\*, \*\]"),
        (lambda xs: ops.scan(lambda c, x: (c + x, x), 0.0, xs), r"returns float32\[3\]"),
        (lambda xs: ops.scan(lambda c, x: (c.astype("float64"), x), xs[0], xs), "starts as float32"),
        (lambda xs: ops.scan(lambda c, x: (None, x), xs[0], xs), "None"),
        (lambda xs: ops.scan(lambda c, x: (c, None), 0, (xs, xs[1:])), "steps: 4, 3"),
        (lambda xs: ops.scan(lambda c, x: (c, None), 0, xs, length=2), "steps: 2, 4"),
        (lambda xs: ops.scan(lambda c, x: (c, None), 0, None), "length"),
        (lambda xs: ops.scan(lambda c, x: (c, None), 0, None, length=-1), "negative"),
        (lambda xs: ops.scan(lambda c, x: (c, None), 0, [1, 2]), "scalar"),
        (lambda xs: ops.scan(0, 0, xs), "function"),
    ],
)
def test_misuse_is_refused(run, call, words):
    with pytest.raises(lstmc.Error, match=words):
        run(call)(XS)


def test_a_bfloat16_product_has_one_type_eagerly_and_compiled():
    w = (np.arange(16).reshape(4, 4) / 16).astype("bfloat16")

    def run(h):
        return h @ w, np.matmul(h, w), ops.matmul(h, w), ops.scan(lambda h, _: (h @ w, None), h, length=2)[0]

    for eager, compiled, dtype in zip(run(w), lstmc.jit(run)(w), ["float32"] * 2 + ["bfloat16"] * 2, strict=True):
        assert eager.dtype == compiled.dtype == dtype
        np.testing.assert_array_equal(eager, compiled)
