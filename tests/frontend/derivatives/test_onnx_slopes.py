"""The gradient of every ONNX operator. An operator with no entry here fails the first test."""

import re

import numpy as np
import pytest

import lstmc
from lstmc.frontend.onnx.ops import OPERATORS
from lstmc.frontend.onnx.registry import NEWEST_OPSET
from tests.frontend.derivatives import slopes
from tests.frontend.onnx.support import model_of

torch = pytest.importorskip("torch")
F = torch.nn.functional


def clipped(x, low, high):
    return torch.where(x < low, low, torch.where(x > high, high, x))


NAMED_AS_IN_PYTORCH = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg Reciprocal Relu Round
    Sigmoid Sign Sin Sinh Sqrt Tan Tanh
"""
# Attributes are float32, so these have few enough digits to be exact.
ELEMENTWISE = {
    **{f"{name}(x)": getattr(torch, name.lower()) for name in NAMED_AS_IN_PYTORCH.split()},
    "Add(x, z)": lambda x, z: x + z,
    "Sub(x, z)": lambda x, z: x - z,
    "Mul(x, z)": lambda x, z: x * z,
    "Div(x, z)": lambda x, z: x / z,
    "Pow(x, z)": lambda x, z: x**z,
    "n = CastLike(three, x) y = Pow(x, n)": lambda x: x**3,
    "Mod(x, z)": lambda x, z: x % z,
    "Mod<fmod=1>(x, z)": lambda x, z: torch.fmod(x, z),
    "Max(x, z)": lambda x, z: torch.maximum(x, z),
    "Min(x, z)": lambda x, z: torch.minimum(x, z),
    "Sum(x, z, x)": lambda x, z: x + z + x,
    "Mean(x, z)": lambda x, z: (x + z) / 2,
    "c = Less(x, z) y = Where(c, x, z)": lambda x, z: torch.where(x < z, x, z),
    "low = CastLike(minus, x) high = CastLike(three, x) y = Clip(x, low, high)": lambda x: clipped(x, -1, 3),
    "Cast<to=11>(x)": lambda x: x * 1,
    "CastLike(x, x)": lambda x: x * 1,
    "PRelu(x, z)": lambda x, z: F.prelu(x[None], z)[0],
    "LeakyRelu<alpha=0.25>(x)": lambda x: F.leaky_relu(x, 0.25),
    "ThresholdedRelu(x)": lambda x: F.threshold(x, 1, 0),
    "Elu<alpha=0.5>(x)": lambda x: F.elu(x, 0.5),
    "Selu<alpha=1.5, gamma=1.25>(x)": lambda x: 1.25 * F.elu(x, 1.5),
    "Celu<alpha=2.0>(x)": lambda x: F.celu(x, 2),
    "HardSigmoid<alpha=0.5>(x)": lambda x: clipped(x / 2 + 0.5, 0, 1),
    "HardSwish(x)": lambda x: x * clipped(x / 6 + 0.5, 0, 1),
    "Shrink<bias=0.5>(x)": F.softshrink,
    "Softplus(x)": lambda x: -F.logsigmoid(-x),
    "Softsign(x)": F.softsign,
    "Mish(x)": F.mish,
    "Swish(x)": F.silu,
    "SwiGLU(x, z)": lambda x, z: F.silu(x) * z,
    "Gelu(x)": F.gelu,
    'Gelu<approximate="tanh">(x)': lambda x: F.gelu(x, approximate="tanh"),
    "GeGLU(x, z)": lambda x, z: F.gelu(x) * z,
    "s = Sigmoid(x) y = Log(s)": F.logsigmoid,
    "com.microsoft.Gelu(x)": F.gelu,
    "com.microsoft.BiasGelu(x, z)": lambda x, z: F.gelu(x + z),
    "com.microsoft.FastGelu(x, z)": lambda x, z: F.gelu(x + z, approximate="tanh"),
    "com.microsoft.QuickGelu<alpha=1.75>(x)": lambda x: x * torch.sigmoid(1.75 * x),
}

SHAPES = {
    **dict.fromkeys(("x", "z"), (2, 3, 4)),
    **dict.fromkeys(("image", "other"), (1, 4, 2, 2)),
    "m": (4, 4),
    "v": (4,),
    "c": (3,),
    "w": (3, 3, 2),
    "taps": (3, 1, 2),
    "signal": (1, 8, 1),
    "theta": (2, 2, 3),
    "stack": (2, 4, 4),
    "s": (),
    "pair": (2,),
    "column": (4, 1),
    "half": (2, 3, 2),
    **{f"w{gates}": (1, gates * 2, 4) for gates in (1, 3, 4)},
    **{f"r{gates}": (1, gates * 2, 2) for gates in (1, 3, 4)},
}
CONSTANTS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "three": 3,
    "four": 4,
    "minus": -1,
    "yes": True,
    "mask": [True, False, True],
    "first": [0],
    "last": [-1],
    "twos": [2],
    "picks": [1, 0, 1],
    "rows": [[1], [0], [3], [2]],
    "cells": [[0, 1]] * 3,
    "labels": [0, 3, 3, 1],
    "groups": [[0], [1], [1], [0]],
    "pads": [0, 1, 2, 0, 2, 1],
    "larger": [2, 4, 4, 4],
    "grid": [2, 1, 2, 3],
    "repeats": [1, 2, 2],
    "crop": [2, 5, 2],
    "spans": [2, 1, 2],
    "scales": np.float32([1, 1, 2, 1.5]),
    "lengths": np.int32([2, 1, 0]),
}
OTHERS = """
    ReduceSum(x, last); ReduceProd(x, last); ReduceMax(x, last); ReduceMin(x); ReduceMean(x, first); ReduceL1(x, last)
    ReduceL2(x, last); ReduceSumSquare(x); ReduceLogSum(x, last); ReduceLogSumExp(x, last); CumSum<reverse=1>(x, one)
    CumProd<exclusive=1>(x, one); LogCumSumExp<axis=1>(x); Softmax(x); LogSoftmax<axis=1>(x)
    p = Softmax(x) y = Log(p); NegativeLogLikelihoodLoss(m, labels); SoftmaxCrossEntropyLoss(m, labels)
    MatMul(x, m); Gemm<alpha=0.5, transB=1>(m, m, v); Einsum<equation="...i,ii->...i">(x, m)
    GroupedMatMul(m, stack, groups); Attention<is_causal=1>(image, other, image)
    RotaryEmbedding<num_heads=1>(x, half, half)
    LinearAttention<q_num_heads=1, kv_num_heads=1, update_rule="linear">(x, z, x); CausalConvWithState(x, taps, c)
    Conv<pads=[1, 0]>(x, w, c); ConvTranspose<strides=[2]>(x, w); AffineGrid(theta, grid)
    MaxPool<kernel_shape=[2]>(x); AveragePool<kernel_shape=[3], pads=[1, 1]>(x); LpPool<kernel_shape=[2]>(x)
    GlobalMaxPool(x); GlobalAveragePool(x); GlobalLpPool<p=3>(x); LRN<size=3>(x); LpNormalization(x)
    u = Mul(c, c) y = BatchNormalization<epsilon=0.1>(x, c, c, c, u); InstanceNormalization(x, c, c)
    BatchNormalization<training_mode=1>(x, c, c, c, c); GroupNormalization<num_groups=2>(image, v, v)
    LayerNormalization(x, v, v); RMSNormalization(x, v); MeanVarianceNormalization<axes=[2], epsilon=0.1>(x)
    Identity(x); Dropout(x); Reshape(x, last); Flatten(x); Squeeze(image, first); Unsqueeze(x, last); Transpose(x)
    Expand(v, larger); Concat<axis=1>(x, z); y, rest = Split<num_outputs=2>(x); Slice(x, last, first, twos, last)
    Tile(x, repeats); Pad(x, pads, s); Pad<mode="reflect">(x, pads); Trilu(m); CenterCropPad(x, crop)
    DepthToSpace<blocksize=2>(image); SpaceToDepth<blocksize=2>(image); OneHot(picks, three, pair)
    Resize<mode="cubic">(image, , scales); Resize(image, , scales); Upsample<mode="linear">(image, scales)
    Compress<axis=1>(x, mask)
    Gather(x, picks); GatherElements<axis=1>(m, rows); GatherND(m, cells); ReverseSequence(x, spans)
    ScatterElements<axis=1>(m, rows, column); ScatterND(m, rows, m)
    Scatter<axis=1>(m, rows, column); ScatterND<reduction="add">(m, cells, c)
    top, places = TopK(x, twos) y = ReduceSum(top, last); DFT(signal); STFT(signal, two, v)
    LSTM<hidden_size=2>(x, w4, r4, , lengths); GRU<hidden_size=2>(x, w3, r3); RNN<direction="reverse">(x, w1, r1)
    q = SequenceConstruct(x, z) y = SequenceAt(q, one); q = SplitToSequence(x) y = ConcatFromSequence<axis=1>(q)
    e = SequenceEmpty<dtype=11>() q = SequenceInsert(e, x) y = SequenceAt(q, zero)
    q = SequenceConstruct(x, z) r = SequenceErase(q, zero) y = SequenceAt(r, zero)
    o = Optional(x) y = OptionalGetElement(o)
    com.microsoft.FusedGemm<activation="Softplus">(m, m, v); com.microsoft.FusedConv<activation="Relu">(x, w, c)
    com.microsoft.FusedMatMul<transB=1, alpha=0.5>(x, z); com.microsoft.TransposeMatMul<transA=1>(x, z)
    SimplifiedLayerNormalization(x, v); com.microsoft.SkipLayerNormalization<epsilon=0.1>(x, z, v, v, v)
    com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, z, v, v)
