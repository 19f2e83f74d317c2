"""Models that ONNX Runtime has optimised and saved, and its fused operators written by hand."""

import numpy as np
import onnx
import onnxruntime
import pytest

import lstmc
from lstmc.frontend.onnx.ops import OPERATORS
from tests.frontend.onnx.support import assert_matches_runtime, model_of, normal

LEVELS = onnxruntime.GraphOptimizationLevel
INPUTS = "float[B, 4] m, float[B, 3, 4] x, float[B, 3, 4] z, float[3, B, 4] t, float[B, 4, 3, 3] image"
SCALARS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "root2": 2**0.5, "tiny": 1e-3, "cubic": 0.044715}
WEIGHTS = {
    **{name: np.float32(x) for name, x in (SCALARS | {"slope": (2 / np.pi) ** 0.5, "quick": 1.702}).items()},
    "w": normal(4, 4),
    "v": normal(4),
    "u": normal(5)[1:],
    "k1": normal(3, 3, 3),
    "k2": normal(4, 4, 1, 1),
}
ACTIVATIONS = ["Relu", "Tanh", "Sigmoid", "LeakyRelu<alpha=0.3>", "HardSigmoid<alpha=0.3, beta=0.4>"]
GEMM_ACTIVATIONS = ["Elu<alpha=0.7>", "Selu<gamma=1.5>", "Softplus", "Softsign", "ThresholdedRelu<alpha=0.2>"]

# A name that ends in _ is a pattern's own, and y_ is its result.
GELU = "d_ = Div(a_, root2) e_ = Erf(d_) p_ = Add(e_, one) q_ = Mul(a_, p_) y_ = Mul(q_, half)"
TANH_GELU = """c_ = Pow(a_, three) d_ = Mul(c_, cubic) e_ = Add(a_, d_) f_ = Mul(e_, slope) g_ = Tanh(f_)
    p_ = Add(g_, one) q_ = Mul(a_, half) y_ = Mul(q_, p_)"""
RMS = """s_ = Pow(c_, two) v_ = ReduceMean<axes=[-1]>(s_) e_ = Add(v_, tiny) r_ = Sqrt(e_) n_ = Div(c_, r_)
    g_ = Mul(n_, v)"""
NORM = f"m_ = ReduceMean<axes=[-1]>(a_) c_ = Sub(a_, m_) {RMS} y_ = Add(g_, u)"
PATTERNS = [
    *(
        f"a_ = Gemm<alpha={i + 1}.0, transB=1>(m, w, v) y_ = {f}(a_)"
        for i, f in enumerate(ACTIVATIONS + GEMM_ACTIVATIONS)
    ),
    *(f"a_ = Conv<pads=[{i}, 1]>(x, k1) y_ = {f}(a_)" for i, f in enumerate([*ACTIVATIONS, "HardSwish"])),
    "a_ = Conv<strides=[2]>(x, k1) y_ = Clip(a_, half, two)",
    "a_ = Conv<pads=[0, 3]>(x, k1) s_ = Sigmoid(a_) y_ = Mul(a_, s_)",
    "a_ = Transpose<perm=[0, 2, 1]>(x) p_ = MatMul(a_, z) y_ = Mul(p_, half)",
    "a_ = Transpose<perm=[1, 2, 0]>(t) y_ = MatMul(x, a_)",
    "a_ = Transpose<perm=[1, 0, 2]>(t) c_ = Transpose<perm=[0, 2, 1]>(z) y_ = MatMul(a_, c_)",
    f"a_ = Neg(x) {GELU}",
    f"m_ = MatMul(x, w) a_ = Add(m_, v) {GELU}",
    f"a_ = Neg(z) {TANH_GELU}",
    f"m_ = MatMul(z, w) a_ = Add(m_, u) {TANH_GELU}",
    "a_ = Mul(x, quick) s_ = Sigmoid(a_) y_ = Mul(x, s_)",
    "s_ = Sigmoid(z) y_ = Mul(z, s_)",
    f"a_ = Tanh(x) {NORM}",
    f"a_ = Add(x, z) {NORM}",
    f"c_ = Tanh(z) {RMS} y_ = Neg(g_)",
]
IMAGE = "a_ = Conv(image, k2, v) s_ = Add(a_, image) y_ = Relu(s_)"
BY_HAND = [
    'y_ = com.microsoft.FusedConv<activation="Relu">(image, k2, v, image)',
    "y_ = com.microsoft.FusedConv(image, k2)",
    "y_ = com.microsoft.TransposeMatMul<transA=1, alpha=0.5>(x, z)",
    "y_ = com.microsoft.FusedMatMul<transA=1, transB=1>(v, w)",
    "y_ = com.microsoft.FastGelu(x, v)",
    "y_ = com.microsoft.QuickGelu(x)",
    "n_, , , s_ = com.microsoft.SkipLayerNormalization<epsilon=0.1>(x, z, v, u, v) y_ = Mul(n_, s_)",
    "n_, , , s_ = com.microsoft.SkipSimplifiedLayerNormalization(x, z, v, u) y_ = Mul(n_, s_)",
    "y_ = SimplifiedLayerNormalization<axis=-1, epsilon=0.5>(x, v)",
]


