"""Quantised operators, against exact integer arithmetic and against ONNX Runtime on what its quantiser writes."""

import itertools
import logging

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import lstmc
from lstmc.frontend.onnx.ops import OPERATORS
from tests.frontend.onnx.support import model_of, normal, runtime_outputs
from tests.frontend.onnx.test_fused import names
from tests.plans import host_plan

BYTES = ["int8", "uint8"]
STEP = np.float32(0.03)


def steps(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(sum(shape)).integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape):
    return np.float32(0.01) + np.abs(normal(*shape)) / 100


def quantised_model(text, opset=21, **weights):
    model = model_of(text, opset, **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def outputs(model, backend, **inputs):
    return list(lstmc.compile(model, backend=backend, threads=1).run(inputs).values())


def product_types(model, **options):
    module = lstmc.compile(model, **options).optimized
    return [str(node.operands[1].dtype) for node in module.walk() if node.op == "matmul"]


def assert_rows_part_by_one_step(found, expected):
    """For tensors in the order computed. A value within rounding of half a step may go either way, but few do.

    Later tensors of such a row have other inputs, so they are not compared.
    """
    alike = np.ones(len(found[0]), bool)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        distance = np.abs(ours.astype(int) - theirs).reshape(len(alike), -1)[alike]
        assert distance.max() <= 1 and distance.mean() <= 0.02
        alike[alike] = ~distance.any(1)
    assert alike.mean() > 0.3


@pytest.mark.parametrize(("left", "right"), list(itertools.product(BYTES, BYTES)))
def test_integer_products_are_exact_at_the_extremes(left, right, backend):
    x, w, x_range, w_range = steps(left, 5, 67), steps(right, 67, 19), np.iinfo(left), np.iinfo(right)
    x[0], x[1], w[:, 0], w[:, 1] = x_range.min, x_range.max, w_range.min, w_range.max
    columns, image, kernel = steps(right, 19), steps(left, 2, 6, 5, 4), steps(right, 6, 6, 3, 2)
    columns[:2] = w_range.max, w_range.min
    model = quantised_model(
        f"""({left}[M, 67] x, {left} p, {left}[B, 6, 5, 4] image) => (plain, centred, padded, grouped, depthwise) {{
            plain = MatMulInteger(x, w)
            centred = MatMulInteger(x, w, p, columns)
            padded = ConvInteger<pads=[1, 0, 2, 1], strides=[2, 1]>(image, kernel, p, channels)
            grouped = ConvInteger<pads=[1, 1, 1, 1], group=2>(image, halves, p, channels)
            depthwise = ConvInteger<pads=[1, 1, 1, 1], group=6>(image, singles, p, channels)
        }}""",
        w=w,
        columns=columns,
        channels=columns[:6],
        kernel=kernel,
        halves=kernel[:, :3],
        singles=kernel[:, :1],
    )
    assert set(product_types(model)) == {"int8"}
    compiled = lstmc.compile(model, backend=backend, threads=1)
    for zero in x_range.min, x_range.max:
        found = compiled.run({"x": x, "p": np.array(zero, left), "image": image})
        np.testing.assert_array_equal(found["plain"], x.astype("int32") @ w, strict=True)
        np.testing.assert_array_equal(found["centred"], (x.astype(int) - zero) @ (w.astype(int) - columns))
        for name, width, pads, stride in (
            ("padded", 6, ((1, 2), (0, 1)), 2),
            ("grouped", 3, 1, 1),
            ("depthwise", 1, 1, 1),
        ):
            padded = np.pad(image.astype(int) - zero, ((0, 0), (0, 0), *np.broadcast_to(pads, (2, 2))))
            patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (2, 3))[:, :, ::stride]
            weights = (kernel[:, :width].astype(int) - columns[:6].reshape(6, 1, 1, 1)).reshape(-1, width, width, 3, 2)
            expected = np.einsum("bgcyxij,gocij->bgoyx", patches.reshape(2, -1, width, *patches.shape[2:]), weights)
            np.testing.assert_array_equal(found[name], expected.reshape(found[name].shape))