"""
OTHERS = [text.strip() for text in re.split("[;\n]", OTHERS) if text.strip()]
OTHERS += [
    """low = CastLike(minus, s) limit = Add(low, low) go = Less(limit, s)
        y = If(go) <then_branch = a () => (p) { p = Mul(v, v) }, else_branch = b () => (q) { q = Sin(v) }>""",
    """final, y = Scan(v, m) <num_scan_inputs=1, body = step (double[4] h, double[4] row) => (next, copy) {
        a = Add(h, row) next = Tanh(a) copy = Mul(h, row) }>""",
    """y = Loop(three, yes, v) <body = step (int64 i, bool on, double[4] h) => (bool on, double[4] next) {
        row = Gather(m, i) a = Mul(h, row) next = Tanh(a) }>""",
]
OLDER_OPSETS = {"Upsample": 9, "Scatter": 10}
# Their definitions take the root of zero there.
JUMPS = {"LpNormalization": ["zeros", "zeros and ones"], "MeanVarianceNormalization": ["zeros", "ones", "minus ones"]}
# ONNX defines them with steps in float32.
COARSE = {"CausalConvWithState", "LinearAttention"}

# Their results are not floats, or are constant between jumps, or do not depend on the values of floats.
NOT_DIFFERENTIABLE = """
    And Or Xor Not BitwiseAnd BitwiseOr BitwiseXor BitwiseNot BitShift Equal Greater GreaterOrEqual Less LessOrEqual
    IsNaN IsInf ArgMax ArgMin Hardmax Constant ConstantOfShape Shape Size Range EyeLike SequenceLength
    NonZero OptionalHasElement BlackmanWindow HammingWindow HannWindow