def model_with(patterns, opset=17):
    nodes = " ".join(
        pattern.replace("_ ", f"_{i} ").replace("_,", f"_{i},").replace("_)", f"_{i})")
        for i, pattern in enumerate(patterns)
    )
    outputs = ", ".join(f"y_{index}" for index in range(len(patterns)))
    model = model_of(f"({INPUTS}) => ({outputs}) {{ {nodes} }}", opset, **WEIGHTS)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def saved(model, level, path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level, options.optimized_model_filepath = level, str(path)
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return path


def names(model):
    return {f"{node.domain}.{node.op_type}".lstrip(".") for node in model.graph.node}


@pytest.mark.parametrize("opset", [14, 17])
@pytest.mark.parametrize("level", [LEVELS.ORT_ENABLE_BASIC, LEVELS.ORT_ENABLE_EXTENDED, LEVELS.ORT_ENABLE_ALL])
def test_a_saved_model_gives_what_the_runtime_gives(level, opset, tmp_path):
    model = onnx.load(saved(model_with(PATTERNS, opset), level, tmp_path / "model.onnx"))
    assert_matches_runtime(model, "interpreter", {"B": 1}, {"B": 2})


def test_every_fused_operator_matches_the_runtime(backend, tmp_path):
    optimised = onnx.load(saved(model_with(PATTERNS), LEVELS.ORT_ENABLE_EXTENDED, tmp_path / "model.onnx"))
    by_hand = model_with(BY_HAND)
    for model in optimised, by_hand:
        assert_matches_runtime(model, backend, {"B": 2})
    fused = {name for name, x in OPERATORS.items() if getattr(x.function, "__module__", "").endswith(".fused")}
    assert fused - names(optimised) - names(by_hand) == set()


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("y_ = com.microsoft.nchwc.Conv(image, k2)", "nchwc.Conv .* one CPU.* ORT_ENABLE_EXTENDED"),
        ('y_ = com.microsoft.FusedGemm<activation="Abs">(m, w)', "FusedGemm with activation='Abs'"),
        ("y_ = com.microsoft.FusedGemm(m, w)", "attribute activation is missing"),
        ('y_ = com.microsoft.FusedConv<activation="Clip">(x, k1)', "has 0 values, but its activation takes 2"),
        ('y_ = com.microsoft.FusedConv<auto_pad="ALL">(x, k1)', "auto_pad='ALL'"),
        ("y_ = com.microsoft.FusedConv<speed=1>(x, k1)", "attribute speed"),
        ("y_ = com.microsoft.QuickGelu<alpha=1>(x)", "type other than float"),
        ("y_ = com.microsoft.FusedMatMul(x)", "input right is missing"),
        ("y_ = com.microsoft.FusedMatMul<transA=1>(w, v)", "transposed matrix times a vector"),
        ("y_ = com.microsoft.QuickGelu(x, x)", "takes at most 1"),
        ("n_, y_ = com.microsoft.SkipLayerNormalization(x, z, v)", "only training needs"),
        ("y_ = com.microsoft.Relu(x)", "operator com.microsoft.Relu"),
    ],
)
def test_what_is_refused(pattern, message):
    with pytest.raises(lstmc.Error, match=message):
        lstmc.load(model_with([pattern]))


def test_the_runtimes_own_format_is_named(tmp_path):
    path = saved(model_with([IMAGE]), LEVELS.ORT_ENABLE_BASIC, tmp_path / "model.ort")
    with pytest.raises(lstmc.Error, match="ONNX Runtime's own format"):
        lstmc.load(path.rename(tmp_path / "model.onnx"))
