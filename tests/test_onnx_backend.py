import re
from collections import defaultdict

import numpy as np
import onnx
import pytest

import lstmc
from lstmc.frontend.onnx.ops import OPERATORS
from tests.frontend.onnx.node_suite import node_cases, run_case
from tests.frontend.onnx.support import model_of, normal

# The node suite has no test of these that takes and gives tensors, in a supported opset.
UNTESTED = re.compile("Sequence(At|Construct|Empty|Erase|Insert|Length)|ConcatFromSequence|SplitToSequence|Optional")


def test_a_node_test_of_every_operator_passes(backend):
    """The first of each operator that is not refused; on the interpreter, which is quick, the first three."""
    passed, wanted = defaultdict(int), 3 if backend == "interpreter" else 1
    for case in node_cases():
        (node, *others) = case.model.graph.node
        if not others and node.op_type in OPERATORS and passed[node.op_type] < wanted:
            try:
                run_case(case, backend)
            except lstmc.Error:
                continue
            except AssertionError as error:
                raise AssertionError(case.name) from error
            passed[node.op_type] += 1
    standard = [name for name, operator in OPERATORS.items() if operator.standard]
    assert [name for name in standard if not passed[name] and not UNTESTED.fullmatch(name)] == []


def test_every_recurrent_node_test_passes(backend):
    cases = [case for case in node_cases() if case.model.graph.node[0].op_type in ("LSTM", "GRU", "RNN")]
    assert len(cases) >= 18
    for case in cases:
        run_case(case, backend)


def test_a_shape_input_is_bound_anew_when_it_changes():
    prepared = lstmc.onnx_backend.prepare(model_of("(float[6] x, int64[2] s) => (y) { y = Reshape(x, s) }"))
    x = normal(6)
    for shape in (2, 3), (6, 1), (2, 3):
        assert np.array_equal(prepared.run([x, np.array(shape)])["y"], x.reshape(shape))
    assert prepared.run({"s": [3, 2], "x": x})[0].shape == (3, 2)


def test_run_node():
    (y,) = lstmc.onnx_backend.run_node(onnx.helper.make_node("Sub", ["a", "b"], ["y"]), [np.int32([5]), np.int32([7])])
    assert (y.dtype, y.tolist()) == (np.int32, [-2])


def test_what_the_backend_refuses():
    backend, model = lstmc.onnx_backend, model_of("(float[2] x) => (y) { y = Relu(x) }")
    assert backend.is_compatible(model)
    assert not backend.is_compatible(model_of("(float[2] x) => (y) { y = Det(x) }"))
    assert not backend.supports_device("CUDA")
    with pytest.raises(lstmc.Error, match="not on 'CUDA'"):
        backend.prepare(model, "CUDA")
    with pytest.raises(lstmc.Error, match="unexpected keyword argument 'fast'"):
        backend.prepare(model, fast=True)
    with pytest.raises(lstmc.Error, match="2 inputs are given"):
        backend.run_model(model, [normal(2), normal(2)])


@pytest.mark.parametrize("name", ["center_crop_pad_crop", "onehot_without_axis", "range_float_type_positive_delta"])
def test_inputs_that_give_sizes_with_no_bound_are_bound(name):
    cases = [case for case in node_cases() if case.name in (f"test_{name}", f"test_{name}_expanded")]
    assert cases
    for case in cases:
        run_case(case, "llvm")
