"""What only Keras 2 saves. The descriptions are written as it writes them, and `.ci/keras` checks real ones."""

import json

import h5py
import numpy as np
import pytest

import lstmc
from tests.frontend.keras.support import L, assert_close, keras, predicted, randomised, results, sample

X = ["x", 0, 0]
ALL = {"start": None, "stop": None, "step": None}


def layer(kind, name, node, **config):
    return {"class_name": kind, "name": name, "config": {"trainable": True, **config}, "inbound_nodes": [node]}


def operation(function, name, node):
    kind = "SlicingOpLambda" if function.endswith("getitem") else "TFOpLambda"
    return layer(kind, name, node, function=function, dtype="float32")


def loaded(folder, *layers, weights=()):
    first = {"class_name": "InputLayer", "name": "x", "config": {"batch_input_shape": [None, None, 3]}}
    config = {"layers": [first, *layers], "input_layers": [X], "output_layers": [["y", 0, 0]]}
    with h5py.File(folder / "m.h5", "w") as file:
        file.attrs.update(keras_version="2.15.0", model_config=json.dumps({"class_name": "Model", "config": config}))
        group = file.create_group("model_weights/y")
        group.update(dict(weights))
        group.attrs["weight_names"] = [name for name, _ in weights]
    return lstmc.load(folder / "m.h5")


def test_constants_and_sizes_as_operands(tmp_path):
    module = loaded(
        tmp_path,
        operation("compat.v1.shape", "shape", [*X, {"name": None, "out_type": "int32"}]),
        operation("__operators__.getitem", "steps", ["shape", 0, 0, {"slice_spec": 1}]),
        operation("math.subtract", "fewer", ["steps", 0, 0, {"y": 1}]),
        operation("__operators__.getitem", "cut", [*X, {"slice_spec": [ALL, ALL | {"stop": ["fewer", 0, 0]}]}]),
        operation("math.subtract", "turned", ["_CONSTANT_VALUE", -1, [1.0, 2.0, 3.0], {"y": ["cut", 0, 0]}]),
        operation("concat", "joined", [["turned", 0, 0, {"axis": 1}], [*X, {"axis": 1}]]),
        operation("math.reduce_mean", "y", ["joined", 0, 0, {"axis": [2]}]),
    )
    x = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("float32")
    assert_close(results(module, [x]), [np.concatenate([[1, 2, 3] - x[:, :-1], x], 1).mean(2)])


@pytest.mark.parametrize(
    ("function", "keywords", "words"),
    [
        ("signal.rfft", {}, "calls tf.signal.rfft, which is not supported.*layers={'y': function}"),
        ("compat.v1.where", {"x": X, "y": X}, "calls tf.compat.v1.where"),
        ("linalg.matmul", {"b": X, "adjoint_b": True}, "adjoint_b"),
    ],
)
def test_an_operation_is_honoured_or_refused(function, keywords, words, tmp_path):
    with pytest.raises(lstmc.Error, match=words):
        loaded(tmp_path, operation(function, "y", [*X, keywords]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_cudnn_gru(tmp_path):
    model = randomised(keras.Sequential([keras.Input((None, 3)), L.GRU(4, return_sequences=True, go_backwards=True)]))
    *kernels, bias = model.get_weights()
    stored = [np.hstack([gate.T.reshape(gate.shape) for gate in np.hsplit(kernel, 3)]) for kernel in kernels]
    weights = list(zip(("kernel", "recurrent_kernel", "bias"), [*stored, bias.ravel()], strict=True))
    config = {"units": 4, "return_sequences": True, "go_backwards": True, "recurrent_initializer": "orthogonal"}
    module, arrays = loaded(tmp_path, layer("CuDNNGRU", "y", [[*X, {}]], **config), weights=weights), sample(model)
    assert_close(results(module, arrays), predicted(model, arrays))
