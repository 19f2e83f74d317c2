"""Inputs, options, and what is said about a model that cannot be imported."""

import numpy as np
import onnx
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.frontend.onnx import summarize, unsupported
from tests.frontend.onnx.operator_table import PAGE, current_page
from tests.frontend.onnx.support import model_of, normal

LINEAR = "(float[?, ?] x, float[B, 2] z) => (float[7, 7] y) { p = MatMul(x, w) y = Add(p, z) }"
LACKING = """(float[B, 1, ?] x) => (float[B] y) {
    [a] p = Det(x)
    [b] q = Det(p)
    [c] r = com.microsoft.MatMulNBits(q, w)
    [d] s = local.Mine(r)
    [e] t = Relu<slope=2>(s)
    [f] y = Resize<antialias=1>(t)
}"""


def linear():
    return model_of(LINEAR, w=normal(3, 2))


def test_sizes_are_unified_by_use_and_declared_output_shapes_are_not_trusted():
    module = lstmc.load(linear())
    assert [type.shape for type in (*module.inputs.values(), module.outputs["y"])] == [("B", 3), ("B", 2), ("B", 2)]


def test_any_text_can_name_a_size():
    model = model_of("(float[1, 1, 1, 1, 1, 1] x) => (y) { y = Relu(x) }")
    names = ["batch size", "batch_size", "?", "?", "2*été", "batch size"]
    for size, name in zip(model.graph.input[0].type.tensor_type.shape.dim, names, strict=True):
        size.dim_param = name
    shape = lstmc.load(model).inputs["x"].shape
    assert shape[0] == shape[5]
    assert len(set(shape)) == 5


def test_shapes_and_constants_narrow_every_input_that_shares_a_size():
    assert lstmc.load(linear(), shapes={"x": ("N", 3)}).inputs["z"].shape == ("N", 2)
    assert lstmc.load(linear(), constants={"z": normal(5, 2)}).inputs == {"x": lstmc.TensorType((5, 3))}


def test_an_unnamed_size_follows_a_batch_of_one_unless_it_is_given_a_name():
    model = model_of("(float[?, 2] x, float[?, 2] state) => (y) { y = Add(x, state) }")
    assert lstmc.load(model, shapes={"x": (1, 2)}).inputs["state"].shape == (1, 2)
    assert lstmc.load(model, shapes={"x": (1, 2), "state": ("B", 2)}).outputs["y"].shape == ("B", 2)


def test_a_trainable_initializer_becomes_an_input():
    inputs = {"x": normal(4, 3), "z": normal(4, 2), "w": np.ones((3, 2), np.float32)}
    found = interpret(lstmc.load(linear(), trainable=["w"]), inputs)["y"]
    np.testing.assert_allclose(found, inputs["x"] @ inputs["w"] + inputs["z"], rtol=1e-5)


def test_an_input_with_an_initializer_is_a_constant_that_can_be_replaced():
    model = model_of("(float[1] x, float[1] w) => (y) { y = Add(x, w) }", w=np.float32([1]))
    assert interpret(lstmc.load(model), {"x": [1]})["y"] == 2
    assert interpret(lstmc.load(model, constants={"w": 5}), {"x": [1]})["y"] == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"X": (1, 3)}}, "did you mean 'x'"),
        ({"shapes": {"z": ("B", 3)}}, r"given the shape \[B, 3\], but the model takes \[B, 2\]"),
        ({"shapes": {"z": ("B", "H")}}, "cannot change"),
        ({"shapes": {"x": (3,)}}, "given the shape"),
        ({"shapes": {"x": (1, 4)}}, "MatMul node 'p'.*inner sizes 4 and 3"),
        ({"constants": {"z": "text"}}, "the constant 'z'"),
        ({"trainable": ["W"]}, "did you mean 'w'"),
    ],
)
def test_a_wrong_option_is_explained(options, message):
    with pytest.raises(lstmc.Error, match=message):
        lstmc.load(linear(), **options)


def test_an_input_without_a_shape_asks_for_one():
    model = model_of("(float[] x) => (y) { y = Relu(x) }")
    with pytest.raises(lstmc.Error, match="--shape x="):
        lstmc.load(model)
    assert lstmc.load(model, shapes={"x": ("T", 2)}).outputs["y"].shape == ("T", 2)


def test_a_shape_from_an_input_asks_for_a_constant():
    model = model_of("(float[6] x, int64[2] s) => (y) { t = Abs(s) y = Reshape(x, t) }")
    with pytest.raises(lstmc.Error, match=r"Reshape node 'y': the shape .* input 's'.* --constant s=VALUE"):
        lstmc.load(model)
    assert lstmc.load(model, constants={"s": [-2, 3]}).outputs["y"].shape == (2, 3)


def test_a_size_times_an_inexact_float_asks_for_a_shape():
    text = """(float[T] x) => (y) <float tenth = {0.1}> {
        s = Shape(x) f = Cast<to=1>(s) p = Mul(f, tenth) n = Cast<to=7>(p) y = ConstantOfShape(n)
    }"""
    with pytest.raises(lstmc.Error, match="--shape 'x=<T>'"):
        lstmc.load(model_of(text))
    assert lstmc.load(model_of(text), shapes={"x": (30,)}).outputs["y"].shape == (3,)


def test_one_error_lists_everything_unsupported():
    model = model_of(LACKING, w=normal(2, 3))
    assert unsupported(model) == [
        "the operator Det, at nodes 'a', 'b'",
        "the quantised operator com.microsoft.MatMulNBits, at node 'c'",
        "the operator local.Mine, at node 'd'",
        "the attribute slope of Relu, at node 'e'",
        "Resize with antialias=1, at node 'f'",
    ]
    with pytest.raises(lstmc.Error) as raised:
        lstmc.load(model)
    assert all(line in str(raised.value) for line in unsupported(model))


def test_an_unsupported_node_that_nothing_needs_does_not_hide_the_real_fault():
    model = model_of("(float[6] x, int64[2] s) => (y) { unused = Det(x) y = Reshape(x, s) }")
    assert unsupported(model) == []
    with pytest.raises(lstmc.Error, match="--constant s=VALUE"):
        lstmc.load(model)


def test_a_model_that_does_not_import_still_has_a_summary():
    summary = summarize(model_of(LACKING, w=normal(2, 3)))
    assert (summary.inputs, summary.weights) == ({"x": "float32[B, 1, ?]"}, {"w": "float32[2, 3]"})
    assert (summary.parameters, summary.operators["Det"], len(summary.unsupported)) == (6, 2, 5)


@pytest.mark.parametrize("opset", [5, onnx.defs.onnx_opset_version() + 1])
def test_an_unknown_opset_is_refused(opset):
    with pytest.raises(lstmc.Error, match=f"opset {opset}"):
        lstmc.load(model_of("(float[2] x) => (y) { y = Relu(x) }", opset))


def test_the_table_of_operators_in_the_docs_is_current():
    assert "| Operators | Limits |\n|---|---|\n| Abs" in PAGE.read_text()
    assert PAGE.read_text() == current_page(), "run python -m tests.frontend.onnx.operator_table"