"""


def operators_in(text):
    return {name for name in re.findall(r"[\w.]+(?=[<(])", text) if name in OPERATORS}


def loaded(text, shapes, dtype):
    words = set(re.findall(r"\w+", text))
    inputs = ", ".join(f"{dtype}{list(shape) or ''} {name}" for name, shape in shapes.items())
    opset = min(OLDER_OPSETS.get(name, NEWEST_OPSET) for name in operators_in(text))
    nodes = text if re.search(r"\by\b", text) else f"y = {text}"
    model = model_of(f"({inputs}) => (y) {{ {nodes} }}", opset, **{k: x for k, x in CONSTANTS.items() if k in words})
    model.opset_import.add(domain="com.microsoft", version=1)
    return lstmc.load(model)


def slopes_of(text, operands):
    shapes = {name: x.shape for name, x in zip("xz", operands, strict=False)}
    return slopes.slopes_of(loaded(text, shapes, "float" if operands[0].dtype == "float32" else "double"), operands)


def test_every_operator_has_an_entry():
    listed = set(NOT_DIFFERENTIABLE.split()).union(*map(operators_in, [*ELEMENTWISE, *OTHERS]))
    quantised = {name for name in OPERATORS if re.search("QLinear|QGemm|[Qq]uantize|Integer", name)}
    assert listed ^ (OPERATORS.keys() - quantised) == set()


@pytest.mark.parametrize("text", ELEMENTWISE)
def test_elementwise_in_float64(text):
    operands = slopes.grid(ELEMENTWISE[text], "float64")
    slopes.assert_slopes_are_pytorchs(text, slopes_of(text, operands), ELEMENTWISE[text], operands)


def test_elementwise_in_native_float32():
    grids = [slopes.grid(twin, "float32") for twin in ELEMENTWISE.values()]
    found = lstmc.jit(lambda grids: list(map(slopes_of, ELEMENTWISE, grids)))(grids)
    for (text, twin), gradients, operands in zip(ELEMENTWISE.items(), found, grids, strict=True):
        slopes.assert_slopes_are_pytorchs(text, gradients, twin, operands)


@pytest.mark.parametrize("text", OTHERS, ids=lambda text: "-".join(sorted(operators_in(text))))
def test_others(text):
    shapes = {name: SHAPES[name] for name in re.findall(r"\w+", text) if name in SHAPES}
    module, names = loaded(text, shapes, "double"), operators_in(text)
    jumps = [filling for name in names for filling in JUMPS.get(name, ())]
    step = 1e-3 if names & COARSE else 1e-6
    slopes.assert_slopes_are_differences(lambda inputs: module(**inputs), shapes, jumps_at=jumps, step=step)


# Each step takes w * sqrt(h) - 1, and the loop stops once that is negative, so the next root would be NaN.
STOPS_BEFORE_A_NAN = """(float x, float w) => (y)
    <bool yes = {1}, int64 five = {5}, float one = {1}, float zero = {0}> {
    y = Loop(five, yes, x) <body = step (int64 i, bool on, float h) => (bool go, float next) {
        root = Sqrt(h) scaled = Mul(root, w) next = Sub(scaled, one) go = Greater(next, zero) }>
}"""
AVOIDS_A_NAN = """(float x, float w) => (y) <float zero = {0}> {
    positive = Greater(x, zero)
    y = If(positive) <then_branch = a () => (p) { root = Sqrt(x) p = Mul(root, w) },
        else_branch = b () => (q) { q = Mul(x, w) }>
}"""


@pytest.mark.parametrize(
    ("text", "x", "twin"),
    [
        (STOPS_BEFORE_A_NAN, 2.25, lambda x, w: w * (w * x.sqrt() - 1).sqrt() - 1),
        (AVOIDS_A_NAN, -4, lambda x, w: x * w),
    ],
    ids=["Loop", "If"],
)
def test_a_nan_in_what_should_not_run_stays_out_of_the_gradients(text, x, twin, backend):
    module, inputs = lstmc.load(model_of(text)), np.float32([x, 1])
    gradient = lstmc.trace(lstmc.grad(lambda inputs: module(*inputs)), inputs)
    (found,) = lstmc.compile(gradient, backend=backend).run({"inputs": inputs}).values()
    right = torch.func.grad(lambda inputs: twin(*inputs))(torch.tensor(inputs))
    np.testing.assert_allclose(found, right, rtol=1e-6)
