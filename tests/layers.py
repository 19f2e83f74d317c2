"""One ONNX recurrent layer with random weights, and ONNX Runtime's answer for it."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def recurrent_layer(op="LSTM", *, steps="T", batch="B", features=5, hidden=7, state=False, lengths=False, **attributes):
    """Inputs x, and optionally lengths, h and c; outputs y, h_n and c_n."""
    rng = np.random.default_rng(0)
    directions, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[op] * hidden
    shapes = {"W": (directions, rows, features), "R": (directions, rows, hidden), "bias": (directions, 2 * rows)}
    weights = [
        numpy_helper.from_array((rng.uniform(-1, 1, shape) / hidden**0.5).astype("float32"), name)
        for name, shape in shapes.items()
    ]
    states = ["h", "c"][: 1 + (op == "LSTM")]
    leading = [batch, steps] if attributes.get("layout") else [steps, batch]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [*leading, features])]
    if lengths:
        inputs.append(helper.make_tensor_value_info("lengths", TensorProto.INT32, [batch]))
    if state:
        inputs += [helper.make_tensor_value_info(n, TensorProto.FLOAT, [directions, batch, hidden]) for n in states]
    outputs = ["y", *(f"{name}_n" for name in states)]
    operands = ["x", *shapes, "lengths" if lengths else "", *(states if state else [])]
    node = helper.make_node(op, operands, outputs, "layer", hidden_size=hidden, **attributes)
    declared = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph([node], "layer", inputs, declared, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)


def random_floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def onnx_runtime(model, inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession(model.SerializeToString())
    return dict(zip((output.name for output in model.graph.output), session.run(None, inputs), strict=True))


def assert_close(actual, expected, *, rtol=1e-4, atol=1e-5):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=rtol, atol=atol, err_msg=name, strict=True)


def assert_identical(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, err_msg=name, strict=True)