@pytest.mark.parametrize(
    ("left", "right", "p", "q"),
    [
        ((7,), (7, 3), (), (3,)),
        ((4, 7), (7,), (), ()),
        ((4, 7), (7, 4), (4,), (4,)),
        ((2, 4, 7), (2, 7, 3), (2, 4, 1), (2, 1, 3)),
        ((2, 1, 4, 7), (3, 7, 5), (1,), ()),
    ],
)
@pytest.mark.parametrize("constants", ["", "pq", "wpq", "xpq"])
def test_operands_broadcast_as_in_numpy_whichever_are_constant(left, right, p, q, constants):
    arrays = {"x": steps("uint8", *left), "w": steps("int8", *right), "p": steps("uint8", *p), "q": steps("int8", *q)}
    inputs = {name: x for name, x in arrays.items() if name not in constants}
    declared = ", ".join(f"{x.dtype}{list(x.shape) or ''} {name}" for name, x in inputs.items())
    model = quantised_model(
        f"({declared}) => (y) {{ y = MatMulInteger(x, w, p, q) }}", **{n: arrays[n] for n in constants}
    )
    x, w, p, q = (array.astype("int32") for array in arrays.values())
    expected = (x - (p[:, None] if p.size > 1 == p.ndim else p)) @ (w - q)
    np.testing.assert_array_equal(outputs(model, "interpreter", **inputs)[0], expected, strict=True)


def test_a_sum_that_would_overflow_is_split(backend):
    depth = 40_001
    model = quantised_model(
        f"(uint8[1, {depth}] x) => (y) {{ a = DequantizeLinear(x, s) b = DequantizeLinear(w, s, q) y = MatMul(a, b) }}",
        w=np.full((depth, 2), [-128, 0], "int8"),
        s=np.float32(1),
        q=np.int8(127),
    )
    assert product_types(model) == ["int8"] * 2
    (y,) = outputs(model, backend, x=np.full((1, depth), 255, "uint8"))
    np.testing.assert_allclose(y, [[-255 * 255 * depth, -255 * 127 * depth]], rtol=2e-7)


