"""Each operator that is not recurrent, against LiteRT."""

import numpy as np
import pytest

import lstmc
from lstmc.frontend.tflite import ops  # noqa: F401
from lstmc.frontend.tflite.table import OPERATORS
from tests.frontend.tflite import models
from tests.frontend.tflite.files import Graph, assert_as_litert, schema

# Inputs are a float input's shape as a tuple, a constant, or a function of the graph. Then come the result's types.
X, ROW, IMAGE = (2, 3, 4), (4,), (2, 6, 5, 3)
UNARY = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND"
UNARY += " SIGN SIN SQUARE TANH ZEROS_LIKE"
WINDOW = {"table": "Pool2D", "stride_w": 2, "stride_h": 1, "filter_width": 2, "filter_height": 3}


def positive(g):
    return g.op("EXP", [g.input(X)])


def flags(*shape):
    return lambda g: g.input(shape, "bool")


def indices(*shape):
    return lambda g: g.input(shape, "int32")


def case(kind, *inputs, types=("float32",), **options):
    return pytest.param(kind, inputs, types, options, id=kind)


def sliced(begin, end, strides, **masks):
    return case("STRIDED_SLICE", X, begin, end, strides, table="StridedSlice", **masks)


CASES = [
    *(case(kind, X) for kind in UNARY.split()),
    *(case(kind, positive) for kind in ("LOG", "RSQRT", "SQRT")),
    *(case(kind, positive, ROW) for kind in ("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "POW")),
    *(case(kind, X, ROW) for kind in ("PRELU", "SQUARED_DIFFERENCE")),
    *(case(kind, X, ROW, table=kind.title(), fused_activation_function=2) for kind in ("ADD", "DIV", "MUL", "SUB")),
    *(
        case(kind, indices(9), indices(9), types=["bool"])
        for kind in ("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL")
    ),
    *(case(kind, flags(9), flags(9), types=["bool"]) for kind in ("LOGICAL_AND", "LOGICAL_OR")),
    *(case(kind, X, [-1, 0, 2], table="Reducer") for kind in ("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")),
    *(case(kind, flags(9, 2), 1, types=["bool"], table="Reducer") for kind in ("REDUCE_ALL", "REDUCE_ANY")),
    *(case(f"ARG_{x.upper()}", X, [1], types=["int32"], table=f"Arg{x}", output_type=2) for x in ("Max", "Min")),
    *(case(f"{x}_POOL_2D", IMAGE, padding=n, **WINDOW) for x in ("AVERAGE", "MAX") for n in (0, 1)),
    *(case("MIRROR_PAD", X, [[0, 1], [2, 0], [1, 3]], table="MirrorPad", mode=mode) for mode in (0, 1)),
    *(case("GELU", X, table="Gelu", approximate=approximate) for approximate in (False, True)),
    case("ADD_N", X, X, X),
    case("BATCH_MATMUL", X, (1, 5, 3), table="BatchMatMul", adj_x=True, adj_y=True),
    case("BATCH_MATMUL", X, lambda g: g.weights(4, 5, dtype="int8"), table="BatchMatMul"),
    case("BATCH_TO_SPACE_ND", (12, 2, 3, 2), [3, 2], [[1, 0], [0, 2]]),
    case("BROADCAST_TO", ROW, [3, 4]),
    case("CAST", positive, types=["int32"]),
    case("CONCATENATION", X, (2, 1, 4), table="Concatenation", axis=-2),
    case("CUMSUM", X, 1, table="Cumsum", exclusive=True, reverse=True),
    case("DEQUANTIZE", np.float16([0.1, -3])),
    case("DYNAMIC_UPDATE_SLICE", X, (2, 2, 4), [5, 2, -1]),
    case("EMBEDDING_LOOKUP", indices(5), lambda g: g.weights(3, 4, dtype="int8", axis=0)),
    case("EXPAND_DIMS", X, -1),
    case("FILL", [2, 3], ()),
    case("GATHER", X, indices(5, 2), table="Gather", axis=-2),
    case("GATHER", X, indices(2, 5), table="Gather", axis=1, batch_dims=1),
    case("L2_NORMALIZATION", X, table="L2Norm"),
    case("LEAKY_RELU", X, table="LeakyRelu", alpha=0.3),
    case("LOGICAL_NOT", flags(9), types=["bool"]),
    case("ONE_HOT", indices(2, 3), 4, 2.0, -1.0, table="OneHot", axis=1),
    case("PACK", X, X, table="Pack", values_count=2, axis=-2),
    case("PAD", X, [[0, 1], [2, 0], [1, 3]]),
    case("PADV2", X, [[0, 1], [2, 0], [1, 3]], 7.0),
    case("RANGE", 9, 1, -3, types=["int32"]),
    case("RESHAPE", X, [4, -1]),
    case("RESHAPE", X, table="Reshape", new_shape=[-1, 2]),
    case("REVERSE_SEQUENCE", X, [3, 1, 0, 2], table="ReverseSequence", seq_dim=1, batch_dim=2),
    case("REVERSE_V2", X, [1]),
    case("SELECT", flags(2), X, X),
    case("SELECT_V2", flags(4), X, ROW),
    case("SHAPE", (-1, 4), types=["int32"], table="Shape", out_type=2),
    case("SLICE", X, [1, 0, 1], [1, -1, 2]),
    case("SLICE", X, indices(3), [1, 2, -1]),
    case("SOFTMAX", X, table="Softmax", beta=0.7),
    case("SPACE_TO_BATCH_ND", IMAGE, [2, 3], [[1, 1], [0, 1]]),
    case("SPLIT", -1, X, types=["float32"] * 2, table="Split", num_splits=2),
    case("SPLIT_V", X, [-1, 1], 2, types=["float32"] * 2, table="SplitV", num_splits=2),
    case("SQUEEZE", (1, 3, 1), table="Squeeze"),
    case("SQUEEZE", (1, 3, 1), table="Squeeze", squeeze_dims=[-1]),
    case("SUM", X, 1, table="Reducer", keep_dims=True),
    case("TILE", X, [2, 1, 3]),
    case("TRANSPOSE", X, [2, 0, 1]),
    case("UNPACK", X, types=["float32"] * 3, table="Unpack", num=3, axis=1),
    sliced([0, -1, 9], [0, 0, -9], [1, 1, -2], begin_mask=1, end_mask=1, shrink_axis_mask=2),
    sliced([0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsis_mask=1, new_axis_mask=2),
    sliced([1, 1, 1], [1, 2, 2], [1, 1, 1], offset=True),
]


def single(kind, inputs, types, options):
    g = Graph()
    tensors = [x(g) if callable(x) else g.input(x) if isinstance(x, tuple) else g.constant(x) for x in inputs]
    return g.returning(g.op(kind, tensors, [g.tensor((), x) for x in types], **options))


@pytest.mark.parametrize(("kind", "inputs", "types", "options"), CASES)
def test_an_operator(kind, inputs, types, options, tmp_path):
    assert_as_litert(single(kind, inputs, types, options), tmp_path)


STRIDES = {"stride_w": 2, "stride_h": 3}
DILATED = {"stride_w": 1, "stride_h": 1, "dilation_h_factor": 2, "padding": 1, "fused_activation_function": 3}
PRODUCTS = [
    ("CONV_2D", STRIDES),
    ("CONV_2D", STRIDES | {"one_scale": True}),
    ("CONV_2D", DILATED | {"groups": 2}),
    ("DEPTHWISE_CONV_2D", STRIDES | {"depth_multiplier": 2}),
    ("DEPTHWISE_CONV_2D", DILATED | {"depth_multiplier": 2}),
    ("TRANSPOSE_CONV", STRIDES | {"shape": [2, 21, 11, 8]}),
    ("TRANSPOSE_CONV", {"stride_w": 3, "stride_h": 2, "shape": [2, 15, 18, 8], "padding": 1}),
    ("TRANSPOSE_CONV", {"stride_w": 1, "stride_h": 2, "shape": [2, 13, 6, 8], "fused_activation_function": 1}),
    ("FULLY_CONNECTED", {"keep_num_dims": True, "asymmetric_quantize_inputs": True}),
    ("FULLY_CONNECTED", {"fused_activation_function": 1}),
]


@pytest.mark.parametrize(("kind", "options"), PRODUCTS)
@pytest.mark.parametrize("dtype", ["float32", "int8", "integer"])
def test_a_product(dtype, kind, options, tmp_path):
    assert_as_litert(models.convolution(kind, dtype, **options), tmp_path, steps=1)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_integers_are_requantised_where_scales_differ_and_padded_with_their_zero_point(dtype, tmp_path):
    g = Graph()

    def result(scale, zero):
        steps = (scale / 256, 0) if dtype == "int16" else (scale, zero + 128 * (dtype == "uint8"))
        return [g.tensor((), dtype, steps)]

    x, y = (g.op("QUANTIZE", [g.input(X)], result(*steps)) for steps in ((0.03, 5), (0.02, -9)))
    total = g.op("PAD", [g.op("ADD", [x, y], result(0.05, 3), "Add"), g.constant([[1, 0]] * 3)], result(0.05, 3))
    again = y if dtype == "uint8" else g.op("QUANTIZE", [y], result(0.03, 5))
    joined = g.op("CONCATENATION", [x, again], result(0.03, 5), "Concatenation")
    assert_as_litert(g.returning(total, joined), tmp_path, steps=1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: models.convolution("CONV_2D", "int8", one_scale=True, **STRIDES),
        lambda: models.convolution("FULLY_CONNECTED", "int8", one_scale=True),
        lambda: models.lstm("int8", peepholes=True),
        lambda: models.svdf("int8"),
        lambda: single("EMBEDDING_LOOKUP", [indices(5), lambda g: g.weights(3, 4, dtype="int8")], ["float32"], {}),
    ],
)
def test_old_files_call_their_signed_weights_uint8(make, tmp_path):
    graph = make()
    for tensor in (tensor for tensor in graph.table.tensors if tensor.type == schema.TensorType.INT8):
        tensor.type = schema.TensorType.UINT8
    assert_as_litert(graph, tmp_path)


def test_an_index_out_of_range_fails_the_call(tmp_path):
    g = Graph()
    module = lstmc.load(g.returning(g.op("GATHER", [g.weights(3), g.input((), "int32")])).save(tmp_path))
    for index in (-1, 3):
        with pytest.raises(lstmc.Error, match="index is out of range"):
            module(np.int32(index))


def test_each_operator_is_compared_here_or_with_its_own_kind():
    elsewhere = {kind for kind in OPERATORS if any(word in kind for word in ("LSTM", "RNN", "SVDF", "VAR", "CALL"))}
    elsewhere |= {"IF", "WHILE", "QUANTIZE", "STABLEHLO_COMPOSITE", *(x for x in OPERATORS if "TensorList" in x)}
    assert {*(x.id for x in CASES), *(kind for kind, _ in PRODUCTS), *elsewhere} == OPERATORS.keys()
