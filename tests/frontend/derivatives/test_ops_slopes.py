"""The gradient of every function of lstmc.ops. A function with no entry here fails the first test."""

import re

import numpy as np
import pytest

import lstmc
from lstmc import ops
from tests.frontend.derivatives import slopes

torch = pytest.importorskip("torch")
F = torch.nn.functional

NAMED_AS_IN_PYTORCH = """
    absolute arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh erf exp expm1 floor log log10 log1p log2
    negative positive reciprocal relu round sigmoid sign sin sinh sqrt square tan tanh trunc
    erfc erfinv lgamma
"""
ELEMENTWISE = {
    **{f"{name}(x)": getattr(torch, name) for name in NAMED_AS_IN_PYTORCH.split()},
    **{
        f"{name}(x, y)": (lambda twin: lambda x, y: twin(x, y))(getattr(torch, name))
        for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "logaddexp", "arctan2")
    },
    "power(x, y)": lambda x, y: x**y,
    **{f"power(x, {n})": (lambda power: lambda x: x**power)(n) for n in (-1, 0, 0.5, 1, 2, 3, 4, 5)},
    "remainder(x, y)": lambda x, y: x % y,
    "floor_divide(x, y)": lambda x, y: (x / y).floor(),
    "clip(x, -1, 3)": lambda x: torch.where(x < -1, -1, torch.where(x > 3, 3, x)),
    "clip(x, y)": lambda x, y: torch.where(x < y, y, x),
    "where(x > 0, x, y)": lambda x, y: torch.where(x > 0, x, y),
    "softplus(x)": lambda x: -F.logsigmoid(-x),
    "log_sigmoid(x)": F.logsigmoid,
    "log(sigmoid(x))": F.logsigmoid,
    "log(1 - sigmoid(x))": lambda x: F.logsigmoid(-x),
    # Near zero, PyTorch's own derivative has only nine digits.
    "digamma(x)": lambda x: torch.digamma(x + 16) - sum(1 / (x + k) for k in range(16)),
    "silu(x)": F.silu,
    "gelu(x)": F.gelu,
    "gelu(x, 'tanh')": lambda x: F.gelu(x, approximate="tanh"),
    "stop_gradient(x) + 2 * x": lambda x: x.detach() + 2 * x,
    "astype(x, 'float64')": lambda x: x * 1,
}

SHAPES = {"x": (2, 3, 4), "m": (4, 4), "v": (4,), "s": (), "w": (3, 3, 2), "image": (1, 2, 4, 4), "k": (2, 2, 2, 2)}
OTHERS = """
    sum(x, 1); prod(x, -1); mean(x, (0, 2)); var(x, -1, ddof=1); std(x, -1); max(x, 1); min(x); cumsum(x, 1); diff(x, 2)
    cumprod(x, 1); cummax(x + np.arange(4) / 7, -1); logcumsumexp(x, 1)
    softmax(x); log_softmax(x, 1); logsumexp(x, -1); log(softmax(x)); log(sum(exp(x), -1)); layer_norm(x, 4, v, v)
    matmul(x, m); dot(v, m); outer(v, m); tensordot(x, m, 1); einsum('ii->i', m); einsum('...i,ij,j', x[..., :1], m, v)
    reshape(x, -1); ravel(x); transpose(x); swapaxes(x, 0, 1); moveaxis(x, 0, -1); expand_dims(x, 1); squeeze(x[:1])
    broadcast_to(v, (2, 4)); flip(x, 1); roll(x, 1, -1); repeat(x, 2, 1); tile(v, (2, 2)); tril(m); triu(m, 1)
    pad(x, 1, constant_values=s); pad(v, 5, 'reflect'); pad(v, 5, 'edge'); pad(v, 5, 'wrap'); pad(v, 5, 'symmetric')
    concatenate([v, v]); stack([v, v], 1); hstack([m, m]); vstack([m, v]); split(x, 2, -1); [*unstack(x)]
    take(x, [0, -1, 0], 1); take_along_axis(m, np.array([[1, 1, 0]]), 1); asarray([s, s]); full((2,), s)
    full_like(m, s); linspace(s, v[0], 3); scan(lambda h, row: (tanh(h * row + v), h), v, m)[1]
    conv1d(x, w, padding=1); conv2d(image, k, v[:2], 2); conv_transpose1d(x, w, stride=2); conv_transpose2d(image, k)
    max_pool1d(x, 2); max_pool2d(image, 3, 1, 1); avg_pool1d(x, 3, 2, 1); avg_pool2d(image, 2)
    sort(x + np.arange(4) / 7); top_k(x + np.arange(4) / 7, 2)[0]
    dynamic_slice(m, (argmax(m[0] * 0), 1), (2, 2)); cond(s > 9, sin, lambda v: v * v, v)
    asarray(m).at[[1, 1], 2].add(s); rfft(x); irfft(w); stft(m, 4, 2, window=v); istft(stft(m, 4, 2), 4, 2)
"""
OTHERS = [text.strip() for text in re.split("[;\n]", OTHERS) if text.strip()]

# Their results are not floats, or do not depend on the values of floats.
NOT_DIFFERENTIABLE = """
    all any argmax argmin equal not_equal less less_equal greater greater_equal isfinite isinf isnan
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
    argsort while_loop arange eye one_hot ones ones_like zeros zeros_like
"""

FUNCTIONS = {name: getattr(module, name) for module in (ops, ops.fft) for name in module.__all__}


def evaluate(text, **arrays):
    return eval(text, {"np": np, **FUNCTIONS, **arrays})


def slopes_of(text, operands):
    return slopes.slopes_of(lambda x, y=None: evaluate(text, x=x, y=y), operands)


def test_every_function_has_an_entry():
    names = [re.search(r"\w+", text)[0] for text in [*ELEMENTWISE, *OTHERS]] + NOT_DIFFERENTIABLE.split()
    listed = {FUNCTIONS[name] for name in names}
    assert [name for name, function in FUNCTIONS.items() if callable(function) and function not in listed] == []


@pytest.mark.parametrize("text", ELEMENTWISE)
def test_elementwise_in_float64(text):
    operands = slopes.grid(ELEMENTWISE[text], "float64")
    slopes.assert_slopes_are_pytorchs(text, slopes_of(text, operands), ELEMENTWISE[text], operands)


def test_elementwise_in_native_float32():
    grids = [slopes.grid(twin, "float32") for twin in ELEMENTWISE.values()]
    found = lstmc.jit(lambda grids: list(map(slopes_of, ELEMENTWISE, grids)))(grids)
    for (text, twin), gradients, operands in zip(ELEMENTWISE.items(), found, grids, strict=True):
        slopes.assert_slopes_are_pytorchs(text, gradients, twin, operands)


@pytest.mark.parametrize("text", OTHERS)
def test_others(text):
    shapes = {name: SHAPES[name] for name in re.findall(r"\w+", text) if name in SHAPES}
    slopes.assert_slopes_are_differences(lambda arrays: evaluate(text, **arrays), shapes)


@pytest.mark.parametrize(
    ("text", "right"),
    [("softplus(x)", 0.25), ("log_sigmoid(x)", -0.25), ("logaddexp(x, 0)", 0.25), ("cosh(x)", 1), ("arccos(x)", 0)],
)
def test_second_derivatives_where_branches_meet(text, right):
    assert lstmc.grad(lstmc.grad(lambda x: evaluate(text, x=x)))(np.float64(0)) == pytest.approx(right)