@pytest.mark.parametrize("dtype", [*BYTES, "int16", "uint16"])
def test_conversions_round_to_even_and_saturate(dtype, backend):
    x = np.float32([[0.25, 0.75, 1.25, -0.25, -0.75], [1e30, -1e30, np.inf, -np.inf, 0], [63.75, -64.25, 9e3, 1, 2]])
    weights = {"s": np.float32(0.5), "z": np.array(3, dtype), "rows": scales(3), "zeros": steps(dtype, 3)}
    model = quantised_model(
        """(float[3, 5] x) => (a, b, c, d, e, f, g, h) {
            a = QuantizeLinear(x, s, z)
            b = DequantizeLinear(a, s, z)
            c = QuantizeLinear<axis=-2>(x, rows, zeros)
            d = DequantizeLinear<axis=0>(c, rows, zeros)
            e = QuantizeLinear<axis=1, block_size=2>(x, blocks, block_zeros)
            f = DequantizeLinear<axis=1, block_size=2>(e, blocks, block_zeros)
            g = com.microsoft.QuantizeLinear(x, s, z)
            h = com.microsoft.DequantizeLinear(g, s, z)
        }""",
        **weights | {"blocks": scales(3, 3), "block_zeros": steps(dtype, 3, 3)},
    )
    limits, found = np.iinfo(dtype), outputs(model, backend, x=x)
    np.testing.assert_array_equal(found[0], np.clip(np.rint(x * 2) + 3, limits.min, limits.max))
    x = x.clip(-1e5, 1e5)  # ONNX Runtime converts to int32 before it saturates
    for one, other in zip(outputs(model, backend, x=x), runtime_outputs(model, {"x": x}), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def test_dynamic_quantisation_matches_the_runtime(backend):
    model = quantised_model("(float[N] x) => (y, s, z) { y, s, z = DynamicQuantizeLinear(x) }")
    compiled = lstmc.compile(model, backend=backend, threads=1)
    for x in normal(37), np.abs(normal(5)), -np.abs(normal(5)), normal(9) * 1e30, normal(3) * 0:
        for found, expected in zip(compiled.run({"x": x}).values(), runtime_outputs(model, {"x": x}), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


NETWORK = """(float[B, 4, 9, 5] x) => (float[B, 7] y, float[B, 7] z) {
    c = Conv<pads=[1, 1, 1, 1]>(x, kernel, channels)
    r = LeakyRelu<alpha=0.2>(c)
    d = Conv<pads=[1, 0, 1, 0], group=6>(r, depthwise)
    g = Conv<group=2>(d, grouped)
    s = Sigmoid(g)
    m = Mul(s, g)
    j = Concat<axis=1>(m, s)
    a = AveragePool<kernel_shape=[3, 3], pads=[1, 0, 0, 0], count_include_pad=1>(j)
    o = GlobalAveragePool(a)
    f = Flatten(o)
    e = Gemm<transB=1>(f, dense, bias)
    t = MatMul(f, other)
    y = Add(e, t)
    w = Where(mask, e, t)
    z = Softmax(w)
}"""
RECURRENT = """(int64[T, B] ids, int32[B] lengths) => (float[T, 2, B, 7] y, float[2, B, 21] c) {
    x = Gather(table, ids)
    s, h, c = LSTM<hidden_size=21, direction="bidirectional", clip=2.0>(x, w, r, bias, lengths, , , peepholes)
    y = MatMul(s, dense)
}"""
TYPES = {"int8": QuantType.QInt8, "uint8": QuantType.QUInt8}


def network():
    shapes = {"kernel": (6, 4, 3, 3), "channels": (6,), "depthwise": (6, 1, 3, 1), "grouped": (10, 3, 1, 1)}
    shapes |= {"dense": (7, 20), "bias": (7,), "other": (20, 7)}
    return model_of(NETWORK, 17, mask=normal(7) > 0, **{name: normal(*shape) / 3 for name, shape in shapes.items()})


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [{"x": normal(9, 4, 9, 5)}]

    def get_next(self):
        return self.left.pop() if self.left else None


@pytest.fixture
def through(tmp_path):
    """Weights get 7 bits, since without VNNI ONNX Runtime's sums of 8-bit ones saturate."""

    def quantise(tool, model, *arguments, **options):
        del model.opset_import[1:]
        onnx.save(model, tmp_path / "float.onnx")
        tool(tmp_path / "float.onnx", tmp_path / "int8.onnx", *arguments, reduce_range=True, **options)
        return onnx.load(tmp_path / "int8.onnx")

    logging.disable(logging.WARNING)  # its advice on preprocessing
    yield quantise
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
@pytest.mark.parametrize(
    ("activations", "weights", "per_channel", "backend"),
    [("int8", "int8", True, "llvm"), ("uint8", "int8", False, "interpreter"), ("uint8", "uint8", True, "interpreter")],
)
def test_a_statically_quantised_network(through, form, activations, weights, per_channel, backend):
    options = {"activation_type": TYPES[activations], "weight_type": TYPES[weights], "per_channel": per_channel}
    options["extra_options"] = {"ForceQuantizeNoInputCheck": True}
    model = through(quantization.quantize_static, network(), Samples(), quant_format=form, **options)
    if form == QuantFormat.QOperator:
        assert {name for name in OPERATORS if "QLinear" in name or "QGemm" in name} - names(model) == set()
    assert set(product_types(model)) == {"int8"}
    x = normal(40, 4, 9, 5)
    x[0] *= 1e4
    del model.graph.output[:]
    steps = [node.output[0] for node in model.graph.node if node.op_type.startswith("Q")]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in steps)
    assert_rows_part_by_one_step(outputs(model, backend, x=x), runtime_outputs(model, {"x": x}))


@pytest.mark.parametrize(("weights", "per_channel"), [("int8", True), ("uint8", False)])
def test_a_dynamically_quantised_network(through, weights, per_channel, backend):
    shapes = {"table": (11, 13), "w": (2, 84, 13), "r": (2, 84, 21), "bias": (2, 168), "peepholes": (2, 63)}
    source = model_of(RECURRENT, 17, dense=normal(21, 7), **{name: normal(*x) / 3 for name, x in shapes.items()})
    model = through(quantization.quantize_dynamic, source, weight_type=TYPES[weights], per_channel=per_channel)
    assert "com.microsoft.DynamicQuantizeLSTM" in names(model) and set(product_types(model)) == {"int8"}
    inputs = {"ids": np.arange(15).reshape(5, 3) % 11, "lengths": np.int32([5, 2, 4])}
    results = outputs(model, backend, **inputs), runtime_outputs(model, inputs), runtime_outputs(source, inputs)
    for found, theirs, exact in zip(*results, strict=True):
        assert np.std(found - exact) < 1.25 * np.std(theirs - exact)
        np.testing.assert_allclose(found, theirs, atol=0.03 * np.abs(exact).max())


@pytest.mark.parametrize("dtype", BYTES)
def test_a_quantised_lstm_uses_the_files_weights_exactly(dtype, backend):
    """Inputs of 0 and ±1 lose nothing as bytes, so one step equals that of the dequantised weights."""
    w, r, w_zero, r_zero = steps(dtype, 1, 9, 20), steps(dtype, 1, 5, 20), steps(dtype, 1, 20), steps(dtype, 1)
    inputs = {"x": np.sign(normal(1, 3, 9)), "h": np.sign(normal(1, 3, 5))}
    text = "(float[1, 3, 9] x, float[1, 3, 5] h) => (y) {{ y = {}<hidden_size=5>(x, w, r, , , h{}) }}".format
    w_scale, r_scale = scales(1, 20) / 9, scales(1) / 9
    model = quantised_model(
        text("com.microsoft.DynamicQuantizeLSTM", ", , , s, p, t, q"),
        w=w,
        r=r,
        s=w_scale,
        p=w_zero,
        t=r_scale,
        q=r_zero,
    )
    floats = {
        "w": ((w - np.float32(w_zero)) * w_scale).swapaxes(1, 2),
        "r": ((r - np.float32(r_zero)) * r_scale).swapaxes(1, 2),
    }
    (expected,) = runtime_outputs(model_of(text("LSTM", ""), **floats), inputs)
    np.testing.assert_allclose(outputs(model, backend, **inputs)[0], expected, atol=1e-6)


def test_the_fused_products_match_the_runtime(backend):
    weights = {"w": steps("int8", 21, 5) // 2, "t": scales(5), "q": steps("int8", 5) // 4, "bias": normal(5)}
    weights |= {
        "s": STEP,
        "p": np.uint8(100),
        "u": steps("int8", 5, 21) // 2,
        "sums": steps("int16", 5).astype("int32"),
    }
    model = quantised_model(
        """(float[M, 21] x) => (a, b, c, d) {
            a = com.microsoft.DynamicQuantizeMatMul(x, w, t, q, bias)
            k = QuantizeLinear(x, s, p)
            b = com.microsoft.MatMulIntegerToFloat(k, w, s, t, p, q, bias)
            j = Transpose(k)
            c = com.microsoft.QGemm<alpha=0.7, transA=1, transB=1>(j, s, p, u, t, q, sums)
            d = com.microsoft.DynamicQuantizeMatMul(x, w, s)
        }""",
        **weights,
    )
    assert set(product_types(model)) == {"int8"}
    x = normal(3, 21)
    for found, expected in zip(outputs(model, backend, x=x), runtime_outputs(model, {"x": x}), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True)


QDQ = "k = QuantizeLinear(x, s, p) a = DequantizeLinear(k, s, p)"
USES = {
    "a product": (f"{QDQ} b = DequantizeLinear(w, t, q) y = MatMul(a, b)", "int8"),
    "on the left": (f"{QDQ} b = DequantizeLinear<axis=0>(w, t, q) y = Gemm<transB=1>(b, a)", "int8"),
    "quantised in the graph": (
        f"{QDQ} v = QuantizeLinear(f, t, q) b = DequantizeLinear(v, t, q) y = MatMul(a, b)",
        "int8",
    ),
    "in a loop": (
        """b = DequantizeLinear(w, t, q)
        y = Scan<num_scan_inputs=1, body=step (float[256] row) => (float[256] z) {
            k = QuantizeLinear(row, s, p) a = DequantizeLinear(k, s, p) z = MatMul(a, b)
        }>(x)""",
        "int8",
    ),
    "scales along the sum": (f"{QDQ} b = DequantizeLinear<axis=0>(w, t, q) y = MatMul(a, b)", "float32"),
    "weights only": ("b = DequantizeLinear(w, t, q) y = MatMul(x, b)", "float32"),
    "blocks": ("b = DequantizeLinear<axis=0, block_size=88>(w, blocks) y = MatMul(x, b)", "float32"),
    "an RNN": (
        """b = DequantizeLinear<axis=0>(w, t, q) c = Unsqueeze(b, first) a = Unsqueeze(x, first)
        d = Transpose<perm=[1, 0, 2]>(a) y = RNN<hidden_size=256>(d, c, c)""",
        "float32",
    ),
    "a table": ("b = DequantizeLinear<axis=0>(w, t, q) i = ArgMax<axis=1>(x) y = Gather(b, i)", None),
}


@pytest.mark.parametrize("use", USES)
def test_weights_stay_at_one_byte(use):
    nodes, product = USES[use]
    weights = {
        "w": steps("uint8", 256, 256),
        "f": normal(256, 256) / 20,
        "t": scales(256) / 50,
        "q": steps("uint8", 256),
    }
    weights |= {"s": STEP, "p": np.uint8(120), "blocks": scales(3, 256) / 50, "first": [0]}
    model, x = quantised_model(f"(float[M, 256] x) => (y) {{ {nodes} }}", **weights), normal(3, 256)
    compiled = lstmc.compile(model, threads=1)
    assert 256**2 <= host_plan(compiled.optimized, 1).weights.size < 1.15 * 256**2
    assert set(product_types(model)) == ({product} if product else set())
    np.testing.assert_allclose(compiled.run({"x": x})["y"], runtime_outputs(model, {"x": x})[0], atol=2e-5)
    for precision in "float16", "int8":
        assert host_plan(lstmc.compile(model, precision=precision).optimized, 1).weights.size < 2.3 * 256**2


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = QuantizeLinear(x, three)", r"float32\[3\], but must be one value, or a vector .* axis 1"),
        ("y = QuantizeLinear<block_size=3>(x, three)", "has 2 blocks along axis 1"),
        ("y = QuantizeLinear<output_dtype=3>(x, s, p)", "output_dtype is int8, but the zero point is uint8"),
        ("y = QuantizeLinear<output_dtype=22>(x, s)", "int4, which is not supported"),
        ("y = DequantizeLinear(w, s, p)", "integers of one type"),
        ("y = com.microsoft.QLinearSigmoid(x, s, p, s, p)", "integers of one type"),
        ("y = com.microsoft.QLinearSigmoid(w, s)", "y_scale is missing"),
        ("y = com.microsoft.QLinearConcat<axis=0>(s, p, w, s)", "three inputs"),
        ("y = com.microsoft.QLinearGlobalAveragePool<channels_last=1>(w, s, p, s, p)", "channels_last=1"),
        ("y = MatMulInteger(w, w, w)", "varies along the summed axis"),
        ("y = com.microsoft.DynamicQuantizeLSTM(x, w, w, , , , , , s, p, s, p)", "with three axes"),
    ],
)
def test_a_misfit_is_refused_with_its_cause(nodes, message):
    weights = {"w": steps("int8", 4, 4), "s": STEP, "p": np.uint8(1), "three": scales(3)}
    with pytest.raises(lstmc.Error, match=message):
        lstmc.load(quantised_model(f"(float[2, 4] x) => (y) {{ {nodes} }}", **weights))


