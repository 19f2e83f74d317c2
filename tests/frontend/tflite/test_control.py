"""WHILE, IF, resource variables and signatures."""

import numpy as np
import pytest

import lstmc
from tests.frontend.tflite import models
from tests.frontend.tflite.files import Graph, assert_as_litert, record


@pytest.mark.parametrize("steps", [-1, 1, 6])
def test_a_loop_over_a_tensor_list_becomes_a_scan_with_no_indexing(steps, tmp_path):
    model = assert_as_litert(models.recurrence(steps), tmp_path, backend="llvm")
    assert not {"while", "gather", "scatter", "check"} & {node.op.name for node in model.optimized.walk()}


def test_such_a_loop_streams_along_time(tmp_path):
    model, x = lstmc.compile(models.recurrence().save(tmp_path)), np.random.default_rng(0).random((9, 4), "float32")
    stream = model.stream(along="B")
    parts = [stream.run({"x": block})["y"] for block in np.split(x, [2, 2, 7])]
    np.testing.assert_allclose(np.concatenate(parts), model.run({"x": x})["y"], atol=1e-6)


def test_a_loop_that_drops_rows_of_its_list_fails(tmp_path):
    with pytest.raises(lstmc.Error, match="must replace rows"):
        lstmc.load(models.recurrence(6, gap=2).save(tmp_path))(np.ones((6, 4), "float32"))


@pytest.mark.parametrize("first", [(0, 0), (1, 2)])
def test_a_variable_that_a_branch_writes_is_state_and_one_that_nothing_writes_is_not(first, tmp_path):
    module = assert_as_litert(models.conditional(first), tmp_path).module
    assert list(module.stateful.carry) == ["state0", "state_started"][: 1 + any(first)]


def test_a_loop_that_data_stops_needs_a_bound(tmp_path):
    model = assert_as_litert(models.doubling(), tmp_path, max_steps=30)
    with pytest.raises(lstmc.Error, match="has not stopped after max_steps=30"):
        model.run({"x": np.float32(0)})
    with pytest.raises(lstmc.Error, match="give a limit with max_steps"):
        lstmc.load(tmp_path / "model.tflite")


def signed(*keys):
    """Each signature applies the operator that its key names, and `serving_default` a NEG."""
    main = Graph()
    main.model.signatureDefs = []
    for g, key in zip([main, *(main.file.graph() for _ in keys[1:])], keys, strict=True):
        g.returning(y := g.op("NEG" if key == "serving_default" else key, [x := g.input((2,), name="tensor")]))
        ends = {side: [record("TensorMap", name=side, tensor_index=i)] for side, i in (("inputs", x), ("outputs", y))}
        main.model.signatureDefs.append(record("SignatureDef", signature_key=key, subgraph_index=g.index, **ends))
    return main


def test_a_signature_chooses_the_subgraph_and_the_names(tmp_path):
    path, x = signed("ABS", "serving_default").save(tmp_path), np.float32([-1, 2])
    chosen, default = lstmc.load(path, signature="ABS"), lstmc.load(path)
    assert (list(chosen.inputs), list(chosen.outputs), chosen(x).tolist()) == (["inputs"], ["outputs"], [1, 2])
    assert (list(default.inputs), default(x).tolist()) == (["tensor"], [1, -2])
    with pytest.raises(lstmc.Error, match=r"no signature 'abs' \(did you mean 'ABS'"):
        lstmc.load(path, signature="abs")
    with pytest.raises(lstmc.Error, match="signatures 'ABS', 'EXP'; choose one"):
        lstmc.load(signed("ABS", "EXP").save(tmp_path))
    with pytest.raises(lstmc.Error, match="signature of a TFLite file"):
        lstmc.load(chosen, signature="ABS")


def test_a_loop_over_flex_tensor_lists(tmp_path):
    """The converter writes this for an open batch size. LiteRT needs TensorFlow for it, so NumPy is the reference."""
    main = Graph()
    cond, body = main.file.graph(), main.file.graph()

    def flex(g, name, inputs, dtype):
        return g.op("CUSTOM", inputs, [g.tensor(dtype=dtype)], custom=f"FlexTensorList{name}")

    kinds = ["int32", "variant", "variant", "float32"]
    count, *_ = [cond.input(dtype=kind) for kind in kinds]
    cond.returning(cond.op("LESS", [count, cond.constant(5)], [cond.tensor(dtype="bool")]))
    count, rows, totals, total = (body.input(dtype=kind) for kind in kinds)
    total = body.op("ADD", [total, flex(body, "GetItem", [rows, count, body.constant([-1])], "float32")])
    following = body.op("ADD", [count, body.constant(1)], [body.tensor(dtype="int32")])
    body.returning(following, rows, flex(body, "SetItem", [totals, count, total], "variant"), total)

    x, first, shape = main.input((5, -1), name="x"), main.input((-1,), name="first"), main.constant([-1])
    lists = flex(main, "FromTensor", [x, shape], "variant"), flex(main, "Reserve", [shape, main.constant(5)], "variant")
    graphs = {"cond_subgraph_index": cond.index, "body_subgraph_index": body.index}
    last = main.op("WHILE", [main.constant(0), *lists, first], [main.tensor(dtype=k) for k in kinds], "While", **graphs)
    model = lstmc.compile(main.returning(flex(main, "Stack", [last[2], shape], "float32")).save(tmp_path))

    feed = {"x": np.arange(15, dtype="float32").reshape(5, 3), "first": np.float32([1, 2, 3])}
    np.testing.assert_array_equal(*model.run(feed).values(), feed["x"].cumsum(0) + feed["first"])
    assert not {"while", "gather", "scatter"} & {node.op.name for node in model.optimized.walk()}
