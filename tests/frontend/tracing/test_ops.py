"""Each expression is run by NumPy itself, by lstmc.ops eagerly, as a traced module, and as native code."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import lstmc
from lstmc import ops

generator = np.random.default_rng(0)
ARRAYS = {
    "x": generator.normal(size=(3, 4, 5)).astype("float32"),
    "m": generator.normal(size=(5, 4)).astype("float32"),
    "v": generator.normal(size=5).astype("float32"),
    "d": generator.normal(size=(4, 5)),
    "i": generator.integers(-9, 10, (4, 5)).astype("int32"),
    "k": np.array([[2, -1], [0, 1]]),
    "u": generator.integers(1, 200, 5).astype("uint8"),
    "p": generator.normal(size=(4, 5)) > 0,
    "odd": np.array([np.nan, np.inf, -np.inf, 0, -1.5], "float32"),
    "n": 2,
    "r": 0.3,
}

EXPRESSIONS = {
    "arithmetic": """
        x + v; 2 - x; x * d; x / 3; 1 / (u + 1); i / i.max(); -x; +x; abs(i); x * r + n; i * r; u + n; i + u; x + i
        x ** 2; x ** 3; abs(x) ** 0.5; abs(x) ** r; 2.0 ** v; i ** 2; i ** 5; i ** 0; i ** n; 2 ** abs(i); v ** -1
        i // 4; i // -4; i % 4; i % -4; i % n; u // 7; x // 0.3; x % 0.3; x % -r; d % 0.1; (d * 0 + 1) % 0.1
        (d * 0 + 1) // 0.1; p + p; p * p; p * r; p + 1; n / 4; n // 3 + 1; r * 2; -n; (n > 1) * r; v % math.inf
        i & 6; i | u; i ^ n; ~i; ~p; p & (d > 0); i << 2; i >> 1; 1 << abs(i); np.float64(2) * x; np.float32(2) * d
        x < v; 0 <= x; i > r; i >= n; i == 3; i != u; p == p; p < (d > 0); u < 300; u > -1; odd == odd; odd != odd
    """,
    "functions": """
        xp.tanh(x); xp.exp(x); xp.expm1(x); xp.log(abs(x)); xp.log1p(abs(x)); xp.log2(abs(d)); xp.log10(abs(d))
        xp.sqrt(abs(i)); xp.sin(x); xp.cos(x); xp.tan(x); xp.sinh(x); xp.cosh(x); xp.sinh(x * 1e-6) * 1e6
        xp.arcsin(x); xp.arccos(x); xp.arctan(x); xp.arcsinh(x); xp.arccosh(x); xp.arctanh(x); xp.arctan2(x, v)
        xp.atan(odd); xp.asinh(odd); xp.acosh(odd); xp.sinh(odd); xp.cosh(odd); xp.atan2(i, n); xp.asin(i); xp.acos(i)
        xp.arctan2(odd[:, None], odd); xp.arctan2(-odd[:, None], -odd); xp.arctan2(-odd[:, None], odd)
        xp.floor(x); xp.ceil(x); xp.trunc(x * 3); xp.round(x * 3); xp.floor(i); xp.sign(odd); xp.sign(i)
        xp.square(x); xp.reciprocal(x); xp.abs(odd); xp.maximum(x, 0); xp.minimum(odd, v); xp.maximum(p, ~p)
        xp.clip(x, -0.5, r); xp.clip(i, None, 2); xp.clip(odd, -1, 1); xp.clip(v, odd, None); x.clip(0, 1)
        xp.where(p, x, 0); xp.where(i, 1.0, d); xp.where(p, 1, 0); xp.logaddexp(x * 50, v); xp.logaddexp(odd, odd)
        xp.isnan(odd); xp.isinf(odd); xp.isfinite(odd); xp.isfinite(i); xp.logical_and(i, d); xp.logical_or(p, 0)
        xp.logical_not(i); xp.logical_xor(p, i); x.astype("int32"); p.astype(np.float32); xp.astype(i, bool)
        xp.round(d, 2); xp.round(d * 50, -1); (i * 7).round(-1); i.round(1); x.astype(float, copy=False); divmod(i, 4)
    """,
    "reductions": """
        xp.sum(x); x.sum(1); xp.sum(x, (0, -1), keepdims=True); p.sum(); u.sum(); i.sum(0); x.sum(()); xp.prod(v)
        xp.sum(x, dtype="float64"); x.mean(); xp.mean(x, -1, keepdims=True); i.mean(0); p.mean(); x.var(-1)
        xp.var(x, 0, ddof=1); xp.std(x, (1, 2), keepdims=True); i.std(); x.max(); xp.max(x, 1); i.min(0); p.max(0)
        odd.max(); p.any(); xp.all(p, 1); xp.any(i, 0, keepdims=True); x.argmax(); xp.argmin(x, 1); odd.argmax()
        xp.argmax(i, keepdims=True); p.argmax(1); xp.cumsum(x, 1); p.cumsum(); x[:, :0].sum(1)
    """,
    "products": """
        x @ m; v @ m; x @ v; v @ v; v @ x.mT; x @ x.mT; d @ m; m @ x; i @ i.T; p @ p.T; x[:, None] @ x.mT
        xp.dot(x, m); xp.dot(x, x.mT); xp.dot(v, 2); xp.outer(v, m); xp.tensordot(x, d); xp.tensordot(v, v, 0)
        xp.tensordot(x, m, ([1, 2], [1, 0])); xp.einsum("tbi,ih->tbh", x, m); xp.einsum("tbi,sbi->bts", x, x)
        xp.einsum("...i,i", x, v); xp.einsum("ba", m); xp.einsum("abc->b", x); xp.einsum("ij,jk,k->i", m, d, v)
        xp.einsum("ii->i", k); xp.einsum("ii", k); xp.einsum("iji,j->ij", x[:2, :, :2], m[0])
        xp.einsum("i,i", v[:1], v)
        xp.einsum("...i,...i", x[:, :1], d); xp.einsum("ij,ij->ij", m[:1], m[:, :1]); xp.einsum("ii->i", p[:, :4])
        xp.einsum("...i,...i->...", x, d); xp.einsum("ij,ij->ij", i, i); np.ones((2, 5), "float32") @ m
    """,
    "shapes": """
        x.reshape(-1, 5); x.reshape((5, -1)); xp.reshape(x, -1); x.ravel(); x.T; x.transpose(1, 0, 2)
        xp.transpose(x, (2, 0, 1)); xp.swapaxes(x, 0, -1); xp.moveaxis(x, 0, -1); xp.moveaxis(x, (0, 1), (2, 0))
        xp.expand_dims(x, (0, -1)); xp.squeeze(v[None, :, None]); x[:, :1].squeeze(1); xp.broadcast_to(v, (2, 5))
        xp.concatenate([x, x * 2], -1); xp.concatenate((d, i)); xp.concatenate([v, m], None); xp.stack([v, v], 1)
        xp.split(x, 2, 1); xp.split(x, [1, 3], axis=-1); xp.unstack(x, axis=1); xp.flip(x); xp.flip(x, 0)
        xp.roll(x, 2, 0); xp.roll(m, -n); xp.repeat(x, 2, 0); xp.repeat(m, 3); xp.tile(x, (2, 1, 1, 2)); xp.tile(m, 2)
        xp.pad(x, 1); xp.pad(m, ((1, 0), (0, 2)), constant_values=7); xp.tril(x); xp.triu(p, 1); list(m)
        xp.zeros_like(x); xp.ones_like(i, "float32"); xp.full_like(x, 2); np.shape(x)[1] + np.ndim(x); x / x.size
        xp.hstack([x, x]); xp.hstack([v, v[0]]); xp.vstack([v, d]); xp.diff(x, axis=0); xp.diff(i, 2); xp.diff(p)
    """,
    "indexing": """
        x[1]; x[-1]; x[:, 1]; x[..., -2]; x[1:]; x[:-1]; x[::-1]; x[::2, 3:0:-2]; x[-2:, -9:9]; x[2:1]
        x[None, 0, ..., None]
        x[0, 1, 2]; x[n]; x[k]; x[:, k]; x[k, k]; x[k, :, k]; x[:, k, [0, 1]]; x[1, :, k]; x[k, ..., 0]; x[[]]
        x[:, k, ..., k]; x[k, None, k]; x[np.int64(1)]; x[:, np.array([True, False, True, True])]; m[np.eye(5, 4) > 0]
        x[x.shape[0] - 1]; x[: x.shape[0] // 2]; xp.take(x, k, 1); xp.take(x, [7, -1]); xp.take(v, n)
        xp.take_along_axis(x, x.argmax(1, keepdims=True), 1); xp.take_along_axis(x, k[None, :1], 2)
    """,
    "creation": """
        xp.zeros(x.shape, x.dtype); xp.zeros(3); xp.ones((x.shape[0], 2), "int32"); xp.full((2,), 1.5); xp.full(3, 1)
        xp.arange(x.shape[0]); xp.arange(x.shape[0], 0, -2); xp.arange(1, 9, 3); xp.arange(0, 1, 0.3); xp.arange(4, 2)
        xp.arange(3, dtype="float32"); xp.eye(x.shape[0]); xp.eye(2, 3, 1, "float32"); xp.asarray([r, n])
        xp.array(v, "float64"); xp.linspace(0, 1, x.shape[0]); xp.linspace(r, 2, 4, False); xp.linspace(1, 5, 1)
        xp.linspace(-3, 4, 5, dtype="int32"); xp.linspace(v[0], 1, 3); xp.linspace(0, 1, 0)
        x / x.shape[0]; 1 / x.shape[0]; x.shape[0] ** -0.5; x.shape[0] % 2; 7 - x.shape[0]; x.shape[0] > 2
    """,
}


def listed(group):
    return [text.strip() for line in EXPRESSIONS[group].splitlines() for text in line.split(";") if text.strip()]


def evaluate(text, xp, arrays):
    with np.errstate(all="ignore"):
        return eval(text, {"xp": xp, "np": np, "math": math, **arrays})


def assert_same(found, expected, text):
    if isinstance(expected, list | tuple):
        assert type(found) is type(expected), text
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, text)
        return
    assert isinstance(found, np.ndarray | np.generic) == isinstance(expected, np.ndarray | np.generic), text
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), text
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-6, err_msg=text)


@pytest.mark.parametrize("group", EXPRESSIONS)
def test_eager_operations_agree_with_numpy(group):
    for text in listed(group):
        assert_same(evaluate(text, ops, ARRAYS), evaluate(text, np, ARRAYS), text)


@pytest.mark.parametrize("group", EXPRESSIONS)
def test_native_code_agrees_with_numpy_at_every_size_of_a_dynamic_axis(group):
    texts = listed(group)
    compiled = lstmc.jit(lambda arrays: [evaluate(text, ops, arrays) for text in texts], dynamic={"arrays.x": {0: "T"}})
    for arrays in (ARRAYS, {**ARRAYS, "x": np.concatenate([ARRAYS["x"], ARRAYS["x"] + 1]), "n": 1, "r": 1.25}):
        for text, found in zip(texts, compiled(arrays), strict=True):
            assert_same(found, evaluate(text, np, arrays), text)


@pytest.mark.parametrize("group", sorted(EXPRESSIONS.keys() - {"creation"}))
def test_numpy_functions_can_be_traced(group):
    for text in listed(group):
        expected = evaluate(text, np, ARRAYS)
        found = lstmc.trace(lambda arrays, text=text: evaluate(text, np, arrays), ARRAYS)(ARRAYS)
        if isinstance(expected, list | tuple):
            assert_same(list(found.values()), list(expected), text)
        else:
            assert_same(found, np.asarray(expected), text)


def test_promotion_is_numpys():
    dtypes = ["bool", "int8", "uint8", "int32", "uint64", "int64", "float16", "float32", "float64"]
    operands = [np.ones(2, dtype) for dtype in dtypes]
    for name in ("add", "divide", "power", "maximum", "floor_divide", "less"):
        for first, second in itertools.product(operands, [*operands, True, 2, 2.0]):
            assert_same(getattr(ops, name)(first, second), getattr(np, name)(first, second), (name, first, second))
    for operand in operands:
        assert ops.sqrt(operand).dtype == np.sqrt(operand).dtype


def test_bfloat16_keeps_its_type_beside_python_numbers():
    x = np.ones(2, ml_dtypes.bfloat16)
    assert ops.multiply(x, 0.5).dtype == x.dtype
    assert ops.add(x, np.ones(2, "float16")).dtype == np.float32


def test_functions_of_python_numbers_do_not_widen_arrays():
    def scaled(x, size):
        return x / ops.sqrt(size) * ops.where(x.sum() > 0, 0.5, 2.0)

    assert scaled(ARRAYS["v"], 4).dtype == lstmc.jit(scaled)(ARRAYS["v"], 4).dtype == np.float32


def test_a_float16_mean_is_accumulated_in_float32():
    assert ops.mean(np.full(100_000, 3, "float16")) == 3


def test_operations_beyond_numpy_agree_with_pytorch():
    torch = pytest.importorskip("torch")
    x = np.array([[-200, -3, 0, 0.5, 200], [1, 2, 3, 4, 5]], "float32")
    for name in ("sigmoid", "relu", "erf"):
        assert_same(getattr(ops, name)(x), getattr(torch, name)(torch.tensor(x)).numpy(), name)
    for name in ("softmax", "log_softmax", "logsumexp"):
        assert_same(getattr(ops, name)(x, -1), getattr(torch, name)(torch.tensor(x), -1).numpy(), name)
    assert_same(ops.softplus(x), torch.nn.functional.softplus(torch.tensor(x)).numpy(), "softplus")


def test_eager_results_are_fresh_arrays():
    x = np.ones((2, 2))
    for result in (ops.asarray(x), ops.reshape(x, 4), ops.broadcast_to(x, (3, 2, 2))):
        assert result.flags.writeable and not np.shares_memory(result, x)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x + m", "do not broadcast"),
        ("x @ x", "inner sizes"),
        ("x[3]", "index 3 is out of range"),
        ("x[-4]", "index -4 is out of range"),
        ("x[0, 0, 0, 0]", "has 3 axes"),
        ("x[..., ...]", "one ellipsis"),
        ("x[k + 1]", "out of range"),
        ("x[0.5]", "must be integers"),
        ("x['a']", "an index must be"),
        ("x[x > 0]", "ops.where"),
        ("x[n:]", "ops.dynamic_slice"),
        ("x[::0]", "zero"),
        ("x.sum(3)", "axis 3"),
        ("x.sum((0, 0))", "twice"),
        ("x.sum('a')", "must be an integer"),
        ("x.sum(n)", "static_argnames"),
        ("x[:0].max()", "empty"),
        ("x.reshape(7, -1)", "cannot be reshaped"),
        ("x.reshape(-1, -1)", "cannot be reshaped"),
        ("x.astype('complex64')", "not supported"),
        ("x + 1j", "real numbers"),
        ("x + None", "real numbers"),
        ("u + 300", "does not fit uint8"),
        ("u + (n - 3)", "does not fit uint8"),
        ("i ** -n", "negative integer power"),
        ("xp.split(x, 2)", "does not split"),
        ("xp.split(x, 0)", "0 parts"),
        ("xp.concatenate([])", "no arrays"),
        ("xp.pad(x, 1, constant_values=(1, 2))", "one constant"),
        ("xp.pad(x, -1)", "negative"),
        ("xp.pad(x, [(1, 1)] * 2)", "pad_width"),
        ("xp.arange(0, 5, 0)", "zero"),
        ("xp.zeros(n)", "static_argnames"),
        ("xp.zeros((10**9, 10**9))", "limit"),
        ("xp.einsum('ii', m)", "differ in size"),
        ("xp.einsum('i', m)", "each axis one label"),
        ("xp.einsum('ij->ii', m)", "repeats a label"),
        ("xp.tensordot(v[:1], v, 1)", "sizes 1 and 5"),
        ("xp.gelu(x, 'erf')", "'none' or 'tanh'"),
        ("x.reshape(-1, order='F')", "keyword argument 'order'"),
        ("x.transpose(dims=0)", "keyword argument 'dims'"),
        ("xp.einsum('ij,jk', m, m)", "sizes 4 and 5"),
        ("np.median(x)", "numpy.median cannot be traced"),
        ("np.add.reduce(x)", "add.reduce"),
        ("np.sum(x, where=True)", "where"),
        ("xp.sum(x, dim=0)", "it takes 'a', 'axis'"),
        ("x.max(0, None, True)", "too many"),
        ("xp.linspace(v, 1)", "two scalars"),
        ("np.asarray(x)", "lstmc.ops"),
        ("np.ones(5).__iadd__(v)", "a = a + x"),
        ("math.exp(r)", "lstmc.ops"),
        ("x.__setitem__(0, 1)", "cannot be assigned"),
    ],
)
def test_misuse_is_refused(text, words):
    with pytest.raises(lstmc.Error) as refusal:
        lstmc.trace(lambda arrays: evaluate(text, ops, arrays), ARRAYS)(ARRAYS)
    assert words in str(refusal.value)


def test_an_error_names_the_users_line():
    with pytest.raises(lstmc.Error, match=r"test_ops.py:\d+: add"):
        ops.add(np.ones(2), np.ones(3))
