"""What is refused, and files that are damaged or unusual."""

import struct

import numpy as np
import pytest

import lstmc
from lstmc.frontend.tflite import table
from tests.frontend.tflite import models, mutations
from tests.frontend.tflite.files import Graph, record, schema


def negation(**fields):
    g = Graph()
    return g.returning(g.op("NEG", [g.input((2,), **fields)], [g.tensor(**fields)]))


def refusal(graph, folder):
    with pytest.raises(lstmc.Error, match=r"^'.*model\.tflite': ") as caught:
        lstmc.load(graph.save(folder))
    return str(caught.value)


def test_all_unknown_operators_are_named_at_once(tmp_path):
    g = models.conditional()
    for kind, custom in (("CUSTOM", "FlexErf"), ("CUSTOM", "ethos-u"), ("HASHTABLE", None)):
        g.op(kind, [], custom=custom)
    message = refusal(g, tmp_path)
    assert "'FlexErf' (Flex), 'ethos-u' (custom), HASHTABLE" in message and "SELECT_TF_OPS" in message


def test_an_operator_may_have_only_the_new_field_for_its_code(tmp_path):
    g = negation()
    g.model.operatorCodes[0].deprecatedBuiltinCode = 0
    assert lstmc.load(g.save(tmp_path))(np.float32([1, -2])).tolist() == [-1, 2]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (lambda: models.convolution("FULLY_CONNECTED", "float32", weights_format=1), "option weights_format is 1"),
        (lambda: models.convolution("FULLY_CONNECTED", "float32", fused_activation_function=4), "is TANH"),
        (lambda: models.lstm(options={"fused_activation_function": 5}), "activation is number 5"),
        (lambda: models.lstm("integer", options={"fused_activation_function": 1}), "in integers it must have"),
        (lambda: negation(dtype="string"), "'t0' has the type STRING"),
        (lambda: negation(sparsity=record("SparsityParameters")), "stored sparsely"),
        (lambda: negation(external_buffer=1), "newer than the schema"),
    ],
)
def test_what_is_not_honoured_is_refused(graph, message, tmp_path):
    assert message in refusal(graph(), tmp_path)


def test_tensors_with_no_names_get_some(tmp_path):
    g = negation(name=None)
    module = lstmc.load(g.returning(1, 1).save(tmp_path))
    assert [*module.inputs, *module.outputs] == ["input_0", "output_0", "output_1"]


def test_weights_may_follow_the_flatbuffer(tmp_path):
    g = Graph()
    g.returning(g.op("NEG", [g.constant([0.0, 0.0])])).model.buffers[1] = record("Buffer", offset=1024, size=8)
    assert "cut short" in refusal(g, tmp_path)
    (path := tmp_path / "model.tflite").write_bytes(g.file.content().ljust(1024, b"\0") + struct.pack("<2f", 1, 2))
    assert lstmc.load(path)().tolist() == [-1, -2]


def calling(g, callee, x):
    y = g.op("STABLEHLO_COMPOSITE", [x])
    op = g.table.operators[-1]
    op.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    op.builtinOptions2 = record("StableHLOCompositeOptions", name="twice", decomposition_subgraph_index=callee)
    return y


def nested(depth):
    """Each subgraph runs the next twice, and the last adds 1."""
    main = Graph()
    *callers, last = [main, *(main.file.graph() for _ in range(depth))]
    for g in callers:
        g.returning(calling(g, g.index + 1, calling(g, g.index + 1, g.input(()))))
    last.returning(last.op("ADD", [last.input(()), last.constant(1.0)]))
    return main


def test_subgraphs_have_limits(tmp_path, monkeypatch):
    assert lstmc.load(nested(3).save(tmp_path))(np.float32(0)) == 8
    assert "nest deeper than the limit" in refusal(nested(40), tmp_path)
    monkeypatch.setattr(table, "MAX_TFLITE_OPERATORS", 100)
    assert "more operators than the limit of 100" in refusal(nested(30), tmp_path)
    g = Graph()
    assert "runs itself" in refusal(g.returning(calling(g, 0, g.input(()))), tmp_path)


def test_a_small_file_cannot_name_one_buffer_without_end(tmp_path):
    g = negation()
    g.constant(np.zeros(2**18, "float32"))
    for _ in range(100):
        g.tensor((2**18,), buffer=1)
    assert "lists far more than" in refusal(g, tmp_path)


def test_a_file_that_is_cut_short_or_of_another_kind_is_refused(tmp_path):
    content, path = models.conditional().file.content(), tmp_path / "model.tflite"
    for damaged in (*(content[:size] for size in range(1, len(content) - 8, 29)), b"PK\3\4" + bytes(40)):
        path.write_bytes(damaged)
        with pytest.raises(lstmc.Error, match=r"damaged|not a TFLite model"):
            lstmc.load(path)


def test_a_mutated_file_runs_or_is_refused(tmp_path):
    assert {mutations.is_accepted(seed, tmp_path) for seed in range(150)} == {False, True}


def test_a_scalar_times_quantised_weights_is_refused(tmp_path):
    g = Graph()
    g.returning(g.op("BATCH_MATMUL", [g.input(()), g.weights(3, 2, dtype="int8")]))
    assert "its weights take 3 features" in refusal(g, tmp_path)