SCALE_SHAPES = [(), (1,), (3,), (1, 3), (3, 1), (3, 3), (3, 1, 1)]


@pytest.mark.parametrize(("first", "second"), list(itertools.product(SCALE_SHAPES, repeat=2)), ids=str)
def test_the_scales_of_a_fused_product_come_in_either_order(first, second):
    x, weights = steps("uint8", 3, 3, 5), {"w": steps("int8", 5, 3) // 2, "s": scales(*first), "t": 2 * scales(*second)}

    def model(rest):
        text = f"(uint8[3, 3, 5] x) => (y) {{ y = com.microsoft.MatMulIntegerToFloat(x, w, s, t{rest}) }}"
        return quantised_model(text, bias=normal(3), **weights)

    by_column = sorted(shape for shape in (first, second) if np.prod(shape) > 1) in ([], [(3,)], [(1, 3)])
    for each in [model(""), *[model(", , , bias")] * by_column]:
        np.testing.assert_allclose(outputs(each, "interpreter", x=x), runtime_outputs(each, {"x": x}), 1e-5, 1e-5)
    if not by_column:
        with pytest.raises(lstmc.Error, match="scales the bias too"):
            lstmc.load(model(", , , bias"))


@pytest.mark.parametrize(
    "padding", ["pads=[0, 0, 0, 0]", "pads=[1, 0, 0, 1]", 'auto_pad="VALID"', 'auto_pad="SAME_LOWER"']
)
@pytest.mark.parametrize(("ceil", "counted"), list(itertools.product([0, 1], repeat=2)))
def test_a_quantised_average_treats_a_partial_window_as_the_runtime_does(padding, ceil, counted):
    settings = f"kernel_shape=[2, 3], strides=[2, 2], {padding}, ceil_mode={ceil}, count_include_pad={counted}"
    text = f"(uint8[1, 2, 5, 6] x) => (y) {{ y = com.microsoft.QLinearAveragePool<{settings}>(x, s, z, t, z) }}"
    model, x = quantised_model(text, s=STEP, t=np.float32(0.0317), z=np.uint8(9)), steps("uint8", 1, 2, 5, 6)
    np.testing.assert_array_equal(outputs(model, "interpreter", x=x), runtime_outputs(model, {"x": x}))


def test_a_quantised_softmax_has_a_whole_number_of_steps():
    text = "(uint8[20, 3] x) => (y) { y = com.microsoft.QLinearSoftmax<opset=13>(x, s, z, t, z) }"
    model, x = quantised_model(text, s=STEP, t=np.float32(1 / 99.9), z=np.uint8(0)), steps("uint8", 20, 3)
    np.testing.assert_array_equal(outputs(model, "interpreter", x=x), runtime_outputs(model, {"x": x}))


@pytest.mark.parametrize(("dtype", "zero"), [("int8", 0), ("int8", -100), ("uint8", 0), ("uint8", 255)])
def test_a_product_with_one_column_is_on_integers_too(dtype, zero, backend):
    x, w = steps("uint8", 5, 67), steps(dtype, 67, 1)
    model = model_of("(uint8[M, 67] x) => (y) { y = MatMulInteger(x, w, , q) }", w=w, q=np.array(zero, dtype))
    compiled = lstmc.compile(model, backend=backend)
    np.testing.assert_array_equal(compiled.run({"x": x})["y"], x.astype(int) @ (w.astype(int) - zero))
    assert {node.operands[0].dtype.name for node in compiled.module.walk() if node.op.name == "matmul"} == {"int8"}
