"""Small ONNX models from text, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import lstmc
from lstmc.ir.shapes import dims


def model_of(text, opset=20, **weights):
    """`text` is a graph without its name, such as "(float[T] x) => (y) { y = Relu(x) }", then any functions."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> graph {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def normal(*shape):
    return np.random.default_rng(len(shape) + sum(shape)).standard_normal(shape).astype(np.float32)


def runtime_outputs(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_matches_runtime(model, backend, *calls):
    """One compilation serves all the calls. Each maps symbols to sizes, and may give inputs by name too."""
    compiled = lstmc.compile(model, backend=backend, threads=1)
    for call in calls or [{}]:
        inputs = {
            name: np.asarray(call[name], type.dtype)
            if name in call
            else normal(*(dims.evaluate(size, call) for size in type.shape)).astype(type.dtype)
            for name, type in compiled.inputs.items()
        }
        for found, expected in zip(compiled.run(inputs).values(), runtime_outputs(model, inputs), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True, err_msg=str(call))
    return compiled
