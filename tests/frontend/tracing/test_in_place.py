"""`+=` and its kin, and Python's integers: a compiled function gives what Python and NumPy give, or is refused."""

import copy

import numpy as np
import pytest

import lstmc
from lstmc import ops

X = np.arange(12, dtype="float32").reshape(3, 4)


def function(statements):
    scope = {"np": np, "ops": ops, "lstmc": lstmc}
    exec("def f(x, d):\n    " + statements.replace("; ", "\n    "), scope)
    return scope["f"]


def arguments():
    return X.copy(), {"w": X + 1, "s": np.array(2, "float32")}


@pytest.mark.parametrize(
    "statements",
    [
        "x += 1; return x",
        "x *= 2; x -= d['w']; return ops.tanh(x)",
        "h = x * 0; for row in x: h += row; return h",
        "x += np.float64([1, 2, 3, 4]); return x",
        "for k in d: d[k] -= 0.5; return d",
        "h = x.copy(); h += 1; return h, x",
        "h = ops.asarray(x); h += 1; return h, x",
        "h = x.flatten(); h += 1; return h, x",
        "h = x[[0, 2]]; h += 1; return h, x",
        "h = x.T.reshape(-1); h += 1; return h, x",
        "g = x * 2; i, f = g[:, :1], g[:, 1:2]; f += 1; return i * f + g[:, 2:]",
        "i, f = np.split(x * 2, 2, 1); f += 1; return i * f",
        "s = t = x.sum(); s += 1; return s, t",
        "s = x[0, 0]; x += 1; return s, x",
        "return lstmc.jit(lambda h: h.__iadd__(1))(x), x",
        "return ops.scan(lambda h, row: (h.__iadd__(row), row.sum()), x[0], x)[0], x",
    ],
)
def test_an_update_that_no_other_name_sees_gives_numpys_result(statements):
    f, given = function(statements), arguments()
    before = copy.deepcopy(given)
    found, expected = lstmc.jit(f)(*given), f(*arguments())
    for ours, numpys in zip(*(lstmc.frontend.tracing.trees.flatten(y)[0] for y in (found, expected)), strict=True):
        np.testing.assert_allclose(ours, numpys, rtol=1e-5, strict=True)
    np.testing.assert_equal(given, before)


@pytest.mark.parametrize(
    "statements",
    [
        "for w in d.values(): w -= 0.1; return d",
        "for w in d.values(): w -= 0.1; return x",
        "s = d['s']; s -= 0.1; return d",
        "d['w'] -= 0.1; return d['w'].sum()",
        "x -= 0.1",
        "for w in d.values(): w -= 0.1; return w.sum()",
        "h = d['w']; h += x; return h * 2",
        "g = {'a': x[0] * 0}; return ops.scan(lambda _, row: (None, g['a'].__iadd__(row)), None, x)",
        "g = x * 2; z = np.broadcast_to(g, (2, 3, 4)); g += 1; return z",
        "h = c = x * 0; h += 1; return h, c",
        "h, ys = x * 0, []; for _ in range(3): h += x; ys.append(h); h += 1; return ys",
        "g = x * 2; for row in g: row -= 1; return g",
        "g = x * 2; first = g[0]; g += 1; return first",
        "g = x * 2; flat = g.reshape(-1); flat += 1; return g.T",
        "g = x * 2; a, b = np.split(g, 2, 1); a += 1; return g",
        "g = x * 2; a = g[: g.shape[0] - 1]; a += 1; return g[1]",
        "g = x * 2; a = g[0]; a += 1; return g[0, 0]",
    ],
)
def test_an_update_that_another_name_would_see_is_refused(statements):
    with pytest.raises(lstmc.Error, match="in place"):
        lstmc.jit(function(statements))(*arguments())


def test_views_by_a_dynamic_size():
    f = function("g = (x * 2).reshape(x.shape[0], 2, 2); a = g[:, 0]; a += 1; return a * g[:, 1]")
    np.testing.assert_array_equal(lstmc.jit(f, dynamic={"x": {0: "T"}})(*arguments()), f(*arguments()))
    f = function("g = x * 2; a = g[: g.shape[0] - 1]; a += 1; return g[1]")
    with pytest.raises(lstmc.Error, match="in place"):
        lstmc.jit(f, dynamic={"x": {0: "T"}})(*arguments())


@pytest.mark.parametrize(
    "text",
    ["k * k", "k**2", "k << 30", "(k << 22) + (k << 22)", "-(k << 22) - (k << 22) - 1", "-(-k << 23)", "k * k * 0.5"],
)
def test_python_integers_are_exact_or_refused(text):
    f = eval(f"lambda k: {text}")
    compiled = lstmc.jit(f)
    for k in (0, -7, 2**31 + 1):
        assert compiled(k) == f(k)
    with pytest.raises(lstmc.Error, match="does not fit in 64 bits"):
        compiled(2**40)


def test_the_largest_python_integers_fit():
    assert lstmc.jit(lambda k: (k - 1 + 1, -k - 1))(2**63 - 1) == (2**63 - 1, -(2**63))


@pytest.mark.parametrize(
    "f",
    [
        lambda k: ops.scan(lambda i, _: (i + 1, None), k, length=3)[0],
        lambda k: ops.scan(lambda i, _: (k, i + 2), 0, length=2)[1][1],
        lambda k: lstmc.vmap(lambda x: x * (k + 2))(np.ones(1))[0],
        lambda k: lstmc.grad(lambda x: x * (k + 2))(1.0),
    ],
)
def test_adding_a_little_is_checked_unless_it_only_counts(f):
    assert lstmc.jit(f)(5) == f(5)
    with pytest.raises(lstmc.Error, match="does not fit in 64 bits"):
        lstmc.jit(f)(2**63 - 2)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_remainder_of_floats_is_exact_for_every_quotient(dtype):
    info, size = np.finfo(dtype), np.dtype(dtype).itemsize
    edges = np.array([0, 1, -3, 0.1, info.max, info.tiny, info.smallest_subnormal * 3, np.inf, np.nan], dtype)
    x = np.concatenate([edges, np.frombuffer(np.random.default_rng(0).bytes(100 * size), dtype)])[:, None]
    with np.errstate(all="ignore"):
        expected = np.divmod(x, x.T)
    quotient, remainder = lstmc.jit(divmod)(x, x.T)
    np.testing.assert_array_equal(remainder, expected[1])
    np.testing.assert_allclose(quotient, expected[0], rtol=2 * info.eps)


def test_a_counter_puts_no_check_in_its_loop():
    module = lstmc.trace(lambda x: ops.scan(lambda i, row: (i + 1, row * i), 0, x), X)
    assert not module.main.can_fail


@pytest.mark.parametrize("text", ["(k * 6364136223846793005 + 1) % 2**31", "(k * k ^ 5) & 0xFFFFFFFF"])
def test_a_hash_that_keeps_only_low_bits_is_exact(text):
    f = eval(f"lambda k: {text}")
    assert [lstmc.jit(f)(k) for k in (-7, 2**40)] == [f(-7), f(2**40)]


@pytest.mark.parametrize(("text", "k"), [("5 // k", 0), ("5 % k", 0), ("1 << k", -1), ("k // -1", -(2**63) + 0)])
def test_what_python_integers_cannot_do_in_64_bits_is_refused(text, k):
    with pytest.raises(lstmc.Error):
        lstmc.jit(eval(f"lambda k: {text}"))(k)


def test_the_gradient_of_a_float16_maximum_is_shared_among_many_ties():
    assert lstmc.grad(ops.max)(np.ones(70_000, "float16"))[0] == np.float16(1 / 70_000)
